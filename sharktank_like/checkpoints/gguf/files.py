"""Reads the metadata and tensors of a GGUF file, or of one split into parts."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch

from sharktank_like.checkpoints.gguf.blocks import BLOCK_TYPES
from sharktank_like.checkpoints.gguf.global_scales import with_global_scales
from sharktank_like.support import irpa, limits
from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import require_at_most
from sharktank_like.support.records import from_json
from sharktank_like.support.reporting import format_bytes, notice
from sharktank_like.types.planes import Plane, Shape
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_MOST_AXES = 4
_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Stored(NamedTuple):
    kind: Any
    shape: Shape
    data: irpa.Bytes


class _Header:
    """`gguf.GGUFReader` takes no limits, and needs seconds to make an array of each token."""

    def __init__(self, data: irpa.Bytes) -> None:
        self._data, self.offset, self._items = data.data, 0, 0

    def take(self, size: int) -> memoryview:
        self.offset += size
        require_at_most(self.offset, limits.MOST_HEADER_BYTES, "the size of its header")
        if self.offset > len(self._data):
            raise InputError("it ends inside its header")
        return self._data[self.offset - size : self.offset]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        return str(self.take(self.integer(8)), "utf-8")

    def item_count(self) -> int:
        count = self.integer(8)
        self._items += count
        require_at_most(self._items, limits.MOST_METADATA_ITEMS, "the number of its metadata items")
        return count

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == gguf.GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind == gguf.GGUFValueType.ARRAY:
            return [self.values(self.integer(4), self.item_count()) for _ in range(count)]
        dtype = np.dtype(gguf.GGUFValueType(kind).name.lower())
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def tensor(self) -> tuple[str, Shape, Any, int]:
        name, rank = self.text(), self.integer(4)
        require_at_most(rank, _MOST_AXES, f"the number of axes of {name:.80}")
        shape = tuple(self.values(gguf.GGUFValueType.UINT64, rank)[::-1])
        return name, shape, gguf.GGMLQuantizationType(self.integer(4)), self.integer(8)


def read_parts(path: Path) -> tuple[dict[str, Any], dict[str, InferenceTensor]]:
    metadata: dict[str, Any] = {}
    stored: dict[str, _Stored] = {}
    parts = _list_parts(path)
    for part in parts:
        data = irpa.map_file(part)
        if data[4:6].tobytes() == bytes(2):  # the low half of the version
            raise InputError(f"{part} is big-endian, which is not supported")
        try:
            metadata = _read_part(data, stored) | metadata
        except EOFError as error:
            raise InputError(f"{part} is truncated: {error}; download it again") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{part} is truncated or damaged: {error!s:.300}") from None
    if from_json(int, metadata.get("split.count", 1), f"{path}: split.count") > len(parts):
        raise InputError(
            f"{path} is one of {metadata['split.count']} parts; keep their names, "
            "which end like -00001-of-00003.gguf"
        )
    tensors = {name: _read_tensor(name, *tensor) for name, tensor in stored.items()}
    _notice_decoded(stored.values())
    return metadata, with_global_scales(tensors)


def _read_part(data: irpa.Bytes, stored: dict[str, _Stored]) -> dict[str, Any]:
    """Returns the metadata, and adds the tensors to `stored`."""
    header = _Header(data)
    if header.integer(4) != gguf.GGUF_MAGIC or header.integer(4) not in (2, 3):
        raise InputError("it is not GGUF of version 2 or 3")
    tensor_count, key_count = header.integer(8), header.item_count()
    require_at_most(tensor_count, limits.MOST_TENSORS, "the number of its tensors")
    metadata = {header.text(): header.values(header.integer(4), 1)[0] for _ in range(key_count)}
    if len(metadata) < key_count:
        raise InputError("its metadata has a key twice")
    records = [header.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise InputError("general.alignment is not a power of two")
    for name, shape, kind, offset in records:
        if name in stored or not shape or 0 in shape:
            raise InputError(f"{name} is {'there twice' if name in stored else 'empty'}")
        start = header.offset + -header.offset % alignment + offset
        end = start + math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        if end > len(data):
            raise EOFError(f"it ends inside {name}")
        stored[name] = _Stored(kind, shape, data[start:end])
    return metadata


def _list_parts(path: Path) -> list[Path]:
    match = _PART.fullmatch(path.name)
    if match is None:
        return [path]
    stem, count = match.groups()
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]


def _read_tensor(name: str, kind: Any, shape: Shape, data: irpa.Bytes) -> InferenceTensor:
    if kind.name in _FLOAT_TYPES:
        return PrimitiveTensor(Plane.from_bytes(data, _FLOAT_TYPES[kind.name], shape, name))
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = Plane.from_bytes(data, torch.uint8, (len(data) // size, size), name)
    if kind.name in BLOCK_TYPES:
        return BLOCK_TYPES[kind.name].read(blocks, shape, name)

    def decode(some: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(gguf.dequantize(some.numpy(), kind))

    try:
        decode(torch.zeros(1, size, dtype=torch.uint8))
    except NotImplementedError:
        raise InputError(f"{name} is stored as {kind.name}, which cannot be decoded") from None
    return PrimitiveTensor(blocks.map(lambda data: decode(data).view(shape), shape, torch.float32))


def _notice_decoded(stored: Iterable[_Stored]) -> None:
    decoded = [t for t in stored if t.kind.name not in {*_FLOAT_TYPES, *BLOCK_TYPES}]
    if decoded:
        kinds = ", ".join(sorted({tensor.kind.name for tensor in decoded}))
        before = sum(len(tensor.data) for tensor in decoded)
        after = sum(4 * math.prod(tensor.shape) for tensor in decoded)
        notice(
            f"{len(decoded)} tensors of type {kinds} are decoded to float32, and grow from "
            f"{format_bytes(before)} to {format_bytes(after)}; these types stay packed: "
            f"{', '.join(BLOCK_TYPES)}"
        )
