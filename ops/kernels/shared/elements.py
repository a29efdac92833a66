"""Between stored element types and f32, for the kernels of every backend.

IREE's casts of fp8 are wrong on CPUs and Vulkan and missing on CUDA, so we work on the bits.
"""

import torch

from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.emit.tracing import ELEMENT_TYPES
from sharktank_like.types.dtypes import largest_code

SHRINKAGE = {torch.float8_e4m3fn: 256.0, torch.float8_e4m3fnuz: 128.0}
"""`from_stored` gives these types' values divided by this. Callers fold it into a scale."""

_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e4m3fnuz: 3, torch.float8_e5m2: 2}
_F32_EXPONENT_MASK = 0x7F800000


def stored_type(dtype: torch.dtype) -> str:
    return "i16" if dtype == torch.bfloat16 else ELEMENT_TYPES[dtype]


def from_stored(raw: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.int64:
        return raw.to("index")
    if dtype == torch.bfloat16:
        return (raw.to("i32", signed=False) << 16).view("f32")
    if dtype == torch.float8_e5m2:
        return (raw.to("i16") << 8).view("f16").to("f32")
    if dtype in SHRINKAGE:
        # seeeemmm becomes the f16 s0eeeemmm0000000. Going through f16 keeps subnormal codes,
        # which as f32 denormals IREE's workers would flush to zero.
        return ((raw.to("i16") << 7) & ~0x4000).view("f16").to("f32")
    return (raw.to("i32", signed=False) if dtype == torch.uint8 else raw).to("f32")


def to_stored(value: Value, dtype: torch.dtype) -> Value:
    """For an 8-bit type, `value` must be that of a code already; see `nearest_code`."""
    if dtype == torch.bfloat16:
        bits = value.view("i32")
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return value.equals(value).select(nearest_even, 0x7FC0).to("i16")
    if dtype == torch.float8_e5m2:
        return (value.to("f16").view("i16") >> 8).to("i8")
    if dtype in SHRINKAGE:
        half = (value / SHRINKAGE[dtype]).to("f16").view("i16")
        code = ((half >> 8) & 0x80) | ((half >> 7) & 0x7F)
        if dtype == torch.float8_e4m3fnuz:  # which has NaN where the others have -0
            code = value.equals(0).select(0, code)
        return code.to("i8")
    return value.to(stored_type(dtype))


def nearest_code(x: Value, dtype: torch.dtype) -> Value:
    """The f32 value of the nearest code, ties to even, exactly as torch rounds."""
    x = x.at_most(largest_code(dtype)).at_least(-largest_code(dtype))
    if not dtype.is_floating_point:
        return x.math("roundeven")
    magnitude = x.math("absf").at_least(torch.finfo(dtype).smallest_normal)
    exponent = magnitude.view("i32") & _F32_EXPONENT_MASK
    binade, reciprocal = exponent.view("f32"), (0x7F000000 - exponent).view("f32")
    steps = 2.0 ** _MANTISSA_BITS[dtype]
    return (x * (reciprocal * steps)).math("roundeven") * (binade * (1 / steps))
