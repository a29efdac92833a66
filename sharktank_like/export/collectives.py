"""Communication between the ranks of one function."""

import itertools
from collections.abc import Sequence
from typing import Any

from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.registry import Op


class Communicator:
    """One rank's end. Ranks are traced one after another, each as if the others were running.

    That works because a message's name follows from its round and its sender. Each round ends a
    segment of the rank's code, and `interleave` then puts the segments in an order that is valid.
    """

    def __init__(self, trace: Trace, size: int) -> None:
        self._trace, self._rank, self._size = trace, trace.device, size
        self._segment_ends: list[int] = []

    def all_reduce(self, combine: Op[..., Any], x: Any) -> Any:
        """Recursive doubling: in each round, a rank swaps its subtotal with another partner.

        No device carries more than the others, and all end with the same bits. Ranks beyond the
        largest power of two hand their part to a partner first, and get the total back at the end.
        """
        rank, core = self._rank, 1 << (self._size.bit_length() - 1)
        is_extra, has_extra = rank >= core, rank + core < self._size
        partner, x = rank ^ core, self._trace.compact(x)
        if core < self._size:
            theirs = self._round(x, partner, send=is_extra)
            x = combine(x, theirs) if has_extra else x
        for bit in range(core.bit_length() - 1):
            theirs = self._round(x, rank ^ (1 << bit), send=not is_extra)
            x = x if is_extra else combine(x, theirs)
        if core < self._size:
            theirs = self._round(x, partner, send=has_extra)
            x = theirs if is_extra else x
        return x

    def segments(self) -> list[list[str]]:
        lines = self._trace.lines
        return [lines[a:b] for a, b in itertools.pairwise([0, *self._segment_ends, len(lines)])]

    def _round(self, x: Symbol, partner: int, *, send: bool) -> Symbol:
        """Returns what `partner` sends in this round, which exists only if it does send."""
        number = len(self._segment_ends)
        if send:
            self._trace.transfer(x, partner, f"%round{number}_from{self._rank}")
        self._trace.flush()
        self._segment_ends.append(len(self._trace.lines))
        return x.with_name(f"%round{number}_from{partner}")


def interleave(communicators: Sequence[Communicator]) -> list[str]:
    rounds = zip(*(communicator.segments() for communicator in communicators), strict=True)
    return [line for segments in rounds for segment in segments for line in segment]
