"""A dispatch: one function that IREE calls for each of a number of workgroups, in parallel."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from sharktank_like.ops.emit.executables import Executable
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Buffer, Symbol, Trace
from sharktank_like.ops.kernels.cpu.memory import Memory
from sharktank_like.ops.kernels.shared.elements import stored_type
from sharktank_like.ops.registry import Target

_UNBOUNDED = 2**40  # nothing reads a binding's declared size, so none is passed


def register_tile(target: Target) -> tuple[int, int]:
    """The (lanes, rows) of f32 sums that fit the vector registers, with room for the operands."""
    return (32, 8) if "avx512f" in target.features else (16, 6)


class CpuDispatch(Executable):
    def __init__(self, trace: Trace, workgroups: Size, rows: tuple[Size, ...] | None) -> None:
        super().__init__(trace)
        self.workgroups, self.rows = workgroups, rows
        self.lanes, self.most_rows = register_tile(trace.target)
        self._memrefs: dict[Buffer, str] = {}
        self.prologue.append(f"%unbounded = arith.constant {_UNBOUNDED} : index")
        self.workgroup = self.op("stream.dispatch.workgroup.id[0] : index", "index")

    def workload(self) -> list[str]:
        return [self.trace.index(self.workgroups).name]

    def count_workgroups(self, workload: list[str]) -> list[str]:
        counts = f"{workload[0]}, %one, %one : index, index, index"
        return ["%one = arith.constant 1 : index", f"stream.return {counts}"]

    def read(self, tensor: Symbol) -> Memory:
        return self._bind(tensor, is_input=True, is_output=False)

    def item(self, x: Symbol, index: Size) -> Value:
        return self.read(x).load(index)

    def write(self, tensor: Symbol) -> Memory:
        """For a tensor that this dispatch defines."""
        return self._bind(tensor, is_input=False, is_output=True)

    def update(self, tensor: Symbol) -> Memory:
        """For a tensor that this dispatch changes in place."""
        return self._bind(tensor, is_input=True, is_output=True)

    def stack(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Memory:
        """Scratch memory. IREE allows a dispatch 32 KiB."""
        name, memref = self.new_name(), f"memref<{rows * width}x{stored_type(dtype)}>"
        self.prologue.append(f"{name} = memref.alloca() alignment = 64 : {memref}")
        return Memory(self, name, memref, dtype, width)

    def sum_of(self, row: Memory, width: int, term: Callable[[Value], Value]) -> Value:
        return self._fold(row, width, term, "add", lambda a, b: a + b)

    def amax_of(self, row: Memory, width: int) -> Value:
        return self._fold(row, width, lambda v: v.math("absf"), "maxnumf", Value.at_least)

    def _fold(
        self,
        row: Memory,
        width: int,
        term: Callable[[Value], Value],
        kind: str,
        combine: Callable[[Value, Value], Value],
    ) -> Value:
        """Combines lane by lane, and across the lanes only at the end."""
        with self.scope():
            sizes = {min(width, self.lanes), width % self.lanes} - {0}
            partial = {n: self.variable(self.constant(0, "f32", n)) for n in sorted(sizes)}
            for column, lanes in self.chunks(width, self.lanes):
                partial[lanes].set(combine(partial[lanes], term(row.load(column, lanes))))
            return functools.reduce(combine, [value.reduce(kind) for value in partial.values()])

    def _bind(self, tensor: Symbol, *, is_input: bool, is_output: bool) -> Memory:
        memref = f"memref<?x{stored_type(tensor.dtype)}>"
        binding = self.bind(tensor.buffer, is_input=is_input, is_output=is_output)
        if tensor.buffer not in self._memrefs:
            self._memrefs[tensor.buffer] = self.new_name()
            self.prologue.append(
                f"{self._memrefs[tensor.buffer]} = stream.binding.subspan {binding}[%zero] "
                f": !stream.binding -> {memref}{{%unbounded}}"
            )
        stride = self.size(tensor.buffer.shape[-1])
        first = tensor.columns.start if tensor.columns else 0
        return Memory(self, self._memrefs[tensor.buffer], memref, tensor.dtype, stride, first)


@contextmanager
def per_workgroup(trace: Trace, name: str, workgroups: Size) -> Iterator[CpuDispatch]:
    """A dispatch of its own, whose workgroups may read anything."""
    trace.flush()
    code = CpuDispatch(trace, workgroups, rows=None)
    code.names.append(name)
    yield code
    code.close()


@contextmanager
def per_row(trace: Trace, name: str, x: Symbol) -> Iterator[tuple[CpuDispatch, Value]]:
    """Code for one row of `x`, that reads no other row of any activation.

    Neighbouring kernels of this kind share one dispatch. Each still stores its result, so
    validation can look at the very code that ships.
    """
    code = trace.joinable(CpuDispatch)
    if code is None or code.rows != x.shape[:-1]:
        code = trace.begin(CpuDispatch(trace, x.count_rows(), x.shape[:-1]))
    code.names.append(name)
    with code.scope():
        yield code, code.workgroup
