"""Random tensors in every kind of layout."""

import torch

import sharktank_like as stl
from sharktank_like.types.layouts import WHOLE, GroupedLayout, ScaledLayout
from sharktank_like.types.packing import pack_bits
from tests.helpers import FP8

LAYOUTS = {  # the layout, and the type of its codes
    "fp8 per channel": (ScaledLayout((1, WHOLE)), FP8),
    "fp8 per tensor": (ScaledLayout((WHOLE, WHOLE)), FP8),
    "fp8 in tiles": (ScaledLayout((128, 128)), FP8),
    "int8 per channel": (ScaledLayout((1, WHOLE)), torch.int8),
    "int8 in groups of 32": (ScaledLayout((1, 32)), torch.int8),
    "int4 in groups of 32": (GroupedLayout(4, 32, center=8), torch.uint8),
    "int4 in groups of 128": (GroupedLayout(4, 128, has_zero=True), torch.uint8),
    "int4 per channel": (GroupedLayout(4, WHOLE, has_zero=True), torch.uint8),
    "int4 with a column index": (GroupedLayout(4, 32, has_zero=True, has_index=True), torch.uint8),
    "uint8 in groups of 64": (GroupedLayout(8, 64, has_zero=True), torch.uint8),
    "int5 with offsets": (GroupedLayout(5, 32, has_offset=True), torch.uint8),
    "int2 in supergroups": (
        GroupedLayout(2, 16, has_offset=True, supergroup=256, factor_bits=4),
        torch.uint8,
    ),
    "int3 in supergroups": (GroupedLayout(3, 16, center=4, supergroup=256), torch.uint8),
    "int6 in supergroups": (GroupedLayout(6, 16, center=32, supergroup=256), torch.uint8),
}


def random_tensor(name, shape, seed=0):
    """Its values are about 1 / sqrt(K), as a weight's are."""
    layout, code_type = LAYOUTS[name]
    generator = torch.Generator().manual_seed(seed)
    two_level = getattr(layout, "supergroup", None)
    spread = {FP8: 64, torch.int8: 74}.get(code_type) or 2**layout.bits / 3
    step = shape[-1] ** -0.5 / spread / (8 if two_level else 1)
    planes = {}
    for key, spec in layout.planes().items():
        blocks = (1,) * (len(shape) - 2) + spec.block
        size = [-(-n // block) if block else 1 for n, block in zip(shape, blocks, strict=True)]
        uniform = torch.rand(size, generator=generator)
        if key == "group_index":
            data = (uniform.argsort() // layout.group).int()
        elif key == "codes" and code_type != torch.uint8:
            data = ((uniform - 0.5) * 254).to(code_type)
        elif key in ("codes", "zero"):
            data = (uniform * 2**layout.bits).to(torch.uint8)
        elif two_level and key in ("scale", "offset"):
            data = (uniform * 16).to(torch.uint8 if spec.bits < 8 else torch.int8)
        else:
            data = ((uniform + 0.5) * step * (-spread if "offset" in key else 1)).half()
        planes[key] = pack_bits(data, spec.bits) if spec.bits < 8 else data
    return stl.PlanarQuantizedTensor(shape, layout, planes)
