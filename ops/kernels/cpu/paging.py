"""Finding a token's position and its place in the cache."""

from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol
from sharktank_like.ops.kernels.cpu.dispatch import Dispatch
from sharktank_like.ops.kernels.cpu.memory import Memory
from sharktank_like.ops.paging import Batch, LayerCache


class Sequence:
    """One row of the batch."""

    def __init__(self, code: Dispatch, batch: Batch, number: Value) -> None:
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


def locate(code: Dispatch, batch: Batch, x: Symbol, row: Value) -> tuple[Sequence, Value]:
    """The sequence and position of a row of `x`, which is [N, L, width] or [N, L, k, width]."""
    token = row // x.shape[2] if len(x.shape) == 4 else row
    length = code.size(x.shape[1])
    sequence = Sequence(code, batch, token // length)
    return sequence, sequence.start + token % length


def head_in_page(
    code: Dispatch, pages: Memory, cache: LayerCache, page: Value, head: Size
) -> tuple[Memory, Memory]:
    """Where one KV head's keys and values begin; see `PageGeometry`."""
    shape = cache.geometry
    layer = pages.row(page) + code.size(cache.layer) * shape.layer_elements
    keys = layer + head * shape.head_elements
    return keys, keys + shape.layer_elements // 2
