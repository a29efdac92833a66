"""Tells PEFT's adapters from whole models. `checkpoints/lora/` reads and merges them."""

import re
from collections.abc import Iterable
from pathlib import Path

from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_json
from sharktank_like.support.reporting import notice

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_LORA_TENSOR = re.compile(r"(^|\.)lora_(embedding_)?[AB](\.|$)", re.IGNORECASE)


def is_adapter_file(path: Path) -> bool:
    return path.name == ADAPTER_CONFIG or path.name.startswith("adapter_model.")


def folder_of(path: Path) -> Path:
    """One of an adapter's files stands for its folder."""
    return (
        path.parent if path.name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) and path.is_file() else path
    )


def is_adapter_alone(folder: Path) -> bool:
    """Whether it holds an adapter, and no model's weights."""
    patterns = ("*.safetensors*", "pytorch_model*.bin*", "consolidated.*.pth")
    weights = (path for pattern in patterns for path in folder.glob(pattern))
    return _has_adapter(folder) and all(map(is_adapter_file, weights))


def notice_adapter(folder: Path) -> None:
    """For the folder of a model's weights."""
    if _has_adapter(folder):
        notice(
            f"{folder} also holds {_describe(folder)}, which is NOT applied unless --lora names "
            "that folder"
        )


def refuse_lora_tensors(names: Iterable[str], origin: Path) -> None:
    if name := next(filter(_LORA_TENSOR.search, names), None):
        raise InputError(
            f"{origin} holds a LoRA adapter that is not merged, such as {name}; save the adapter "
            "by itself, with PEFT's `save_pretrained`, and give that folder"
        )


def _has_adapter(folder: Path) -> bool:
    return any(map(is_adapter_file, folder.glob("adapter_*")))


def _describe(folder: Path) -> str:
    try:
        config = read_json(folder / ADAPTER_CONFIG)
    except InputError as error:  # which is no reason to refuse the weights beside it
        return f"a PEFT adapter for an unknown model ({error})"
    method, base = config.get("peft_type") or "LORA", config.get("base_model_name_or_path")
    kind = "a LoRA adapter" if method == "LORA" else f"a PEFT adapter ({method})"
    return f"{kind} for {base or 'a model that it does not name'}"
