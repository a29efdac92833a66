"""Runs `iree-compile`."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib import metadata, resources
from pathlib import Path

from sharktank_like.bundle.folder import Bundle, digest_of
from sharktank_like.bundle.manifest import Compilation, Manifest
from sharktank_like.export.machine_code import read_machine_code, warn_about
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_text, require_file
from sharktank_like.support.outputs import replacing
from sharktank_like.support.reporting import timed

_SUMMARY_LINES, _SUMMARY_WIDTH = 3, 300
_TORCH_OP = re.compile(r"^(\S+ at [^:\n]+:\d+):\d+: error: (.*?)(?:: %.*)?$", re.MULTILINE)
"""As `graphs/lowering.py` labels it."""
_DUMP_ALL = "iree-hal-dump-executable-files-to"
_DUMP_FLAGS = ("iree-hal-dump-executable-intermediates-to", "iree-hal-dump-executable-binaries-to")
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
    with timed(f"Compiling {mlir.name}"):
        run = run_compiler(mlir.absolute(), "-o", vmfb.absolute(), *flags)
        if run.returncode != 0 or not vmfb.exists():
            raise InputError(_describe_failure(run))


def compile_bundle(bundle: Bundle, extra_flags: Sequence[str] = ()) -> None:
    """`extra_flags` win over the target's own."""
    overridden = {_flag_name(flag) for flag in extra_flags if flag.startswith("-")}
    if refused := sorted(overridden.intersection(_OUTPUT_FLAGS)):
        raise InputError(
            f"with the flag {refused[0]!r} the bundle would not get its module; "
            f"run iree-compile on {bundle.folder / bundle.manifest.stages[0].mlir} yourself"
        )
    if "iree-llvmcpu-target-cpu" in overridden:
        overridden.add("iree-llvmcpu-target-cpu-features")  # ours describe another processor
    ours = [flag for flag in bundle.manifest.target_flags if _flag_name(flag) not in overridden]
    flags = (*ours, *extra_flags)
    compilation = Compilation(metadata.version("iree-base-compiler"), flags)
    for vmfb in (bundle.folder / stage.vmfb for stage in bundle.manifest.stages):
        if bundle.manifest.compilation is None and vmfb.exists():
            raise InputError(f"we did not write {vmfb}, so it is not replaced; move it away")
    with ExitStack() as all_or_none:
        modules = {
            bundle.folder / stage.mlir: all_or_none.enter_context(
                replacing(bundle.folder / stage.vmfb)
            )
            for stage in bundle.manifest.stages
        }
        if bundle.manifest.gpu_driver is None:
            compilation = _compile_for_cpu(modules, compilation, bundle.manifest)
        else:
            compilation = _compile_for_gpu(modules, compilation, bundle.manifest)
        digests = {
            s.vmfb: digest_of(modules[bundle.folder / s.mlir]) for s in bundle.manifest.stages
        }
    bundle.update(replace(bundle.manifest, compilation=replace(compilation, digests=digests)))


def _compile_for_cpu(
    modules: Mapping[Path, Path], compilation: Compilation, manifest: Manifest
) -> Compilation:
    processor = describe_processor(*(flag for flag in compilation.flags if "-target-" in flag))
    if processor is None:
        raise InputError("with these flags, the compiler finds no CPU to compile for")
    recorded = manifest.cpu_features
    needed = _features_of_release_0_1(modules) if recorded is None else set(recorded)
    # LLVM would crash on an instruction that the processor lacks, or even report success.
    if missing := sorted(needed.difference(processor.features)):
        raise InputError(
            f"the bundle's kernels are written for {', '.join(missing)}, which {processor.name} "
            f"lacks; export again with --target cpu:{processor.name}"
        )
    for mlir, vmfb in modules.items():
        compile_file(mlir, vmfb, compilation.flags)
    return replace(
        compilation, architecture=processor.triple.split("-")[0], features=processor.features
    )


def _features_of_release_0_1(modules: Iterable[Path]) -> set[str]:
    """Its manifests do not record which features the kernels use, so only the MLIR can tell."""
    from sharktank_like.ops.kernels.cpu.x86 import FEATURES  # which imports torch

    texts = [read_text(mlir) for mlir in modules]
    return {feature for name, feature in FEATURES.items() if any(name in text for text in texts)}


def _compile_for_gpu(
    modules: Mapping[Path, Path], compilation: Compilation, manifest: Manifest
) -> Compilation:
    """Reads the machine code from the compiler's dumps: the user's, if they asked for them."""
    kernels, chip = dict(manifest.triton_kernels), manifest.target
    for mlir, vmfb in modules.items():
        with tempfile.TemporaryDirectory(prefix="sharktank-like-") as scratch:
            theirs = _flag_value(compilation.flags, _DUMP_ALL)
            given = {flag: _flag_value(compilation.flags, flag) or theirs for flag in _DUMP_FLAGS}
            folders = [folder or scratch for folder in given.values()]
            ours = [f"--{flag}={scratch}" for flag, folder in given.items() if not folder]
            earlier = _dumped_files(folders)
            compile_file(mlir, vmfb, [*compilation.flags, *ours])
            fresh = _dumped_files(folders) - earlier
            unread = [p for p, _ in fresh if not any(n in p.name for n in manifest.triton_kernels)]
            kernels |= read_machine_code(unread, chip)
    warn_about(kernels, chip)
    return replace(compilation, machine_code=kernels)


def _dumped_files(folders: Iterable[str]) -> set[tuple[Path, int]]:
    return {
        (path, path.stat().st_mtime_ns) for folder in folders for path in Path(folder).glob("*")
    }


def _flag_value(flags: Sequence[str], name: str) -> str | None:
    for flag, following in zip(flags, [*flags[1:], None], strict=True):
        if _flag_name(flag) == name:
            return flag.partition("=")[2] or following
    return None


def _flag_name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0]


def _describe_failure(run: subprocess.CompletedProcess[str]) -> str:
    with tempfile.NamedTemporaryFile(
        "w", prefix="iree-compile-", suffix=".log", delete=False
    ) as log:
        log.write(" ".join(map(str, run.args)) + "\n" + run.stdout + run.stderr)
    if place := _TORCH_OP.search(run.stderr):
        return (
            f"{place[1]} cannot be compiled for this target, with these sizes: "
            f"{place[2][:_SUMMARY_WIDTH]}\n  the compiler's log is in {log.name}"
        )
    errors = re.findall(r"(?:error|ERROR): .*", run.stderr) or run.stderr.strip().splitlines()
    summary = [line[:_SUMMARY_WIDTH] for line in errors[:_SUMMARY_LINES]]
    heading = f"iree-compile failed with status {run.returncode}:"
    return "\n  ".join([heading, *summary, f"the full log is in {log.name}"])
