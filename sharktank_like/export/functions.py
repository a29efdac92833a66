"""Private functions: a layer traced once, with its weights as arguments, and called often."""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sharktank_like.models.step import Tap
from sharktank_like.ops.mlir import Size, Value
from sharktank_like.ops.tracing import Buffer, Library, Symbol, Trace
from sharktank_like.types.quantizers import Quantizer
from sharktank_like.types.theta import Theta

Inputs = Mapping[str, Symbol | Value]
Body = Callable[[Theta, Tap, dict[str, Any]], Sequence[Any]]
"""Takes a Theta, a tap and the inputs by name, and returns the results."""


@dataclass(frozen=True)
class Outputs:
    results: list[Symbol]
    taps: dict[str, Symbol]


class Function:
    def __init__(self, name: str, library: Library, body: Body, theta: Theta, like: Inputs) -> None:
        self.name = name
        self.trace = trace = Trace(library)
        self._inputs = {key: _mirror(trace, given) for key, given in like.items()}
        declarations = [_declare(argument) for argument in self._inputs.values()]
        tensors = [given.buffer for given in self._inputs.values() if isinstance(given, Symbol)]
        names_on_entry = [buffer.name for buffer in tensors]
        taps: dict[str, Symbol] = {}

        def tap(name: str, value: Any) -> Any:
            taps[name] = value
            return value

        self._outputs = Outputs(list(body(theta, tap, dict(self._inputs))), taps)
        trace.flush()
        updated = [b for b, name in zip(tensors, names_on_entry, strict=True) if b.name != name]
        produced = (symbol.buffer for symbol in (*self._outputs.results, *taps.values()))
        self._returned = list(dict.fromkeys([*updated, *produced]))

        declarations += map(_declare, trace.parameters.values())
        self._result_types = ", ".join(buffer.type for buffer in self._returned)
        returned = ", ".join(buffer.name for buffer in self._returned)
        self.text = format_function(
            f"util.func private @{name}({', '.join(declarations)}) -> ({self._result_types})",
            [*trace.lines, f"util.return {returned} : {self._result_types}"],
        )

    def call(self, caller: Trace, inputs: Inputs, parameters: Sequence[Symbol]) -> Outputs:
        sizes: dict[Size, Size] = {}
        buffers: dict[Buffer, Buffer] = {}
        for key, given in inputs.items():
            ours = self._inputs[key]
            if isinstance(ours, Symbol) and isinstance(given, Symbol):
                sizes |= zip(ours.buffer.shape, given.buffer.shape, strict=True)
                buffers[ours.buffer] = given.buffer
        operands = [_storage(given) for given in (*inputs.values(), *parameters)]
        names, types = ", ".join(o.name for o in operands), ", ".join(o.type for o in operands)

        for buffer in self._returned:
            shape = tuple(sizes.get(size, size) for size in buffer.shape)
            buffers.setdefault(buffer, replace(buffer, shape=shape)).name = caller.new_name()
        results = ", ".join(buffers[buffer].name for buffer in self._returned)
        caller.lines.append(
            f"{results} = util.call @{self.name}({names}) : ({types}) -> ({self._result_types})"
        )

        def theirs(symbol: Symbol) -> Symbol:
            return Symbol(caller, buffers[symbol.buffer], symbol.columns)

        taps = {name: theirs(symbol) for name, symbol in self._outputs.taps.items()}
        return Outputs([theirs(symbol) for symbol in self._outputs.results], taps)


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
    return tuple((_storage(x).type, getattr(x, "columns", None)) for x in inputs.values())


def format_function(header: str, lines: Sequence[str]) -> str:
    return "\n  ".join([header + " {", *lines]) + "\n}"


def _mirror(trace: Trace, given: Symbol | Value) -> Symbol | Value:
    """A new argument of the same type."""
    name = trace.new_name()
    if isinstance(given, Value):
        return Value(trace, name, given.element)
    shape = tuple(
        trace.op(f"tensor.dim {name}, {trace.index(axis)} : {given.buffer.type}", "index")
        if isinstance(size, Value)
        else size
        for axis, size in enumerate(given.buffer.shape)
    )
    return Symbol(trace, Buffer(name, shape, given.dtype), given.columns)


def _storage(given: Symbol | Value) -> Buffer | Value:
    return given.buffer if isinstance(given, Symbol) else given


def _declare(argument: Symbol | Value) -> str:
    return f"{_storage(argument).name}: {_storage(argument).type}"
