"""How weight matrices are stored for the CPU kernels.

    W[N, K]  ->  [N / 32][K][32]

A panel holds 32 output channels, and for each k their 32 weights lie together. A vector lane is
thus one output channel: a product needs no sum across lanes, and reads its panel front to back.
Each matrix is padded to whole panels, and those that share an input are stacked.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from sharktank_like.ops.elements import SHRINKAGE
from sharktank_like.ops.tracing import Symbol, Trace, decoded
from sharktank_like.types.layouts import WHOLE, ScaledLayout
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import CODE_TYPES
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor

PANEL = 32

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Panels:
    codes: Symbol
    dtype: torch.dtype
    """What `codes` holds; the parameter itself is plain bytes."""
    scales: Symbol | None
    """One f32 per channel."""
    starts: list[int]
    """Each matrix's first channel, and then the number of channels."""
    depth: int


def is_native(weight: InferenceTensor) -> bool:
    """Whether the kernels can read this weight as it is stored."""
    if isinstance(weight, PlanarQuantizedTensor):
        layout = weight.layout
        per_channel = isinstance(layout, ScaledLayout) and layout.block[1] == WHOLE
        return per_channel and weight.dtype in CODE_TYPES
    return weight.dtype in _FLOAT_TYPES


def panels_of(trace: Trace, weights: Sequence[InferenceTensor]) -> Panels:
    first = weights[0]
    starts = [0, *itertools.accumulate(_padded(weight.shape[0]) for weight in weights)]
    codes = trace.parameter("panels", _pack_codes, *weights)
    scaled = is_native(first) and not isinstance(first, PrimitiveTensor)
    scales = trace.parameter("scales", _pack_scales, *weights) if scaled else None
    return Panels(codes, _codes(first).dtype, scales, starts, first.shape[1])


def biases_of(
    trace: Trace, panels: Panels, biases: Sequence[InferenceTensor | None]
) -> Symbol | None:
    """One f32 per channel, with zeros for the matrices that have no bias."""
    starts = [start for start, bias in zip(panels.starts, biases, strict=False) if bias]

    def pack(*present: InferenceTensor) -> Plane:
        return _channel_vector(panels.starts[-1], starts, [bias.dequantize for bias in present])

    return trace.parameter("biases", pack, *filter(None, biases)) if starts else None


def _padded(channels: int) -> int:
    return channels + -channels % PANEL


def _codes(weight: InferenceTensor) -> Plane:
    return next(iter(weight.planes.values())) if is_native(weight) else decoded(weight)


def _pack_codes(*weights: InferenceTensor) -> Plane:
    planes = [_codes(weight) for weight in weights]
    depth, itemsize = weights[0].shape[1], planes[0].dtype.itemsize
    same_size_integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[itemsize]

    def pack_one(plane: Plane) -> torch.Tensor:
        codes = plane.load().view(same_size_integer)
        if len(codes) % PANEL:
            codes = functional.pad(codes, (0, 0, 0, -len(codes) % PANEL))
        return codes.unflatten(0, (-1, PANEL)).transpose(1, 2)

    def load() -> torch.Tensor:
        return torch.cat([pack_one(plane) for plane in planes]).contiguous().view(torch.int8)

    count = sum(_padded(weight.shape[0]) for weight in weights) // PANEL
    return Plane((count, depth, PANEL * itemsize), torch.int8, load)


def _pack_scales(*weights: PlanarQuantizedTensor) -> Plane:
    def scales(weight: PlanarQuantizedTensor) -> Callable[[], torch.Tensor]:
        factor = SHRINKAGE.get(weight.dtype, 1.0)
        return lambda: (weight.spread_plane("scale").float()[:, 0] * factor).expand(weight.shape[0])

    *starts, total = [0, *itertools.accumulate(_padded(weight.shape[0]) for weight in weights)]
    return _channel_vector(total, starts, [scales(weight) for weight in weights])


def _channel_vector(
    size: int, starts: Sequence[int], parts: Sequence[Callable[[], torch.Tensor]]
) -> Plane:
    def load() -> torch.Tensor:
        vector = torch.zeros(size)
        for start, part in zip(starts, parts, strict=True):
            values = part()
            vector[start : start + len(values)] = values
        return vector

    return Plane((size,), torch.float32, load)
