"""gpt-oss: attention sinks, windows in every second layer, and clamped experts with biases."""

import torch

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gguf_metadata, llama, rope
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Module, Place, Rows, Translation
from sharktank_like.models.feed_forward import Clamp, FeedForward, MoE

_SIZES = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
}
_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "sliding_window": 128,
    "attention_bias": True,
}
_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_CLAMP = Clamp(1.702, 7.0)
_MLP = "model.layers.{}.mlp"


def translate(config: Settings) -> Translation:
    config = config.with_defaults(**_DEFAULTS).with_usual_sizes(**_SIZES)
    if "rope_parameters" not in config and not config.get("rope_scaling"):
        config = config.with_options(rope_parameters=_USUAL_ROPE)
    moe = _read_moe(config)
    positions = rope.read_rotary(config, llama.read_head_dim(config), lenient=True)
    decoder = llama.read_decoder_with(config, *positions, moe)
    decoder = blocks.read_mixed_windows(decoder, config, blocks.all_but_every(2, decoder))
    decoder = blocks.with_every_attention(decoder, sinks=True)
    experts = _expert_names(moe.expert.hidden_width)
    sinks = Module("model.layers.{}.self_attn.sinks", bare=True)
    names = {**llama.NAMES, "blk.{}.attn_sinks": sinks, **experts}
    biased = [*llama.read_biased(config), *experts]
    return Translation(decoder, names, biased, llama.is_tied(config))


def _read_moe(config: Settings) -> MoE:
    chosen_count = config.size("num_experts_per_tok", 4)
    config.tolerate(hidden_act="silu", experts_per_token=chosen_count)
    clamp = Clamp(
        config.number("swiglu_alpha", _CLAMP.steepness), config.number("swiglu_limit", _CLAMP.limit)
    )
    count = config.size(config.spelling("num_experts", "num_local_experts"), 128)
    return MoE(FeedForward(config.size("intermediate_size"), clamp=clamp), count, chosen_count)


def _expert_names(width: int) -> dict[str, Place]:
    """In a stack, the channels of the gate and of up take turns. llm-compressor splits stacks."""
    gate, up = (Rows(torch.arange(first, 2 * width, 2), 2 * width) for first in (0, 1))
    names: dict[str, Place] = {"blk.{}.ffn_gate_inp": f"{_MLP}.router"}
    for part, stack, rows in (
        ("gate", "gate_up", gate),
        ("up", "gate_up", up),
        ("down", "down", None),
    ):
        names[f"blk.{{}}.ffn_{part}_exps"] = (
            Module(f"{_MLP}.experts.{stack}_proj", rows, transposed=True, bare=True),
            Module(f"{_MLP}.experts.{{expert}}.{part}_proj"),
        )
    return names


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    """The files do not record the clamp, and the first ones not YaRN's `truncate`."""
    width = config.size("expert_feed_forward_length")
    config.expect(feed_forward_length=width)
    decoder = gguf_metadata.read_rms_normed(config, width, truncate=False)
    counts = config.size("expert_count"), config.size("expert_used_count")
    moe = MoE(FeedForward(width, clamp=_CLAMP), *counts)
    decoder = gguf_metadata.read_windows(decoder, config, 2, usual=128)
    return blocks.with_every_block(
        blocks.with_every_attention(decoder, sinks=True), feed_forward=moe
    )


_GGUF = Gguf("gpt-oss", read_gguf, names=lambda _: gguf_metadata.SECOND_NORM)
FAMILIES = {"gpt_oss": Family(translate, _GGUF, Writer("GptOssForCausalLM"))}
