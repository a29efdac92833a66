"""Phi-3 and Phi-4: Llama with two fused modules, a window, and LongRoPE."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, llama, rope
from sharktank_like.models.families.family import Family
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import (
    Translation,
    fused_attention,
    fused_gate_and_up,
)
from sharktank_like.models.layers import Rotary

_SIZES = llama.SIZES | {"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_DEFAULTS = {"max_position_embeddings": 4096, _ORIGINAL_LENGTH: 4096, "rms_norm_eps": 1e-5}
_IS_LONG = {"default": False, "longrope": True, "su": True, "yarn": True}  # its older names


def translate(config: Settings) -> Translation:
    config = config.with_defaults(**_DEFAULTS).with_usual_sizes(**_SIZES)
    config.tolerate(attention_bias=False, mlp_bias=False, lm_head_bias=False)
    section, dim = rope.section(config), llama.read_head_dim(config)
    if section.choice(section.spelling("rope_type", "type"), _IS_LONG, "default"):
        decoder = _read_long(config, section, dim)
    else:
        positions = rope.read_partial_rotary(config, dim, 1, section)
        decoder = llama.read_decoder_with(config, *positions)
    decoder = blocks.with_windows(decoder, config, per_layer=False)
    names = {
        **llama.NAMES,
        **fused_attention("model.layers.{}.self_attn.qkv_proj", decoder.blocks[0].attention),
        **fused_gate_and_up("model.layers.{}.mlp.gate_up_proj", config.size("intermediate_size")),
    }
    return Translation(decoder, names, (), llama.is_tied(config))


def _read_long(config: Settings, section: Settings, dim: int) -> Decoder:
    length, original = config.size("max_position_embeddings"), config.size(_ORIGINAL_LENGTH)
    if original == 1:
        config.refuse(_ORIGINAL_LENGTH, "LongRoPE needs more than one token")
    section.tolerate(**{_ORIGINAL_LENGTH: original})
    width = rope.rotated_width(config, section, dim, 1)
    short, long = (section.numbers(f"{each}_factor", width // 2) for each in ("short", "long"))
    growth = math.log(max(1, section.number("factor", length / original)), original)
    magnitude = section.number("attention_factor", math.sqrt(1 + growth))
    rotary = Rotary(rope.base_of(config, section), None, None if width == dim else width, magnitude)
    section.get("type")  # transformers keeps the older name beside the newer
    for key in section.unread():
        section.ignore(key)
    return _with_factors(llama.read_decoder_with(config, rotary, length), short, long, original)


def _with_factors(
    decoder: Decoder, short: Sequence[float], long: Sequence[float], original_length: int
) -> Decoder:
    rotary = replace(decoder.blocks[0].attention.rotary or Rotary(), divisors=tuple(short))
    if original_length < decoder.context_length:
        rotary = replace(rotary, long_divisors=tuple(long))
        decoder = replace(decoder, short_context=original_length)
    return blocks.with_every_attention(decoder, rotary=rotary)


FAMILIES = {"phi3": Family(translate, forces_tokenizer=True)}
