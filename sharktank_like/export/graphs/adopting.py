"""Turns the graph of an exported program into one with our kinds of node."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from sharktank_like.export.graphs.constants import Constants
from sharktank_like.export.graphs.lowering import FP8_TYPES
from sharktank_like.export.graphs.nodes import (
    SYMBOLIC,
    Call,
    Stored,
    copy_of,
    expression_of,
    inputs_of,
    insert,
    insert_stored,
    is_ours,
    outputs_of,
    remove_unused,
    substitute,
    substitute_call,
    value_of,
)
from sharktank_like.export.graphs.recording import RECORDED, Recorder
from sharktank_like.export.graphs.refusals import DATA_DEPENDENT, place_in, refusal
from sharktank_like.support.reporting import notice

aten = torch.ops.aten

_TURN_PARTS = (6.28125, 127 / 2**16, math.tau - 6.28125 - 127 / 2**16)
"""The first two have so few bits that their products with up to 2¹⁶ turns are exact."""


@dataclass(frozen=True)
class Condition:
    expression: Any
    place: str


def adopt(program: ExportedProgram, recorder: Recorder) -> tuple[Graph, list[Condition]]:
    graph = copy_of(program.graph)
    for node in graph.nodes:
        stack = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        where = {"module": stack[-1] if stack else "", "place": place_in(node.stack_trace)}
        node.meta = {"val": node.meta.get("val")} | where
    _keep_results(graph, program)
    _store_weights(graph, program, recorder.constants)
    conditions = _take_conditions(graph)
    for node in list(graph.nodes):
        if node.target is RECORDED:
            _restore(node, recorder)
    remove_unused(graph)
    for node in list(graph.nodes):
        _require_static(node)
        if isinstance(value_of(node), SYMBOLIC):
            _inline_size(node)
        elif node.target is aten._to_copy.default:
            _cast_without_fp8(node, recorder.constants)
        elif node.target in (aten.sin.default, aten.cos.default):
            _take_off_turns(node)
    return graph, conditions


def _keep_results(graph: Graph, program: ExportedProgram) -> None:
    results = []
    for spec, result in zip(program.graph_signature.output_specs, outputs_of(graph), strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(result)
        elif spec.kind == OutputKind.USER_INPUT_MUTATION:
            notice(f"the code changes its argument {spec.target}, which a compiled module does not")
        else:
            raise refusal(result, f"it changes {spec.target}, and a compiled module has no state")
    graph.output_node().args = (results,)


def _store_weights(graph: Graph, program: ExportedProgram, constants: Constants) -> None:
    """Only the tensors that a caller gives stay inputs."""
    tensors: dict[Any, Any] = {**program.state_dict, **program.constants}
    for spec, node in zip(program.graph_signature.input_specs, inputs_of(graph), strict=True):
        value = value_of(node)
        if spec.kind == InputKind.USER_INPUT and isinstance(value, torch.Tensor):
            continue
        if not node.users:
            graph.erase_node(node)
            continue
        if not isinstance(tensor := tensors.get(spec.target), torch.Tensor):
            raise refusal(next(iter(node.users)), f"it reads {node.name}, which is not a tensor")
        is_wide = tensor.dtype == torch.float64  # IREE narrows it, and would misread the archive
        leaf = constants.add_tensor(str(spec.target), tensor.float() if is_wide else tensor)
        stored = insert_stored(node, Stored(leaf), value)
        widened = is_wide and insert(node, aten._to_copy.default, stored, dtype=torch.float64)
        substitute(node, widened or stored)


def _take_conditions(graph: Graph) -> list[Condition]:
    conditions = []
    for node in list(graph.nodes):
        if node.target is aten._assert_scalar.default and node.all_input_nodes:
            holds = value_of(node.all_input_nodes[0])
            is_open = isinstance(holds, torch.SymBool) and expression_of(holds).free_symbols
            if is_open and not free_unbacked_symbols(holds):
                conditions.append(Condition(expression_of(holds), node.meta["place"]))
    return conditions


def _restore(node: Node, recorder: Recorder) -> None:
    tensors: Any = node.args[0]
    target = recorder.target_of(node.args[1])  # type: ignore[arg-type]
    if isinstance(target, Call):
        node.target, node.args = target, tuple(tensors)
        node.meta["val"] = value_of(node) or []
    elif node.users:
        substitute_call(node, [insert_stored(node, target, value_of(node)[0])])


def _require_static(node: Node) -> None:
    if node.op != "call_function" or is_ours(node):
        return
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        raise refusal(node, "control flow is not supported; compute both sides and use torch.where")
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        raise refusal(node, "it is random; pass the random numbers in as an argument")
    if value_of(node) is not None and free_unbacked_symbols(value_of(node)):
        raise refusal(node, DATA_DEPENDENT)


def _inline_size(node: Node) -> None:
    def inlined(item: Node) -> Any:
        return value_of(node) if item is node else item

    for user in list(node.users):
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), inlined)
    node.graph.erase_node(node)


def _cast_without_fp8(node: Node, constants: Constants) -> None:
    """IREE's casts of fp8 are wrong or missing, so a code is looked up in a table."""
    source, dtype = node.all_input_nodes[0], value_of(node).dtype
    if dtype == value_of(source).dtype:
        return
    if dtype in FP8_TYPES:
        raise refusal(node, "IREE's casts to fp8 are wrong; round with ops.quantize")
    if (codes := value_of(source).dtype) in FP8_TYPES:
        values = torch.arange(256, dtype=torch.uint8).view(codes).float().to(dtype)
        table = insert_stored(node, Stored(constants.add_tensor("fp8", values)), value_of(node))
        bits = insert(node, aten.view.dtype, source, torch.uint8)
        indices = insert(node, aten._to_copy.default, bits, dtype=torch.int64)
        substitute(node, insert(node, aten.index.Tensor, table, [indices]))


def _take_off_turns(node: Node) -> None:
    """IREE's sine is accurate only for small angles, and rotary positions give large ones."""
    angles = insert(node, aten._to_copy.default, node.args[0], dtype=torch.float32)
    turns = insert(node, aten.round.default, insert(node, aten.div.Tensor, angles, math.tau))
    for part in _TURN_PARTS:
        angles = insert(node, aten.sub.Tensor, angles, insert(node, aten.mul.Tensor, turns, part))
    result = insert(node, node.target, angles)
    substitute(node, insert(node, aten._to_copy.default, result, dtype=value_of(node).dtype))
