"""MoE (mixture of experts). Between `spread` and `mix`, each of a token's k choices has a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch

from sharktank_like.ops.checks import INDICES, Check
from sharktank_like.ops.products import check_product, quantize
from sharktank_like.ops.registry import op
from sharktank_like.ops.tokenwise import check_top_k, top_k
from sharktank_like.support.errors import InputError
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import Quantizer
from sharktank_like.types.tensors import InferenceTensor

Weighting = Literal["softmax_of_chosen", "softmax_of_all", "sigmoid", "sigmoid_normalized"]
SMALLEST_TOTAL = 1e-20
"""Joins the sum of the chosen sigmoids."""


@dataclass(frozen=True)
class Groups:
    """Experts lie in `count` groups, and a token chooses from the `kept` best."""

    count: int
    kept: int
    by_best: int
    """A group's score is the sum of its best one or two."""

    def eligible(self, experts: int) -> int:
        fits = 1 <= self.kept <= self.count and experts % self.count == 0
        if not fits or not 1 <= self.by_best <= min(2, experts // self.count):
            raise InputError(
                f"{experts} experts do not make {self.count} groups of which {self.kept} are "
                f"kept, by their best {self.by_best}"
            )
        return experts // self.count * self.kept


def _check_biased_scores(check: Check, logits: Any, bias: Any) -> None:
    sizes = check.axes("logits", check.tensor("logits", logits), 1)
    check.fits("bias", check.weight("bias", bias), sizes[-1:])


@op(_check_biased_scores)
def biased_scores(logits: torch.Tensor, bias: InferenceTensor) -> torch.Tensor:
    """`sigmoid(logits) + bias`, as f32."""
    return logits.float().sigmoid() + bias.dequantize()


def _check_limit_groups(check: Check, scores: Any, groups: Any) -> None:
    groups.eligible(check.axes("scores", check.tensor("scores", scores, [torch.float32]), 1)[-1])


@op(_check_limit_groups)
def limit_groups(scores: torch.Tensor, groups: Groups) -> torch.Tensor:
    """Minus infinity for the experts outside the best groups. Of equals, the first wins."""
    grouped = scores.unflatten(-1, (groups.count, -1))
    merits = grouped.topk(groups.by_best)[0].sum(-1)
    places = merits.argsort(dim=-1, descending=True, stable=True).argsort()
    return grouped.where((places < groups.kept)[..., None], -torch.inf).flatten(-2)


def _check_route(
    check: Check, logits: Any, k: Any, weighting: Any, scores: Any, scales: Any, **_: Any
) -> None:
    check_top_k(check, logits, k, "logits")
    check.choice("weighting", weighting, get_args(Weighting))
    if scores is not None:
        check.fits("scores", check.tensor("scores", scores), check.tensor("logits", logits))
    if scales is not None:
        check.fits("scales", check.weight("scales", scales), [logits.shape[-1]])


@op(_check_route)
def route(
    logits: torch.Tensor,
    k: int,
    weighting: Weighting,
    scores: torch.Tensor | None = None,
    factor: float = 1.0,
    scales: InferenceTensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's `k` best experts: f32 weights and int64 numbers. Of equals, the first wins.

    `scores` rank them in place of the logits. `factor` and its expert's scale multiply a weight.
    """
    logits = logits.float()
    _, experts = top_k(logits if scores is None else scores, k)
    chosen = logits.gather(-1, experts)
    if weighting == "softmax_of_chosen":
        weights = chosen.softmax(-1)
    elif weighting == "softmax_of_all":
        weights = logits.softmax(-1).gather(-1, experts)
    else:
        weights = chosen.sigmoid()
        if weighting == "sigmoid_normalized":
            weights = weights / (weights.sum(-1, keepdim=True) + SMALLEST_TOTAL)
    weights = weights * factor
    return weights if scales is None else weights * scales.dequantize()[experts], experts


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
    A row whose expert is not in the stack is skipped, and its result may be anything.
    """
    inputs = x.float() if quantizer is None else quantize(x, quantizer, amax)
    results, is_exporting = [], torch.compiler.is_exporting()
    for weight in weights:
        loaded = weight.map_planes(Plane.cached)
        y = inputs.new_zeros(*x.shape[:-1], weight.shape[1])
        stack = range(weight.shape[0])
        for expert in stack if is_exporting else set(experts.unique().tolist()).intersection(stack):
            rows, matrix = experts == expert, loaded.decode_rows(slice(expert, expert + 1))[0]
            if is_exporting:  # no shape may depend on the choices, so each expert takes every row
                y = torch.where(rows[..., None], inputs @ matrix.float().T, y)
            else:
                y[rows] = inputs[rows] @ matrix.float().T
        results.append(y.to(dtype or x.dtype))
    return results


def _check_expert_bias(check: Check, x: Any, experts: Any, bias: Any) -> None:
    *rows, width = check.axes("x", check.tensor("x", x), 2)
    check.fits("experts", check.tensor("experts", experts, INDICES), rows)
    sizes = check.axes("bias", check.weight("bias", bias), 2, 2)
    check.require(sizes[1] == width, f"x has {width} channels, and bias is {sizes}")


@op(_check_expert_bias)
def expert_bias(x: torch.Tensor, experts: torch.Tensor, bias: InferenceTensor) -> torch.Tensor:
    """Adds its expert's row of `bias` to each row of `x`."""
    return (x.float() + bias.dequantize()[experts.clamp(0, bias.shape[0] - 1)]).to(x.dtype)


@op(lambda check, experts, **_: check.tensor("experts", experts, INDICES))
def renumber(experts: torch.Tensor, first: int) -> torch.Tensor:
    """Counts from the expert `first`."""
    return experts - first


def _check_keep_rows(check: Check, x: Any, experts: Any, **_: Any) -> None:
    *rows, _width = check.axes("x", check.tensor("x", x), 2)
    check.fits("experts", check.tensor("experts", experts, INDICES), rows)


@op(_check_keep_rows)
def keep_rows(x: torch.Tensor, experts: torch.Tensor, count: int) -> torch.Tensor:
    """Zeros for the rows whose expert is not one of the first `count`."""
    return x.where(((experts >= 0) & (experts < count))[..., None], 0)


def _check_head_linear(check: Check, x: Any, weight: Any) -> None:
    width = check.axes("x", check.tensor("x", x), 2)[-1]
    heads, _, inputs = sizes = check.axes("weight", check.weight("weight", weight), 3, 3)
    check.require(width == heads * inputs, f"x has {width} channels, and weight is {sizes}")


@op(_check_head_linear)
def head_linear(x: torch.Tensor, weight: InferenceTensor) -> torch.Tensor:
    """A product for each head: [..., heads * inputs] by [heads, outputs, inputs]."""
    heads = x.float().unflatten(-1, (weight.shape[0], -1))
    return torch.einsum("...hk,hmk->...hm", heads, weight.dequantize()).flatten(-2).to(x.dtype)
