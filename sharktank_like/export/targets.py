"""From the name of a target to its features and compiler flags."""

import functools
import re
from collections.abc import Sequence

from sharktank_like.export.compiler import describe_processor
from sharktank_like.ops.registry import Target
from sharktank_like.support.errors import InputError

_CPU_FLAGS = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")
_ARCHITECTURES = ("x86_64", "aarch64")


@functools.cache
def resolve_target(name: str) -> Target:
    """`cpu` is this machine's processor, and `cpu:NAME` is one of LLVM's."""
    if name == "cpu":
        target = _ask_compiler("--iree-llvmcpu-target-cpu=host")
    elif re.fullmatch(r"cpu:[\w.-]+", name):
        processor = f"--iree-llvmcpu-target-cpu={name.removeprefix('cpu:')}"
        triples = (f"--iree-llvmcpu-target-triple={a}-unknown-linux-gnu" for a in _ARCHITECTURES)
        target = next(filter(None, (_ask_compiler(processor, triple) for triple in triples)), None)
    else:
        target = None
    if target is None:
        raise InputError(
            f"unknown target {name!r}; use 'cpu' for this machine, or 'cpu:' and one of LLVM's "
            "processor names, such as cpu:znver4, cpu:x86-64-v3 or cpu:neoverse-n1"
        )
    return target


def for_devices(flags: Sequence[str], count: int) -> tuple[str, ...]:
    """Names the device once per rank. Without ordinals, the compiler crashes."""
    (device,) = (flag for flag in flags if flag.startswith("--iree-hal-target-device="))
    devices = [f"{device}[{rank}]" for rank in range(count)] if count > 1 else [device]
    return (*devices, *(flag for flag in flags if flag != device))


def _ask_compiler(*flags: str) -> Target | None:
    """Spells the processor out, so that `compile` gives the same module on any machine."""
    processor = describe_processor(*_CPU_FLAGS, *flags)
    if processor is None:
        return None
    resolved = (
        f"--iree-llvmcpu-target-triple={processor.triple}",
        f"--iree-llvmcpu-target-cpu={processor.name}",
        f"--iree-llvmcpu-target-cpu-features={','.join(processor.switches)}",
    )
    return Target(
        f"cpu:{processor.name}", "cpu", frozenset(processor.features), (*_CPU_FLAGS, *resolved)
    )
