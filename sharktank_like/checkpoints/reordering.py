"""Moves a weight's rows or columns, keeping its codes wherever its blocks allow."""

import math
from dataclasses import replace

import torch

from sharktank_like.types.layouts import ScaledLayout
from sharktank_like.types.packing import pack_bits
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor


def take_rows(tensor: InferenceTensor, rows: torch.Tensor, axis: int) -> InferenceTensor:
    """Where rows share scales, as in fp8's blocks of 128 by 128, the blocks get lower as needed."""
    sizes = tensor.block_sizes(axis)
    if not sizes or not isinstance(tensor, PlanarQuantizedTensor):
        return tensor.take_rows(rows, axis)
    layout, axis, height = tensor.layout, axis % len(tensor.shape), max(sizes)
    if not isinstance(layout, ScaledLayout) or any(tensor.origin):
        return tensor.take_rows(rows, axis)
    owners = rows // height
    height = math.gcd(height, *(owners.diff().nonzero().flatten() + 1).tolist())
    block, shape = list(layout.block), list(tensor.shape)
    block[axis - len(shape)], shape[axis] = height, len(rows)
    planes = {
        "codes": tensor.planes["codes"].take(axis, rows),
        "scale": tensor.planes["scale"].take(axis, owners[::height]),
    }
    return PlanarQuantizedTensor(
        shape, replace(layout, block=tuple(block)), planes, name=tensor.name
    )


def take_columns(tensor: InferenceTensor, order: torch.Tensor) -> InferenceTensor | None:
    """`order` lists every column. None if it divides a block of them that share a value."""
    if not isinstance(tensor, PlanarQuantizedTensor):
        return tensor.take_rows(order, -1)
    planes = {}
    for key, spec in tensor.layout.planes().items():
        plane, size = tensor.planes[key], spec.block[-1] or len(order)
        owners = order[::size] // size
        stays_whole = owners.repeat_interleave(size).equal(order // size)
        if spec.indexed_by or any(tensor.origin) or not stays_whole:
            return None

        def load(
            key: str = key, owners: torch.Tensor = owners, bits: int = spec.bits
        ) -> torch.Tensor:
            moved = tensor.unpacked_plane(key)[..., owners]
            return moved if bits == 8 else pack_bits(moved, bits)

        planes[key] = Plane(plane.shape, plane.dtype, load)
    return tensor.with_planes(tensor.shape, planes)
