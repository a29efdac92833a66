"""Phi-3 and Phi-4: Llama with two fused modules, a window, and LongRoPE."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, llama, rope
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import (
    Place,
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


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    decoder = llama.read_gguf(config, tensors)
    if "rope_factors_long.weight" not in config:
        return decoder
    attention = decoder.blocks[0].attention
    rotary = replace(
        attention.rotary or Rotary(), magnitude=config.number("rope.scaling.attn_factor", 1)
    )
    count = (rotary.width or attention.head_dim) // 2
    short, long = (config.numbers(f"rope_factors_{n}.weight", count) for n in ("short", "long"))
    original = config.size("rope.scaling.original_context_length")
    return _with_factors(blocks.with_every_attention(decoder, rotary=rotary), short, long, original)


def gguf_names(decoder: Decoder) -> dict[str, Place]:
    return fused_gate_and_up("blk.{}.ffn_up", blocks.dense_layer(decoder).hidden_width)


def describe(decoder: Decoder, biased: set[str]) -> Options | None:
    if (rotary := decoder.blocks[0].attention.rotary) is None:
        return None
    section: Options = {"rope_type": "default", "rope_theta": rotary.base}
    if rotary.divisors:
        section |= {
            "rope_type": "longrope",
            "short_factor": list(rotary.divisors),
            "long_factor": list(rotary.long_divisors or rotary.divisors),
            "attention_factor": rotary.magnitude,
        }
    return {
        **llama.describe_decoder(blocks.with_every_attention(decoder, rotary=None)),
        **blocks.describe_windows(decoder, per_layer=False),
        "rope_parameters": section | {"partial_rotary_factor": rope.describe_share(decoder)},
        _ORIGINAL_LENGTH: decoder.short_context or decoder.context_length,
        "pad_token_id": None,  # its default may lie past the vocabulary
    }


_GGUF, _WRITER = Gguf("phi3", read_gguf, names=gguf_names), Writer("Phi3ForCausalLM", describe)
FAMILIES = {"phi3": Family(translate, _GGUF, _WRITER, forces_tokenizer=True)}
