"""The layers' options, and what each expects of its Theta. `forward` has their mathematics.

A layer is its own config: a frozen record with no weights, called as `layer(x, theta, step)`.
`nodes` tells what it expects of its Theta, and `inputs` what its linear nodes read.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from sharktank_like import ops
from sharktank_like.models import forward
from sharktank_like.models.forward import ROUTED, ROUTER, SHARED
from sharktank_like.models.nodes import (
    ExpertsNode,
    LinearNode,
    Node,
    NormNode,
    RouterNode,
    SharedInput,
)
from sharktank_like.models.positions import Rotary
from sharktank_like.models.scope import Scope
from sharktank_like.models.step import Step
from sharktank_like.ops.attention import Temperature
from sharktank_like.ops.experts import Weighting
from sharktank_like.ops.paging import PageGeometry
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.support.arguments import check_fields
from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import (
    MOST_EXPERTS,
    MOST_HEAD_CHANNELS,
    MOST_HEADS,
    require_at_most,
)
from sharktank_like.types.theta import Theta

__all__ = ["Attention", "Block", "FeedForward", "Mixture", "MoE", "Norm", "Residual", "Rotary"]

Residual = Literal["sequential", "from_norm", "parallel", "parallel_one_norm"]
"""`from_norm` is sequential, but adds each update to the norm's result instead of its input.

In the parallel forms, the feed-forward layer does not see attention's update.
"""


@dataclass(frozen=True)
class Norm:
    epsilon: float = 1e-5
    centred: bool = False
    """Whether the mean is taken off first, which makes this a layer norm."""

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step, name: str) -> torch.Tensor:
        return Scope(theta, step).norm(x, self, name)


@dataclass(frozen=True)
class Attention:
    """The fields from `scale` on are as in `ops.paged_attention`."""

    head_count: int
    kv_head_count: int
    head_dim: int
    rotary: Rotary | None = Rotary()  # noqa: RUF009 (it is frozen)
    qk_norm: Norm | None = None
    """On each head of the queries and keys, before rotary."""
    scale: float | None = None
    """By default, one over the root of `head_dim`."""
    window: int | None = None
    chunk: int | None = None
    slopes: tuple[float, ...] | None = None
    temperature: Temperature | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if min(self.head_count, self.kv_head_count) < 1 or self.head_count % self.kv_head_count:
            raise InputError(
                f"{self.head_count} attention heads cannot share {self.kv_head_count} KV heads"
            )
        require_at_most(self.head_count, MOST_HEADS, "the number of attention heads")
        require_at_most(self.head_dim, MOST_HEAD_CHANNELS, "the size of a head")
        for name in ("head_dim", "window", "chunk"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise InputError(f"attention's {name} must be at least 1, not {size}")
        if self.slopes is not None and len(self.slopes) != self.head_count:
            raise InputError(f"{len(self.slopes)} ALiBi slopes do not fit {self.head_count} heads")
        if self.rotary is not None:
            self.rotary.check(self.head_dim)

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step) -> torch.Tensor:
        return forward.attention(self, x, Scope(theta, step))

    def nodes(self, width: int) -> dict[str, Node]:
        queries, keys = self.head_count * self.head_dim, self.kv_head_count * self.head_dim
        norms = ("attn_q_norm", "attn_k_norm") if self.qk_norm else ()
        return {
            "attn_q": LinearNode(queries, width),
            "attn_k": LinearNode(keys, width, cached_heads=self.kv_head_count),
            "attn_v": LinearNode(keys, width, cached_heads=self.kv_head_count),
            **dict.fromkeys(norms, NormNode(self.head_dim)),
            "attn_output": LinearNode(width, queries),
        }

    def inputs(self, tap: str, producer: str | None) -> list[SharedInput]:
        return [
            SharedInput(tap, ("attn_q", "attn_k", "attn_v"), producer),
            SharedInput("attention", ("attn_output",), "attn_v"),
        ]

    def page_geometry(self, layer_count: int, stride: int) -> PageGeometry:
        return PageGeometry(layer_count, self.kv_head_count, self.head_dim, stride)


@dataclass(frozen=True)
class FeedForward:
    """A `suffix` goes on every name, for a layer that is an expert."""

    hidden_width: int
    activation: Activation = "silu"
    gated: bool = True
    """`activation(gate) * up`, or else `activation(up)`."""

    def __post_init__(self) -> None:
        check_fields(self)

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step, suffix: str = "") -> torch.Tensor:
        return forward.feed_forward(self, x, Scope(theta, step), suffix)

    def nodes(self, width: int, suffix: str = "") -> dict[str, LinearNode]:
        return {
            **dict.fromkeys(self.up_nodes(suffix), LinearNode(self.hidden_width, width)),
            f"ffn_down{suffix}": LinearNode(width, self.hidden_width),
        }

    def inputs(self, tap: str, producer: str | None, suffix: str = "") -> list[SharedInput]:
        up = f"ffn_up{suffix}" if self.gated else None
        return [
            SharedInput(tap, self.up_nodes(suffix), producer),
            SharedInput(f"ffn_hidden{suffix}", (f"ffn_down{suffix}",), up),
        ]

    def up_nodes(self, suffix: str) -> tuple[str, ...]:
        return (f"ffn_gate{suffix}", f"ffn_up{suffix}") if self.gated else (f"ffn_up{suffix}",)


@dataclass(frozen=True)
class MoE:
    """A mixture of experts: a router picks `chosen_count` of them for each token."""

    expert: FeedForward
    expert_count: int
    chosen_count: int
    weighting: Weighting = "softmax_of_chosen"
    weighs_inputs: bool = False
    """Whether the router's weights multiply the experts' inputs instead of their outputs."""
    shared: FeedForward | None = None
    """An expert that every token goes through."""

    def __post_init__(self) -> None:
        require_at_most(self.expert_count, MOST_EXPERTS, "the number of experts")
        if not 1 <= self.chosen_count <= self.expert_count:
            raise InputError(
                f"a token cannot choose {self.chosen_count} of {self.expert_count} experts"
            )

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step) -> torch.Tensor:
        return forward.moe(self, x, Scope(theta, step))

    def route(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and numbers of each token's experts, from what the router's tap saw."""
        return ops.route(logits, self.chosen_count, self.weighting)

    def nodes(self, width: int) -> dict[str, Node]:
        stacks = {
            name: ExpertsNode(self.expert_count, node.outputs, node.inputs)
            for name, node in self.expert.nodes(width, ROUTED).items()
        }
        shared = self.shared.nodes(width, SHARED) if self.shared else {}
        return {ROUTER: RouterNode(self.expert_count, width), **stacks, **shared}

    def inputs(self, tap: str, producer: str | None) -> list[SharedInput]:
        return [
            SharedInput(tap, (ROUTER,), producer),
            *self.expert.inputs("ffn_spread", producer, ROUTED),
            *(self.shared.inputs(tap, producer, SHARED) if self.shared else ()),
        ]


Mixture = MoE  # its name in release 0.1


@dataclass(frozen=True)
class Block:
    attention: Attention
    feed_forward: FeedForward | MoE
    norm: Norm = Norm()
    residual: Residual = "sequential"

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step) -> torch.Tensor:
        return forward.block(self, x, Scope(theta, step))

    def nodes(self, width: int) -> dict[str, Node]:
        return {
            "attn_norm": NormNode(width),
            **self.attention.nodes(width),
            self._second_norm: NormNode(width),
            **self.feed_forward.nodes(width),
        }

    def inputs(self) -> list[SharedInput]:
        """One for each tap that linear nodes read, in the order in which the block runs."""
        by_tap: dict[str, SharedInput] = {}
        for layer, norm in ((self.attention, "attn_norm"), (self.feed_forward, self._second_norm)):
            # Rescaling a norm that feeds the residual stream would change the stream too.
            for new in layer.inputs(norm, None if self.residual == "from_norm" else norm):
                earlier = by_tap[new.tap].readers if new.tap in by_tap else ()
                by_tap[new.tap] = replace(new, readers=earlier + new.readers)
        return list(by_tap.values())

    def page_geometry(self, layer_count: int, stride: int) -> PageGeometry:
        return self.attention.page_geometry(layer_count, stride)

    @property
    def _second_norm(self) -> str:
        return "attn_norm" if self.residual == "parallel_one_norm" else "ffn_norm"
