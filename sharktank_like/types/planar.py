"""Quantized tensors. All that they can do follows from their layout's declaration."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import torch

from sharktank_like.support.arguments import as_whole, require_type
from sharktank_like.support.errors import InputError
from sharktank_like.support.records import from_json
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.layouts import WHOLE, Layout
from sharktank_like.types.packing import pack_bits, packed_size, unpack_bits
from sharktank_like.types.planes import Plane, Shape
from sharktank_like.types.tensors import InferenceTensor


class PlanarQuantizedTensor(InferenceTensor):
    """Named planes, such as codes and scales, and the layout that relates them.

    `origin` is for a slice that begins inside a block: how far inside, per axis.
    """

    def __init__(
        self,
        shape: Sequence[int],
        layout: Layout,
        planes: Mapping[str, torch.Tensor | Plane],
        *,
        origin: Sequence[int] | None = None,
        name: str = "",
    ) -> None:
        require_type(shape, Iterable, "shape", "a list of sizes")
        require_type(layout, Layout, "layout", "a Layout")
        require_type(planes, Mapping, "planes", "a dict")
        shape = [as_whole(size, "each size of the shape") for size in shape]
        self._specs, label = layout.planes(), name or "a quantized tensor"
        if planes.keys() != self._specs.keys():
            raise InputError(f"{label} has the planes {list(planes)}, not {list(self._specs)}")
        super().__init__({key: planes[key] for key in self._specs}, name)
        self.shape, self.layout = tuple(shape), layout
        self.origin = (0,) * len(shape) if origin is None else tuple(origin)
        if len(self.origin) != len(shape) or min(self.origin, default=0) < 0:
            raise InputError(f"{label} of shape {list(shape)} cannot begin at {self.origin}")
        for key in self._specs:
            self._check_plane(key, label)

    @property
    def storage(self) -> tuple[object, ...]:
        return (self.layout, self.origin[-1], *super().storage)

    def decode_rows(self, rows: slice | torch.Tensor) -> torch.Tensor:
        return self.layout.dequantize({key: self.spread_plane(key, rows) for key in self.planes})

    def spread_plane(self, key: str, rows: slice | torch.Tensor = slice(None)) -> torch.Tensor:
        """A plane with each value repeated over its block, or left to broadcast."""
        data, spec, blocks = self.planes[key].load(), self._specs[key], self._blocks(key)
        if blocks[0] != WHOLE:
            data = data[rows if blocks[0] == 1 else self._block_numbers(0, blocks[0])[rows]]
        data = self._unpacked(key, data)
        for axis, block in enumerate(blocks[1:], 1):
            if spec.indexed_by and axis == len(blocks) - 1:
                index = self.spread_plane(spec.indexed_by, rows).long()
                data = data.gather(-1, index.expand(*data.shape[:-1], -1))
            elif block > 1:
                data = data.index_select(axis, self._block_numbers(axis, block).to(data.device))
        return data

    def unpacked_plane(self, key: str) -> torch.Tensor:
        """A plane with one element per block."""
        return self._unpacked(key, self.planes[key].load())

    def rows_of_plane(self, key: str) -> torch.Tensor:
        """`unpacked_plane`, with a row of its own for each of the matrix's rows."""
        data, block = self.unpacked_plane(key), self._blocks(key)[-2]
        if block > 1:
            return data.index_select(-2, self._block_numbers(len(self.shape) - 2, block))
        return data.expand(*self.shape[:-1], -1)

    def plane_width(self, key: str) -> int:
        """The last size of `unpacked_plane`."""
        return self.planes[key].shape[-1] if self._specs[key].bits == 8 else self._counts(key)[-1]

    def narrow(self, axis: int, span: range) -> Self:
        """Where a cut falls inside a block, both sides keep that block's values."""
        axis %= len(self.shape)
        planes = {key: self._narrow_plane(key, axis, span) for key in self.planes}
        shape, origin = list(self.shape), list(self.origin)
        shape[axis] = len(span)
        origin[axis] = (origin[axis] + span.start) % math.lcm(*self.block_sizes(axis))
        return type(self)(shape, self.layout, planes, origin=origin, name=self.name)

    def with_planes(self, shape: Shape, planes: Mapping[str, Plane]) -> Self:
        origin = ((0,) * len(shape) + self.origin)[-len(shape) :]
        return type(self)(shape, self.layout, planes, origin=origin, name=self.name)

    def block_sizes(self, axis: int) -> set[int]:
        cut = (key for key in self.planes if self._follows_blocks(key, axis % len(self.shape)))
        return {self._blocks(key)[axis] for key in cut} - {1}

    def describe(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}, {self.layout.describe()}"

    def to_record(self) -> dict[str, Any]:
        record = {"shape": list(self.shape), "layout": self.layout.to_json()}
        return record | ({"origin": list(self.origin)} if any(self.origin) else {})

    @classmethod
    def from_record(cls, record: Mapping[str, Any], planes: Mapping[str, Plane], name: str) -> Self:
        shape = from_json(Shape, record["shape"], f"the shape of {name}")
        origin = from_json(Shape, record.get("origin", [0] * len(shape)), f"the origin of {name}")
        return cls(
            shape, Layout.from_json(record["layout"], name), planes, origin=origin, name=name
        )

    def _take_plane_rows(self, key: str, rows: torch.Tensor, axis: int) -> Plane:
        block = self._blocks(key)[axis]
        if axis == len(self.shape) - 1 and self._specs[key].bits < 8:
            raise InputError(f"the columns of {self.name} are packed, so they cannot move")
        numbers = self._block_numbers(axis, block or 1)
        if block > 1 and not numbers[rows].equal(numbers):
            raise InputError(f"the rows of {self.name} share {key} in blocks, so they cannot move")
        return self.planes[key] if block != 1 else super()._take_plane_rows(key, rows, axis)

    def _blocks(self, key: str) -> tuple[int, ...]:
        block = self._specs[key].block
        return (1,) * (len(self.shape) - len(block)) + block

    def _follows_blocks(self, key: str, axis: int) -> bool:
        is_indexed = self._specs[key].indexed_by and axis == len(self.shape) - 1
        return not is_indexed and self._blocks(key)[axis] != WHOLE

    def _block_numbers(self, axis: int, block: int) -> torch.Tensor:
        return (torch.arange(self.shape[axis]) + self.origin[axis] % block) // block

    def _covering(self, axis: int, block: int, span: range) -> range:
        """The blocks that hold the elements at `span`."""
        inside = self.origin[axis] % block
        return range((inside + span.start) // block, -(-(inside + span.stop) // block))

    def _counts(self, key: str) -> list[int]:
        """How many values a plane has along each axis."""
        return [
            len(self._covering(axis, block, range(self.shape[axis])))
            if self._follows_blocks(key, axis)
            else 1
            for axis, block in enumerate(self._blocks(key))
        ]

    def _unpacked(self, key: str, data: torch.Tensor) -> torch.Tensor:
        bits = self._specs[key].bits
        return data if bits == 8 else unpack_bits(data, bits, self._counts(key)[-1])

    def _narrow_plane(self, key: str, axis: int, span: range) -> Plane:
        plane, bits = self.planes[key], self._specs[key].bits
        if not self._follows_blocks(key, axis):
            return plane
        kept = self._covering(axis, self._blocks(key)[axis], span)
        if bits == 8 or axis < len(self.shape) - 1:
            return plane.narrow(axis, kept)

        def repack(data: torch.Tensor) -> torch.Tensor:
            return pack_bits(self._unpacked(key, data)[..., kept.start : kept.stop], bits)

        return plane.map(repack, (*plane.shape[:-1], packed_size(len(kept), bits)))

    def _check_plane(self, key: str, label: str) -> None:
        spec, plane = self._specs[key], self.planes[key]
        if not 0 < len(spec.block) <= len(self.shape) or min(spec.block) < 0:
            raise InputError(f"{label} of shape {list(self.shape)} cannot have blocks {spec.block}")
        expected = self._counts(key)
        if spec.indexed_by and plane.shape:
            expected[-1] = plane.shape[-1]
        elif spec.bits < 8:
            expected[-1] = packed_size(expected[-1], spec.bits)
        if list(plane.shape) != expected:
            raise InputError(f"{label}: {key} has the shape {list(plane.shape)}, not {expected}")
        if spec.bits < 8 and plane.dtype != torch.uint8:
            raise InputError(f"{label}: {key} is packed, so it must be uint8, not {plane.dtype}")
        if spec.dtype not in (None, plane.dtype):
            raise InputError(f"{label}: {key} must be {spec.dtype}, not {plane.dtype}")
