"""Which pool of pages each block uses, and its place in a page."""

from collections.abc import Sequence
from dataclasses import dataclass

from sharktank_like.bundle.pools import CACHE, STATE, TABLES, WINDOW_CACHE, Pool
from sharktank_like.models.layers import Block
from sharktank_like.ops.paging import Geometry
from sharktank_like.support.errors import InputError


@dataclass(frozen=True)
class PagePlan:
    blocks: Sequence[Block]
    """The whole model's."""
    window_cache: bool
    span: range
    """The blocks whose pages these are, which in a pipeline are one stage's."""

    def check(self) -> None:
        for index, block in enumerate(self.blocks):
            if (owner := block.attention.shares_kv_with) is None:
                continue
            if not 0 <= owner < index or self.owner_of(owner) != owner:
                raise InputError(f"block {index} cannot share the keys of block {owner}")
            if self._kind(owner) != self._kind(index):
                raise InputError(f"blocks {owner} and {index} share keys, but not heads or windows")
        for pool in self.pools:
            if len({self._kind(index) for index in self.owners(pool)}) > 1:
                raise InputError(f"the blocks that share the {pool} need the same KV heads")

    @property
    def pools(self) -> list[Pool]:
        used = set(map(self.pool_of, self.span))
        return [pool for pool in TABLES if pool in used]

    def pool_of(self, index: int) -> Pool:
        attention = self.blocks[index].attention
        if attention.delta_rule:
            return STATE
        if not self.window_cache or attention.reach is None:
            return CACHE
        layers = (block.attention for block in self.blocks if not block.attention.delta_rule)
        return CACHE if all(layer.reach for layer in layers) else WINDOW_CACHE

    def owner_of(self, index: int) -> int:
        """The block that writes what this one reads."""
        owner = self.blocks[index].attention.shares_kv_with
        return index if owner is None else owner

    def owners(self, pool: Pool) -> list[int]:
        return [n for n in self.span if self.pool_of(n) == pool and self.owner_of(n) == n]

    def layer_of(self, index: int) -> int:
        return self.owners(self.pool_of(index)).index(self.owner_of(index))

    def geometry(self, pool: Pool, stride: int) -> Geometry:
        owners = self.owners(pool)
        return self.blocks[owners[0]].page_geometry(len(owners), stride)

    def reach(self, pool: Pool) -> int | None:
        """The most keys that any of the pool's layers sees, if all have a limit."""
        reaches = [self.blocks[n].attention.reach for n in self.span if self.pool_of(n) == pool]
        return max(filter(None, reaches)) if all(reaches) else None

    def _kind(self, index: int) -> tuple[Pool, Geometry]:
        return self.pool_of(index), self.blocks[index].page_geometry(1, 1)
