"""Mistral 3, which also sees, and Ministral 3, whose queries grow with their position."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gguf_metadata, llama, mistral, multimodal, rope
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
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


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    key, width = "rope.scaling.yarn_log_multiplier", config.size("feed_forward_length")
    yarn = {"mscale": 1, "mscale_all_dim": config.number(key)} if config.get(key) else {}
    decoder = gguf_metadata.read_rms_normed(config, width, **yarn)
    if not config.get("attention.temperature_scale"):
        return decoder
    period = config.size("rope.scaling.original_context_length", decoder.context_length)
    temperature = Temperature(config.number("attention.temperature_scale"), period, offset=0)
    return blocks.with_every_attention(decoder, temperature=temperature)


def describe(decoder: Decoder, biased: set[str]) -> Options | None:
    if (temperature := decoder.blocks[0].attention.temperature) is None:
        return None
    options = mistral.describe(decoder, biased)
    section = {
        _ORIGINAL_LENGTH: temperature.period,
        **options.pop("rope_scaling", {"rope_type": "default"}),
        "rope_theta": options.pop("rope_theta", None),
        _STRENGTH: temperature.strength,
    }
    return options | {"rope_parameters": section}


_GGUF = Gguf("mistral3", read_gguf, is_paired=True)
_WRITER = Writer("Ministral3ForCausalLM", describe)
FAMILIES = {
    "ministral3": Family(translate, _GGUF, _WRITER, forces_tokenizer=True),
    "mistral3": Family(translate_multimodal, forces_tokenizer=True),
}
