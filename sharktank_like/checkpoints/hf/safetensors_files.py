"""Reads and writes the one or many safetensors files of a folder."""

import functools
import json
from pathlib import Path

import safetensors.torch
import torch

from sharktank_like.checkpoints.hf.adapters import is_adapter_file
from sharktank_like.checkpoints.shards import indexed_files, read_each
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import refuse_unfinished, require_file, utf8_name
from sharktank_like.support.limits import MOST_HEADER_BYTES
from sharktank_like.support.outputs import write_json
from sharktank_like.support.reporting import track
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor

_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 2**31  # the library writes a file from memory
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def read_safetensors(folder: Path, name: str | None = None) -> dict[str, InferenceTensor]:
    """`name` is that of a file or an index to read in place of the usual ones."""
    path = folder / (name or "model.safetensors")
    if not name and not path.exists():
        path = folder / _INDEX
    if name or path.exists():
        return read_each(indexed_files(path) if path.suffix == ".json" else [path], _read_file)
    if paths := sorted(p for p in folder.glob("*.safetensors") if not is_adapter_file(p)):
        return read_each(paths, _read_file)
    refuse_unfinished(folder, "*")
    raise InputError(f"{folder} has no .safetensors files, and no pytorch_model.bin")


def write_safetensors(folder: Path, planes: dict[str, Plane]) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory

    shards = split_state_dict_into_shards_factory(
        planes,
        get_storage_size=lambda plane: plane.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    for file, names in track(shards.filename_to_tensors.items(), "Writing the weights"):
        # Copies, since the library refuses tensors that share memory.
        tensors = {n: planes[n].load().clone(memory_format=torch.contiguous_format) for n in names}
        with utf8_name(folder / file) as plain:
            safetensors.torch.save_file(tensors, plain, {"format": "pt"})
        del tensors
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        write_json(folder / _INDEX, index)


def _read_file(path: Path) -> dict[str, InferenceTensor]:
    require_file(path)
    try:
        with utf8_name(path) as plain:
            file = safetensors.safe_open(plain, framework="pt")
    except safetensors.SafetensorError as error:
        reason = _find_truncation(path) or f"is damaged: {error}"
        raise InputError(f"{path} {reason}; download it again") from None
    tensors: dict[str, InferenceTensor] = {}
    for name in file.keys():  # noqa: SIM118 (not a dict)
        stored = file.get_slice(name)
        if stored.get_dtype() not in _DTYPES:
            raise InputError(f"{name} in {path} has the unsupported type {stored.get_dtype()}")
        load = functools.partial(file.get_tensor, name)
        plane = Plane(tuple(stored.get_shape()), _DTYPES[stored.get_dtype()], load)
        tensors[name] = PrimitiveTensor(plane)
    return tensors


def _find_truncation(path: Path) -> str | None:
    """The library only says that a file is incomplete. Its header tells where."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        present = path.stat().st_size - 8 - header_size
        if header_size > MOST_HEADER_BYTES:
            return f"is damaged: its header claims more than the limit, {MOST_HEADER_BYTES:,} bytes"
        if present < 0:
            return "is truncated inside its header"
        try:
            header = json.loads(file.read(header_size))
            header.pop("__metadata__", None)
            ends = {name: record["data_offsets"][1] for name, record in header.items()}
            first = min((end, name) for name, end in ends.items() if end > present)[1]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
    return f"is truncated: it ends inside {first}"
