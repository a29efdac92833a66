"""One `stream.executable`, and the call that dispatches it."""

import hashlib
import textwrap
from abc import ABC, abstractmethod
from dataclasses import dataclass

from sharktank_like.ops.emit.mlir import Code, Size, Value
from sharktank_like.ops.emit.tracing import Buffer, Symbol, Trace


@dataclass
class _Binding:
    argument: str
    is_input: bool
    is_output: bool = False


class Executable(Code, ABC):
    """Collects a kernel's code, and the tensors and sizes that it turns out to need.

    Bindings have no type of their own, so a kernel may see a tensor in any shape and type.
    """

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.names: list[str] = []
        self.prologue = ["%zero = arith.constant 0 : index"]
        self.sizes: dict[str, Value] = {}
        """By their names in the calling function."""
        self._bindings: dict[Buffer, _Binding] = {}

    @abstractmethod
    def workload(self) -> list[str]:
        """Values of the calling function, from which `count_workgroups` starts."""

    @abstractmethod
    def count_workgroups(self, workload: list[str]) -> list[str]:
        """Code that ends by returning three counts."""

    @abstractmethod
    def item(self, x: Symbol, index: Size) -> Value:
        """One element of a vector, or of a tensor that has one per row."""

    def size(self, size: Size) -> Size:
        """Makes one of the calling function's sizes known in here."""
        if isinstance(size, int):
            return size
        return self.sizes.setdefault(size.name, Value(self, f"%size{len(self.sizes)}", "index"))

    def bind(self, buffer: Buffer, *, is_input: bool, is_output: bool) -> str:
        """A tensor that is first bound as an output is defined by this dispatch."""
        self.trace.require(buffer)
        new = _Binding(f"%binding{len(self._bindings)}", is_input)
        binding = self._bindings.setdefault(buffer, new)
        binding.is_output |= is_output
        return binding.argument

    def close(self) -> None:
        """Adds the executable to the module, and its call to the trace."""
        trace, workload = self.trace, self.workload()
        inputs = [buffer for buffer, binding in self._bindings.items() if binding.is_input]
        outputs = [buffer for buffer, binding in self._bindings.items() if binding.is_output]
        name = self._define(inputs, [b for b in outputs if b not in inputs], len(workload))

        operands = [*(buffer.name for buffer in inputs), *self.sizes]
        types = [*(buffer.type + buffer.dims for buffer in inputs), *["index"] * len(self.sizes)]
        results = []
        for buffer in outputs:
            results.append((buffer.name if buffer in inputs else buffer.type) + buffer.dims)
            if buffer in inputs:
                buffer.name = trace.new_name()
        names = ", ".join(buffer.name for buffer in outputs)
        placement = trace.library.placed_on(trace.queue_of(trace.device))
        call = f"@{name}::@{name}" + (f"[{', '.join(workload)}]" if workload else "")
        trace.lines.append(
            f"{names} = flow.dispatch {call}({', '.join(operands)}){placement} "
            f": ({', '.join(types)}) -> ({', '.join(results)})"
        )

    def _define(self, inputs: list[Buffer], outputs: list[Buffer], workload_size: int) -> str:
        arguments = [
            *(f"{self._bindings[buffer].argument}: !stream.binding" for buffer in inputs),
            *(f"{size}: index" for size in self.sizes.values()),
            *(f"{self._bindings[buffer].argument}: !stream.binding" for buffer in outputs),
        ]
        workload = [f"%work{number}" for number in range(workload_size)]
        declared = ", ".join(f"{name}: index" for name in workload)
        counting = textwrap.indent("\n".join(self.count_workgroups(workload)), " " * 4)
        body = textwrap.indent("\n".join([*self.prologue, *self.lines]), " " * 6)
        digest = hashlib.sha256(f"{arguments}{body}".encode()).hexdigest()[:8]
        name = "_".join([*self.names, digest])
        self.trace.library.executables[name] = f"""\
stream.executable private @{name} {{
  stream.executable.export public @{name} workgroups({declared}) -> (index, index, index) {{
{counting}
  }}
  builtin.module {{
    func.func @{name}({", ".join(arguments)}) {{
{body}
      return
    }}
  }}
}}"""
        return name
