"""Cuts a graph into our calls and the regions of torch ops between them."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from sharktank_like.export.graphs.nodes import (
    SYMBOLIC,
    Stored,
    expression_of,
    is_ours,
    is_result,
    shape_of,
    value_of,
)
from sharktank_like.export.graphs.simplifying import is_view


@dataclass
class Region:
    nodes: list[Node] = field(default_factory=list)

    @property
    def inputs(self) -> list[Node]:
        own = set(self.nodes)
        read = (source for node in self.nodes for source in node.all_input_nodes)
        return [source for source in dict.fromkeys(read) if source not in own]

    @property
    def outputs(self) -> list[Node]:
        own = set(self.nodes)
        return [node for node in self.nodes if not own.issuperset(node.users)]

    @property
    def scalars(self) -> dict[Any, Any]:
        """The symbolic numbers that it needs and that are no input's size, by their expression."""
        sizes = {size for node in self.inputs for size in shape_of(node)}
        items = pytree.tree_leaves([(node.args, node.kwargs) for node in self.nodes])
        found = {expression_of(item): item for item in items if isinstance(item, SYMBOLIC)}
        return {e: item for e, item in found.items() if e not in sizes and not isinstance(e, int)}

    def digest(self) -> str:
        """Equal for regions that compute the same from their inputs."""
        numbers = {node: number for number, node in enumerate([*self.inputs, *self.nodes])}

        def describe(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                return str(item.dtype), [str(expression_of(size)) for size in item.shape]
            if isinstance(item, Node):
                return "node", numbers[item]
            return ("size", str(expression_of(item))) if isinstance(item, SYMBOLIC) else item

        steps = [(str(n.target), n.args, n.kwargs, n.meta["place"]) for n in self.nodes]
        parts = [[value_of(node) for node in numbers], steps, self.outputs]
        return hashlib.sha256(repr(pytree.tree_map(describe, parts)).encode()).hexdigest()[:12]


def schedule(graph: Graph) -> list[Region | Node]:
    """A region computes for one submodule, so that validation can tell which one differs."""
    steps: list[Region | Node] = []
    regions: dict[Node, Region] = {}
    module = None
    for node in graph.nodes:
        if node.op != "call_function" or isinstance(node.target, Stored):
            continue
        if is_ours(node):
            steps.append(node)
            continue
        if not is_result(node):
            is_elsewhere = not is_view(node) and module not in (None, node.meta["module"])
            if is_elsewhere or not steps or not isinstance(steps[-1], Region):
                steps.append(Region())
                module = None
            module = module if is_view(node) else node.meta["module"]
        region = regions[node.all_input_nodes[0]] if is_result(node) else steps[-1]
        assert isinstance(region, Region)
        regions[node] = region
        region.nodes.append(node)
    return steps
