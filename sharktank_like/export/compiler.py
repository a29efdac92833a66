"""Runs `iree-compile`."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib import metadata, resources
from pathlib import Path

from sharktank_like.export.bundle import Bundle
from sharktank_like.export.manifest import Compilation
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import replacing, require_file
from sharktank_like.support.reporting import timed

_SUMMARY_LINES, _SUMMARY_WIDTH = 3, 300
_OUTPUT_FLAGS = ("o", "compile-to", "output-format", "compile-mode")


def run_compiler(*arguments: str | Path, stdin: str = "") -> subprocess.CompletedProcess[str]:
    """Runs the executable of the installed wheel, whatever is on the PATH."""
    executable = str(resources.files("iree.compiler") / "_mlir_libs" / "iree-compile")
    return subprocess.run(
        [executable, *arguments], input=stdin, capture_output=True, text=True, errors="replace"
    )


@dataclass(frozen=True)
class Processor:
    name: str
    triple: str
    switches: tuple[str, ...]
    """Such as `+avx2` and `-avx512f`."""

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(switch[1:] for switch in self.switches if switch.startswith("+"))


@functools.cache
def describe_processor(*flags: str) -> Processor | None:
    """The CPU that the compiler makes of these flags, or None if it knows none."""
    run = run_compiler("-", "--compile-to=preprocessing", *flags, stdin="module {}")
    found = dict(re.findall(r'\b(cpu|cpu_features|target_triple) = "([^"]*)"', run.stdout))
    if run.returncode != 0 or "not a recognized processor" in run.stderr or "cpu" not in found:
        return None
    latest = {switch[1:]: switch for switch in found["cpu_features"].split(",") if switch}
    return Processor(found["cpu"], found["target_triple"], tuple(latest.values()))


def compile_file(mlir: Path, vmfb: Path, flags: Sequence[str]) -> None:
    require_file(mlir)
    with replacing(vmfb) as temporary, timed(f"Compiling {mlir.name}"):
        run = run_compiler(mlir.absolute(), "-o", temporary, *flags)
        if run.returncode != 0 or not temporary.exists():
            raise InputError(_describe_failure(run))


def compile_bundle(bundle: Bundle, extra_flags: Sequence[str] = ()) -> None:
    """`extra_flags` win over the target's own."""
    overridden = {_flag_name(flag) for flag in extra_flags if flag.startswith("-")}
    for name in overridden.intersection(_OUTPUT_FLAGS):
        raise InputError(
            f"with the flag {name!r} the bundle would not get its module; "
            f"run iree-compile on {bundle.folder / bundle.manifest.stages[0].mlir} yourself"
        )
    if "iree-llvmcpu-target-cpu" in overridden:
        overridden.add("iree-llvmcpu-target-cpu-features")  # ours describe another processor
    ours = [flag for flag in bundle.manifest.target_flags if _flag_name(flag) not in overridden]
    flags = (*ours, *extra_flags)
    processor = describe_processor(*(flag for flag in flags if "-target-" in flag))
    if processor is None:
        raise InputError(f"with {' '.join(extra_flags)}, the compiler finds no CPU to compile for")
    with ExitStack() as all_or_none:
        for stage in bundle.manifest.stages:
            temporary = all_or_none.enter_context(replacing(bundle.folder / stage.vmfb))
            compile_file(bundle.folder / stage.mlir, temporary, flags)
    version, architecture = metadata.version("iree-base-compiler"), processor.triple.split("-")[0]
    compilation = Compilation(version, flags, architecture, processor.features)
    bundle.update(replace(bundle.manifest, compilation=compilation))


def _flag_name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0]


def _describe_failure(run: subprocess.CompletedProcess[str]) -> str:
    with tempfile.NamedTemporaryFile(
        "w", prefix="iree-compile-", suffix=".log", delete=False
    ) as log:
        log.write(" ".join(map(str, run.args)) + "\n" + run.stdout + run.stderr)
    errors = re.findall(r"(?:error|ERROR): .*", run.stderr) or run.stderr.strip().splitlines()
    summary = [line[:_SUMMARY_WIDTH] for line in errors[:_SUMMARY_LINES]]
    heading = f"iree-compile failed with status {run.returncode}:"
    return "\n  ".join([heading, *summary, f"the full log is in {log.name}"])
