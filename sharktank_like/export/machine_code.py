"""Reads the machine code of GPU kernels: their matrix instructions, loads and register spills.

For NVIDIA that is SASS. PTX can mislead: for an H100, ptxas turns an fp8 `mma.sync` into f16 code.
"""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from importlib import util
from pathlib import Path

from sharktank_like.bundle.manifest import MachineCode
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import logger, notice

_MATRIX_INSTRUCTION = re.compile(
    r"\b(?:v_s?mfma\w+|v_s?wmma\w+|w?mma\.(?:sync|mma)[\w.]+|[HIQO]G?MMA\.[\w.]+|UTC[HIQO]MMA[\w.]*)"
)
_AMD_FP4 = re.compile(r"(f8f6f4) .*cbsz:4 blgp:4")
"""One instruction takes floats of 8, 6 or 4 bits, and these two modifiers tell which."""
_INSTRUCTIONS = {
    "fp8": re.compile("fp8|f8f6f4|e4m3|E4M3|UTCQMMA"),
    "fp4": re.compile("e2m1|E2M1|UTCOMMA"),
}
"""What the kernels are written for whose names begin with `linear_fp8` or `linear_fp4`."""
_ASYNCHRONOUS_LOAD = re.compile(r"\b(?:LDGSTS|UTMALDG|global_load_lds|buffer_load.* lds)")
_REGISTER_BYTES = 4


def read_machine_code(files: Iterable[Path], chip: str) -> dict[str, MachineCode]:
    kernels: dict[str, MachineCode] = {}
    for path in files:
        if path.suffix == ".rocmasm":
            kernels |= read_amd(path.read_text())
        elif path.suffix == ".ptx":
            kernels |= _read_nvidia(path, chip)
    return dict(sorted(kernels.items()))


def warn_about(kernels: Mapping[str, MachineCode], chip: str) -> None:
    for kind, wanted in _INSTRUCTIONS.items():
        lost = [
            name
            for name, code in kernels.items()
            if name.startswith(f"linear_{kind}")
            and not any(map(wanted.search, code.matrix_instructions))
        ]
        if lost:
            logger.warning(
                "WARNING: %d %s products have NO %s matrix instructions on %s, "
                "and will be slow: %s",
                *(len(lost), kind, kind, chip, ", ".join(lost)),
            )
    if spilling := [name for name, code in kernels.items() if code.spilled_bytes]:
        notice(f"{len(spilling)} kernels spill registers on {chip}: {', '.join(spilling)}")
    if any(code.spilled_bytes is None for code in kernels.values()):
        notice(
            f"only PTX was read, which shows neither spills nor the final instructions for {chip}; "
            "the gpu extra has the tools for that"
        )


def read_amd(assembly: str) -> dict[str, MachineCode]:
    _, *parts = re.split(r"\.type\s+(\w+),@function", assembly)
    bodies = dict(zip(parts[::2], parts[1::2], strict=True))
    spills = re.findall(r"\.symbol:\s+(\w+)\.kd.*?\.vgpr_spill_count:\s+(\d+)", assembly, re.S)
    return {name: _describe(bodies[name], int(count) * _REGISTER_BYTES) for name, count in spills}


@functools.cache
def read_cubin(cubin: bytes) -> dict[str, MachineCode]:
    """All of a kernel's stack counts as spilled."""
    with tempfile.NamedTemporaryFile(prefix="sharktank-like-", suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        run = _run_tool("cuobjdump", "--dump-sass", "--dump-resource-usage", file.name)
    if run.returncode != 0:
        raise InputError(f"cuobjdump cannot read a kernel: {run.stderr[-600:]}")
    stacks = dict(re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", run.stdout))
    _, *parts = re.split(r"Function : (\w+)", run.stdout)
    return {
        n: _describe(body, int(stacks[n])) for n, body in zip(parts[::2], parts[1::2], strict=True)
    }


def _read_nvidia(path: Path, chip: str) -> dict[str, MachineCode]:
    """PTX has no registers yet. The GPU's driver assigns them, as `ptxas` does here."""
    if all(map(_find_tool, ("ptxas", "cuobjdump", "nvdisasm"))):
        with tempfile.TemporaryDirectory(prefix="sharktank-like-") as scratch:
            cubin = Path(scratch) / "kernels.cubin"
            run = _run_tool("ptxas", f"--gpu-name={chip}", str(path), f"--output-file={cubin}")
            if run.returncode == 0:
                return read_cubin(cubin.read_bytes())
        if not re.search("not defined for option|Unsupported .version", run.stderr):
            raise InputError(f"ptxas rejects the code for {chip}: {run.stderr[-600:]}")
    _, *parts = re.split(r"\.entry\s+(\w+)", path.read_text(errors="replace"))
    return {
        name: MachineCode(_matrix_instructions(body), None)
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }


def _find_tool(name: str) -> str | None:
    """In Triton's wheel, or else on the PATH."""
    triton = util.find_spec("triton")
    folder = triton and triton.origin and Path(triton.origin).parent / "backends/nvidia/bin"
    return (folder and shutil.which(name, path=folder)) or shutil.which(name)


def _run_tool(name: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"NVDISASM_PATH": str(Path(_find_tool("nvdisasm") or "").parent)}
    command = [_find_tool(name) or name, *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=environment
    )


def _describe(body: str, spilled_bytes: int) -> MachineCode:
    is_asynchronous = _ASYNCHRONOUS_LOAD.search(body) is not None
    return MachineCode(_matrix_instructions(body), spilled_bytes, is_asynchronous)


def _matrix_instructions(body: str) -> tuple[str, ...]:
    return tuple(sorted(set(_MATRIX_INSTRUCTION.findall(_AMD_FP4.sub(r"\1_e2m1", body)))))
