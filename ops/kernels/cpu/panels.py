"""How weight matrices are stored for the CPU kernels.

A panel holds 32 output channels, whose values for each k lie together. A vector lane is thus one
output channel, and a product needs no sum across lanes. Matrices that share an input follow one
another, and so do a stack's experts.

Most cores read memory up to 1.5 times as fast from several places at once as from one. So the
columns of all panels are dealt out to as many streams as suit the processor. Here are four:

    stream 0:   panel 0: k0 k4 k8 ...   panel 1: k0 k4 k8 ...
    stream 1:   panel 0: k1 k5 k9 ...   panel 1: k1 k5 k9 ...
    ...

What a step of the product takes is a *row*, and the shape is [streams][panels][rows][n x 32].
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from sharktank_like.ops.checks import FLOATS
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.dispatch import CpuDispatch
from sharktank_like.ops.kernels.cpu.memory import CACHE_LINE, Memory
from sharktank_like.ops.kernels.cpu.processors import reading_of
from sharktank_like.ops.kernels.shared.channels import (
    PANEL,
    Channels,
    is_scaled_per_channel,
    pad_columns,
    round_up,
)
from sharktank_like.ops.kernels.shared.elements import SHRINKAGE
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor

QUAD = 4


@dataclass(frozen=True)
class Strip:
    """Some neighbouring channels of one panel. With 0 lanes, a single one."""

    code: CpuDispatch
    panel: Value
    lane: Size
    lanes: int
    is_cached: bool = False
    """It was asked for already."""

    def at(self, parameter: Symbol, row: Size, number: Size = 0) -> Memory:
        """One of a row's vectors."""
        streams, (_, panels, rows, length) = streams_of(parameter), parameter.shape
        first_row = (self.panel + number % streams * panels) * rows
        offset = (first_row + row) * length + number // streams * PANEL
        return self.code.read(parameter) + (offset + self.lane)

    def reading(
        self, parameter: Symbol, row: Size, number: Size = 0, bytes_ahead: int | None = None
    ) -> Memory:
        """`at`, with a prefetch further on. Those are a tenth faster one by one than in bursts."""
        place, size = self.at(parameter, row, number), parameter.dtype.itemsize
        reading = reading_of(parameter.trace.target)
        ahead = bytes_ahead or reading.bytes_ahead
        for offset in range(0, 0 if self.is_cached else self.lanes * size, CACHE_LINE):
            place.prefetch((ahead + offset) // size, reading.locality)
        return place

    def prefetch(self, parameter: Symbol, first: Size, count: int) -> None:
        """Asks for `count` elements of every stream."""
        line = CACHE_LINE // parameter.dtype.itemsize
        for stream in range(streams_of(parameter)):
            for offset in range(0, count, line):
                self.at(parameter, 0, stream).prefetch(first + offset)


Quad = Callable[[int], Value]
"""Gives the weights of one of four neighbouring columns."""


class Panels:
    channels: Channels
    codes: Symbol
    depth: int
    """The number of inputs, padding included."""
    lead: int = 0
    """How much of that padding comes first."""
    scales: Symbol | None = None
    """f32 per channel, for the sums."""

    @property
    def panel_bytes(self) -> int:
        codes = self.codes
        return streams_of(codes) * rows_of(codes) * codes.width * codes.dtype.itemsize


class FloatPanels(Panels, ABC):
    """Those that can be read as f32."""

    @abstractmethod
    def quads(self, strip: Strip, start: Size, stop: Size) -> Iterator[tuple[Value, Quad]]:
        """Loops over k in fours, from a multiple of 32, and gives the strip's weights."""


def streams_of(parameter: Symbol) -> int:
    return cast(int, parameter.shape[0])


def rows_of(parameter: Symbol) -> int:
    """Of one panel, in one stream."""
    return cast(int, parameter.shape[2])


def is_dense(weight: InferenceTensor) -> bool:
    if isinstance(weight, PrimitiveTensor):
        return weight.dtype in FLOATS
    return is_scaled_per_channel(weight) and weight.dtype.is_floating_point


class DensePanels(FloatPanels):
    """Floats, or fp8 with a scale per channel. Anything else is decoded to f32."""

    def __init__(self, trace: Trace, weights: Sequence[InferenceTensor]) -> None:
        first = weights[0]
        self.channels, self.depth = Channels.of(weights), round_up(first.shape[-1], QUAD)
        self._is_native, self._streams = is_dense(first), reading_of(trace.target).streams
        self._dtype = first.dtype if self._is_native else torch.float32
        self.codes = trace.parameter("panels", self._pack, *weights)
        if self._is_native and not isinstance(first, PrimitiveTensor):
            self.scales = self.channels.scales(trace, weights, SHRINKAGE.get(first.dtype, 1))

    def quads(self, strip: Strip, start: Size, stop: Size) -> Iterator[tuple[Value, Quad]]:
        def load(row: Value, column: int) -> Value:
            return strip.reading(self.codes, row, column).load(0, strip.lanes)

        for row in strip.code.range(start // QUAD, stop // QUAD):
            yield row * QUAD, functools.partial(load, row)

    def _pack(self, *weights: InferenceTensor) -> Plane:
        def elements(weight: InferenceTensor) -> torch.Tensor:
            stored = next(iter(weight.planes.values()))
            values = stored.load() if self._is_native else weight.dequantize()
            return pad_columns(values, self.depth)

        sizes = self.depth, self._dtype, QUAD, self._streams
        return as_panels(self.channels, weights, elements, *sizes)


def as_panels(
    channels: Channels,
    weights: Sequence[InferenceTensor],
    values_of: Callable[[Any], torch.Tensor],
    width: int,
    dtype: torch.dtype,
    per_row: int = 1,
    most_streams: int = 1,
) -> Plane:
    """From a function that gives each weight's [..., channels, width]."""
    streams = per_row if per_row <= most_streams else math.gcd(per_row, most_streams)
    count = math.prod(weights[0].shape[:-2]) * channels.count // PANEL
    shape = streams, count, width // per_row, per_row // streams * PANEL

    def load() -> torch.Tensor:
        stacked = channels.stack([values_of(weight) for weight in weights])
        dealt = stacked.reshape(-1, PANEL, width // streams, streams)
        return dealt.permute(3, 0, 2, 1).contiguous().view(shape)

    return Plane(shape, dtype, load)
