"""Tiny quantized checkpoints: stored ones, and those that a light producer writes on the spot."""

import functools
import json

import gguf
import numpy as np
import torch
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import sharktank_like as stl
from tests.helpers.common import (
    FIXTURES,
    edited_copy,
    error,
    random_tokens,
    reference_model,
)

SMALL_LLAMA = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
PROBE = torch.linspace(-6, 6, 64).reshape(2, 32)
"""What the fixtures' quantizers were given to round."""


def random_blocks(kind, shape):
    """The bytes of a GGUF tensor. `gguf` cannot write K-quants, but any bytes are a block."""
    blocks, width = _tame_blocks(kind), gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
    picks = np.random.default_rng(shape).integers(len(blocks), size=np.prod(shape) // width)
    return blocks[picks].reshape(*shape[:-1], -1)


@functools.cache
def _tame_blocks(kind):
    """Those blocks of noise whose values could be a weight's."""
    stored = gguf.GGMLQuantizationType[kind]
    size = gguf.GGML_QUANT_SIZES[stored][1]
    noise = np.random.default_rng(0).integers(0, 256, (8000, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(noise, stored)).max(-1)
    return noise[(largest > 0.01) & (largest < 0.25)]


def write_compressed(source, folder, groups, ignore=("lm_head",), kv_cache_scheme=None):
    """Quantizes with compressed-tensors itself. `groups` is its `config_groups`."""
    model = reference_model(source).requires_grad_(False)
    config = quantization.QuantizationConfig(
        config_groups=groups, ignore=list(ignore), kv_cache_scheme=kv_cache_scheme
    )
    quantization.apply_quantization_config(model, config)
    torch.manual_seed(0)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _choose_weight_scales(module)
        for key in ("input_scale", "k_scale", "v_scale"):
            if hasattr(module, key):
                getattr(module, key).data.uniform_(0.04, 0.06)
        if hasattr(module, "input_global_scale"):
            module.input_global_scale.data.uniform_(200, 400)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def _choose_weight_scales(module):
    rows, columns = module.weight_scale.shape if module.weight_scale.dim() == 2 else (1, 1)
    blocks = module.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    outer = getattr(module, "weight_global_scale", None)
    if outer is not None:
        outer.data.copy_(generate_gparam(*module.weight.aminmax()))
    scale, zero = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), module.quantization_scheme.weights, outer
    )
    module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data.copy_(zero.view_as(module.weight_zero_point))


def with_linears(source, folder, config, convert):
    """A copy in which `convert` has turned each projection's weight into some tensors, by key."""

    def change(state):
        for name in [name for name in state if name.endswith("_proj.weight")]:
            for key, tensor in convert(state.pop(name)).items():
                state[name.removesuffix("weight") + key] = tensor.contiguous()

    return edited_copy(source, folder, {"quantization_config": config}, change)


def assert_same_weights(dataset, model):
    """Against a Llama of `transformers`, bit for bit."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    weights = {name: p for name, p in model.named_parameters() if name.endswith(".weight")}
    assert len(weights) >= 11
    for name, weight in weights.items():
        ours = dataset.root_theta.tensor(names.get_name(name, (".weight",)))
        assert ours.dequantize().equal(weight.float()), name


def preset(name, targets=("Linear",), **weights):
    scheme = preset_name_to_scheme(name, list(targets))
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump(exclude_unset=True) | weights)
    return scheme


def decompressed(folder):
    model = reference_model(folder)
    model(torch.tensor([[0]]))  # the first call unpacks the weights
    return model


@torch.no_grad()
def distance(source, model):
    tokens = random_tokens(24)
    return error(stl.LLM(source).logits(tokens), model(torch.tensor([tokens])).logits[0])


K_PROJ = "model.layers.0.self_attn.k_proj"


def stored_config(name):
    return json.loads((FIXTURES / name / "config.json").read_text())["quantization_config"]


def edited_fixture(name, folder, tensors=None, **options):
    config = {"quantization_config": stored_config(name) | options}
    return edited_copy(FIXTURES / name, folder, config, tensors)


def key_weight(source):
    return stl.load(source).root_theta.tensor("blk.0.attn_k.weight")


def put(key, value):
    return lambda state: state.update({f"{K_PROJ}.{key}": value})
