"""What a Theta holds. Tensors are storage: they can be decoded and saved, not computed with."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from sharktank_like.support.errors import InputError
from sharktank_like.support.records import from_json
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.layouts import WHOLE, Layout
from sharktank_like.types.planes import Plane, Shape

_SLAB_ELEMENTS = 2**20


class Leaf(ABC):
    """A tensor or a quantizer: some planes, and a JSON record that gives them meaning."""

    def __init__(self, planes: Mapping[str, torch.Tensor | Plane], name: str) -> None:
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
        return (getattr(self, "layout", None), *(plane.dtype for plane in self.planes.values()))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values that this tensor stands for."""
        return self.decode_rows(slice(None)).to(dtype)

    def slabs(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Runs of rows and their values, so that a large matrix is never decoded all at once."""
        loaded = self.map_planes(Plane.cached)
        step = max(1, _SLAB_ELEMENTS // math.prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            rows = slice(start, start + step)
            yield rows, loaded.decode_rows(rows)

    @abstractmethod
    def decode_rows(self, rows: slice | torch.Tensor) -> torch.Tensor:
        """`dequantize()[rows]` in some float type, without decoding the other rows."""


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

    def describe(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"

    def to_record(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], planes: Mapping[str, Plane], name: str) -> Self:
        return cls(planes["data"], name=name)


class PlanarQuantizedTensor(InferenceTensor):
    """Named planes, such as codes and scales, and the layout that relates them."""

    def __init__(
        self,
        shape: Sequence[int],
        layout: Layout,
        planes: Mapping[str, torch.Tensor | Plane],
        *,
        name: str = "",
    ) -> None:
        specs, label = layout.planes(), name or "a quantized tensor"
        if planes.keys() != specs.keys():
            raise InputError(f"{label} has the planes {list(planes)}, but needs {list(specs)}")
        super().__init__({key: planes[key] for key in specs}, name)
        self.shape, self.layout = tuple(shape), layout
        for key, spec in specs.items():
            if len(spec.block) != len(shape) or min(spec.block, default=-1) < 0:
                raise InputError(f"{label} of shape {list(shape)} cannot have blocks {spec.block}")
            expected = tuple(map(_block_count, shape, spec.block))
            if self.planes[key].shape != expected:
                found = list(self.planes[key].shape)
                raise InputError(f"{label}: {key} has the shape {found}, not {list(expected)}")

    def decode_rows(self, rows: slice | torch.Tensor) -> torch.Tensor:
        spread = {key: self.spread_plane(key, rows) for key in self.planes}
        return self.layout.dequantize(spread)

    def spread_plane(self, key: str, rows: slice | torch.Tensor = slice(None)) -> torch.Tensor:
        """A plane with each value repeated over its block, or left to broadcast."""
        data = self.planes[key].load()
        for axis, block in enumerate(self.layout.planes()[key].block):
            chosen = rows if axis == 0 else slice(None)
            if block == 1:
                data = data[chosen] if axis == 0 else data
            elif block != WHOLE:
                data = data.index_select(axis, torch.arange(self.shape[axis])[chosen] // block)
        return data

    def describe(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}, {self.layout.describe()}"

    def to_record(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "layout": self.layout.to_json()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], planes: Mapping[str, Plane], name: str) -> Self:
        shape = from_json(Shape, record["shape"], f"the shape of {name}")
        return cls(shape, Layout.from_json(record["layout"], name), planes, name=name)


def _block_count(size: int, block: int) -> int:
    return 1 if block == WHOLE else -(-size // block)
