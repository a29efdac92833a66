"""Weights that are spread over several files."""

from collections.abc import Callable, Iterable
from pathlib import Path

from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_json
from sharktank_like.support.records import from_json
from sharktank_like.types.tensors import InferenceTensor

Tensors = dict[str, InferenceTensor]


def indexed_files(index: Path) -> list[Path]:
    files = from_json(dict[str, str], read_json(index).get("weight_map"), f"{index}: weight_map")
    for name in files.values():
        if Path(name).name != name or name in ("", "..") or "\0" in name:
            raise InputError(f"{index} names {name!r}, which is outside its folder")
    return [index.parent / name for name in sorted(set(files.values()))]


def read_each(paths: Iterable[Path], read_file: Callable[[Path], Tensors]) -> Tensors:
    tensors: Tensors = {}
    for path in paths:
        for name, tensor in read_file(path).items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise InputError(f"{name} is in {path.name} and in another file of {path.parent}")
    return tensors
