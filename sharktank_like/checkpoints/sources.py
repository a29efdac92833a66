"""`load`: from any SOURCE to a Dataset."""

import re
from collections.abc import Sequence
from pathlib import Path

from sharktank_like.checkpoints.hf import hub
from sharktank_like.checkpoints.hf.folder import read_folder
from sharktank_like.checkpoints.lora.bases import split_source
from sharktank_like.support import irpa
from sharktank_like.support.arguments import Lora, as_path
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike
from sharktank_like.types.dataset import INDEX_ENTRY, NAME, Dataset

Source = Dataset | PathLike

_TORCH_MAGICS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # since torch 1.6, and before
_META_WEIGHTS = "consolidated.00.pth"
_NAMELESS_FILES = (
    "config",
    "model",
    "pytorch_model",
    "consolidated.00",
    "dataset",
    "adapter_config",
    "adapter_model",
)


def load(source: Source, *, config: PathLike | None = None, lora: Lora = None) -> Dataset:
    """Opens a hub name, a Hugging Face or PEFT folder, or a `.gguf`, `.irpa` or torch file.

    `config` is for a torch file with no `config.json` or `params.json` beside it.
    `lora` is a PEFT adapter to merge, or a list of them.
    Tensors are memory-mapped, and read only when something needs their values.
    """
    source, adapters = split_source(source, lora)
    if isinstance(source, Dataset):
        if config is not None:
            raise InputError("--config is only for a torch file of weights, which a Dataset is not")
        return with_adapters(source, adapters)
    dataset = _read(source, None if config is None else as_path(config, "config"))
    if "config" in dataset.properties:
        dataset.properties.setdefault(NAME, name_of(source))
    return with_adapters(dataset, adapters)


def with_adapters(dataset: Dataset, adapters: Sequence[PathLike]) -> Dataset:
    """A new Dataset, if there are any."""
    for source in adapters:
        from sharktank_like.checkpoints.lora.adapter import read_adapter
        from sharktank_like.checkpoints.lora.decoders import merge_into_dataset

        dataset = merge_into_dataset(dataset, read_adapter(source))
        dataset.properties[NAME] = adapted_name(dataset.properties.get(NAME) or "model", [source])
    return dataset


def adapted_name(name: str, adapters: Sequence[PathLike]) -> str:
    return " + ".join([name, *map(name_of, adapters)])


def name_of(source: PathLike) -> str:
    """What to call the model: its name on the hub, or else that of its folder or file."""
    if hub.is_name(source):
        return str(source)
    path = as_path(source, "the source").absolute()
    if cached := [part for part in path.parts if part.startswith("models--")]:
        return cached[-1].removeprefix("models--").replace("--", "/")
    if path.is_dir() or path.stem in _NAMELESS_FILES:
        return (path if path.is_dir() else path.parent).resolve().name
    return re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)


def _read(source: PathLike, config: Path | None) -> Dataset:
    path = as_path(source, "the source")
    is_metas = path.is_dir() and not (path / "config.json").exists()
    weights = path / _META_WEIGHTS if is_metas else path
    if weights.is_file() and _magic(weights) in _TORCH_MAGICS:
        from sharktank_like.checkpoints.torch.state_dicts import read_state_dict

        return read_state_dict(weights, config)
    if config is not None:
        raise InputError(f"--config is only for a torch file of weights, which {source} is not")
    if path.is_dir():
        return read_folder(hub.snapshot_in(path))
    if hub.is_name(source):
        return read_folder(hub.download(str(source)))
    magic = _magic(path)
    if magic == irpa.MAGIC:
        entries = irpa.read(path)
        if INDEX_ENTRY in entries:
            return Dataset.load(path)
        from sharktank_like.checkpoints.sharktank.files import read_sharktank

        return read_sharktank(path, entries)
    if magic == b"GGUF":
        from sharktank_like.checkpoints.gguf.files import read_parts
        from sharktank_like.checkpoints.gguf.model import read_model

        return read_model(*read_parts(path), path)
    if path.suffix in (".safetensors", ".json"):
        raise InputError(f"{path} is only part of a checkpoint; give its folder, {path.parent}")
    raise InputError(f"{path} is neither a GGUF file nor an .irpa dataset or a torch file")


def _magic(path: Path) -> bytes:
    return irpa.map_file(path)[:4].tobytes()
