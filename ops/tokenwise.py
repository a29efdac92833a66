"""Ops that treat each token by itself. They compute in f32 and round to their input's type."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch
from torch.nn import functional

from sharktank_like.ops.checks import FLOATS, INDICES, Check
from sharktank_like.ops.paging import Batch
from sharktank_like.ops.registry import op
from sharktank_like.types.tensors import InferenceTensor

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def _check_add(check: Check, x: Any, y: Any) -> None:
    sizes = check.tensor("x", x)
    check.fits("y", check.tensor("y", y), sizes)


@op(_check_add)
def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x.float() + y.float()).to(x.dtype)


def _check_maximum(check: Check, x: Any, y: Any) -> None:
    _check_add(check, x, y)
    check.for_export(x.dtype == y.dtype, f"x is {x.dtype}, and y is {y.dtype}")


@op(_check_maximum)
def maximum(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.maximum(x, y)


def _check_convert(check: Check, x: Any, dtype: Any) -> None:
    check.tensor("x", x)
    check.dtype(dtype)


@op(_check_convert)
def convert(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype)


def _check_concatenate(check: Check, x: Any, others: Any) -> None:
    first = check.axes("x", check.tensor("x", x, FLOATS + INDICES), 1)
    for other in others:
        sizes = check.tensor("one of others", other, [x.dtype])
        check.require(sizes[:-1] == first[:-1], f"{sizes} cannot be joined to {first}")


@op(_check_concatenate)
def concatenate(x: torch.Tensor, others: Sequence[torch.Tensor]) -> torch.Tensor:
    """Along the last axis."""
    return torch.cat([x, *others], -1)


def _check_scale_channels(check: Check, x: Any, factors: Any) -> None:
    sizes = check.tensor("x", x)
    check.fits("factors", check.weight("factors", factors), sizes, sizes[-1:], [1])


@op(_check_scale_channels)
def scale_channels(x: torch.Tensor, factors: InferenceTensor) -> torch.Tensor:
    return (x.float() * factors.dequantize()).to(x.dtype)


def _check_norm(check: Check, x: Any, weight: Any, bias: Any, epsilon: Any, **_: Any) -> None:
    *rows, width = check.axes("x", check.tensor("x", x), 1)
    (size,) = check.axes("weight", check.weight("weight", weight), 1, 1)
    check.require(size > 0 and width % size == 0, f"x's {width} channels are not groups of {size}")
    check.require(epsilon is None or epsilon >= 0, f"epsilon is {epsilon}, which is negative")
    check.for_export(epsilon is not None, "epsilon is None")
    if bias is not None:
        check.fits("bias", check.weight("bias", bias), [*rows, width // size, size], [size])


@op(_check_norm)
def norm(
    x: torch.Tensor,
    weight: InferenceTensor,
    bias: InferenceTensor | None,
    epsilon: float,
    centred: bool = False,
) -> torch.Tensor:
    """RMS norm, or if `centred`, layer norm, of each group of `len(weight)` channels."""
    groups = x.float().unflatten(-1, (-1, *weight.shape))
    if centred:
        groups = groups - groups.mean(-1, keepdim=True)
    y = functional.rms_norm(groups, weight.shape, weight.dequantize(), epsilon)
    return (y if bias is None else y + bias.dequantize()).flatten(-2).to(x.dtype)


def _check_activate(check: Check, x: Any, up: Any, activation: Any) -> None:
    sizes = check.tensor("x", x)
    check.choice("activation", activation, get_args(Activation))
    if up is not None:
        check.fits("up", check.tensor("up", up), sizes)


@op(_check_activate)
def activate(x: torch.Tensor, up: torch.Tensor | None, activation: Activation) -> torch.Tensor:
    """`activation(x)`, times `up` if there is one."""
    y = _ACTIVATIONS[activation](x.float())
    return (y if up is None else y * up.float()).to(x.dtype)


@op(lambda check, x, batch: check.batch(batch, check.tensor("x", x, FLOATS + INDICES), 3))
def last_token(x: torch.Tensor, batch: Batch) -> torch.Tensor:
    """[N, L, width] to [N, 1, width]: each row's last token that is not padding."""
    last = (batch.seq_lens - batch.start_positions - 1).clamp(0, x.shape[1] - 1)
    return x[torch.arange(len(x)), last, None]


def check_top_k(check: Check, x: Any, k: Any, name: str = "x") -> None:
    width = check.axes(name, check.tensor(name, x), 1)[-1]
    check.count("k", k, 0)
    check.for_export(1 <= k <= width, f"k is {k}, and there are {width} to choose from")


@op(check_top_k)
def top_k(x: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The `k` largest values, in falling order, and their indices. Of equals, the first wins."""
    values, indices = x.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k]
