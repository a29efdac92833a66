"""Rounding, and the functions of one number."""

import triton
import triton.language as tl


@triton.jit
def widen(raw: tl.tensor, CODES: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Stored elements as `dtype`. An fp8 type that the chip lacks arrives as uint8."""
    if CODES == "float8_e8m0fnu":
        return (raw.to(tl.int32) << 23).to(tl.float32, bitcast=True).to(dtype)
    elif CODES == "float4_e2m1fn_x2":  # seem becomes the f16 s000eem000000000
        half = (((raw.to(tl.int16) << 12) >> 3) & -0x7200).to(tl.float16, bitcast=True)
        return (half * 16384).to(dtype)
    elif raw.dtype == tl.uint8 and CODES != "uint8":
        signed = raw.to(tl.int8, bitcast=True).to(tl.int16)
        if CODES == "float8_e5m2":
            half = (signed << 8).to(tl.float16, bitcast=True)
        else:  # seeeemmm becomes the f16 s0eeeemmm0000000, which has another bias
            half = ((signed << 7) & -0x4001).to(tl.float16, bitcast=True)
            half *= 256 if CODES == "float8_e4m3fn" else 128
        return half.to(dtype)
    elif raw.dtype.is_fp8():
        return raw.to(tl.float16).to(dtype)
    else:
        return raw.to(dtype)


@triton.jit
def clamp(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    return tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    """For magnitudes below 2²². The sum has no bits left for a fraction."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def nearest_code(x: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    """The f32 value of the nearest code, exactly as torch rounds, on any chip."""
    if CODES == "int8":
        return round_to_even(clamp(x, 127.0))
    elif CODES == "float4_e2m1fn_x2":
        return round_mantissa(clamp(x, 6.0), 1, 0)
    elif CODES == "float8_e5m2":
        return round_mantissa(clamp(x, 57344.0), 2, -14)
    elif CODES == "float8_e4m3fn":
        return round_mantissa(clamp(x, 448.0), 3, -6)
    else:
        return round_mantissa(clamp(x, 240.0), 3, -7)


@triton.jit
def round_mantissa(x: tl.tensor, BITS: tl.constexpr, LEAST_EXPONENT: tl.constexpr) -> tl.tensor:
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) & 0x7F800000, (LEAST_EXPONENT + 127) << 23)
    shift = (exponent + ((23 - BITS) << 23) + 0x400000).to(tl.float32, bitcast=True)
    return (x + shift) - shift


@triton.jit
def store_codes(
    at: tl.tensor, value: tl.tensor, mask: tl.tensor, CODES: tl.constexpr, AS_FNUZ: tl.constexpr
) -> None:
    """Stores what `nearest_code` gave: as it is, or where `at` points to uint8, as fp8 bits."""
    if at.dtype.element_ty == tl.uint8:
        if CODES == "float8_e5m2":
            bits = value.to(tl.float16).to(tl.int16, bitcast=True) >> 8
        else:
            shrunk = value * (1 / 256 if CODES == "float8_e4m3fn" else 1 / 128)
            half = shrunk.to(tl.float16).to(tl.int16, bitcast=True)
            bits = ((half >> 8) & 0x80) | ((half >> 7) & 0x7F)
            if AS_FNUZ:  # which has NaN where the other has -0
                bits = tl.where(value != value, 0x80, tl.where(value == 0, 0, bits))
            else:
                bits = tl.where(value != value, 0x7F, bits)
        tl.store(at, bits.to(tl.uint8), mask)
    else:
        tl.store(at, value.to(at.dtype.element_ty), mask)


@triton.jit
def largest_magnitude(x: tl.tensor) -> tl.tensor:
    """Of each row, as the i32 of its bits. These order as floats do, and NaN wins."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)


@triton.jit
def dynamic_scale(amax: tl.tensor, LARGEST: tl.constexpr, BOUND: tl.constexpr) -> tl.tensor:
    if BOUND is not None:
        amax = tl.where(amax > BOUND, BOUND, amax)
    scale = tl.div_rn(amax, tl.full(amax.shape, LARGEST, tl.float32))
    return tl.where(scale < 2.0**-100, 2.0**-100, scale)


@triton.jit
def logistic(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(x / CAP)`, by its series where the sigmoid's form would cancel."""
    z = x * (1 / CAP)
    series = x * (1 - z * z * (1 / 3 - z * z * (2 / 15 - z * z * (17 / 315))))
    return tl.where(tl.abs(z) < 0.25, series, (2 * logistic(2 * z) - 1) * CAP)


@triton.jit
def activation(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        return x * logistic(x)
    elif NAME == "gelu":
        return x * 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":
        return x * logistic((x + x * x * x * 0.044715) * 1.5957691216057308)
    else:
        return tl.where(x < 0, 0.0, x)


@triton.jit
def cos_and_sin(angle: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """By their series within a quarter turn. The vendors' own keep a table on the stack."""
    half_turns = round_to_even(angle * 0.3183098861837907)
    x = tl.fma(half_turns, -3.1415927410125732, angle)  # π as the sum of two f32
    x = tl.fma(half_turns, 8.742277657347586e-08, x)
    cos = tl.full(x.shape, 1.0, tl.float32)
    sin = tl.full(x.shape, 1.0, tl.float32)
    for n in tl.static_range(12, 0, -2):
        cos = 1 - cos * (x * x) * (1 / (n * (n - 1)))
        sin = 1 - sin * (x * x) * (1 / (n * (n + 1)))
    sign = (1 - 2 * (half_turns.to(tl.int32) & 1)).to(tl.float32)
    return cos * sign, sin * x * sign
