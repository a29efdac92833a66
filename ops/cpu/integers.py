"""Products of integer weights with int8 inputs, on x86's dot-product instructions.

LLVM does not choose these instructions by itself, so they are named. Other processors take the
float path, which every layout has.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sharktank_like.ops.cpu.dispatch import per_row
from sharktank_like.ops.cpu.packed import QUAD, RUN, PackedPanels, as_grouped
from sharktank_like.ops.cpu.panels import Strip
from sharktank_like.ops.cpu.rounding import scale_of_row
from sharktank_like.ops.elements import nearest_code
from sharktank_like.ops.formulas import scale_from_amax
from sharktank_like.ops.mlir import Size, Value, Variable, type_of
from sharktank_like.ops.registry import Target
from sharktank_like.ops.tracing import Symbol, Trace
from sharktank_like.types.quantizers import Quantizer, RunQuantizer
from sharktank_like.types.tensors import InferenceTensor


def has_integer_product(target: Target, weight: InferenceTensor) -> bool:
    layout = as_grouped(weight)
    if layout is None or layout.has_index or weight.dtype.is_floating_point:
        return False
    return "avx2" in target.features


@dataclass(frozen=True)
class IntegerInputs:
    panels: PackedPanels
    quads: Symbol
    """int32 [..., depth / 4]."""
    factors: Symbol
    """f32 [..., 2 * units]: each unit's scale, and that times the sum of its codes."""

    @classmethod
    def of(
        cls,
        trace: Trace,
        x: Symbol,
        panels: PackedPanels,
        quantizer: Quantizer,
        amax: Symbol | None,
    ) -> "IntegerInputs":
        """`x` is already padded to the panels' depth."""
        unit = panels.unit
        quads = trace.new((*x.shape[:-1], x.width // QUAD), torch.int32)
        factors = trace.new((*x.shape[:-1], 2 * x.width // unit), torch.float32)
        with per_row(trace, "to_int8", x) as (code, row):
            source, output = code.read(x).row(row), code.write(factors).row(row)
            per_run = isinstance(quantizer, RunQuantizer)
            row_scale = None if per_run else scale_of_row(code, x, row, quantizer, amax)
            for run in code.range(0, x.width, RUN):
                if row_scale is None:
                    scale = scale_from_amax(
                        source.load(run, RUN).math("absf").reduce("maxnumf"), torch.int8
                    )
                else:
                    scale = row_scale
                for k in (run + first for first in range(0, RUN, unit)):
                    codes = nearest_code(source.load(k, unit) / scale, torch.int8)
                    code.write(quads).row(row).store_raw(
                        k // QUAD, codes.to("i32").to("i8").view("i32")
                    )
                    output.store(k // unit * 2, scale)
                    output.store(k // unit * 2 + 1, scale * codes.reduce("add"))
        return cls(panels, quads, factors)

    def accumulate(self, strip: Strip, rows: Sequence[Size], sums: Sequence[Variable]) -> None:
        code, panels = strip.code, self.panels
        for run, first_quad in panels.units(strip):
            dots = [code.constant(0, "i32", strip.lanes) for _ in rows]
            for quad in range(first_quad, first_quad + panels.unit // QUAD):
                weights = panels.quad(strip, run, quad)
                for number, row in enumerate(rows):
                    inputs = code.read(self.quads).row(row).load_raw(run * (RUN // QUAD) + quad)
                    dots[number] = self._dot(dots[number], weights, inputs.spread(strip.lanes))
            k = run * RUN + first_quad * QUAD
            scale, offset = panels.factors(strip, k)
            for row, dot, total in zip(rows, dots, sums, strict=True):
                own = code.read(self.factors).row(row) + k // panels.unit * 2
                total.set(dot.to("f32").fma(scale * own.load(0), offset.fma(own.load(1), total)))

    def _dot(self, total: Value, unsigned: Value, signed: Value) -> Value:
        """Adds, in each lane, the four products of its bytes."""
        has_vnni = "avx512vnni" in self.quads.trace.target.features
        if total.lanes > (16 if has_vnni else 8):
            halves = zip(total.halves(), unsigned.halves(), signed.halves(), strict=True)
            low, high = (self._dot(*half) for half in halves)
            return low.joined(high)
        if has_vnni:
            return _intrinsic(
                "avx512.vpdpbusd.512", "i32", total, unsigned.view("i8"), signed.view("i8")
            )
        parts = [(unsigned, 1)]
        if self.panels.layout.bits == 8:  # two such products would overflow 16 bits
            parts = [(unsigned & 0x0F0F0F0F, 1), ((unsigned >> 4) & 0x0F0F0F0F, 16)]
        for part, weight in parts:
            pairs = _intrinsic("avx2.pmadd.ub.sw", "i16", part.view("i8"), signed.view("i8"))
            total = total + _intrinsic(
                "avx2.pmadd.wd", "i32", pairs, total.code.constant(weight, "i16", pairs.lanes)
            )
        return total


def _intrinsic(name: str, element: str, *operands: Value) -> Value:
    """The result fills a register as wide as the first operand."""
    lanes = operands[0].lanes * int(operands[0].element[1:]) // int(element[1:])
    names, types = ", ".join(map(str, operands)), ", ".join(operand.type for operand in operands)
    text = (
        f'llvm.call_intrinsic "llvm.x86.{name}"({names}) : ({types}) -> {type_of(element, lanes)}'
    )
    return operands[0].code.op(text, element, lanes)
