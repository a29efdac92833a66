"""A publisher's settings for generating, under their names in `transformers`."""

from collections.abc import Mapping
from typing import Any

GENERATION_FILE = "generation_config.json"

SAMPLING_SETTINGS = ("temperature", "top_k", "top_p")

_NEUTRAL = {
    "do_sample": False,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "typical_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "length_penalty": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "early_stopping": False,
    "min_length": 0,
    "max_length": 20,
    "bad_words_ids": None,
    "suppress_tokens": None,
}
"""The values that say nothing. Older models have these settings in their `config.json`."""
_NOT_ABOUT_TOKENS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "written_by"),
    *("use_cache", "cache_", "compile_", "output_", "return_dict", "_"),
)


def settings_in(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Those that bear on which tokens come."""
    return {
        key: value
        for key, value in generation_config.items()
        if value not in (None, _NEUTRAL.get(key)) and not key.startswith(_NOT_ABOUT_TOKENS)
    }


def settings_in_model_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return settings_in({key: config[key] for key in _NEUTRAL if key in config})


def sampling_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Our options for them. As in `transformers`, only `do_sample` turns sampling on."""
    if not settings.get("do_sample") or settings.get("temperature") == 0:
        return {"temperature": 0}
    options = {name: settings.get(name, _NEUTRAL[name]) for name in SAMPLING_SETTINGS}
    return options | {"top_k": options["top_k"] or None}
