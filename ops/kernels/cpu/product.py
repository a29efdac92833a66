"""A matrix product over panels, and the ways to share it out between workgroups.

Every output is summed in the order of k, whatever the number of rows. A token's result therefore
does not depend, even in its last bit, on the batch size or on whether it is prefilled or decoded.
"""

from collections.abc import Callable, Iterator, Sequence

import torch

from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol
from sharktank_like.ops.kernels.cpu.arithmetic import Arithmetic, Fields, InputOrder
from sharktank_like.ops.kernels.cpu.dispatch import CpuDispatch, per_workgroup
from sharktank_like.ops.kernels.cpu.memory import CACHE_LINE, Memory
from sharktank_like.ops.kernels.cpu.panels import Strip, rows_of
from sharktank_like.ops.kernels.cpu.processors import most_streamed_rows
from sharktank_like.ops.kernels.shared.channels import PANEL, round_up

_DECODE_BYTES_PER_WORKGROUP = 65536
# These three share the 32 KiB of stack that IREE allows, whatever the matrix's size.
_ROWS_PER_WORKGROUP = 96
_DECODED_BYTES = 16384
_ROWS_PER_EXPERT_SCAN = 512
_PREFETCHING_TILES = 8  # a block may have far fewer rows than it has room for

RowOf = Callable[[Value], Value]


class Product:
    def __init__(
        self, arithmetic: Arithmetic, x: Symbol, biases: Symbol | None, output: Symbol
    ) -> None:
        self.arithmetic, self.panels = arithmetic, arithmetic.panels
        self.x, self.biases, self.output = x, biases, output
        self.trace, self.panel_count = output.trace, output.width // PANEL
        groups = self.panel_count * self.panels.panel_bytes // _DECODE_BYTES_PER_WORKGROUP
        self.group_count = min(self.panel_count, max(2, 1 << groups.bit_length()))
        """A power of two, which the usual numbers of cores divide."""
        if self.trace.is_decoding:  # a phase keeps neighbours together by itself
            self.group_count = self.panel_count
        self.block_rows = round_up(_ROWS_PER_WORKGROUP, arithmetic.most_rows)

    def decode(self, rows: int) -> None:
        """Few rows: memory is the limit, so each workgroup reads a group of panels once."""
        tiled = rows > most_streamed_rows(self.trace.target)
        order = self._take_input(tiled=tiled)
        with per_workgroup(self.trace, "linear_decode", self.group_count) as code:
            for panel in self._panels_of_group(code, code.workgroup):
                if tiled:
                    self._in_tiles(code, order, panel, rows, lambda number: number)
                else:
                    self._stream(code, order, panel, range(rows))

    def prefill(self, rows: Size) -> None:
        """Many rows: arithmetic is the limit. A workgroup takes one panel and a block of rows."""
        order = self._take_input(tiled=True)
        workgroups = (rows + (self.block_rows - 1)) // self.block_rows * self.panel_count
        with per_workgroup(self.trace, "linear_prefill", workgroups) as code:
            total, height = code.index(code.size(rows)), self.arithmetic.most_rows
            blocks = (total + (self.block_rows - 1)) // self.block_rows
            size = (total + (blocks * height - 1)) // (blocks * height) * height  # evenly
            start = code.workgroup // self.panel_count * size
            count = (total - start).at_most(size)
            panel = code.workgroup % self.panel_count
            self._in_tiles(code, order, panel, count, lambda number: start + number)

    def decode_experts(self, rows: int, experts: Symbol, expert_count: int) -> None:
        """Each row streams its own expert, and no other is read."""
        order = self._take_input(tiled=False)
        with per_workgroup(self.trace, "experts_decode", rows * self.group_count) as code:
            row = code.workgroup // self.group_count
            expert = code.read(experts).load(row)
            with code.when((expert >= 0) & (expert < expert_count)):
                for panel in self._panels_of_group(code, code.workgroup % self.group_count):
                    self._stream(code, order, expert * self.panel_count + panel, [row])

    def prefill_experts(self, rows: Size, experts: Symbol, expert_count: int) -> None:
        """A workgroup takes one panel of one expert, and first lists the rows that chose it."""
        order = self._take_input(tiled=True)
        scan, per_scan = _ROWS_PER_EXPERT_SCAN, expert_count * self.panel_count
        workgroups = (rows + (scan - 1)) // scan * per_scan
        with per_workgroup(self.trace, "experts_prefill", workgroups) as code:
            panel, start = code.workgroup % per_scan, code.workgroup // per_scan * scan
            chosen, found = code.stack(scan, 1, torch.int32), code.variable(code.index(0))
            for row in code.range(start, (start + scan).at_most(code.size(rows))):
                chosen.store(found, row)
                is_ours = code.read(experts).load(row).equals(panel // self.panel_count)
                found.set(is_ours.select(found + 1, found))
            for first in code.range(0, found, self.block_rows):
                count, listed = (found - first).at_most(self.block_rows), chosen + first
                self._in_tiles(code, order, panel, count, _looking_up(listed, count))

    def _take_input(self, *, tiled: bool) -> InputOrder:
        arithmetic, whole = self.arithmetic, round_up(self.panels.depth, PANEL)
        steps = _DECODED_BYTES // (arithmetic.fields_per_step * PANEL * torch.float32.itemsize)
        unit = max(PANEL, arithmetic.columns_per_step)
        slabs = -(-whole // (steps * arithmetic.columns_per_step // unit * unit))
        slab = round_up(-(-whole // slabs), unit)
        order = InputOrder(self.x, slab if tiled else whole, arithmetic.most_rows)
        arithmetic.take_input(order)
        return order

    def _panels_of_group(self, code: CpuDispatch, group: Value) -> Iterator[Value]:
        return code.range(*(n * self.panel_count // self.group_count for n in (group, group + 1)))

    def _stream(
        self, code: CpuDispatch, order: InputOrder, panel: Value, rows: Sequence[Size]
    ) -> None:
        """Uses each weight as it is decoded, with all the sums in registers."""
        zero = code.constant(0, "f32", PANEL)
        sums = {order.origin(code, row, 0): code.variable(zero) for row in rows}
        for k, fields in self.arithmetic.steps(Strip(code, panel, 0, PANEL), 0, self.panels.depth):
            self.arithmetic.add(code, k, fields, sums)
        for row, total in zip(rows, sums.values(), strict=True):
            self._finish(code, panel, 0, row, total)

    def _in_tiles(
        self, code: CpuDispatch, order: InputOrder, panel: Value, count: Size, row_of: RowOf
    ) -> None:
        """Brings a slab of columns into the L1 cache, and passes every tile of rows over it."""
        arithmetic, depth = self.arithmetic, self.panels.depth
        most = self.block_rows if isinstance(count, Value) else count
        tiles = -(-most // arithmetic.most_rows)
        height, strips = -(-most // tiles), PANEL // code.lanes
        slab, totals = _Slab(code, arithmetic, order.columns), code.stack(tiles * height, PANEL)
        for number in code.range(0, (count + (height - 1)) // height * height):
            totals.row(number).store(0, code.constant(0, "f32", PANEL))
        for start in code.range(0, depth, slab.columns):
            stop = (start + slab.columns).at_most(depth)
            slab.fill(panel, start, stop)
            for first in code.range(0, count, height):
                rows = [row_of(first + n) for n in range(height)]
                origins = [order.origin(code, row, start) for row in rows]
                for lane in code.range(0, PANEL, code.lanes):
                    share = first // height * strips + lane // code.lanes
                    slab.prefetch(panel, stop, share, min(tiles, _PREFETCHING_TILES) * strips)
                    with code.when(stop.equals(depth)):
                        self._prefetch_output(code, panel, lane, rows)
                    places = [totals.row(first + n) + lane for n in range(height)]
                    sums = [code.variable(place.load(0, code.lanes)) for place in places]
                    for k, fields in slab.steps(panel, lane, start, stop):
                        arithmetic.add(code, k, fields, dict(zip(origins, sums, strict=True)))
                    for n, total in enumerate(sums):
                        places[n].store(0, total)
                        with code.when(stop.equals(depth) & (first + n < count)):
                            self._finish(code, panel, lane, rows[n], total)

    def _prefetch_output(
        self, code: CpuDispatch, panel: Value, lane: Value, rows: Sequence[Value]
    ) -> None:
        """A store that misses the cache would hold up all later ones."""
        strip = code.write(self.output) + (panel % self.panel_count * PANEL + lane)
        for row in rows:
            for offset in range(0, code.lanes, CACHE_LINE // self.output.dtype.itemsize):
                strip.row(row).prefetch(offset)

    def _finish(self, code: CpuDispatch, panel: Value, lane: Size, row: Size, total: Value) -> None:
        channel = panel % self.panel_count * PANEL + lane
        value = self.arithmetic.result(code, row, total)
        if self.panels.scales is not None:
            value *= code.read(self.panels.scales).load(panel * PANEL + lane, value.lanes)
        if self.biases is not None:
            value += code.read(self.biases).load(channel, value.lanes)
        code.write(self.output).row(row).store(channel, value)


class _Slab:
    """Some columns of a panel. If decoded, they lie on the stack: [steps][fields][32]."""

    def __init__(self, code: CpuDispatch, arithmetic: Arithmetic, columns: int) -> None:
        self._code, self._arithmetic, self.columns = code, arithmetic, columns
        steps = columns // arithmetic.columns_per_step
        if arithmetic.decodes:
            self._memory = code.stack(steps, arithmetic.fields_per_step * PANEL)

    def fill(self, panel: Value, start: Value, stop: Value) -> None:
        if not self._arithmetic.decodes:
            return
        for k, fields in self._arithmetic.steps(Strip(self._code, panel, 0, PANEL), start, stop):
            for number in range(self._arithmetic.fields_per_step):
                self._step(k - start).store(number * PANEL, fields(number).view("f32"))

    def steps(
        self, panel: Value, lane: Value, start: Value, stop: Value
    ) -> Iterator[tuple[Value, Fields]]:
        code, arithmetic = self._code, self._arithmetic
        if not arithmetic.decodes:
            strip = Strip(code, panel, lane, code.lanes, is_cached=True)
            yield from arithmetic.steps(strip, start, stop)
            return
        for k in code.range(start, stop, arithmetic.columns_per_step):
            yield k, self._fields(self._step(k - start) + lane)

    def prefetch(self, panel: Value, start: Value, share: Value, shares: int) -> None:
        """Asks for a share of the slab at `start`, so that it arrives while this one is used."""
        panels = self._arithmetic.panels
        columns_per_row = panels.depth // rows_of(panels.codes)
        length = -(-self.columns // columns_per_row * panels.codes.width // shares)
        first = start // columns_per_row * panels.codes.width + share * length
        with self._code.when(share < shares):
            Strip(self._code, panel, 0, PANEL).prefetch(panels.codes, first, length)

    def _fields(self, step: Memory) -> Fields:
        return lambda number: step.load(number * PANEL, self._code.lanes)

    def _step(self, column: Value) -> Memory:
        return self._memory.row(column // self._arithmetic.columns_per_step)


def _looking_up(listed: Memory, count: Value) -> RowOf:
    return lambda number: listed.load_raw(number.at_most(count - 1)).to("index")
