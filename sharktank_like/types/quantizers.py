"""Quantizers: leaves that say how a layer's input, or any other tensor, is rounded."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import torch
from torch.nn import functional

from sharktank_like.support.arguments import as_number, as_text, as_whole, require_type, wrong_type
from sharktank_like.support.errors import InputError
from sharktank_like.types import fp4
from sharktank_like.types.dtypes import as_float32, dtype_name, largest_code, parse_dtype
from sharktank_like.types.layouts import WHOLE, Layout, MXFP4Layout, NVFP4Layout, ScaledLayout
from sharktank_like.types.packing import pack_bits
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


def global_scale_for(amax: torch.Tensor) -> torch.Tensor:
    """NVFP4's f32 scale, which maps `amax` onto the largest code with the largest block scale."""
    return scale_for(amax.float() / fp4.LARGEST_FP4, fp4.NV_SCALE)


def block_amax(x: torch.Tensor, length: int) -> torch.Tensor:
    """As f32, the largest magnitude in each `length` elements of the last axis."""
    length = min(length, x.shape[-1])
    padded = functional.pad(x.abs(), (0, -x.shape[-1] % length))
    return padded.unflatten(-1, (-1, length)).amax(-1).float()


def encode(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The nearest codes to `x / scale`. Ties go to even, and large values saturate."""
    scaled = (x.float() / scale).clamp_(-largest_code(dtype), largest_code(dtype))
    return (scaled if dtype.is_floating_point else scaled.round_()).to(dtype)


def nearest_codes(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The f32 values of the nearest codes to `x / scale`, which may also have 4 bits."""
    if dtype == fp4.FP4:
        return fp4.nearest_fp4(x.float() / scale)
    return as_float32(encode(x, scale, dtype))


class Quantizer(Leaf):
    code_types: ClassVar[tuple[torch.dtype, ...]] = CODE_TYPES

    def __init__(self, dtype: torch.dtype, planes: Mapping[str, Plane], name: str) -> None:
        if not isinstance(dtype, torch.dtype) or dtype not in self.code_types:
            known = ", ".join(map(dtype_name, self.code_types))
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
        super().__init__(dtype, {"scale": _static_scales(scale)}, name)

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
    """Takes a scale from the amax of each `length` channels of a token. The last may be fewer."""

    LENGTH = 32

    def __init__(
        self, length: int = LENGTH, *, dtype: torch.dtype = torch.int8, name: str = ""
    ) -> None:
        super().__init__(dtype, {}, name)
        self.length = as_whole(length, "length")
        if self.length < 1:
            raise InputError(f"a block has at least one channel, not {length}")

    def block_count(self, width: int) -> int:
        return -(-width // self.length)

    def check_cut(self, column: int) -> None:
        """Ranks round their parts of an input by themselves, so no block may lie on two."""
        if column % self.length:
            raise InputError(
                f"{self.name} rounds blocks of {self.length} channels, and a cut between devices "
                f"at channel {column} divides one; choose another --tensor-parallelism-size, or "
                "a --scheme without such blocks"
            )

    def scale_of(self, x: torch.Tensor, amax: torch.Tensor | None = None) -> torch.Tensor:
        return self._spread(self._block_scales(x), x)

    def quantize(self, x: torch.Tensor) -> PlanarQuantizedTensor:
        require_type(x, torch.Tensor, "x", "a torch tensor")
        scales = self._block_scales(x)
        planes = {"codes": encode(x, self._spread(scales, x), self.dtype), "scale": scales}
        return PlanarQuantizedTensor(x.shape, ScaledLayout((1, self.length)[-x.dim() :]), planes)

    def describe(self) -> str:
        return f"to {dtype_name(self.dtype)}, dynamic per {self.length} channels"

    def to_record(self) -> dict[str, Any]:
        return {"length": self.length, "dtype": dtype_name(self.dtype)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], planes: Mapping[str, Plane], name: str) -> Self:
        return cls(record["length"], dtype=parse_dtype(record["dtype"]), name=name)

    def _block_scales(self, x: torch.Tensor) -> torch.Tensor:
        return scale_for(block_amax(x, self.length), self.dtype)

    def _spread(self, scales: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return scales.repeat_interleave(min(self.length, x.shape[-1]), -1)[..., : x.shape[-1]]


class NarrowQuantizer(BlockQuantizer):
    """Keeps to codes whose products with two bytes fit 16 bits. Only export adds it."""

    LARGEST = 64

    def describe(self) -> str:
        return f"to ±{self.LARGEST}, dynamic per {self.length} channels"

    def _block_scales(self, x: torch.Tensor) -> torch.Tensor:
        return (block_amax(x, self.length) / self.LARGEST).clamp(min=SMALLEST_SCALE)


class BFloat16Quantizer(Quantizer):
    """Rounds to bfloat16, with no scale. Only export adds it."""

    code_types = (torch.bfloat16,)

    def __init__(self, *, name: str = "") -> None:
        super().__init__(torch.bfloat16, {}, name)

    def scale_of(self, x: torch.Tensor, amax: torch.Tensor | None = None) -> torch.Tensor:
        return torch.ones([1] * x.dim(), device=x.device)

    def describe(self) -> str:
        return "to bfloat16"

    def to_record(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], planes: Mapping[str, Plane], name: str) -> Self:
        return cls(name=name)


class FP4Quantizer(BlockQuantizer):
    """Rounds to 4-bit floats, with the blocks and scales of its layout."""

    code_types = (fp4.FP4,)
    layout: ClassVar[Layout]
    scale_dtype: ClassVar[torch.dtype]

    def __init__(self, *, name: str = "") -> None:
        super().__init__(self.layout.planes()["scale"].block[-1], dtype=fp4.FP4, name=name)

    def packed_codes(self, x: torch.Tensor) -> torch.Tensor:
        return pack_bits(fp4.encode_fp4(x.float() / self.scale_of(x)), 4)

    def stored_scales(self, x: torch.Tensor) -> torch.Tensor:
        return self._own_scales(block_amax(x, self.length)).to(self.scale_dtype)

    def quantize(self, x: torch.Tensor) -> PlanarQuantizedTensor:
        require_type(x, torch.Tensor, "x", "a torch tensor")
        planes = {"codes": self.packed_codes(x), "scale": self.stored_scales(x)}
        if "scale" in self.planes:
            planes["global_scale"] = self.planes["scale"].load().repeat(*x.shape[:-2], 1, 1)
        return PlanarQuantizedTensor(x.shape, self.layout, planes)

    def describe(self) -> str:
        return f"to {self.layout.describe()}"

    def to_record(self) -> dict[str, Any]:
        return {"layout": self.layout.kind}

    @abstractmethod
    def _own_scales(self, amax: torch.Tensor) -> torch.Tensor:
        """The blocks' scales as f32, without the global one."""


class MXFP4Quantizer(FP4Quantizer):
    """Each 32 channels of a token get a power of two, from their amax."""

    layout, scale_dtype = MXFP4Layout(), fp4.MX_SCALE

    @classmethod
    def from_record(cls, record: Mapping[str, Any], planes: Mapping[str, Plane], name: str) -> Self:
        return cls(name=name)

    def _block_scales(self, x: torch.Tensor) -> torch.Tensor:
        return self._own_scales(block_amax(x, self.length))

    def _own_scales(self, amax: torch.Tensor) -> torch.Tensor:
        return fp4.mx_scale(amax).clamp(min=SMALLEST_SCALE)


class NVFP4Quantizer(FP4Quantizer):
    """Each 16 channels of a token get an e4m3fn scale, from their amax. `scale` multiplies all."""

    layout, scale_dtype = NVFP4Layout(), fp4.NV_SCALE

    def __init__(self, *, scale: float | torch.Tensor, name: str = "") -> None:
        super().__init__(name=name)
        self.planes = {"scale": _static_scales(scale)}
        if self.scale.dim():
            raise InputError(f"NVFP4 has one global scale, not {len(self.scale)}")

    @property
    def scale(self) -> torch.Tensor:
        return self.planes["scale"].load().squeeze(0)

    @classmethod
    def from_record(cls, record: Mapping[str, Any], planes: Mapping[str, Plane], name: str) -> Self:
        return cls(scale=planes["scale"].load(), name=name)

    def _block_scales(self, x: torch.Tensor) -> torch.Tensor:
        return self._own_scales(block_amax(x, self.length)) * self.scale

    def _own_scales(self, amax: torch.Tensor) -> torch.Tensor:
        return fp4.nv_scale(amax, self.scale)


def _static_scales(scale: float | torch.Tensor) -> Plane:
    try:
        values = torch.as_tensor(scale, dtype=torch.float32).detach().cpu().flatten().clone()
    except (TypeError, ValueError, RuntimeError):
        raise wrong_type("scale", "a number or a tensor", scale) from None
    if len(values) == 0 or not (values.isfinite() & (values >= SMALLEST_SCALE)).all():
        raise InputError(f"a static scale must be positive and finite, not {values.tolist()}")
    return Plane.of(values)
