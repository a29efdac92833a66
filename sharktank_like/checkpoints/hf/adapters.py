"""Recognizes PEFT's adapters, such as LoRA, which we do not apply."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_json
from sharktank_like.support.reporting import notice

ADAPTER_CONFIG = "adapter_config.json"

_LORA_TENSOR = re.compile(r"(^|\.)lora_(embedding_)?[AB](\.|$)", re.IGNORECASE)
_HOW_TO_MERGE = (
    "merge it first, with `peft.PeftModel.from_pretrained(base_model, adapter).merge_and_unload()`,"
    " and give the folder that `save_pretrained` then writes"
)


def is_adapter_file(path: Path) -> bool:
    return path.name == ADAPTER_CONFIG or path.name.startswith("adapter_model.")


def check_for_adapter(folder: Path, *, has_model: bool = False) -> None:
    """Refuses an adapter that is alone, and tells of one that lies beside a model's weights."""
    if any(map(is_adapter_file, folder.glob("adapter_*"))):
        weights = [*folder.glob("*.safetensors*"), *folder.glob("pytorch_model*.bin*")]
        if not has_model and all(map(is_adapter_file, weights)):
            refuse_adapter(folder, folder)
        notice(
            f"{folder} also holds {_describe(folder)}, which is NOT applied: only the base weights "
            f"are read. To use the adapter, {_HOW_TO_MERGE}"
        )


def refuse_adapter(source: Path | str, folder: Path) -> NoReturn:
    raise InputError(f"{source} is {_describe(folder)}, not a whole model; {_HOW_TO_MERGE}")


def refuse_lora_tensors(names: Iterable[str], origin: Path) -> None:
    if name := next(filter(_LORA_TENSOR.search, names), None):
        raise InputError(
            f"{origin} holds a LoRA adapter that is not merged, such as {name}; call PEFT's "
            "`merge_and_unload()` on the adapted model, and save the result"
        )


def _describe(folder: Path) -> str:
    try:
        config = read_json(folder / ADAPTER_CONFIG)
    except InputError as error:  # which is no reason to refuse the weights beside it
        return f"a PEFT adapter for an unknown model ({error})"
    method, base = config.get("peft_type") or "LORA", config.get("base_model_name_or_path")
    kind = "a LoRA adapter" if method == "LORA" else f"a PEFT adapter ({method})"
    return f"{kind} for {base or 'a model that it does not name'}"
