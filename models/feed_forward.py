"""The options of feed-forward layers, dense or of experts, and what they expect of a Theta."""

from dataclasses import dataclass

import torch

from sharktank_like import ops
from sharktank_like.models import forward
from sharktank_like.models.forward import ROUTED, ROUTER, SHARED, SHARED_GATE
from sharktank_like.models.nodes import (
    ExpertsNode,
    LinearNode,
    Node,
    NormNode,
    ParameterNode,
    RouterNode,
    SharedInput,
)
from sharktank_like.models.norms import Norm
from sharktank_like.models.scope import Scope
from sharktank_like.models.step import Step
from sharktank_like.ops.experts import Groups, Weighting
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.support.arguments import check_fields
from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import MOST_EXPERTS, require_at_most
from sharktank_like.support.records import added
from sharktank_like.types.tensors import InferenceTensor
from sharktank_like.types.theta import Theta

_OWN_NORMS = (
    "ffn_norm_inp",
    *(f"ffn_{norm}{part}" for part in (ROUTED, SHARED) for norm in ("norm", "post_norm")),
)


@dataclass(frozen=True)
class Clamp:
    """As in `ops.clamped_swiglu`."""

    steepness: float
    limit: float


@dataclass(frozen=True)
class FeedForward:
    """A `suffix` goes on every name, for a layer that is an expert."""

    hidden_width: int
    activation: Activation = "silu"
    gated: bool = True
    """`activation(gate) * up`, or else `activation(up)`."""
    clamp: Clamp | None = added(None)

    def __post_init__(self) -> None:
        check_fields(self)
        if self.clamp and (self.activation, self.gated) != ("silu", True):
            raise InputError("only a gated SiLU can be clamped")

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step, suffix: str = "") -> torch.Tensor:
        return forward.feed_forward(self, x, Scope(theta, step), suffix)

    def nodes(self, width: int, suffix: str = "") -> dict[str, LinearNode]:
        return {
            **dict.fromkeys(self.up_nodes(suffix), LinearNode(self.hidden_width, width)),
            f"ffn_down{suffix}": LinearNode(width, self.hidden_width),
        }

    def inputs(self, tap: str, producer: str | None, suffix: str = "") -> list[SharedInput]:
        up = f"ffn_up{suffix}" if self.gated and not self.clamp else None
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
    gates_shared: bool = added(False)
    """Whether the sigmoid of one more logit weighs the shared expert."""
    biased_choice: bool = added(False)
    """Whether experts are ranked by their sigmoid plus a learned bias, which weights leave out."""
    groups: Groups | None = added(None)
    weight_factor: float = added(1.0)
    scales_experts: bool = added(False)
    """Whether a learned factor for each expert multiplies its weight."""
    own_norms: Norm | None = added(None)
    """In place of the block's: before the router, and around the routed and the shared experts."""
    held: tuple[int, ...] | None = added(None)
    """Set by sharding: the first of the experts that one rank has, and their number."""

    def __post_init__(self) -> None:
        require_at_most(self.expert_count, MOST_EXPERTS, "the number of experts")
        eligible = self.groups.eligible(self.expert_count) if self.groups else self.expert_count
        if not 1 <= self.chosen_count <= eligible:
            raise InputError(f"a token cannot choose {self.chosen_count} of {eligible} experts")
        if (self.gates_shared or self.own_norms) and not self.shared:
            raise InputError("gates_shared and own_norms need a shared expert")

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step) -> torch.Tensor:
        return forward.moe(self, x, Scope(theta, step))

    def route(
        self,
        logits: torch.Tensor,
        scores: torch.Tensor | None = None,
        scales: InferenceTensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and numbers of each token's experts, from what the router's taps saw."""
        if self.groups:
            scores = ops.limit_groups(logits if scores is None else scores, self.groups)
        options = self.chosen_count, self.weighting, scores, self.weight_factor, scales
        return ops.route(logits, *options)

    def nodes(self, width: int) -> dict[str, Node]:
        nodes: dict[str, Node] = {ROUTER: RouterNode(self.expert_count, width)}
        if self.biased_choice:
            nodes["ffn_score_bias"] = ParameterNode((self.expert_count,))
        if self.scales_experts:
            nodes["ffn_expert_scale"] = ParameterNode((self.expert_count,))
        for name, node in self.expert.nodes(width, ROUTED).items():
            nodes[name] = ExpertsNode(self.expert_count, node.outputs, node.inputs)
        nodes |= self.shared.nodes(width, SHARED) if self.shared else {}
        if self.gates_shared:
            nodes[SHARED_GATE] = RouterNode(1, width)
        return nodes | dict.fromkeys(_OWN_NORMS if self.own_norms else (), NormNode(width))

    def inputs(self, tap: str, producer: str | None) -> list[SharedInput]:
        def source(suffix: str) -> tuple[str, str | None]:
            return (f"ffn_norm{suffix}",) * 2 if self.own_norms else (tap, producer)

        (router, its_producer), (shared, theirs) = source("_inp"), source(SHARED)
        return [
            SharedInput(router, (ROUTER,), its_producer),
            *self.expert.inputs("ffn_spread", source(ROUTED)[1], ROUTED),
            *(self.shared.inputs(shared, theirs, SHARED) if self.shared else ()),
            *([SharedInput(shared, (SHARED_GATE,), theirs)] if self.gates_shared else ()),
        ]
