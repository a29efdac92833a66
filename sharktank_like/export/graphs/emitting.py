"""Replays a graph on a trace: our calls get their kernels, and each region is a call."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from sharktank_like.export.graphs.capture import Captured
from sharktank_like.export.graphs.lowering import lower, name_for, scalar_type
from sharktank_like.export.graphs.nodes import (
    Call,
    Stored,
    inputs_of,
    name_of,
    outputs_of,
    shape_of,
    value_of,
)
from sharktank_like.export.graphs.refusals import refusal
from sharktank_like.export.graphs.regions import Region, schedule
from sharktank_like.export.graphs.sizes import Sizes, solve
from sharktank_like.models.step import Step
from sharktank_like.ops.emit.mlir import quoted
from sharktank_like.ops.emit.tracing import KernelUse, Symbol, Trace
from sharktank_like.ops.registry import Kernel, Op
from sharktank_like.support.errors import InputError

_TURBINE = Kernel.elsewhere("iree_turbine", None)


def all_reduce(x: torch.Tensor, combine: Op[..., Any]) -> torch.Tensor:
    """Stands for `Step.all_reduce` in a graph."""
    raise AssertionError("a rank's graph is only replayed on a trace")


def emit(
    captured: Captured, graph: Graph, trace: Trace, inputs: Sequence[Symbol], step: Step
) -> list[Symbol]:
    """`graph` is the captured one, or was made from it. Returns its tensors."""
    emitter = _Emitter(graph, trace, inputs, step)
    trace.uses += captured.lowered
    for condition in captured.conditions:
        where = f" at {Path(condition.place).name}" if condition.place else ""
        message = quoted(f"the sizes of the inputs break what the code{where} assumes")
        trace.lines.append(f"cf.assert {emitter.sizes.value(condition.expression)}, {message}")
    for each in schedule(graph):
        if isinstance(each, Region):
            emitter.region(each)
        else:
            emitter.call(each)
    return [emitter.whole(node) for node in outputs_of(graph) if isinstance(node, Node)]


class _Emitter:
    def __init__(self, graph: Graph, trace: Trace, inputs: Sequence[Symbol], step: Step) -> None:
        self._trace, self._step = trace, step
        self._values: dict[Node, Any] = dict(zip(inputs_of(graph), inputs, strict=True))
        self.sizes = Sizes(trace, solve(inputs_of(graph), (x.shape for x in inputs)))

    def whole(self, node: Node) -> Symbol:
        """In a tensor of its own, which has been written."""
        symbol = self._values[node] = self._trace.compact(self._symbol(node))
        self._trace.flush()
        self._trace.require(symbol.buffer)
        return symbol

    def call(self, node: Node) -> None:
        target: Any = node.target
        given: Any = torch.fx.map_arg(node.args, self._symbol)
        if isinstance(target, Call) and target.function is all_reduce:
            assert self._step.all_reduce is not None
            self._define(node, [self._step.all_reduce(target.arguments(given)["combine"], *given)])
        else:
            self._define(node, target(*given))

    def region(self, region: Region) -> None:
        trace, name = self._trace, name_for(region)
        trace.library.functions[name] = lower(region)
        operands = [self.whole(node).buffer for node in region.inputs]
        names, types = [each.name for each in operands], [each.type for each in operands]
        try:
            for expression, scalar in region.scalars.items():
                names.append(self.sizes.value(expression).to(scalar_type(scalar)).name)
                types.append(scalar_type(scalar))
            shapes = [[self.sizes.of(size) for size in shape_of(node)] for node in region.outputs]
        except InputError as error:
            raise refusal(region.nodes[0], str(error)) from None
        results = [
            trace.new(shape, value_of(node).dtype)
            for node, shape in zip(region.outputs, shapes, strict=True)
        ]
        returned = [trace.new_name() for _ in results]
        trace.lines.append(
            f"{', '.join(returned)} = util.call @{name}({', '.join(names)}) "
            f": ({', '.join(types)}) -> ({', '.join(y.buffer.type for y in results)})"
        )
        for node, source, y in zip(region.outputs, returned, results, strict=True):
            # Nothing is fused across this, so an entry and its probe get the same machine code.
            barrier = f"iree_tensor_ext.compute_barrier.start {source}"
            kind = y.buffer.type
            trace.lines.append(f"{y.buffer.name} = {barrier} : {kind}{y.buffer.dims} -> {kind}")
            self._define(node, y)
        torch_ops = tuple(dict.fromkeys(map(name_of, region.nodes)))
        trace.uses.append(KernelUse("torch", _TURBINE, torch_ops))

    def _symbol(self, node: Node) -> Any:
        if isinstance(stored := node.target, Stored):
            key = stored.key
            return self._trace.parameter(f"plain.{key}", lambda leaf: leaf.planes[key], stored.leaf)
        return self._values[node]

    def _define(self, node: Node, value: Any) -> None:
        self._values[node] = value
        if "tap" in node.meta:
            self._step.tap(node.meta["tap"], value)
