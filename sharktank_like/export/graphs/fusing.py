"""Joins the linear layers that read one input, such as Q, K and V, into one product."""

from typing import Any

from torch.fx import Graph, Node

from sharktank_like import ops
from sharktank_like.export.graphs.nodes import calls, insert_call, substitute_call, value_of


def fuse_products(graph: Graph) -> None:
    groups: dict[Node, list[list[tuple[Node, dict[str, Any]]]]] = {}
    for node, given in calls(graph, ops.fused_linear):
        siblings = groups.setdefault(given["x"], [])
        group = next((group for group in siblings if _fuses(group[0][1], given)), None)
        if group is None:
            siblings.append([(node, given)])
        else:
            group.append((node, given))
    for group in (group for siblings in groups.values() for group in siblings if len(group) > 1):
        first, values = group[0][0], [value for node, _ in group for value in value_of(node)]
        # An earlier group's results may have taken the place of the input.
        arguments = first.target.arguments(first.args)  # type: ignore[union-attr]
        for key in ("weights", "biases"):
            arguments[key] = [leaf for _, given in group for leaf in given[key]]
        results = insert_call(first, ops.fused_linear, values, **arguments)
        for node, given in group:
            substitute_call(node, results)
            results = results[len(given["weights"]) :]


def _fuses(first: dict[str, Any], other: dict[str, Any]) -> bool:
    quantizer = first["quantizer"]
    is_rounded_alike = (
        quantizer.rounds_like(other["quantizer"]) if quantizer else not other["quantizer"]
    )
    is_stored_alike = first["weights"][0].storage == other["weights"][0].storage
    return (
        is_rounded_alike
        and is_stored_alike
        and all(first[k] is other[k] for k in ("amax", "dtype"))
    )
