"""Layers that keep a state in place of keys and values. It starts from zeros at position 0."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from sharktank_like.ops.checks import INDICES, Check
from sharktank_like.ops.paging import Batch, LayerState
from sharktank_like.ops.registry import op
from sharktank_like.types.tensors import InferenceTensor

LENGTH_EPSILON = 1e-6
"""Joins the squared length of a query or a key."""


def _check_state(check: Check, x: Any, state: Any, batch: Any) -> list[Any]:
    check.require(isinstance(state, LayerState), f"state is {type(state).__name__}, no LayerState")
    *rows, width = sizes = check.axes("x", check.tensor("x", x), 3, 3)
    shape = state.geometry
    check.require(width == shape.channels, f"x is {sizes}, not {shape.channels} wide")
    check.batch(batch, sizes, 3)
    check.fits("page_ids", check.tensor("page_ids", batch.page_ids, INDICES), [rows[0], 1])
    pages = check.tensor("the state", state.pages, [torch.float32])
    cause = f"the state is {pages}, and a page has {shape.page_elements} elements"
    check.require(math.prod(pages[1:]) == shape.page_elements, cause)
    return rows


def _check_conv(check: Check, x: Any, weight: Any, state: Any, batch: Any) -> None:
    _check_state(check, x, state, batch)
    sizes, wanted = check.weight("weight", weight), [x.shape[-1], state.geometry.history + 1]
    check.require(sizes == wanted, f"weight is {sizes}, not {wanted}")


@op(_check_conv)
def causal_conv(
    x: torch.Tensor, weight: InferenceTensor, state: LayerState, batch: Batch
) -> torch.Tensor:
    """SiLU of each channel's convolution with its latest values. Padding gets zeros."""
    result, taps = torch.zeros_like(x), weight.dequantize()
    count, (histories, _) = state.geometry.history, state.histories_and_memories()
    for row, start, stop, page in _sequences(batch):
        before = torch.arange(start - count, start, device=x.device)
        earlier = histories[page, before % count].where((before >= 0)[:, None], 0)
        values = torch.cat([earlier, x[row, : stop - start].float()])
        result[row, : stop - start] = functional.silu(
            (values.unfold(0, count + 1, 1) * taps).sum(-1)
        )
        kept = torch.arange(max(start, stop - count), stop, device=x.device)
        histories[page, kept % count] = values[-len(kept) :]
    return result


def _check_delta_rule(
    check: Check, x: Any, alpha: Any, beta: Any, rates: Any, biases: Any, state: Any, batch: Any
) -> None:
    rows, heads = _check_state(check, x, state, batch), state.geometry.head_count
    for name, value in (("alpha", alpha), ("beta", beta)):
        check.fits(name, check.tensor(name, value), [*rows, heads])
    for name, value in (("rates", rates), ("biases", biases)):
        check.fits(name, check.weight(name, value), [heads])


@op(_check_delta_rule)
def delta_rule(
    x: torch.Tensor,
    alpha: torch.Tensor,
    beta: torch.Tensor,
    rates: InferenceTensor,
    biases: InferenceTensor,
    state: LayerState,
    batch: Batch,
) -> torch.Tensor:
    """The gated delta rule, after Yang et al., "Gated Delta Networks" (2024). Padding gets zeros.

    For each key head, `x` has a query, a key and the values of its group. With each token, a value
    head's memory fades by `exp(rate * softplus(alpha + bias))`, and what it holds under the key
    moves towards the value by `sigmoid(beta)`. The result is what it then holds under the query.
    """
    shape, (_, memories) = state.geometry, state.histories_and_memories()
    sizes = [shape.head_dim, shape.head_dim, shape.group * shape.value_dim]
    q, k, v = x.float().unflatten(-1, (shape.kv_head_count, -1)).split(sizes, -1)
    q, k = (
        (p * (p.square().sum(-1, True) + LENGTH_EPSILON).rsqrt()).repeat_interleave(shape.group, 2)
        for p in (q, k)
    )
    q, v = q * shape.head_dim**-0.5, v.reshape(*alpha.shape, shape.value_dim)
    fading = (rates.dequantize() * functional.softplus(alpha.float() + biases.dequantize())).exp()
    share, result = beta.float().sigmoid(), torch.zeros_like(v)
    for row, start, stop, page in _sequences(batch):
        memory = memories[page] if start else torch.zeros_like(memories[page])
        for at in ((row, token) for token in range(stop - start)):
            memory = memory * fading[at][:, None, None]
            change = (v[at][:, None] - k[at][:, None] @ memory) * share[at][:, None, None]
            memory = memory + k[at][..., None] * change
            result[at] = (q[at][:, None] @ memory)[:, 0]
        memories[page] = memory
    return result.flatten(2).to(x.dtype)


def _sequences(batch: Batch) -> Iterator[tuple[int, int, int, int]]:
    """The row, the span of positions and the page of each that has new tokens."""
    rows = zip(*(part.tolist() for part in batch), strict=True)
    for row, (start, stop, pages) in enumerate(rows):
        if stop > start:
            yield row, start, stop, pages[0]
