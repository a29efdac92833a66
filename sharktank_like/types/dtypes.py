"""Element types by name."""

import torch

from sharktank_like.support.errors import InputError
from sharktank_like.types.fp4 import FP4, LARGEST_FP4


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"{name!r} is not an element type")
    return dtype


def largest_code(dtype: torch.dtype) -> float:
    if dtype == FP4:
        return LARGEST_FP4
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max


def as_float32(codes: torch.Tensor) -> torch.Tensor:
    """On a CPU, looking fp8 up in a table is several times as fast as torch's cast."""
    if not codes.dtype.is_floating_point or codes.dtype.itemsize > 1 or not codes.is_cpu:
        return codes.float()
    table = torch.arange(256, dtype=torch.uint8).view(codes.dtype).float()
    return table.index_select(0, codes.view(torch.uint8).int().flatten()).view(codes.shape)
