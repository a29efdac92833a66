"""Ops that treat each token by itself. They compute in f32 and round to their input's type."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch.nn import functional

from sharktank_like.ops.paging import Batch
from sharktank_like.ops.registry import Op
from sharktank_like.types.tensors import InferenceTensor

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@Op
def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x.float() + y.float()).to(x.dtype)


@Op
def maximum(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.maximum(x, y)


@Op
def convert(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype)


@Op
def concatenate(x: torch.Tensor, others: Sequence[torch.Tensor]) -> torch.Tensor:
    """Along the last axis."""
    return torch.cat([x, *others], -1)


@Op
def scale_channels(x: torch.Tensor, factors: InferenceTensor) -> torch.Tensor:
    return (x.float() * factors.dequantize()).to(x.dtype)


@Op
def norm(
    x: torch.Tensor,
    weight: InferenceTensor,
    bias: InferenceTensor | None,
    epsilon: float,
    centred: bool = False,
) -> torch.Tensor:
    """RMS norm, or if `centred`, layer norm, of each run of `len(weight)` channels."""
    runs = x.float().unflatten(-1, (-1, *weight.shape))
    if centred:
        runs = runs - runs.mean(-1, keepdim=True)
    y = functional.rms_norm(runs, weight.shape, weight.dequantize(), epsilon)
    return (y if bias is None else y + bias.dequantize()).flatten(-2).to(x.dtype)


@Op
def activate(x: torch.Tensor, up: torch.Tensor | None, activation: Activation) -> torch.Tensor:
    """`activation(x)`, times `up` if there is one."""
    y = _ACTIVATIONS[activation](x.float())
    return (y if up is None else y * up.float()).to(x.dtype)


@Op
def last_token(x: torch.Tensor, batch: Batch) -> torch.Tensor:
    """[N, L, width] to [N, 1, width]: each row's last token that is not padding."""
    last = (batch.seq_lens - batch.start_positions - 1).clamp(0, x.shape[1] - 1)
    return x[torch.arange(len(x)), last, None]


@Op
def top_k(x: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The `k` largest values, in falling order, and their indices. Of equals, the first wins."""
    values, indices = x.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k]
