"""NVFP4's global scales, which a GGUF file holds in tensors beside the weight."""

import math
from collections.abc import Mapping

from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice
from sharktank_like.types.layouts import NVFP4Layout
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor


def with_global_scales(stored: Mapping[str, InferenceTensor]) -> dict[str, InferenceTensor]:
    """Moves each `NODE.scale` into `NODE.weight`. A stack has one for each expert."""
    tensors, unused = dict(stored), []
    for name, weight in stored.items():
        if not isinstance(getattr(weight, "layout", None), NVFP4Layout):
            continue
        node = name.removesuffix(".weight")
        if scale := tensors.pop(f"{node}.scale", None):
            tensors[name] = _scaled(weight, scale, f"{node}.scale")
        if tensors.pop(f"{node}.input_scale", None):
            unused.append(node)
    if unused:
        notice(
            f"GGUF does not say how inputs are rounded, so the input_scale of {len(unused)} layers "
            f"is not used (such as {unused[0]})"
        )
    return tensors


def _scaled(weight: InferenceTensor, scale: InferenceTensor, label: str) -> InferenceTensor:
    shape = weight.planes["global_scale"].shape
    if math.prod(scale.shape) != math.prod(shape):
        raise InputError(f"{label} is {scale.describe()}, but needs {math.prod(shape)} numbers")
    plane = Plane.of(scale.dequantize().reshape(shape))
    return weight.with_planes(weight.shape, weight.planes | {"global_scale": plane})
