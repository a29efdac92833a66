"""Torch ops that we spell out ourselves, so that our kernels get their heavy part."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from iree.turbine.aot import current_aot_decompositions
from torch import Tensor
from torch.nn import functional

from sharktank_like import ops
from sharktank_like.export.graphs.nodes import Call
from sharktank_like.export.graphs.recording import try_kernel
from sharktank_like.ops.checks import NoKernelError
from sharktank_like.ops.registry import Target

aten = torch.ops.aten

Table = dict[Any, Callable[..., Any]]

_KEPT = (aten.addmm, aten.t, aten._to_copy, aten.lift_fresh_copy)
"""Turbine would decompose these, but our passes look for them."""
_RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
"""They count as random for their dropout, and would be refused."""


def decompositions_for(target: Target) -> Table:
    turbines = current_aot_decompositions().items()
    return {
        **{op: how for op, how in turbines if getattr(op, "overloadpacket", op) not in _KEPT},
        **{op: _default_decompositions()[op] for op in _RECURRENT},
        aten.__and__.Tensor: torch.bitwise_and,
        aten.__or__.Tensor: torch.bitwise_or,
        aten.conv1d.default: _convolution,
        aten.conv2d.default: _convolution,
        aten.conv3d.default: _convolution,
        aten.index.Tensor: _index,
        aten.scaled_dot_product_attention.default: functools.partial(_attention, target),
    }


def torchs_decomposition(op: Any) -> Callable[..., Any] | None:
    """For an op that turbine turns out not to know."""
    return _default_decompositions().get(op) or torch._decomp.decomposition_table.get(op)


@functools.cache
def _default_decompositions() -> Table:
    return torch.export.default_decompositions().materialize()


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """As a linear layer on the gathered patches. IREE's own convolutions are far slower."""
    rank = weight.dim() - 2
    stride, padding, dilation = (
        [*each] * (rank // len(each)) for each in (stride, padding, dilation)
    )
    if x.dim() == rank + 1:
        return _convolution(x[None], weight, bias, stride, padding, dilation, groups)[0]
    if groups > 1:
        return aten.convolution(
            x, weight, bias, stride, padding, dilation, False, [0] * rank, groups
        )
    if any(padding):
        x = functional.pad(x, [side for size in reversed(padding) for side in (size, size)])
    patches = x.movedim(1, -1)
    if max(*weight.shape[2:], *stride) > 1:
        indices = []
        for axis, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
            count = (size - dilation[axis] * (taps - 1) - 1) // stride[axis] + 1
            starts = _along(axis, count, 2 * rank) * stride[axis]
            indices.append(starts + _along(rank + axis, taps, 2 * rank) * dilation[axis])
        patches = aten.index(patches, [None, *indices]).flatten(rank + 1)
    return functional.linear(patches, weight.movedim(1, -1).flatten(1), bias).movedim(-1, 1)


def _along(axis: int, count: int, rank: int) -> Tensor:
    return torch.arange(count)[tuple(slice(None) if n == axis else None for n in range(rank))]


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Turbine cannot broadcast two indices along one free size, so we make one index of them."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    free = [
        axis - index.dim()
        for index in given.values()
        for axis, size in enumerate(index.shape)
        if not isinstance(size, int)
    ]
    if len(free) == len(set(free)) or any(index.dtype == torch.bool for index in given.values()):
        return NotImplemented
    joined = torch.zeros((), dtype=torch.int64)
    for axis, index in given.items():
        joined = joined * x.shape[axis] + torch.where(index < 0, index + x.shape[axis], index)
    # The result's axes take the place of the indexed ones if those are neighbours, or else lead.
    first = min(given) if max(given) - min(given) < len(given) else 0
    x = x.movedim(list(given), list(range(first, first + len(given))))
    return aten.index(x.flatten(first, first + len(given) - 1), [*[None] * first, joined])


def _attention(
    target: Target,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise ValueError("its dropout is random; give a dropout_p of 0 outside training")
    mask, head_dim = attn_mask, q.shape[-1]
    if mask is not None:
        mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask.float()
    scale = head_dim**-0.5 if scale is None else scale
    if _has_plain_heads(q, k, v):
        parts = (x.transpose(1, 2).flatten(2) for x in (q, k, v))
        arguments: dict[str, Any] = dict(zip("qkv", parts, strict=True))
        arguments |= {"head_dim": head_dim, "scale": scale, "causal": is_causal}
        arguments["mask"] = None if mask is None else mask[(None,) * (4 - mask.dim())]
        try:
            try_kernel(*Call.of(ops.attend, arguments), target)
        except NoKernelError:
            pass
        else:
            return ops.attend(**arguments).unflatten(2, (-1, head_dim)).transpose(1, 2)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    return _plain_attention(q, k, v, mask, is_causal, scale)


def _has_plain_heads(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if not all(x.dim() == 4 and all(type(s) is int for s in x.shape[1::2]) for x in (q, k, v)):
        return False
    is_same_batch = len({str(x.shape[0]) for x in (q, k, v)}) == 1
    return is_same_batch and k.shape[1::2] == v.shape[1::2] and q.shape[1] % k.shape[1] == 0


def _plain_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    """IREE's own op for it fails on Vulkan. A query that sees nothing gets zeros, as in torch."""
    scores = q.float() @ k.float().transpose(-1, -2) * scale
    if mask is not None:
        scores = scores + mask
    if is_causal:
        is_seen = torch.arange(k.shape[-2]) <= torch.arange(q.shape[-2])[:, None]
        scores = torch.where(is_seen, scores, -math.inf)
    largest = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    weights = (scores - largest).exp()
    # Dividing after the product is miscompiled on Vulkan.
    return (weights / weights.sum(-1, keepdim=True).clamp(min=1) @ v.float()).to(q.dtype)
