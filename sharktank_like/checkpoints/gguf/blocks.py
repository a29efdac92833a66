"""GGUF's quantized types. Each block of bytes is taken apart into planes, with no rounding."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from sharktank_like.types.fp4 import MX_SCALE, NV_SCALE
from sharktank_like.types.layouts import (
    GroupedLayout,
    Layout,
    MXFP4Layout,
    NVFP4Layout,
    ScaledLayout,
)
from sharktank_like.types.packing import pack_bits
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane, Shape

Field = Callable[[torch.Tensor], torch.Tensor]
"""From the bytes of blocks, [blocks, size], to each one's values of a plane, [blocks, count]."""

_BLOCKS_AT_ONCE = 2**13


@dataclass(frozen=True)
class BlockType:
    layout: Layout
    fields: Mapping[str, Field]

    def read(self, blocks: Plane, shape: Shape, name: str) -> PlanarQuantizedTensor:
        planes = {key: self._plane(key, blocks, shape) for key in self.fields}
        if isinstance(self.layout, NVFP4Layout):  # a file may hold another, as a tensor of its own
            planes["global_scale"] = Plane.of(torch.ones(*shape[:-2], 1, 1))
        return PlanarQuantizedTensor(shape, self.layout, planes, name=name)

    def _plane(self, key: str, blocks: Plane, shape: Shape) -> Plane:
        bits = self.layout.planes()[key].bits

        def extract(some: torch.Tensor) -> torch.Tensor:
            values = self.fields[key](some)
            return values if bits == 8 else pack_bits(values, bits)

        def extract_all(data: torch.Tensor) -> torch.Tensor:
            return torch.cat([extract(some) for some in data.split(_BLOCKS_AT_ONCE)]).view(size)

        sample = extract(torch.zeros(1, blocks.shape[1], dtype=torch.uint8))
        size = (*shape[:-1], blocks.shape[0] // math.prod(shape[:-1]) * sample.shape[1])
        return blocks.map(extract_all, size, sample.dtype)


def _stored(start: int, count: int, dtype: torch.dtype) -> Field:
    return lambda blocks: blocks[:, start : start + count * dtype.itemsize].view(dtype)


def _half(start: int) -> Field:
    return _stored(start, 1, torch.float16)


def _negated_half(start: int) -> Field:
    """K-quants subtract their minimum, and our offset is added."""
    return lambda blocks: -_half(start)(blocks)


def _striped(start: int, count: int, bits: int, group: int) -> Field:
    """`count` values, in groups of bytes: first the low bits of a whole group, then the next."""

    def read(blocks: torch.Tensor) -> torch.Tensor:
        groups = blocks[:, start : start + count * bits // 8].unflatten(1, (-1, group))
        stripes = [(groups >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return torch.stack(stripes, 2).flatten(1)

    return read


def _joined(low: Field, low_bits: int, high: Field) -> Field:
    return lambda blocks: low(blocks) | high(blocks) << low_bits


def _q3_scales(blocks: torch.Tensor) -> torch.Tensor:
    return _joined(_striped(96, 16, 4, 8), 4, _striped(104, 16, 2, 4))(blocks).view(torch.int8) - 32


def _six_bit_factors(which: int) -> Field:
    """Q4_K's and Q5_K's scales (0) or minima (1). The last four borrow bits from the first four."""

    def read(blocks: torch.Tensor) -> torch.Tensor:
        first = blocks[:, 4 + 4 * which : 8 + 4 * which]
        last = (blocks[:, 12:16] >> 4 * which) & 15 | first >> 6 << 4
        return torch.cat([first & 63, last], 1).view(torch.int8)

    return read


def _nvfp4_scales(blocks: torch.Tensor) -> torch.Tensor:
    """GGUF's have no sign, and the code that is e4m3fn's NaN stands for 0."""
    codes = blocks[:, :4]
    return (codes & 0x7F).where(codes != 0x7F, 0).view(NV_SCALE)


_TWO_LEVELS = {
    "scale": _six_bit_factors(0),
    "offset": _six_bit_factors(1),
    "super_scale": _half(0),
    "super_offset": _negated_half(2),
}

BLOCK_TYPES = {
    "Q4_0": BlockType(
        GroupedLayout(4, 32, center=8), {"codes": _striped(2, 32, 4, 16), "scale": _half(0)}
    ),
    "Q4_1": BlockType(
        GroupedLayout(4, 32, has_offset=True),
        {"codes": _striped(4, 32, 4, 16), "scale": _half(0), "offset": _half(2)},
    ),
    "Q5_0": BlockType(
        GroupedLayout(5, 32, center=16),
        {"codes": _joined(_striped(6, 32, 4, 16), 4, _striped(2, 32, 1, 1)), "scale": _half(0)},
    ),
    "Q5_1": BlockType(
        GroupedLayout(5, 32, has_offset=True),
        {
            "codes": _joined(_striped(8, 32, 4, 16), 4, _striped(4, 32, 1, 1)),
            "scale": _half(0),
            "offset": _half(2),
        },
    ),
    "Q8_0": BlockType(
        ScaledLayout((1, 32)), {"codes": _stored(2, 32, torch.int8), "scale": _half(0)}
    ),
    "Q2_K": BlockType(
        GroupedLayout(2, 16, has_offset=True, supergroup=256, factor_bits=4),
        {
            "codes": _striped(16, 256, 2, 32),
            "scale": lambda blocks: blocks[:, :16] & 15,
            "offset": lambda blocks: blocks[:, :16] >> 4,
            "super_scale": _half(80),
            "super_offset": _negated_half(82),
        },
    ),
    "Q3_K": BlockType(
        GroupedLayout(3, 16, center=4, supergroup=256),
        {
            "codes": _joined(_striped(32, 256, 2, 32), 2, _striped(0, 256, 1, 32)),
            "scale": _q3_scales,
            "super_scale": _half(108),
        },
    ),
    "Q4_K": BlockType(
        GroupedLayout(4, 32, has_offset=True, supergroup=256),
        {"codes": _striped(16, 256, 4, 32), **_TWO_LEVELS},
    ),
    "Q5_K": BlockType(
        GroupedLayout(5, 32, has_offset=True, supergroup=256),
        {"codes": _joined(_striped(48, 256, 4, 32), 4, _striped(16, 256, 1, 32)), **_TWO_LEVELS},
    ),
    "Q6_K": BlockType(
        GroupedLayout(6, 16, center=32, supergroup=256),
        {
            "codes": _joined(_striped(0, 256, 4, 64), 4, _striped(128, 256, 2, 32)),
            "scale": _stored(192, 16, torch.int8),
            "super_scale": _half(208),
        },
    ),
    "MXFP4": BlockType(
        MXFP4Layout(), {"codes": _striped(1, 32, 4, 16), "scale": _stored(0, 1, MX_SCALE)}
    ),
    "NVFP4": BlockType(NVFP4Layout(), {"codes": _striped(4, 64, 4, 8), "scale": _nvfp4_scales}),
}
