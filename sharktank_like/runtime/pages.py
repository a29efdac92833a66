"""A KV cache that hands out pages as sequences need them, and grows when they run out."""

import os
from collections.abc import Sequence

from sharktank_like.runtime.calls import PADDING_PAGE, Engine, allocate_pages, pages_for

NEW_TOKENS_AT_FIRST = 1024
"""Each sequence starts with room for these, so that most requests allocate once."""


class GrowingCache:
    def __init__(
        self, engine: Engine, lengths: Sequence[int], final_lengths: Sequence[int]
    ) -> None:
        """For sequences that have `lengths` now, and never pass `final_lengths`."""
        self._engine, self._stride = engine, engine.limits.stride
        pairs = zip(lengths, final_lengths, strict=True)
        at_first = [min(length + NEW_TOKENS_AT_FIRST, final) for length, final in pairs]
        _, self._page_count = allocate_pages(at_first, self._stride)
        _, self._most_pages = allocate_pages(final_lengths, self._stride)
        self._free = list(reversed(range(PADDING_PAGE + 1, self._page_count)))
        self.storage, self._pid = engine.new_cache(self._page_count), os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Through a fork, which leaves it on devices that no longer work."""
        return self._pid != os.getpid()

    def extend(self, pages: list[int], length: int) -> None:
        """Adds to a sequence's `pages` until they hold `length` tokens."""
        while len(pages) < pages_for(length, self._stride):
            if not self._free:
                self._grow()
            pages.append(self._free.pop())

    def release(self, pages: list[int]) -> None:
        self._free += pages
        pages.clear()

    def _grow(self) -> None:
        page_count = min(2 * self._page_count, self._most_pages)
        self.storage = self._engine.grow_cache(self.storage, page_count)
        self._free += reversed(range(self._page_count, page_count))
        self._page_count = page_count
