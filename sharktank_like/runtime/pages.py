"""Hands out pages as sequences need them, and remembers those of prompts for later sequences."""

import hashlib
import os
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence

import numpy as np

from sharktank_like.bundle.pools import STATE, Pool
from sharktank_like.runtime.calls import PADDING_PAGE, Engine, Limits, pages_for

Pages = dict[Pool, list[int]]
"""One sequence's. A page that it has given back is `PADDING_PAGE`."""


def needed_pages(limits: Limits, pool: Pool, start: int, stop: int) -> range:
    """Which of a sequence's pages the tokens from `start` to `stop` read or write."""
    if pool == STATE:
        return range(1)
    reach = limits.pools[pool]
    first = 0 if reach is None else max(0, start - reach + 1)
    return range(first // limits.stride, pages_for(stop, limits.stride))


def pages_to_hold(limits: Limits, lengths: Sequence[int]) -> dict[Pool, int]:
    """The most that sequences use at once, on their way to `lengths`."""
    totals = {}
    for pool, reach in limits.pools.items():
        counts = [len(needed_pages(limits, pool, 0, length)) for length in lengths]
        if reach:
            most = pages_for(reach + limits.tokens_per_prefill, limits.stride) + 1
            counts = [min(count, most) for count in counts]
        totals[pool] = sum(counts)
    return totals


def prefix_keys(tokens: Sequence[int], stride: int) -> list[bytes]:
    """For each whole page, a digest of all the tokens up to its end."""
    ids, digest, keys = np.asarray(tokens, np.int64), hashlib.blake2b(digest_size=16), []
    for stop in range(stride, len(ids) + 1, stride):
        digest.update(ids[stop - stride : stop].tobytes())
        keys.append(digest.digest())
    return keys


class PagePool:
    """A page is free, in use, or idle: of no use to any sequence now, but known by its key."""

    def __init__(self, size: int, most: int) -> None:
        self.size, self.most = 0, most
        self.free: list[int] = []
        self.users = Counter[int]()
        self.idle = OrderedDict[int, None]()
        self.known: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self.grow(size)

    @property
    def available(self) -> int:
        return self.most - len(self.users)

    def grow(self, size: int) -> None:
        self.free += range(PADDING_PAGE + size, PADDING_PAGE + self.size, -1)
        self.size = size

    def take(self) -> int:
        if self.free:
            return self.share(self.free.pop())
        oldest = next(iter(self.idle))
        del self.known[self._keys.pop(oldest)]
        return self.share(oldest)

    def share(self, page: int) -> int:
        self.idle.pop(page, None)
        self.users[page] += 1
        return page

    def give_back(self, page: int) -> None:
        self.users[page] -= 1
        if self.users[page] == 0:
            del self.users[page]
            if page in self._keys:
                self.idle[page] = None
            else:
                self.free.append(page)

    def remember(self, page: int, key: bytes) -> None:
        if key not in self.known:
            self.known[key], self._keys[page] = page, key


class PagedCache:
    """Each pool starts with `sizes` pages, and doubles up to `most` when they are all in use."""

    def __init__(self, engine: Engine, sizes: Mapping[Pool, int], most: Mapping[Pool, int]) -> None:
        self._engine, self._limits = engine, engine.limits
        self.pools = {pool: PagePool(sizes[pool], most[pool]) for pool in engine.limits.pools}
        self.storage, self._pid = engine.new_cache(self._counts()), os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Through a fork, which leaves it on devices that no longer work."""
        return self._pid != os.getpid()

    @property
    def can_keep_a_state(self) -> bool:
        return STATE in self.pools and self.pools[STATE].available > 0

    def admit(self, pages: Pages, keys: Sequence[bytes], length: int) -> int | None:
        """Starts a sequence on its longest known prefix, and returns that one's length.

        None if there is no room for `length` tokens now.
        """
        count = next((n for n in range(len(keys), 0, -1) if self._knows(keys, n)), 0)
        found = {
            pool: [own.known[keys[number]] for number in self._prefix_pages(pool, count)]
            for pool, own in self.pools.items()
        }
        for pool, needed in pages_to_hold(self._limits, [length]).items():
            own = self.pools[pool]
            if own.available + sum(page in own.users for page in found[pool]) < needed:
                return None
        for pool, own in self.pools.items():
            if pool != STATE:
                behind = [PADDING_PAGE] * (count - len(found[pool]))
                pages[pool] = behind + [own.share(page) for page in found[pool]]
            elif count:  # a state changes in place, so it cannot be shared
                pages[pool] = [self._copy_of_state(found[pool][0])]
        return count * self._limits.stride

    def prepare(self, pages: Pages, start: int, stop: int) -> bool:
        """Leaves a sequence with just the pages that its tokens from `start` to `stop` need.

        False if they have run out.
        """
        for pool, own in self.pools.items():
            held, needed = pages.setdefault(pool, []), needed_pages(self._limits, pool, start, stop)
            for number in reversed(range(needed.start)):
                if held[number] == PADDING_PAGE:
                    break
                own.give_back(held[number])
                held[number] = PADDING_PAGE
            while len(held) < needed.stop:
                if not own.available:
                    return False
                held.append(self._take(own))
        return True

    def remember(self, pages: Pages, keys: Sequence[bytes], start: int, stop: int) -> None:
        """After a prompt's tokens from `start` to `stop` were computed."""
        stride = self._limits.stride
        numbers = range(start // stride, min(stop // stride, len(keys)))
        for pool, own in self.pools.items():
            if pool != STATE:
                for number in numbers:
                    own.remember(pages[pool][number], keys[number])
            elif numbers and stop == numbers.stop * stride and self.can_keep_a_state:
                copy = self._copy_of_state(pages[pool][0])
                own.remember(copy, keys[numbers[-1]])
                own.give_back(copy)

    def release(self, pages: Pages) -> None:
        """From the end, so that a prefix outlasts what follows it."""
        for pool, held in pages.items():
            for page in reversed(held):
                if page != PADDING_PAGE:
                    self.pools[pool].give_back(page)
        pages.clear()

    def _prefix_pages(self, pool: Pool, count: int) -> range:
        """The numbers of the keys whose pages it takes to go on after `count` whole pages."""
        if pool == STATE:
            return range(max(0, count - 1), count)
        length = count * self._limits.stride
        return needed_pages(self._limits, pool, length, length)

    def _knows(self, keys: Sequence[bytes], count: int) -> bool:
        return all(
            keys[number] in own.known
            for pool, own in self.pools.items()
            for number in reversed(self._prefix_pages(pool, count))
        )

    def _take(self, pool: PagePool) -> int:
        if not pool.free and not pool.idle:
            pool.grow(min(2 * pool.size + 1, pool.most))
            self.storage = self._engine.grow_cache(self.storage, self._counts())
        return pool.take()

    def _copy_of_state(self, source: int) -> int:
        page = self._take(self.pools[STATE])
        if page != source:
            self._engine.copy_page(self.storage, STATE, source, page)
        return page

    def _counts(self) -> dict[Pool, int]:
        return {pool: PADDING_PAGE + 1 + own.size for pool, own in self.pools.items()}
