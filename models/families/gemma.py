"""Gemma 1 to 3: a scaled embedding, then norms after each layer too, and windows."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, llama, multimodal, rope
from sharktank_like.models.families.family import Family
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import ACTIVATIONS, Translation, offset_norms
from sharktank_like.models.layers import FeedForward

NAMES = {
    **llama.NAMES,
    **llama.QK_NORM_NAMES,
    "blk.{}.attn_post_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
    "blk.{}.ffn_post_norm": "model.layers.{}.post_feedforward_layernorm",
}
SIZES = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
}
_FIRST_SIZES = SIZES | {
    "hidden_size": 3072,
    "intermediate_size": 24576,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
}
_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GELU = "gelu_pytorch_tanh"


def translate(config: Settings) -> Translation:
    config = config.with_defaults(**_DEFAULTS | {"num_key_value_heads": 16})
    config = config.with_usual_sizes(**_FIRST_SIZES)
    # The first configs say "gelu", and mean its tanh form.
    activation = config.choice("hidden_act", {**ACTIVATIONS, "gelu": "gelu_tanh"}, _GELU)
    if ACTIVATIONS.get(str(config.get("hidden_activation")), activation) != activation:
        config.ignore("hidden_activation")
    positions = rope.read_rotary(config, llama.read_head_dim(config), lenient=True)
    layer = FeedForward(config.size("intermediate_size"), activation)
    return _translation(config, llama.read_decoder_with(config, *positions, layer), llama.NAMES)


def translate_gemma2(config: Settings) -> Translation:
    caps = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    config = config.with_defaults(**_DEFAULTS, **caps).with_usual_sizes(**SIZES)
    positions = rope.read_rotary(config, llama.read_head_dim(config), lenient=True)
    decoder = llama.read_decoder_with(config, *positions, read_feed_forward(config))
    soft_cap = config.optional_number("attn_logit_softcapping")
    decoder = blocks.with_every_attention(_read_later(decoder, config, 2), soft_cap=soft_cap)
    return _translation(config, decoder, NAMES)


def translate_gemma3(config: Settings) -> Translation:
    config = config.with_defaults(**_DEFAULTS | {"max_position_embeddings": 131072})
    config = config.with_usual_sizes(**SIZES | {"vocab_size": 262208})
    config.tolerate(attn_logit_softcapping=None)
    bases = config.number("rope_theta", 1e6), config.number("rope_local_base_freq", 1e4)
    positions, (local, _) = (
        rope.read_rotary(config, llama.read_head_dim(config), lenient=True, rope=section)
        for section in rope.sections_by_layer_type(config, *bases)
    )
    decoder = llama.read_decoder_with(config, *positions, read_feed_forward(config))
    decoder = _read_later(decoder, config, config.size("sliding_window_pattern", 6))
    decoder = blocks.with_every_attention(decoder, qk_norm=decoder.norm)
    return _translation(config, blocks.with_window_rotary(decoder, local), NAMES)


def translate_multimodal(config: Settings) -> Translation:
    def translate_text(text: Settings) -> Translation:
        text.tolerate(final_logit_softcapping=None)  # only the class for text alone applies it
        return translate_gemma3(text.with_options(final_logit_softcapping=None))

    return multimodal.language_model(config, translate_text, tied=True)


def read_feed_forward(config: Settings, width_key: str = "intermediate_size") -> FeedForward:
    activation = config.choice("hidden_activation", ACTIVATIONS, _GELU)
    return FeedForward(config.size(width_key), activation)


def with_scaled_embedding(decoder: Decoder) -> Decoder:
    return replace(decoder, embedding_factor=decoder.width**0.5)


def _read_later(decoder: Decoder, config: Settings, period: int) -> Decoder:
    """What Gemma 2 added."""
    decoder = blocks.read_mixed_windows(decoder, config, blocks.all_but_every(period, decoder))
    scale = config.number("query_pre_attn_scalar") ** -0.5
    decoder = blocks.with_every_attention(decoder, scale=scale)
    decoder = blocks.with_every_block(decoder, post_norms=True)
    return replace(decoder, logit_cap=config.optional_number("final_logit_softcapping"))


def _translation(config: Settings, decoder: Decoder, names: dict[str, str]) -> Translation:
    config.expect(use_bidirectional_attention=False)
    biased, tied = llama.read_biased(config), config.flag("tie_word_embeddings", True)
    return Translation(with_scaled_embedding(decoder), offset_norms(names), biased, tied)


FAMILIES = {
    "gemma": Family(translate),
    "gemma2": Family(translate_gemma2),
    "gemma3_text": Family(translate_gemma3),
    "gemma3": Family(translate_multimodal),
}
