"""Qwen2, with biases on Q, K and V; Qwen3, with norms on Q and K instead; and Qwen3-MoE."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, llama
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import Place, Translation, expert_stacks
from sharktank_like.models.layers import Block, MoE

_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}
_SIZES = llama.SIZES | {"vocab_size": 151936, "intermediate_size": 22016}
_MOE_SIZES = _SIZES | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 24,
}
_QWEN3_NAMES: dict[str, Place] = {
    **llama.NAMES,
    "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_norm",
    "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_norm",
    "blk.{}.ffn_gate_inp": "model.layers.{}.mlp.gate",
}
_EXPERTS = "model.layers.{}.mlp.experts"


def translate(config: Settings) -> Translation:
    biased = [f"blk.{{}}.attn_{letter}" for letter in "qkv"]
    return Translation(_read_dense(config), llama.NAMES, biased, llama.is_tied(config))


def translate_qwen3(config: Settings) -> Translation:
    return _qwen3(config, _read_dense(config.with_defaults(head_dim=128)), _QWEN3_NAMES)


def translate_qwen3_moe(config: Settings) -> Translation:
    config = config.with_defaults(num_key_value_heads=4, **_DEFAULTS).with_usual_sizes(**_MOE_SIZES)
    is_on = config.flag("use_sliding_window", False)
    decoder = llama.read_decoder(config, lenient=True)
    decoder = blocks.with_windows(decoder, config, is_on=is_on, per_layer=False)
    count_key = config.spelling("num_local_experts", "num_experts")
    if config.get(count_key) == 0:
        return _qwen3(config, decoder, _QWEN3_NAMES)
    expert = llama.read_feed_forward(config, "moe_intermediate_size")
    counts = config.size(count_key, 128), config.size("num_experts_per_tok", 8)
    is_normalized = config.flag("norm_topk_prob", False)
    moe = MoE(expert, *counts, "softmax_of_chosen" if is_normalized else "softmax_of_all")
    step, dense = config.size("decoder_sparse_step", 1), config.block_numbers("mlp_only_layers", ())

    def with_moe(index: int, block: Block) -> Block:
        is_dense = index in dense or (index + 1) % step
        return block if is_dense else replace(block, feed_forward=moe)

    projections = ("gate_proj", "up_proj", "down_proj")
    stacks = expert_stacks(_EXPERTS, _EXPERTS, projections, expert.hidden_width)
    return _qwen3(config, blocks.with_blocks(decoder, with_moe), _QWEN3_NAMES | stacks)


def _read_dense(config: Settings) -> Decoder:
    config = config.with_defaults(num_key_value_heads=32, **_DEFAULTS).with_usual_sizes(**_SIZES)
    first = config.integer("max_window_layers", 28)
    is_on = config.flag("use_sliding_window", False)
    decoder = llama.read_decoder(config, lenient=True)
    return blocks.with_windows(decoder, config, is_on=is_on, first=first)


def _qwen3(config: Settings, decoder: Decoder, names: dict[str, Place]) -> Translation:
    decoder = blocks.with_every_attention(decoder, qk_norm=decoder.norm)
    biased = llama.ATTENTION_NAMES if config.flag("attention_bias", False) else ()
    return Translation(decoder, names, biased, llama.is_tied(config))


def read_qwen3_gguf(config: Settings, tensors: set[str]) -> Decoder:
    decoder = llama.read_gguf(config, tensors)
    return blocks.with_every_attention(decoder, qk_norm=decoder.norm)


def describe(decoder: Decoder, biased: set[str], per_layer: bool = True) -> Options:
    options = llama.describe_decoder(decoder) | blocks.describe_windows(decoder, per_layer)
    if decoder.blocks[0].attention.qk_norm:  # Qwen2's biases are not an option
        options["attention_bias"] = "blk.{}.attn_output" in biased
    return options | {"use_sliding_window": options["sliding_window"] is not None}


def describe_qwen3_moe(decoder: Decoder, biased: set[str]) -> Options | None:
    layers = [block.feed_forward for block in decoder.blocks]
    moe = next((layer for layer in layers if isinstance(layer, MoE)), None)
    if moe is None:
        return None
    return describe(decoder, biased, per_layer=False) | {
        "num_experts": moe.expert_count,
        "num_experts_per_tok": moe.chosen_count,
        "moe_intermediate_size": moe.expert.hidden_width,
        "norm_topk_prob": moe.weighting == "softmax_of_chosen",
        "mlp_only_layers": [index for index, layer in enumerate(layers) if layer != moe],
    }


_QWEN2 = Gguf("qwen2", llama.read_gguf), Writer("Qwen2ForCausalLM", describe)
_QWEN3 = Gguf("qwen3", read_qwen3_gguf), Writer("Qwen3ForCausalLM", describe)
_QWEN3_MOE = Gguf("qwen3moe", read_qwen3_gguf), Writer("Qwen3MoeForCausalLM", describe_qwen3_moe)
FAMILIES = {
    "qwen2": Family(translate, *_QWEN2, "Qwen2Tokenizer", forces_tokenizer=True),
    "qwen3": Family(translate_qwen3, *_QWEN3, "Qwen2Tokenizer"),
    "qwen3_moe": Family(translate_qwen3_moe, *_QWEN3_MOE, "Qwen2Tokenizer"),
}
