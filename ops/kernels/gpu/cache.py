"""Writing to the cache, and gathering a sequence's pages from it."""

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Operand, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.gpu.dispatch import Dispatch, Tensor, compute
from sharktank_like.ops.kernels.gpu.paging import Token
from sharktank_like.ops.kernels.shared.elements import SHRINKAGE, nearest_code, stored_type, widen
from sharktank_like.ops.paging import KEYS, VALUES, Batch, LayerCache


@ops.cache_write.kernel("gpu")
def cache_write(trace: Trace, k: Symbol, v: Symbol, cache: LayerCache, batch: Batch) -> None:
    """Works out every element's code and place, and then scatters them in place."""
    width, dim = k.width, cache.geometry.head_dim
    count = trace.product(*k.shape[:-1], 2 * width)

    def stored(code: Dispatch, row: Value, column: Value) -> Value:
        channel = column % width
        key, value = (
            _rounded(code, code.at(x, row, channel), cache, part, channel // dim)
            for part, x in ((KEYS, k), (VALUES, v))
        )
        return (column < width).select(key, value)

    def place(code: Dispatch, element: Value, axis: Value) -> Value:
        token, column = Token.of_row(code, batch, k, element // (2 * width)), element % (2 * width)
        key, value = (
            token.offset(cache, p, column % width // dim, column % dim) for p in (KEYS, VALUES)
        )
        return axis.equals(0).select(token.page(cache), (column < width).select(key, value))

    updates = compute(trace, "cache_codes", (*k.shape[:-1], 2 * width), cache.pages.dtype, stored)
    places = compute(trace, "cache_places", (count, 2), torch.int32, place)

    code, element = Dispatch(trace, "cache_write"), stored_type(cache.pages.dtype)
    shape = code.matrix_shape(updates)
    new, at = code.load(updates, shape, element), code.load(places, (*shape, 2), "i32")
    pages = _pages(code, cache, update=True)
    result = Tensor(code.new_name(), pages.shape, element)
    operands = f"ins({new.name}, {at.name} : {new.type}, {at.type})"
    code.lines += [  # only padding's places repeat, and they are in page 0, where any write may win
        f"{result.name} = iree_linalg_ext.scatter dimension_map = [0, 1] unique_indices(true)",
        f"    {operands} outs({pages.name} : {pages.type}) {{",
        f"^body(%new: {element}, %old: {element}):",
        f"  iree_linalg_ext.yield %new : {element}",
        f"}} -> {pages.type}",
    ]
    code.store(result, cache.pages, update=True)


def cached(
    code: Dispatch, cache: LayerCache, token: Token, part: int, head: Value, channel: Value
) -> Value:
    """A float or a code; `read_factor` completes it. Slots past the end, NaN or not, give 0."""
    raw = code.read(
        _pages(code, cache), token.page(cache), token.offset(cache, part, head, channel)
    )
    value = widen(raw, cache.pages.dtype) * SHRINKAGE.get(cache.pages.dtype, 1)
    return token.is_live.select(value, 0)


def read_factor(code: Dispatch, cache: LayerCache, part: int, head: Value) -> Operand:
    if not cache.quantizers:
        return 1
    return _scale(code, cache, part, head) * (2 if _is_halved(cache) else 1)


def _is_halved(cache: LayerCache) -> bool:
    """A target that has fnuz in place of e4m3fn keeps the same bits, which mean half as much."""
    return cache.pages.dtype != cache.quantizers[0].dtype


def _scale(code: Dispatch, cache: LayerCache, part: int, head: Value) -> Value:
    quantizer = cache.quantizers[part]
    return code.item(code.trace.scale_parameter(quantizer), head % quantizer.scale_count)


def _rounded(code: Dispatch, x: Value, cache: LayerCache, part: int, head: Value) -> Value:
    if not cache.quantizers:
        return x
    value = nearest_code(x / _scale(code, cache, part, head), cache.quantizers[part].dtype)
    return value * 0.5 if _is_halved(cache) else value


def _pages(code: Dispatch, cache: LayerCache, *, update: bool = False) -> Tensor:
    shape = (code.size(cache.pages.shape[0], tokens=False), cache.pages.width)
    return code.load(cache.pages, shape, stored_type(cache.pages.dtype), update=update)
