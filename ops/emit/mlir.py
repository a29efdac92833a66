"""Writes MLIR's scalar and vector arithmetic from ordinary-looking Python.

    total = code.variable(code.constant(0, "f32", lanes=16))
    for column in code.range(0, width, 16):
        total.set(total + x.load(column, 16) * 2)

Operators emit one op each. Numbers become constants, and scalars broadcast to match vectors. The
body of a `for` runs once in Python and becomes an `scf.for`; variables are carried through it.
"""

import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

Operand: TypeAlias = "Value | float"
Size: TypeAlias = "Value | int"
"""An index that is known at export, or only when the code runs."""


def type_of(element: str, lanes: int) -> str:
    return f"vector<{lanes}x{element}>" if lanes else element


def _bits(element: str) -> int:
    return 64 if element == "index" else int(re.findall(r"\d+", element)[0])


class Value:
    """An SSA value: a scalar if `lanes` is 0, else a vector."""

    largest = 1
    """For a tensor's size: what it comes to in the largest call that the runtime makes."""

    def __init__(self, code: "Code", name: str, element: str, lanes: int = 0) -> None:
        self.code, self.name, self.element, self.lanes = code, name, element, lanes

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.element.startswith(("f", "bf"))

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time; use Code.when or Value.select")

    def __add__(self, other: Operand) -> "Value":
        return self._binary("addf", "addi", other)

    def __sub__(self, other: Operand) -> "Value":
        return self._binary("subf", "subi", other)

    def __rsub__(self, other: Operand) -> "Value":
        return self._like(other) - self

    def __mul__(self, other: Operand) -> "Value":
        return self._binary("mulf", "muli", other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary("divf", None, other)

    def __rtruediv__(self, other: Operand) -> "Value":
        return self._like(other) / self

    def __floordiv__(self, other: Operand) -> "Value":
        return self._binary(None, "divui", other)

    def __mod__(self, other: Operand) -> "Value":
        return self._binary(None, "remui", other)

    def __and__(self, other: Operand) -> "Value":
        return self._binary(None, "andi", other)

    def __or__(self, other: Operand) -> "Value":
        return self._binary(None, "ori", other)

    def __xor__(self, other: Operand) -> "Value":
        return self._binary(None, "xori", other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary(None, "shli", other)

    def __rshift__(self, other: Operand) -> "Value":
        """Shifts zeros in."""
        return self._binary(None, "shrui", other)

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("olt", "slt", other)

    def __le__(self, other: Operand) -> "Value":
        return self._compare("ole", "sle", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare("ogt", "sgt", other)

    def __ge__(self, other: Operand) -> "Value":
        return self._compare("oge", "sge", other)

    def equals(self, other: Operand) -> "Value":
        return self._compare("oeq", "eq", other)

    def differs_from(self, other: Operand) -> "Value":
        return self._compare("une", "ne", other)

    def at_least(self, other: Operand) -> "Value":
        """The larger of the two. If this value is NaN, it stays so."""
        return (self < other).select(other, self)

    def at_most(self, other: Operand) -> "Value":
        return (self > other).select(other, self)

    def select(self, if_true: Operand, if_false: Operand) -> "Value":
        """On a condition. At least one of the choices must be a Value."""
        model = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(model, Value)
        a, b = model.broadcast(self.lanes)._matched(if_true, if_false)[1:]
        mask = self.broadcast(a.lanes)
        return a._derive(f"arith.select {mask}, {a}, {b} : {mask.type}, {a.type}")

    def fma(self, factor: Operand, addend: Operand) -> "Value":
        """`self * factor + addend`, rounded once."""
        a, b, c = self._matched(factor, addend)
        return a._derive(f"{'vector' if a.lanes else 'math'}.fma {a}, {b}, {c} : {a.type}")

    def math(self, function: str, *others: Operand) -> "Value":
        """A function of the math dialect, such as `exp` or `absf`."""
        operands = self._matched(*others)
        text = f"math.{function} {', '.join(map(str, operands))} : {operands[0].type}"
        return operands[0]._derive(text)

    def magnitude_bits(self) -> "Value":
        """An f32's magnitude as an i32. These order as the floats do, and compare faster."""
        return self.view("i32") & 0x7FFFFFFF

    def reduce(self, kind: str) -> "Value":
        """Combines the lanes: `kind` is `add`, `maxnumf` or another of MLIR's."""
        any_order = " fastmath<reassoc>" if self.is_float else ""
        text = f"vector.reduction <{kind}>, {self}{any_order} : {self.type} into {self.element}"
        return self.code.op(text, self.element)

    def broadcast(self, lanes: int) -> "Value":
        if self.lanes or not lanes:
            return self
        return self._convert("vector.broadcast", self.element, lanes)

    def halves(self) -> tuple["Value", "Value"]:
        middle = self.lanes // 2
        return self.shuffled(self, range(middle)), self.shuffled(self, range(middle, self.lanes))

    def joined(self, other: "Value") -> "Value":
        return self.shuffled(other, range(self.lanes + other.lanes))

    def shuffled(self, other: "Value", lanes: Sequence[int]) -> "Value":
        text = f"vector.shuffle {self}, {other} {list(lanes)} : {self.type}, {other.type}"
        return self.code.op(text, self.element, len(lanes))

    def to(self, element: str, *, signed: bool = True) -> "Value":
        """Converts to another element type."""
        if element == self.element:
            return self
        wider = _bits(element) > _bits(self.element)
        if "index" in (element, self.element):
            op = "index_cast"
        elif element.startswith("f"):
            op = ("extf" if wider else "truncf") if self.is_float else "sitofp"
        elif self.is_float:
            op = "fptosi"
        else:
            op = ("extsi" if signed else "extui") if wider else "trunci"
        return self._convert(f"arith.{op}", element, self.lanes)

    def view(self, element: str) -> "Value":
        """The same bits as another element type."""
        if element == self.element:
            return self
        lanes = self.lanes * _bits(self.element) // _bits(element)
        op = "arith.bitcast" if lanes == self.lanes else "vector.bitcast"
        return self._convert(op, element, lanes)

    def _convert(self, op: str, element: str, lanes: int) -> "Value":
        text = f"{op} {self} : {self.type} to {type_of(element, lanes)}"
        return self.code.op(text, element, lanes)

    def _derive(self, text: str) -> "Value":
        return self.code.op(text, self.element, self.lanes)

    def _like(self, other: Operand) -> "Value":
        if isinstance(other, Value):
            return other
        return self.code.constant(other, self.element, self.lanes)

    def _matched(self, *others: Operand) -> list["Value"]:
        values = [self, *map(self._like, others)]
        lanes = max(value.lanes for value in values)
        return [value.broadcast(lanes) for value in values]

    def _binary(self, for_floats: str | None, for_integers: str | None, other: Operand) -> "Value":
        op = for_floats if self.is_float else for_integers
        if op is None:
            raise TypeError(f"this operator does not apply to {self.type}")
        a, b = self._matched(other)
        return a._derive(f"arith.{op} {a}, {b} : {a.type}")

    def _compare(self, for_floats: str, for_integers: str, other: Operand) -> "Value":
        a, b = self._matched(other)
        op = f"cmpf {for_floats}" if self.is_float else f"cmpi {for_integers}"
        return self.code.op(f"arith.{op}, {a}, {b} : {a.type}", "i1", a.lanes)


class Variable(Value):
    """A value that can be reassigned, also inside loops. It lives in a register."""

    def set(self, value: Operand) -> None:
        self.name = self._like(value).broadcast(self.lanes).name


class Code:
    """The body of a function."""

    def __init__(self, prefix: str = "v") -> None:
        self.lines: list[str] = []
        self._prefix = prefix
        self._numbers = itertools.count()
        self._variables: list[Variable] = []

    def new_name(self) -> str:
        return f"%{self._prefix}{next(self._numbers)}"

    def op(self, text: str, element: str, lanes: int = 0) -> Value:
        """Emits an op that has one result."""
        value = Value(self, self.new_name(), element, lanes)
        self.lines.append(f"{value} = {text}")
        return value

    def constant(self, number: float, element: str, lanes: int = 0) -> Value:
        literal = _literal(number, element)
        literal = f"dense<{literal}>" if lanes else literal
        return self.op(f"arith.constant {literal} : {type_of(element, lanes)}", element, lanes)

    def vector(self, numbers: Sequence[float], element: str) -> Value:
        literals = ", ".join(_literal(number, element) for number in numbers)
        text = f"arith.constant dense<[{literals}]> : {type_of(element, len(numbers))}"
        return self.op(text, element, len(numbers))

    def index(self, size: Size) -> Value:
        return size if isinstance(size, Value) else self.constant(size, "index")

    def variable(self, initial: Value) -> Variable:
        self._variables.append(Variable(self, initial.name, initial.element, initial.lanes))
        return self._variables[-1]

    def range(self, start: Size, stop: Size, step: Size = 1) -> Iterator[Value]:
        """A loop. Its body may not `break` or `return`."""
        start, stop, step = map(self.index, (start, stop, step))
        counter = Value(self, self.new_name(), "index")
        header = f"scf.for {counter} = {start} to {stop} step {step}"
        carried = list(self._variables)
        results = [self.new_name() for _ in carried]
        types = ", ".join(variable.type for variable in carried)
        if carried:
            arguments = []
            for variable in carried:
                initial, variable.name = variable.name, self.new_name()
                arguments.append(f"{variable} = {initial}")
            header += f" iter_args({', '.join(arguments)}) -> ({types})"
            header = f"{', '.join(results)} = {header}"
        with self._region(header):
            yield counter
            if carried:
                self.lines.append(f"scf.yield {', '.join(map(str, carried))} : {types}")
        for variable, result in zip(carried, results, strict=True):
            variable.name = result

    def repeat(self) -> Iterator[Variable]:
        """A loop that runs once, and again while its body sets the given condition."""
        carried, again = list(self._variables), Variable(self, "", "i1")
        results, types = [self.new_name() for _ in carried], ", ".join(v.type for v in carried)
        arguments = []
        for variable in carried:
            initial, variable.name = variable.name, self.new_name()
            arguments.append(f"{variable} = {initial}")
        header = f"scf.while ({', '.join(arguments)}) : ({types}) -> ({types})"
        with self._region(f"{', '.join(results)} = {header}"):
            yield again
            self.lines.append(f"scf.condition({again}) {', '.join(map(str, carried))} : {types}")
        passed = {self.new_name(): variable.type for variable in carried}
        with self._region("do"):
            self.lines.append(f"^again({', '.join(f'{n}: {t}' for n, t in passed.items())}):")
            self.lines.append(f"scf.yield {', '.join(passed)} : {types}")
        for variable, result in zip(carried, results, strict=True):
            variable.name = result

    def chunks(self, size: int, lanes: int) -> Iterator[tuple[Size, int]]:
        """Covers `size` with (start, lanes): a loop over whole chunks, then the short one."""
        whole = size - size % lanes
        if whole:
            for start in self.range(0, whole, lanes):
                yield start, lanes
        if size % lanes:
            yield whole, size % lanes

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """A branch, for its stores. It cannot change the variables around it."""
        before = [variable.name for variable in self._variables]
        outer, self._variables = self._variables, []  # so that no loop inside carries them
        with self._region(f"scf.if {condition}"):
            yield
        self._variables = outer
        if before != [variable.name for variable in self._variables]:
            raise TypeError("a variable was set inside Code.when; use Value.select")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Ends the life of the variables made inside, so that later loops do not carry them."""
        count = len(self._variables)
        yield
        del self._variables[count:]

    @contextmanager
    def _region(self, header: str) -> Iterator[None]:
        self.lines.append(header + " {")
        first = len(self.lines)
        with self.scope():
            yield
        self.lines[first:] = ["  " + line for line in self.lines[first:]]
        self.lines.append("}")


def quoted(text: str) -> str:
    """An MLIR string. Whatever a user's text holds, it stays text."""
    safe = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(safe)}"'


def _literal(number: float, element: str) -> str:
    if element == "f32":  # as bits, which is exact and can say infinity
        return "0x" + struct.pack(">f", number).hex().upper()
    return str(int(number))
