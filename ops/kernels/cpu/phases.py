"""Runs several kernels in one dispatch, whose workgroups wait for each other in between.

In decode, a kernel takes microseconds. Between two dispatches IREE's workers would fall asleep, and
its way of dealing out workgroups would keep either from reading the weights in one long run.

Each kernel is a phase, whose workgroups are cut into at most 64 shares. A worker claims a share by
setting its bit, and then takes the next one that is free. It waits only for shares that are being
worked on, so any number of workers will do. One that has waited long leaves the rest to the others.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from sharktank_like.ops.emit.mlir import Code, Size, Value
from sharktank_like.ops.emit.tracing import Buffer, Trace
from sharktank_like.ops.kernels.cpu.memory import CACHE_LINE, Memory
from sharktank_like.ops.kernels.shared.channels import round_up

MOST_SHARES = 64
_MOST_PAUSES = 1024
# Counters that are busy at the same time lie in different cache lines.
_ARRIVED, _DONE, _CLAIMED = (line * CACHE_LINE // 8 for line in range(3))


@dataclass
class Phase:
    workgroups: Size
    workgroup: Value
    rows: tuple[Size, ...] | None
    """If each workgroup is one row of this shape, and reads no other."""
    lines: list[str] = field(default_factory=list)

    @property
    def shares(self) -> int:
        assert isinstance(self.workgroups, int)
        return min(self.workgroups, MOST_SHARES)

    def first_of(self, share: Value) -> Value:
        return share * self.workgroups // self.shares

    def run(self, code: Code, start: Value, stop: Value) -> None:
        for workgroup in code.range(start, stop):
            code.lines.append(f"{self.workgroup} = arith.addi {workgroup}, %zero : index")
            code.lines += self.lines


class Results:
    """What the phases of a dispatch define, in one tensor. Bindings are few, and slow to record."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._size = trace, 0
        self.joined = Buffer(trace.new_name(), (), torch.int8)
        self.offsets: dict[Buffer, int] = {}

    def place(self, buffer: Buffer) -> int:
        if buffer not in self.offsets:
            self.offsets[buffer] = self._size
            self._size += round_up(buffer.largest_bytes, CACHE_LINE)
            self.joined.shape = (self._size,)
        return self.offsets[buffer]

    def hand_out(self) -> None:
        """After the dispatch. IREE drops the parts that nothing reads, and copies none."""
        trace, joined = self._trace, self.joined
        for buffer, offset in self.offsets.items():
            part = Buffer(trace.new_name(), (buffer.largest_bytes,), torch.int8)
            extent = f"{trace.index(offset)} for {trace.index(buffer.largest_bytes)}"
            trace.lines += [
                f"{part} = flow.tensor.slice {joined}[{extent}] : {joined.type} -> {part.type}",
                f"{buffer} = flow.tensor.bitcast {part} : {part.type} -> {buffer.type}",
            ]


def count_counters(phases: Sequence[Phase]) -> int:
    return _CLAIMED + len(phases)


def write_phases(code: Code, phases: Sequence[Phase], counters: Memory, pause: str) -> None:
    """`counters` are int64, and start at 0. `pause` is for a spinning core, and may be empty."""
    total, finished = sum(phase.shares for phase in phases), 0
    with ExitStack() as going_on:
        going_on.enter_context(code.when(counters.load(_DONE) < total))
        home = _spread(counters.update("addi", _ARRIVED, code.constant(1, "i64")))
        for number, phase in enumerate(phases):
            with code.scope():
                _take_shares(code, phase, counters, _CLAIMED + number, home)
            finished += phase.shares
            if finished < total:
                going_on.enter_context(code.when(_wait(code, counters, finished, pause)))
                code.lines.append("llvm.fence acquire")


def _spread(rank: Value) -> Value:
    """0, 32, 16, 48 and so on: however many workers come, they start far apart."""
    flipped = rank.code.op(f"llvm.intr.bitreverse({rank}) : (i64) -> i64", "i64")
    return (flipped >> 64 - (MOST_SHARES - 1).bit_length()).to("index")


def _take_shares(code: Code, phase: Phase, counters: Memory, place: int, home: Value) -> None:
    one, every = code.constant(1, "i64"), code.constant(-1, "i64") >> 64 - phase.shares
    free, done = code.variable(every), code.variable(code.constant(0, "i64"))
    last = code.variable((home * phase.shares // MOST_SHARES).to("i64"))
    for again in code.repeat():
        ahead = free >> last << last
        last.set(ahead.equals(0).select(free, ahead).math("cttz"))
        bit = one << last
        claimed = counters.update("ori", place, bit)
        is_ours, share = (claimed & bit).equals(0), last.to("index")
        with code.when(is_ours):
            phase.run(code, phase.first_of(share), phase.first_of(share + 1))
        done.set(is_ours.select(done + 1, done))
        free.set(every - (claimed | bit))
        again.set(free.differs_from(0))
    with code.when(done > 0):
        counters.update("addi", _DONE, done)


def _wait(code: Code, counters: Memory, count: int, pause: str) -> Value:
    """Whether so many shares were done in time. For whoever did the last, they always are."""
    with code.scope():
        pauses, done = code.variable(code.index(0)), code.variable(code.index(0))
        for again in code.repeat():
            done.set(counters.load(_DONE))
            pauses.set(pauses + 1)
            with code.when(done < count):
                # The clobber also keeps the load inside the loop.
                code.lines.append(
                    f'llvm.inline_asm has_side_effects "{pause}", "~{{memory}}" : () -> ()'
                )
            again.set((done < count) & (pauses < _MOST_PAUSES))
        return done >= count
