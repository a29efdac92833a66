"""Tensor parallelism: one rank's graph, from a plan of column and row splits.

A tensor is whole on every rank, or split along its last axis. A split passes through whatever
treats each channel or head by itself, up to a row split. For any other op, the parts are gathered.
"""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.fx import Graph, Node

from sharktank_like import ops
from sharktank_like.bundle.module_options import COLUMNS, ROWS
from sharktank_like.export.graphs.constants import Constants
from sharktank_like.export.graphs.emitting import all_reduce
from sharktank_like.export.graphs.nodes import (
    Call,
    calls,
    copy_of,
    insert,
    insert_call,
    is_result,
    name_of,
    remove_unused,
    shape_of,
    substitute,
    substitute_call,
    value_of,
)
from sharktank_like.sharding.cuts import even_cuts
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice
from sharktank_like.types.quantizers import BlockQuantizer, DynamicScaledQuantizer
from sharktank_like.types.tensors import InferenceTensor

aten = torch.ops.aten


def styles_of(graph: Graph, plan: Mapping[str, str], size: int) -> dict[str, str]:
    """By submodule. As in torch, a pattern's `*` stands for one part of a name."""
    layers = {node.meta["module"]: given for node, given in calls(graph, ops.fused_linear)}
    styles: dict[str, str] = {}
    for pattern, style in plan.items():
        matched = [
            n for n in layers if n.count(".") == pattern.count(".") and fnmatchcase(n, pattern)
        ]
        if not matched:
            hint = f"names look like {next(iter(layers))}" if layers else "the module has none"
            raise InputError(f"{pattern!r} in the tensor-parallel plan is no linear layer; {hint}")
        styles |= dict.fromkeys(matched, style)
    for name, style in styles.items():
        width = min(weight.shape[style == ROWS] for weight in layers[name]["weights"])
        if width < size:
            raise InputError(f"{name} has {width} channels, too few to split {size} ways")
    return styles


def graph_of_rank(
    graph: Graph, styles: Mapping[str, str], rank: int, size: int, constants: Constants
) -> Graph:
    graph = copy_of(graph)
    splitter = _Splitter(styles, rank, size, constants)
    for node in list(graph.nodes):
        if node.op != "placeholder" and not is_result(node):
            splitter.visit(node)
    remove_unused(graph)
    if splitter.gathered_for and rank == 0:
        readers = ", ".join(list(splitter.gathered_for)[:3])
        notice(f"the ranks gather {len(splitter.gathered_for)} split tensors, for {readers}")
    return graph


class _Splitter:
    def __init__(
        self, styles: Mapping[str, str], rank: int, size: int, constants: Constants
    ) -> None:
        self._styles, self._rank, self._size, self._constants = styles, rank, size, constants
        self._widths: dict[Node, int] = {}
        """Of the nodes that are split, the whole width."""
        self._gathered: dict[Node, Node] = {}
        self.gathered_for: dict[str, None] = {}

    def visit(self, node: Node) -> None:
        function = node.target.function if isinstance(node.target, Call) else None
        given = node.target.arguments(node.args) if isinstance(node.target, Call) else {}
        style = self._styles.get(node.meta["module"]) if function is ops.fused_linear else None
        is_reached = any(source in self._widths for source in node.all_input_nodes)
        if style == ROWS:
            self._split_rows(node, given)
        elif style == COLUMNS:
            self._split_columns(node, given)
        elif is_reached and function is ops.attend and self._cuts_between_heads(given):
            self._split_heads(node, given)
        elif is_reached and function in (ops.activate, ops.add, ops.convert, ops.scale_channels):
            self._split_channels(node, function, given)
        elif is_reached and _is_pointwise(node):
            self._split_pointwise(node)
        elif is_reached:
            for source in node.all_input_nodes:
                node.replace_input_with(source, self._whole(source, node))

    def _split_columns(self, node: Node, given: dict[str, Any]) -> None:
        widths = [weight.shape[0] for weight in given["weights"]]
        given["x"] = self._whole(given["x"], node)
        for key in ("weights", "biases"):
            given[key] = [leaf and self._narrow(leaf, 0) for leaf in given[key]]
        self._replace(node, ops.fused_linear, given, widths)

    def _split_rows(self, node: Node, given: dict[str, Any]) -> None:
        """Scales are taken across all ranks and sums are f32, so the mathematics is the same."""
        x, quantizer = self._part(given["x"], node), given["quantizer"]
        if isinstance(quantizer, BlockQuantizer):
            quantizer.check_cut(self._cut(given["weights"][0].shape[-1]).start)
        if isinstance(quantizer, DynamicScaledQuantizer) and given["amax"] is None:
            is_per_token = quantizer.per == "token"
            shape = [*value_of(x).shape[:-1], 1] if is_per_token else [1]
            like = value_of(x).new_empty(shape, dtype=torch.float32)
            (own,) = insert_call(node, ops.token_amax if is_per_token else ops.amax, [like], x=x)
            (given["amax"],) = insert_call(node, all_reduce, [like], x=own, combine=ops.maximum)
        given |= {
            "x": x,
            "weights": [self._narrow(weight, -1) for weight in given["weights"]],
            "biases": [None if self._rank else bias for bias in given["biases"]],
            "dtype": torch.float32,
        }
        sums, results = [value.float() for value in value_of(node)], []
        parts = insert_call(node, ops.fused_linear, sums, **given)
        for part, value in zip(parts, value_of(node), strict=True):
            (total,) = insert_call(node, all_reduce, [value.float()], x=part, combine=ops.add)
            results += insert_call(node, ops.convert, [value], x=total, dtype=value.dtype)
        substitute_call(node, results)

    def _cuts_between_heads(self, given: dict[str, Any]) -> bool:
        return all(self._heads(given, key) for key in "qkv")

    def _heads(self, given: dict[str, Any], key: str) -> int:
        """How many the tensor has, or 0 if they cannot be shared out evenly."""
        heads = self._width(given[key]) // given["head_dim"]
        return 0 if heads % self._size else heads

    def _split_heads(self, node: Node, given: dict[str, Any]) -> None:
        width, heads = self._width(given["q"]), self._cut(self._heads(given, "q"))
        given |= {key: self._part(given[key], node) for key in "qkv"}
        if given["mask"] is not None:
            mask = given["mask"] = self._whole(given["mask"], node)
            if shape_of(mask)[1] != 1:
                given["mask"] = insert(node, aten.slice.Tensor, mask, 1, heads.start, heads.stop)
        self._replace(node, ops.attend, given, [width])

    def _split_channels(self, node: Node, function: Any, given: dict[str, Any]) -> None:
        width = self._width(given["x"])
        for key, item in given.items():
            if isinstance(item, Node):
                given[key] = self._part(item, node)
            elif isinstance(item, InferenceTensor):
                given[key] = self._narrow(item, 0)
        self._replace(node, function, given, [width])

    def _split_pointwise(self, node: Node) -> None:
        def operand(x: Node) -> Node:
            return self._part(x, node) if shape_of(x) and self._width(x) != 1 else x

        width, (args, kwargs) = (
            shape_of(node)[-1],
            torch.fx.map_arg((node.args, node.kwargs), operand),
        )
        part = insert(node, node.target, *args, value=self._like_part(value_of(node)), **kwargs)
        substitute(node, self._marked(part, width))

    def _replace(
        self, node: Node, function: Callable[..., Any], given: dict[str, Any], widths: list[int]
    ) -> None:
        parts = insert_call(node, function, [self._like_part(v) for v in value_of(node)], **given)
        substitute_call(node, [self._marked(*pair) for pair in zip(parts, widths, strict=True)])

    def _marked(self, part: Node, width: int) -> Node:
        self._widths[part], part.meta["first_column"] = width, self._cut(width).start
        return part

    def _part(self, x: Node, reader: Node) -> Node:
        if x in self._widths:
            return x
        cut = self._cut(self._width(x))
        return insert(reader, aten.slice.Tensor, x, -1, cut.start, cut.stop)

    def _whole(self, x: Node, reader: Node) -> Node:
        """Each rank puts its part among zeros, and the ranks add those up."""
        if x not in self._widths:
            return x
        if x not in self._gathered:
            cut, dtype = self._cut(self._widths[x]), value_of(x).dtype
            padding = [cut.start, self._widths[x] - cut.stop]
            own = insert(reader, aten._to_copy.default, x, dtype=torch.float32)
            own = insert(reader, aten.constant_pad_nd.default, own, padding, 0.0)
            (total,) = insert_call(reader, all_reduce, [value_of(own)], x=own, combine=ops.add)
            self._gathered[x] = insert(reader, aten._to_copy.default, total, dtype=dtype)
            where = reader.meta["module"]
            self.gathered_for[name_of(reader) + f" in {where}" * bool(where)] = None
        return self._gathered[x]

    def _narrow(self, leaf: InferenceTensor, axis: int) -> InferenceTensor:
        part = leaf.narrow(axis, self._cut(leaf.shape[axis]))
        return self._constants.add(part.named(f"{leaf.name}.rank{self._rank}"))

    def _like_part(self, value: torch.Tensor) -> torch.Tensor:
        return value.new_empty([*value.shape[:-1], len(self._cut(value.shape[-1]))])

    def _width(self, x: Node) -> int:
        return self._widths.get(x, shape_of(x)[-1])

    def _cut(self, width: int) -> range:
        return even_cuts(width, self._size)[self._rank]


def _is_pointwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_float = getattr(getattr(value_of(node), "dtype", None), "is_floating_point", False)
    return is_float and (is_tagged or node.target is aten._to_copy.default)
