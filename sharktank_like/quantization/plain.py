"""Readies a model's nodes for a plan, and applies one that needs no calibration."""

from sharktank_like.models.decoder import Model
from sharktank_like.quantization.report import QuantizationReport
from sharktank_like.quantization.rounding import rounded_node
from sharktank_like.quantization.selection import Plan, peers_of
from sharktank_like.quantization.subgraphs import subgraphs_of
from sharktank_like.support.reporting import notice
from sharktank_like.types.tensors import PrimitiveTensor
from sharktank_like.types.theta import Theta


def cleared_for(plan: Plan, theta: Theta) -> Theta:
    """Gives each planned node a weight of its own, and no quantizer on its input."""
    leaves = theta.flatten()
    again = 0
    for node in plan:
        weight = leaves.get(f"{node}.weight") or leaves["token_embd.weight"]  # this unties a head
        leaves[f"{node}.weight"], quantizer = weight, leaves.pop(f"{node}.q_input", None)
        again += quantizer is not None or not isinstance(weight, PrimitiveTensor)
    if again:
        notice(f"{again} layers were quantized already, and are rounded again")
    return Theta(leaves)


def round_on_demand(model: Model, plan: Plan, report: QuantizationReport) -> Theta:
    leaves, readers = model.theta.flatten(), dict[str, list[str]]()
    for subgraph in subgraphs_of(model.decoder):
        for shared in subgraph.inputs:
            nodes = [subgraph.prefix + reader for reader in shared.readers]
            readers |= dict.fromkeys(nodes, nodes)
    for node, scheme in plan.items():
        weight = report.unmeasured[node] = leaves[f"{node}.weight"]
        others = peers_of(node, readers.get(node, ()), plan)
        peers = [model.theta.tensor(other, "weight") for other in others]
        for key, leaf in rounded_node({"weight": weight}, scheme, peers).items():
            leaves[f"{node}.{key}"] = leaf
    return Theta(leaves)
