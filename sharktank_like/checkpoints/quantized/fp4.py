"""Weights of 4-bit floats, and the method `mxfp4` of gpt-oss.

Every format here holds two codes in a byte, the first in its low half, as we do.
"""

import math

import torch

from sharktank_like.checkpoints.quantized import scales
from sharktank_like.checkpoints.quantized.modules import FLOATS, Reader, StoredModule
from sharktank_like.models.families.settings import Settings
from sharktank_like.types.fp4 import MX_BLOCK, MX_SCALE, NV_BLOCK, NV_SCALE
from sharktank_like.types.layouts import MXFP4Layout, NVFP4Layout
from sharktank_like.types.packing import packed_size
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane, Shape
from sharktank_like.types.quantizers import SMALLEST_SCALE

_EXPERTS = ("gate_up_proj", "down_proj")


def gpt_oss(config: Settings) -> Reader:
    def read(module: StoredModule) -> None:
        for key in _EXPERTS:
            if f"{key}_blocks" in module or f"{key}_scales" in module:
                module.leaves[key] = _take_experts(module, key)

    return read


def take_mxfp4(module: StoredModule, key: str) -> PlanarQuantizedTensor:
    shape, codes = _take_codes(module, key)
    scale = _take_exponents(module, "weight_scale", scales.block_counts(shape, (1, MX_BLOCK)))
    return PlanarQuantizedTensor(shape, MXFP4Layout(), {"codes": codes, "scale": scale})


def take_nvfp4(module: StoredModule, key: str, global_scale: torch.Tensor) -> PlanarQuantizedTensor:
    shape, codes = _take_codes(module, key)
    scale = module.take("weight_scale", [NV_SCALE], scales.block_counts(shape, (1, NV_BLOCK)))
    whole = Plane.of(global_scale.reshape(1, 1))
    planes = {"codes": codes, "scale": Plane.of(scale), "global_scale": whole}
    return PlanarQuantizedTensor(shape, NVFP4Layout(), planes)


def take_global_scale(module: StoredModule, key: str, *, divides: bool = False) -> torch.Tensor:
    """As a factor. With `divides`, the format stores the reciprocal."""
    stored = module.take(key, FLOATS)
    if math.prod(stored.shape) != 1:
        module.refuse(f"has {key} of the shape {list(stored.shape)}, where NVFP4 has one number")
    scale = 1 / stored.load().float() if divides else stored.load().float()
    if not SMALLEST_SCALE <= scale < math.inf:
        module.refuse(f"has {key} that is not positive and finite")
    return scale


def _take_codes(module: StoredModule, key: str) -> tuple[Shape, Plane]:
    stored = module.take(key, [torch.uint8], (None, None))
    outputs, inputs = stored.shape[0], 2 * stored.shape[1]
    if stored.shape[1] != packed_size(inputs, 4):
        module.refuse(f"has {inputs} inputs, where 4-bit floats come in blocks of 16 or 32")
    return (outputs, inputs), stored


def _take_exponents(module: StoredModule, key: str, shape: Shape) -> Plane:
    stored = module.take(key, (torch.uint8, MX_SCALE), shape)
    return stored.map(lambda data: data.view(MX_SCALE), dtype=MX_SCALE)


def _take_experts(module: StoredModule, key: str) -> PlanarQuantizedTensor:
    """[experts, out, in], although the same model in floats has [experts, in, out]."""
    stored = module.take(f"{key}_blocks", [torch.uint8], (None, None, None, MX_BLOCK // 2))
    count, outputs, blocks, size = stored.shape
    planes = {
        "codes": stored.map(lambda data: data.flatten(2), (count, outputs, blocks * size)),
        "scale": _take_exponents(module, f"{key}_scales", (count, outputs, blocks)),
    }
    return PlanarQuantizedTensor((count, outputs, blocks * MX_BLOCK), MXFP4Layout(), planes)
