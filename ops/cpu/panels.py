"""How weight matrices are stored for the CPU kernels.

A panel holds 32 output channels, whose values for each k lie together. A vector lane is thus one
output channel: a product needs no sum across lanes, and reads its panel front to back. Matrices
that share an input follow one another, and so do a stack's experts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sharktank_like.ops.channels import PANEL, Channels, is_scaled_per_channel
from sharktank_like.ops.cpu.dispatch import Dispatch
from sharktank_like.ops.cpu.memory import CACHE_LINE, Memory
from sharktank_like.ops.elements import SHRINKAGE
from sharktank_like.ops.mlir import Size, Value
from sharktank_like.ops.tracing import Symbol, Trace
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
import os

_PREFETCH_BYTES = int(os.environ.get("PF", 2048))


@dataclass(frozen=True)
class Strip:
    """Some neighbouring channels of one panel. With 0 lanes, a single one."""

    code: Dispatch
    panel: Value
    lane: Size
    lanes: int

    def start(self, parameter: Symbol) -> Memory:
        """In a parameter that is [panels][any number][32]."""
        return self.code.read(parameter) + (self.panel * (parameter.shape[1] * PANEL) + self.lane)

    def prefetch(self, memory: Memory, first: Size, count: int) -> None:
        """Asks for what lies a little further on than these rows of 32."""
        size = memory.dtype.itemsize
        for byte in range(0, count * PANEL * size if self.lanes else 0, CACHE_LINE):
            memory.prefetch(first * PANEL + (byte + _PREFETCH_BYTES) // size)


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
        rows = self.codes.shape[1]
        assert isinstance(rows, int)
        return rows * PANEL * self.codes.dtype.itemsize

    @abstractmethod
    def columns(self, strip: Strip, start: Size, stop: Size) -> Iterator[tuple[Value, Value]]:
        """Loops over k, from a multiple of 32, and gives the strip's weights for each."""


def is_dense(weight: InferenceTensor) -> bool:
    if isinstance(weight, PrimitiveTensor):
        return weight.dtype in _FLOAT_TYPES
    return is_scaled_per_channel(weight) and weight.dtype.is_floating_point


class DensePanels(Panels):
    """Floats, or fp8 with a scale per channel: [panels][K][32]. Anything else is decoded to f32."""

    def __init__(self, trace: Trace, weights: Sequence[InferenceTensor]) -> None:
        first = weights[0]
        self.channels, self.depth = Channels.of(weights), first.shape[-1]
        self._is_native = is_dense(first)
        self._dtype = first.dtype if self._is_native else torch.float32
        self.codes = trace.parameter("panels", self._pack, *weights)
        if self._is_native and not isinstance(first, PrimitiveTensor):
            self.scales = self.channels.scales(trace, weights, SHRINKAGE.get(first.dtype, 1))

    def columns(self, strip: Strip, start: Size, stop: Size) -> Iterator[tuple[Value, Value]]:
        codes = strip.start(self.codes)
        for k in strip.code.range(start, stop):
            strip.prefetch(codes, k, 1)
            yield k, codes.load(k * PANEL, strip.lanes)

    def _pack(self, *weights: InferenceTensor) -> Plane:
        def elements(weight: InferenceTensor) -> torch.Tensor:
            return (
                next(iter(weight.planes.values())).load()
                if self._is_native
                else weight.dequantize()
            )

        return as_panels(self.channels, weights, elements, self.depth, self._dtype)


def as_panels(
    channels: Channels,
    weights: Sequence[InferenceTensor],
    rows_of: Callable[[Any], torch.Tensor],
    width: int,
    dtype: torch.dtype,
) -> Plane:
    """[panels][width][32], from a function that gives each weight's [..., channels, width]."""

    def load() -> torch.Tensor:
        stacked = channels.stack([rows_of(weight) for weight in weights])
        return stacked.reshape(-1, PANEL, width).transpose(1, 2).contiguous()

    count = math.prod(weights[0].shape[:-2]) * channels.count // PANEL
    return Plane((count, width, PANEL), dtype, load)
