"""Panels of codes that have their scales in groups, or fewer than 8 bits.

Each block of 32 columns takes `bits` 32-bit words per channel. A word's four bytes belong to four
neighbouring columns, a *quad*, which is what integer dot products take. With 4 bits:

    word 0:  byte 0 = [k4|k0]  byte 1 = [k5|k1]  byte 2 = [k6|k2]  byte 3 = [k7|k3]

so one shift and one mask give a quad. A width that does not divide 8 is cut into slices that do,
such as 4 + 2 for 6 bits, each with words of its own. A block is a row, whose words are dealt out
to the streams. Scales and the like keep their stored types, in one stream each.
"""

import functools
import operator
from collections.abc import Iterator, Sequence

import torch
from torch.nn import functional

from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.panels import QUAD, FloatPanels, Quad, Strip, as_panels, rows_of
from sharktank_like.ops.kernels.cpu.processors import reading_of
from sharktank_like.ops.kernels.shared.channels import (
    PANEL,
    Channels,
    is_fp4,
    is_scaled_per_channel,
    round_up,
)
from sharktank_like.ops.kernels.shared.elements import SHRINKAGE, from_stored
from sharktank_like.ops.kernels.shared.formulas import group_factors
from sharktank_like.types.fp4 import FP4
from sharktank_like.types.layouts import WHOLE, FP4Layout, GroupedLayout, ScaledLayout
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import CODE_TYPES
from sharktank_like.types.tensors import InferenceTensor

BLOCK = 32
SMALLEST_GROUP = 16

_EACH_BYTE = 0x01010101
_FACTOR_BYTES_AHEAD = 1024


def as_grouped(weight: InferenceTensor) -> GroupedLayout | None:
    """The layout that these panels would store the weight in, if they can."""
    layout = getattr(weight, "layout", None)
    if isinstance(layout, ScaledLayout) and weight.dtype in CODE_TYPES:
        layout = GroupedLayout(8, layout.block[-1], center=128 if weight.dtype == torch.int8 else 0)
    elif isinstance(layout, FP4Layout):
        layout = GroupedLayout(4, layout.planes()["scale"].block[-1])
    fits = isinstance(layout, GroupedLayout) and (
        layout.has_index or layout.group % SMALLEST_GROUP == 0
    )
    return layout if fits else None


class PackedPanels(FloatPanels):
    def __init__(self, trace: Trace, weights: Sequence[InferenceTensor]) -> None:
        first, layout = weights[0], as_grouped(weights[0])
        assert isinstance(first, PlanarQuantizedTensor) and layout is not None
        self.layout, self.channels, self._like = layout, Channels.of(weights), first
        self.code_type = FP4 if is_fp4(first) else first.dtype
        self.has_groups = not is_scaled_per_channel(first)
        self.lead = first.origin[-1] % BLOCK  # so that blocks begin where groups do
        self.depth = round_up(self.lead + first.shape[-1], BLOCK)
        self.unit = SMALLEST_GROUP if layout.group % BLOCK else BLOCK
        """How many columns in a row are sure to share their factors."""
        self._streams = reading_of(trace.target).streams
        self.codes = trace.parameter("packed", self._pack_codes, *weights)
        self._shares_a_byte = layout.has_offset and layout.factor_bits <= 4
        keys = [
            key
            for key in first.planes
            if key not in ("codes", "global_scale")
            and not (key == "offset" and self._shares_a_byte)
        ]
        self.scales = self.channels.global_scales(trace, weights)
        if not self.has_groups:
            self.scales, keys = self.channels.scales(trace, weights, 1), []
        self._planes = {key: self._parameter(trace, key, weights) for key in keys}

    def quads(self, strip: Strip, start: Size, stop: Size) -> Iterator[tuple[Value, Quad]]:
        def decode(k: Value, word: Value, shared: tuple[Value, Value] | None, byte: int) -> Value:
            scale, offset = shared or self.factors(strip, k + byte)
            return self._as_float(word >> 8 * byte).fma(scale, offset)

        for block, first_quad in self.units(strip, start, stop, self.unit):
            first = block * BLOCK + first_quad * QUAD
            shared = None if self.layout.has_index else self.factors(strip, first)
            for quad in strip.code.range(first_quad, first_quad + self.unit // QUAD):
                k = block * BLOCK + quad * QUAD
                yield k, functools.partial(decode, k, self.quad(strip, block, quad), shared)

    def units(
        self, strip: Strip, start: Size, stop: Size, unit: int
    ) -> Iterator[tuple[Value, int]]:
        """Loops over runs of `unit` columns, each as its first block and its first quad in that."""
        blocks = -(-unit // BLOCK)
        for block in strip.code.range(start // BLOCK, stop // BLOCK, blocks):
            for first_quad in range(0, BLOCK // QUAD, unit // QUAD):
                yield block, first_quad

    def quad(self, strip: Strip, block: Value, quad: Size) -> Value:
        """Per channel, a word of four unsigned codes."""
        parts = []
        for lowest, size in _slices(self.layout.bits):
            was_read = isinstance(quad, int) and quad % (8 // size) > 0
            find = strip.at if was_read else strip.reading
            word = find(self.codes, block, lowest + quad // (8 // size)).load_raw(0, strip.lanes)
            if size < 8:
                shift = quad % (8 // size) * size
                word = word >> (shift if isinstance(shift, int) else shift.to("i32"))
                word = word & (2**size - 1) * _EACH_BYTE
            parts.append(word << lowest)
        return functools.reduce(operator.or_, parts)

    def factors(self, strip: Strip, k: Value) -> tuple[Value, Value]:
        """The scale and the offset at a column."""
        if not self.has_groups:
            one = strip.code.constant(1, "f32", strip.lanes)
            return one, one * -self.layout.center
        column = (k - self.lead).at_least(0).at_most(self._like.shape[-1] - 1)

        def plane(key: str) -> Value:
            stored = self._planes["scale" if key == "offset" and self._shares_a_byte else key]
            group = self._group(strip, key, column).at_most(rows_of(stored) - 1)
            if self.layout.has_index:
                place = strip.at(stored, group)
            else:
                place = strip.reading(stored, group, bytes_ahead=_FACTOR_BYTES_AHEAD)
            if self._shares_a_byte and key in ("scale", "offset"):
                byte = place.load_raw(0, strip.lanes).to("i32", signed=False)
                return (byte & 15 if key == "scale" else byte >> 4).to("f32")
            return place.load(0, strip.lanes)

        scale, offset = group_factors(self.layout, plane)
        scale_type = self._like.planes["scale"].dtype
        return scale * (SHRINKAGE.get(self.code_type, 1) * SHRINKAGE.get(scale_type, 1)), offset

    def _group(self, strip: Strip, key: str, column: Value) -> Value:
        spec = self.layout.planes()[key]
        if spec.indexed_by:
            expert = strip.panel // (self.channels.count // PANEL)
            index = strip.code.read(self._planes[spec.indexed_by]).row(expert)
            return index.load_raw(column).to("index").at_least(0)
        block, origin = spec.block[-1], self._like.origin[-1]
        return strip.code.index(0) if block == WHOLE else (column + origin % block) // block

    def _as_float(self, word: Value) -> Value:
        """The code in each word's lowest byte."""
        if self.code_type == FP4:
            return from_stored(word, FP4)
        if self._like.dtype.is_floating_point:
            return from_stored(word.to("i8"), self._like.dtype)
        return (word & 0xFF).to("f32")

    def _pack_codes(self, *weights: InferenceTensor) -> Plane:
        def words(weight: PlanarQuantizedTensor) -> torch.Tensor:
            codes = weight.unpacked_plane("codes").view(torch.uint8)
            codes = codes ^ 0x80 if weight.dtype == torch.int8 else codes
            codes = functional.pad(codes, (self.lead, self.depth - self.lead - codes.shape[-1]))
            quads = codes.contiguous().view(torch.int32).unflatten(-1, (-1, BLOCK // QUAD))
            parts = []
            for lowest, size in _slices(self.layout.bits):
                fields = quads if size == 8 else (quads >> lowest) & (2**size - 1) * _EACH_BYTE
                fields = fields.unflatten(-1, (size, 8 // size)).unbind(-1)
                shifted = (field << size * number for number, field in enumerate(fields))
                parts.append(functools.reduce(operator.or_, shifted))
            return torch.cat(parts, -1).flatten(-2)

        bits, blocks = self.layout.bits, self.depth // BLOCK
        sizes = blocks * bits, torch.int32, bits, self._streams
        return as_panels(self.channels, weights, words, *sizes)

    def _parameter(self, trace: Trace, key: str, weights: Sequence[InferenceTensor]) -> Symbol:
        if key == "group_index":
            return trace.parameter(
                key, lambda w: w.planes[key].map(torch.Tensor.int, dtype=torch.int32), *weights
            )

        def per_channel(weight: PlanarQuantizedTensor) -> torch.Tensor:
            values = weight.rows_of_plane(key)
            shared = key == "scale" and self._shares_a_byte
            return values | weight.rows_of_plane("offset") << 4 if shared else values

        def pack(*tensors: InferenceTensor) -> Plane:
            width, dtype = self._like.plane_width(key), self._like.planes[key].dtype
            return as_panels(self.channels, tensors, per_channel, width, dtype)

        return trace.parameter(f"packed.{key}", pack, *weights)


def _slices(bits: int) -> Iterator[tuple[int, int]]:
    """The lowest bit and the size of each slice. Its first word has that number too."""
    lowest = 0
    for size in (8, 4, 2, 1):
        if bits & size:
            yield lowest, size
            lowest += size
