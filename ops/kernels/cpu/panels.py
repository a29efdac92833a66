"""How weight matrices are stored for the CPU kernels.

A panel holds 32 output channels, whose values for each k lie together. A vector lane is thus one
output channel, and a product needs no sum across lanes. Matrices that share an input follow one
another, and so do a stack's experts.

A core reads memory up to 1.5 times as fast from several places at once as from one. So the rows of
all panels are dealt out to a few streams, [streams][panels][rows][32]:

    stream 0:   panel 0: k0 k4 k8 ...   panel 1: k0 k4 k8 ...
    stream 1:   panel 0: k1 k5 k9 ...   panel 1: k1 k5 k9 ...
    ...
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

_PREFETCH_BYTES = 1536


@dataclass(frozen=True)
class Strip:
    """Some neighbouring channels of one panel. With 0 lanes, a single one."""

    code: CpuDispatch
    panel: Value
    lane: Size
    lanes: int
    is_cached: bool = False
    """It was asked for already."""

    def start(self, parameter: Symbol, stream: Size = 0) -> Memory:
        _, panels, rows, _ = parameter.shape
        first_row = (self.panel + stream * panels) * rows
        return self.code.read(parameter) + (first_row * PANEL + self.lane)

    def prefetch(self, parameter: Symbol, first: Size, count: int) -> None:
        """Asks for `count` elements of every stream."""
        line = CACHE_LINE // parameter.dtype.itemsize
        for stream in range(streams_of(parameter) if self.lanes else 0):
            for offset in range(0, count, line):
                self.start(parameter, stream).prefetch(first + offset)

    def prefetch_after(self, parameter: Symbol, row: Value) -> None:
        ahead = _PREFETCH_BYTES // parameter.dtype.itemsize
        self.prefetch(parameter, row * PANEL + ahead, 0 if self.is_cached else PANEL)


Quad = Callable[[int], Value]
"""Gives the weights of one of four neighbouring columns."""


class Panels(ABC):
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
        return streams_of(self.codes) * rows_of(self.codes) * PANEL * self.codes.dtype.itemsize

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


class DensePanels(Panels):
    """Floats, or fp8 with a scale per channel. Anything else is decoded to f32."""

    def __init__(self, trace: Trace, weights: Sequence[InferenceTensor]) -> None:
        first = weights[0]
        self.channels, self.depth = Channels.of(weights), round_up(first.shape[-1], QUAD)
        self._is_native = is_dense(first)
        self._dtype = first.dtype if self._is_native else torch.float32
        self.codes = trace.parameter("panels", self._pack, *weights)
        if self._is_native and not isinstance(first, PrimitiveTensor):
            self.scales = self.channels.scales(trace, weights, SHRINKAGE.get(first.dtype, 1))

    def quads(self, strip: Strip, start: Size, stop: Size) -> Iterator[tuple[Value, Quad]]:
        def load(row: Value, column: int) -> Value:
            return strip.start(self.codes, column).load(row * PANEL, strip.lanes)

        for row in strip.code.range(start // QUAD, stop // QUAD):
            strip.prefetch_after(self.codes, row)
            yield row * QUAD, functools.partial(load, row)

    def _pack(self, *weights: InferenceTensor) -> Plane:
        def elements(weight: InferenceTensor) -> torch.Tensor:
            stored = next(iter(weight.planes.values()))
            values = stored.load() if self._is_native else weight.dequantize()
            return pad_columns(values, self.depth)

        return as_panels(self.channels, weights, elements, self.depth, self._dtype, QUAD)


def as_panels(
    channels: Channels,
    weights: Sequence[InferenceTensor],
    values_of: Callable[[Any], torch.Tensor],
    width: int,
    dtype: torch.dtype,
    streams: int = 1,
) -> Plane:
    """From a function that gives each weight's [..., channels, width]."""

    def load() -> torch.Tensor:
        stacked = channels.stack([values_of(weight) for weight in weights])
        dealt = stacked.reshape(-1, PANEL, width // streams, streams)
        return dealt.permute(3, 0, 2, 1).contiguous()

    count = math.prod(weights[0].shape[:-2]) * channels.count // PANEL
    return Plane((streams, count, width // streams, PANEL), dtype, load)
