"""Private functions: a layer traced once, with its weights as arguments, and called often."""

import functools
import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sharktank_like.export.collectives import Communicator, interleave
from sharktank_like.models.step import Step
from sharktank_like.ops.checks import NoKernelError
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Buffer, Symbol, Trace
from sharktank_like.types.quantizers import Quantizer
from sharktank_like.types.theta import Theta

Inputs = Mapping[str, Symbol | Value]
Body = Callable[[int, Theta, Step, dict[str, Any]], Sequence[Any]]
"""Takes a rank's number, Theta, Step and inputs by name, and returns its results."""
SIZES = "sizes"
"""An optional input, from which CPU kernels read the `free_sizes` of the others."""


@dataclass(frozen=True)
class Outputs:
    results: list[Symbol]
    taps: dict[str, Symbol]

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(x.buffer for x in (*self.results, *self.taps.values())))

    def seen_from(self, caller: Trace, arguments: Inputs, inputs: Inputs) -> "Outputs":
        """With new names, and the sizes of the `inputs` that a call passes for the `arguments`."""
        sizes: dict[Size, Size] = {}
        buffers: dict[Buffer, Buffer] = {}
        for key, given in inputs.items():
            ours = arguments[key]
            if isinstance(ours, Symbol) and isinstance(given, Symbol):
                sizes |= zip(ours.buffer.shape, given.buffer.shape, strict=True)
                buffers[ours.buffer] = given.buffer
        for buffer in self.buffers:
            shape = tuple(sizes.get(size, size) for size in buffer.shape)
            buffers.setdefault(buffer, replace(buffer, shape=shape)).name = caller.new_name()

        def theirs(symbol: Symbol) -> Symbol:
            return Symbol(caller, buffers[symbol.buffer], symbol.columns)

        taps = {name: theirs(symbol) for name, symbol in self.taps.items()}
        return Outputs([theirs(symbol) for symbol in self.results], taps)

    def measure(self, caller: Trace) -> None:
        """After a call: reads off the results each size that the function worked out itself."""
        for buffer in self.buffers:
            shape = list(buffer.shape)
            for axis, size in enumerate(shape):
                if isinstance(size, Value) and size.code is not caller:
                    shape[axis] = _size_of(caller, buffer, axis, size.largest)
            buffer.shape = tuple(shape)


class _RankPart:
    """One rank's arguments, code and results."""

    def __init__(
        self, trace: Trace, size: int, body: Body, theta: Theta, like: Inputs, with_taps: bool
    ) -> None:
        self.trace, self.communicator = trace, Communicator(trace, size)
        self.inputs = {key: mirror(trace, given) for key, given in like.items()}
        self.declarations = [_declare(argument) for argument in self.inputs.values()]
        if isinstance(sizes := self.inputs.get(SIZES), Symbol):
            places = enumerate(free_sizes(self.inputs.values()))
            trace.stored_sizes = {size: (sizes, place) for place, size in places}
        on_entry = {x: x.buffer.name for x in self.inputs.values() if isinstance(x, Symbol)}
        taps: dict[str, Symbol] = {}

        def tap(name: str, value: Any) -> Any:
            taps[name] = value
            return value

        step = Step(tap=tap, all_reduce=self.communicator.all_reduce if size > 1 else None)
        results = body(trace.device, theta, step, dict(self.inputs))
        if not all(isinstance(x, Symbol) for x in (*results, *taps.values())):
            raise NoKernelError("the layer gives a tensor that none of our ops made")
        trace.flush()
        self._updated = [x for x, name in on_entry.items() if x.buffer.name != name]
        self.returned = Outputs([*self._updated, *results], taps if with_taps else {})
        for buffer in self.returned.buffers:
            trace.require(buffer)
        self.declarations += map(_declare, trace.parameters.values())

    def receive(self, caller: Trace, inputs: Inputs) -> tuple[list[str], Outputs]:
        """Names the results in the caller. An input that was updated takes its new name."""
        received = self.returned.seen_from(caller, self.inputs, inputs)
        outputs = Outputs(received.results[len(self._updated) :], received.taps)
        return [buffer.name for buffer in received.buffers], outputs


def _trace_rank(
    caller: Trace, rank: int, size: int, body: Body, theta: Theta, like: Inputs, with_taps: bool
) -> _RankPart:
    """Symbols are quick, but only our ops take them. Other code goes through `torch.export`."""

    def through_torch(rank: int, theta: Theta, step: Step, given: dict[str, Any]) -> list[Symbol]:
        from sharktank_like.export.graphs.layers import trace_through_torch  # slow to import

        return trace_through_torch(body, trace, theta, step, given)

    new_trace = functools.partial(Trace, caller.library, rank, on_one_queue=caller.on_one_queue)
    with suppress(TypeError, AttributeError, NoKernelError):
        return _RankPart(new_trace(), size, body, theta, like, with_taps)
    trace = new_trace()
    return _RankPart(trace, size, through_torch, theta, like, with_taps)


class Function:
    """Holds the code of all ranks. Whatever is a sequence here has one item per rank."""

    def __init__(
        self,
        name: str,
        caller: Trace,
        body: Body,
        thetas: Sequence[Theta],
        like: Sequence[Inputs],
        *,
        with_taps: bool,
    ) -> None:
        self.name = name
        self._parts = [
            _trace_rank(caller, rank, len(like), body, theta, inputs, with_taps)
            for rank, (theta, inputs) in enumerate(zip(thetas, like, strict=True))
        ]
        self.traces = [part.trace for part in self._parts]
        declarations = ", ".join(text for part in self._parts for text in part.declarations)
        returned = [buffer for part in self._parts for buffer in part.returned.buffers]
        self._result_types = ", ".join(buffer.type for buffer in returned)
        self.text = format_function(
            f"util.func private @{name}({declarations}) -> ({self._result_types})",
            [
                *interleave([part.communicator for part in self._parts]),
                f"util.return {', '.join(b.name for b in returned)} : {self._result_types}",
            ],
        )

    def call(
        self, caller: Trace, inputs: Sequence[Inputs], parameters: Sequence[Sequence[Symbol]]
    ) -> list[Outputs]:
        operands = [
            storage_of(given)
            for own_inputs, own_parameters in zip(inputs, parameters, strict=True)
            for given in (*own_inputs.values(), *own_parameters)
        ]
        names, types = ", ".join(o.name for o in operands), ", ".join(o.type for o in operands)
        received = [
            part.receive(caller, own) for part, own in zip(self._parts, inputs, strict=True)
        ]
        results = ", ".join(name for own_names, _ in received for name in own_names)
        caller.lines.append(
            f"{results} = util.call @{self.name}({names}) : ({types}) -> ({self._result_types})"
        )
        for _, outputs in received:
            outputs.measure(caller)
        return [outputs for _, outputs in received]


def structure_of(theta: Theta) -> Hashable:
    """Equal for trees that trace alike: everything but the values of the weights."""
    leaves = theta.flatten()
    quantizers = [leaf for leaf in leaves.values() if isinstance(leaf, Quantizer) and leaf.planes]
    return (
        *((n, json.dumps(leaf.to_record()), leaf.plane_types) for n, leaf in leaves.items()),
        # Layers whose static scales happen to be equal are fused.
        *(a.rounds_like(b) for index, a in enumerate(quantizers) for b in quantizers[:index]),
    )


def types_of(inputs: Inputs) -> Hashable:
    return tuple((storage_of(x).type, getattr(x, "columns", None)) for x in inputs.values())


def free_sizes(inputs: Iterable[Symbol | Value]) -> list[Value]:
    shapes = (x.buffer.shape for x in inputs if isinstance(x, Symbol))
    return [size for shape in shapes for size in shape if isinstance(size, Value)]


def format_function(header: str, lines: Sequence[str]) -> str:
    return "\n  ".join([header + " {", *lines]) + "\n}"


def mirror(trace: Trace, given: Symbol | Value) -> Symbol | Value:
    """A new argument of the same type."""
    name = trace.new_name()
    if isinstance(given, Value):
        return Value(trace, name, given.element)
    buffer = replace(given.buffer, name=name)
    buffer.shape = tuple(
        _size_of(trace, buffer, axis, size.largest) if isinstance(size, Value) else size
        for axis, size in enumerate(buffer.shape)
    )
    return Symbol(trace, buffer, given.columns)


def _size_of(trace: Trace, buffer: Buffer, axis: int, largest: int) -> Value:
    size = trace.op(f"tensor.dim {buffer.name}, {trace.index(axis)} : {buffer.type}", "index")
    size.largest = largest
    return size


def storage_of(given: Symbol | Value) -> Buffer | Value:
    return given.buffer if isinstance(given, Symbol) else given


def _declare(argument: Symbol | Value) -> str:
    return f"{storage_of(argument).name}: {storage_of(argument).type}"
