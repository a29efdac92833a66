"""What a Theta holds. Tensors are storage: they can be decoded and saved, not computed with."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from sharktank_like.support.arguments import require_type
from sharktank_like.support.errors import InputError
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.planes import Plane, Shape

_SLAB_ELEMENTS = 2**20


class Leaf(ABC):
    """A tensor or a quantizer: some planes, and a JSON record that gives them meaning."""

    def __init__(self, planes: Mapping[str, torch.Tensor | Plane], name: str) -> None:
        for key, plane in planes.items():
            require_type(plane, torch.Tensor | Plane, key, "a torch tensor")
        self.planes = {key: Plane.of(plane) for key, plane in planes.items()}
        self.name = name

    @abstractmethod
    def describe(self) -> str:
        """One line for people."""

    @abstractmethod
    def to_record(self) -> dict[str, Any]:
        """Everything but the planes and the name."""

    @classmethod
    @abstractmethod
    def from_record(cls, record: Mapping[str, Any], planes: Mapping[str, Plane], name: str) -> Self:
        """The inverse of `to_record`."""

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes.values())

    @property
    def plane_types(self) -> tuple[tuple[torch.dtype, Shape], ...]:
        return tuple((plane.dtype, plane.shape) for plane in self.planes.values())

    def named(self, name: str) -> Self:
        leaf = copy.copy(self)
        leaf.name = name
        return leaf

    def map_planes(self, function: Callable[[Plane], Plane]) -> Self:
        leaf = copy.copy(self)
        leaf.planes = {key: function(plane) for key, plane in self.planes.items()}
        return leaf

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name + ': ' if self.name else ''}{self.describe()})"


class InferenceTensor(Leaf):
    shape: Shape

    @property
    def dtype(self) -> torch.dtype:
        """The type in which the elements, or their codes, are stored."""
        return next(iter(self.planes.values())).dtype

    @property
    def storage(self) -> tuple[object, ...]:
        """Equal for tensors that are stored alike, whatever their sizes."""
        return tuple(plane.dtype for plane in self.planes.values())

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values that this tensor stands for."""
        return self.decode_rows(slice(None)).to(dtype)

    def slabs(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Slices of rows and their values, so that a large matrix is never decoded all at once."""
        loaded = self.map_planes(Plane.cached)
        step = max(1, _SLAB_ELEMENTS // math.prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            rows = slice(start, start + step)
            yield rows, loaded.decode_rows(rows)

    @abstractmethod
    def decode_rows(self, rows: slice | torch.Tensor) -> torch.Tensor:
        """`dequantize()[rows]` in some float type, without decoding the other rows."""

    @abstractmethod
    def narrow(self, axis: int, span: range) -> Self:
        """The part at `span` along `axis`. Nothing is rounded again, or read yet."""

    def take_rows(self, rows: torch.Tensor, axis: int | None = None) -> Self:
        """Picks along `axis`, as importers do to unfuse and to fix rotary order.

        By default those are the rows of a matrix or of each in a stack, or a vector's elements.
        """
        axis = max(0, len(self.shape) - 2) if axis is None else axis % len(self.shape)
        return self.with_planes(
            (*self.shape[:axis], len(rows), *self.shape[axis + 1 :]),
            {key: self._take_plane_rows(key, rows, axis) for key in self.planes},
        )

    @abstractmethod
    def with_planes(self, shape: Shape, planes: Mapping[str, Plane]) -> Self:
        """A tensor that is stored as this one is."""

    def _take_plane_rows(self, key: str, rows: torch.Tensor, axis: int) -> Plane:
        return self.planes[key].take(axis, rows)

    def block_sizes(self, axis: int) -> set[int]:
        """How many elements along `axis` share a value. A cut had best not divide such a block."""
        return set()


class PrimitiveTensor(InferenceTensor):
    """One ordinary torch tensor."""

    def __init__(self, data: torch.Tensor | Plane, *, name: str = "") -> None:
        super().__init__({"data": data}, name)
        self.shape = tuple(data.shape)

    def as_torch(self) -> torch.Tensor:
        """The tensor as it is stored."""
        return self.planes["data"].load()

    def decode_rows(self, rows: slice | torch.Tensor) -> torch.Tensor:
        return self.as_torch()[rows] if self.shape else self.as_torch()

    def with_planes(self, shape: Shape, planes: Mapping[str, Plane]) -> Self:
        return type(self)(planes["data"], name=self.name)

    def narrow(self, axis: int, span: range) -> Self:
        return type(self)(self.planes["data"].narrow(axis, span), name=self.name)

    def describe(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"

    def to_record(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], planes: Mapping[str, Plane], name: str) -> Self:
        return cls(planes["data"], name=name)


def stack(tensors: Sequence[InferenceTensor], name: str) -> InferenceTensor:
    """Along a new first axis, as for experts. Each keeps its own scales."""
    first = tensors[0]
    if any(
        (t.to_record(), t.plane_types) != (first.to_record(), first.plane_types) for t in tensors
    ):
        raise InputError(
            f"the parts of {name} differ in shape or format, so they cannot be stacked"
        )

    def stacked(key: str) -> Plane:
        planes = [tensor.planes[key] for tensor in tensors]
        return Plane(
            (len(planes), *planes[0].shape),
            planes[0].dtype,
            lambda: torch.stack([plane.load() for plane in planes]),
            all(plane.guarded for plane in planes),
        )

    return first.with_planes(
        (len(tensors), *first.shape), {key: stacked(key) for key in first.planes}
    )
