"""A dispatch: one function that IREE calls for each of a number of workgroups, in parallel."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from sharktank_like.ops.emit.executables import Executable
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Buffer, Symbol, Trace
from sharktank_like.ops.kernels.cpu.memory import CACHE_LINE, Memory
from sharktank_like.ops.kernels.cpu.phases import Phase, Results, count_counters, write_phases
from sharktank_like.ops.kernels.cpu.processors import register_tile
from sharktank_like.ops.kernels.shared.channels import round_up
from sharktank_like.ops.kernels.shared.elements import stored_type

_UNBOUNDED = 2**40  # nothing reads a binding's declared size, so none is passed
_MOST_BINDINGS = 19  # before a kernel adds its own, as IREE allows 32


class CpuDispatch(Executable):
    """Kernels write its last phase. Only in decode does it get more than one."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.lanes, self.most_rows = register_tile(trace.target)
        self.phases: list[Phase] = []
        self.run_length = 1
        """How many neighbouring workgroups one core takes in a row. Phases see to that anyway."""
        self._memrefs: dict[Buffer, str] = {}
        self._results = Results(trace)
        self._stack_tops: list[int] = []
        self._stack_views: list[str] = []
        self.prologue.append(f"%unbounded = arith.constant {_UNBOUNDED} : index")

    @property
    def workgroup(self) -> Value:
        return self.phases[-1].workgroup

    @property
    def has_room(self) -> bool:
        return len(self._bindings) <= _MOST_BINDINGS

    def begin_phase(self, workgroups: Size, rows: tuple[Size, ...] | None) -> None:
        self.phases.append(Phase(workgroups, Value(self, self.new_name(), "index"), rows))
        self.lines = self.phases[-1].lines
        self._stack_tops.append(0)

    def close(self) -> None:
        if self._stack_views:
            stack = f"memref<{max(self._stack_tops)}xi8>"
            self.prologue.append(f"%stack = memref.alloca() alignment = {CACHE_LINE} : {stack}")
            self.prologue += [view.format(stack) for view in self._stack_views]
        if len(self.phases) == 1 and self.run_length == 1:
            self.prologue.append(f"{self.workgroup} = stream.dispatch.workgroup.id[0] : index")
        elif len(self.phases) == 1:
            self.lines, (phase,) = [], self.phases
            first = self.op("stream.dispatch.workgroup.id[0] : index", "index") * self.run_length
            phase.run(self, first, (first + self.run_length).at_most(self.size(phase.workgroups)))
        else:
            self.lines, self.names = [], [self.names[0], "to", self.names[-1]]
            pause = "pause" if "sse2" in self.trace.target.features else ""
            counters = self.trace.zeros(count_counters(self.phases), torch.int64)
            write_phases(self, self.phases, self.update(counters), pause)
        super().close()
        self._results.hand_out()

    def workload(self) -> list[str]:
        first, *others = self.phases
        count = first.workgroups
        if others:
            count = max(phase.shares for phase in self.phases)
        elif self.run_length > 1:
            count = (count + (self.run_length - 1)) // self.run_length
        return [self.trace.index(count).name]

    def count_workgroups(self, workload: list[str]) -> list[str]:
        counts = f"{workload[0]}, %one, %one : index, index, index"
        return ["%one = arith.constant 1 : index", f"stream.return {counts}"]

    def size(self, size: Size) -> Size:
        if isinstance(size, int) or size not in self.trace.stored_sizes:
            return super().size(size)
        sizes, index = self.trace.stored_sizes[size]
        return self.read(sizes).load_raw(index).to("index")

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
        """Scratch memory, which phases take turns in. IREE allows a dispatch 32 KiB."""
        name, memref = self.new_name(), f"memref<{rows * width}x{stored_type(dtype)}>"
        self._stack_views += [
            f"{name}_at = arith.constant {self._stack_tops[-1]} : index",
            f"{name} = memref.view %stack[{name}_at][] : {{}} to {memref}",
        ]
        self._stack_tops[-1] += round_up(rows * width * dtype.itemsize, CACHE_LINE)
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
        buffer, offset = tensor.buffer, 0
        is_new = not is_input and buffer not in self._memrefs
        if buffer in self._results.offsets or (is_new and self.trace.is_decoding):
            buffer, offset = self._results.joined, self._results.place(buffer)
        binding = self.bind(buffer, is_input=is_input, is_output=is_output)
        if tensor.buffer not in self._memrefs:
            name = self._memrefs[tensor.buffer] = self.new_name()
            self.prologue += [
                f"{name}_at = arith.constant {offset} : index",
                f"{name} = stream.binding.subspan {binding}[{name}_at] "
                f": !stream.binding -> {memref}{{%unbounded}}",
            ]
        stride = self.size(tensor.buffer.shape[-1])
        first = tensor.columns.start if tensor.columns else 0
        return Memory(self, self._memrefs[tensor.buffer], memref, tensor.dtype, stride, first)


def _with_new_phase(trace: Trace, workgroups: Size, rows: tuple[Size, ...] | None) -> CpuDispatch:
    code = trace.joinable(CpuDispatch)
    if code is None or not trace.is_decoding or not code.has_room:
        code = trace.begin(CpuDispatch(trace))
    code.begin_phase(workgroups, rows)
    return code


@contextmanager
def per_workgroup(trace: Trace, name: str, workgroups: Size) -> Iterator[CpuDispatch]:
    """Its workgroups may read anything that earlier kernels wrote."""
    code = _with_new_phase(trace, workgroups, rows=None)
    code.names.append(name)
    with code.scope():
        yield code
    if not trace.is_decoding:
        trace.flush()


@contextmanager
def per_row(trace: Trace, name: str, x: Symbol) -> Iterator[tuple[CpuDispatch, Value]]:
    """Code for one row of `x`, that reads no other row of any activation.

    Neighbouring kernels of this kind share one phase. Each still stores its result, so
    validation can look at the very code that ships.
    """
    code = trace.joinable(CpuDispatch)
    if code is None or code.phases[-1].rows != x.shape[:-1] or not code.has_room:
        code = _with_new_phase(trace, x.count_rows(), x.shape[:-1])
    code.names.append(name)
    with code.scope():
        yield code, code.workgroup
