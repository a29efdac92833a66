"""The mathematics of a block. Each step names the node that it reads, or else its result."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from sharktank_like.models.scope import Scope

if TYPE_CHECKING:
    from sharktank_like.models.layers import Attention, Block, FeedForward, MoE

ROUTER, ROUTED, SHARED = "ffn_gate_inp", "_exps", "_shexp"


def block(layer: Block, x: Tensor, scope: Scope) -> Tensor:
    """Usually `h = x + attention(norm(x))`, and then `h + feed_forward(norm(h))`."""
    from_norm = layer.residual == "from_norm"
    normed = scope.norm(x, layer.norm, "attn_norm")
    update = attention(layer.attention, normed, scope)
    h = scope.add(normed if from_norm else x, update, "attn_residual")
    if layer.residual != "parallel_one_norm":
        normed = scope.norm(x if layer.residual == "parallel" else h, layer.norm, "ffn_norm")
    update = layer.feed_forward(normed, scope.theta, scope.step)  # `feed_forward` or `moe`
    return scope.add(normed if from_norm else h, update, "ffn_residual")


def attention(layer: Attention, x: Tensor, scope: Scope) -> Tensor:
    q, k, v = scope.linear(x, "attn_q", "attn_k", "attn_v")
    if layer.qk_norm is not None:
        q = scope.norm(q, layer.qk_norm, "attn_q_norm")
        k = scope.norm(k, layer.qk_norm, "attn_k_norm")
    if layer.rotary is not None:
        q = scope.rotary(q, layer.rotary, layer.head_dim, "rotary_q")
        k = scope.rotary(k, layer.rotary, layer.head_dim, "rotary_k")
    return scope.output_linear(scope.attend(q, k, v, layer), "attn_output")


def feed_forward(layer: FeedForward, x: Tensor, scope: Scope, suffix: str = "") -> Tensor:
    gate_and_up = scope.linear(x, *layer.up_nodes(suffix))
    hidden = scope.activate(gate_and_up, layer.activation, f"ffn_hidden{suffix}")
    return scope.output_linear(hidden, f"ffn_down{suffix}")


def moe(layer: MoE, x: Tensor, scope: Scope) -> Tensor:
    weights, experts = scope.route(x, layer, ROUTER)
    before, after = (weights, None) if layer.weighs_inputs else (None, weights)
    copies = scope.spread(x, layer.chosen_count, before)
    gate_and_up = scope.linear(copies, *layer.expert.up_nodes(ROUTED), experts=experts)
    hidden = scope.activate(gate_and_up, layer.expert.activation, f"ffn_hidden{ROUTED}")
    routed = scope.mixed_linear(hidden, experts, after, f"ffn_down{ROUTED}")
    if layer.shared is None:
        return routed
    return scope.add(routed, feed_forward(layer.shared, x, scope, SHARED), "ffn_mixture")
