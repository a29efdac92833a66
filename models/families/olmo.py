"""OLMo 2: norms after the layers instead of before, and over all heads. OLMo 3 adds windows."""

from functools import partial

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gguf_metadata, llama, rope
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import Translation
from sharktank_like.models.layers import Rotary
from sharktank_like.support.reporting import notice

_SIZES = llama.SIZES | {"vocab_size": 50304}
_BASE = 5e5
_NAMES = {
    **llama.NAMES,
    **llama.QK_NORM_NAMES,
    "blk.{}.attn_post_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_post_norm": "model.layers.{}.post_feedforward_layernorm",
}


def translate(config: Settings) -> Translation:
    config = config.with_defaults(rms_norm_eps=1e-5).with_usual_sizes(**_SIZES)
    return _translation(config, llama.read_decoder(config, lenient=True))


def translate_olmo3(config: Settings) -> Translation:
    config = config.with_defaults(rms_norm_eps=1e-5, sliding_window=4096).with_usual_sizes(**_SIZES)
    base = config.number("rope_theta", _BASE)
    if base != _BASE:
        notice(f"rope_theta = {base:g} is only for layers without a window, as in transformers")
    positions, (local, _) = (
        rope.read_rotary(config, llama.read_head_dim(config), lenient=True, rope=section)
        for section in rope.sections_by_layer_type(config, base, _BASE)
    )
    decoder = llama.read_decoder_with(config, *positions)
    decoder = blocks.read_mixed_windows(decoder, config, blocks.all_but_every(4, decoder))
    return _translation(config, blocks.with_window_rotary(decoder, local))


def _translation(config: Settings, decoder: Decoder) -> Translation:
    config.tolerate(clip_qkv=None)
    biased = llama.read_biased(config)
    return Translation(_with_norms(decoder), _NAMES, biased, llama.is_tied(config))


def _with_norms(decoder: Decoder) -> Decoder:
    spanning = decoder.blocks[0].attention.with_norm_over_all_heads(decoder.norm)
    decoder = blocks.with_every_attention(
        decoder, qk_norm=spanning.qk_norm, qk_norm_sizes=spanning.qk_norm_sizes
    )
    return blocks.with_every_block(decoder, pre_norms=False, post_norms=True)


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    decoder = gguf_metadata.read_rms_normed(config, config.size("feed_forward_length"))
    if config.get("attention.sliding_window"):
        base = config.number("rope.freq_base_swa", config.number("rope.freq_base", 10000))
        decoder = gguf_metadata.read_windows(decoder, config, 4)
        decoder = blocks.with_window_rotary(decoder, Rotary(base))
    return _with_norms(decoder)


def describe(decoder: Decoder, biased: set[str]) -> Options | None:
    if decoder.blocks[0].pre_norms:
        return None
    return llama.describe_decoder(decoder) | {"attention_bias": "blk.{}.attn_q" in biased}


def describe_olmo3(decoder: Decoder, biased: set[str]) -> Options | None:
    options, windows = describe(decoder, biased), blocks.describe_windows(decoder, per_layer=True)
    return options and rope.by_layer_type(options | windows, decoder)


_family = partial(Family, forces_tokenizer=True)
FAMILIES = {
    "olmo2": _family(translate, Gguf("olmo2", read_gguf), Writer("Olmo2ForCausalLM", describe)),
    "olmo3": _family(translate_olmo3, writer=Writer("Olmo3ForCausalLM", describe_olmo3)),
}
