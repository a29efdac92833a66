"""Finding a token's position and its place in the cache."""

from dataclasses import dataclass

from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol
from sharktank_like.ops.kernels.gpu.dispatch import Dispatch
from sharktank_like.ops.paging import KEYS, Batch, LayerCache


@dataclass(frozen=True)
class Token:
    code: Dispatch
    batch: Batch
    sequence: Value
    position: Value

    @classmethod
    def new(cls, code: Dispatch, batch: Batch, sequence: Value, number: Size) -> "Token":
        """One of a sequence's new tokens."""
        return cls(code, batch, sequence, code.item(batch.start_positions, sequence) + number)

    @classmethod
    def of_row(cls, code: Dispatch, batch: Batch, x: Symbol, row: Value) -> "Token":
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
        inside = channel * shape.stride + slot if part == KEYS else slot * shape.head_dim + channel
        heads = self.code.size(cache.layer, tokens=False) * 2 + part
        return (head + heads * shape.kv_head_count) * shape.head_elements + inside
