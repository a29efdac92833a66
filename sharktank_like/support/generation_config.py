"""A publisher's settings for generating, under their names in `transformers`."""

from collections.abc import Mapping
from typing import Any

GENERATION_FILE = "generation_config.json"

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
