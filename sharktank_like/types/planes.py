"""A plane: one array whose shape is known now and whose values are read or computed later."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from sharktank_like.support import irpa
from sharktank_like.support.errors import InputError
from sharktank_like.types.dtypes import dtype_name, parse_dtype

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Plane:
    shape: Shape
    dtype: torch.dtype
    load: Callable[[], torch.Tensor]
    guarded: bool = False
    """Whether loading refuses NaN and infinity."""

    @classmethod
    def of(cls, data: "torch.Tensor | Plane") -> "Plane":
        if isinstance(data, Plane):
            return data
        return cls(tuple(data.shape), data.dtype, data.detach)

    @classmethod
    def from_bytes(cls, data: irpa.Bytes, dtype: torch.dtype, shape: Shape, name: str) -> "Plane":
        """A view of mapped memory."""
        if min(shape, default=0) < 0 or len(data) != math.prod(shape) * dtype.itemsize:
            raise InputError(
                f"{name} has {len(data)} bytes, which is not a {dtype_name(dtype)}{list(shape)}"
            )

        def load() -> torch.Tensor:
            if len(data) == 0:
                return torch.empty(shape, dtype=dtype)
            aligned = data.copy() if data.ctypes.data % dtype.itemsize else data
            return torch.from_numpy(aligned).view(dtype).reshape(shape)

        return cls(shape, dtype, load)

    @classmethod
    def from_entry(cls, entry: irpa.Entry) -> "Plane":
        if entry.type is None:
            raise InputError(f"{entry.name} is stored without its type and shape")
        dtype = parse_dtype(entry.type.dtype)
        return cls.from_bytes(entry.read(), dtype, entry.type.shape, entry.name)

    def to_entry(self, name: str) -> irpa.Entry:
        return irpa.Entry(name, self.nbytes, lambda: raw_bytes(self.load()), self.tensor_type)

    @property
    def tensor_type(self) -> irpa.TensorType:
        return irpa.TensorType(dtype_name(self.dtype), self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def map(
        self,
        function: Callable[[torch.Tensor], torch.Tensor],
        shape: Shape | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Plane":
        """Defers `function`. Give the result's shape and dtype where they differ from ours."""
        shape = self.shape if shape is None else shape
        return Plane(shape, dtype or self.dtype, lambda: function(self.load()), self.guarded)

    def narrow(self, axis: int, span: range) -> "Plane":
        shape = list(self.shape)
        shape[axis] = len(span)
        return self.map(lambda data: data.narrow(axis, span.start, len(span)), tuple(shape))

    def take(self, axis: int, numbers: torch.Tensor) -> "Plane":
        shape = (*self.shape[:axis], len(numbers), *self.shape[axis + 1 :])
        index: tuple[slice | torch.Tensor, ...] = (*[slice(None)] * axis, numbers)
        return self.map(lambda data: data[index], shape)

    def cached(self) -> "Plane":
        """Keeps the values once they are computed: for small planes that are costly to make."""
        return replace(self, load=functools.cache(self.load))

    def guard(self, name: str) -> "Plane":
        """Makes the first load check for NaN and infinity, when the values are at hand anyway."""
        if self.guarded or not self.dtype.is_floating_point:
            return self
        checked = False

        def load() -> torch.Tensor:
            nonlocal checked
            data = self.load()
            if not checked and not _is_finite(data):
                raise InputError(f"{name} holds NaN or infinite values; the weights are damaged")
            checked = True
            return data

        return replace(self, load=load, guarded=True)


def raw_bytes(data: torch.Tensor) -> irpa.Bytes:
    return data.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _is_finite(data: torch.Tensor) -> bool:
    if data.numel() == 0:
        return True
    if data.dtype.itemsize == 1:  # torch has no reductions over 8-bit floats
        used = torch.bincount(data.reshape(-1).view(torch.uint8)).nonzero()
        data = used.to(torch.uint8).view(data.dtype).float()
    return all(extreme.isfinite() for extreme in torch.aminmax(data))
