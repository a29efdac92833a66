"""A family is one file: what its checkpoints mean as a `Decoder`, and how it is written back."""

from collections.abc import Callable
from importlib import import_module

from sharktank_like.models.families.family import Family, Gguf
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Translation

_FILES = (  # where several families can hold a model, it is written as the first
    "llama",
    "mistral",
    "qwen2",
    "gptj",
    "bloom",
    "falcon",
    "baichuan",
    "gpt2",
    "internlm",
    "llama4",
    "qwen",
    "deepseek",
    "gemma",
    "gemma4",
    "glm4_moe",
    "gpt_neox",
    "gpt_oss",
    "granite",
    "mistral3",
    "olmo",
    "phi3",
    "qwen2_moe",
    "qwen3_5",
    "qwen3_next",
    "smollm3",
)
_BUILT_IN: dict[str, Family] = {}
for _file in _FILES:
    _BUILT_IN |= import_module(f"{__name__}.{_file}").FAMILIES

FAMILIES: dict[str, Callable[[Settings], Translation]] = dict(_BUILT_IN)
"""By the `model_type` of `config.json`: a `Family`, or only its `translate`."""


def known_families() -> dict[str, Family]:
    return _BUILT_IN | {name: each for name, each in FAMILIES.items() if isinstance(each, Family)}


def gguf_architectures() -> dict[str, Gguf]:
    return {each.gguf.architecture: each.gguf for each in known_families().values() if each.gguf}
