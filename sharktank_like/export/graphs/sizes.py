"""Sizes that each call chooses. Torch has them as sympy expressions of the inputs' sizes."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
from torch.fx import Node

from sharktank_like.export.graphs.nodes import shape_of
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Trace
from sharktank_like.support.errors import InputError


def linear_form(expression: Any) -> tuple[Any, int, int]:
    """The symbol, factor and offset of an input's size, which is `factor * symbol + offset`."""
    if len(expression.free_symbols) == 1:
        (symbol,) = expression.free_symbols
        factor, offset = expression.coeff(symbol), expression.xreplace({symbol: 0})
        if expression == factor * symbol + offset:
            return symbol, int(factor), int(offset)
    raise InputError(f"an input's size is {expression}; name each dynamic size with a Dim")


def solve(inputs: Sequence[Node], shapes: Iterable[Sequence[Any]]) -> dict[Any, Any]:
    """Each symbol's value, from the inputs' shapes."""
    known: dict[Any, Any] = {}
    for node, shape in zip(inputs, shapes, strict=True):
        for expression, size in zip(shape_of(node), shape, strict=True):
            if not isinstance(expression, int):
                symbol, factor, offset = linear_form(expression)
                if symbol not in known:
                    known[symbol] = size if expression == symbol else (size - offset) // factor
    return known


def as_number(expression: Any, known: Mapping[Any, int]) -> Any:
    if not isinstance(expression, sympy.Basic):
        return expression
    value = expression.xreplace({symbol: sympy.Integer(size) for symbol, size in known.items()})
    if isinstance(value, sympy.logic.boolalg.BooleanAtom):
        return bool(value)
    return int(value) if value.is_Integer else float(value)


def _floor_divide(a: Value, b: Value) -> Value:
    return a.code.op(f"arith.floordivsi {a}, {b} : index", "index")


def _float(a: Value) -> Value:
    return a if a.is_float else a.to("i32").to("f32")


def _whole(a: Value) -> Value:
    return a.to("i32").to("index")


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": Value.at_least,
    "Min": Value.at_most,
    "And": operator.and_,
    "Or": operator.or_,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], _floor_divide),
    **dict.fromkeys(["Mod", "PythonMod"], lambda a, b: a - _floor_divide(a, b) * b),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], lambda a, b: _float(a) / _float(b)),
    "FloatPow": lambda a, b: _float(a).math("powf", _float(b)),
    "Equality": Value.equals,
    "Unequality": lambda a, b: (a < b) | (a > b),
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}
_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "ToFloat": _float,
    "TruncToInt": _whole,
    "FloorToInt": lambda a: _whole(a.math("floor")),
    "CeilToInt": lambda a: _whole(a.math("ceil")),
    "OpaqueUnaryFn_sqrt": lambda a: _float(a).math("sqrt"),
    "OpaqueUnaryFn_log": lambda a: _float(a).math("log"),
}


class Sizes:
    """Computes them in a trace, each once, so that kernels see which sizes are the same."""

    def __init__(self, trace: Trace, known: Mapping[Any, Value]) -> None:
        self._trace, self._known = trace, dict(known)

    def of(self, expression: Any) -> Size:
        return expression if isinstance(expression, int) else self.value(expression)

    def value(self, expression: Any) -> Value:
        if expression not in self._known:
            self._known[expression] = self._compute(expression)
        return self._known[expression]

    def _compute(self, expression: Any) -> Value:
        if expression.is_Number:
            element = "index" if expression.is_Integer else "f32"
            return self._trace.constant(as_number(expression, {}), element)
        kind, operands = type(expression).__name__, [self.value(a) for a in expression.args]
        if kind in ("Pow", "PowByNatural") and expression.args[1].is_Integer:
            kind, operands = "Mul", operands[:1] * int(expression.args[1])
        if any(operand.is_float for operand in operands):
            operands = [_float(operand) for operand in operands]
        if kind in _FUNCTIONS:
            return _FUNCTIONS[kind](*operands)
        if kind in _OPERATIONS and operands:
            return functools.reduce(_OPERATIONS[kind], operands)
        raise InputError(f"it computes {expression} from a dynamic size")
