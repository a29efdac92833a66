"""Products of integer weights with int8 inputs, on x86's and Arm's dot-product instructions.

Other processors take the float path, which every layout has.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol
from sharktank_like.ops.kernels.cpu import arm
from sharktank_like.ops.kernels.cpu.arithmetic import Arithmetic, Fields, InputOrder, Sums
from sharktank_like.ops.kernels.cpu.dispatch import CpuDispatch, per_row
from sharktank_like.ops.kernels.cpu.memory import Memory
from sharktank_like.ops.kernels.cpu.packed import BLOCK, PackedPanels, as_grouped
from sharktank_like.ops.kernels.cpu.panels import QUAD, Strip
from sharktank_like.ops.kernels.cpu.rounding import scale_of_row
from sharktank_like.ops.kernels.cpu.x86 import instruction
from sharktank_like.ops.kernels.shared.channels import is_fp4, is_scaled_per_channel
from sharktank_like.ops.kernels.shared.elements import SHRINKAGE, nearest_code
from sharktank_like.ops.registry import Target
from sharktank_like.types.fp4 import FP4, MAGNITUDES
from sharktank_like.types.quantizers import (
    SMALLEST_SCALE,
    BlockQuantizer,
    NarrowQuantizer,
    Quantizer,
)
from sharktank_like.types.tensors import InferenceTensor

_NIBBLE, _LARGEST_INPUT, _LARGEST_INT16 = 4, 127, 32767
LONGEST_STEP = 128
"""Columns that are summed as integers, if neither the weights nor the input changes scale."""
_SIGN_BITS = 0x80808080
_FP4_CENTER = 12
_FP4_INTEGERS = [_FP4_CENTER + sign * int(2 * size) for sign in (1, -1) for size in MAGNITUDES]
"""Twice a 4-bit float is an integer. By code, these are made unsigned."""


def has_integer_product(target: Target, weight: InferenceTensor) -> bool:
    layout = as_grouped(weight)
    if layout is None or layout.has_index or weight.dtype.is_floating_point:
        return False
    return "avx2" in target.features or (arm.DOT_PRODUCT in target.features and not is_fp4(weight))


def takes_blocks(weight: InferenceTensor, quantizer: Quantizer) -> bool:
    """Whether the input changes scale only between steps."""
    if not isinstance(quantizer, BlockQuantizer):
        return True
    is_long = is_scaled_per_channel(weight) and weight.shape[-1] % quantizer.length == 0
    fits = quantizer.length == BLOCK or (is_long and quantizer.length in (2 * BLOCK, LONGEST_STEP))
    return fits and getattr(weight, "origin", (0,))[-1] % BLOCK == 0


class IntegerArithmetic(Arithmetic):
    """A step has columns that share all scales. Its fields are its quads, part after part,
    then the weights' scale and offset. A symmetric layout needs no offset, and one with a scale per
    channel needs neither.
    """

    def __init__(self, panels: PackedPanels, quantizer: Quantizer, amax: Symbol | None) -> None:
        self.panels: PackedPanels = panels
        self._quantizer, self._amax = quantizer, amax
        features = panels.codes.trace.target.features
        self._has_vnni, self._is_arm = "avx512vnni" in features, arm.DOT_PRODUCT in features
        self._sums_in_32_bits = self._has_vnni or self._is_arm
        self._block = quantizer.length if isinstance(quantizer, BlockQuantizer) else None
        self.columns_per_step = panels.unit
        if not panels.has_groups:
            self.columns_per_step = self._block or math.gcd(panels.depth, LONGEST_STEP)
        self._is_fp4 = panels.code_type == FP4
        self._shift = 128 if self._is_arm and panels.layout.bits == 8 else 0
        """Is taken off the codes, where the instruction reads them as signed."""
        self._center = _FP4_CENTER if self._is_fp4 else panels.layout.center - self._shift
        self._bits = max(_FP4_INTEGERS).bit_length() if self._is_fp4 else panels.layout.bits
        self._quads = self.columns_per_step // QUAD
        is_narrow = isinstance(quantizer, NarrowQuantizer)
        self._largest_input = NarrowQuantizer.LARGEST if is_narrow else _LARGEST_INPUT
        # AVX2 sums pairs of products in 16 bits, which whole bytes on both sides would overflow.
        self._parts = 1 if panels.layout.bits < 8 or self._sums_in_32_bits or is_narrow else 2
        self._is_symmetric = not (panels.layout.has_zero or panels.layout.has_offset)
        self._factor_count = 0 if not panels.has_groups else 1 if self._is_symmetric else 2
        self.fields_per_step = self._parts * self._quads + self._factor_count
        self.most_rows = 6 if self._has_vnni and self._is_symmetric else 4
        self.decodes = self._parts > 1 or self._factor_count > 0

    def take_input(self, order: InputOrder) -> None:
        """As quads of codes, and for each step its scale and what the weights' offset adds."""
        x, unit, quantizer = order.x, self.columns_per_step, self._quantizer
        assert self._block in (None, max(BLOCK, unit))
        self._codes = order.new(torch.int32, QUAD)
        self._factors = order.new(torch.float32, unit // 2)
        with per_row(x.trace, "to_int8", x) as (code, row):
            source, length = code.read(x).row(row), max(BLOCK, unit)
            row_scale = None if self._block else scale_of_row(code, x, row, quantizer, self._amax)
            for block in code.range(0, x.width, length):
                largest = source.load(block, length).magnitude_bits().reduce("maxsi").view("f32")
                scale = (largest / self._largest_input).at_least(SMALLEST_SCALE)
                scale = scale if row_scale is None else row_scale
                for k in (block + first for first in range(0, length, unit)):
                    codes = nearest_code(source.load(k, unit) / scale, torch.int8)
                    place = order.origin(code, row, block) + k
                    quads = codes.to("i32").to("i8").view("i32")
                    code.write(self._codes).store_raw(place // QUAD, quads)
                    factors = code.write(self._factors) + place // unit * 2
                    factors.store(0, scale)
                    factors.store(1, self._offset_term(scale, codes.reduce("add")))

    def steps(self, strip: Strip, start: Size, stop: Size) -> Iterator[tuple[Value, Fields]]:
        for block, first_quad in self.panels.units(strip, start, stop, self.columns_per_step):
            k = block * BLOCK + first_quad * QUAD
            yield k, functools.partial(self._field, strip, block, first_quad)

    def add(self, code: CpuDispatch, k: Value, fields: Fields, sums: Sums) -> None:
        inputs = [code.read(self._codes) + origin // QUAD + k // QUAD for origin in sums]
        unit, lanes = self.columns_per_step, next(iter(sums.values())).lanes
        owns = [code.read(self._factors) + (origin // unit + k // unit) * 2 for origin in sums]
        dots = [code.constant(0, "i32", lanes)] * len(sums)
        if self._is_symmetric:
            dots = [own.load(1).view("i32").broadcast(lanes) for own in owns]
        add_dots = self._add_in_32_bits if self._sums_in_32_bits else self._add_in_16_bits
        dots = add_dots(dots, fields, inputs)
        factors = [fields(self._parts * self._quads + n) for n in range(self._factor_count)]
        for own, total, dot in zip(owns, sums.values(), dots, strict=True):
            scale = factors[0] * own.load(0) if factors else own.load(0)
            earlier = total if self._is_symmetric else factors[1].fma(own.load(1), total)
            total.set(dot.to("f32").fma(scale, earlier))

    def _offset_term(self, scale: Value, sum_of_codes: Value) -> Value:
        """With a symmetric layout, it is the integer that a dot product starts from."""
        if self._is_symmetric:
            return (sum_of_codes * -self._center).to("i32").view("f32")
        return scale * sum_of_codes

    def _field(self, strip: Strip, block: Value, first_quad: int, number: int) -> Value:
        part, quad = divmod(number, self._quads)
        if part == self._parts:
            scale, offset = self.panels.factors(strip, block * BLOCK + first_quad * QUAD)
            factor = (scale, scale.fma(self._shift, offset) if self._shift else offset)[quad]
            return factor * (0.5 / SHRINKAGE[FP4]) if self._is_fp4 else factor
        blocks, quad = divmod(first_quad + quad, BLOCK // QUAD)
        word = self.panels.quad(strip, block + blocks, quad)
        if self._is_fp4:
            table = strip.code.vector(_FP4_INTEGERS * (word.lanes // QUAD), "i8")
            return instruction("avx2.pshuf.b", "i8", table, word.view("i8")).view("i32")
        if self._shift:
            return word ^ _SIGN_BITS
        return word if self._parts == 1 else (word >> _NIBBLE * part) & 0x0F0F0F0F

    def _add_in_32_bits(
        self, dots: list[Value], fields: Fields, inputs: Sequence[Memory]
    ) -> list[Value]:
        for quad in range(self._quads):
            codes = fields(quad).view("i32").view("i8")
            for row, source in enumerate(inputs):
                x = source.load_raw(quad).broadcast(codes.lanes // QUAD).view("i8")
                if self._is_arm:
                    dots[row] = arm.add_dots(dots[row], codes, x)
                else:
                    dots[row] = instruction("avx512.vpdpbusd.512", "i32", dots[row], codes, x)
        return dots

    def _add_in_16_bits(
        self, dots: list[Value], fields: Fields, inputs: Sequence[Memory]
    ) -> list[Value]:
        """Adds up as many quads as 16 bits are sure to hold, and widens only their sum."""
        largest_code = 2 ** (self._bits // self._parts) - 1
        together = min(self._quads, _LARGEST_INT16 // (2 * largest_code * self._largest_input))
        for part, first in itertools.product(range(self._parts), range(0, self._quads, together)):
            pairs: dict[int, Value] = {}
            for quad in range(first, first + together):
                weights = fields(part * self._quads + quad).view("i32")
                for row, source in enumerate(inputs):
                    new = _byte_products(weights, source.load_raw(quad).broadcast(weights.lanes))
                    pairs[row] = _pinned(pairs[row] + new if row in pairs else new)
                    if quad == first + together - 1:  # at once, which frees its registers
                        factor = new.code.constant(1 << _NIBBLE * part, "i16", new.lanes)
                        wide = instruction("avx2.pmadd.wd", "i32", pairs[row], factor)
                        dots[row] = _pinned(dots[row] + wide)
        return dots


def _pinned(value: Value) -> Value:
    """Costs nothing. Without it, LLVM does all the additions last, and spills every product."""
    if value.lanes * int(value.element[1:]) > 256:
        low, high = map(_pinned, value.halves())
        return low.joined(high)
    text = f'llvm.inline_asm has_side_effects "", "=v,0" {value} : ({value.type}) -> {value.type}'
    return value.code.op(text, value.element, value.lanes)


def _byte_products(unsigned: Value, signed: Value) -> Value:
    return instruction("avx2.pmadd.ub.sw", "i16", unsigned.view("i8"), signed.view("i8"))
