"""compressed-tensors, which llm-compressor writes and vLLM reads."""

import math
import re
from dataclasses import dataclass

import torch

from sharktank_like.checkpoints.quantized import fp4, scales, targets
from sharktank_like.checkpoints.quantized.fp8 import read_block
from sharktank_like.checkpoints.quantized.gptq import grouped_weight, take_index
from sharktank_like.checkpoints.quantized.modules import Reader, StoredModule
from sharktank_like.checkpoints.quantized.words import unpack_words, word_count, words_to_bytes
from sharktank_like.models.families.settings import Settings
from sharktank_like.types.fp4 import FP4, MX_BLOCK, NV_BLOCK
from sharktank_like.types.layouts import GroupedLayout
from sharktank_like.types.packing import pack_bits, packed_size
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane, Shape
from sharktank_like.types.quantizers import (
    BlockQuantizer,
    DynamicScaledQuantizer,
    MXFP4Quantizer,
    NVFP4Quantizer,
    Quantizer,
)

_CODE_TYPES = {"float": scales.FP8, "int": torch.int8}
_BYTES = (*scales.FP8_TYPES, torch.int8)
_FORMATS = ("float-quantized", "int-quantized", "pack-quantized", "naive-quantized")
_FP4_FORMATS = {MX_BLOCK: "mxfp4-pack-quantized", NV_BLOCK: "nvfp4-pack-quantized"}
_LINEAR_SCALES = tuple(
    f"{part}_{kind}"
    for part in ("weight", "input")
    for kind in ("scale", "global_scale", "zero_point")
)
_CACHE_STRATEGIES = ("tensor", "attn_head", "channel")
_CACHE_SCALES = tuple(
    f"{part}_{kind}" for part in ("q", "k", "v", "kv", "output") for kind in ("scale", "zero_point")
)


@dataclass(frozen=True)
class _Weights:
    dtype: torch.dtype
    bits: int
    block: Shape
    is_symmetric: bool


@dataclass(frozen=True)
class _Group:
    """An entry of `config_groups`."""

    weights: _Weights | None
    inputs: Settings | None


def compressed_tensors(config: Settings) -> Reader:
    config.section("sparsity_config").expect(format="dense")
    transforms = config.section("transform_config")
    if transforms.get("config_groups") or transforms.unread():
        config.refuse("transform_config", "rotations of weights and activations are not applied")
    named = config.section("config_groups")
    sections = [named.section(name) for name in config.get("config_groups", {})]
    groups: dict[str, _Group] = {}
    for section in sections:  # of two groups with the same target, the later has it
        groups |= dict.fromkeys(targets.read(section, "targets"), _read_group(section, config))
    ignored, read_cache = targets.read(config, "ignore", []), _cache_reader(config, sections)

    def read(module: StoredModule) -> None:
        has_codes = "weight_packed" in module or module.holds("weight", _BYTES)
        target = targets.best(module.name, groups) or targets.by_subclass(module.name, groups)
        group = groups[target] if target else _Group(None, None)
        if targets.best(module.name, ignored):
            if has_codes:
                module.refuse("is quantized, but the config's ignore lists it")
            _drop(module, _LINEAR_SCALES, "the config's ignore lists their module")
        elif has_codes or "weight_scale" in module:
            if group.weights is None:
                module.refuse("is quantized, but none of the config_groups targets its weight")
            module.leaves["weight"] = _read_weight(module, group.weights)
            _read_inputs(module, group.inputs)
        elif group.weights is None and targets.is_float_linear(module):  # it may round only inputs
            _read_inputs(module, group.inputs)
        read_cache(module)

    return read


def _cache_reader(config: Settings, groups: list[Settings]) -> Reader:
    if "kv_cache_scheme" not in config:
        # A group can ask for it too: on the outputs of K and V, or on the attention module.
        if any("output_activations" in group or "weights" not in group for group in groups):
            return scales.read_cache_scales
        return lambda module: _drop(module, _CACHE_SCALES, "the config has no kv_cache_scheme")
    scheme = config.section("kv_cache_scheme")
    scheme.expect(dynamic=False)
    dtype, is_whole = _activation_type(scheme), _strategy(scheme, _CACHE_STRATEGIES) == "tensor"

    def read(module: StoredModule) -> None:
        if is_whole:
            _require_one_scale(module, "k_scale")
            _require_one_scale(module, "v_scale")
        scales.read_cache_scales(module, dtype)

    return read


def _drop(module: StoredModule, keys: tuple[str, ...], reason: str) -> None:
    if present := [key for key in keys if key in module]:
        module.notices.append(f"stored scales are not used, since {reason}")
    for key in present:
        del module.leaves[key]


def _require_one_scale(module: StoredModule, key: str) -> None:
    shape = module.leaves[key].planes["data"].shape if key in module else ()
    if math.prod(shape) != 1:
        module.refuse(f"has {key} of the shape {list(shape)}, but the strategy 'tensor' has one")


def _read_group(group: Settings, config: Settings) -> _Group:
    inputs = group.section("input_activations") if "input_activations" in group else None
    names = targets.read(group, "targets")
    if "output_activations" in group and not all(re.search("[kv]_proj", t) for t in names):
        group.refuse("output_activations", "only the outputs that go to the KV cache are rounded")
    if "weights" not in group:  # it may be for attention, whose inputs have other strategies
        return _Group(None, inputs)
    weights = group.section("weights")
    if _code_type(weights) == scales.FP8 and weights.get("num_bits", 8) not in (4, 8):
        weights.refuse("num_bits", "floats have 4 or 8 bits")
    formats = [_FP4_FORMATS[_fp4_block(weights)]] if _is_fp4(weights) else _FORMATS
    labelled = group if "format" in group else config
    labelled.choice("format", dict.fromkeys((*formats, "mixed-precision")), formats[0])
    if inputs is not None:
        _check_inputs(inputs)
    if _is_fp4(weights):
        return _Group(_Weights(FP4, 4, (1, _fp4_block(weights)), True), inputs)
    dtype, bits = _code_type(weights), weights.size("num_bits", 8, most=8)
    if bits < 2:
        weights.refuse("num_bits", "integers have 2 to 8 bits")
    if dtype == scales.FP8:
        weights.expect(symmetric=True)
    return _Group(_Weights(dtype, bits, _block(weights), weights.flag("symmetric", True)), inputs)


def _is_fp4(arguments: Settings) -> bool:
    return _code_type(arguments) == scales.FP8 and arguments.get("num_bits") == 4


def _fp4_block(arguments: Settings) -> int:
    """Its size tells NVFP4, whose strategy has a global scale, from MXFP4."""
    is_nvfp4 = _strategy(arguments, ("group", "tensor_group")) == "tensor_group"
    size = NV_BLOCK if is_nvfp4 else MX_BLOCK
    arguments.expect(symmetric=True, group_size=size)
    return size


def _check_inputs(inputs: Settings) -> None:
    if not _is_fp4(inputs):
        _activation_type(inputs)
        _input_strategy(inputs)
        return
    dynamic = "local" if _fp4_block(inputs) == NV_BLOCK else True
    if inputs.get("dynamic") != dynamic:
        inputs.refuse("dynamic", f"only {dynamic!r} is, for 4-bit floats in such blocks")


def _strategy(arguments: Settings, supported: tuple[str, ...]) -> str:
    """One that is left out follows from `group_size`."""
    size = arguments.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    return arguments.choice("strategy", {name: name for name in supported}, implied, any_case=True)


def _input_strategy(inputs: Settings) -> str:
    is_dynamic = inputs.flag("dynamic", False)
    return _strategy(inputs, ("tensor", "token", "group") if is_dynamic else ("tensor",))


def _block(weights: Settings) -> Shape:
    strategy = _strategy(weights, ("tensor", "channel", "group", "block"))
    if strategy == "block":
        return read_block(weights, "block_structure")
    if strategy == "group":
        return (1, weights.size("group_size"))
    return scales.PER_TENSOR if strategy == "tensor" else scales.PER_ROW


def _code_type(arguments: Settings) -> torch.dtype:
    return arguments.choice("type", _CODE_TYPES, "int", any_case=True)


def _activation_type(activations: Settings) -> torch.dtype:
    activations.expect(num_bits=8, symmetric=True)
    return _code_type(activations)


def _read_inputs(module: StoredModule, inputs: Settings | None) -> None:
    if inputs is not None:
        _check_inputs(inputs)
        module.leaves["q_input"] = _take_quantizer(module, inputs)


def _take_quantizer(module: StoredModule, inputs: Settings) -> Quantizer:
    if _is_fp4(inputs):
        if _fp4_block(inputs) == MX_BLOCK:
            return MXFP4Quantizer()
        scale = fp4.take_global_scale(module, "input_global_scale", divides=True)
        return NVFP4Quantizer(scale=scale)
    dtype, strategy = _activation_type(inputs), _input_strategy(inputs)
    if not inputs.flag("dynamic", False):
        _require_one_scale(module, "input_scale")
        return scales.take_quantizer(module, "input_scale", dtype)
    if strategy == "group":
        if str(inputs.get("scale_dtype")).endswith("uint8"):
            inputs.refuse("scale_dtype", "only 4-bit floats are scaled by powers of two")
        return BlockQuantizer(inputs.size("group_size"), dtype=dtype)
    return DynamicScaledQuantizer(dtype=dtype, per="tensor" if strategy == "tensor" else "token")


def _read_weight(module: StoredModule, group: _Weights) -> PlanarQuantizedTensor:
    if group.dtype == FP4:
        return _read_fp4_weight(module, group)
    shape, codes = _take_codes(module, group)
    scale = scales.take_scale(module, "weight_scale", shape, group.block, any_axis=False)
    planes = {"codes": codes, "scale": scale}
    if not group.is_symmetric:
        planes["zero"] = _take_zeros(module, scale.shape, group.bits)
    scales.drop_zero_point(module, "weight_zero_point")
    if "weight_g_idx" in module:
        planes |= take_index(module, "weight_g_idx", shape[1], group.block[1])
    if group.dtype == scales.FP8 and "group_index" in planes:
        module.refuse("has a weight_g_idx, which is supported only for integers")
    if group.dtype == scales.FP8:
        return scales.scaled_weight(codes, scale, group.block)
    if group.bits == 8 and len(planes) == 2:
        return scales.scaled_weight(scales.with_sign_of(codes, torch.int8), scale, group.block)
    if group.block[0] != 1:  # our groups lie within a row
        rows = torch.arange(shape[0]) // (group.block[0] or shape[0])
        for key in planes.keys() & {"scale", "zero"}:
            planes[key] = planes[key].map(lambda data: data[rows], (shape[0], scale.shape[1]))
    return grouped_weight(shape, GroupedLayout(group.bits, group.block[1]), planes)


def _read_fp4_weight(module: StoredModule, group: _Weights) -> PlanarQuantizedTensor:
    scales.drop_zero_point(module, "weight_zero_point")
    if group.block[1] == MX_BLOCK:
        return fp4.take_mxfp4(module, "weight_packed")
    global_scale = fp4.take_global_scale(module, "weight_global_scale", divides=True)
    return fp4.take_nvfp4(module, "weight_packed", global_scale)


def _take_codes(module: StoredModule, group: _Weights) -> tuple[Shape, Plane]:
    """Integers come back unsigned and packed."""
    bits = group.bits
    if group.dtype == scales.FP8:
        codes = module.take("weight", scales.FP8_TYPES, (None, None))
        return codes.shape, codes
    if "weight_packed" in module:
        stored_shape = module.take("weight_shape", (torch.int64, torch.int32), (2,))
        outputs, inputs = stored_shape.load().tolist()
        stored = module.take("weight_packed", [torch.int32], (outputs, word_count(inputs, bits)))
    else:
        stored = module.take("weight", [torch.int8], (None, None))
        outputs, inputs = stored.shape

    def pack(data: torch.Tensor) -> torch.Tensor:
        if data.dtype == torch.int32:
            return words_to_bytes(data, bits, inputs)
        return _unsigned(data, bits) if bits == 8 else pack_bits(_unsigned(data, bits), bits)

    size = (outputs, inputs if bits == 8 else packed_size(inputs, bits))
    return (outputs, inputs), stored.map(pack, size, torch.uint8)


def _take_zeros(module: StoredModule, counts: Shape, bits: int) -> Plane:
    rows, groups = counts
    if module.holds("weight_zero_point", [torch.int32]):  # packed down the rows
        stored = module.take("weight_zero_point", [torch.int32], (word_count(rows, bits), groups))
        return stored.map(lambda data: unpack_words(data.T, bits, rows).T, counts, torch.uint8)
    zeros = module.take("weight_zero_point", [torch.int8], None if counts == (1, 1) else counts)
    return zeros.map(lambda data: _unsigned(data, bits).reshape(counts), counts, torch.uint8)


def _unsigned(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return codes.view(torch.uint8) + 2 ** (bits - 1)
