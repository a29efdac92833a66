"""Takes a SOURCE and `--lora` apart: into a whole model, and the adapters to merge into it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from sharktank_like.checkpoints.hf import hub
from sharktank_like.checkpoints.hf.adapters import ADAPTER_CONFIG, folder_of, is_adapter_alone
from sharktank_like.models.families.settings import Settings
from sharktank_like.support.arguments import Lora, as_path, as_paths
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike, read_json
from sharktank_like.support.reporting import notice

T = TypeVar("T")

_BASE = "base_model_name_or_path"


def split_source(source: T, lora: Lora) -> tuple[T | str, Sequence[PathLike]]:
    """An adapter that is the source comes before those of `lora`."""
    adapters = as_paths(lora, "lora")
    if not isinstance(source, str | os.PathLike) or (folder := _adapter_folder(source)) is None:
        return source, adapters
    read_json(folder / ADAPTER_CONFIG)  # if it is damaged, --lora is no remedy
    try:
        base = base_of(folder)
        if _adapter_folder(base) is not None:
            raise InputError(f"its base, {base}, is an adapter too")
    except InputError as error:
        raise InputError(
            f"{source} is an adapter, and {error}; give its base as SOURCE, with --lora {source}"
        ) from None
    notice(f"{source} is an adapter, which is merged into its base, {base}")
    return base, (source, *adapters)


def base_of(folder: Path) -> str:
    """The hub name or the path that an adapter's config gives."""
    path = folder / ADAPTER_CONFIG
    config = Settings(read_json(path), str(path))
    base = config.get(_BASE)
    if not base or not isinstance(base, str):
        raise InputError(f"{path} has no {_BASE}")
    is_here = as_path(base, _BASE).exists()
    if not hub.is_name(base):
        if not is_here:
            raise InputError(f"its base, {base}, is not here")
    elif config.get("revision", "main") != "main":
        raise InputError(f"it needs the revision {config.get('revision')!r} of {base}")
    return base


def _adapter_folder(source: PathLike) -> Path | None:
    path = hub.snapshot_in(as_path(source, "the source"))
    if hub.is_name(source):
        return hub.find_adapter(str(source))
    folder = folder_of(path)
    return folder if folder != path or is_adapter_alone(folder) else None
