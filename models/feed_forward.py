"""The feed-forward layers: a dense one, and a mixture of experts."""

from dataclasses import dataclass

import torch

from sharktank_like import ops
from sharktank_like.models.linear import project, project_and_mix, project_and_sum
from sharktank_like.models.nodes import ExpertsNode, LinearNode, Node, RouterNode, SharedInput
from sharktank_like.models.step import Step
from sharktank_like.ops.experts import Weighting
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.support.arguments import check_fields
from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import MOST_EXPERTS, require_at_most
from sharktank_like.types.theta import Theta

ROUTER = "ffn_gate_inp"
_ROUTED, _SHARED = "_exps", "_shexp"


@dataclass(frozen=True)
class FeedForward:
    """A `suffix` goes on every name, for a layer that is part of a mixture."""

    hidden_width: int
    activation: Activation = "silu"
    gated: bool = True
    """`activation(gate) * up`, or else `activation(up)`."""

    def __post_init__(self) -> None:
        check_fields(self)

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step, suffix: str = "") -> torch.Tensor:
        return project_and_sum(
            self.hidden(x, theta, step, suffix), theta, step, f"ffn_down{suffix}"
        )

    def hidden(
        self,
        x: torch.Tensor,
        theta: Theta,
        step: Step,
        suffix: str,
        experts: torch.Tensor | None = None,
    ) -> torch.Tensor:
        parts = project(x, theta, step, *self._widening(suffix), experts=experts)
        hidden = ops.activate(parts[0], parts[1] if self.gated else None, self.activation)
        return step.tap(f"ffn_hidden{suffix}", hidden)

    def nodes(self, width: int, suffix: str = "") -> dict[str, LinearNode]:
        return {
            **dict.fromkeys(self._widening(suffix), LinearNode(self.hidden_width, width)),
            f"ffn_down{suffix}": LinearNode(width, self.hidden_width),
        }

    def inputs(self, tap: str, producer: str | None, suffix: str = "") -> list[SharedInput]:
        up = f"ffn_up{suffix}" if self.gated else None
        return [
            SharedInput(tap, self._widening(suffix), producer),
            SharedInput(f"ffn_hidden{suffix}", (f"ffn_down{suffix}",), up),
        ]

    def _widening(self, suffix: str) -> tuple[str, ...]:
        return (f"ffn_gate{suffix}", f"ffn_up{suffix}") if self.gated else (f"ffn_up{suffix}",)


@dataclass(frozen=True)
class MoE:
    """A router picks `chosen_count` of the experts for each token."""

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
        # The logits stay in f32: rounded, close ones would tie.
        (logits,) = ops.fused_linear(
            x, [theta.tensor(ROUTER, "weight")], [None], dtype=torch.float32
        )
        weights, experts = self.route(step.tap(ROUTER, logits))
        weights = step.tap("ffn_weights", weights)
        before, after = (weights, None) if self.weighs_inputs else (None, weights)
        copies = step.tap("ffn_spread", ops.spread(x, self.chosen_count, before))
        hidden = self.expert.hidden(copies, theta, step, _ROUTED, experts)
        routed = project_and_mix(hidden, theta, step, f"ffn_down{_ROUTED}", experts, after)
        if self.shared is None:
            return routed
        return step.tap("ffn_mixture", ops.add(routed, self.shared(x, theta, step, _SHARED)))

    def route(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and numbers of each token's experts, from what the router's tap saw."""
        return ops.route(logits, self.chosen_count, self.weighting)

    def nodes(self, width: int) -> dict[str, Node]:
        stacks = {
            name: ExpertsNode(self.expert_count, node.outputs, node.inputs)
            for name, node in self.expert.nodes(width, _ROUTED).items()
        }
        shared = self.shared.nodes(width, _SHARED) if self.shared else {}
        return {ROUTER: RouterNode(self.expert_count, width), **stacks, **shared}

    def inputs(self, tap: str, producer: str | None) -> list[SharedInput]:
        return [
            SharedInput(tap, (ROUTER,), producer),
            *self.expert.inputs("ffn_spread", producer, _ROUTED),
            *(self.shared.inputs(tap, producer, _SHARED) if self.shared else ()),
        ]
