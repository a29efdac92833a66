"""Multi-head latent attention, after "DeepSeek-V2" (2024).

The cache holds one rotary key and one latent for each token, as the keys and values of a single KV
head. Neither is expanded: queries are taken into the latent's space, and results out of it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from sharktank_like.models.nodes import LinearNode, Node, NormNode, ParameterNode, SharedInput
from sharktank_like.models.norms import Norm
from sharktank_like.models.scope import Scope

if TYPE_CHECKING:
    from sharktank_like.models.attention import Attention


@dataclass(frozen=True)
class Latent:
    """The layer's own `head_dim` is that of the rotary part."""

    width: int
    key_dim: int
    """Of the part of a head's key that comes from the latent."""
    value_dim: int
    query_rank: int | None = None
    """Of a bottleneck before the queries."""
    norm: Norm = Norm(1e-6)  # noqa: RUF009 (it is frozen)

    def attend(self, layer: Attention, x: Tensor, scope: Scope) -> Tensor:
        if self.query_rank is None:
            q, plain, k, latent = scope.linear(x, "attn_q", "attn_q_nope", "attn_k", "attn_v")
        else:
            narrow, k, latent = scope.linear(x, "attn_q_a", "attn_k", "attn_v")
            narrow = scope.norm(narrow, self.norm, "attn_q_a_norm")
            q, plain = scope.linear(narrow, "attn_q", "attn_q_nope")
        latent = scope.norm(latent, self.norm, "attn_v_norm")
        absorbed = scope.head_linear(plain, "attn_k_b")
        q = scope.rotary(q, layer, "rotary_q")
        scope.remember(scope.rotary(k, layer, "rotary_k"), latent)
        values = scope.head_linear(scope.attend(q, layer, absorbed), "attn_v_b")
        return scope.output_linear(values, "attn_output")

    def nodes(self, layer: Attention, width: int) -> dict[str, Node]:
        heads, rank, nodes = layer.head_count, self.query_rank, dict[str, Node]()
        if rank is not None:
            nodes = {"attn_q_a": LinearNode(rank, width), "attn_q_a_norm": NormNode(rank)}
        return nodes | {
            "attn_q": LinearNode(heads * layer.head_dim, rank or width),
            "attn_q_nope": LinearNode(heads * self.key_dim, rank or width),
            "attn_k": LinearNode(layer.head_dim, width, cached_heads=1),
            "attn_v": LinearNode(self.width, width, cached_heads=1),
            "attn_v_norm": NormNode(self.width),
            "attn_k_b": ParameterNode((heads, self.width, self.key_dim)),
            "attn_v_b": ParameterNode((heads, self.value_dim, self.width)),
            "attn_output": LinearNode(width, heads * self.value_dim),
        }

    def inputs(self, tap: str, producer: str | None) -> list[SharedInput]:
        queries, output = ("attn_q", "attn_q_nope"), SharedInput("attn_v_b", ("attn_output",), None)
        if self.query_rank is None:
            return [SharedInput(tap, (*queries, "attn_k", "attn_v"), producer), output]
        return [
            SharedInput(tap, ("attn_q_a", "attn_k", "attn_v"), producer),
            SharedInput("attn_q_a_norm", queries, "attn_q_a_norm"),
            output,
        ]
