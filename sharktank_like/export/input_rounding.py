"""Lets integer weights take integer products, by rounding their inputs as llama.cpp does.

This changes the mathematics a little, so the manifest lists the nodes, and validation gives its
reference the same quantizers.
"""

from collections.abc import Iterable, Sequence

from sharktank_like.models.decoder import Model
from sharktank_like.ops.kernels.cpu.integers import has_integer_product
from sharktank_like.ops.registry import Target
from sharktank_like.sharding.ranks import Rank
from sharktank_like.types.quantizers import BlockQuantizer
from sharktank_like.types.tensors import InferenceTensor
from sharktank_like.types.theta import Theta


def choose_nodes(model: Model, ranks: Sequence[Rank], target: Target) -> tuple[str, ...]:
    """Those with no quantizer of their own, and no run that a cut between ranks divides."""
    chosen = []
    for name, node in model.decoder.nodes().items():
        if "q_input" not in node.slots() or f"{name}.q_input" in model.theta:
            continue
        whole = _weight(model.theta, name)
        widths = [_weight(rank.theta, name).shape[-1] for rank in ranks[:-1]]
        runs_are_whole = all(w == whole.shape[-1] or w % BlockQuantizer.LENGTH == 0 for w in widths)
        if runs_are_whole and has_integer_product(target, whole):
            chosen.append(name)
    return tuple(chosen)


def with_rounded_inputs(theta: Theta, nodes: Iterable[str]) -> Theta:
    return Theta({f"{node}.q_input": BlockQuantizer() for node in nodes} | theta.flatten())


def _weight(theta: Theta, node: str) -> InferenceTensor:
    return theta.optional_tensor(node, "weight") or theta.tensor("token_embd.weight")
