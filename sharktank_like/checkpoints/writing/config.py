"""A `config.json` for a decoder: the first that a family translates back into the same decoder."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from sharktank_like.checkpoints.writing.names import pattern_of
from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import FAMILIES
from sharktank_like.models.families.blocks import with_attention, with_blocks
from sharktank_like.models.families.rope import read_rotary
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Translation
from sharktank_like.models.layers import Block, MoE, Rotary
from sharktank_like.support.errors import InputError

Options = dict[str, Any]

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "gptj": "GPTJForCausalLM",
    "bloom": "BloomForCausalLM",
    "falcon": "FalconForCausalLM",
}
_ORIGINAL_LENGTHS = [2**power for power in range(3, 21)]


def find_config(decoder: Decoder, biased: Collection[str]) -> tuple[Options, Translation]:
    """`biased` has the nodes with a bias, named as a `Translation` names them."""
    attention = decoder.blocks[0].attention
    rotary = attention.rotary
    rope = _find_rope(rotary, attention.head_dim, decoder.context_length) if rotary else {}
    present = set(map(pattern_of, decoder.nodes()))
    for model_type, options in _candidates(decoder, biased, rope):
        try:
            translation = FAMILIES[model_type](Settings(options, model_type))
        except InputError:
            continue
        is_same = _unscaled(translation.decoder) == _unscaled(decoder)
        if is_same and present.intersection(translation.biased) == set(biased):
            labels = {"architectures": [_CLASSES[model_type]], "model_type": model_type}
            return labels | options, translation
    raise InputError(
        "compressed-tensors cannot hold this architecture; it is written for models that "
        f"transformers runs as one of {', '.join(_CLASSES)}"
    )


def _candidates(
    decoder: Decoder, biased: Collection[str], rope: Options
) -> Iterator[tuple[str, Options]]:
    block = decoder.blocks[0]
    sizes = {
        "vocab_size": decoder.vocabulary_size,
        "hidden_size": decoder.width,
        "num_hidden_layers": len(decoder.blocks),
        "num_attention_heads": block.attention.head_count,
        "max_position_embeddings": decoder.context_length,
    }
    make = _layer_normed if block.norm.centred else _llama_shaped
    for model_type, options in make(decoder, biased, rope):
        yield model_type, sizes | options


def _llama_shaped(
    decoder: Decoder, biased: Collection[str], rope: Options
) -> Iterator[tuple[str, Options]]:
    attention, layers = decoder.blocks[0].attention, [b.feed_forward for b in decoder.blocks]
    mixture = next((layer for layer in layers if isinstance(layer, MoE)), None)
    dense = min(layers, key=lambda layer: isinstance(layer, MoE))
    dense = dense.expert if isinstance(dense, MoE) else dense
    windows = [block.attention.window for block in decoder.blocks]
    shared = {
        "num_key_value_heads": attention.kv_head_count,
        "head_dim": attention.head_dim,
        "intermediate_size": dense.hidden_width,
        "hidden_act": dense.activation.replace("gelu_tanh", "gelu_pytorch_tanh"),
        "rms_norm_eps": decoder.norm.epsilon,
        **rope,
    }
    biases = {"attention_bias": "blk.{}.attn_output" in biased}
    window = {"sliding_window": max(windows, key=bool)}
    switch = {"use_sliding_window": any(windows), **window}
    kinds = {"layer_types": ["sliding_attention" if size else "full_attention" for size in windows]}
    if mixture is None:
        yield "llama", shared | biases | {"mlp_bias": "blk.{}.ffn_up" in biased}
        yield "mistral", shared | window
        yield "ministral", shared | window | kinds
        yield "qwen2", shared | switch | kinds
        yield "qwen3", shared | biases | switch | kinds
        return
    shared["num_experts_per_tok"] = mixture.chosen_count
    yield "mixtral", shared | window | {"num_local_experts": mixture.expert_count}
    experts = {
        "num_experts": mixture.expert_count,
        "moe_intermediate_size": mixture.expert.hidden_width,
        "norm_topk_prob": mixture.weighting == "softmax_of_chosen",
        "mlp_only_layers": [i for i, layer in enumerate(layers) if layer != mixture],
    }
    yield "qwen3_moe", shared | biases | switch | experts


def _layer_normed(
    decoder: Decoder, biased: Collection[str], rope: Options
) -> Iterator[tuple[str, Options]]:
    block = decoder.blocks[0]
    attention, layer = block.attention, block.feed_forward
    if isinstance(layer, MoE):
        return
    shared = {"layer_norm_epsilon": decoder.norm.epsilon}
    activation = layer.activation.replace("gelu_tanh", "gelu_new")
    gptj = {
        "rotary_dim": attention.rotary and attention.rotary.width,
        "n_inner": layer.hidden_width,
        "activation_function": activation,
    }
    yield "gptj", shared | gptj
    bloom = {
        "seq_length": decoder.context_length,
        "apply_residual_connection_post_layernorm": block.residual == "from_norm",
    }
    yield "bloom", shared | bloom
    is_new = block.residual == "parallel" or 1 < attention.kv_head_count < attention.head_count
    falcon = {
        "new_decoder_architecture": is_new,
        "multi_query": attention.kv_head_count == 1,
        "num_kv_heads": attention.kv_head_count,
        "parallel_attn": block.residual != "sequential",
        "num_ln_in_parallel_attn": 2 if block.residual == "parallel" else 1,
        "alibi": attention.rotary is None,
        "bias": "blk.{}.attn_output" in biased,
        "ffn_hidden_size": layer.hidden_width,
        "activation": activation,
    }
    yield "falcon", shared | falcon | rope


def _find_rope(rotary: Rotary, dim: int, context_length: int) -> Options:
    """A dataset keeps only what the scaling came to, so the usual settings are tried in turn."""
    if rotary.divisors is None and rotary.magnitude == 1:
        return {"rope_theta": rotary.base}
    factor = round(max(rotary.divisors or (1.0,)), 4)
    scalings: list[Options] = [{"rope_type": "linear"}]
    for length in (*_ORIGINAL_LENGTHS, max(1, round(context_length / factor))):
        original = {"original_max_position_embeddings": length}
        llama3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        yarn = {"rope_type": "yarn", "attention_factor": rotary.magnitude}
        scalings += [llama3 | original, yarn | original]
    wanted = (rotary.magnitude, *(rotary.divisors or (1.0,) * (dim // 2)))
    for scaling in scalings:
        options = {"rope_theta": rotary.base, "rope_scaling": scaling | {"factor": factor}}
        found, _ = read_rotary(Settings(options, "the rope scaling"), dim)
        pairs = zip((found.magnitude, *(found.divisors or ())), wanted, strict=False)
        if all(math.isclose(ours, theirs, rel_tol=1e-5) for ours, theirs in pairs):
            return options
    raise InputError(
        "compressed-tensors cannot hold this model's rope scaling: it is not linear, "
        "or Llama 3's or YaRN's with their usual settings"
    )


def _unscaled(decoder: Decoder) -> Decoder:
    """Rope scaling is compared apart, to within rounding."""

    def edit(_: int, block: Block) -> Block:
        rotary, dim = block.attention.rotary, block.attention.head_dim
        return with_attention(
            block, rotary=rotary and Rotary(rotary.base, width=rotary.width or dim)
        )

    return replace(with_blocks(decoder, edit), context_length=1)
