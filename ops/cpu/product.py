"""A matrix product over panels, and the ways to share it out between workgroups.

Every output is summed in the order of k, whatever the number of rows. A token's result therefore
does not depend, even in its last bit, on the batch size or on whether it is prefilled or decoded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from sharktank_like.ops.channels import PANEL
from sharktank_like.ops.cpu.dispatch import Dispatch, per_workgroup
from sharktank_like.ops.cpu.integers import IntegerInputs
from sharktank_like.ops.cpu.panels import Panels, Strip
from sharktank_like.ops.mlir import Size, Value, Variable
from sharktank_like.ops.tracing import Symbol

_DECODE_BYTES_PER_WORKGROUP = 65536
_ROWS_PER_WORKGROUP = 128
_ROWS_PER_EXPERT_SCAN = 1024


@dataclass(frozen=True)
class FloatInputs:
    panels: Panels
    x: Symbol

    def accumulate(self, strip: Strip, rows: Sequence[Size], sums: Sequence[Variable]) -> None:
        inputs = [strip.code.read(self.x).row(row) for row in rows]
        for k, weights in self.panels.columns(strip):
            for source, total in zip(inputs, sums, strict=True):
                total.set(weights.fma(source.load(k), total))


class Product:
    def __init__(
        self, inputs: FloatInputs | IntegerInputs, biases: Symbol | None, output: Symbol
    ) -> None:
        self.inputs, self.panels, self.biases, self.output = inputs, inputs.panels, biases, output
        self.trace, self.panel_count = output.trace, output.width // PANEL
        self.run = max(1, _DECODE_BYTES_PER_WORKGROUP // self.panels.panel_bytes)
        self.run_count = -(-self.panel_count // self.run)

    def decode(self, rows: int) -> None:
        """Few rows: memory is the limit, so each workgroup streams a run of panels once."""
        with per_workgroup(self.trace, "linear_decode", self.run_count) as code:
            for panel in self._panels_of_run(code, code.workgroup):
                for first, count in code.chunks(rows, self._most_rows(code)):
                    self._tile(code, panel, [first + row for row in range(count)])

    def prefill(self, rows: Size) -> None:
        """Many rows: arithmetic is the limit. A workgroup takes one panel and a block of rows."""
        block = _ROWS_PER_WORKGROUP
        workgroups = (rows + (block - 1)) // block * self.panel_count
        with per_workgroup(self.trace, "linear_prefill", workgroups) as code:
            panel, most = code.workgroup % self.panel_count, self._most_rows(code)
            start = code.workgroup // self.panel_count * block
            stop = (start + block).at_most(code.size(rows))
            whole_tiles = stop - (stop - start) % most
            for first in code.range(start, whole_tiles, most):
                self._tile(code, panel, [first + row for row in range(most)])
            for row in code.range(whole_tiles, stop):
                self._tile(code, panel, [row])

    def decode_experts(self, rows: int, experts: Symbol, expert_count: int) -> None:
        """Each row streams its own expert, and no other is read."""
        with per_workgroup(self.trace, "experts_decode", rows * self.run_count) as code:
            row = code.workgroup // self.run_count
            expert = code.read(experts).load(row).at_least(0).at_most(expert_count - 1)
            for panel in self._panels_of_run(code, code.workgroup % self.run_count):
                self._tile(code, panel, [row], expert)

    def prefill_experts(self, rows: Size, experts: Symbol, expert_count: int) -> None:
        """A workgroup takes one panel of one expert, and first lists the rows that chose it."""
        block, per_block = _ROWS_PER_EXPERT_SCAN, expert_count * self.panel_count
        workgroups = (rows + (block - 1)) // block * per_block
        with per_workgroup(self.trace, "experts_prefill", workgroups) as code:
            panel, start = code.workgroup % self.panel_count, code.workgroup // per_block * block
            expert, most = code.workgroup % per_block // self.panel_count, self._most_rows(code)
            chosen, found = code.stack(block, 1, torch.int64), code.variable(code.index(0))
            for row in code.range(start, (start + block).at_most(code.size(rows))):
                chosen.store(found, row)
                found.set(code.read(experts).load(row).equals(expert).select(found + 1, found))
            for first in code.range(0, found, most):  # the last row fills up the last tile
                tile = [chosen.load((first + row).at_most(found - 1)) for row in range(most)]
                self._tile(code, panel, tile, expert)

    def _panels_of_run(self, code: Dispatch, run: Value) -> Iterator[Value]:
        return code.range(run * self.run, (run * self.run + self.run).at_most(self.panel_count))

    def _most_rows(self, code: Dispatch) -> int:
        """An integer product holds a second set of sums."""
        return code.most_rows // 2 if isinstance(self.inputs, IntegerInputs) else code.most_rows

    def _tile(self, code: Dispatch, panel: Value, rows: Sequence[Size], expert: Size = 0) -> None:
        """One panel times a few rows, with all their sums in registers."""
        lanes = PANEL if len(rows) <= self._most_rows(code) // 2 else code.lanes
        stored_panel = panel + expert * self.panel_count
        for lane in code.range(0, PANEL, lanes):
            sums = [code.variable(code.constant(0, "f32", lanes)) for _ in rows]
            self.inputs.accumulate(Strip(code, stored_panel, lane, lanes), rows, sums)
            for row, total in zip(rows, sums, strict=True):
                value: Value = total
                if self.panels.scales is not None:
                    value *= code.read(self.panels.scales).load(stored_panel * PANEL + lane, lanes)
                if self.biases is not None:
                    value += code.read(self.biases).load(panel * PANEL + lane, lanes)
                code.write(self.output).row(row).store(panel * PANEL + lane, value)
