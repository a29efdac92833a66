"""Reads files that `torch.save` wrote, without running any code that they hold."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch

from sharktank_like.checkpoints.shards import indexed_files, read_each
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import require_file, utf8_name
from sharktank_like.support.reporting import notice
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor

_ZIP_MAGIC = b"PK\x03\x04"


def read_torch_folder(folder: Path) -> dict[str, InferenceTensor]:
    """`pytorch_model.bin`, or the files that its index lists."""
    single = folder / "pytorch_model.bin"
    is_whole = single.exists() or single.is_symlink()
    paths = [single] if is_whole else indexed_files(folder / "pytorch_model.bin.index.json")
    return read_each(paths, read_torch_file)


def read_torch_file(path: Path) -> dict[str, InferenceTensor]:
    """A state dict, memory-mapped."""
    state = _unpickle(path)
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not a dict of tensors")
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise InputError(f"{name} in {path} is a {type(value).__name__}, not a dense tensor")
    return {str(name): PrimitiveTensor(tensor) for name, tensor in state.items()}


def _unpickle(path: Path) -> object:
    require_file(path)
    with path.open("rb") as file:
        can_map = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    if can_map and not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated; download it again")
    try:
        with utf8_name(path) as plain:
            state = torch.load(plain, map_location="cpu", weights_only=True, mmap=can_map)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors, and loading those could "
            "run code; save only the state dict"
        ) from None
    except Exception as error:  # on a damaged file, unpickling can raise nearly anything
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"{path} is damaged ({reason}); download it again") from None
    if not can_map:
        notice(f"{path} is in the format of torch before 1.6, so it is read into memory whole")
    return state
