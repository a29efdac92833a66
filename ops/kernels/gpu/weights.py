"""How weights lie in a GPU's memory. Quantized ones stay so, and are decoded as they are read."""

import math
from collections.abc import Sequence

import torch

from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.gpu.dispatch import GpuDispatch
from sharktank_like.ops.kernels.shared.channels import (
    Channels,
    has_known_layout,
    is_fp4,
    is_scaled_per_channel,
    pad_columns,
    round_up,
)
from sharktank_like.ops.kernels.shared.elements import SHRINKAGE, from_stored
from sharktank_like.ops.kernels.shared.formulas import group_factors
from sharktank_like.support.errors import InputError
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.fp4 import FP4
from sharktank_like.types.layouts import WHOLE, GroupedLayout
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor

DEPTH_MULTIPLE = 32
"""Matrix instructions take whole tiles, so inputs are padded to a multiple of this."""


def is_grouped(weight: InferenceTensor) -> bool:
    is_quantized = isinstance(weight, PlanarQuantizedTensor) and has_known_layout(weight)
    return is_quantized and not is_scaled_per_channel(weight)


class Stacked:
    """Floats, or 8-bit codes with a scale per channel: the matrices one below another, padded.

    Floats are stored in the activations' type, which matrix instructions want on both sides.
    """

    def __init__(
        self, trace: Trace, weights: Sequence[InferenceTensor], floats: torch.dtype
    ) -> None:
        self.trace, self.weights, self.channels = trace, weights, Channels.of(weights)
        self.depth = round_up(weights[0].shape[-1], DEPTH_MULTIPLE)
        self.is_scaled = is_scaled_per_channel(weights[0])
        self.dtype = weights[0].dtype if self.is_scaled else floats
        if self.dtype == torch.float8_e4m3fn and "fnuz" in trace.target.features:
            self.dtype = torch.float8_e4m3fnuz
        self.matrix = trace.parameter(dtype_name(self.dtype), self._pack, *weights)

    def scales(self, *, of_codes: bool) -> Symbol | None:
        """For what a matrix instruction makes of the codes, or else for what `unscaled` gives."""
        if not self.is_scaled:
            return None
        halved = 2 if self.dtype != self.weights[0].dtype else 1
        shrunk = 1 if of_codes else SHRINKAGE.get(self.dtype, 1)
        return self.channels.scales(self.trace, self.weights, halved * shrunk)

    def unscaled(self, code: GpuDispatch, channel: Value, column: Value, expert: Size = 0) -> Value:
        row = channel if isinstance(expert, int) else expert * self.channels.count + channel
        return code.at(self.matrix, row, column)

    def _pack(self, *weights: InferenceTensor) -> Plane:
        def load() -> torch.Tensor:
            stacked = self.channels.stack([self._elements(weight) for weight in weights])
            return pad_columns(stacked, self.depth)

        return Plane((*weights[0].shape[:-2], self.channels.count, self.depth), self.dtype, load)

    def _elements(self, weight: InferenceTensor) -> torch.Tensor:
        if self.is_scaled:
            codes = weight.planes["codes"].load()
            return codes if codes.dtype == self.dtype else to_fnuz(codes)
        values = weight.dequantize(self.dtype)
        if self.dtype == torch.float16 != weight.dtype and values.isinf().any():
            raise InputError(f"{weight.name} overflows float16; choose another --activation-dtype")
        return values


def to_fnuz(codes: torch.Tensor) -> torch.Tensor:
    """The same bits mean half as much, except that e4m3fn's -0 would be NaN."""
    bits = codes.view(torch.uint8)
    return bits.where(bits != 0x80, 0).view(torch.float8_e4m3fnuz)


class Grouped:
    """Any other layout: the planes just as the dataset has them."""

    def __init__(self, trace: Trace, weight: PlanarQuantizedTensor) -> None:
        self.weight, self.weights, self.channels = weight, [weight], Channels.of([weight])
        self.depth = round_up(weight.shape[-1], DEPTH_MULTIPLE)
        keys = [key for key in weight.planes if key != "global_scale"]
        self.planes = {key: self._parameter(trace, key) for key in keys}
        self._global_scales = self.channels.global_scales(trace, self.weights)

    def scales(self, *, of_codes: bool) -> Symbol | None:
        return self._global_scales

    def unscaled(self, code: GpuDispatch, channel: Value, column: Value, expert: Size = 0) -> Value:
        """The value without any global scale. Padding repeats the edge."""
        layout, (rows, columns) = self.weight.layout, self.weight.shape[-2:]
        channel = channel.at_most(rows - 1) if rows < self.channels.count else channel
        column = column.at_most(columns - 1) if columns < self.depth else column

        def plane(key: str) -> Value:
            return self._plane(code, key, expert, channel, column)

        if isinstance(layout, GroupedLayout):
            scale, offset = group_factors(layout, plane)
            return plane("codes").fma(scale, offset)
        code_type = FP4 if is_fp4(self.weight) else self.weight.dtype
        scale = plane("scale") * SHRINKAGE.get(self.weight.planes["scale"].dtype, 1)
        return plane("codes") * SHRINKAGE.get(code_type, 1) * scale

    def _parameter(self, trace: Trace, key: str) -> Symbol:
        return trace.parameter(key, lambda weight: weight.planes[key], self.weight)

    def _plane(
        self, code: GpuDispatch, key: str, expert: Size, channel: Value, column: Value
    ) -> Value:
        spec, plane = self.weight.layout.planes()[key], self.planes[key]
        row, place = (
            index if block == 1 else 0 if block == WHOLE else (index + origin % block) // block
            for index, block, origin in zip(
                (channel, column), spec.block[-2:], self.weight.origin[-2:], strict=True
            )
        )
        if math.prod(self.weight.planes[key].shape[:-2]) > 1:
            row = expert * plane.shape[-2] + row
        if spec.indexed_by:
            group = self._plane(code, spec.indexed_by, expert, channel, column)
            place = group.to("i32").to("index").at_least(0).at_most(plane.width - 1)
        if spec.bits == 8:
            return code.at(plane, row, place)

        first_bit = code.index(place) * spec.bits
        window = code.raw(plane, row, first_bit // 8).to("i32", signed=False)
        if 8 % spec.bits:  # a code may run on into the next byte
            following = code.raw(plane, row, (first_bit // 8 + 1).at_most(plane.width - 1))
            window = window | (following.to("i32", signed=False) << 8)
        field = (window >> (first_bit % 8).to("i32")) & (2**spec.bits - 1)
        return from_stored(field, FP4) if is_fp4(self.weight) else field.to("f32")


Matrices = Stacked | Grouped


def laid_out(
    trace: Trace, weights: Sequence[InferenceTensor], floats: torch.dtype
) -> list[Matrices]:
    grouped = [w for w in weights if isinstance(w, PlanarQuantizedTensor) and is_grouped(w)]
    return [Grouped(trace, weight) for weight in grouped] or [Stacked(trace, weights, floats)]
