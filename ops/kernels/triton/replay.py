"""Spares the interpreter from working out the same types again for each program of a launch.

That is nine tenths of its time. So one program is interpreted in full, and the operations on arrays
that it comes to are recorded. The next programs repeat those, as long as they take the same
branches.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_MOST_RECORDINGS = 8


class _Operation(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    varying: list[tuple[int, int]]
    """For each argument that differs between programs: its place, and the number of its value."""
    outcome: int | None = None
    """For a branch or a loop's bound, what it came to."""


class Recording:
    """What one program did that depends on which program it is. The rest is the same for all."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.is_complete = True
        self.operations: list[_Operation] = []
        self._known = {id(handle): handle for handle in arguments}  # kept alive, as ids are reused
        self._numbers: dict[int, int] = {}

    def record(
        self,
        function: Any,
        arguments: Sequence[Any],
        *,
        varies: bool = False,
        decides: bool = False,
    ) -> Any:
        result = function(*arguments)
        handles = [(n, id(a)) for n, a in enumerate(arguments) if isinstance(a, TensorHandle)]
        self.is_complete &= all(key in self._known for _, key in handles)
        varying = [(place, self._numbers[key]) for place, key in handles if key in self._numbers]
        if varying or varies:
            outcome = result if decides else None
            self.operations.append(_Operation(function, tuple(arguments), varying, outcome))
        for handle in _handles_in(result):
            self.is_complete &= id(handle) not in self._known
            self._known[id(handle)] = handle
            if varying or varies:
                self._numbers[id(handle)] = len(self._numbers)
        return result

    def repeat(self) -> bool:
        """For the current program. False if that goes another way, and has to start again."""
        values: list[Any] = []
        for function, recorded, varying, outcome in self.operations:
            arguments = list(recorded)
            for place, number in varying:
                arguments[place] = values[number]
            result = function(*arguments)
            if outcome is not None and result != outcome:
                return False
            values += _handles_in(result)
        return True


class Recorder:
    """Takes the place of the interpreter's builder, through which all operations go."""

    def __init__(self, builder: Any) -> None:
        self._builder, self._recording = builder, Recording([])

    def __getattr__(self, name: str) -> Any:
        member, varies = getattr(self._builder, name), name == "create_get_program_id"
        if not callable(member):
            return member
        return lambda *arguments: self._recording.record(member, arguments, varies=varies)

    def run(
        self, program: Callable[[], None], arguments: Sequence[Any], earlier: list[Recording]
    ) -> None:
        """Runs the current program. `earlier` are the recordings of its launch so far.

        A program that starts again stores some things twice, so it must not read what it stores.
        """
        if any(recording.repeat() for recording in earlier):
            return
        self._recording = Recording(arguments)
        program()
        if self._recording.is_complete and self._recording.operations:
            earlier[:] = [self._recording, *earlier][:_MOST_RECORDINGS]

    @contextmanager
    def as_builder(self) -> Iterator[None]:
        """Comes before the language is patched, which in Triton 3.6 takes hold of a builder."""
        with (
            mock.patch.object(interpreter, "interpreter_builder", self),
            mock.patch.object(interpreter.interpreter_semantic, "builder", self),
        ):
            yield

    @contextmanager
    def catching_the_rest(self) -> Iterator[None]:
        """Branches, reductions and scans do not go through the builder, so they are caught too."""

        def deciding(function: Any) -> Any:
            return lambda tensor: self._recording.record(function, [tensor.handle], decides=True)

        with ExitStack() as stack:
            branch = {"__index__": deciding(_as_integer), "__bool__": deciding(_is_true)}
            stack.enter_context(mock.patch.multiple(tl.tensor, **branch))
            for kind in (interpreter.ReduceOps, interpreter.ScanOps):
                recorded = self._recorded(kind.apply_impl)
                stack.enter_context(mock.patch.object(kind, "apply_impl", recorded))
            yield

    def _recorded(self, apply: Any) -> Any:
        def recorded(operation: Any, tensors: Sequence[Any]) -> Any:
            def on_handles(*handles: Any) -> Any:
                pairs = zip(handles, tensors, strict=True)
                return apply(operation, tuple(tl.tensor(h, like.type) for h, like in pairs))

            return self._recording.record(on_handles, [tensor.handle for tensor in tensors])

        return recorded


def _as_integer(handle: Any) -> int:
    return int(handle.data.item())


def _is_true(handle: Any) -> bool:
    return handle.data.size > 1 or bool(handle.data)


def _handles_in(result: Any) -> list[Any]:
    if isinstance(result, TensorHandle):
        return [result]
    items = result if isinstance(result, tuple | list) else [result]
    handles = (item.handle if isinstance(item, tl.tensor) else item for item in items)
    return [handle for handle in handles if isinstance(handle, TensorHandle)]
