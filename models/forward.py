"""The mathematics of a block. Each step names the node that it reads, or else its result."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from sharktank_like.models.scope import Scope

if TYPE_CHECKING:
    from sharktank_like.models.layers import Attention, Block, FeedForward, LayerEmbedding, MoE

ROUTER, ROUTED, SHARED = "ffn_gate_inp", "_exps", "_shexp"
SCORES, SHARED_GATE = "ffn_scores", ROUTER + SHARED


def block(layer: Block, x: Tensor, scope: Scope) -> Tensor:
    """Usually `h = x + attention(norm(x))`, and then `h + feed_forward(norm(h))`."""

    def join(stream: Tensor, update: Tensor, part: str) -> Tensor:
        update = scope.norm(update, layer.norm if layer.post_norms else None, f"{part}_post_norm")
        update = scope.scale(update, layer.update_factor, f"{part}_scaled")
        return scope.add(stream, update, f"{part}_residual")

    theta, step, from_norm = scope.theta, scope.step, layer.residual == "from_norm"
    normed = scope.norm(x, layer.norm if layer.pre_norms else None, "attn_norm")
    h = join(normed if from_norm else x, layer.attention(normed, theta, step), "attn")
    h = scope.wanted_tokens(h)
    if layer.residual == "parallel_one_norm":
        normed = scope.wanted_tokens(normed)
    else:
        source = scope.wanted_tokens(x) if layer.residual == "parallel" else h
        normed = scope.norm(source, layer.norm if layer.has_ffn_norm else None, "ffn_norm")
    h = join(normed if from_norm else h, layer.feed_forward(normed, theta, step), "ffn")
    if layer.layer_embedding is not None:
        h = join_embedding(layer, layer.layer_embedding, h, scope)
    return scope.scale_channels(h, "output_scale") if layer.scales_output else h


def attention(layer: Attention, x: Tensor, scope: Scope) -> Tensor:
    parts = dict(zip(layer.projections, scope.linear(x, *layer.projections), strict=True))
    q = scope.qk_norm(parts["attn_q"], layer, "attn_q_norm")
    if layer.shares_kv_with is None:
        k = scope.qk_norm(parts["attn_k"], layer, "attn_k_norm")
        v = scope.norm(parts["attn_v"], layer.v_norm, "attn_v_norm")
        q = scope.rotary(q, layer, "rotary_q")
        scope.remember(scope.rotary(k, layer, "rotary_k"), v)
    else:
        q = scope.rotary(q, layer, "rotary_q")
    heads = scope.attend(q, layer)
    if layer.gated:
        heads = scope.gate(heads, parts["attn_gate"], "attn_gated")
    return scope.output_linear(heads, "attn_output")


def feed_forward(layer: FeedForward, x: Tensor, scope: Scope, suffix: str = "") -> Tensor:
    gate_and_up = scope.linear(x, *layer.up_nodes(suffix))
    hidden = scope.activate(gate_and_up, layer.activation, f"ffn_hidden{suffix}", layer.clamp)
    return scope.output_linear(hidden, f"ffn_down{suffix}")


def moe(layer: MoE, x: Tensor, scope: Scope) -> Tensor:
    norm, expert = layer.own_norms, layer.expert
    logits = scope.logits(scope.norm(x, norm, "ffn_norm_inp"), ROUTER)
    scores = scope.biased_scores(logits, SCORES) if layer.biased_choice else None
    weights, experts = scope.route(layer, logits, scores)
    before, after = (weights, None) if layer.weighs_inputs else (None, weights)
    copies = scope.spread(scope.norm(x, norm, f"ffn_norm{ROUTED}"), layer.chosen_count, before)
    own, experts = scope.for_own_experts(layer, experts)
    gate_and_up = own.linear(copies, *expert.up_nodes(ROUTED), experts=experts)
    hidden = own.activate(gate_and_up, expert.activation, f"ffn_hidden{ROUTED}", expert.clamp)
    routed = own.mixed_linear(hidden, experts, after, f"ffn_down{ROUTED}")
    if layer.shared is None:
        return routed
    routed = scope.norm(routed, norm, f"ffn_post_norm{ROUTED}")
    x = scope.norm(x, norm, f"ffn_norm{SHARED}")
    shared = feed_forward(layer.shared, x, scope, SHARED)
    shared = scope.norm(shared, norm, f"ffn_post_norm{SHARED}")
    if layer.gates_shared:
        shared = scope.gate_tokens(shared, x, SHARED_GATE)
    return scope.add(routed, shared, "ffn_mixture")


def join_embedding(owner: Block, layer: LayerEmbedding, h: Tensor, scope: Scope) -> Tensor:
    """The gate multiplies a blend of the block's own table and the model's first embedding."""
    tokens, embedded = scope.step.embedding()
    (projected,) = scope.linear(embedded, "layer_embd_proj")
    projected = scope.scale(projected, h.shape[-1] ** -0.5, "layer_embd_projected")
    projected = scope.norm(projected, owner.norm, "layer_embd_norm")
    own = scope.scale(scope.lookup(tokens, "layer_embd", h), layer.width**0.5, "layer_embd_own")
    blend = scope.scale(scope.add(projected, own, "layer_embd_sum"), 0.5**0.5, "layer_embd_blend")
    hidden = scope.activate(
        [*scope.linear(h, "layer_gate"), blend], layer.activation, "layer_hidden"
    )
    update = scope.norm(scope.linear(hidden, "layer_down")[0], owner.norm, "layer_post_norm")
    return scope.add(h, update, "layer_residual")
