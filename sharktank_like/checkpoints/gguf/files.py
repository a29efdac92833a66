"""Reads the metadata and tensors of a GGUF file, or of one split into parts."""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from sharktank_like.checkpoints.gguf.blocks import BLOCK_TYPES
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import require_file
from sharktank_like.support.limits import (
    MOST_HEADER_BYTES,
    MOST_METADATA_ITEMS,
    MOST_TENSORS,
    require_at_most,
)
from sharktank_like.support.records import from_json
from sharktank_like.support.reporting import format_bytes, notice
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """Keeps to our limits, says where a truncated file ends, and reads vocabularies faster."""

    data: Any
    _items = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, **kwargs: Any) -> Any:
        self.data = np.asarray(self.data)  # slicing a memmap costs several times as much
        values = super()._get(offset, dtype, count, **kwargs)
        if len(values) < count:
            raise EOFError("it ends inside its header")
        return values

    def _get_str(self, offset: int) -> Any:
        length, text = super()._get_str(offset)
        require_at_most(offset + len(text), MOST_HEADER_BYTES, "the size of its header")
        return length, text

    def _get_field_parts(self, offset: int, kind: int) -> Any:
        if int(kind) == gguf.GGUFValueType.ARRAY:
            self._count_items(self._get(offset + 4, np.uint64)[0])
        return super()._get_field_parts(offset, kind)

    def _build_fields(self, offset: int, count: int) -> Any:
        self._count_items(count)
        return super()._build_fields(offset, count)

    def _build_tensor_info(self, offset: int, count: int) -> Any:
        require_at_most(int(count), MOST_TENSORS, "the number of its tensors")
        return super()._build_tensor_info(offset, count)

    def _count_items(self, count: int) -> None:
        self._items += int(count)
        require_at_most(self._items, MOST_METADATA_ITEMS, "the number of its metadata items")

    def _build_tensors(self, start: int, fields: list[Any]) -> None:
        for field in fields:
            *_, shape, (kind,), (offset,) = field.parts
            block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)]
            if start + int(offset) + int(shape.prod()) // block * size > len(self.data):
                raise EOFError(f"it ends inside {field.name}")
        super()._build_tensors(start, fields)


def read_parts(path: Path) -> tuple[dict[str, Any], dict[str, InferenceTensor]]:
    metadata: dict[str, Any] = {}
    stored: list[Any] = []
    parts = _list_parts(path)
    for part in parts:
        require_file(part)
        try:
            reader = _Reader(part, "c")
            metadata = {key: field.contents() for key, field in reader.fields.items()} | metadata
        except EOFError as error:
            raise InputError(f"{part} is truncated: {error}; download it again") from None
        except (ValueError, LookupError, OverflowError, RecursionError) as error:
            raise InputError(f"{part} is truncated or damaged: {error}") from None
        if reader.byte_order != "I":
            raise InputError(f"{part} is big-endian, which is not supported")
        stored += reader.tensors
    if from_json(int, metadata.get("split.count", 1), f"{path}: split.count") > len(parts):
        raise InputError(
            f"{path} is one of {metadata['split.count']} parts; keep their names, "
            "which end like -00001-of-00003.gguf"
        )
    tensors = {tensor.name: _read_tensor(tensor) for tensor in stored}
    _notice_decoded(stored)
    return metadata, tensors


def _list_parts(path: Path) -> list[Path]:
    match = _PART.fullmatch(path.name)
    if match is None:
        return [path]
    stem, count = match.groups()
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]


def _read_tensor(tensor: Any) -> InferenceTensor:
    kind, name = tensor.tensor_type, tensor.name
    shape = tuple(int(size) for size in reversed(tensor.shape))
    if not shape or min(shape) == 0:
        raise InputError(f"{name} is empty")
    data = tensor.data.reshape(-1).view(np.uint8)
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


def _notice_decoded(stored: list[Any]) -> None:
    decoded = [t for t in stored if t.tensor_type.name not in {*_FLOAT_TYPES, *BLOCK_TYPES}]
    if decoded:
        kinds = ", ".join(sorted({tensor.tensor_type.name for tensor in decoded}))
        before, after = sum(t.n_bytes for t in decoded), sum(4 * t.n_elements for t in decoded)
        notice(
            f"{len(decoded)} tensors of type {kinds} are decoded to float32, and grow from "
            f"{format_bytes(before)} to {format_bytes(after)}; these types stay packed: "
            f"{', '.join(BLOCK_TYPES)}"
        )
