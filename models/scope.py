"""Applies ops to a Theta's nodes, and keeps taps, fusing and sharding out of the mathematics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sharktank_like import ops
from sharktank_like.models.cache import cache_quantizers
from sharktank_like.models.step import Step
from sharktank_like.ops.paging import Batch, LayerCache
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.support.errors import InputError
from sharktank_like.types.quantizers import DynamicScaledQuantizer, Quantizer
from sharktank_like.types.tensors import InferenceTensor
from sharktank_like.types.theta import Theta

if TYPE_CHECKING:
    from sharktank_like.models.feed_forward import Clamp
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
    held: tuple[Tensor, int] | None = None
    """Under expert parallelism: each row's expert, by this rank's numbers, and how many it has."""

    def norm(self, x: Tensor, norm: Norm | None, name: str) -> Tensor:
        if norm is None:
            return x
        weight, bias = self._weight(name), self.theta.optional_tensor(name, "bias")
        return self.step.tap(name, ops.norm(x, weight, bias, norm.epsilon, norm.centred))

    def qk_norm(self, x: Tensor, layer: Attention, name: str) -> Tensor:
        """One that spans all heads needs the other ranks' squares."""
        if not (layer.qk_norm and layer.qk_norm_sizes and self.step.all_reduce):
            return self.norm(x, layer.qk_norm, name)
        if layer.qk_norm.centred or self.theta.optional_tensor(name, "bias"):
            raise InputError(f"{name} spans all heads, so with a mean or a bias it cannot be split")
        own = ops.mean_square(x, layer.qk_norm_sizes[name == "attn_k_norm"])
        squares, epsilon = self.step.all_reduce(ops.add, own), layer.qk_norm.epsilon
        return self.step.tap(name, ops.normalize(x, squares, self._weight(name), epsilon))

    def add(self, x: Tensor, y: Tensor, name: str) -> Tensor:
        return self.step.tap(name, ops.add(x, y))

    def wanted_tokens(self, x: Tensor) -> Tensor:
        batch = self.step.batch
        return ops.last_token(x, batch) if batch and self.step.last_token_only else x

    def scale(self, x: Tensor, factor: float, name: str, cap: float | None = None) -> Tensor:
        return x if factor == 1 and cap is None else self.step.tap(name, ops.scale(x, factor, cap))

    def scale_channels(self, x: Tensor, name: str) -> Tensor:
        return self.step.tap(name, ops.scale_channels(x, self._weight(name)))

    def gate(self, x: Tensor, logits: Tensor, name: str) -> Tensor:
        return self.step.tap(name, ops.gate(x, logits))

    def gate_tokens(self, x: Tensor, source: Tensor, name: str) -> Tensor:
        """The logit has no tap of its own: one number may cancel, and has no relative error."""
        untapped = Scope(self.theta, Step())
        return self.gate(x, untapped.logits(source, name), name)

    def lookup(self, tokens: Tensor, name: str, like: Tensor) -> Tensor:
        return self.step.tap(name, ops.embedding(tokens, self._weight(name), like.dtype))

    def activate(
        self, parts: Sequence[Tensor], activation: Activation, name: str, clamp: Clamp | None = None
    ) -> Tensor:
        """`activation(gate) * up` of two parts, or the activation of one."""
        if clamp is not None:
            y = ops.clamped_swiglu(parts[0], parts[1], clamp.steepness, clamp.limit)
        else:
            y = ops.activate(parts[0], parts[1] if len(parts) > 1 else None, activation)
        return self.step.tap(name, self._own_rows(y))

    def rotary(self, x: Tensor, layer: Attention, name: str) -> Tensor:
        if (rotary := layer.rotary) is None:
            return x
        batch, dim = self.step.paging()[0], layer.head_dim
        y = ops.rotary(x, batch, rotary.frequencies(dim), dim, rotary.magnitude)
        return self.step.tap(name, y)

    def remember(self, k: Tensor, v: Tensor) -> None:
        ops.cache_write(k, v, *self._cache())

    def attend(self, q: Tensor, layer: Attention, latent_q: Tensor | None = None) -> Tensor:
        """To what the cache holds."""
        sinks = self._weight("attn_sinks") if layer.sinks else None
        y = ops.paged_attention(
            q,
            *self._cache(),
            layer.score_scale,
            window=layer.window,
            chunk=layer.chunk,
            slopes=layer.slopes,
            temperature=layer.temperature,
            soft_cap=layer.soft_cap,
            sinks=sinks,
            latent_q=latent_q,
        )
        return self.step.tap("attention", y)

    def causal_conv(self, x: Tensor, name: str) -> Tensor:
        return self.step.tap(name, ops.causal_conv(x, self._weight(name), *self.step.state()))

    def delta_rule(self, x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        rates, biases = self._weight("ssm_a"), self._weight("ssm_dt")
        y = ops.delta_rule(x, alpha, beta, rates, biases, *self.step.state())
        return self.step.tap("ssm_recalled", y)

    def head_linear(self, x: Tensor, name: str) -> Tensor:
        return self.step.tap(name, ops.head_linear(x, self._weight(name)))

    def logits(self, x: Tensor, name: str) -> Tensor:
        """A router's. In 16 bits, close ones would tie."""
        bias = self.theta.optional_tensor(name, "bias")
        (logits,) = ops.fused_linear(x, [self._weight(name)], [bias], dtype=torch.float32)
        return self.step.tap(name, logits)

    def biased_scores(self, logits: Tensor, name: str) -> Tensor:
        return self.step.tap(name, ops.biased_scores(logits, self._weight("ffn_score_bias")))

    def route(self, layer: MoE, logits: Tensor, scores: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weights and numbers of each token's experts."""
        scales = self._weight("ffn_expert_scale") if layer.scales_experts else None
        weights, experts = layer.route(logits, scores, scales)
        return self.step.tap("ffn_weights", weights), experts

    def for_own_experts(self, layer: MoE, experts: Tensor) -> tuple[Scope, Tensor]:
        """For the steps of the experts that this rank holds, and the choices by its numbers."""
        if layer.held is None:
            return self, experts
        first, count = layer.held
        experts = ops.renumber(experts, first)
        return replace(self, held=(experts, count)), experts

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
        part = self._own_rows(self._own_part(x, name, experts))
        return self._sum_of_ranks(ops.mix(part, weights), x.dtype, name)

    def fused(
        self,
        x: Tensor,
        group: Sequence[Projection],
        dtype: torch.dtype | None = None,
        experts: Tensor | None = None,
    ) -> list[Tensor]:
        results = self._product(x, group, experts, dtype, is_split=False)
        if self.held is not None:  # other ranks' rows hold anything
            return results
        return [self.step.tap(node.name, y) for node, y in zip(group, results, strict=True)]

    def _own_rows(self, x: Tensor) -> Tensor:
        return x if self.held is None else ops.keep_rows(x, *self.held)

    def _weight(self, name: str) -> InferenceTensor:
        return self.theta.tensor(name, "weight")

    def _cache(self) -> tuple[LayerCache, Batch]:
        batch, cache = self.step.paging()
        return replace(cache, quantizers=cache_quantizers(self.theta)), batch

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
        biases = [node.bias for node in group]
        if experts is None:
            return ops.fused_linear(x, weights, biases, *rounding)
        pairs = zip(ops.expert_linear(x, experts, weights, *rounding), biases, strict=True)
        return [y if bias is None else ops.expert_bias(y, experts, bias) for y, bias in pairs]

    def _amax(self, x: Tensor, quantizer: Quantizer | None, is_split: bool) -> Tensor | None:
        """For a dynamic scale that the product cannot find in the row at hand."""
        if not isinstance(quantizer, DynamicScaledQuantizer):
            return None
        own = ops.amax(x, self.step.batch) if quantizer.per == "tensor" else None
        if not is_split or self.step.all_reduce is None or (self.held and own is None):
            return own
        return self.step.all_reduce(ops.maximum, ops.token_amax(x) if own is None else own)
