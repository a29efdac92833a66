"""Takes out copies, changes of layout that undo each other, and work that is done twice."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from sharktank_like.export.graphs.nodes import (
    SYMBOLIC,
    Call,
    Stored,
    arguments_of,
    expression_of,
    is_result,
    remove_unused,
    shape_of,
    value_of,
)

aten = torch.ops.aten

RESHAPE, PERMUTE = aten.reshape.default, aten.permute.default
_RESHAPES = (aten.view.default, aten._unsafe_view.default, RESHAPE)
_COPIES = (aten.clone, aten.alias, aten.detach, aten.lift_fresh_copy, aten._to_copy)
_PARTS = (aten.slice, aten.expand, aten.reshape)
_VIEWS = (*_PARTS, aten.permute, aten.select, aten.squeeze, aten.unsqueeze)
_SPLITS = (aten.split, aten.split_with_sizes, aten.unbind, aten.chunk)


def is_view(node: Node) -> bool:
    """Whether it only picks and orders the elements of its first argument."""
    if is_result(node):
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "overloadpacket", None) in (*_VIEWS, *_SPLITS)


def simplify(graph: Graph) -> None:
    seen: dict[Hashable, Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function" or isinstance(node.target, Call):
            continue
        _merge_layouts(node)
        same = node.all_input_nodes[0] if _changes_nothing(node) else None
        same = same or seen.setdefault(_identity(node), node)
        if same is not node:
            node.replace_all_uses_with(same)
    remove_unused(graph)


def _merge_layouts(node: Node) -> None:
    """Views become reshapes, which do not mind strides, and transposes become permutations."""
    source: Any = node.args[0] if node.args else None
    if node.target in _RESHAPES:
        source = source.args[0] if source.target is RESHAPE else source
        node.target, node.args = RESHAPE, (source, list(value_of(node).shape))
    elif (order := _order_of(node)) is not None:
        if source.target is PERMUTE:
            source, order = source.args[0], [source.args[1][axis] for axis in order]
        node.target, node.args, node.kwargs = PERMUTE, (source, order), {}


def _order_of(node: Node) -> list[int] | None:
    if node.target not in (PERMUTE, aten.t.default, aten.transpose.int):
        return None
    arguments, order = arguments_of(node), list(range(value_of(node).dim()))
    if node.target is PERMUTE:
        return [order[axis] for axis in arguments["dims"]]
    if order:
        first, second = arguments.get("dim0", 0), arguments.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return order


def _changes_nothing(node: Node) -> bool:
    if node.target is PERMUTE:
        order: Any = node.args[1]
        return list(order) == sorted(order)
    if getattr(node.target, "overloadpacket", None) not in (*_COPIES, *_PARTS):
        return False
    source = node.all_input_nodes[0]
    return (shape_of(source), value_of(source).dtype) == (shape_of(node), value_of(node).dtype)


def _identity(node: Node) -> Hashable:
    if isinstance(node.target, Stored):
        return node.target.leaf.name, node.target.key
    return node.target, describe_arguments(node, str)


def describe_arguments(node: Node, describe_node: Any) -> str:
    def describe(item: Any) -> Any:
        if isinstance(item, Node):
            return ("node", describe_node(item))
        return ("size", str(expression_of(item))) if isinstance(item, SYMBOLIC) else item

    return repr(torch.fx.node.map_aggregate((node.args, node.kwargs), describe))
