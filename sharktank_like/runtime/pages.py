"""A cache that hands out pages as sequences need them, and grows when they run out."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from sharktank_like.bundle.pools import STATE, Pool
from sharktank_like.runtime.calls import PADDING_PAGE, Engine, Limits, pages_for

NEW_TOKENS_AT_FIRST = 1024
"""Each sequence starts with room for these, so that most requests allocate once."""

Pages = dict[Pool, list[int]]
"""One sequence's. A page that it has given back is `PADDING_PAGE`."""


def needed_pages(limits: Limits, pool: Pool, start: int, stop: int) -> range:
    """Which of a sequence's pages the tokens from `start` to `stop` read or write."""
    if pool == STATE:
        return range(1)
    reach = limits.pools[pool]
    first = 0 if reach is None else max(0, start - reach + 1)
    return range(first // limits.stride, pages_for(stop, limits.stride))


@dataclass
class _Pool:
    most: int
    count: int = PADDING_PAGE + 1
    free: list[int] = field(default_factory=list)

    def grow(self, count: int) -> None:
        self.free += reversed(range(self.count, count))
        self.count = count


class GrowingCache:
    def __init__(
        self,
        engine: Engine,
        lengths: Sequence[int],
        final_lengths: Sequence[int],
        tokens_per_call: int,
    ) -> None:
        """For sequences that have `lengths` now, and never pass `final_lengths`."""
        self._engine, limits = engine, engine.limits

        def pages_to_reach(pool: Pool, lengths: Sequence[int]) -> int:
            counts = [len(needed_pages(limits, pool, 0, length)) for length in lengths]
            if reach := limits.pools[pool]:
                most = pages_for(reach + tokens_per_call, limits.stride) + 1
                counts = [min(count, most) for count in counts]
            return PADDING_PAGE + 1 + sum(counts)

        pairs = zip(lengths, final_lengths, strict=True)
        at_first = [min(length + NEW_TOKENS_AT_FIRST, final) for length, final in pairs]
        self._pools = {pool: _Pool(pages_to_reach(pool, final_lengths)) for pool in limits.pools}
        for pool, own in self._pools.items():
            own.grow(pages_to_reach(pool, at_first))
        self.storage, self._pid = engine.new_cache(self._counts()), os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Through a fork, which leaves it on devices that no longer work."""
        return self._pid != os.getpid()

    def prepare(self, pages: Pages, start: int, stop: int) -> None:
        """Leaves a sequence with just the pages that its tokens from `start` to `stop` need."""
        for pool, own in self._pools.items():
            held = pages.setdefault(pool, [])
            needed = needed_pages(self._engine.limits, pool, start, stop)
            for number in reversed(range(needed.start)):
                if held[number] == PADDING_PAGE:
                    break
                own.free.append(held[number])
                held[number] = PADDING_PAGE
            while len(held) < needed.stop:
                if not own.free:
                    own.grow(min(2 * own.count, own.most))
                    self.storage = self._engine.grow_cache(self.storage, self._counts())
                held.append(own.free.pop())

    def release(self, pages: Pages) -> None:
        for pool, held in pages.items():
            self._pools[pool].free += [page for page in held if page != PADDING_PAGE]
        pages.clear()

    def _counts(self) -> dict[Pool, int]:
        return {pool: own.count for pool, own in self._pools.items()}
