"""Mistral 3, which also sees, and Ministral 3, whose queries grow with their position."""

from dataclasses import replace

from sharktank_like.models.families import blocks, llama, mistral, multimodal, rope
from sharktank_like.models.families.family import Family
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Translation
from sharktank_like.ops.attention import Temperature

_SIZES = llama.SIZES | {"vocab_size": 131072, "intermediate_size": 14336, "num_hidden_layers": 34}
_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
}
_ORIGINAL_LENGTH, _STRENGTH = "original_max_position_embeddings", "llama_4_scaling_beta"
_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "mscale": 1,
    "mscale_all_dim": 1,
    _ORIGINAL_LENGTH: 16384,
    _STRENGTH: 0.1,
}


def translate_multimodal(config: Settings) -> Translation:
    if "text_config" not in config:
        config.refuse("text_config", "it should describe the language model")
    kinds = {"mistral": mistral.translate, "ministral3": translate}
    text = config.section("text_config").choice("model_type", kinds, "mistral")
    translation = multimodal.language_model(config, text, tied=True)
    is_mixed = len({block.attention.window for block in translation.decoder.blocks}) > 1
    return replace(translation, decoder=replace(translation.decoder, window_cache=is_mixed))


def translate(config: Settings) -> Translation:
    config = config.with_defaults(**_DEFAULTS).with_usual_sizes(**_SIZES)
    if "rope_parameters" not in config and not config.get("rope_scaling"):
        config = config.with_options(rope_parameters=_USUAL_ROPE)
    section, temperature = rope.section(config), None
    section.get("max_position_embeddings")  # a copy of the config's
    if section.get(_STRENGTH):
        period = config.size(_ORIGINAL_LENGTH, section.size(_ORIGINAL_LENGTH))
        temperature = Temperature(section.number(_STRENGTH), period, offset=0)
    positions = rope.read_rotary(config, llama.read_head_dim(config), lenient=True, rope=section)
    decoder = llama.read_decoder_with(config, *positions)
    decoder = blocks.with_every_attention(decoder, temperature=temperature)
    decoder = blocks.with_windows(decoder, config, per_layer=False)
    return Translation(decoder, llama.NAMES, (), llama.is_tied(config))


FAMILIES = {"ministral3": Family(translate), "mistral3": Family(translate_multimodal)}
