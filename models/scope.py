"""Applies ops to a Theta's nodes, and keeps taps, fusing and sharding out of the mathematics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sharktank_like import ops
from sharktank_like.models.cache import cache_quantizers
from sharktank_like.models.positions import Rotary
from sharktank_like.models.step import Step
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.types.quantizers import DynamicScaledQuantizer, Quantizer
from sharktank_like.types.tensors import InferenceTensor
from sharktank_like.types.theta import Theta

if TYPE_CHECKING:
    from sharktank_like.models.layers import Attention, MoE, Norm


@dataclass(frozen=True)
class Projection:
    """A linear node."""

    name: str
    weight: InferenceTensor
    bias: InferenceTensor | None
    premultiplier: InferenceTensor | None
    quantizer: Quantizer | None

    @classmethod
    def at(cls, theta: Theta, name: str, weight: InferenceTensor | None = None) -> Projection:
        optional = (theta.optional_tensor(name, key) for key in ("bias", "premul_input", "q_input"))
        return cls(name, weight or theta.tensor(name, "weight"), *optional)

    def fuses_with(self, other: Projection) -> bool:
        """Whether both can be one product: they see the same input and are stored alike."""
        if self.premultiplier or other.premultiplier:
            return False
        if self.quantizer is None:
            same_input = other.quantizer is None
        else:
            same_input = self.quantizer.rounds_like(other.quantizer)
        return same_input and self.weight.storage == other.weight.storage


@dataclass(frozen=True)
class Scope:
    theta: Theta
    step: Step

    def norm(self, x: Tensor, norm: Norm, name: str) -> Tensor:
        weight, bias = self.theta.tensor(name, "weight"), self.theta.optional_tensor(name, "bias")
        return self.step.tap(name, ops.norm(x, weight, bias, norm.epsilon, norm.centred))

    def add(self, x: Tensor, y: Tensor, name: str) -> Tensor:
        return self.step.tap(name, ops.add(x, y))

    def activate(self, parts: Sequence[Tensor], activation: Activation, name: str) -> Tensor:
        """`activation(gate) * up` of two parts, or the activation of one."""
        up = parts[1] if len(parts) > 1 else None
        return self.step.tap(name, ops.activate(parts[0], up, activation))

    def rotary(self, x: Tensor, rotary: Rotary, head_dim: int, name: str) -> Tensor:
        batch, frequencies = self.step.paging()[0], rotary.frequencies(head_dim)
        return self.step.tap(name, ops.rotary(x, batch, frequencies, head_dim, rotary.magnitude))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: Attention) -> Tensor:
        """Adds the keys and values to the cache, and attends to what it holds."""
        batch, cache = self.step.paging()
        cache = replace(cache, quantizers=cache_quantizers(self.theta))
        ops.cache_write(k, v, cache, batch)
        scale = layer.head_dim**-0.5 if layer.scale is None else layer.scale
        options = layer.window, layer.chunk, layer.slopes, layer.temperature
        return self.step.tap("attention", ops.paged_attention(q, cache, batch, scale, *options))

    def route(self, x: Tensor, layer: MoE, name: str) -> tuple[Tensor, Tensor]:
        """The weights and numbers of each token's experts. In 16 bits, close logits would tie."""
        router = self.theta.tensor(name, "weight")
        (logits,) = ops.fused_linear(x, [router], [None], dtype=torch.float32)
        weights, experts = layer.route(self.step.tap(name, logits))
        return self.step.tap("ffn_weights", weights), experts

    def spread(self, x: Tensor, count: int, weights: Tensor | None) -> Tensor:
        return self.step.tap("ffn_spread", ops.spread(x, count, weights))

    def linear(self, x: Tensor, *names: str, experts: Tensor | None = None) -> list[Tensor]:
        """Applies the named nodes to `x`, in as few products as they allow.

        With `experts`, the nodes are stacks, and it tells which matrix each row of `x` takes.
        """
        groups: list[list[Projection]] = []
        for node in (Projection.at(self.theta, name) for name in names):
            if groups and groups[-1][0].fuses_with(node):
                groups[-1].append(node)
            else:
                groups.append([node])
        return [y for group in groups for y in self.fused(x, group, experts=experts)]

    def output_linear(self, x: Tensor, name: str) -> Tensor:
        """For a node whose input is split between the ranks, if there are several.

        The scale of the input is taken across all of them, and their results are added in f32, so
        the number of ranks does not change the mathematics.
        """
        if self.step.all_reduce is None:
            return self.linear(x, name)[0]
        return self._sum_of_ranks(self._own_part(x, name), x.dtype, name)

    def mixed_linear(self, x: Tensor, experts: Tensor, weights: Tensor | None, name: str) -> Tensor:
        """`output_linear` for a stack. Mixing comes first, so ranks exchange one row a token."""
        return self._sum_of_ranks(ops.mix(self._own_part(x, name, experts), weights), x.dtype, name)

    def fused(
        self,
        x: Tensor,
        group: Sequence[Projection],
        dtype: torch.dtype | None = None,
        experts: Tensor | None = None,
    ) -> list[Tensor]:
        results = self._product(x, group, experts, dtype, is_split=False)
        return [self.step.tap(node.name, y) for node, y in zip(group, results, strict=True)]

    def _own_part(self, x: Tensor, name: str, experts: Tensor | None = None) -> Tensor:
        node = Projection.at(self.theta, name)
        return self._product(x, [node], experts, torch.float32, is_split=True)[0]

    def _sum_of_ranks(self, part: Tensor, dtype: torch.dtype, name: str) -> Tensor:
        total = part if self.step.all_reduce is None else self.step.all_reduce(ops.add, part)
        return self.step.tap(name, ops.convert(total, dtype))

    def _product(
        self,
        x: Tensor,
        group: Sequence[Projection],
        experts: Tensor | None,
        dtype: torch.dtype | None,
        *,
        is_split: bool,
    ) -> list[Tensor]:
        first, weights = group[0], [node.weight for node in group]
        if first.premultiplier is not None:
            x = self.step.tap(
                f"{first.name}.premul_input", ops.scale_channels(x, first.premultiplier)
            )
        rounding = first.quantizer, self._amax(x, first.quantizer, is_split), dtype
        if experts is not None:
            return ops.expert_linear(x, experts, weights, *rounding)
        return ops.fused_linear(x, weights, [node.bias for node in group], *rounding)

    def _amax(self, x: Tensor, quantizer: Quantizer | None, is_split: bool) -> Tensor | None:
        """For a dynamic scale that the product cannot find in the row at hand."""
        if not isinstance(quantizer, DynamicScaledQuantizer):
            return None
        own = ops.amax(x, self.step.batch) if quantizer.per == "tensor" else None
        if not is_split or self.step.all_reduce is None:
            return own
        return self.step.all_reduce(ops.maximum, ops.token_amax(x) if own is None else own)
