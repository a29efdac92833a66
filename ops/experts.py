"""MoE (mixture of experts). Between `spread` and `mix`, each of a token's k choices has a row."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch

from sharktank_like.ops.checks import INDICES, Check
from sharktank_like.ops.products import check_product, quantize
from sharktank_like.ops.registry import op
from sharktank_like.ops.tokenwise import check_top_k, top_k
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import Quantizer
from sharktank_like.types.tensors import InferenceTensor

Weighting = Literal["softmax_of_chosen", "softmax_of_all", "sigmoid"]


def _check_route(check: Check, logits: Any, k: Any, weighting: Any) -> None:
    check_top_k(check, logits, k, "logits")
    check.choice("weighting", weighting, get_args(Weighting))


@op(_check_route)
def route(logits: torch.Tensor, k: int, weighting: Weighting) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's `k` best experts: f32 weights and int64 numbers. Of equals, the first wins."""
    chosen, experts = top_k(logits.float(), k)
    if weighting == "sigmoid":
        return chosen.sigmoid(), experts
    if weighting == "softmax_of_chosen":
        return chosen.softmax(-1), experts
    return logits.float().softmax(-1).gather(-1, experts), experts


def _check_spread(check: Check, x: Any, k: Any, weights: Any) -> None:
    *rows, _ = check.axes("x", check.tensor("x", x), 1)
    check.count("k", k, 1)
    if weights is not None:
        check.fits("weights", check.tensor("weights", weights), [*rows, k])


@op(_check_spread)
def spread(x: torch.Tensor, k: int, weights: torch.Tensor | None = None) -> torch.Tensor:
    """[N, L, width] to [N, L, k, width]: a copy per choice, times its weight if there are any."""
    copies = x[..., None, :].expand(*x.shape[:-1], k, -1)
    return copies if weights is None else (copies.float() * weights[..., None]).to(x.dtype)


def _check_mix(check: Check, x: Any, weights: Any) -> None:
    *rows, _ = check.axes("x", check.tensor("x", x), 2)
    check.for_export(rows[-1] != "?", "x has no axis of choices")
    if weights is not None:
        check.fits("weights", check.tensor("weights", weights), rows)


@op(_check_mix)
def mix(x: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """[N, L, k, width] to [N, L, width]: the sum over the choices, weighted or not."""
    return (x.float() if weights is None else x.float() * weights[..., None]).sum(-2).to(x.dtype)


def _check_expert_linear(check: Check, x: Any, experts: Any, weights: Any, **rest: Any) -> None:
    rows = check_product(check, x, weights, 3, **rest)
    chosen = check.tensor("experts", experts, INDICES)
    cause = f"experts is {chosen}, and the rows of x are {rows}"
    check.require(chosen == rows[: len(chosen)], cause)
    check.for_export(chosen == rows and rows[-1] != "?", f"{cause}; both should be [..., k]")
    check.for_export(len({w.shape[0] for w in weights}) == 1, "the stacks differ in their experts")


@op(_check_expert_linear)
def expert_linear(
    x: torch.Tensor,
    experts: torch.Tensor,
    weights: Sequence[InferenceTensor],
    quantizer: Quantizer | None = None,
    amax: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> list[torch.Tensor]:
    """`fused_linear` on stacks of weights, [E, outputs, inputs]. Only chosen experts are decoded.

    `x` is [N, L, k, inputs], and `experts`, int64 [N, L, k], names the matrix for each of its rows.
    """
    inputs = x.float() if quantizer is None else quantize(x, quantizer, amax)
    results, is_exporting = [], torch.compiler.is_exporting()
    for weight in weights:
        loaded = weight.map_planes(Plane.cached)
        y = inputs.new_zeros(*x.shape[:-1], weight.shape[1])
        for expert in range(weight.shape[0]) if is_exporting else experts.unique().tolist():
            rows, matrix = experts == expert, loaded.decode_rows(slice(expert, expert + 1))[0]
            if is_exporting:  # no shape may depend on the choices, so each expert takes every row
                y = torch.where(rows[..., None], inputs @ matrix.float().T, y)
            else:
                y[rows] = inputs[rows] @ matrix.float().T
        results.append(y.to(dtype or x.dtype))
    return results
