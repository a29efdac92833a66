"""Stands in for a GPU: the module's own launches go to Triton's interpreter."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sharktank_like.export.triton_executables import with_stand_ins
from sharktank_like.ops.emit.specialization import KernelSources
from sharktank_like.ops.kernels.triton.interpreter import Interpreter, StrayAccessError, running
from sharktank_like.support.errors import InputError

_REMEDY = "if kernels.json is damaged or from another Triton, build the bundle again"
_Callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))


class InterpretedKernels:
    """Modules that were made with it run only in this process, while it lives."""

    def __init__(self, sources: KernelSources) -> None:
        try:
            self._interpreter, self._names = Interpreter(sources), list(sources.kernels)
        except Exception as error:
            raise InputError(f"the kernels' source does not load ({error!r}); {_REMEDY}") from None
        self._callback = _Callback(self._launch)
        self._failure: BaseException | None = None
        self.strays: list[str] = []
        """The accesses outside a tensor. Each ended its launch."""

    def stand_in(self, mlir: str) -> str:
        address = ctypes.cast(self._callback, ctypes.c_void_p).value
        return with_stand_ins(mlir, self._interpreter.kernels, address or 0)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Goes around the calls of such a module."""
        with running():
            yield
        if self._failure is not None:
            raise self._failure

    def _launch(self, words: Any) -> None:
        if self._failure is not None:
            return
        name = self._names[words[0]]
        try:
            kernel = self._interpreter.kernels[name]
            split = 4 + len(kernel.pointers)
            scalars = words[split : split + kernel.scalar_count]
            self._interpreter.launch(name, words[1:4], words[4:split], scalars)
        except StrayAccessError as error:
            self.strays.append(f"{name} {error}")
        except Exception as error:
            self._failure = InputError(f"{name} cannot be interpreted ({error!r}); {_REMEDY}")
        except BaseException as error:  # even Ctrl-C cannot pass through IREE
            self._failure = error
