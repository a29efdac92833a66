"""Stacking the matrices that share an input, and the vectors that go with their channels."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.types.layouts import WHOLE, FP4Layout, GroupedLayout, ScaledLayout
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import CODE_TYPES
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor

PANEL = 32
"""Each matrix is padded to a multiple of this many output channels."""

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Channels:
    """Where each matrix's output channels lie among those of all."""

    spans: tuple[range, ...]
    count: int

    @classmethod
    def of(cls, weights: Sequence[InferenceTensor]) -> "Channels":
        sizes = [weight.shape[-2] for weight in weights]
        *starts, count = [0, *itertools.accumulate(round_up(size, PANEL) for size in sizes)]
        return cls(tuple(range(a, a + n) for a, n in zip(starts, sizes, strict=True)), count)

    def split(self, output: Symbol) -> list[Symbol]:
        return [output.narrow(span.start, len(span)) for span in self.spans]

    def stack(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """From [..., channels, width] each, to [..., count, width], padded with zeros."""
        padded = []
        for part, span in zip(parts, self.spans, strict=True):
            bits = part.view(_INTEGERS[part.dtype.itemsize])  # torch cannot pad fp8
            padding = -len(span) % PANEL
            padded.append(functional.pad(bits, (0, 0, 0, padding)) if padding else bits)
        return (torch.cat(padded, -2) if len(padded) > 1 else padded[0]).view(parts[0].dtype)

    def scales(
        self, trace: Trace, weights: Sequence[InferenceTensor], factor: float, key: str = "scale"
    ) -> Symbol:
        """f32 [..., count], from a plane that has a value per channel or per tensor."""

        def pack(*tensors: PlanarQuantizedTensor) -> Plane:
            def load() -> torch.Tensor:
                parts = [tensor.rows_of_plane(key).float() * factor for tensor in tensors]
                return self.stack(parts)[..., 0]

            shape = (*tensors[0].shape[:-2], self.count)
            return Plane(shape, torch.float32, load)

        return trace.parameter(f"{key}s*{factor:g}", pack, *weights)

    def global_scales(self, trace: Trace, weights: Sequence[InferenceTensor]) -> Symbol | None:
        """NVFP4's, which can wait until a product is summed."""
        has_any = "global_scale" in weights[0].planes
        return self.scales(trace, weights, 1, "global_scale") if has_any else None

    def biases(self, trace: Trace, biases: Sequence[InferenceTensor | None]) -> Symbol | None:
        """f32 [count], from the first of `biases`, with zeros for the matrices that have none."""
        biases = biases[: len(self.spans)]
        spans = [span for span, bias in zip(self.spans, biases, strict=True) if bias]

        def pack(*present: InferenceTensor) -> Plane:
            def load() -> torch.Tensor:
                vector = torch.zeros(self.count)
                for span, bias in zip(spans, present, strict=True):
                    vector[span.start : span.stop] = bias.dequantize()
                return vector

            return Plane((self.count,), torch.float32, load)

        return trace.parameter("biases", pack, *filter(None, biases)) if spans else None


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def pad_columns(data: torch.Tensor, width: int) -> torch.Tensor:
    if data.shape[-1] == width:
        return data
    bits = data.view(_INTEGERS[data.dtype.itemsize])
    return functional.pad(bits, (0, width - data.shape[-1])).view(data.dtype)


def has_known_layout(weight: InferenceTensor) -> bool:
    """Any other is a user's, and is left to their kernel or to the op's definition."""
    layout = getattr(weight, "layout", None)
    is_ours = isinstance(layout, ScaledLayout | GroupedLayout | FP4Layout)
    return isinstance(weight, PrimitiveTensor) or is_ours


def is_fp4(weight: InferenceTensor) -> bool:
    return isinstance(getattr(weight, "layout", None), FP4Layout)


def is_scaled_per_channel(weight: InferenceTensor) -> bool:
    """Or per tensor: either way, the scale can wait until a product is summed."""
    layout = weight.layout if isinstance(weight, PlanarQuantizedTensor) else None
    return (
        isinstance(layout, ScaledLayout)
        and layout.block[-1] == WHOLE
        and weight.dtype in CODE_TYPES
    )


def for_experts(product: Callable[..., list[Symbol]]) -> Callable[..., list[Symbol]]:
    """A kernel for `expert_linear`, from one for `fused_linear` that also takes `experts`."""

    def emit(trace: Trace, x: Symbol, experts: Symbol, weights: Any, *rest: Any) -> list[Symbol]:
        return product(trace, x, weights, [None] * len(weights), *rest, experts)

    return emit
