"""Rescales a subgraph's channels without changing what it computes.

A factor that multiplies a weight's column has to divide its input. The node that produces the
input takes that over where it can, for free; elsewhere the reader gets a `premul_input`.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from sharktank_like.models.nodes import ExpertsNode, NormNode, RouterNode, SharedInput
from sharktank_like.quantization.balancing import find_factors
from sharktank_like.quantization.observing import Observer
from sharktank_like.quantization.selection import Plan
from sharktank_like.quantization.subgraphs import Subgraph, Tensors


@dataclass
class Rescaling:
    """Factors by node, each [channels], or [experts, channels] where experts have their own."""

    of_inputs: Tensors = field(default_factory=dict)
    of_outputs: Tensors = field(default_factory=dict)
    unfolded: list[str] = field(default_factory=list)

    def changes(self, tensors: Tensors) -> Tensors:
        """The tensors that it changes or adds."""
        changed = {
            f"{node}.weight": tensors[f"{node}.weight"] * factors[..., None, :]
            for node, factors in self.of_inputs.items()
        }
        for node, factors in self.of_outputs.items():
            for name in (name for name in (f"{node}.weight", f"{node}.bias") if name in tensors):
                tensor = changed.get(name, tensors[name])
                is_vector = tensor.dim() == factors.dim()
                changed[name] = tensor / (factors if is_vector else factors[..., None])
        return changed | {f"{n}.premul_input": 1 / self.of_inputs[n] for n in self.unfolded}


def find_rescaling(
    subgraph: Subgraph,
    plan: Plan,
    tensors: Tensors,
    observer: Observer,
    fixed_outputs: Collection[str],
) -> Rescaling:
    """`fixed_outputs` names nodes whose results something else depends on, such as a q_cache."""
    rescaling = Rescaling()
    for group in _rescaled_together(subgraph.inputs):
        producer = group[0].producer
        readers = [reader for shared in group for reader in shared.readers]
        routers = [reader for reader in readers if isinstance(subgraph.nodes[reader], RouterNode)]
        methods = {r: plan[r].balancing for r in readers if r in plan and plan[r].balancing}
        for method in dict.fromkeys(methods.values()):
            balanced = [reader for reader in methods if methods[reader] == method]
            shared = next(shared for shared in group if balanced[0] in shared.readers)
            observed, scheme = observer.inputs[shared.tap], plan[balanced[0]]
            weights = [tensors[f"{reader}.weight"] for reader in balanced]
            by_reader = dict(zip(balanced, weights, strict=True))
            channels = torch.arange(weights[0].shape[-1], device=weights[0].device)
            if (
                producer is None
                or producer in fixed_outputs
                or not _can_change(producer, subgraph, plan)
                or len(balanced) + len(routers) < len(readers)
            ):
                if balanced := [reader for reader in balanced if plan[reader].premultiplies]:
                    factors = find_factors(weights, observed.overall, scheme, channels)
                    factors = observer.tuned(factors, by_reader, channels)
                    rescaling.of_inputs |= dict.fromkeys(balanced, factors)
                    rescaling.unfolded += balanced
                continue

            origins = subgraph.origins(shared, len(channels)).to(channels.device)
            if isinstance(subgraph.nodes[producer], ExpertsNode):
                experts = zip(observed.by_expert, *weights, strict=True)
                factors = torch.stack([find_factors(w, s, scheme, origins) for s, *w in experts])
            else:
                factors = find_factors(weights, observed.overall, scheme, origins)
                factors = observer.tuned(factors, by_reader, origins)
            firsts = origins.argsort(stable=True).view(int(origins.max()) + 1, -1)[:, 0]
            rescaling.of_outputs[producer] = factors[..., firsts]
            rescaling.of_inputs |= dict.fromkeys(readers, factors[..., firsts[origins]])
    return rescaling


def _rescaled_together(inputs: list[SharedInput]) -> list[list[SharedInput]]:
    groups = defaultdict(list)
    for shared in inputs:
        groups[shared.producer or shared.tap].append(shared)
    return list(groups.values())


def _can_change(producer: str, subgraph: Subgraph, plan: Plan) -> bool:
    """An excluded layer stays as it is, and factors on its rows would cost a scale per tensor."""
    if isinstance(subgraph.nodes[producer], NormNode):
        return True
    return producer in plan and plan[producer].weights_per_channel
