"""Ops that scale, cap or gate each element. They compute in f32, as those of `tokenwise` do."""

from typing import Any

import torch

from sharktank_like.ops.checks import Check
from sharktank_like.ops.registry import op
from sharktank_like.types.tensors import InferenceTensor


@op(lambda check, x, **_: check.tensor("x", x))
def scale(x: torch.Tensor, factor: float, cap: float | None = None) -> torch.Tensor:
    """`x * factor`, which `cap` then squeezes to `cap * tanh(x * factor / cap)`."""
    y = x.float() * factor
    return (y if cap is None else (y / cap).tanh() * cap).to(x.dtype)


def _check_gate(check: Check, x: Any, logits: Any) -> None:
    sizes = check.axes("x", check.tensor("x", x), 1)
    check.fits("logits", check.tensor("logits", logits), sizes, sizes, [*sizes[:-1], 1])


@op(_check_gate)
def gate(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """`x * sigmoid(logits)`, with a logit for each element or for each token."""
    return (x.float() * logits.float().sigmoid()).to(x.dtype)


def _check_swiglu(check: Check, x: Any, up: Any, **_: Any) -> None:
    check.fits("up", check.tensor("up", up), check.tensor("x", x))


@op(_check_swiglu)
def clamped_swiglu(
    x: torch.Tensor, up: torch.Tensor, steepness: float, limit: float
) -> torch.Tensor:
    """`x * sigmoid(steepness * x) * (up + 1)`, with `x` below `limit` and `up` within it."""
    y = x.float().clamp(max=limit)
    return (y * (y * steepness).sigmoid() * (up.float().clamp(-limit, limit) + 1)).to(x.dtype)


@op(lambda check, x, **_: check.axes("x", check.tensor("x", x), 1))
def mean_square(x: torch.Tensor, count: int) -> torch.Tensor:
    """Each token's sum of squares over `count`, as f32 of shape [..., 1]."""
    return x.float().square().sum(-1, keepdim=True) / count


def _check_normalize(check: Check, x: Any, squares: Any, weight: Any, **_: Any) -> None:
    *rows, width = check.axes("x", check.tensor("x", x), 1)
    check.fits("squares", check.tensor("squares", squares), [*rows, 1])
    check.fits("weight", check.weight("weight", weight), [width])


@op(_check_normalize)
def normalize(
    x: torch.Tensor, squares: torch.Tensor, weight: InferenceTensor, epsilon: float
) -> torch.Tensor:
    """RMS norm by a `mean_square` that is given, for channels that lie on several ranks."""
    return (x.float() * (squares + epsilon).rsqrt() * weight.dequantize()).to(x.dtype)
