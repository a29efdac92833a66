"""From the name of a target to its features and compiler flags."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from sharktank_like.export.compiler import describe_processor
from sharktank_like.ops.kernels import triton
from sharktank_like.ops.kernels.triton.chips import CHIPS
from sharktank_like.ops.registry import Target
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice

_CPU_FLAGS = ("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu")
_ARCHITECTURES = ("x86_64", "aarch64")

# IREE's own Vulkan targets assume a subgroup width, and on any other they silently miscompute.
_PORTABLE_VULKAN = (
    '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
    '{iree_codegen.target_info = #iree_gpu.target<arch = "portable", '
    'features = "spirv:v1.3,cap:Shader", wgp = <compute = fp32|fp16|int32|int16|int8, '
    "storage = b32|b16|b8, subgroup = none, subgroup_size_choices = [32], "
    "max_workgroup_sizes = [128, 128, 64], max_thread_count_per_workgroup = 128, "
    "max_workgroup_memory_bytes = 16384, max_workgroup_counts = [65535, 65535, 65535]>>}>]> "
    ": !hal.device"
)


def _gpu(name: str, driver: str, flag: str, *features: str) -> Target:
    flags = (f"--iree-hal-target-device={driver}", flag)
    return Target(name, "gpu", frozenset(["matrix", "bf16", *features]), flags)


GPU_TARGETS = {
    target.name: target
    for target in (
        _gpu("gfx950", "hip", "--iree-rocm-target=gfx950", "fp8"),
        _gpu("gfx942", "hip", "--iree-rocm-target=gfx942", "fp8", "fnuz"),
        _gpu("gfx1201", "hip", "--iree-rocm-target=gfx1201", "fp8"),
        _gpu("gfx1100", "hip", "--iree-rocm-target=gfx1100"),
        _gpu("sm_120", "cuda", "--iree-cuda-target=sm_120", "fp8"),
        # IREE has no sm_100 or sm_90, and there sm_89's fp8 instructions are only emulated.
        _gpu("sm_100", "cuda", "--iree-cuda-target=sm_89"),
        _gpu("sm_90", "cuda", "--iree-cuda-target=sm_89"),
        _gpu("sm_89", "cuda", "--iree-cuda-target=sm_89", "fp8"),
        _gpu("sm_80", "cuda", "--iree-cuda-target=sm_80"),
        Target("vulkan", "gpu", frozenset(), (f"--iree-hal-target-device={_PORTABLE_VULKAN}",)),
    )
}
PRODUCTS = {
    "gfx950": {"mi350x": 288, "mi355x": 288},
    "gfx942": {"mi300x": 192, "mi300a": 128, "mi325x": 256},
    "gfx1201": {"rx9070": 16, "rx9070xt": 16, "r9700": 32},
    "gfx1100": {"rx7900xtx": 24, "rx7900xt": 20, "w7900": 48},
    "sm_120": {"rtx5090": 32, "rtx5080": 16},
    "sm_100": {"b200": 180},
    "sm_90": {"h100": 80, "h200": 141},
    "sm_89": {"rtx4090": 24, "rtx4080": 16, "l4": 24, "l40s": 48},
    "sm_80": {"a100": 80, "rtx3090": 24},
}
"""With their memory in GiB. The first stands for its chip."""


@functools.cache
def resolve_target(name: str) -> Target:
    """`cpu` is this machine's processor, `cpu:NAME` is one of LLVM's, and the rest are GPUs."""
    target = GPU_TARGETS.get(_chip_of(name))
    if name == "cpu":
        target = _ask_compiler("--iree-llvmcpu-target-cpu=host")
    elif re.fullmatch(r"cpu:[\w.-]+", name):
        processor = f"--iree-llvmcpu-target-cpu={name.removeprefix('cpu:')}"
        triples = (f"--iree-llvmcpu-target-triple={a}-unknown-linux-gnu" for a in _ARCHITECTURES)
        target = next(filter(None, (_ask_compiler(processor, triple) for triple in triples)), None)
    if target is None:
        choices = [
            "cpu, for this machine",
            "cpu: and one of LLVM's processors, such as cpu:znver4 or cpu:neoverse-n1",
            *(", or ".join([chip, *PRODUCTS.get(chip, ())]) for chip in GPU_TARGETS),
        ]
        raise InputError("\n  ".join([f"unknown target {name!r}; choose from:", *choices]))
    return target


def choose_target(name: str, gpu_kernels: str | None) -> Target:
    """`resolve_target`, with Triton's kernels where they are wanted and can be had."""
    target = resolve_target(name)
    if gpu_kernels not in (None, "triton", "portable"):
        raise InputError(f"--gpu-kernels is triton or portable, not {gpu_kernels!r}")
    if gpu_kernels and target.backend == "cpu":
        raise InputError(f"--gpu-kernels is for a GPU, and the target is {target.name}")
    if gpu_kernels == "triton" and target.name not in CHIPS:
        raise InputError(f"Triton's kernels are for AMD and NVIDIA, not for {target.name}")
    if gpu_kernels == "portable" or target.name not in CHIPS:
        return target
    if problem := triton.problem():
        if gpu_kernels:
            raise InputError(problem)
        notice(f"the portable GPU kernels are used, which are much slower, since {problem}")
        return target
    triton.load_kernels()
    features = target.features | ({"fp8"} if CHIPS[target.name].fp8 else set())
    return replace(target, backend="triton", features=features)


def product_of(name: str) -> tuple[str, int] | None:
    """The GPU that a target's name stands for, and its memory in bytes."""
    products = PRODUCTS.get(_chip_of(name), {})
    product = _spelling(name) if _spelling(name) in products else next(iter(products), None)
    return None if product is None else (product, products[product] * 2**30)


def for_devices(flags: Sequence[str], count: int) -> tuple[str, ...]:
    """Names the device once per rank. Without ordinals, the compiler crashes."""
    (device,) = (flag for flag in flags if flag.startswith("--iree-hal-target-device="))
    devices = [f"{device}[{rank}]" for rank in range(count)] if count > 1 else [device]
    return (*devices, *(flag for flag in flags if flag != device))


def _spelling(name: str) -> str:
    return name.lower().replace(" ", "").replace("-", "")


def _chip_of(name: str) -> str:
    chips = (chip for chip, products in PRODUCTS.items() if _spelling(name) in products)
    return next(chips, _spelling(name))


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
