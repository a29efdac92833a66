"""Between stored element types and f32, for the kernels of every backend.

IREE's casts of fp8 are wrong on CPUs and Vulkan and missing on CUDA, so we work on the bits.
"""

import torch

from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.emit.tracing import ELEMENT_TYPES
from sharktank_like.types.dtypes import largest_code
from sharktank_like.types.fp4 import FP4, MX_SCALE

SHRINKAGE = {torch.float8_e4m3fn: 256.0, torch.float8_e4m3fnuz: 128.0, FP4: 16384.0}
"""`from_stored` gives these types' values divided by this. Callers fold it into a scale."""

_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e4m3fnuz: 3, torch.float8_e5m2: 2, FP4: 1}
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
    if dtype == MX_SCALE:
        return (raw.to("i32", signed=False) << 23).view("f32")
    if dtype == FP4:  # in the lowest bits; seem becomes the f16 s000eem000000000
        half = raw.to("i16")
        return (((half & 7) << 9) | ((half & 8) << 12)).view("f16").to("f32")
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
    if dtype == torch.bfloat16:
        return from_stored(to_stored(x, dtype), dtype)
    smallest_normal = 1 if dtype == FP4 else torch.finfo(dtype).smallest_normal
    power = binade(x.math("absf").at_least(smallest_normal))
    reciprocal = (0x7F000000 - power.view("i32")).view("f32")
    steps = 2.0 ** _MANTISSA_BITS[dtype]
    return (x * (reciprocal * steps)).math("roundeven") * (power * (1 / steps))


def binade(x: Value) -> Value:
    """The largest power of two that is at most an f32's magnitude."""
    return (x.view("i32") & _F32_EXPONENT_MASK).view("f32")
