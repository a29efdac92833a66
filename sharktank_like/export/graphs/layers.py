"""Traces a layer that uses torch's own functions, or an op that has no kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from sharktank_like.export.graphs.capture import capture
from sharktank_like.export.graphs.constants import Constants
from sharktank_like.export.graphs.emitting import all_reduce, emit
from sharktank_like.export.graphs.recording import Recorder
from sharktank_like.models.step import Step
from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.types.theta import Theta

if TYPE_CHECKING:
    from sharktank_like.export.functions import Body

_EXAMPLE_SIZE = 64


def trace_through_torch(
    body: "Body", trace: Trace, theta: Theta, step: Step, inputs: dict[str, Any]
) -> list[Symbol]:
    """Gives what `body` would on these symbols, if they were tensors."""
    recorder = Recorder(trace.target, Constants(trace.library.constants, "constant."))
    symbols = {name: x for name, x in inputs.items() if isinstance(x, Symbol)}

    def tap(name: str, value: Any) -> None:
        step.tap(name, value)

    def recorded_tap(name: str, value: torch.Tensor) -> torch.Tensor:
        recorder.effect(tap, name=name, value=value)
        return value

    def recorded_reduce(combine: Any, x: torch.Tensor) -> torch.Tensor:
        return recorder.alike(all_reduce, x, combine=combine)

    recorded = replace(step, tap=recorded_tap, all_reduce=step.all_reduce and recorded_reduce)
    watched = recorder.watch(theta, is_constant=False)

    class Layer(torch.nn.Module):
        def forward(self, tensors: dict[str, torch.Tensor]) -> Sequence[torch.Tensor]:
            return body(trace.device, watched, recorded, inputs | tensors)

    examples = {name: _example(x) for name, x in symbols.items()}
    dynamic = {name: _dynamic_axes(x) for name, x in symbols.items()}
    captured = capture(Layer(), (examples,), {}, (dynamic,), recorder)
    return emit(captured, captured.graph, trace, list(symbols.values()), step)


def _example(x: Symbol) -> torch.Tensor:
    return torch.empty(
        [_EXAMPLE_SIZE if isinstance(s, Value) else s for s in x.shape], dtype=x.dtype
    )


def _dynamic_axes(x: Symbol) -> dict[int, Any]:
    return {
        n: torch.export.Dim.DYNAMIC for n, size in enumerate(x.shape) if isinstance(size, Value)
    }
