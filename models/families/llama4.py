"""Llama 4's language model, by itself or out of the multimodal checkpoint."""

from dataclasses import replace

import torch

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gguf_metadata, llama
from sharktank_like.models.families.family import Family, Gguf
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import (
    Place,
    Translation,
    expert_stacks,
    paired_rotary,
)
from sharktank_like.models.layers import Attention, Block, FeedForward, MoE, Norm
from sharktank_like.ops.attention import Temperature

_CHUNK, _NO_ROPE_INTERVAL, _MAVERICK_EXPERTS = 8192, 4, 128
_UNWEIGHTED = ("blk.{}.attn_q_norm", "blk.{}.attn_k_norm")
_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "intermediate_size_mlp": 16384,
    "attention_chunk_size": _CHUNK,
}
_SIZES = {
    "vocab_size": 202048,
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
}
_CHUNKED = {**blocks.FULL_ATTENTION, "chunked_attention": True}
_VISION = ("vision_model.*", "multi_modal_projector.*")


def translate_multimodal(config: Settings) -> Translation:
    text = translate(config.section("text_config"), "language_model.")
    return replace(text, skipped=dict.fromkeys(_VISION, "only the language model is read"))


def translate(config: Settings, prefix: str = "") -> Translation:
    config = config.with_defaults(**_DEFAULTS).with_usual_sizes(**_SIZES)
    config.expect(is_causal=True)
    plain = llama.read_decoder(config, lenient=True)
    layers = zip(_read_attentions(config, plain), _read_feed_forwards(config, plain), strict=True)
    decoder = replace(plain, blocks=tuple(Block(*pair, plain.norm) for pair in layers))
    attention = plain.blocks[0].attention
    names = _names(prefix, attention, config.size("intermediate_size"))
    biased = llama.ATTENTION_NAMES if config.flag("attention_bias", False) else ()
    ones = dict.fromkeys(_UNWEIGHTED, torch.ones(attention.head_dim))
    return Translation(decoder, names, biased, llama.is_tied(config), ones)


def _read_attentions(config: Settings, plain: Decoder) -> list[Attention]:
    rope = plain.blocks[0].attention
    no_rope = replace(rope, rotary=None, temperature=_read_temperature(config))
    if config.flag("use_qk_norm", True):
        # Its norm comes after rotary and has no weights. Rotary keeps a head's length, so the norm
        # can come first, and then it cancels rotary's magnitude everywhere but in its epsilon.
        assert rope.rotary is not None
        norm = Norm(plain.norm.epsilon / rope.rotary.magnitude**2)
        rope = replace(rope, rotary=replace(rope.rotary, magnitude=1.0), qk_norm=norm)

    interval = config.size("no_rope_layer_interval", _NO_ROPE_INTERVAL)
    usual = [(index + 1) % interval != 0 for index in range(len(plain.blocks))]
    # 1 means with rotary. A model that was cut short may still list the layers that it lost.
    has_rope = config.per_block("no_rope_layers", {0: False, 1: True}, usual, may_be_longer=True)
    has_chunks = "attention_chunk_size" in config
    chunked = config.per_block("layer_types", _CHUNKED, [has_chunks and each for each in has_rope])
    chunks = [config.size("attention_chunk_size") if each else None for each in chunked]
    return [
        replace(rope if is_rotary else no_rope, chunk=chunk)
        for is_rotary, chunk in zip(has_rope, chunks, strict=True)
    ]


def _read_temperature(config: Settings) -> Temperature | None:
    is_tuned = config.get("attn_temperature_tuning", True)  # the first configs give a number
    if not is_tuned or config.get("attn_scale") == 0:
        return None
    return Temperature(config.number("attn_scale", 0.1), config.size("floor_scale", 8192))


def _read_feed_forwards(config: Settings, plain: Decoder) -> list[FeedForward | MoE]:
    expert, count = llama.read_feed_forward(config), len(plain.blocks)
    sizes = config.size("num_local_experts", 16), config.size("num_experts_per_tok", 1)
    step = config.size("interleave_moe_layer_step", 1)
    sparse = config.block_numbers("moe_layers", range(step - 1, count, step))
    return [
        MoE(expert, *sizes, "sigmoid", weighs_inputs=True, shared=expert)
        if index in sparse
        else llama.read_feed_forward(config, "intermediate_size_mlp")
        for index in range(count)
    ]


def _names(prefix: str, attention: Attention, width: int) -> dict[str, Place]:
    names = {node: prefix + module for node, module in llama.NAMES.items()}
    layer = prefix + "model.layers.{}.feed_forward"
    for part in ("gate", "up", "down"):
        names[f"blk.{{}}.ffn_{part}"] = f"{layer}.{part}_proj"
        names[f"blk.{{}}.ffn_{part}_shexp"] = f"{layer}.shared_expert.{part}_proj"
    experts, projections = f"{layer}.experts", ("gate_proj", "up_proj", "down_proj")
    names["blk.{}.ffn_gate_inp"] = f"{layer}.router"
    paired = paired_rotary(names["blk.{}.attn_q"], names["blk.{}.attn_k"], attention)
    return names | paired | expert_stacks(experts, experts, projections, width, transposed=True)


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    """The files record neither the chunks nor which layers have rotary: those are as published."""
    decoder = gguf_metadata.read_rms_normed(config, config.size("feed_forward_length"))
    expert = FeedForward(config.size("expert_feed_forward_length"))
    counts = config.size("expert_count"), config.size("expert_used_count")
    moe = MoE(expert, *counts, "sigmoid", weighs_inputs=True, shared=expert)
    step = config.size("interleave_moe_layer_step")
    config.expect(**{"attention.sliding_window": _CHUNK})
    norm = None if moe.expert_count == _MAVERICK_EXPERTS else decoder.norm

    def edit(index: int, block: Block) -> Block:
        block = block if (index + 1) % step else replace(block, feed_forward=moe)
        if (index + 1) % _NO_ROPE_INTERVAL:
            return blocks.with_attention(block, qk_norm=norm, chunk=_CHUNK)
        return blocks.with_attention(block, rotary=None, temperature=Temperature(0.1, _CHUNK))

    return blocks.with_blocks(decoder, edit)


_GGUF = Gguf("llama4", read_gguf, is_paired=True, unweighted=_UNWEIGHTED)
_TEXT = Family(translate, _GGUF, linear_classes={"router": "Llama4Router"})
FAMILIES = {"llama4": Family(translate_multimodal), "llama4_text": _TEXT}
