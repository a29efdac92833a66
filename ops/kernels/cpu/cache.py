"""Writing to the cache, and the scales of one that holds codes."""

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Operand, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.dispatch import Dispatch, per_row
from sharktank_like.ops.kernels.cpu.paging import head_in_page, locate
from sharktank_like.ops.kernels.shared.elements import SHRINKAGE, nearest_code
from sharktank_like.ops.paging import KEYS, VALUES, Batch, LayerCache


@ops.cache_write.kernel("cpu")
def cache_write(trace: Trace, k: Symbol, v: Symbol, cache: LayerCache, batch: Batch) -> None:
    shape = cache.geometry
    with per_row(trace, "cache_write", k) as (code, row):
        sequence, position = locate(code, batch, k, row)
        with code.when(position < sequence.length):
            page, slot = sequence.page(cache, position), position % shape.stride
            for head in code.range(0, shape.kv_head_count):
                keys, values = head_in_page(code, code.update(cache.pages), cache, page, head)
                key, value = (code.read(new).row(row) + head * shape.head_dim for new in (k, v))
                for first, lanes in code.chunks(shape.head_dim, code.lanes):
                    stored = _as_stored(code, key.load(first, lanes), cache, KEYS, head)
                    keys.scatter(first * shape.stride + slot, shape.stride, stored)
                    stored = _as_stored(code, value.load(first, lanes), cache, VALUES, head)
                    values.store(slot * shape.head_dim + first, stored)


def _cache_scale(code: Dispatch, cache: LayerCache, part: int, head: Value) -> Value:
    quantizer = cache.quantizers[part]
    return code.read(code.trace.scale_parameter(quantizer)).load(head % quantizer.scale_count)


def _as_stored(code: Dispatch, x: Value, cache: LayerCache, part: int, head: Value) -> Value:
    if not cache.quantizers:
        return x
    return nearest_code(x / _cache_scale(code, cache, part, head), cache.pages.dtype)


def factor_on_reading(code: Dispatch, cache: LayerCache, part: int, head: Value) -> Operand:
    if not cache.quantizers:
        return 1
    return _cache_scale(code, cache, part, head) * SHRINKAGE.get(cache.pages.dtype, 1)
