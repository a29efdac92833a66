"""Finding a token's position and its place in the cache, and writing there."""

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.dispatch import CpuDispatch, per_row
from sharktank_like.ops.kernels.cpu.memory import CACHE_LINE, Memory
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

    def count(self, most: Size) -> Value:
        """Of its new tokens."""
        return (self.length - self.start).at_least(0).at_most(most)

    def page(self, cache: LayerCache, position: Value) -> Value:
        return self.page_at(cache.pages, position // cache.geometry.stride)

    def page_at(self, pages: Symbol, column: Value) -> Value:
        """A wrong table cannot reach outside the cache."""
        code, table = self._code, self._batch.page_ids
        page = (
            code.read(table).row(self._number).load(column.at_most(code.size(table.shape[1]) - 1))
        )
        return page.at_least(0).at_most(code.size(pages.shape[0]) - 1)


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
    return layer + shape.head_offset(KEYS, head), layer + shape.head_offset(VALUES, head)


@ops.cache_write.kernel("cpu")
def cache_write(trace: Trace, k: Symbol, v: Symbol, cache: LayerCache, batch: Batch) -> None:
    shape = cache.geometry
    with per_row(trace, "cache_write", k) as (code, row):
        if k.fixed_rows is None:  # neighbouring tokens' keys share cache lines
            code.run_length = CACHE_LINE // cache.pages.dtype.itemsize
        sequence, position = locate(code, batch, k, row)
        with code.when(position < sequence.length):
            page, slot = sequence.page(cache, position), position % shape.stride
            for head in code.range(0, shape.kv_head_count):
                keys, values = head_in_page(code, code.update(cache.pages), cache, page, head)
                key = code.read(k).row(row) + head * shape.head_dim
                value = code.read(v).row(row) + head * shape.value_dim
                for first, lanes in code.chunks(shape.head_dim, code.lanes):
                    stored = to_cache(code, key.load(first, lanes), cache, KEYS, head)
                    keys.scatter(first * shape.stride + slot, shape.stride, stored)
                for first, lanes in code.chunks(shape.value_dim, code.lanes):
                    stored = to_cache(code, value.load(first, lanes), cache, VALUES, head)
                    values.store(slot * shape.value_dim + first, stored)
