"""`load`: from any SOURCE to a Dataset."""

from pathlib import Path

from sharktank_like.checkpoints import hub
from sharktank_like.checkpoints.huggingface import read_folder
from sharktank_like.support import irpa
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike
from sharktank_like.types.dataset import Dataset

Source = Dataset | PathLike


def load(source: Source) -> Dataset:
    """Opens a hub name, a Hugging Face folder, or a `.gguf` or `.irpa` file.

    Tensors are memory-mapped, and read only when something needs their values.
    """
    if isinstance(source, Dataset):
        return source
    path = Path(source).expanduser()
    if path.is_dir():
        return read_folder(path)
    if not path.exists() and isinstance(source, str) and hub.could_be_name(source):
        return read_folder(hub.download(source))
    magic = irpa.map_file(path)[:4].tobytes()
    if magic == irpa.MAGIC:
        return Dataset.load(path)
    if magic == b"GGUF":
        from sharktank_like.checkpoints.gguf_model import read_gguf

        return read_gguf(path)
    if path.suffix in (".safetensors", ".json"):
        raise InputError(f"{path} is only part of a checkpoint; give its folder, {path.parent}")
    raise InputError(f"{path} is neither a GGUF file nor an .irpa dataset")
