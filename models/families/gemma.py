"""Gemma 1 to 3: a scaled embedding, then norms after each layer too, and windows."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gguf_metadata, llama, multimodal, rope
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import ACTIVATIONS, Translation, offset_norms
from sharktank_like.models.layers import FeedForward, Rotary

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


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    """The files' norms have the 1 added."""
    width = config.size("feed_forward_length")
    decoder = gguf_metadata.read_rms_normed(config, width)
    decoder = blocks.with_every_block(decoder, feed_forward=FeedForward(width, "gelu_tanh"))
    return with_scaled_embedding(decoder)


def read_gemma2_gguf(config: Settings, tensors: set[str]) -> Decoder:
    decoder = gguf_metadata.read_windows(read_gguf(config, tensors), config, 2, usual=4096)
    soft_cap = config.number("attn_logit_softcapping", 50)
    decoder = blocks.with_every_attention(_as_later(decoder, 46), soft_cap=soft_cap)
    return replace(decoder, logit_cap=config.number("final_logit_softcapping", 30))


def read_gemma3_gguf(config: Settings, tensors: set[str]) -> Decoder:
    decoder = gguf_metadata.read_windows(read_gguf(config, tensors), config, 6)
    decoder = blocks.with_every_attention(_as_later(decoder, 62), qk_norm=decoder.norm)
    decoder = blocks.with_window_rotary(decoder, Rotary(config.number("rope.freq_base_swa", 1e4)))
    return replace(decoder, logit_cap=config.optional_number("final_logit_softcapping"))


def _as_later(decoder: Decoder, depth_of_27b: int) -> Decoder:
    """GGUF lacks `query_pre_attn_scalar`, which is the size of a head in all but the 27B models."""
    attention, is_27b = decoder.blocks[0].attention, len(decoder.blocks) == depth_of_27b
    size = decoder.width // attention.head_count if is_27b else attention.head_dim
    decoder = blocks.with_every_attention(decoder, scale=size**-0.5)
    return blocks.with_every_block(decoder, post_norms=True)


def describe(decoder: Decoder, biased: set[str]) -> Options | None:
    if decoder.embedding_factor == 1:
        return None
    return llama.describe_decoder(decoder) | {"attention_bias": "blk.{}.attn_q" in biased}


def describe_gemma2(decoder: Decoder, biased: set[str]) -> Options | None:
    options, attention = describe(decoder, biased), decoder.blocks[0].attention
    if options is None:
        return None
    scalar = attention.score_scale**-2
    return {
        **options,
        **blocks.describe_windows(decoder, per_layer=True),
        "hidden_activation": options["hidden_act"],
        "query_pre_attn_scalar": round(scalar),
        "attn_logit_softcapping": attention.soft_cap,
        "final_logit_softcapping": decoder.logit_cap,
    }


def describe_gemma3(decoder: Decoder, biased: set[str]) -> Options | None:
    options = describe_gemma2(decoder, biased)
    return options and rope.by_layer_type(options, decoder)


_GEMMA = Gguf("gemma", read_gguf), Writer("GemmaForCausalLM", describe)
_GEMMA2 = Gguf("gemma2", read_gemma2_gguf), Writer("Gemma2ForCausalLM", describe_gemma2)
_GEMMA3 = Gguf("gemma3", read_gemma3_gguf), Writer("Gemma3ForCausalLM", describe_gemma3)
FAMILIES = {
    "gemma": Family(translate, *_GEMMA, "GemmaTokenizer"),
    "gemma2": Family(translate_gemma2, *_GEMMA2, "GemmaTokenizer"),
    "gemma3_text": Family(translate_gemma3, *_GEMMA3, "GemmaTokenizer"),
    "gemma3": Family(translate_multimodal, tokenizer_class="GemmaTokenizer"),
}
