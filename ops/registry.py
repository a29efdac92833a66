"""Ops, and the kernels that stand in for them at export."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

from sharktank_like.ops.checks import Check, NoKernelError, is_symbol
from sharktank_like.support.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")
Emit = TypeVar("Emit", bound=Callable[..., Any])
Interceptor = Callable[["Op[..., Any]", dict[str, Any]], Any]

_interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


@dataclass(frozen=True)
class Target:
    """The machine that a module is made for."""

    name: str
    backend: str
    """The family of kernels that serves it."""
    features: frozenset[str]
    flags: tuple[str, ...]
    """What tells `iree-compile` about it."""

    @property
    def backends(self) -> tuple[str, ...]:
        """Portable kernels link beside Triton's, so one that a user wrote serves both."""
        return ("triton", "gpu") if self.backend == "triton" else (self.backend,)


@dataclass(frozen=True)
class Kernel:
    name: str
    backend: str
    priority: int
    emit: Callable[..., Any]
    """Takes the trace and the op's arguments; writes MLIR and returns what the op would."""
    accepts: Callable[..., bool]
    """Takes the target, and the op's arguments by name."""
    drawback: str | None
    """What makes this a slow fallback, if it is one. Export reports it."""

    @classmethod
    def elsewhere(cls, name: str, drawback: str | None) -> "Kernel":
        """Names, in the manifest, code that no kernel of ours wrote."""
        return cls(name, "", 0, lambda *_: None, lambda *_: False, drawback)


class Op(Generic[P, R]):
    """Runs its definition on torch tensors. On a trace's symbols, it has a kernel write MLIR."""

    def __init__(self, definition: Callable[P, R], check: Callable[..., None]) -> None:
        functools.update_wrapper(self, definition)
        self.name, self._check = definition.__name__, check
        self.definition: Callable[..., R] = definition
        self._signature = inspect.signature(definition)
        self.kernels: list[Kernel] = []

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        arguments, interceptor = self.bind(*args, **kwargs), _interceptor.get()
        return self.run(arguments) if interceptor is None else interceptor(self, arguments)

    def run(self, arguments: dict[str, Any]) -> R:
        first, *_ = arguments.values()
        check = Check(self.name, is_traced=is_symbol(first))
        self._check(check, **arguments)
        if check.is_traced:
            return first.trace.apply(self, **arguments)
        return self.definition(**arguments)

    def bind(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """All the arguments by name, in the definition's order."""
        call = self._signature.bind(*args, **kwargs)
        call.apply_defaults()
        # The check would use up an iterator, and leave nothing for the definition.
        return {k: list(v) if isinstance(v, Iterator) else v for k, v in call.arguments.items()}

    def kernel(
        self,
        backend: str,
        name: str | None = None,
        *,
        priority: int = 0,
        accepts: Callable[..., bool] = lambda target, **arguments: True,
        drawback: str | None = None,
    ) -> Callable[[Emit], Emit]:
        """Registers a kernel. Of those that accept a call, the highest priority wins."""

        def register(emit: Emit) -> Emit:
            kernel = Kernel(name or emit.__name__, backend, priority, emit, accepts, drawback)
            self.kernels.append(kernel)
            return emit

        return register

    def kernel_forms(
        self, backend: str, form_of: Callable[..., str | None], drawbacks: Mapping[str, str | None]
    ) -> Callable[[Emit], Emit]:
        """Registers a function that writes several forms, so that the manifest can tell them apart.

        `form_of` is called like `accepts`, and returns a key of `drawbacks`, or None to decline.
        """

        def accepts(name: str) -> Callable[..., bool]:
            return lambda target, **arguments: form_of(target, **arguments) == name

        def register(emit: Emit) -> Emit:
            for name, drawback in drawbacks.items():
                self.kernel(backend, name, accepts=accepts(name), drawback=drawback)(emit)
            return emit

        return register

    def choose(self, target: Target, arguments: dict[str, Any]) -> Kernel:
        able = [
            kernel
            for kernel in self.kernels
            if kernel.backend in target.backends and kernel.accepts(target, **arguments)
        ]
        if not able:
            raise NoKernelError(f"no kernel for {target.name} accepts this call of {self.name}")
        priority = max(kernel.priority for kernel in able)
        able = [kernel for kernel in able if kernel.priority == priority]
        best, *tied = [kernel for kernel in able if kernel.backend == target.backend] or able
        if tied:  # otherwise the order of imports would decide
            raise InputError(
                f"the kernels {best.name} and {tied[0].name} both accept this call of {self.name} "
                f"at priority {priority}; give one a higher priority"
            )
        return best


@contextmanager
def intercepting(interceptor: Interceptor | None) -> Iterator[None]:
    """Meanwhile, this thread's calls of every op go to `interceptor`."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


def op(check: Callable[..., None]) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Makes a definition an op. `check` takes a `Check`, and the op's arguments by name."""
    return lambda definition: Op(definition, check)
