"""Rounds a weight to its nearest codes, on demand and a slab of rows at a time."""

import torch

from sharktank_like.types.layouts import WHOLE, ScaledLayout
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import encode, scale_for
from sharktank_like.types.tensors import InferenceTensor


def round_weight(
    weight: InferenceTensor, dtype: torch.dtype, per_channel: bool
) -> PlanarQuantizedTensor:
    def compute_scale() -> torch.Tensor:
        amax = torch.cat([slab.abs().amax(1, keepdim=True) for _, slab in weight.slabs()])
        return scale_for(amax if per_channel else amax.amax(0, keepdim=True), dtype)

    def compute_codes() -> torch.Tensor:
        codes = torch.empty(weight.shape, dtype=dtype)
        scales = scale.load().expand(len(codes), 1)
        for rows, slab in weight.slabs():
            codes[rows] = encode(slab, scales[rows], dtype)
        return codes

    scale_shape = (weight.shape[0] if per_channel else 1, 1)
    scale = Plane(scale_shape, torch.float32, compute_scale, guarded=True).cached()
    codes = Plane(weight.shape, dtype, compute_codes, guarded=True)
    layout = ScaledLayout((1 if per_channel else WHOLE, WHOLE))
    return PlanarQuantizedTensor(weight.shape, layout, {"codes": codes, "scale": scale})
