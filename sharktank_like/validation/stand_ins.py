"""Runs a module on this CPU, in place of a device that is not here."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from sharktank_like.export.compiler import compile_file
from sharktank_like.export.targets import for_devices, resolve_target
from sharktank_like.ops.emit.specialization import KernelSources
from sharktank_like.ops.kernels import triton
from sharktank_like.ops.kernels.cpu import arm
from sharktank_like.runtime.devices import Placement
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_text, require_file

ON_A_STAND_IN = "on a stand-in for the device, the kernels compute what eager torch does"


class StandIn:
    """Compiles the same MLIR for this CPU. Triton's kernels, if there are any, are interpreted."""

    def __init__(self, sources: KernelSources | None) -> None:
        self._kernels = None
        if sources is not None:
            if problem := triton.problem():
                raise InputError(f"with no GPU, validation interprets the kernels, but {problem}")
            from sharktank_like.validation.interpreted import InterpretedKernels

            self._kernels = InterpretedKernels(sources)

    @property
    def interprets(self) -> bool:
        return self._kernels is not None

    def placement(self, asked: Placement) -> Placement:
        """The interpreter runs one launch at a time, on the caller's thread."""
        return Placement("local-sync") if self.interprets else asked

    def compile(self, mlir: Path, vmfb: Path, device_count: int = 1) -> None:
        require_file(mlir)
        text, mlir = read_text(mlir), vmfb.with_suffix(".mlir")
        if self._kernels is None:  # without the instructions of one architecture
            text = arm.spelled_out(text).replace('has_side_effects "pause"', 'has_side_effects ""')
        else:
            text = self._kernels.stand_in(text)
        mlir.write_text(text, encoding="utf-8")
        compile_file(mlir, vmfb, for_devices(resolve_target("cpu").flags, device_count))

    def serving(self) -> AbstractContextManager[None]:
        return nullcontext() if self._kernels is None else self._kernels.serving()

    def take_strays(self) -> list[str]:
        """The accesses outside a tensor since the last time."""
        if self._kernels is None:
            return []
        strays, self._kernels.strays = self._kernels.strays, []
        return strays

    def caveat(self, reason: str) -> str:
        ran = "The same MLIR ran, compiled for this CPU."
        if self.interprets:
            ran = "Its own kernels and launches ran in Triton's interpreter, on this CPU."
        return f"The device itself was NOT tested: {reason}. {ran}"
