"""Random tensors in every kind of layout."""

import torch

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.types.layouts import (
    WHOLE,
    GroupedLayout,
    MXFP4Layout,
    NVFP4Layout,
    ScaledLayout,
)
from sharktank_like.types.packing import pack_bits
from tests.helpers.common import FP8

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
    "mxfp4": (MXFP4Layout(), torch.uint8),
    "nvfp4": (NVFP4Layout(), torch.uint8),
}


def random_tensor(name, shape, seed=0):
    """Its values are about 1 / sqrt(K), as a weight's are."""
    layout, code_type = LAYOUTS[name]
    generator = torch.Generator().manual_seed(seed)
    two_level = getattr(layout, "supergroup", None)
    spread = {FP8: 64, torch.int8: 74}.get(code_type) or 2 ** layout.planes()["codes"].bits / 3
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
            data = (uniform * 2 ** layout.planes()["codes"].bits).to(torch.uint8)
        elif spec.dtype:
            size = step if name == "mxfp4" else step / 100 if key == "global_scale" else 100
            data = ((uniform * 3 + 0.3) * size).to(spec.dtype)
        elif two_level and key in ("scale", "offset"):
            data = (uniform * 16).to(torch.uint8 if spec.bits < 8 else torch.int8)
        else:
            data = ((uniform + 0.5) * step * (-spread if "offset" in key else 1)).half()
        planes[key] = pack_bits(data, spec.bits) if spec.bits < 8 else data
    return stl.PlanarQuantizedTensor(shape, layout, planes)


QUICK = [
    "fp8 in tiles",
    "int4 in groups of 128",
    "int4 with a column index",
    "int2 in supergroups",
    "int6 in supergroups",
]
DEPTH = 300


def leaves_in(name):
    """Two weights to fuse and a stack, all cut inside a group, and a table."""
    shapes = {"a": (45, 512), "b": (9, 512), "stack": (3, 40, 512)}
    cut = range(116, 116 + DEPTH)
    leaves = {
        key: random_tensor(name, shape, len(key)).narrow(-1, cut) for key, shape in shapes.items()
    }
    return leaves | {"table": random_tensor(name, (140, 70)), "bias": torch.randn(9)}


def products(x, theta, step):
    weights, quantizer = [theta.tensor("a"), theta.tensor("b")], theta.optional_tensor("q")
    a, b = ops.fused_linear(x, weights, [None, theta.tensor("bias")], quantizer)
    step.tap("a", a)
    return b


def everything(x, theta, step):
    experts = ops.top_k(ops.linear(x, theta.tensor("router")), 2)[1]
    (y,) = ops.expert_linear(
        ops.spread(x, 2), experts, [theta.tensor("stack")], theta.optional_tensor("q")
    )
    step.tap("experts", y)
    step.tap("rows", ops.embedding(ops.top_k(x, 1)[1], theta.tensor("table"), x.dtype, 100))
    return products(x, theta, step)
