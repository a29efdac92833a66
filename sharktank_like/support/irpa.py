"""IREE's parameter archive (`.irpa`), written as a stream and read through a memory map.

IREE's own writer wants every buffer in memory at once, which a large model does not allow.

    header | entry table | names and metadata | data, each entry aligned to 64 bytes
"""

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sharktank_like.support.errors import InputError
from sharktank_like.support.files import parse_json_object, require_file
from sharktank_like.support.heap import return_freed_memory
from sharktank_like.support.limits import MOST_HEADER_BYTES, MOST_TENSORS, require_at_most
from sharktank_like.support.outputs import replacing
from sharktank_like.support.records import from_json
from sharktank_like.support.reporting import track

MAGIC = b"IRPA"

_LARGE_ENTRY_BYTES = 2**20
# magic, version (2), own size, next header, flags, entry count, three (offset, length) segments
_HEADER = struct.Struct("<4sHH10Q")
# own size, type, flags, name and metadata (offset, length), alignment, data (offset, length)
_ENTRY = struct.Struct("<QI8Q")
_DATA_ENTRY = 2
_ENTRY_ALIGNMENT, _DATA_ALIGNMENT, _FILE_ALIGNMENT = 16, 64, 4096
_TENSOR_PREFIX = b"PYTORCH:"  # the metadata convention that IREE's Python tools understand

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Entry:
    """One named blob, which `read` produces only when it is needed."""

    name: str
    size: int
    read: Callable[[], Bytes]
    type: TensorType | None = None

    @classmethod
    def of_text(cls, name: str, text: str) -> "Entry":
        data = np.frombuffer(text.encode(), np.uint8)
        return cls(name, len(data), data.view)


def write(path: Path, entries: Sequence[Entry], description: str | None = None) -> None:
    table, strings, offsets, data_size = bytearray(), bytearray(), [], 0
    for entry in entries:
        name, metadata = entry.name.encode(), _encode_type(entry.type)
        offsets.append(_align(data_size, _DATA_ALIGNMENT))
        table += bytes(-len(table) % _ENTRY_ALIGNMENT)
        table += _ENTRY.pack(
            *(_ENTRY.size, _DATA_ENTRY, 0),
            *(len(strings), len(name), len(strings) + len(name), len(metadata)),
            *(_DATA_ALIGNMENT, offsets[-1], entry.size),
        )
        strings += name + metadata
        data_size = offsets[-1] + entry.size

    table_start = _align(_HEADER.size, _ENTRY_ALIGNMENT)
    strings_start = table_start + len(table)
    data_start = _align(strings_start + len(strings), _FILE_ALIGNMENT)
    header = _HEADER.pack(
        *(MAGIC, 0, 0, _HEADER.size, 0, 0, len(entries)),
        *(table_start, len(table), strings_start, len(strings), data_start, data_size),
    )
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(header.ljust(table_start, b"\0") + table + strings)
        placed = list(zip(entries, offsets, strict=True))
        for entry, offset in track(placed, description) if description else placed:
            file.seek(data_start + offset)
            if file.write(entry.read().data) != entry.size:
                raise RuntimeError(f"{entry.name} does not have the size that it declared")
            if entry.size > _LARGE_ENTRY_BYTES:
                return_freed_memory()
        file.truncate(_align(data_start + data_size, _FILE_ALIGNMENT))


def read(path: Path) -> dict[str, Entry]:
    data = map_file(path)
    if data[: len(MAGIC)].tobytes() != MAGIC:
        raise InputError(f"{path} is not an IREE parameter archive")

    def cut(segment: Bytes, extent: Sequence[int], what: str) -> Bytes:
        offset, size = extent
        if offset + size > len(segment):
            raise InputError(f"{path} is truncated or damaged: {what} lies past its end")
        return segment[offset : offset + size]

    header = _HEADER.unpack(cut(data, (0, _HEADER.size), "the header").data)
    _, major, minor, _, next_header, _, count, *segments = header
    if major != 0 or next_header:
        raise InputError(f"{path} is a chained or newer archive (version {major}.{minor})")
    require_at_most(count, MOST_TENSORS, f"the number of entries in {path}")
    require_at_most(segments[3], MOST_HEADER_BYTES, f"the size of the names in {path}")
    table = cut(data, segments[0:2], "the entry table")
    strings = cut(data, segments[2:4], "the table of names")
    storage = data[segments[4] :]

    entries, position = {}, 0
    for _ in range(count):
        size, kind, _, *fields = _ENTRY.unpack(cut(table, (position, _ENTRY.size), "an entry").data)
        name = cut(strings, fields[0:2], "a name").tobytes().decode(errors="replace")
        if kind != _DATA_ENTRY or size < _ENTRY.size:
            raise InputError(f"{path}: the entry {name!r} holds no data of its own")
        metadata = cut(strings, fields[2:4], f"the type of {name}").tobytes()
        content = cut(storage, fields[5:7], name)
        entry_type = _decode_type(metadata, f"the type of {name} in {path}")
        if name in entries:
            raise InputError(f"{path} has two entries named {name!r}")
        entries[name] = Entry(name, len(content), content.view, entry_type)
        position += _align(size, _ENTRY_ALIGNMENT)
    return entries


def map_file(path: Path) -> Bytes:
    """The file's bytes, mapped copy-on-write so that nothing can change the file."""
    require_file(path)
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty; was its download finished?")
    return np.asarray(np.memmap(path, np.uint8, mode="c"))


def _encode_type(tensor: TensorType | None) -> bytes:
    if tensor is None:
        return b""
    record = {"type": "Tensor", "dtype": tensor.dtype, "shape": tensor.shape}
    return _TENSOR_PREFIX + json.dumps(record).encode()


def _decode_type(metadata: bytes, where: str) -> TensorType | None:
    if not metadata.startswith(_TENSOR_PREFIX):
        return None
    record = parse_json_object(metadata.removeprefix(_TENSOR_PREFIX), where)
    return from_json(TensorType, {key: record.get(key) for key in ("dtype", "shape")}, where)


def _align(size: int, alignment: int) -> int:
    return size + -size % alignment
