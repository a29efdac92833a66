"""Gathers, from a subgraph's taps, what its schemes need to know."""

from dataclasses import dataclass

import torch

from sharktank_like.models.forward import ROUTER, SCORES
from sharktank_like.models.nodes import ExpertsNode, LinearNode, SharedInput
from sharktank_like.quantization.selection import Plan
from sharktank_like.quantization.statistics import Statistics
from sharktank_like.quantization.subgraphs import Subgraph, Tensors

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
    def __init__(self, subgraph: Subgraph, plan: Plan, device: torch.device) -> None:
        self._subgraph = subgraph
        self.inputs = {
            shared.tap: _unobserved(subgraph, shared, plan, device)
            for shared in subgraph.inputs
            if any(reader in plan for reader in shared.readers)
        }
        self.cached_amax: Tensors = {}
        """Per channel, for the nodes whose results go into the KV cache."""

    def add(self, taps: Tensors, float_taps: Tensors) -> None:
        """One sample, as the model that is being made saw it and as the float model did."""
        for tap, observed in self.inputs.items():
            x, in_float_model = taps[tap].flatten(0, -2), float_taps[tap].flatten(0, -2)
            observed.overall.add(x, in_float_model)
            if not observed.by_expert:
                continue
            experts = self._experts(taps)
            comparable = in_float_model.where((experts == self._experts(float_taps))[:, None], x)
            for expert, statistics in enumerate(observed.by_expert):
                statistics.add(x[experts == expert], comparable[experts == expert])
        for node, path in _ON_THE_WAY_TO_THE_CACHE.items():
            if present := [tap for tap in path if tap in taps]:
                amax = taps[present[-1]].abs().amax((0, 1))
                self.cached_amax[node] = amax.maximum(self.cached_amax.get(node, amax))

    def _experts(self, taps: Tensors) -> torch.Tensor:
        assert self._subgraph.moe is not None
        return self._subgraph.moe.route(taps[ROUTER], taps.get(SCORES))[1].flatten()


def _unobserved(
    subgraph: Subgraph, shared: SharedInput, plan: Plan, device: torch.device
) -> Observed:
    readers = [reader for reader in shared.readers if reader in plan]
    node, schemes = subgraph.nodes[readers[0]], [plan[reader] for reader in readers]
    assert isinstance(node, LinearNode | ExpertsNode)
    gram = any(scheme.needs_gram for scheme in schemes)
    drift = any(scheme.compensates for scheme in schemes)
    if isinstance(node, LinearNode):
        return Observed(Statistics(node.inputs, device, gram=gram, drift=drift), [])
    scored = any(scheme.balancing == "awq" for scheme in schemes)
    return Observed(
        Statistics(node.inputs, device, gram=scored, drift=False),
        [Statistics(node.inputs, device, gram=gram, drift=drift) for _ in range(node.count)],
    )
