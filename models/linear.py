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


def apply_fused(
    x: torch.Tensor, group: Sequence[Projection], step: Step, dtype: torch.dtype | None = None
) -> list[torch.Tensor]:
    first = group[0]
    if first.premultiplier is not None:
        x = step.tap(f"{first.name}.premul_input", ops.scale_channels(x, first.premultiplier))
    quantizer, amax = first.quantizer, None
    if isinstance(quantizer, DynamicScaledQuantizer) and quantizer.per == "tensor":
        amax = ops.amax(x, step.batch)
    weights, biases = [node.weight for node in group], [node.bias for node in group]
    results = ops.fused_linear(x, weights, biases, quantizer, amax, dtype)
    return [step.tap(node.name, y) for node, y in zip(group, results, strict=True)]
