"""Runs a graph in eager torch."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from sharktank_like.export.graphs.nodes import SYMBOLIC, expression_of, inputs_of, outputs_of
from sharktank_like.export.graphs.sizes import as_number, solve

Watch = Callable[[Node, Any], Any]
"""Sees each node's value, and returns the one to go on with."""


@torch.no_grad()
def evaluate(
    graph: Graph, tensors: Sequence[torch.Tensor], watch: Watch = lambda node, value: value
) -> list[torch.Tensor]:
    values: dict[Node, Any] = dict(zip(inputs_of(graph), tensors, strict=True))
    sizes, reads = solve(inputs_of(graph), (x.shape for x in tensors)), Counter[Node]()

    def value_of(item: Any) -> Any:
        if isinstance(item, SYMBOLIC):
            return as_number(expression_of(item), sizes)
        return values[item] if isinstance(item, Node) else item

    for node in (node for node in graph.nodes if node.op == "call_function"):
        args, kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), value_of)
        values[node] = watch(node, node.target(*args, **kwargs))
        reads.update(node.all_input_nodes)
        for source in node.all_input_nodes:
            if reads[source] == len(source.users):
                del values[source]
    return [values[node] for node in outputs_of(graph) if isinstance(node, Node)]
