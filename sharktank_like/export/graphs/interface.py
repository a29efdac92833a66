"""Describes how a module is called, in terms that need no torch."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from sharktank_like.bundle import structure
from sharktank_like.bundle.manifest import ABI_TYPE_NAMES, FreeSize, Interface, Port
from sharktank_like.export.graphs.capture import Captured
from sharktank_like.export.graphs.modules import Example
from sharktank_like.export.graphs.nodes import inputs_of, outputs_of, shape_of, value_of
from sharktank_like.export.graphs.refusals import refusal
from sharktank_like.export.graphs.simplifying import PERMUTE, RESHAPE
from sharktank_like.export.graphs.sizes import as_number, linear_form
from sharktank_like.support.errors import InputError
from sharktank_like.types.dtypes import dtype_name

aten = torch.ops.aten


def describe_interface(
    module: torch.nn.Module, example: Example, captured: Captured
) -> tuple[Interface, list[Port]]:
    inputs, names = inputs_of(captured.graph), _size_names(captured)
    ports, sizes, limits = [], {}, {}
    for number, node in enumerate(inputs):
        shape = list(shape_of(node))
        for axis, expression in enumerate(shape):
            if not isinstance(expression, int):
                shape[axis], sizes[shape[axis]] = _free_size(expression, captured, names)
        ports.append(Port(f"input{number}", dtype_name(value_of(node).dtype), tuple(shape)))
        if rows := _tables_indexed_by(node):
            limits[ports[-1].name] = min(rows)
    example = example.with_tensors(example.tensors)
    parameters = _positional_names(module, len(example.args))
    given = dict(zip(parameters, example.args, strict=False)) | example.kwargs
    arguments = {name: structure.describe(x, example.tensors, name) for name, x in given.items()}
    result = _describe_result(captured)
    return Interface(parameters, len(example.args), arguments, result, sizes, limits), ports


def example_of(interface: Interface, tensors: list[torch.Tensor]) -> Example:
    given = {name: structure.rebuild(each, tensors) for name, each in interface.arguments.items()}
    names = interface.parameters[: interface.positional]
    return Example(tuple(given.pop(name) for name in names), given)


def dynamic_shapes_of(interface: Interface, ports: tuple[Port, ...], example: Example) -> Any:
    """What gives the same graph again."""
    roots: dict[str, Any] = {}
    for size in interface.sizes.values():
        least, most = (b and (b - size.offset) // size.factor for b in (size.least, size.most))
        roots.setdefault(size.root, torch.export.Dim(size.root, min=least, max=most))

    def dim(size: FreeSize) -> Any:
        scaled = roots[size.root] * size.factor if size.factor > 1 else roots[size.root]
        return (
            scaled + size.offset
            if size.offset > 0
            else scaled - -size.offset
            if size.offset
            else scaled
        )

    shapes = torch.export.ShapesCollection()
    for port, tensor in zip(ports, example.tensors, strict=True):
        axes = enumerate(port.shape)
        shapes[tensor] = {n: dim(interface.sizes[s]) for n, s in axes if isinstance(s, str)}
    return shapes


def _positional_names(module: torch.nn.Module, count: int) -> tuple[str, ...]:
    names: list[str] = []
    for each in inspect.signature(module.forward).parameters.values():
        if each.kind == each.VAR_POSITIONAL:
            names += [f"{each.name}[{number}]" for number in range(count - len(names))]
        elif each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            names.append(each.name)
    return tuple(names)


def _size_names(captured: Captured) -> dict[Any, str]:
    """By symbol, for those that the user has named."""
    mode = value_of(inputs_of(captured.graph)[0]).fake_mode
    named, names = mode.shape_env.source_name_to_debug_name, {}
    for symbol, sources in mode.shape_env.var_to_sources.items():
        for source in sources:
            if (name := named.get(source.name, "")).isidentifier():
                names[symbol] = name
    return names


def _free_size(
    expression: Any, captured: Captured, names: Mapping[Any, str]
) -> tuple[str, FreeSize]:
    symbol, factor, offset = linear_form(expression)
    bounds, root = captured.program.range_constraints[symbol], names.get(symbol, str(symbol))
    # Unless told otherwise, torch traces for sizes from 2, and lets the program take 1 as well.
    least = int(bounds.lower) if symbol in names or bounds.lower > 2 else 1
    least = max(least, -((offset - 1) // factor))
    most = as_number(expression, {symbol: int(bounds.upper)}) if bounds.upper.is_Integer else None
    name = f"{factor}*" * (factor != 1) + root + f"{offset:+}" * (offset != 0)
    return name, FreeSize(root, factor, offset, factor * least + offset, most)


def _tables_indexed_by(node: Node) -> list[int]:
    """Their numbers of rows. Compiled code would read past a table, where torch raises an error."""
    rows = []
    for user in node.users:
        if user.target is aten.embedding.default and user.args[1] is node:
            rows.append(shape_of(user.all_input_nodes[0])[0])
        elif user.target in (RESHAPE, PERMUTE, aten.unsqueeze.default, aten._to_copy.default):
            rows += _tables_indexed_by(user)
    return [count for count in rows if isinstance(count, int)]


def _describe_result(captured: Captured) -> Any:
    leaves = outputs_of(captured.graph)
    for node in (leaf for leaf in leaves if isinstance(leaf, Node)):
        if (name := dtype_name(value_of(node).dtype)) not in ABI_TYPE_NAMES:
            raise refusal(node, f"it is returned as {name}, and a module gives no such type")
    leaves = [torch.empty(1) if isinstance(leaf, Node) else leaf for leaf in leaves]
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not tensors:
        raise InputError("the module returns no tensor, so there is nothing to compile")
    result = pytree.tree_unflatten(leaves, captured.program.call_spec.out_spec)
    return structure.describe(result, tensors, "the result")
