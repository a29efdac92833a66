"""A family translates its checkpoints' config into a `Decoder`, and their names into ours."""

from collections.abc import Callable

from sharktank_like.models.families import (
    baichuan,
    bloom,
    falcon,
    gpt2,
    gptj,
    internlm,
    llama,
    llama4,
    mistral,
    qwen,
    qwen2,
)
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Translation

FAMILIES: dict[str, Callable[[Settings], Translation]] = {
    "baichuan": baichuan.translate,
    "bloom": bloom.translate,
    "falcon": falcon.translate,
    "gpt2": gpt2.translate,
    "gptj": gptj.translate,
    "internlm": internlm.translate,
    "internlm2": internlm.translate_internlm2,
    "llama": llama.translate,
    "llama4": llama4.translate_multimodal,
    "llama4_text": llama4.translate,
    "ministral": mistral.translate,
    "mistral": mistral.translate,
    "mixtral": mistral.translate_mixtral,
    "qwen": qwen.translate,
    "qwen2": qwen2.translate,
    "qwen3": qwen2.translate_qwen3,
    "qwen3_moe": qwen2.translate_qwen3_moe,
}
"""By the `model_type` of `config.json`."""
