"""Blocks that are compiled once and called for each layer, in modules too large to inline them.

IREE 3.14 compiles such a call across devices only with four precautions:

- Its analysis of timelines gives up on a chain of calls. So `x` travels as views, with a fence.
- A cache that came back as a result would be copied. So the block writes to the entry's own view.
  Attention reads what was written, so the block's fence covers the write.
- Its interprocedural pass crashes, but skips a function with a tied result. It renumbers ties
  wrongly unless they are on the first argument, so a dummy stands there.
- It crashes if freeing memory signals an argument, so that fence goes through a barrier.
"""

from collections.abc import Sequence
from typing import cast

from sharktank_like.export.arenas import Arenas
from sharktank_like.export.entries import EntryPoint
from sharktank_like.export.functions import (
    Function,
    Inputs,
    Outputs,
    format_function,
    mirror,
    storage_of,
)
from sharktank_like.export.views import FENCE, VIEW, FencedTrace
from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.emit.tracing import Buffer, Library, Symbol, Trace

_AS_VIEWS = ("x", "cache")


class OutlinedBlock:
    """Wraps a block's function. Whatever is a sequence here has one item per rank."""

    def __init__(
        self,
        block: Function,
        library: Library,
        like: Sequence[Inputs],
        arenas: Sequence[Arenas],
        *,
        with_taps: bool,
    ) -> None:
        """Of a rank's weights, it takes the arenas, and then those that are in none."""
        self.name = f"{block.name}_{'probed' if with_taps else 'outlined'}"
        trace = FencedTrace(library)
        arguments = {"%dummy": "index", "%wait": FENCE, "%signal": FENCE}
        signal = trace.op(f"util.optimization_barrier %signal : {FENCE}", FENCE).name
        self._inputs: list[dict[str, Symbol | Value]] = [{} for _ in like]
        parameters = []
        for rank, (inputs, own) in enumerate(zip(like, self._inputs, strict=True)):
            for key, given in inputs.items():
                if key in _AS_VIEWS and isinstance(given, Symbol):
                    own[key] = _view_argument(trace, key, rank, given)
                    arguments[f"%{key}{rank}"] = VIEW
                else:
                    own[key] = mirror(trace, given)
                    arguments[storage_of(own[key]).name] = storage_of(given).type
            declared, weights = _weight_arguments(trace, block.traces[rank], arenas[rank])
            arguments |= {weight.buffer.name: weight.buffer.type for weight in declared}
            parameters.append(weights)

        self._outputs = [
            Outputs(outputs.results, outputs.taps if with_taps else {})
            for outputs in block.call(trace, self._inputs, parameters)
        ]
        devices = {b: rank for rank, outputs in enumerate(self._outputs) for b in outputs.buffers}
        trace.signal_when_ready(devices, signal)
        views = [trace.export_view(buffer, device) for buffer, device in devices.items()]
        header = ", ".join(f"{name}: {kind}" for name, kind in arguments.items())
        self._argument_types = ", ".join(arguments.values())
        self._view_types = ", ".join([VIEW] * len(views))
        self.text = format_function(
            f"util.func private @{self.name}({header}) -> (%dummy, {self._view_types}) "
            "attributes {inlining_policy = #util.inline.never}",
            [*trace.lines, f"util.return %dummy, {', '.join(views)} : index, {self._view_types}"],
        )

    def call(
        self, entry: EntryPoint, inputs: Sequence[Inputs], parameters: Sequence[Sequence[Symbol]]
    ) -> list[Outputs]:
        xs, wait = _as_views(entry, [cast(Symbol, own["x"]).buffer for own in inputs])
        views = {buffer.name: view for buffer, view in (entry.in_place | xs).items()}
        dummy, signal = entry.index(0).name, entry.new_fence()
        operands = [dummy, wait, signal]
        for own_inputs, own_parameters in zip(inputs, parameters, strict=True):
            for given in map(storage_of, (*own_inputs.values(), *own_parameters)):
                operands.append(views.get(given.name, given.name))

        outputs = [
            ours.seen_from(entry, mirrors, given)
            for ours, mirrors, given in zip(self._outputs, self._inputs, inputs, strict=True)
        ]
        returned = {buffer: entry.new_name() for own in outputs for buffer in own.buffers}
        entry.lines.append(
            f"{entry.new_name()}, {', '.join(returned.values())} = util.call @{self.name}"
            f"({', '.join(operands)}) : ({self._argument_types}) -> ({dummy}, {self._view_types})"
        )
        _settle_if_probe(entry, signal)
        entry.received |= {buffer: (view, signal) for buffer, view in returned.items()}
        for rank, own in enumerate(outputs):
            (x,) = own.results
            entry.import_view(x.buffer, returned[x.buffer], rank, signal)
        return outputs


def _weight_arguments(
    trace: Trace, block: Trace, arenas: Arenas
) -> tuple[list[Symbol], list[Symbol]]:
    """The new arguments, and the block's parameters in their terms."""
    loose = [like for recipe, like in block.parameters.items() if recipe not in arenas.places]
    arguments = [
        *(trace.new((size,), dtype) for dtype, size in arenas.sizes.items()),
        *(trace.new(like.shape, like.dtype) for like in loose),
    ]
    return arguments, arenas.unpack(trace, block.parameters, arguments)


def _view_argument(trace: FencedTrace, key: str, rank: int, like: Symbol) -> Symbol:
    view, sizes = f"%{key}{rank}", enumerate(like.buffer.shape)
    shape = [trace.view_size(view, n) if isinstance(size, Value) else size for n, size in sizes]
    buffer = trace.new(shape, like.dtype).buffer
    trace.import_view(buffer, view, rank, "%wait", in_place=key == "cache")
    return Symbol(trace, buffer, like.columns)


def _as_views(entry: EntryPoint, xs: Sequence[Buffer]) -> tuple[dict[Buffer, str], str]:
    """And their fence. What the block before returned is passed on as it came."""
    if xs[0] in entry.received:
        return {x: entry.received[x][0] for x in xs}, entry.received[xs[0]][1]
    fence = entry.new_fence()
    entry.signal_when_ready(xs, fence)
    _settle_if_probe(entry, fence)
    return {x: entry.export_view(x, rank) for rank, x in enumerate(xs)}, fence


def _settle_if_probe(entry: EntryPoint, fence: str) -> None:
    """There `x` is part of one allocation with the taps, and a part cannot be bound in advance."""
    if entry.is_probe:
        entry.wait_on_host(fence, f"{entry.name} failed")
