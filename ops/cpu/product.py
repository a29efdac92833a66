"""A matrix product over panels, and the ways to share it out between workgroups.

Every output is summed in the order of k, whatever the number of rows. A token's result therefore
does not depend, even in its last bit, on the batch size or on whether it is prefilled or decoded.
"""

import os
from collections.abc import Callable, Iterator, Sequence

import torch

from sharktank_like.ops.channels import PANEL, round_up
from sharktank_like.ops.cpu.arithmetic import Arithmetic, Fields
from sharktank_like.ops.cpu.dispatch import Dispatch, per_workgroup
from sharktank_like.ops.cpu.memory import CACHE_LINE, Memory
from sharktank_like.ops.cpu.panels import Strip
from sharktank_like.ops.mlir import Size, Value
from sharktank_like.ops.tracing import Symbol

_DECODE_BYTES_PER_WORKGROUP = int(os.environ.get("WG", 65536))
_MOST_STREAMED_ROWS = 2
# These three share the 32 KiB of stack that IREE allows, whatever the matrix's size.
_ROWS_PER_WORKGROUP = 128
_DECODED_BYTES = 12288
_ROWS_PER_EXPERT_SCAN = 512

RowOf = Callable[[Value], Value]


class Product:
    def __init__(self, arithmetic: Arithmetic, biases: Symbol | None, output: Symbol) -> None:
        self.arithmetic, self.panels = arithmetic, arithmetic.panels
        self.biases, self.output = biases, output
        self.trace, self.panel_count = output.trace, output.width // PANEL
        self.run = max(1, _DECODE_BYTES_PER_WORKGROUP // self.panels.panel_bytes)
        self.run_count = -(-self.panel_count // self.run)
        self.block = round_up(_ROWS_PER_WORKGROUP, arithmetic.most_rows)

    def decode(self, rows: int) -> None:
        """Few rows: memory is the limit, so each workgroup reads a run of panels once."""
        with per_workgroup(self.trace, "linear_decode", self.run_count) as code:
            for panel in self._panels_of_run(code, code.workgroup):
                if rows <= _MOST_STREAMED_ROWS:
                    self._stream(code, panel, range(rows))
                else:
                    self._in_tiles(code, panel, rows, lambda number: number)

    def prefill(self, rows: Size) -> None:
        """Many rows: arithmetic is the limit. A workgroup takes one panel and a block of rows."""
        workgroups = (rows + (self.block - 1)) // self.block * self.panel_count
        with per_workgroup(self.trace, "linear_prefill", workgroups) as code:
            start = code.workgroup // self.panel_count * self.block
            count = (code.size(rows) - start).at_most(self.block)
            self._in_tiles(code, code.workgroup % self.panel_count, count, start.__add__)

    def decode_experts(self, rows: int, experts: Symbol, expert_count: int) -> None:
        """Each row streams its own expert, and no other is read."""
        with per_workgroup(self.trace, "experts_decode", rows * self.run_count) as code:
            row = code.workgroup // self.run_count
            expert = code.read(experts).load(row).at_least(0).at_most(expert_count - 1)
            for panel in self._panels_of_run(code, code.workgroup % self.run_count):
                self._stream(code, expert * self.panel_count + panel, [row])

    def prefill_experts(self, rows: Size, experts: Symbol, expert_count: int) -> None:
        """A workgroup takes one panel of one expert, and first lists the rows that chose it."""
        scan, per_scan = _ROWS_PER_EXPERT_SCAN, expert_count * self.panel_count
        workgroups = (rows + (scan - 1)) // scan * per_scan
        with per_workgroup(self.trace, "experts_prefill", workgroups) as code:
            panel, start = code.workgroup % per_scan, code.workgroup // per_scan * scan
            chosen, found = code.stack(scan, 1, torch.int32), code.variable(code.index(0))
            for row in code.range(start, (start + scan).at_most(code.size(rows))):
                chosen.store(found, row)
                is_ours = code.read(experts).load(row).equals(panel // self.panel_count)
                found.set(is_ours.select(found + 1, found))
            for first in code.range(0, found, self.block):
                count, listed = (found - first).at_most(self.block), chosen + first
                self._in_tiles(code, panel, count, _looking_up(listed))

    def _panels_of_run(self, code: Dispatch, run: Value) -> Iterator[Value]:
        return code.range(run * self.run, (run * self.run + self.run).at_most(self.panel_count))

    def _stream(self, code: Dispatch, panel: Value, rows: Sequence[Size]) -> None:
        """Uses each weight as it is decoded, with all the sums in registers."""
        sums = [code.variable(code.constant(0, "f32", PANEL)) for _ in rows]
        for k, fields in self.arithmetic.steps(Strip(code, panel, 0, PANEL), 0, self.panels.depth):
            self.arithmetic.add(code, k, fields, rows, sums)
        for row, total in zip(rows, sums, strict=True):
            self._finish(code, panel, row, total)

    def _in_tiles(self, code: Dispatch, panel: Value, count: Size, row_of: RowOf) -> None:
        """Decodes a slab of columns into the L1 cache, and passes every tile of rows over it."""
        arithmetic, depth = self.arithmetic, self.panels.depth
        most = self.block if isinstance(count, Value) else count
        tiles = -(-most // arithmetic.most_rows)
        height = -(-most // tiles)
        slab, totals = _Slab(code, arithmetic), code.stack(tiles * height, PANEL)
        for number in code.range(0, (count + (height - 1)) // height * height):
            totals.row(number).store(0, code.constant(0, "f32", PANEL))
        for start in code.range(0, depth, slab.columns):
            stop = (start + slab.columns).at_most(depth)
            slab.fill(panel, start, stop)
            for first in code.range(0, count, height):  # the last row fills up the last tile
                rows = [row_of((first + n).at_most(count - 1)) for n in range(height)]
                for lane in code.range(0, PANEL, code.lanes):
                    share = first // height * (PANEL // code.lanes) + lane // code.lanes
                    slab.prefetch(panel, stop, share, tiles * (PANEL // code.lanes))
                    places = [totals.row(first + n) + lane for n in range(height)]
                    sums = [code.variable(place.load(0, code.lanes)) for place in places]
                    for k in code.range(start, stop, arithmetic.columns_per_step):
                        arithmetic.add(code, k, slab.fields(k - start, lane), rows, sums)
                    for place, total in zip(places, sums, strict=True):
                        place.store(0, total)
        for number in code.range(0, count):
            self._finish(code, panel, row_of(number), totals.row(number).load(0, PANEL))

    def _finish(self, code: Dispatch, panel: Value, row: Size, value: Value) -> None:
        channel = panel % self.panel_count * PANEL
        if self.panels.scales is not None:
            value *= code.read(self.panels.scales).load(panel * PANEL, PANEL)
        if self.biases is not None:
            value += code.read(self.biases).load(channel, PANEL)
        code.write(self.output).row(row).store(channel, value)


class _Slab:
    """Some columns of a panel, decoded, on the stack: [steps][fields][32]."""

    def __init__(self, code: Dispatch, arithmetic: Arithmetic) -> None:
        self._code, self._arithmetic = code, arithmetic
        width, per_step = arithmetic.fields_per_step * PANEL, arithmetic.columns_per_step
        self.columns = _DECODED_BYTES // (width * 4) * per_step // PANEL * PANEL
        self._memory = code.stack(self.columns // per_step, width)

    def fill(self, panel: Value, start: Value, stop: Value) -> None:
        for k, fields in self._arithmetic.steps(Strip(self._code, panel, 0, PANEL), start, stop):
            for number in range(self._arithmetic.fields_per_step):
                self._step(k - start).store(number * PANEL, fields(number).view("f32"))

    def fields(self, column: Value, lane: Value) -> Fields:
        step = self._step(column) + lane
        return lambda number: step.load(number * PANEL, self._code.lanes)

    def prefetch(self, panel: Value, start: Value, share: Value, shares: int) -> None:
        """Asks for a share of the slab at `start`, so that it arrives while this one is used."""
        panels = self._arithmetic.panels
        size = panels.codes.dtype.itemsize
        per_column, line = panels.panel_bytes // panels.depth // size, CACHE_LINE // size
        length = round_up(-(-self.columns * per_column // shares), line)
        codes = Strip(self._code, panel, 0, PANEL).start(panels.codes)
        for offset in range(0, length, line):
            codes.prefetch(start * per_column + share * length + offset)

    def _step(self, column: Value) -> Memory:
        return self._memory.row(column // self._arithmetic.columns_per_step)


def _looking_up(listed: Memory) -> RowOf:
    return lambda number: listed.load_raw(number).to("index")
