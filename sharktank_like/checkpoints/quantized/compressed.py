"""compressed-tensors, which llm-compressor writes and vLLM reads."""

import re
from dataclasses import dataclass

import torch

from sharktank_like.checkpoints.quantized.fp8 import read_block
from sharktank_like.checkpoints.quantized.gptq import grouped_weight, take_index
from sharktank_like.checkpoints.quantized.modules import Module, Reader
from sharktank_like.checkpoints.quantized.scales import (
    COARSER_INPUTS,
    FP8,
    FP8_TYPES,
    PER_ROW,
    PER_TENSOR,
    drop_zero_point,
    read_cache_scales,
    scaled_weight,
    take_quantizer,
    take_scale,
)
from sharktank_like.checkpoints.quantized.words import unpack_words, word_count, words_to_bytes
from sharktank_like.models.families.settings import Settings
from sharktank_like.types.layouts import GroupedLayout
from sharktank_like.types.packing import pack_bits, packed_size
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane, Shape
from sharktank_like.types.quantizers import DynamicScaledQuantizer

_CODE_TYPES = {"float": FP8, "int": torch.int8}
_FORMATS = ("float-quantized", "int-quantized", "pack-quantized", "naive-quantized")
_TABLES = re.compile(r"embed_tokens|word_embeddings|wte|wpe")


@dataclass(frozen=True)
class _Group:
    """An entry of `config_groups`."""

    targets: list[str]
    dtype: torch.dtype
    bits: int
    block: Shape
    is_symmetric: bool
    inputs: Settings | None

    def closeness(self, name: str) -> int:
        """A module's own name counts for more than a pattern, and that for more than its class."""
        patterns = [target[3:] for target in self.targets if target.startswith("re:")]
        if name in self.targets:
            return 3
        if any(re.match(pattern, name) for pattern in patterns):
            return 2
        kind = "Embedding" if _TABLES.fullmatch(name.rpartition(".")[2]) else "Linear"
        return int(any(target.endswith(kind) for target in self.targets))


def compressed_tensors(config: Settings) -> Reader:
    config.section("sparsity_config").expect(format="dense")
    if config.get("transform_config"):
        config.refuse("transform_config", "rotations of weights and activations are not applied")
    named = config.section("config_groups")
    sections = [named.section(name) for name in config.get("config_groups", {})]
    groups = [_read_group(section, config) for section in sections if "weights" in section]
    cache = _activation_type(config.section("kv_cache_scheme"))
    config.section("kv_cache_scheme").expect(dynamic=False)

    def read(module: Module) -> None:
        has_codes = "weight_packed" in module or module.holds("weight", (*FP8_TYPES, torch.int8))
        if has_codes or "weight_scale" in module:
            group = max(groups, key=lambda group: group.closeness(module.name), default=None)
            if group is None or not group.closeness(module.name):
                module.refuse("is quantized, but none of the config_groups targets it")
            module.leaves["weight"] = _read_weight(module, group)
            if group.inputs is not None:
                _read_inputs(module, group.inputs)
        read_cache_scales(module, cache)

    return read


def _read_group(group: Settings, config: Settings) -> _Group:
    labelled = group if "format" in group else config
    labelled.choice("format", dict.fromkeys((*_FORMATS, "mixed-precision")), _FORMATS[0])
    weights, targets = group.section("weights"), group.get("targets")
    if not isinstance(targets, list) or not all(map(_is_target, targets)):
        group.refuse("targets", "it should list names, classes and valid patterns")
    dtype, bits = weights.choice("type", _CODE_TYPES, "int"), weights.size("num_bits", 8, most=8)
    if bits < (8 if dtype == FP8 else 2):
        weights.refuse("num_bits", "floats have 8 bits, and integers 2 to 8")
    if dtype == FP8:
        weights.expect(symmetric=True)
    if "output_activations" in group and not all(re.search("[kv]_proj", t) for t in targets):
        group.refuse("output_activations", "only the outputs that go to the KV cache are rounded")
    inputs = group.section("input_activations") if "input_activations" in group else None
    if inputs is not None:
        _activation_type(inputs)
        strategies = ("tensor", "token", "group") if inputs.flag("dynamic", False) else ("tensor",)
        inputs.choice("strategy", dict.fromkeys(strategies), "tensor")
    return _Group(targets, dtype, bits, _block(weights), weights.flag("symmetric", True), inputs)


def _is_target(target: object) -> bool:
    try:
        return isinstance(target, str) and bool(target[:3] != "re:" or re.compile(target[3:]))
    except re.error:
        return False


def _block(weights: Settings) -> Shape:
    strategies = {name: name for name in ("tensor", "channel", "group", "block")}
    strategy = weights.choice("strategy", strategies)
    if strategy == "block":
        return read_block(weights, "block_structure")
    if strategy == "group":
        return (1, weights.size("group_size"))
    return PER_TENSOR if strategy == "tensor" else PER_ROW


def _activation_type(activations: Settings) -> torch.dtype:
    activations.expect(num_bits=8, symmetric=True)
    return activations.choice("type", _CODE_TYPES, "float")


def _read_inputs(module: Module, inputs: Settings) -> None:
    dtype, strategy = _activation_type(inputs), inputs.get("strategy", "tensor")
    if not inputs.flag("dynamic", False):
        module.leaves["q_input"] = take_quantizer(module, "input_scale", dtype)
    elif strategy == "tensor":
        module.leaves["q_input"] = DynamicScaledQuantizer(dtype=dtype, per="tensor")
    else:
        module.leaves["q_input"] = DynamicScaledQuantizer(dtype=dtype)
        module.notices += [COARSER_INPUTS] if strategy == "group" else []


def _read_weight(module: Module, group: _Group) -> PlanarQuantizedTensor:
    shape, codes = _take_codes(module, group)
    scale = take_scale(module, "weight_scale", shape, group.block)
    planes = {"codes": codes, "scale": scale}
    if not group.is_symmetric:
        planes["zero"] = _take_zeros(module, scale.shape, group.bits)
    drop_zero_point(module, "weight_zero_point")
    if "weight_g_idx" in module:
        planes |= take_index(module, "weight_g_idx", shape[1], group.block[1])
    if group.dtype == FP8 and "group_index" in planes:
        module.refuse("has a weight_g_idx, which is supported only for integers")
    if group.dtype == FP8:
        return scaled_weight(codes, scale, group.block)
    if group.bits == 8 and len(planes) == 2:
        signed = codes.map(lambda data: data.view(torch.int8) ^ -128, dtype=torch.int8)
        return scaled_weight(signed, scale, group.block)
    if group.block[0] != 1:  # our groups lie within a row
        rows = torch.arange(shape[0]) // (group.block[0] or shape[0])
        for key in planes.keys() & {"scale", "zero"}:
            planes[key] = planes[key].map(lambda data: data[rows], (shape[0], scale.shape[1]))
    return grouped_weight(shape, GroupedLayout(group.bits, group.block[1]), planes)


def _take_codes(module: Module, group: _Group) -> tuple[Shape, Plane]:
    """Integers come back unsigned and packed."""
    bits = group.bits
    if group.dtype == FP8:
        codes = module.take("weight", FP8_TYPES, (None, None))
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


def _take_zeros(module: Module, counts: Shape, bits: int) -> Plane:
    rows, groups = counts
    if module.holds("weight_zero_point", [torch.int32]):  # packed down the rows
        words = module.take("weight_zero_point", [torch.int32], (word_count(rows, bits), groups))
        return words.map(lambda data: unpack_words(data.T, bits, rows).T, counts, torch.uint8)
    zeros = module.take("weight_zero_point", [torch.int8], None if counts == (1, 1) else counts)
    return zeros.map(lambda data: _unsigned(data, bits).reshape(counts), counts, torch.uint8)


def _unsigned(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return codes.view(torch.uint8) + 2 ** (bits - 1)
