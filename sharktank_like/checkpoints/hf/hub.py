"""Downloads from the Hugging Face hub."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sharktank_like.checkpoints.hf.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_adapter_alone
from sharktank_like.checkpoints.hf.folder import named_weights, translate_config
from sharktank_like.checkpoints.quantized import SIDE_FILES, find_reader
from sharktank_like.checkpoints.shards import indexed_files
from sharktank_like.checkpoints.tokenizers import tokenizer_files
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_text

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".gguf", ".irpa", ".safetensors", ".json", ".pt", ".pth", ".bin")
_NEEDED_FILES = [
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    *tokenizer_files.FILES,
    ADAPTER_CONFIG,
    *SIDE_FILES,
]
_STAND_INS = {
    "model*.safetensors": [
        "gptq_model*.safetensors",
        "pytorch_model*.bin",
        "pytorch_model.bin.index.json",
    ],
    "tokenizer.json": list(tokenizer_files.OLDER_FILES),
}
"""What to fetch for a model that lacks a file."""
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]


def is_name(source: object) -> bool:
    """A file or folder of that name comes first."""
    if not isinstance(source, str) or source.endswith(_FILE_SUFFIXES):
        return False
    return bool(_NAME.fullmatch(source)) and not Path(source).exists()


def snapshot_in(folder: Path) -> Path:
    """For a model's folder in the hub's cache, the revision to read. Any other is left as it is."""
    main = folder / "refs" / "main"
    if not main.exists() or (folder / "config.json").exists():
        return folder
    return folder / "snapshots" / Path(read_text(main).strip()).name


def download(name: str, *, weights: bool = True) -> Path:
    """Fetches what we need of a model into the hub's cache, and returns the folder."""
    import huggingface_hub

    with _explaining_errors(name):
        config = Path(huggingface_hub.hf_hub_download(name, "config.json"))
        if not weights:
            return config.parent
        translate_config(config.parent)  # refuse a model before downloading its weights
        find_reader(config.parent)
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=_NEEDED_FILES))
        for usual, older in _STAND_INS.items():
            if not any(folder.glob(usual)):
                huggingface_hub.snapshot_download(name, allow_patterns=older)
        if file := named_weights(folder):
            path = Path(huggingface_hub.hf_hub_download(name, file))
            if path.suffix == ".json":
                for shard in indexed_files(path):
                    huggingface_hub.hf_hub_download(name, shard.name)
        return folder


def download_weights(name: str, candidates: list[str]) -> Path:
    """Fetches the first of these files that the model has; for an index, its shards too."""
    import huggingface_hub

    with _explaining_errors(name):
        for file in candidates:
            patterns = ["config.json", ADAPTER_CONFIG, glob.escape(file)]
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
            if (folder / file).exists():
                for shard in indexed_files(folder / file) if file.endswith(".index.json") else ():
                    huggingface_hub.hf_hub_download(name, shard.name)
                break
        return folder


def find_adapter(name: str) -> Path | None:
    """The folder of its config, if this is an adapter. Errors are left to `download`."""
    try:
        folder = download_weights(name, [ADAPTER_CONFIG])
    except InputError:
        return None
    if not (folder / ADAPTER_CONFIG).exists():
        return None
    return folder if is_adapter_alone(download_weights(name, WEIGHT_FILES)) else None


def download_adapter(name: str) -> Path:
    import huggingface_hub

    others = ["generation_config.json", *tokenizer_files.FILES, *tokenizer_files.OLDER_FILES]
    with _explaining_errors(name, ADAPTER_CONFIG):
        huggingface_hub.hf_hub_download(name, ADAPTER_CONFIG)
        huggingface_hub.snapshot_download(name, allow_patterns=[ADAPTER_CONFIG, *others])
    return download_weights(name, list(ADAPTER_WEIGHTS))


@contextmanager
def _explaining_errors(name: str, file: str = "config.json") -> Iterator[None]:
    from huggingface_hub import errors

    not_here = f"{name} is not a file or folder here"
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is a gated model: accept its terms on its hub page, then run `hf auth login`"
        ) from None
    except errors.LocalEntryNotFoundError as error:
        reason = str(error.__cause__ or "offline").strip().splitlines()[0]
        raise InputError(
            f"{not_here}, is not in the hub's cache, and could not be downloaded ({reason}); "
            "check the name and the network"
        ) from None
    except (errors.RepositoryNotFoundError, errors.EntryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{not_here}, and the hub shows no model of that name with a {file}; "
            "check the spelling, or run `hf auth login` if it is private"
        ) from None
    except errors.HfHubHTTPError as error:
        raise InputError(f"{not_here}, and the hub refused it: {error}") from None
