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


def project(x: torch.Tensor, theta: Theta, step: Step, *names: str) -> list[torch.Tensor]:
    """Applies the named linear nodes to `x`, in as few products as they allow."""
    groups: list[list[Projection]] = []
    for node in (Projection.at(theta, name) for name in names):
        if groups and groups[-1][0].fuses_with(node):
            groups[-1].append(node)
        else:
            groups.append([node])
    return [y for group in groups for y in apply_fused(x, group, step)]


def project_and_sum(x: torch.Tensor, theta: Theta, step: Step, name: str) -> torch.Tensor:
    """For a node whose input is split between the ranks, if there are several.

    The scale of the input is taken across all of them, and their results are added in f32, so the
    number of ranks does not change the mathematics.
    """
    node = Projection.at(theta, name)
    if step.all_reduce is None:
        return apply_fused(x, [node], step)[0]
    x, amax = _premultiplied(x, node, step), None
    if isinstance(node.quantizer, DynamicScaledQuantizer):
        own = ops.token_amax(x) if node.quantizer.per == "token" else ops.amax(x, step.batch)
        amax = step.all_reduce(ops.maximum, own)
    (part,) = ops.fused_linear(x, [node.weight], [node.bias], node.quantizer, amax, torch.float32)
    return step.tap(name, ops.convert(step.all_reduce(ops.add, part), x.dtype))


def apply_fused(
    x: torch.Tensor, group: Sequence[Projection], step: Step, dtype: torch.dtype | None = None
) -> list[torch.Tensor]:
    x, quantizer, amax = _premultiplied(x, group[0], step), group[0].quantizer, None
    if isinstance(quantizer, DynamicScaledQuantizer) and quantizer.per == "tensor":
        amax = ops.amax(x, step.batch)
    weights, biases = [node.weight for node in group], [node.bias for node in group]
    results = ops.fused_linear(x, weights, biases, quantizer, amax, dtype)
    return [step.tap(node.name, y) for node, y in zip(group, results, strict=True)]


def _premultiplied(x: torch.Tensor, node: Projection, step: Step) -> torch.Tensor:
    if node.premultiplier is None:
        return x
    return step.tap(f"{node.name}.premul_input", ops.scale_channels(x, node.premultiplier))
