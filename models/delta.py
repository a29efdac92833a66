"""Linear attention by the gated delta rule, whose state does not grow with the sequence."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from sharktank_like.models.nodes import (
    LinearNode,
    Node,
    NormNode,
    ParameterNode,
    RouterNode,
    SharedInput,
)
from sharktank_like.models.norms import Norm
from sharktank_like.models.scope import Scope
from sharktank_like.ops.paging import StateGeometry
from sharktank_like.support.errors import InputError

if TYPE_CHECKING:
    from sharktank_like.models.attention import Attention

_PROJECTIONS = ("ssm_qkv", "ssm_gate", "ssm_alpha", "ssm_beta")
_MOST_TAPS = 16


@dataclass(frozen=True)
class DeltaRule:
    """The layer's heads are those of the values. Its KV heads and `head_dim` are the keys'.

    `ssm_qkv` has, for each key head in turn, its query, its key and its group's values.
    """

    value_dim: int
    conv_size: int = 4
    norm: Norm = Norm(1e-6)  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        if not 2 <= self.conv_size <= _MOST_TAPS:
            raise InputError(f"a convolution spans 2 to {_MOST_TAPS} tokens, not {self.conv_size}")

    def attend(self, layer: Attention, x: Tensor, scope: Scope) -> Tensor:
        qkv, gate, alpha, beta = scope.linear(x, *_PROJECTIONS)
        recalled = scope.delta_rule(scope.causal_conv(qkv, "ssm_conv1d"), alpha, beta)
        normed = scope.norm(recalled, self.norm, "ssm_norm")
        return scope.output_linear(scope.activate([gate, normed], "silu", "ssm_gated"), "ssm_out")

    def nodes(self, layer: Attention, width: int) -> dict[str, Node]:
        heads, channels = layer.head_count, self.geometry(layer, 1).channels
        return {
            "ssm_qkv": LinearNode(channels, width),
            "ssm_gate": LinearNode(heads * self.value_dim, width),
            **dict.fromkeys(("ssm_alpha", "ssm_beta"), RouterNode(heads, width)),
            "ssm_conv1d": ParameterNode((channels, self.conv_size)),
            **dict.fromkeys(("ssm_a", "ssm_dt"), ParameterNode((heads,))),
            "ssm_norm": NormNode(self.value_dim),
            "ssm_out": LinearNode(width, heads * self.value_dim),
        }

    def inputs(self, tap: str, producer: str | None) -> list[SharedInput]:
        return [
            SharedInput(tap, _PROJECTIONS, producer),
            SharedInput("ssm_gated", ("ssm_out",), None),
        ]

    def geometry(self, layer: Attention, layer_count: int) -> StateGeometry:
        heads = layer.head_count, layer.kv_head_count
        return StateGeometry(
            layer_count, *heads, layer.head_dim, self.value_dim, self.conv_size - 1
        )
