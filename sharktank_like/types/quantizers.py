"""Quantizers: leaves that say how a layer's input, or any other tensor, is rounded."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, Self

import torch

from sharktank_like.support.arguments import as_number, as_text, require_type, wrong_type
from sharktank_like.support.errors import InputError
from sharktank_like.types.dtypes import dtype_name, largest_code, parse_dtype
from sharktank_like.types.layouts import WHOLE, ScaledLayout
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import Leaf

CODE_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.int8)

SMALLEST_SCALE = 2.0**-100
"""Keeps a row of zeros finite, and every code times its scale clear of f32's denormals."""
_LARGEST = torch.finfo(torch.float32).max


def scale_for(amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The f32 scale that maps `amax` onto the largest code."""
    return (amax.float() / largest_code(dtype)).clamp(min=SMALLEST_SCALE)


def encode(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The nearest codes to `x / scale`. Ties go to even, and large values saturate."""
    scaled = (x.float() / scale).clamp_(-largest_code(dtype), largest_code(dtype))
    return (scaled if dtype.is_floating_point else scaled.round_()).to(dtype)


class Quantizer(Leaf):
    def __init__(self, dtype: torch.dtype, planes: Mapping[str, Plane], name: str) -> None:
        if not isinstance(dtype, torch.dtype) or dtype not in CODE_TYPES:
            known = ", ".join(map(dtype_name, CODE_TYPES))
            raise InputError(f"a quantizer's dtype is one of {known}, not {dtype}")
        super().__init__(planes, name)
        self.dtype = dtype

    @abstractmethod
    def scale_of(self, x: torch.Tensor, amax: torch.Tensor | None = None) -> torch.Tensor:
        """The scale for `x`, of the same rank. `amax` replaces the one measured on `x`."""

    def quantize(self, x: torch.Tensor) -> PlanarQuantizedTensor:
        """Rounds a tensor now. On a weight, "per token" means per output channel."""
        require_type(x, torch.Tensor, "x", "a torch tensor")
        scale = self.scale_of(x)
        sizes = zip(scale.shape, x.shape, strict=True)
        block = tuple(1 if scales == size else WHOLE for scales, size in sizes)
        planes = {"codes": encode(x, scale, self.dtype), "scale": scale}
        return PlanarQuantizedTensor(x.shape, ScaledLayout(block), planes)

    def rounds_like(self, other: "Quantizer | None") -> bool:
        return (
            type(other) is type(self)
            and self.to_record() == other.to_record()
            and all(p.load().equal(other.planes[key].load()) for key, p in self.planes.items())
        )


class DynamicScaledQuantizer(Quantizer):
    """Takes its scale from the largest magnitude (amax) of each token, or of the whole input.

    `amax_bound` limits amax, so that an outlier saturates instead of coarsening its neighbours.
    """

    def __init__(
        self,
        *,
        dtype: torch.dtype,
        per: Literal["token", "tensor"] = "token",
        amax_bound: float | None = None,
        name: str = "",
    ) -> None:
        super().__init__(dtype, {}, name)
        if as_text(per, "per") not in ("token", "tensor"):
            raise InputError(f"a dynamic scale is per 'token' or per 'tensor', not {per!r}")
        if amax_bound is not None and not 0 < as_number(amax_bound, "amax_bound") <= _LARGEST:
            raise InputError(f"amax_bound must be positive, and finite in f32, not {amax_bound}")
        self.per, self.amax_bound = per, amax_bound

    def scale_of(self, x: torch.Tensor, amax: torch.Tensor | None = None) -> torch.Tensor:
        if amax is None and x.numel() == 0:  # as for an expert that no token chose
            amax = x.new_zeros([1] * x.dim())
        elif amax is None:
            axes = (-1,) if self.per == "token" else tuple(range(x.dim()))
            amax = x.abs().amax(axes, keepdim=True)
        if self.amax_bound is not None:
            amax = amax.float().clamp(max=self.amax_bound)
        return scale_for(amax, self.dtype)

    def describe(self) -> str:
        bound = "" if self.amax_bound is None else f", amax at most {self.amax_bound:g}"
        return f"to {dtype_name(self.dtype)}, dynamic per {self.per}{bound}"

    def to_record(self) -> dict[str, Any]:
        return {"dtype": dtype_name(self.dtype), "per": self.per, "amax_bound": self.amax_bound}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], planes: Mapping[str, Plane], name: str) -> Self:
        dtype = parse_dtype(record["dtype"])
        return cls(dtype=dtype, per=record["per"], amax_bound=record["amax_bound"], name=name)


class StaticScaledQuantizer(Quantizer):
    """Has a fixed scale, which multiplies the codes: `x` is about `codes * scale`.

    Several scales divide the last axis evenly between them, as for a cache with one per head.
    """

    def __init__(self, *, scale: float | torch.Tensor, dtype: torch.dtype, name: str = "") -> None:
        try:
            values = torch.as_tensor(scale, dtype=torch.float32).detach().cpu().flatten().clone()
        except (TypeError, ValueError, RuntimeError):
            raise wrong_type("scale", "a number or a tensor", scale) from None
        if len(values) == 0 or not (values.isfinite() & (values >= SMALLEST_SCALE)).all():
            raise InputError(f"a static scale must be positive and finite, not {values.tolist()}")
        super().__init__(dtype, {"scale": Plane.of(values)}, name)

    @property
    def scale(self) -> torch.Tensor:
        return self.planes["scale"].load().squeeze(0)

    @property
    def scale_count(self) -> int:
        return self.planes["scale"].shape[0]

    def scale_of(self, x: torch.Tensor, amax: torch.Tensor | None = None) -> torch.Tensor:
        scales = self.scale.to(x.device)
        if self.scale_count > 1:
            scales = scales.repeat_interleave(x.shape[-1] // self.scale_count)
        return scales.reshape(*[1] * (x.dim() - 1), -1)

    def describe(self) -> str:
        return f"to {dtype_name(self.dtype)}, static"

    def to_record(self) -> dict[str, Any]:
        return {"dtype": dtype_name(self.dtype)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], planes: Mapping[str, Plane], name: str) -> Self:
        return cls(scale=planes["scale"].load(), dtype=parse_dtype(record["dtype"]), name=name)


class BlockQuantizer(Quantizer):
    """int8 with a dynamic scale per block of channels. Export adds it; no dataset holds one."""

    LENGTH = 32

    def __init__(self, length: int = LENGTH) -> None:
        super().__init__(torch.int8, {}, "")
        self.length = length

    def scale_of(self, x: torch.Tensor, amax: torch.Tensor | None = None) -> torch.Tensor:
        padded = torch.nn.functional.pad(x.abs(), (0, -x.shape[-1] % self.length))
        scales = scale_for(padded.unflatten(-1, (-1, self.length)).amax(-1), self.dtype)
        return scales.repeat_interleave(self.length, -1)[..., : x.shape[-1]]

    def describe(self) -> str:
        return f"to int8, dynamic per {self.length} channels"

    def to_record(self) -> dict[str, Any]:
        return {"length": self.length}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], planes: Mapping[str, Plane], name: str) -> Self:
        return cls(record["length"]).named(name)
