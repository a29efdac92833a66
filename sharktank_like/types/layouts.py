"""Layouts: how a quantized tensor's planes make up its values.

A layout only declares. Checking, slicing and saving are written once, in `PlanarQuantizedTensor`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from sharktank_like.support import records
from sharktank_like.support.errors import InputError

WHOLE = 0
"""As a block size: the whole axis shares one value."""

_LAYOUTS: dict[str, type["Layout"]] = {}


@dataclass(frozen=True)
class PlaneSpec:
    block: tuple[int, ...]
    """Per axis, how many of the tensor's elements share one value. The last block may be short."""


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
        fields = dict(record)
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
        return planes["codes"].float() * planes["scale"].float()

    def describe(self) -> str:
        return f"scaled {describe_block(self.block)}"


def describe_block(block: tuple[int, ...]) -> str:
    if all(size == WHOLE for size in block):
        return "per tensor"
    if block == (*[1] * (len(block) - 1), WHOLE):
        return "per channel"
    return "per " + "x".join("all" if size == WHOLE else str(size) for size in block)
