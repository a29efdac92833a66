"""Writes linalg from a Python function that gives one element of the result.

    def element(code, row, column):
        return code.at(x, row, column) * code.item(weight, column)

    y = compute(trace, "scale", x.shape, x.dtype, element)

Every tensor is seen as a matrix: its last axis is the column, and the others make the row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from sharktank_like.ops.emit.executables import Executable
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.shared.elements import from_stored, stored_type, to_stored

_LARGEST_SIZE = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor inside a dispatch."""

    name: str
    shape: tuple[Size, ...]
    element: str

    @property
    def type(self) -> str:
        sizes = ("?" if isinstance(size, Value) else str(size) for size in self.shape)
        return f"tensor<{'x'.join([*sizes, self.element])}>"

    @property
    def dynamic_sizes(self) -> str:
        return ", ".join(size.name for size in self.shape if isinstance(size, Value))


class _Axis(Value):
    """A loop's own counter. Reading at these alone lets IREE see the access pattern."""

    number: int


class GpuDispatch(Executable):
    def __init__(self, trace: Trace, name: str) -> None:
        trace.flush()
        super().__init__(trace)
        self.names.append(name)
        self._known_sizes: dict[str, Value] = {}
        self._loaded: dict[object, Tensor] = {}
        self._operands: dict[tuple[Tensor, str], str] = {}

    def workload(self) -> list[str]:
        return list(self.sizes)

    def count_workgroups(self, workload: list[str]) -> list[str]:
        counts = f"iree_tensor_ext.dispatch.workgroup_count_from_slice({', '.join(workload)})"
        return [f"%x, %y, %z = {counts}", "stream.return %x, %y, %z : index, index, index"]

    def size(self, size: Size, *, tokens: bool = True) -> Size:
        """Unless IREE knows that a count of `tokens` is whole tiles, matrix instructions vanish."""
        if isinstance(size, int):
            return size
        if size.name not in self._known_sizes:
            number, argument = len(self.sizes), super().size(size)
            multiple = math.gcd(self.trace.library.page_stride, 64) if tokens else 1
            facts = f"umin = {multiple if tokens else 0}, umax = {_LARGEST_SIZE}, udiv = {multiple}"
            self.prologue += [
                f"%assumed{number} = util.assume.int {argument}<{facts}> : index",
                f"%known{number} = iree_tensor_ext.dispatch.workload.ordinal %assumed{number}, "
                f"{number} : index",
            ]
            self._known_sizes[size.name] = Value(self, f"%known{number}", "index")
        return self._known_sizes[size.name]

    def at(self, x: Symbol, row: Size, column: Size) -> Value:
        return from_stored(self.raw(x, row, column), x.dtype)

    def item(self, x: Symbol, index: Size) -> Value:
        if x.dtype == torch.int64:  # by its low half, as not every GPU has 64-bit integers
            count = self.size(self.trace.product(*x.shape), tokens=False)
            return self.read(self.load(x, (count, 2), "i32"), index, 0).to("index")
        shape = [self.size(self.trace.product(*x.buffer.shape))]
        return from_stored(self.read(self.load(x, shape, stored_type(x.dtype)), index), x.dtype)

    def raw(self, x: Symbol, row: Size, column: Size) -> Value:
        return self.read(self.load(x, self.matrix_shape(x), stored_type(x.dtype)), row, column)

    def matrix_shape(self, x: Symbol) -> tuple[Size, Size]:
        return self.size(x.count_rows()), self.size(x.buffer.shape[-1])

    def load(
        self, x: Symbol, shape: Sequence[Size], element: str, *, update: bool = False
    ) -> Tensor:
        """`x`, with its buffer seen in `shape`."""
        key = (x, len(shape), element)
        if key not in self._loaded:
            access = "readwrite" if update else "readonly"
            source, source_type = self._subspan(x, shape, element, access)
            sizes = (*shape[:-1], len(x.columns)) if x.columns else tuple(shape)
            tensor = self._loaded[key] = Tensor(self.new_name(), sizes, element)
            extent = _extent(sizes, x.columns.start if x.columns else 0)
            self.prologue.append(
                f"{tensor.name} = iree_tensor_ext.dispatch.tensor.load {source}, {extent} "
                f": {source_type} -> {tensor.type}"
            )
        return self._loaded[key]

    def store(self, tensor: Tensor, x: Symbol, *, update: bool = False) -> None:
        access = "readwrite" if update else "writeonly"
        target, target_type = self._subspan(x, tensor.shape, tensor.element, access)
        self.lines.append(
            f"iree_tensor_ext.dispatch.tensor.store {tensor.name}, {target}, "
            f"{_extent(tensor.shape, 0)} : {tensor.type} -> {target_type}"
        )
        self.close()

    def read(self, tensor: Tensor, *indices: Size) -> Value:
        axes = [index for index in indices if isinstance(index, _Axis)]
        if len(axes) < len(indices):
            place = ", ".join(self.index(index).name for index in indices)
            return self.op(f"tensor.extract {tensor.name}[{place}] : {tensor.type}", tensor.element)
        access = ", ".join(f"d{axis.number}" for axis in axes)
        name = self._operands.setdefault((tensor, access), self.new_name())
        return Value(self, name, tensor.element)

    def map(self, shape: Sequence[Size], element: Callable[..., Value]) -> Tensor:
        """`element` takes an index per axis."""
        return self._generic(shape, (), lambda axes, _: element(*axes))

    def reduce(
        self, shape: Sequence[Size], lengths: Sequence[Size], kind: str, term: Callable[..., Value]
    ) -> Tensor:
        """The f32 `sum` or `max` of `term` over further indices, which run up to `lengths`."""

        def combine(axes: Sequence[Value], total: Value) -> Value:
            value = term(*axes)
            if kind == "sum":
                return total + value
            return self.op(f"arith.maximumf {value}, {total} : f32", "f32")

        return self._generic(shape, lengths, combine, 0 if kind == "sum" else -math.inf)

    def multiply(self, left: Tensor, right: Tensor, summed_axes: int = 1) -> Tensor:
        """[..., M, K] times [..., N, K], summed in f32. K may be several axes."""

        def term(*axes: Value) -> Value:
            (*batch, m, n), k = axes[:-summed_axes], axes[-summed_axes:]
            factor = self.read(left, *batch, m, *k).to("f32")
            return factor * self.read(right, *batch, n, *k).to("f32")

        shape = (*left.shape[:-summed_axes], right.shape[-summed_axes - 1])
        return self.reduce(shape, left.shape[-summed_axes:], "sum", term)

    def _subspan(
        self, x: Symbol, shape: Sequence[Size], element: str, access: str
    ) -> tuple[str, str]:
        binding = self.bind(
            x.buffer, is_input=access != "writeonly", is_output=access != "readonly"
        )
        whole, name = Tensor("", tuple(shape), element), self.new_name()
        sizes = f"{{{whole.dynamic_sizes}}}" if whole.dynamic_sizes else ""
        full_type = f"!iree_tensor_ext.dispatch.tensor<{access}:{whole.type}>{sizes}"
        self.prologue.append(
            f"{name} = stream.binding.subspan {binding}[%zero] : !stream.binding -> {full_type}"
        )
        return name, full_type

    def _empty(self, shape: Sequence[Size], element: str) -> Tensor:
        tensor = Tensor(self.new_name(), tuple(shape), element)
        self.lines.append(f"{tensor.name} = tensor.empty({tensor.dynamic_sizes}) : {tensor.type}")
        return tensor

    def _filled(self, empty: Tensor, number: float) -> Tensor:
        tensor, value = Tensor(self.new_name(), empty.shape, "f32"), self.constant(number, "f32")
        operands = f"ins({value} : f32) outs({empty.name} : {empty.type})"
        self.lines.append(f"{tensor.name} = linalg.fill {operands} -> {tensor.type}")
        return tensor

    def _generic(
        self,
        shape: Sequence[Size],
        summed: Sequence[Size],
        body: Callable[[Sequence[Value], Value], Value],
        start: float = 0,
    ) -> Tensor:
        outside, self.lines, self._operands = self.lines, [], {}
        axes = [self._axis(number) for number in range(len(shape) + len(summed))]
        total = Value(self, self.new_name(), "f32")
        value = body(axes, total)
        inside, self.lines = self.lines, outside

        result = self._empty(shape, value.element)
        loops = [f"d{axis.number}" for axis in axes]
        if summed:
            result = self._filled(result, start)
            if not any(loops[-1] in access for _, access in self._operands):
                # linalg finds a loop's length on an operand
                bound = self._empty(summed[-1:], "f32")
                self._operands[bound, loops[-1]] = self.new_name()

        accesses = [*(access for _, access in self._operands), ", ".join(loops[: len(shape)])]
        maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({access})>" for access in accesses)
        kinds = ", ".join(['"parallel"'] * len(shape) + ['"reduction"'] * len(summed))
        tensors = [tensor for tensor, _ in self._operands]
        names, types = ", ".join(t.name for t in tensors), ", ".join(t.type for t in tensors)
        arguments = [f"{name}: {tensor.element}" for (tensor, _), name in self._operands.items()]
        output = Tensor(self.new_name(), result.shape, result.element)
        inputs = f"ins({names} : {types}) " if tensors else ""
        self.lines += [
            f"{output.name} = linalg.generic {{indexing_maps = [{maps}],",
            f"    iterator_types = [{kinds}]}} {inputs}outs({result.name} : {result.type}) {{",
            f"^body({', '.join([*arguments, f'{total}: {result.element}'])}):",
            *(f"  {line}" for line in inside),
            f"  linalg.yield {value} : {value.type}",
            f"}} -> {result.type}",
        ]
        return output

    def _axis(self, number: int) -> _Axis:
        axis = _Axis(self, self.op(f"linalg.index {number} : index", "index").name, "index")
        axis.number = number
        return axis


Element = Callable[[GpuDispatch, Value, Value], Value]
"""Takes a row and a column."""


def compute(
    trace: Trace, name: str, shape: Sequence[Size], dtype: torch.dtype, element: Element
) -> Symbol:
    """A dispatch that gives each element of a new tensor."""
    result, code = trace.new(shape, dtype), GpuDispatch(trace, name)
    size = code.matrix_shape(result)

    def half(row: Value, column: Value, which: Value) -> Value:
        low = element(code, row, column).to("i32")
        return which.equals(0).select(low, (low < 0).select(code.constant(-1, "i32"), 0))

    if dtype == torch.int64:
        code.store(code.map((*size, 2), half), result)
    else:
        code.store(code.map(size, lambda *at: to_stored(element(code, *at), dtype)), result)
    return result


def reduce_rows(
    trace: Trace, name: str, rows: Sequence[Size], length: Size, kind: str, term: Element
) -> Symbol:
    """A dispatch that gives f32 [*rows, 1]: for each row, the `sum` or `max` of its terms."""
    result, code = trace.new((*rows, 1), torch.float32), GpuDispatch(trace, name)
    count = code.size(result.count_rows())
    code.store(code.reduce([count], [code.size(length)], kind, lambda *at: term(code, *at)), result)
    return result


def _extent(sizes: Sequence[Size], first_column: int) -> str:
    offsets = ", ".join(["0"] * (len(sizes) - 1) + [str(first_column)])
    strides = ", ".join("1" * len(sizes))
    return f"offsets = [{offsets}], sizes = [{', '.join(map(str, sizes))}], strides = [{strides}]"
