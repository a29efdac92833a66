"""Arithmetic that the kernels of every backend share."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.types.dtypes import largest_code
from sharktank_like.types.layouts import GroupedLayout
from sharktank_like.types.quantizers import SMALLEST_SCALE, DynamicScaledQuantizer

LOWEST = float(np.finfo(np.float32).min)

_TURN_HIGH = float(np.float32(math.tau))
_TURN_LOW = math.tau - _TURN_HIGH
_INTEGER_SHIFT = 1.5 * 2**23  # adding this leaves an integer in an f32's lowest bits
_EXP2_SERIES = [math.log(2) ** n / math.factorial(n) for n in range(7)]
_LOG_TAIL_SERIES = (
    *(-0.693147058, -0.797892085, -0.318237972, -0.0365875072),
    *(0.00520430748, -0.000342894057, -2.25140737e-05, 4.24157781e-06),
)
"""A minimax fit of log P(Z > a) for a normal Z. It gives a P(Z > a) to 10⁻⁷."""
_TAIL_END = 6


def exp_of_negative(x: Value) -> Value:
    """For x <= 0, to 2 parts in 10⁷, in half the instructions of IREE's general `exp`."""
    x = (x * math.log2(math.e)).at_least(-127)  # where the second factor below is 0
    whole = x.math("roundeven")
    power = ((whole + (_INTEGER_SHIFT + 127)).view("i32") << 23).view("f32")
    return _polynomial(x - whole, _EXP2_SERIES) * power


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = result.fma(x, coefficient)
    return result


def sigmoid(x: Value) -> Value:
    return 1 / ((x * -1).math("exp") + 1)


def softplus(x: Value) -> Value:
    small = (x.math("absf") * -1).math("exp")
    series = small * _polynomial(small, (1, -1 / 2, 1 / 3))  # 1 + small would lose its digits
    return x.at_least(0) + (small < 0.01).select(series, (small + 1).math("log"))


def soft_cap(x: Value, cap: float | None) -> Value:
    """`cap * tanh(x / cap)`, by its series where the sigmoid's form would cancel."""
    if cap is None:
        return x
    z = x / cap
    series = x * _polynomial(z * z, (1, -1 / 3, 2 / 15, -17 / 315))
    return (z.math("absf") < 0.25).select(series, (sigmoid(z * 2) * 2 - 1) * cap)


def _gelu(x: Value) -> Value:
    """As relu(x) - |x| P(Z > |x|), in half the instructions of IREE's `erf`."""
    size = x.math("absf").at_most(_TAIL_END)
    return x.at_least(0) - size * exp_of_negative(_polynomial(size, _LOG_TAIL_SERIES))


def _gelu_tanh(x: Value) -> Value:
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * sigmoid(inner * 2)  # which is (1 + tanh(inner)) / 2


ACTIVATIONS: dict[Activation, Callable[[Value], Value]] = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": lambda x: x.at_least(0),
}


def cos_and_sin(angles: Value) -> tuple[Value, Value]:
    """IREE's sine is accurate only for small angles, so the whole turns are taken off first."""
    turns = (angles / -math.tau).math("roundeven")
    angles = turns.fma(_TURN_LOW, turns.fma(_TURN_HIGH, angles))
    return angles.math("cos"), angles.math("sin")


def dynamic_scale(amax: Value, quantizer: DynamicScaledQuantizer) -> Value:
    if quantizer.amax_bound is not None:
        amax = amax.at_most(quantizer.amax_bound)
    return scale_from_amax(amax, quantizer.dtype)


def scale_from_amax(amax: Value, dtype: torch.dtype) -> Value:
    return (amax / largest_code(dtype)).at_least(SMALLEST_SCALE)


def group_factors(layout: GroupedLayout, plane: Callable[[str], Value]) -> tuple[Value, Value]:
    """The layout's formula as `code * scale + offset`, from a function that reads its planes."""

    def factor(key: str) -> Value:
        return plane(key) * plane(f"super_{key}") if layout.supergroup else plane(key)

    scale = factor("scale")
    offset = scale * (-layout.center - plane("zero") if layout.has_zero else -layout.center)
    return scale, offset + factor("offset") if layout.has_offset else offset
