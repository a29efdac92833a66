"""Linear nodes: a `weight`, and optionally `bias`, `premul_input` and `q_input`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sharktank_like import ops
from sharktank_like.models.step import Step
from sharktank_like.types.quantizers import DynamicScaledQuantizer, Quantizer
from sharktank_like.types.tensors import InferenceTensor
from sharktank_like.types.theta import Theta


@dataclass(frozen=True)
class Projection:
    name: str
    weight: InferenceTensor
    bias: InferenceTensor | None
    premultiplier: InferenceTensor | None
    quantizer: Quantizer | None

    @classmethod
    def at(cls, theta: Theta, name: str, weight: InferenceTensor | None = None) -> "Projection":
        optional = (theta.optional_tensor(name, key) for key in ("bias", "premul_input", "q_input"))
        return cls(name, weight or theta.tensor(name, "weight"), *optional)

    def fuses_with(self, other: "Projection") -> bool:
        """Whether both can be one product: they see the same input and are stored alike."""
        if self.premultiplier or other.premultiplier:
            return False
        if self.quantizer is None:
            same_input = other.quantizer is None
        else:
            same_input = self.quantizer.rounds_like(other.quantizer)
        return same_input and self.weight.storage == other.weight.storage


def project(
    x: torch.Tensor, theta: Theta, step: Step, *names: str, experts: torch.Tensor | None = None
) -> list[torch.Tensor]:
    """Applies the named linear nodes to `x`, in as few products as they allow.

    With `experts`, the nodes are stacks, and it tells which matrix each row of `x` takes.
    """
    groups: list[list[Projection]] = []
    for node in (Projection.at(theta, name) for name in names):
        if groups and groups[-1][0].fuses_with(node):
            groups[-1].append(node)
        else:
            groups.append([node])
    return [y for group in groups for y in apply_fused(x, group, step, experts=experts)]


def project_and_sum(x: torch.Tensor, theta: Theta, step: Step, name: str) -> torch.Tensor:
    """For a node whose input is split between the ranks, if there are several.

    The scale of the input is taken across all of them, and their results are added in f32, so the
    number of ranks does not change the mathematics.
    """
    node = Projection.at(theta, name)
    if step.all_reduce is None:
        return apply_fused(x, [node], step)[0]
    return step.tap(name, _summed(_own_part(x, node, step), step, x.dtype))


def project_and_mix(
    x: torch.Tensor,
    theta: Theta,
    step: Step,
    name: str,
    experts: torch.Tensor,
    weights: torch.Tensor | None,
) -> torch.Tensor:
    """`project_and_sum` for a stack. Mixing comes first, so the ranks exchange one row a token."""
    part = ops.mix(_own_part(x, Projection.at(theta, name), step, experts), weights)
    return step.tap(name, _summed(part, step, x.dtype))


def apply_fused(
    x: torch.Tensor,
    group: Sequence[Projection],
    step: Step,
    dtype: torch.dtype | None = None,
    experts: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    x = _premultiplied(x, group[0], step)
    results = _product(x, group, experts, _amax(x, group[0], step, is_split=False), dtype)
    return [step.tap(node.name, y) for node, y in zip(group, results, strict=True)]


def _own_part(
    x: torch.Tensor, node: Projection, step: Step, experts: torch.Tensor | None = None
) -> torch.Tensor:
    x = _premultiplied(x, node, step)
    return _product(x, [node], experts, _amax(x, node, step, is_split=True), torch.float32)[0]


def _summed(part: torch.Tensor, step: Step, dtype: torch.dtype) -> torch.Tensor:
    return ops.convert(part if step.all_reduce is None else step.all_reduce(ops.add, part), dtype)


def _amax(x: torch.Tensor, node: Projection, step: Step, *, is_split: bool) -> torch.Tensor | None:
    """For a dynamic scale that the product cannot find in the row at hand."""
    if not isinstance(node.quantizer, DynamicScaledQuantizer):
        return None
    own = ops.amax(x, step.batch) if node.quantizer.per == "tensor" else None
    if not is_split or step.all_reduce is None:
        return own
    return step.all_reduce(ops.maximum, ops.token_amax(x) if own is None else own)


def _product(
    x: torch.Tensor,
    group: Sequence[Projection],
    experts: torch.Tensor | None,
    amax: torch.Tensor | None,
    dtype: torch.dtype | None,
) -> list[torch.Tensor]:
    weights, quantizer = [node.weight for node in group], group[0].quantizer
    if experts is not None:
        return ops.expert_linear(x, experts, weights, quantizer, amax, dtype)
    return ops.fused_linear(x, weights, [node.bias for node in group], quantizer, amax, dtype)


def _premultiplied(x: torch.Tensor, node: Projection, step: Step) -> torch.Tensor:
    if node.premultiplier is None:
        return x
    return step.tap(f"{node.name}.premul_input", ops.scale_channels(x, node.premultiplier))
