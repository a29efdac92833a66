"""Reads the machine code of GPU kernels: their matrix instructions, and their register spills."""

import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from sharktank_like.export.manifest import MachineCode
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import logger, notice

FP8_PRODUCT = "linear_fp8"
"""How the names of the kernels begin that are written for fp8 matrix instructions."""

_MATRIX_INSTRUCTION = re.compile(r"\b(?:v_s?mfma\w+|v_s?wmma\w+|w?mma\.(?:sync|mma)[\w.]+)")
_FP8_INSTRUCTION = re.compile("fp8|f8f6f4|e4m3")
_REGISTER_BYTES = 4


def read_machine_code(files: Iterable[Path], chip: str) -> dict[str, MachineCode]:
    kernels: dict[str, MachineCode] = {}
    for path in files:
        if path.suffix == ".rocmasm":
            kernels |= _read_amd(path.read_text())
        elif path.suffix == ".ptx":
            kernels |= _read_nvidia(path, chip)
    return dict(sorted(kernels.items()))


def warn_about(kernels: Mapping[str, MachineCode], chip: str) -> None:
    lost = [
        name
        for name, code in kernels.items()
        if name.startswith(FP8_PRODUCT)
        and not any(map(_FP8_INSTRUCTION.search, code.matrix_instructions))
    ]
    if lost:
        logger.warning(
            "WARNING: %d fp8 products have NO fp8 matrix instructions on %s, and will be slow: %s",
            *(len(lost), chip, ", ".join(lost)),
        )
    if spilling := [name for name, code in kernels.items() if code.spilled_bytes]:
        notice(f"{len(spilling)} kernels spill registers on {chip}: {', '.join(spilling)}")
    if any(code.spilled_bytes is None for code in kernels.values()):
        notice(f"register spills were not counted: that takes a ptxas that knows {chip}")


def _read_amd(assembly: str) -> dict[str, MachineCode]:
    _, *parts = re.split(r"\.type\s+(\w+),@function", assembly)
    bodies = dict(zip(parts[::2], parts[1::2], strict=True))
    spills = re.findall(r"\.symbol:\s+(\w+)\.kd.*?\.vgpr_spill_count:\s+(\d+)", assembly, re.S)
    return {
        name: MachineCode(_matrix_instructions(bodies[name]), int(count) * _REGISTER_BYTES)
        for name, count in spills
    }


def _read_nvidia(path: Path, chip: str) -> dict[str, MachineCode]:
    _, *parts = re.split(r"\.entry\s+(\w+)", path.read_text(errors="replace"))
    spills = _ask_ptxas(path, chip)
    return {
        name: MachineCode(_matrix_instructions(body), spills.get(name))
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }


def _ask_ptxas(path: Path, chip: str) -> dict[str, int]:
    """PTX has no registers yet. The GPU's driver assigns them, as `ptxas` does here."""
    if shutil.which("ptxas") is None:
        return {}
    command = ["ptxas", "--verbose", f"--gpu-name={chip}", str(path), "--output-file=/dev/null"]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if run.returncode != 0:
        if re.search("not defined for option|Unsupported .version", run.stderr):
            return {}
        raise InputError(f"ptxas rejects the code for {chip}: {run.stderr[-600:]}")
    counts = re.findall(
        r"Function properties for (\w+)\s.*?(\d+) bytes spill stores", run.stderr, re.S
    )
    return {name: int(count) for name, count in counts}


def _matrix_instructions(body: str) -> tuple[str, ...]:
    return tuple(sorted(set(_MATRIX_INSTRUCTION.findall(body))))
