"""A dispatch: one function that IREE calls for each of a number of workgroups, in parallel."""

import functools
import hashlib
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from sharktank_like.ops.cpu.memory import Memory, stored_type
from sharktank_like.ops.mlir import Code, Size, Value
from sharktank_like.ops.registry import Target
from sharktank_like.ops.tracing import Buffer, Symbol, Trace

_UNBOUNDED = 2**40  # nothing reads a binding's declared size, so none is passed


def register_tile(target: Target) -> tuple[int, int]:
    """The (lanes, rows) of f32 sums that fit the vector registers, with room for the operands."""
    return (32, 8) if "avx512f" in target.features else (16, 6)


@dataclass
class _Binding:
    argument: str
    memref: str
    is_input: bool
    is_output: bool = False


class Dispatch(Code):
    """Collects a kernel's code, and the tensors and sizes that it turns out to need."""

    def __init__(self, trace: Trace, workgroups: Size, rows: tuple[Size, ...] | None) -> None:
        super().__init__()
        self.trace, self.workgroups, self.rows = trace, workgroups, rows
        self.lanes, self.most_rows = register_tile(trace.target)
        self.names: list[str] = []
        self._prologue: list[str] = []
        self._bindings: dict[Buffer, _Binding] = {}
        self._sizes: dict[str, Value] = {}
        self.workgroup = self.op("stream.dispatch.workgroup.id[0] : index", "index")

    def size(self, size: Size) -> Size:
        """Makes one of the calling function's sizes known in here."""
        if isinstance(size, int):
            return size
        if size.name not in self._sizes:
            self._sizes[size.name] = Value(self, f"%size{len(self._sizes)}", "index")
        return self._sizes[size.name]

    def read(self, tensor: Symbol, dtype: torch.dtype | None = None) -> Memory:
        """`dtype` tells what the bytes hold, where the tensor's own type cannot."""
        return self._bind(tensor, dtype, is_input=True, is_output=False)

    def write(self, tensor: Symbol) -> Memory:
        """For a tensor that this dispatch defines."""
        return self._bind(tensor, None, is_input=False, is_output=True)

    def update(self, tensor: Symbol) -> Memory:
        """For a tensor that this dispatch changes in place."""
        return self._bind(tensor, None, is_input=True, is_output=True)

    def stack(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Memory:
        """Scratch memory. IREE allows a dispatch 32 KiB."""
        name, memref = self.new_name(), f"memref<{rows * width}x{stored_type(dtype)}>"
        self._prologue.append(f"{name} = memref.alloca() alignment = 64 : {memref}")
        return Memory(self, name, memref, dtype, width)

    def sum_of(self, row: Memory, width: int, term: Callable[[Value], Value]) -> Value:
        return self._fold(row, width, term, "add", lambda a, b: a + b)

    def amax_of(self, row: Memory, width: int) -> Value:
        return self._fold(row, width, lambda v: v.math("absf"), "maxnumf", Value.at_least)

    def close(self) -> None:
        """Adds the executable to the module, and its call to the trace."""
        trace = self.trace
        inputs = [buffer for buffer, binding in self._bindings.items() if binding.is_input]
        outputs = [buffer for buffer, binding in self._bindings.items() if binding.is_output]
        name = self._define(inputs, [buffer for buffer in outputs if buffer not in inputs])

        operands = [*(buffer.name for buffer in inputs), *self._sizes]
        types = [*(buffer.type + buffer.dims for buffer in inputs), *["index"] * len(self._sizes)]
        results = []
        for buffer in outputs:
            results.append((buffer.name if buffer in inputs else buffer.type) + buffer.dims)
            if buffer in inputs:
                buffer.name = trace.new_name()
        call = f"@{name}::@{name}[{trace.index(self.workgroups)}]({', '.join(operands)})"
        names, placement = ", ".join(b.name for b in outputs), trace.library.placed_on(trace.device)
        trace.lines.append(
            f"{names} = flow.dispatch {call}{placement} "
            f": ({', '.join(types)}) -> ({', '.join(results)})"
        )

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

    def _bind(
        self, tensor: Symbol, dtype: torch.dtype | None, *, is_input: bool, is_output: bool
    ) -> Memory:
        dtype = dtype or tensor.dtype
        memref = f"memref<?x{stored_type(dtype)}>"
        binding = self._bindings.get(tensor.buffer)
        if binding is None:
            number = len(self._bindings)
            binding = _Binding(f"%binding{number}", f"%memory{number}", is_input)
            self._bindings[tensor.buffer] = binding
            self._prologue.append(
                f"{binding.memref} = stream.binding.subspan {binding.argument}[%zero] "
                f": !stream.binding -> {memref}{{%unbounded}}"
            )
        binding.is_output |= is_output
        stride = self.size(tensor.buffer.shape[-1])
        first = tensor.columns.start if tensor.columns else 0
        return Memory(self, binding.memref, memref, dtype, stride, first)

    def _define(self, inputs: list[Buffer], outputs: list[Buffer]) -> str:
        arguments = [
            *(f"{self._bindings[buffer].argument}: !stream.binding" for buffer in inputs),
            *(f"{size}: index" for size in self._sizes.values()),
            *(f"{self._bindings[buffer].argument}: !stream.binding" for buffer in outputs),
        ]
        body = textwrap.indent("\n".join([*self._prologue, *self.lines]), " " * 6)
        digest = hashlib.sha256(f"{arguments}{body}".encode()).hexdigest()[:8]
        name = "_".join([*self.names, digest])
        self.trace.library.executables[name] = f"""\
stream.executable private @{name} {{
  stream.executable.export public @{name} workgroups(%count: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %count, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @{name}({", ".join(arguments)}) {{
      %zero = arith.constant 0 : index
      %unbounded = arith.constant {_UNBOUNDED} : index
{body}
      return
    }}
  }}
}}"""
        return name


@contextmanager
def per_workgroup(trace: Trace, name: str, workgroups: Size) -> Iterator[Dispatch]:
    """A dispatch of its own, whose workgroups may read anything."""
    trace.flush()
    code = Dispatch(trace, workgroups, rows=None)
    code.names.append(name)
    yield code
    code.close()


@contextmanager
def per_row(trace: Trace, name: str, x: Symbol) -> Iterator[tuple[Dispatch, Value]]:
    """Code for one row of `x`, that reads no other row of any activation.

    Neighbouring kernels of this kind share one dispatch. Each still stores its result, so
    validation can look at the very code that ships.
    """
    code = trace.open_dispatch
    if code is None or code.rows != x.shape[:-1]:
        trace.flush()
        code = trace.open_dispatch = Dispatch(trace, x.count_rows(), x.shape[:-1])
    code.names.append(name)
    with code.scope():
        yield code, code.workgroup
