"""Chooses the IREE devices and threads, and tells whether this machine can run a bundle."""

import functools
import platform
import re
import subprocess
from dataclasses import dataclass
from importlib import resources

from sharktank_like.bundle.folder import Bundle
from sharktank_like.bundle.manifest import Manifest
from sharktank_like.runtime.drivers import CPU_DRIVERS, Devices, find_gpus, search_gpus
from sharktank_like.support import launcher
from sharktank_like.support.arguments import check_fields
from sharktank_like.support.errors import InputError

_GPU_DRIVERS = ("cuda", "hip", "vulkan")
_MOST_THREADS = 64  # per IREE executor


@dataclass(frozen=True)
class Placement:
    """What `--device` and `--threads` said, such as `cuda` or `hip://2,3`. None means any."""

    device: str | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        is_gpu = re.fullmatch(rf"({'|'.join(_GPU_DRIVERS)})(://\d+(,\d+)*)?", self.device or "")
        if not is_gpu and self.device not in (None, "cpu", *CPU_DRIVERS):
            known = ", ".join(("cpu", *CPU_DRIVERS, *_GPU_DRIVERS))
            raise InputError(
                f"unknown device {self.device!r}; choose from {known}, or say cuda://1"
            )
        if self.threads is not None and not 1 <= self.threads <= _MOST_THREADS:
            raise InputError(f"--threads is from 1 to {_MOST_THREADS}, not {self.threads}")
        if self.device == "local-sync" and self.threads not in (None, 1):
            raise InputError("the device local-sync has one thread; use local-task for more")

    @property
    def names_gpu(self) -> bool:
        return self.device not in (None, "cpu", *CPU_DRIVERS)

    def on_cpu(self, count: int) -> Devices:
        driver = self.device if self.device in CPU_DRIVERS else CPU_DRIVERS[0]
        return Devices(driver, (0,) * count, self.threads)

    def devices(self, manifest: Manifest) -> list[Devices]:
        """For each stage. Stages get GPUs of their own if there are enough, and else share."""
        ranks, stage_count = len(manifest.stages[0].devices), len(manifest.stages)
        if manifest.gpu_driver is None:
            return [self.on_cpu(ranks)] * stage_count
        pool = self._gpu_numbers(manifest.gpu_driver)
        first_here = launcher.first_process_here()
        groups = [(stage - first_here) % (len(pool) // ranks) for stage in range(stage_count)]
        return [Devices(manifest.gpu_driver, pool[g * ranks : (g + 1) * ranks]) for g in groups]

    def obstacle(self, manifest: Manifest) -> str | None:
        """What keeps the bundle's module from running here, if anything does."""
        driver, ranks = manifest.gpu_driver, len(manifest.stages[0].devices)
        if self.device is not None and self._gpu_driver != driver:
            return f"it is for {manifest.target}, and the device is {self.device}"
        if driver is None:
            return _cpu_obstacle(manifest)
        found, numbers = len(find_gpus(driver)), self._gpu_numbers(driver)
        if not found:
            problem = search_gpus(driver).problem
            cause = f" ({problem})" if problem else ""
            return f"it is for {manifest.target}, and there is no {driver} device{cause}"
        if max(numbers) >= found:
            return f"there is no {driver}://{max(numbers)}"
        return f"it needs {ranks} devices, and has {len(numbers)}" if len(numbers) < ranks else None

    def require_fit(self, bundle: Bundle) -> None:
        if reason := self.obstacle(bundle.manifest):
            remedy = f"to build it for this CPU, run `{bundle.rebuild_command()}`"
            raise InputError(f"{bundle.folder} cannot run here: {reason}; {remedy}")

    @property
    def _gpu_driver(self) -> str | None:
        return str(self.device).partition("://")[0] if self.names_gpu else None

    def _gpu_numbers(self, driver: str) -> tuple[int, ...]:
        listed = (self.device or "").partition("://")[2]
        return tuple(map(int, listed.split(",")) if listed else range(len(find_gpus(driver))))


def runtime_tool(name: str) -> str:
    """The executable of the installed wheel, whatever is on the PATH."""
    return str(resources.files("iree._runtime_libs") / name)


def _cpu_obstacle(manifest: Manifest) -> str | None:
    compilation = manifest.compilation
    assert compilation is not None
    if compilation.architecture != platform.machine().replace("arm64", "aarch64"):
        return f"it is for {compilation.architecture}, and this machine is {platform.machine()}"
    missing = sorted(_absent_cpu_features().intersection(compilation.features))
    return f"this processor lacks {', '.join(missing)}" if missing else None


@functools.cache
def _absent_cpu_features() -> frozenset[str]:
    listing = subprocess.run([runtime_tool("iree-cpuinfo")], capture_output=True, text=True).stdout
    return frozenset(line.split()[0] for line in listing.splitlines() if line.endswith(" 0"))
