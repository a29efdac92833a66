"""Finding a token's position and its place in the cache, and reading and writing there."""

from dataclasses import dataclass

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.gpu.dispatch import GpuDispatch, Tensor, compute
from sharktank_like.ops.kernels.shared.attention import to_cache
from sharktank_like.ops.kernels.shared.elements import (
    SHRINKAGE,
    from_stored,
    stored_type,
)
from sharktank_like.ops.paging import KEYS, VALUES, Batch, LayerCache


@dataclass(frozen=True)
class Token:
    code: GpuDispatch
    batch: Batch
    sequence: Value
    position: Value

    @classmethod
    def new(cls, code: GpuDispatch, batch: Batch, sequence: Value, number: Size) -> "Token":
        """One of a sequence's new tokens."""
        return cls(code, batch, sequence, code.item(batch.start_positions, sequence) + number)

    @classmethod
    def of_row(cls, code: GpuDispatch, batch: Batch, x: Symbol, row: Value) -> "Token":
        """`x` is [N, L, ..., width]."""
        token, length = row // code.size(x.trace.product(*x.shape[2:-1])), code.size(x.shape[1])
        return cls.new(code, batch, token // length, token % length)

    @property
    def is_live(self) -> Value:
        return self.position < self.code.item(self.batch.seq_lens, self.sequence)

    def page(self, cache: LayerCache) -> Value:
        """Padding gets page 0, and a wrong table cannot reach outside the cache."""
        code, table = self.code, self.batch.page_ids
        width = code.size(table.shape[1], tokens=False)
        column = (self.position // cache.geometry.stride).at_most(width - 1)
        page = code.item(table, self.sequence * width + column)
        last = code.size(cache.pages.shape[0], tokens=False) - 1
        return self.is_live.select(page.at_least(0).at_most(last), 0)

    def offset(self, cache: LayerCache, part: int, head: Value, channel: Value) -> Value:
        """Within the page; see `PageGeometry`."""
        shape, slot = cache.geometry, self.position % cache.geometry.stride
        inside = channel * shape.stride + slot if part == KEYS else slot * shape.value_dim + channel
        layer = self.code.size(cache.layer, tokens=False) * shape.layer_elements
        return shape.head_offset(part, head) + layer + inside


@ops.cache_write.kernel("gpu")
def cache_write(trace: Trace, k: Symbol, v: Symbol, cache: LayerCache, batch: Batch) -> None:
    """Works out every element's code and place, and then scatters them in place."""
    shape, width = cache.geometry, k.width + v.width
    parts = ((KEYS, k, 0, shape.head_dim), (VALUES, v, k.width, shape.value_dim))

    def inside(column: Value, x: Symbol, first: int) -> Value:
        return (column - first).at_least(0).at_most(x.width - 1)

    def stored(code: GpuDispatch, row: Value, column: Value) -> Value:
        key, value = (
            to_cache(
                code, code.at(x, row, own := inside(column, x, first)), cache, part, own // dim
            )
            for part, x, first, dim in parts
        )
        return (column < k.width).select(key, value)

    def place(code: GpuDispatch, element: Value, axis: Value) -> Value:
        token, column = Token.of_row(code, batch, k, element // width), element % width
        key, value = (
            token.offset(cache, part, (own := inside(column, x, first)) // dim, own % dim)
            for part, x, first, dim in parts
        )
        return axis.equals(0).select(token.page(cache), (column < k.width).select(key, value))

    updates = compute(trace, "cache_codes", (*k.shape[:-1], width), cache.pages.dtype, stored)
    places = compute(trace, "cache_places", (trace.product(*updates.shape), 2), torch.int32, place)
    scatter(updates, places, cache.pages)


def scatter(updates: Symbol, places: Symbol, storage: Symbol) -> None:
    """`places` has a page and an offset for each of the updates."""
    code, element = GpuDispatch(updates.trace, "cache_write"), stored_type(storage.dtype)
    shape = code.matrix_shape(updates)
    new, at = code.load(updates, shape, element), code.load(places, (*shape, 2), "i32")
    pages = pages_of(code, storage, update=True)
    result = Tensor(code.new_name(), pages.shape, element)
    operands = f"ins({new.name}, {at.name} : {new.type}, {at.type})"
    code.lines += [  # only padding's places repeat, and they are in page 0, where any write may win
        f"{result.name} = iree_linalg_ext.scatter dimension_map = [0, 1] unique_indices(true)",
        f"    {operands} outs({pages.name} : {pages.type}) {{",
        f"^body(%new: {element}, %old: {element}):",
        f"  iree_linalg_ext.yield %new : {element}",
        f"}} -> {pages.type}",
    ]
    code.store(result, storage, update=True)


def cached(
    code: GpuDispatch, cache: LayerCache, token: Token, part: int, head: Value, channel: Value
) -> Value:
    """A float or a code; `cache_scale` completes it. Slots past the end, NaN or not, give 0."""
    pages, dtype = pages_of(code, cache.pages), cache.pages.dtype
    raw = code.read(pages, token.page(cache), token.offset(cache, part, head, channel))
    value = from_stored(raw, dtype) * SHRINKAGE.get(dtype, 1)
    return token.is_live.select(value, 0)


def pages_of(code: GpuDispatch, storage: Symbol, *, update: bool = False) -> Tensor:
    shape = (code.size(storage.shape[0], tokens=False), storage.width)
    return code.load(storage, shape, stored_type(storage.dtype), update=update)
