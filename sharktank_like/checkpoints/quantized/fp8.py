"""The fp8 formats: fbgemm, the method `fp8` and Quark.

Their lists of layers to skip are not read: the tensors that are present tell the same.
"""

import re
from fnmatch import fnmatchcase
from typing import Literal

import torch

from sharktank_like.checkpoints.quantized import scales
from sharktank_like.checkpoints.quantized.modules import FLOATS, Reader, StoredModule
from sharktank_like.models.families.settings import Settings
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Shape
from sharktank_like.types.quantizers import (
    BlockQuantizer,
    DynamicScaledQuantizer,
    Quantizer,
    StaticScaledQuantizer,
    encode,
)

_QUARK_TYPES = {"fp8_e4m3": scales.FP8, "fp8_e5m2": torch.float8_e5m2}
_QUARK_SCOPES: dict[str, Literal["tensor", "token"]] = {
    "per_tensor": "tensor",
    "per_channel": "token",
}
_QUARK_BLOCKS = {"per_tensor": scales.PER_TENSOR, "per_channel": scales.PER_ROW}
_USUAL_BLOCK = (128, 128)
_STACKS = ("gate_up_proj", "down_proj")


def fbgemm(config: Settings) -> Reader:
    bound = config.number("activation_scale_ub", 1200)
    inputs = DynamicScaledQuantizer(dtype=scales.FP8, amax_bound=bound)

    def read(module: StoredModule) -> None:
        if read_weight(module, scales.PER_ROW):
            module.leaves.pop("input_scale_ub", None)  # a buffer that repeats the config's bound
            module.leaves["q_input"] = inputs
        for key in _STACKS:
            if f"{key}_scale" in module or module.holds(key, scales.FP8_TYPES):
                module.leaves |= {key: _take_experts(module, key), f"{key}.q_input": inputs}

    return read


def plain(config: Settings) -> Reader:
    schemes = {"static": True, "dynamic": False}
    is_static = config.choice("activation_scheme", schemes, "dynamic", any_case=True)
    stated = read_block(config, "weight_block_size") if "weight_block_size" in config else None
    is_left_out = stated is None and not config.is_null("weight_block_size")

    def read(module: StoredModule) -> None:
        block = _USUAL_BLOCK if is_left_out and _has_usual_blocks(module) else stated
        if read_weight(module, block, "weight_scale_inv" if block else "weight_scale"):
            read_inputs(module, is_static, block)
        for key in _STACKS:
            if f"{key}_scale_inv" in module:
                _read_stack(module, key, is_static, _USUAL_BLOCK if is_left_out else stated)
        scales.read_cache_scales(module)

    return read


def quark(config: Settings) -> Reader:
    patterns = config.section("layer_quant_config")
    special = {p: _quark_layer(patterns.section(p)) for p in config.get("layer_quant_config", {})}
    general = _quark_layer(config.section("global_quant_config"))
    if config.get("layer_type_quant_config"):
        config.refuse("layer_type_quant_config", "name the layers in layer_quant_config instead")

    def read(module: StoredModule) -> None:
        matching = (own for pattern, own in special.items() if fnmatchcase(module.name, pattern))
        next(matching, general)(module)
        scales.read_cache_scales(module)

    return read


def _quark_layer(layer: Settings) -> Reader:
    weight = layer.section("weight")
    weight_type = weight.choice("dtype", _QUARK_TYPES)
    block = weight.choice("qscheme", _QUARK_BLOCKS)
    if block == scales.PER_ROW and weight.get("ch_axis", 0) not in (0, -2):
        weight.refuse("ch_axis", "a weight's scales must run along its outputs")
    inputs, dynamic = layer.section("input_tensors"), None
    input_type = inputs.choice("dtype", _QUARK_TYPES, "fp8_e4m3")
    if inputs.flag("is_dynamic", False):
        per = inputs.choice("qscheme", _QUARK_SCOPES)
        dynamic = DynamicScaledQuantizer(dtype=input_type, per=per)

    def read(module: StoredModule) -> None:
        if "weight_scale" in module and module.holds("weight", FLOATS):
            _round_fake_weight(module, weight_type, block)
        elif not read_weight(module, block):
            return
        scales.drop_zero_point(module, "weight_zero_point")
        if "input_tensors" in layer:
            quantizer = dynamic or scales.take_quantizer(module, "input_scale", input_type)
            module.leaves["q_input"] = quantizer

    return read


def read_block(config: Settings, key: str) -> Shape:
    block = config.get(key)
    if isinstance(block, str) and re.fullmatch("[0-9]{1,9}x[0-9]{1,9}", block):
        block = [int(size) for size in block.split("x")]
    if not isinstance(block, list) or [type(n) is int and n > 0 for n in block] != [True, True]:
        config.refuse(key, "it should be two positive whole numbers")
    return tuple(block)


def _has_usual_blocks(module: StoredModule) -> bool:
    """With no block size, transformers means its usual one, and other producers mean no blocks."""
    if "weight" not in module or "weight_scale_inv" not in module:
        return False
    shape, counts = (module.leaves[k].planes["data"].shape for k in ("weight", "weight_scale_inv"))
    return len(shape) == 2 and counts == scales.block_counts(shape, _USUAL_BLOCK) != (1, 1)


def read_weight(module: StoredModule, block: Shape | None, usual_key: str = "weight_scale") -> bool:
    """Whether the module is quantized. `weight_scale_inv` multiplies too, despite its name."""
    key = "weight_scale_inv" if "weight_scale_inv" in module else usual_key
    if key not in module and not module.holds("weight", scales.FP8_TYPES):
        return False
    codes = module.take("weight", scales.FP8_TYPES, (None, None))
    scale = scales.take_scale(module, key, codes.shape, block)
    module.leaves["weight"] = scales.scaled_weight(codes, scale, block)
    return True


def read_inputs(module: StoredModule, is_static: bool, block: Shape | None = None) -> None:
    """Dynamic inputs are scaled in blocks as wide as the weight's, if it has any."""
    key = "activation_scale" if "activation_scale" in module else "input_scale"
    if is_static:
        module.leaves["q_input"] = scales.take_quantizer(module, key, scales.FP8)
    else:
        module.leaves["q_input"] = _dynamic_inputs(block)


def _dynamic_inputs(block: Shape | None) -> Quantizer:
    if block:
        return BlockQuantizer(block[1], dtype=scales.FP8)
    return DynamicScaledQuantizer(dtype=scales.FP8)


def _read_stack(module: StoredModule, key: str, is_static: bool, block: Shape | None) -> None:
    """As transformers saves experts: [experts, out, in]. The gate and up never share a scale."""
    codes = module.take(key, scales.FP8_TYPES, (None, None, None))
    rows, columns = block or scales.PER_TENSOR
    if key == "gate_up_proj" and not 0 < rows < codes.shape[1]:
        rows = codes.shape[1] // 2
    scale = scales.take_scale(module, f"{key}_scale_inv", codes.shape, (1, rows, columns))
    module.leaves[key] = scales.scaled_weight(codes, scale, (rows, columns))
    if not is_static:
        module.leaves[f"{key}.q_input"] = _dynamic_inputs(block)
        return
    own = scales.take_quantizer(module, f"{key}_activation_scale", scales.FP8).scale
    if own.min() < own.max():
        module.notices.append("experts have input scales of their own; a stack takes its largest")
    module.leaves[f"{key}.q_input"] = StaticScaledQuantizer(scale=own.max(), dtype=scales.FP8)


def _round_fake_weight(module: StoredModule, dtype: torch.dtype, block: Shape) -> None:
    """Quark's `fake_quantized` keeps floats, and rounds them with these scales when it runs."""
    floats = module.take("weight", FLOATS, (None, None))
    scale = scales.take_scale(module, "weight_scale", floats.shape, block)
    codes = floats.map(lambda data: encode(data, scale.load().float(), dtype), dtype=dtype)
    module.leaves["weight"] = scales.scaled_weight(codes, scale, block)


def _take_experts(module: StoredModule, key: str) -> PlanarQuantizedTensor:
    """Llama 4 stores them as [experts, in, out]. The scales are per output, on either axis."""
    stored = module.take(key, scales.FP8_TYPES, (None, None, None))
    count, inputs, outputs = stored.shape
    codes = stored.map(lambda data: data.mT, (count, outputs, inputs))
    scale = scales.take_scale(module, f"{key}_scale", codes.shape, (1, *scales.PER_ROW))
    return scales.scaled_weight(codes, scale, scales.PER_ROW)
