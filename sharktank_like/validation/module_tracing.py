"""Checks that a module's graph computes what the module does, which tracing may not preserve.

Both run with no rounding of activations, which would turn the least difference into a large one.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import Graph, Node

from sharktank_like.bundle.example import numpy_type
from sharktank_like.export.graphs.evaluating import evaluate
from sharktank_like.export.graphs.modules import Example
from sharktank_like.ops.registry import Op, intercepting
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.planes import raw_bytes
from sharktank_like.validation.module_errors import relative_error
from sharktank_like.validation.report import F32_TOLERANCE, TRACING, Check, Findings
from sharktank_like.validation.tolerances import tolerance_for


def check_tracing(
    findings: Findings, module: torch.nn.Module, call: Example, graph: Graph, entry: str
) -> list[torch.Tensor]:
    """Returns the module's results, without that rounding."""
    with intercepting(_without_rounding):
        expected, got = call.results_of(module), evaluate(graph, call.tensors)
        errors = [error_of(*pair) for pair in zip(got, expected, strict=False)]
        error = max(errors) if len(got) == len(expected) else torch.inf
        short = [node.meta["val"].dtype for node in graph.nodes if is_16_bits(node)]
        tolerance = max([F32_TOLERANCE, *(tolerance_for(t) * len(short) ** 0.5 for t in short)])
        culprit = _first_to_differ(module, call, graph, tolerance) if error > tolerance else None
    result = "the graph of torch.export" + f" for {culprit}" * bool(culprit)
    findings.add(Check(TRACING, result, entry, error, tolerance, submodule=culprit))
    return expected


def error_of(got: torch.Tensor, reference: torch.Tensor) -> float:
    arrays = (
        raw_bytes(x).view(numpy_type(dtype_name(x.dtype))).reshape(x.shape)
        for x in (got, reference)
    )
    return relative_error(*arrays)


def is_16_bits(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in (torch.float16, torch.bfloat16)


def _without_rounding(op: Op[..., Any], arguments: dict[str, Any]) -> Any:
    if op.name == "quantize":
        return arguments["x"].float()
    return op.run(arguments | {key: None for key in ("quantizer", "amax") if key in arguments})


def _first_to_differ(module: torch.nn.Module, call: Example, graph: Graph, tolerance: float) -> str:
    """The first submodule to finish whose output none of its nodes has, in any order."""
    candidates: dict[tuple[str, int], list[torch.Tensor]] = defaultdict(list)

    def collect(node: Node, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            parts = node.meta["module"].split(".")
            for depth in range(len(parts)):
                candidates[".".join(parts[: depth + 1]), value.numel()].append(value)
        return value

    evaluate(graph, call.tensors, collect)
    with _recording_outputs(module) as outputs:
        call.results_of(module)
    for name, output in outputs:
        errors = [error_of(_sorted(x), _sorted(output)) for x in candidates[name, output.numel()]]
        if errors and min(errors) > tolerance:
            return name
    return ""


def _sorted(x: torch.Tensor) -> torch.Tensor:
    return x.float().flatten().sort().values


@contextmanager
def _recording_outputs(module: torch.nn.Module) -> Iterator[list[tuple[str, torch.Tensor]]]:
    names, outputs = {part: name for name, part in module.named_modules()}, []

    def record(part: torch.nn.Module, args: Any, output: Any) -> None:
        first = next(iter(torch.utils._pytree.tree_leaves(output)), None)
        if isinstance(first, torch.Tensor) and first.is_floating_point():
            outputs.append((names[part], first.clone()))

    with ExitStack() as hooks:
        for part in names:
            hooks.enter_context(part.register_forward_hook(record))
        yield outputs
