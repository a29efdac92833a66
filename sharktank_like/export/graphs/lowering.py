"""Has iree-turbine lower a region of torch ops to a function in linalg."""

import re
from pathlib import Path
from typing import Any

import torch
from iree.compiler import ir, passmanager
from iree.turbine import aot
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signatures
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from sharktank_like.export.graphs.nodes import (
    SYMBOLIC,
    expression_of,
    is_result,
    name_of,
    shape_of,
    value_of,
)
from sharktank_like.export.graphs.refusals import refusal
from sharktank_like.export.graphs.regions import Region
from sharktank_like.ops.emit.tracing import ELEMENT_TYPES
from sharktank_like.support.reporting import keeping_root_logger
from sharktank_like.types.quantizers import CODE_TYPES

aten = torch.ops.aten

FP8_TYPES = tuple(dtype for dtype in CODE_TYPES if dtype.is_floating_point)

_PIPELINE = "builtin.module(torch-to-iree, func.func(torch-finalizing-backend-type-conversion))"
_NO_LOWERING = "iree-turbine has no lowering for it, with these arguments"

_lowered: dict[str, str | None] = {}


def name_for(region: Region) -> str:
    return f"torch_{region.digest()}"


def lower(region: Region) -> str:
    """A private function, which takes the region's inputs and then its scalars."""
    text = _try_lowering(region)
    if text is None:
        raise refusal((unsupported_in(region) or region.nodes)[0], _NO_LOWERING)
    return text


def unsupported_in(region: Region) -> list[Node]:
    """Tries each op by itself, since the compiler's own messages do not always tell."""
    if _try_lowering(region) is not None:
        return []
    alone = (Region([n, *filter(is_result, n.users)]) for n in region.nodes if not is_result(n))
    return [each.nodes[0] for each in alone if _try_lowering(each) is None]


def tensor_type(node: Node) -> str:
    dtype = value_of(node).dtype
    if dtype not in ELEMENT_TYPES:
        raise refusal(node, f"it gives {dtype}, which IREE lacks")
    sizes = (str(size) if isinstance(size, int) else "?" for size in shape_of(node))
    return f"tensor<{'x'.join([*sizes, ELEMENT_TYPES[dtype]])}>"


def scalar_type(scalar: Any) -> str:
    return {torch.SymInt: "i64", torch.SymFloat: "f64", torch.SymBool: "i1"}[type(scalar)]


def _try_lowering(region: Region) -> str | None:
    name = name_for(region)
    if name not in _lowered:
        arguments = [*map(tensor_type, region.inputs), *map(scalar_type, region.scalars.values())]
        results = [tensor_type(node) for node in region.outputs]
        try:
            _lowered[name] = _in_linalg(_as_program(region), name, arguments, results)
        except Exception:  # the importer has no error type of its own
            _lowered[name] = None
    return _lowered[name]


def _in_linalg(
    program: ExportedProgram, name: str, arguments: list[str], results: list[str]
) -> str | None:
    with keeping_root_logger():
        imported = aot.export(program, function_name="imported").mlir_module
    with imported.context as context:
        context.attach_diagnostic_handler(lambda diagnostic: True)
        (function,) = imported.regions[0].blocks[0].operations
        function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        caller = _caller(name, function.type, arguments, results)
        module = ir.Module.parse(
            function.get_asm(enable_debug_info=True, use_local_scope=True) + caller
        )
        passmanager.PassManager.parse(_PIPELINE).run(module.operation)
        (lowered,) = module.body.operations
        text = lowered.get_asm(enable_debug_info=True, use_local_scope=True)
    if re.search(r"!torch\.|torch_c\.", text):
        return None
    text = re.sub(r"^func\.func (.*) attributes \{.*?\} \{", r"util.func private \1 {", text)
    return re.sub(r"(?m)^(\s*)(?:func\.)?return\b", r"\1util.return", text)


def _caller(name: str, imported: Any, arguments: list[str], results: list[str]) -> str:
    """On plain tensors. As a stub, it keeps its signature, where IREE would make an entry of it."""
    lines = []
    for number, (ours, torchs) in enumerate(zip(arguments, imported.inputs, strict=True)):
        how = f"builtin_tensor %a{number} : {ours} -> {torchs}"
        how = how if ours.startswith("tensor") else f"{ours} %a{number}"
        lines.append(f"%b{number} = torch_c.from_{how}")

    def names(letter: str, count: int) -> str:
        return ", ".join(f"%{letter}{number}" for number in range(count))

    call = f"func.call @imported({names('b', len(arguments))}) : {imported}"
    lines.append(f"{names('c', len(results))} = {call}")
    for number, (ours, torchs) in enumerate(zip(results, imported.results, strict=True)):
        lines.append(f"%d{number} = torch_c.to_builtin_tensor %c{number} : {torchs} -> {ours}")
    lines.append(f"return {names('d', len(results))} : {', '.join(results)}")
    declared = ", ".join(f"%a{number}: {ours}" for number, ours in enumerate(arguments))
    attributes = "attributes {iree.abi.stub, torch.assume_strict_symbolic_shapes}"
    header = f"func.func @{name}({declared}) -> ({', '.join(results)}) {attributes} {{"
    return "\n".join(["", header, *lines, "}"])


def _as_program(region: Region) -> ExportedProgram:
    graph, nodes, numbers = Graph(), dict[Node, Node](), dict[Any, Node]()

    def new(op: str, target: Any, value: Any, args: Any = (), kwargs: Any = None) -> Node:
        node = graph.create_node(op, target, args, kwargs)
        node.meta["val"] = pytree.tree_map(_as_bytes, value)
        return node

    def translate(item: Any) -> Any:
        if isinstance(item, SYMBOLIC):
            return numbers.get(expression_of(item), expression_of(item))
        return nodes[item] if isinstance(item, Node) else _as_bytes(item)

    for source in region.inputs:
        nodes[source] = new("placeholder", f"tensor{len(nodes)}", value_of(source))
    for expression, scalar in region.scalars.items():
        numbers[expression] = new("placeholder", f"scalar{len(numbers)}", scalar)
    placeholders = list(graph.nodes)
    for source in region.inputs:
        for axis, size in enumerate(value_of(source).shape):
            if not isinstance(expression := expression_of(size), int) and expression not in numbers:
                numbers[expression] = new(
                    "call_function", aten.sym_size.int, size, (nodes[source], axis)
                )
    for node in region.nodes:
        args, kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), translate)
        nodes[node] = new("call_function", node.target, value_of(node), args, kwargs)
        nodes[node].meta["stack_trace"] = _location(node)
    outputs = [nodes[node] for node in region.outputs]
    graph.output(tuple(outputs))
    return _program_of(graph, placeholders, outputs)


def _as_bytes(item: Any) -> Any:
    """IREE's fp8 is not to be trusted, so it is carried as bytes."""
    if isinstance(item, torch.Tensor) and item.dtype in FP8_TYPES:
        return item.view(torch.uint8)
    return torch.uint8 if isinstance(item, torch.dtype) and item in FP8_TYPES else item


def _location(node: Node) -> str:
    """Turbine reads this as a stack trace. The compiler's errors then name the op and the line."""
    file, _, line = node.meta["place"].rpartition(":")
    label = re.sub(r"[^\w. -]", "_", f"{name_of(node)} at {Path(file).name or 'unknown'}")
    return f'File "{label}", line {line or 0},'


def _program_of(graph: Graph, inputs: list[Node], outputs: list[Node]) -> ExportedProgram:
    """By hand, since exporting each region anew would take seconds, and forget its sizes."""
    kinds = signatures.InputKind.USER_INPUT, signatures.OutputKind.USER_OUTPUT
    signature = signatures.ExportGraphSignature(
        [signatures.InputSpec(kinds[0], signatures.TensorArgument(n.name), None) for n in inputs],
        [signatures.OutputSpec(kinds[1], signatures.TensorArgument(n.name), None) for n in outputs],
    )
    trees = pytree.tree_structure((tuple(inputs), {})), pytree.tree_structure(tuple(outputs))
    entries = [ModuleCallEntry("", ModuleCallSignature([], [], *trees))]
    return ExportedProgram(torch.nn.Module(), graph, signature, {}, {}, entries)
