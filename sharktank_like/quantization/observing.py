"""Gathers, from a subgraph's taps, what its schemes need to know."""

from dataclasses import dataclass, replace

import torch

from sharktank_like.bundle.scheme_catalog import INT8, Scheme
from sharktank_like.models.forward import ROUTER, SCORES
from sharktank_like.models.nodes import ExpertsNode, LinearNode, Node
from sharktank_like.quantization.fisher import Guidance
from sharktank_like.quantization.selection import Plan
from sharktank_like.quantization.smoothing import NoiseCost, tuned_factors
from sharktank_like.quantization.statistics import Reservoir, Statistics
from sharktank_like.quantization.subgraphs import Subgraph, Tensors

_TOKENS_FOR_FACTORS = 4096
_ON_THE_WAY_TO_THE_CACHE = {
    "attn_k": ("attn_k", "attn_k_norm", "rotary_k"),
    "attn_v": ("attn_v", "attn_v_norm"),
}


@dataclass(frozen=True)
class Observed:
    """What one input was like."""

    overall: Statistics
    by_expert: list[Statistics]
    """Empty unless experts read it."""


class Observer:
    def __init__(
        self, subgraph: Subgraph, plan: Plan, device: torch.device, guidance: Guidance | None = None
    ) -> None:
        """With `guidance`, each node weighs the tokens by their importance to itself."""
        self._subgraph, self._guidance = subgraph, guidance
        self._weighted: dict[str, Reservoir] = {}
        self.inputs: dict[str, Observed] = {}
        self._guided: dict[str, tuple[str, Observed]] = {}
        for shared in subgraph.inputs:
            if not (schemes := {r: plan[r] for r in shared.readers if r in plan}):
                continue
            node, common = subgraph.nodes[next(iter(schemes))], list(schemes.values())
            if guidance is not None:
                own = {r: _unobserved(node, [schemes[r]], device) for r in schemes}
                self._guided |= {reader: (shared.tap, own[reader]) for reader in own}
                if isinstance(node, LinearNode) and all(map(_has_tuned_factors, common)):
                    self._weighted |= {
                        r: Reservoir(_TOKENS_FOR_FACTORS, node.inputs, device) for r in own
                    }
                common = [replace(scheme, compensates=False) for scheme in common]
            self.inputs[shared.tap] = _unobserved(node, common, device)
        self.cached_amax: Tensors = {}
        """Per channel, for the nodes whose results go into the KV cache."""

    def input_of(self, node: str, tap: str) -> Observed:
        return self._guided[node][1] if self._guided else self.inputs[tap]

    def fishers_of(self, node: str, factors: torch.Tensor | None = None) -> list[torch.Tensor]:
        name = self._subgraph.prefix + node
        return self._guidance.fishers(name, factors) if self._guidance else []

    def tuned(self, factors: torch.Tensor, weights: Tensors, origins: torch.Tensor) -> torch.Tensor:
        """Better factors for the nodes that have these weights, where guidance can tell."""
        if not weights.keys() <= self._weighted.keys():
            return factors
        costs = [
            NoiseCost(weights[n], self._weighted[n].tokens, self.fishers_of(n)) for n in weights
        ]
        return tuned_factors(costs, factors, origins)

    def add(self, sample: int, taps: Tensors, float_taps: Tensors) -> None:
        """As the model that is being made saw it, and as the float model did."""
        for tap, observed in self.inputs.items():
            self._add_to(observed, tap, taps, float_taps, None)
        for node, (tap, observed) in self._guided.items():
            assert self._guidance is not None
            importance = self._guidance.importance(self._subgraph.prefix + node, sample)
            self._add_to(observed, tap, taps, float_taps, importance)
            if node in self._weighted:
                self._weighted[node].add(taps[tap][0] * importance[:, None])
        for node, path in _ON_THE_WAY_TO_THE_CACHE.items():
            if present := [tap for tap in path if tap in taps]:
                amax = taps[present[-1]].abs().amax((0, 1))
                self.cached_amax[node] = amax.maximum(self.cached_amax.get(node, amax))

    def _add_to(
        self,
        observed: Observed,
        tap: str,
        taps: Tensors,
        float_taps: Tensors,
        importance: torch.Tensor | None,
    ) -> None:
        x, in_float_model = taps[tap].flatten(0, -2), float_taps[tap].flatten(0, -2)
        observed.overall.add(x, in_float_model, importance)
        if not observed.by_expert:
            return
        experts = self._experts(taps)
        comparable = in_float_model.where((experts == self._experts(float_taps))[:, None], x)
        for expert, statistics in enumerate(observed.by_expert):
            own = experts == expert
            statistics.add(x[own], comparable[own], None if importance is None else importance[own])

    def _experts(self, taps: Tensors) -> torch.Tensor:
        assert self._subgraph.moe is not None
        return self._subgraph.moe.route(taps[ROUTER], taps.get(SCORES))[1].flatten()


def _has_tuned_factors(scheme: Scheme) -> bool:
    return scheme.codes == INT8 and scheme.inputs == "token"


def _unobserved(node: Node, schemes: list[Scheme], device: torch.device) -> Observed:
    assert isinstance(node, LinearNode | ExpertsNode)
    gram = any(scheme.needs_gram for scheme in schemes)
    drift = any(scheme.compensates for scheme in schemes)
    if isinstance(node, LinearNode):
        return Observed(Statistics(node.inputs, device, gram=gram, drift=drift), [])
    scored = any(scheme.balances_by_gram for scheme in schemes)
    return Observed(
        Statistics(node.inputs, device, gram=scored, drift=False),
        [Statistics(node.inputs, device, gram=gram, drift=drift) for _ in range(node.count)],
    )
