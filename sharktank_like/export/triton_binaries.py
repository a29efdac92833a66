"""Compiles Triton kernels ahead of time, with no GPU, into objects that IREE links."""

import inspect
import os
import re
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import triton
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from sharktank_like.bundle.manifest import MachineCode
from sharktank_like.export.machine_code import read_amd, read_cubin
from sharktank_like.export.triton_executables import linked_executable
from sharktank_like.ops.emit.specialization import KernelSources, Specialization
from sharktank_like.ops.kernels.triton.chips import Chip
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import timed

Kernels = Mapping[str, tuple[Any, Specialization]]

_REMEDY = "export with --gpu-kernels portable"
_ALIGNMENT = 16  # IREE aligns every binding to 64 bytes
_MOST_REGISTERS, _REGISTERS = 255, 65536  # on NVIDIA, of a thread and of a workgroup
_PTX_VERSIONS = {80: 84, 89: 84, 90: 84, 100: 88, 120: 87}
"""By default it is that of Triton's own ptxas, which only a driver as new would load."""


@dataclass(frozen=True)
class Binary:
    executable: str
    """Its MLIR."""
    machine_code: MachineCode


class _Source(ASTSource):  # type: ignore[misc]
    """Python 3.11 can fail when two threads parse at once, and these steps parse."""

    _parsing = threading.RLock()

    def hash(self) -> Any:
        with self._parsing:
            return super().hash()

    def make_ir(self, *arguments: Any) -> Any:
        with self._parsing:
            return super().make_ir(*arguments)


def compile_kernels(kernels: Kernels, chip: Chip) -> dict[str, Binary]:
    def work(name: str) -> Binary:
        try:
            return _compile(name, *kernels[name], chip)
        except (triton.TritonError, RuntimeError) as error:
            raise InputError(f"Triton cannot compile {name}; {_REMEDY}\n{error}") from None

    llvm.init_targets()  # before 3.9, Triton skips this when every kernel is in its cache
    with timed(f"Compiling {len(kernels)} Triton kernels"), triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True  # it would name this machine's folders
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return dict(zip(kernels, pool.map(work, kernels), strict=True))


def sources_of(kernels: Kernels) -> KernelSources:
    """With a copy of the source, as a later release's would not be the kernels that shipped."""
    functions: dict[str, str] = {}
    _collect((program for program, _ in kernels.values()), functions)
    text = "\n\n".join(["import triton\nimport triton.language as tl\n", *functions.values()])
    return KernelSources(text, {name: kernel for name, (_, kernel) in kernels.items()})


def _collect(programs: Iterable[Any], found: dict[str, str]) -> None:
    for program in programs:
        if isinstance(program, triton.JITFunction) and program.__name__ not in found:
            function = program.fn
            found[program.__name__] = inspect.getsource(function)
            _collect(map(function.__globals__.get, function.__code__.co_names), found)


def _compile(name: str, program: Any, kernel: Specialization, chip: Chip) -> Binary:
    types = {pointer.name: f"*{pointer.type}" for pointer in kernel.pointers}
    types |= dict.fromkeys(kernel.scalars, "i32")
    signature = {argument: types.get(argument, "constexpr") for argument in program.arg_names}
    aligned = {
        (program.arg_names.index(pointer.name),): [["tt.divisibility", _ALIGNMENT]]
        for pointer in kernel.pointers
    }
    source = _Source(program, signature, kernel.constants, aligned)
    target = GPUTarget(chip.driver, chip.architecture, chip.lanes)
    options: dict[str, Any] = {"num_warps": kernel.warps, "enable_fp_fusion": True}
    if isinstance(chip.architecture, int):
        options["ptx_version"] = _PTX_VERSIONS[chip.architecture]
    for stages in range(kernel.stages, 0, -1):
        compiled = triton.compile(source, target, options | {"num_stages": stages})
        if (shared := compiled.metadata.shared) <= chip.shared_bytes:
            break
    else:
        raise InputError(
            f"the kernel {name} needs {shared} bytes of shared memory, and the chip has "
            f"{chip.shared_bytes}; {_REMEDY}"
        )
    scratch = (getattr(compiled.metadata, f"{s}_scratch_size", 0) for s in ("global", "profile"))
    if any(scratch):
        raise InputError(f"the kernel {name} needs Triton's scratch memory, which IREE cannot pass")

    threads = kernel.warps * chip.lanes
    if chip.driver == "cuda":
        found = read_cubin(compiled.asm["cubin"])[kernel.function]
        if found.spilled_bytes:  # unless told how many it may use, ptxas spills to save registers
            options |= {
                "num_stages": stages,
                "maxnreg": min(_MOST_REGISTERS, _REGISTERS // threads),
            }
            compiled = triton.compile(source, target, options)
            found = read_cubin(compiled.asm["cubin"])[kernel.function]
        code = compiled.asm["ptx"].replace(kernel.function, name).encode()
        executable = linked_executable(name, kernel, chip.driver, code, threads, shared)
        return Binary(executable, found)
    # IREE's HIP driver launches with no dynamic shared memory, so the object asks for it itself.
    text = compiled.asm["amdgcn"].replace(kernel.function, name)
    text, count = re.subn(r"(group_segment_fixed_size:?) +0\b", rf"\1 {shared}", text)
    assert count == 2, "it stands in the kernel's descriptor, and in its metadata"
    backend = make_backend(target)
    code = backend.make_hsaco(text, {}, backend.parse_options(options))
    return Binary(
        linked_executable(name, kernel, chip.driver, code, threads, 0), read_amd(text)[name]
    )
