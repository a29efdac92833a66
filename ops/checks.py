"""What each op's check is written with. The checks themselves stand beside the definitions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sharktank_like.ops.paging import Batch
from sharktank_like.support.errors import InputError
from sharktank_like.types.tensors import InferenceTensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int64,)

Sizes = list[Any]
"""A size that each call chooses is "?". Such sizes count tokens, so any two are taken as equal."""


class NoKernelError(InputError):
    """A call that eager runs and no kernel takes. Export turns to the op's definition."""


def is_symbol(x: object) -> bool:
    return hasattr(x, "buffer") and hasattr(x, "trace")


@dataclass(frozen=True)
class Check:
    """For one call. Kernels can do less than a definition, so a traced call is held to more."""

    op: str
    is_traced: bool

    def require(self, holds: bool, cause: str) -> None:
        if not holds:
            raise InputError(f"ops.{self.op}: {cause}")

    def for_export(self, holds: bool, cause: str) -> None:
        if self.is_traced and not holds:
            raise NoKernelError(f"this call of ops.{self.op} cannot be exported: {cause}")

    def tensor(self, name: str, x: Any, dtypes: Collection[torch.dtype] = FLOATS) -> Sizes:
        if not self.is_traced and isinstance(x, torch.Tensor):
            return list(x.shape)
        if isinstance(x, torch.Tensor) or (is_symbol(x) and not self.is_traced):
            raise NoKernelError(f"ops.{self.op} cannot be exported: {name} is a plain torch tensor")
        cause = f"{name} should be a tensor, not {type(x).__name__}"
        self.require(self.is_traced and is_symbol(x), cause)
        sizes = [size if isinstance(size, int) else "?" for size in x.shape]
        self.for_export(x.dtype in dtypes, f"{name} is {x.dtype}, not one of {list(dtypes)}")
        self.for_export(bool(sizes) and 0 not in sizes, f"{name} has the shape {sizes}")
        return sizes

    def axes(self, name: str, sizes: Sizes, least: int, most: int = 64) -> Sizes:
        wanted = least if least == most else f"at least {least}"
        self.require(least <= len(sizes) <= most, f"{name} is {sizes}, but needs {wanted} axes")
        return sizes

    def weight(self, name: str, weight: Any) -> Sizes:
        cause = f"{name} should be a Theta's tensor, not {type(weight).__name__}"
        self.require(isinstance(weight, InferenceTensor), cause)
        return list(weight.shape)

    def fits(self, name: str, sizes: Sizes, whole: Sizes, *exportable: Sizes) -> None:
        """Eager broadcasts `sizes` against `whole`. Kernels take only `exportable` or `whole`."""
        if sizes not in (exportable or [whole]):
            pairs = zip(reversed(sizes), reversed(whole), strict=False)
            cause = f"{name} is {sizes}, which does not fit {whole}"
            self.require(all(a == b or 1 in (a, b) for a, b in pairs), cause)
            self.for_export(False, f"{name} is {sizes}, and kernels do not broadcast it to {whole}")

    def batch(self, batch: Any, x: Sizes, *ranks: int) -> None:
        """For an `x` that is [N, L, ...]. Kernels take it with any of `ranks` axes."""
        self.require(isinstance(batch, Batch), f"batch is {type(batch).__name__}, not a Batch")
        self.axes("the input", x, 2)
        self.for_export(len(x) in ranks, f"the input is {x}, but needs {ranks[0]} axes")
        for name, value in zip(("start_positions", "seq_lens"), batch, strict=False):
            self.fits(name, self.tensor(name, value, INDICES), x[:1])

    def count(self, name: str, value: Any, least: int) -> None:
        holds = hasattr(value, "__index__") and value >= least
        self.require(holds, f"{name} should be a whole number from {least} up, not {value!r}")

    def choice(self, name: str, value: Any, choices: Sequence[object]) -> None:
        self.require(value in choices, f"{name} is one of {list(choices)}, not {value!r}")

    def dtype(self, dtype: Any) -> None:
        self.require(isinstance(dtype, torch.dtype), f"dtype is a torch dtype, not {dtype!r}")
        self.for_export(dtype in FLOATS, f"dtype is {dtype}, not one of {list(FLOATS)}")
