"""e2m1, the 4-bit float of MXFP4 and NVFP4, and the scales that those formats give its blocks."""

import torch

FP4 = torch.float4_e2m1fn_x2
"""Only a name: torch cannot compute with it, so codes are held as uint8."""
LARGEST_FP4 = 6.0
MX_BLOCK, NV_BLOCK = 32, 16
MX_SCALE, NV_SCALE = torch.float8_e8m0fnu, torch.float8_e4m3fn
MX_ROUNDING = 2**21
"""Added to the bits of an f32, it carries into the exponent from a mantissa of 1.75 up."""
SMALLEST_NV_SCALE = 2.0**-9
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""By a code's three low bits. The fourth is its sign."""


def decode_fp4(codes: torch.Tensor) -> torch.Tensor:
    table = torch.tensor([*MAGNITUDES, *(-size for size in MAGNITUDES)], device=codes.device)
    return table.index_select(0, codes.int().flatten()).view(codes.shape)


def encode_fp4(x: torch.Tensor) -> torch.Tensor:
    """The nearest codes, one to a byte. Ties go to even, and large values saturate."""
    size = nearest_fp4(x).abs_()
    codes = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4)
    return codes.to(torch.uint8) | x.signbit().to(torch.uint8) << 3


def nearest_fp4(x: torch.Tensor) -> torch.Tensor:
    """The values of `encode_fp4`'s codes. NaN stays NaN."""
    x = x.clamp(-LARGEST_FP4, LARGEST_FP4)
    step = _binade(x.abs().clamp(min=1)) / 2
    return (x / step).round() * step


def mx_scale(amax: torch.Tensor) -> torch.Tensor:
    """The power of two that takes an f32 `amax` to at least 3.5 and below 7."""
    return _binade((amax.view(torch.int32) + MX_ROUNDING).view(torch.float32)) / 4


def nv_scale(amax: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """As f32, the e4m3fn value that with `global_scale` takes `amax` nearest to 6."""
    scale = amax / LARGEST_FP4 / global_scale
    return scale.clamp(SMALLEST_NV_SCALE, torch.finfo(NV_SCALE).max).to(NV_SCALE).float()


def _binade(x: torch.Tensor) -> torch.Tensor:
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)
