"""Layouts: how a quantized tensor's planes make up its values.

A layout only declares. Checking, slicing and saving are written once, in `planar`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from sharktank_like.support import records
from sharktank_like.support.errors import InputError
from sharktank_like.types.dtypes import as_float32
from sharktank_like.types.fp4 import MX_BLOCK, MX_SCALE, NV_BLOCK, NV_SCALE, decode_fp4

WHOLE = 0
"""As a block size: the whole axis shares one value."""

_LAYOUTS: dict[str, type["Layout"]] = {}


@dataclass(frozen=True)
class PlaneSpec:
    block: tuple[int, ...]
    """Per axis, how many of the tensor's elements share one value. The last block may be short.

    Leading axes that it leaves out, such as a stack's, share nothing.
    """
    bits: int = 8
    """Below 8, the plane is uint8 and holds unsigned values packed by `packing`."""
    indexed_by: str | None = None
    """A plane that tells, in place of `block`, which value each column of the tensor takes."""
    dtype: torch.dtype | None = None
    """The only type that the plane may have, if there is one."""


@dataclass(frozen=True)
class Layout(ABC):
    """Subclass as a frozen dataclass with JSON-like fields, and name it: `kind="..."`."""

    kind: ClassVar[str]

    def __init_subclass__(cls, *, kind: str) -> None:
        known = _LAYOUTS.get(kind, cls)
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise InputError(f"the layout name {kind!r} is taken by {known.__qualname__}")
        cls.kind = kind
        _LAYOUTS[kind] = cls

    @abstractmethod
    def planes(self) -> Mapping[str, PlaneSpec]:
        """The planes, by name. The first holds the codes."""

    @abstractmethod
    def dequantize(self, planes: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The f32 values, element by element, from planes that broadcast to the tensor's shape."""

    def describe(self) -> str:
        return self.kind

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **records.to_json(self)}

    @staticmethod
    def from_json(record: Mapping[str, Any], where: str) -> "Layout":
        fields = records.from_json(dict[str, Any], record, f"the layout of {where}")
        kind = str(fields.pop("kind", None))
        if kind not in _LAYOUTS:
            raise InputError(
                f"{where} has the unknown layout {kind!r}; import the module that defines it first"
            )
        return records.from_json(_LAYOUTS[kind], fields, where)


@dataclass(frozen=True)
class ScaledLayout(Layout, kind="scaled"):
    """`codes * scale`, with one scale per block: `(1, WHOLE)` is per row of a matrix."""

    block: tuple[int, ...]

    def planes(self) -> Mapping[str, PlaneSpec]:
        return {"codes": PlaneSpec((1,) * len(self.block)), "scale": PlaneSpec(self.block)}

    def dequantize(self, planes: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return as_float32(planes["codes"]) * planes["scale"].float()

    def describe(self) -> str:
        return f"scaled {describe_block(self.block)}"


@dataclass(frozen=True)
class GroupedLayout(Layout, kind="grouped"):
    """Unsigned codes of 2 to 8 bits, in groups along each row:

        (codes - center - zero) * scale * super_scale  +  offset * super_offset

    Only `codes` and `scale` are always there.
    """

    bits: int
    group: int
    center: int = 0
    """The code for 0 in a symmetric scheme."""
    has_zero: bool = False
    """A uint8 zero point per group."""
    has_offset: bool = False
    """A value per group that is added after scaling."""
    supergroup: int | None = None
    """Makes `scale` and `offset` small integers, with a float factor per this many columns."""
    factor_bits: int = 8
    """The size of those small integers. Below 8 they are packed."""
    has_index: bool = False
    """Columns are in no order: the int32 plane `group_index`, [1, K], gives each one's group."""

    def __post_init__(self) -> None:
        if not 2 <= self.bits <= 8 or not 2 <= self.factor_bits <= 8:
            raise InputError(f"codes have 2 to 8 bits, not {self.bits} and {self.factor_bits}")
        if self.supergroup and (self.has_index or not self.group or self.supergroup % self.group):
            raise InputError(f"a supergroup of {self.supergroup} must hold whole, ordered groups")

    def planes(self) -> Mapping[str, PlaneSpec]:
        index = "group_index" if self.has_index else None
        factor = PlaneSpec((1, self.group), self.factor_bits, index)
        planes = {"codes": PlaneSpec((1, 1), self.bits), "scale": factor}
        if self.has_zero:
            planes["zero"] = PlaneSpec((1, self.group), indexed_by=index)
        if self.has_offset:
            planes["offset"] = factor
        if self.supergroup:
            names = ["super_scale", "super_offset"] if self.has_offset else ["super_scale"]
            planes |= dict.fromkeys(names, PlaneSpec((1, self.supergroup)))
        if index:
            planes[index] = PlaneSpec((WHOLE, 1))
        return planes

    def dequantize(self, planes: Mapping[str, torch.Tensor]) -> torch.Tensor:
        def factor(name: str) -> torch.Tensor:
            value = planes[name].float()
            return value * planes[f"super_{name}"].float() if self.supergroup else value

        codes = planes["codes"].float() - self.center
        values = (codes - planes["zero"] if self.has_zero else codes) * factor("scale")
        return values + factor("offset") if self.has_offset else values

    def describe(self) -> str:
        extras = {
            "zero points": self.has_zero,
            "offsets": self.has_offset,
            f"supergroups of {self.supergroup}": self.supergroup,
            "a column index": self.has_index,
        }
        groups = "per channel" if self.group == WHOLE else f"in groups of {self.group}"
        listed = " and ".join(name for name, present in extras.items() if present)
        return f"{self.bits} bits {groups}" + (f" with {listed}" if listed else "")


@dataclass(frozen=True)
class MXFP4Layout(Layout, kind="mxfp4"):
    """`e2m1(codes) * scale`, with a power of two for each 32 columns of a row."""

    def planes(self) -> Mapping[str, PlaneSpec]:
        return {"codes": PlaneSpec((1, 1), 4), "scale": PlaneSpec((1, MX_BLOCK), dtype=MX_SCALE)}

    def dequantize(self, planes: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return decode_fp4(planes["codes"]) * as_float32(planes["scale"])


@dataclass(frozen=True)
class NVFP4Layout(Layout, kind="nvfp4"):
    """`e2m1(codes) * scale * global_scale`: an e4m3fn for each 16 columns, and one per matrix."""

    def planes(self) -> Mapping[str, PlaneSpec]:
        return {
            "codes": PlaneSpec((1, 1), 4),
            "scale": PlaneSpec((1, NV_BLOCK), dtype=NV_SCALE),
            "global_scale": PlaneSpec((WHOLE, WHOLE), dtype=torch.float32),
        }

    def dequantize(self, planes: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return decode_fp4(planes["codes"]) * (as_float32(planes["scale"]) * planes["global_scale"])


FP4Layout = MXFP4Layout | NVFP4Layout


def describe_block(block: tuple[int, ...]) -> str:
    if all(size == WHOLE for size in block):
        return "per tensor"
    if block == (*[1] * (len(block) - 1), WHOLE):
        return "per channel"
    return "per " + "x".join("all" if size == WHOLE else str(size) for size in block)
