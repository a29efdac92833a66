"""Matrix products over panels (see `panels`).

Every output is summed in the order of k, whatever the number of rows. A token's result therefore
does not depend, even in its last bit, on the batch size or on whether it is prefilled or decoded.
"""

from collections.abc import Sequence
from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.ops.cpu.dispatch import Dispatch, per_workgroup
from sharktank_like.ops.cpu.panels import PANEL, Panels, biases_of, is_native, panels_of
from sharktank_like.ops.cpu.tokenwise import convert
from sharktank_like.ops.mlir import Size, Value
from sharktank_like.ops.registry import Target
from sharktank_like.ops.tracing import DECODED_AT_EXPORT, Symbol, Trace
from sharktank_like.types.quantizers import Quantizer
from sharktank_like.types.tensors import InferenceTensor

_CACHE_LINE = 64
_PREFETCH_BYTES = 2048
_DECODE_BYTES_PER_WORKGROUP = 65536
_DECODE_MOST_ROWS = 8
_PREFILL_ROWS_PER_WORKGROUP = 128


def _is_decode(x: Symbol) -> bool:
    return x.fixed_rows is not None and x.fixed_rows <= _DECODE_MOST_ROWS


def _for_decode(target: Target, x: Symbol, weights: Sequence[InferenceTensor], **_: Any) -> bool:
    return is_native(weights[0]) and _is_decode(x)


def _for_prefill(target: Target, x: Symbol, weights: Sequence[InferenceTensor], **_: Any) -> bool:
    return is_native(weights[0]) and not _is_decode(x)


@ops.fused_linear.kernel("cpu", "vector_decode", accepts=_for_decode)
@ops.fused_linear.kernel("cpu", "vector_prefill", accepts=_for_prefill)
@ops.fused_linear.kernel("cpu", "decoded_to_f32", priority=-1, drawback=DECODED_AT_EXPORT)
def panel_linear(
    trace: Trace,
    x: Symbol,
    weights: Sequence[InferenceTensor],
    biases: Sequence[InferenceTensor | None],
    quantizer: Quantizer | None,
    amax: Symbol | None,
    dtype: torch.dtype | None,
) -> list[Symbol]:
    rounded = x if quantizer is None else trace.apply(ops.quantize, x, quantizer, amax)
    inputs = convert(trace, rounded, torch.float32)
    panels = panels_of(trace, weights)
    output = trace.new((*x.shape[:-1], panels.starts[-1]), torch.float32)
    product = _Product(inputs, panels, biases_of(trace, panels, biases), output)
    if x.fixed_rows and _is_decode(x):
        product.decode(trace, x.fixed_rows)
    else:
        product.prefill(trace, x.count_rows())
    output = convert(trace, output, dtype or x.dtype)
    return [output.narrow(at, w.shape[0]) for at, w in zip(panels.starts, weights, strict=False)]


class _Product:
    def __init__(self, x: Symbol, panels: Panels, biases: Symbol | None, output: Symbol) -> None:
        self.x, self.panels, self.biases, self.output = x, panels, biases, output
        self.panel_count = output.width // PANEL

    def decode(self, trace: Trace, rows: int) -> None:
        """Few rows: memory is the limit, so each workgroup streams a run of panels once."""
        panel_bytes = self.panels.depth * PANEL * self.panels.dtype.itemsize
        run = max(1, _DECODE_BYTES_PER_WORKGROUP // panel_bytes)
        with per_workgroup(trace, "linear_decode", -(-self.panel_count // run)) as code:
            first = code.workgroup * run
            for panel in code.range(first, (first + run).at_most(self.panel_count)):
                for row, count in code.chunks(rows, code.most_rows):
                    self._tile(code, panel, row, count)

    def prefill(self, trace: Trace, rows: Size) -> None:
        """Many rows: arithmetic is the limit. A workgroup takes one panel and a block of rows."""
        block = _PREFILL_ROWS_PER_WORKGROUP
        workgroups = (rows + (block - 1)) // block * self.panel_count
        with per_workgroup(trace, "linear_prefill", workgroups) as code:
            panel = code.workgroup % self.panel_count
            start = code.workgroup // self.panel_count * block
            stop = (start + block).at_most(code.size(rows))
            whole_groups = stop - (stop - start) % code.most_rows
            for row in code.range(start, whole_groups, code.most_rows):
                self._tile(code, panel, row, code.most_rows)
            for row in code.range(whole_groups, stop):
                self._tile(code, panel, row, 1)

    def _tile(self, code: Dispatch, panel: Value, first_row: Size, rows: int) -> None:
        """One panel times a few rows, with all their sums in registers."""
        panels = self.panels
        lanes = PANEL if rows <= code.most_rows // 2 else code.lanes
        line = _CACHE_LINE // panels.dtype.itemsize
        inputs = [code.read(self.x).row(first_row + row) for row in range(rows)]
        for lane in code.range(0, PANEL, lanes):
            codes = code.read(panels.codes, panels.dtype) + panel * (panels.depth * PANEL)
            sums = [code.variable(code.constant(0, "f32", lanes)) for _ in inputs]
            for k, steps in code.chunks(panels.depth, 2):
                for element in range(0, steps * PANEL, line):
                    codes.prefetch(k * PANEL + element + _PREFETCH_BYTES // panels.dtype.itemsize)
                for step in range(steps):
                    weights = codes.load((k + step) * PANEL + lane, lanes)
                    for source, total in zip(inputs, sums, strict=True):
                        total.set(weights.fma(source.load(k + step), total))
            for row, total in enumerate(sums):
                self._store(code, first_row + row, panel * PANEL + lane, total)

    def _store(self, code: Dispatch, row: Size, channel: Value, total: Value) -> None:
        if self.panels.scales is not None:
            total = total * code.read(self.panels.scales).load(channel, total.lanes)
        if self.biases is not None:
            total = total + code.read(self.biases).load(channel, total.lanes)
        code.write(self.output).row(row).store(channel, total)
