"""Reads the metadata and tensors of a GGUF file, or of one split into parts."""

import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from sharktank_like.support.errors import InputError
from sharktank_like.support.files import require_file
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """Names the tensor at which a truncated file ends, and reads large vocabularies faster."""

    data: Any

    def _get(self, *args: Any, **kwargs: Any) -> Any:
        self.data = np.asarray(self.data)  # slicing a memmap costs several times as much
        return super()._get(*args, **kwargs)

    def _build_tensors(self, start: int, fields: list[Any]) -> None:
        for field in fields:
            *_, shape, (kind,), (offset,) = field.parts
            block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(kind)]
            if start + int(offset) + int(shape.prod()) // block * size > len(self.data):
                raise EOFError(f"it ends inside {field.name}")
        super()._build_tensors(start, fields)


def read_parts(path: Path) -> tuple[dict[str, Any], dict[str, InferenceTensor]]:
    metadata: dict[str, Any] = {}
    tensors: dict[str, InferenceTensor] = {}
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
        tensors |= {tensor.name: _read_tensor(tensor) for tensor in reader.tensors}
    if metadata.get("split.count", 1) > len(parts):
        raise InputError(
            f"{path} is one of {metadata['split.count']} parts; keep their names, "
            "which end like -00001-of-00003.gguf"
        )
    return metadata, tensors


def _list_parts(path: Path) -> list[Path]:
    match = _PART.fullmatch(path.name)
    if match is None:
        return [path]
    stem, count = match.groups()
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]


def _read_tensor(tensor: Any) -> InferenceTensor:
    kind = tensor.tensor_type.name
    if kind not in _FLOAT_TYPES:
        raise InputError(f"{tensor.name} is stored as {kind}; use an F32, F16 or BF16 GGUF")
    shape = tuple(int(size) for size in reversed(tensor.shape))
    data = tensor.data.reshape(-1).view(np.uint8)
    return PrimitiveTensor(Plane.from_bytes(data, _FLOAT_TYPES[kind], shape, tensor.name))
