"""Our weights and quantizers as compressed-tensors stores them: the inverse of `compressed`."""

import math

import torch

from sharktank_like.checkpoints.quantized.modules import StoredModule
from sharktank_like.checkpoints.quantized.scales import FP8, PER_ROW, PER_TENSOR, with_sign_of
from sharktank_like.checkpoints.quantized.words import pack_words, word_count
from sharktank_like.models.families.settings import Options
from sharktank_like.types.layouts import (
    WHOLE,
    FP4Layout,
    GroupedLayout,
    Layout,
    NVFP4Layout,
    ScaledLayout,
)
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane, Shape
from sharktank_like.types.quantizers import (
    BlockQuantizer,
    DynamicScaledQuantizer,
    FP4Quantizer,
    NVFP4Quantizer,
    Quantizer,
    StaticScaledQuantizer,
)
from sharktank_like.types.tensors import Leaf, PrimitiveTensor

_TYPES = {FP8: "float", torch.int8: "int"}
_SMALLEST_GROUP = 16
_DIVIDED = "groups must divide a row, so some are split into smaller ones with the same scale"


def compress(module: StoredModule) -> Options | None:
    """Replaces the module's leaves. Returns its entry of `config_groups`, if it is quantized."""
    if "premul_input" in module:
        module.refuse("has a premul_input: a scaling that could not be folded into another layer")
    weight, inputs = module.leaves.get("weight"), module.leaves.pop("q_input", None)
    if not isinstance(weight, PlanarQuantizedTensor):
        if inputs is not None:
            module.refuse("rounds its input, but not its weight")
        return None
    del module.leaves["weight"]
    if isinstance(weight.layout, FP4Layout):
        group = _compress_fp4(module, weight)
    else:
        group = _compress_weight(module, weight, has_inputs=inputs is not None)
    if isinstance(inputs, BlockQuantizer):
        _require_whole_blocks(module, inputs.length, weight.shape[1])
    return group | {"input_activations": inputs and _compress_inputs(module, inputs)}


def compress_cache(module: StoredModule, key: str, quantizer: Leaf, heads: int | None) -> Options:
    """`module` is the attention. With `heads`, there is a scale for each."""
    assert isinstance(quantizer, StaticScaledQuantizer)
    scale = quantizer.scale.expand(heads).reshape(-1, 1, 1) if heads else quantizer.scale.view(1)
    module.leaves[key] = PrimitiveTensor(scale)
    return _rounding(module, quantizer) | {"strategy": "attn_head" if heads else "tensor"}


def _compress_inputs(module: StoredModule, quantizer: Leaf) -> Options:
    if isinstance(quantizer, StaticScaledQuantizer):
        module.leaves["input_scale"] = PrimitiveTensor(quantizer.scale.view(1))
        return _rounding(module, quantizer) | {"strategy": "tensor"}
    if isinstance(quantizer, NVFP4Quantizer):
        module.leaves["input_global_scale"] = PrimitiveTensor(1 / quantizer.scale.view(1))
        return _fp4_rounding(quantizer.layout) | {"dynamic": "local"}
    if isinstance(quantizer, FP4Quantizer):
        return _fp4_rounding(quantizer.layout) | {"dynamic": True}
    if isinstance(quantizer, BlockQuantizer):
        return _rounding(module, quantizer) | _strategy((1, quantizer.length)) | {"dynamic": True}
    assert isinstance(quantizer, DynamicScaledQuantizer)
    if quantizer.amax_bound is not None:
        module.refuse(f"limits the amax of its input to {quantizer.amax_bound:g}")
    return _rounding(module, quantizer) | {"strategy": quantizer.per, "dynamic": True}


def _rounding(module: StoredModule, quantizer: Quantizer) -> Options:
    if quantizer.dtype not in _TYPES:
        module.refuse(f"rounds {quantizer.describe()}")
    return {"num_bits": 8, "type": _TYPES[quantizer.dtype], "symmetric": True, "dynamic": False}


def _fp4_rounding(layout: Layout) -> Options:
    is_nvfp4 = isinstance(layout, NVFP4Layout)
    return {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "dynamic": False,
        "strategy": "tensor_group" if is_nvfp4 else "group",
        "group_size": layout.planes()["scale"].block[-1],
        "scale_dtype": str(FP8 if is_nvfp4 else torch.uint8),
    }


def _require_whole_blocks(module: StoredModule, size: int, inputs: int) -> None:
    if inputs % size:
        module.refuse(f"has blocks of {size}, which do not divide its {inputs} inputs")


def _compress_fp4(module: StoredModule, weight: PlanarQuantizedTensor) -> Options:
    rounding, scale = _fp4_rounding(weight.layout), weight.planes["scale"]
    if any(weight.origin):
        module.refuse("is a slice that begins inside a block")
    _require_whole_blocks(module, rounding["group_size"], weight.shape[1])
    planes = {"weight_packed": weight.planes["codes"], "weight_scale": scale}
    if isinstance(weight.layout, NVFP4Layout):
        factor = weight.planes["global_scale"]
        planes["weight_global_scale"] = factor.map(lambda data: 1 / data.view(1), (1,))
    else:
        planes["weight_scale"] = scale.map(lambda data: data.view(torch.uint8), dtype=torch.uint8)
    module.leaves |= {key: PrimitiveTensor(plane) for key, plane in planes.items()}
    return {"format": f"{weight.layout.kind}-pack-quantized", "weights": rounding}


def _compress_weight(
    module: StoredModule, weight: PlanarQuantizedTensor, has_inputs: bool
) -> Options:
    bits, block = _measure(module, weight)
    (outputs, inputs), is_float = weight.shape, weight.dtype == FP8
    block, repeats = _dividing(module, block, inputs)
    is_packed = not is_float and (bits < 8 or not has_inputs)
    per_group = {
        key: _repeated(plane, repeats, inputs // block[1]) if repeats > 1 else plane
        for key, plane in weight.planes.items()
        if key != "codes"
    }
    scale, zero = per_group["scale"], per_group.get("zero")
    if block == PER_TENSOR:
        scale = scale.map(torch.flatten, (1,))
    planes = {"weight_scale": scale}
    codes = Plane(weight.shape, weight.dtype, lambda: weight.unpacked_plane("codes"))
    if is_packed:
        planes["weight_packed"] = _packed(codes, bits)
        planes["weight_shape"] = Plane.of(torch.tensor([outputs, inputs]))
    else:
        planes["weight"] = with_sign_of(codes, torch.int8)
    if zero is not None and is_packed:  # down the rows
        packed = _packed(zero.map(torch.t, zero.shape[::-1]), bits)
        planes["weight_zero_point"] = packed.map(torch.t, packed.shape[::-1])
    elif zero is not None:
        planes["weight_zero_point"] = with_sign_of(zero, torch.int8)
    module.leaves |= {key: PrimitiveTensor(plane) for key, plane in planes.items()}
    kind = "float" if is_float else "int"
    rounding = {"num_bits": bits, "type": kind, "symmetric": zero is None, "dynamic": False}
    return {
        "format": f"{'pack' if is_packed else kind}-quantized",
        "weights": rounding | _strategy(block),
    }


def _measure(module: StoredModule, weight: PlanarQuantizedTensor) -> tuple[int, Shape]:
    """The bits of a code, and the block that shares a scale."""
    layout, block = weight.layout, None
    if isinstance(layout, ScaledLayout) and weight.dtype in _TYPES:
        bits, block = 8, layout.block[-2:]
    elif isinstance(layout, GroupedLayout):
        is_centred = layout.center == (0 if layout.has_zero else 2 ** (layout.bits - 1))
        if is_centred and not (layout.has_offset or layout.supergroup or layout.has_index):
            bits, block = layout.bits, (1, layout.group)
    if not block or any(weight.origin) or (WHOLE in block and block not in (PER_TENSOR, PER_ROW)):
        module.refuse(f"is {weight.describe()}")
    return bits, block


def _dividing(module: StoredModule, block: Shape, inputs: int) -> tuple[Shape, int]:
    """A block whose groups divide the row, and how many of them make up one of ours."""
    rows, group = block
    if rows != 1 or group == WHOLE or inputs % group == 0:
        return block, 1
    if group > inputs:
        return PER_ROW, 1
    smaller = math.gcd(group, inputs)
    if smaller < _SMALLEST_GROUP:
        module.refuse(f"has groups of {group}, which do not divide its {inputs} inputs")
    module.notices.append(_DIVIDED)
    return (1, smaller), group // smaller


def _strategy(block: Shape) -> Options:
    if block in (PER_TENSOR, PER_ROW):
        return {"strategy": "tensor" if block == PER_TENSOR else "channel"}
    if block[0] == 1:
        return {"strategy": "group", "group_size": block[1]}
    return {"strategy": "block", "block_structure": list(block)}


def _repeated(plane: Plane, repeats: int, count: int) -> Plane:
    shape = (plane.shape[0], count)
    return plane.map(lambda data: data.repeat_interleave(repeats, 1)[:, :count], shape)


def _packed(codes: Plane, bits: int) -> Plane:
    shape = (codes.shape[0], word_count(codes.shape[1], bits))
    return with_sign_of(codes, torch.uint8).map(lambda c: pack_words(c, bits), shape, torch.int32)
