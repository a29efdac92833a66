"""Finding a token's position and its place in the cache, and writing there."""

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.dispatch import CpuDispatch, per_row
from sharktank_like.ops.kernels.cpu.memory import Memory
from sharktank_like.ops.kernels.shared.attention import to_cache
from sharktank_like.ops.paging import KEYS, VALUES, Batch, LayerCache


class BatchRow:
    """One row of the batch."""

    def __init__(self, code: CpuDispatch, batch: Batch, number: Value) -> None:
        self._code, self._batch, self._number = code, batch, number

    @property
    def start(self) -> Value:
        return self._code.read(self._batch.start_positions).load(self._number)

    @property
    def length(self) -> Value:
        return self._code.read(self._batch.seq_lens).load(self._number)

    def page(self, cache: LayerCache, position: Value) -> Value:
        """The page that holds `position`. A wrong table cannot reach outside the cache."""
        code, table = self._code, self._batch.page_ids
        column = (position // cache.geometry.stride).at_most(code.size(table.shape[1]) - 1)
        page = code.read(table).row(self._number).load(column)
        return page.at_least(0).at_most(code.size(cache.pages.shape[0]) - 1)


def locate(code: CpuDispatch, batch: Batch, x: Symbol, row: Value) -> tuple[BatchRow, Value]:
    """The sequence and position of a row of `x`, which is [N, L, width] or [N, L, k, width]."""
    token = row // x.shape[2] if len(x.shape) == 4 else row
    length = code.size(x.shape[1])
    sequence = BatchRow(code, batch, token // length)
    return sequence, sequence.start + token % length


def head_in_page(
    code: CpuDispatch, pages: Memory, cache: LayerCache, page: Value, head: Size
) -> tuple[Memory, Memory]:
    """Where one KV head's keys and values begin; see `PageGeometry`."""
    shape = cache.geometry
    layer = pages.row(page) + code.size(cache.layer) * shape.layer_elements
    keys = layer + head * shape.head_elements
    return keys, keys + shape.layer_elements // 2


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
                    stored = to_cache(code, key.load(first, lanes), cache, KEYS, head)
                    keys.scatter(first * shape.stride + slot, shape.stride, stored)
                    stored = to_cache(code, value.load(first, lanes), cache, VALUES, head)
                    values.store(slot * shape.head_dim + first, stored)
