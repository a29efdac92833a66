"""Chooses the IREE device and its threads, and tells whether this machine can run a bundle."""

import functools
import platform
import subprocess
from dataclasses import dataclass
from importlib import resources
from typing import Any

from sharktank_like.export.bundle import Bundle
from sharktank_like.support.errors import InputError

_CPU_DRIVERS = ("local-task", "local-sync")
_MOST_THREADS = 64  # per IREE executor


@dataclass(frozen=True)
class Placement:
    """What `--device` and `--threads` said. None leaves the choice to IREE."""

    device: str | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.device not in (None, "cpu", *_CPU_DRIVERS):
            known = ", ".join(("cpu", *_CPU_DRIVERS))
            raise InputError(f"unknown device {self.device!r}; choose from {known}")
        if self.threads is not None and not 1 <= self.threads <= _MOST_THREADS:
            raise InputError(f"--threads is from 1 to {_MOST_THREADS}, not {self.threads}")
        if self.driver == "local-sync" and self.threads not in (None, 1):
            raise InputError("the device local-sync has one thread; use local-task for more")

    @property
    def driver(self) -> str:
        return self.device if self.device in _CPU_DRIVERS else _CPU_DRIVERS[0]

    @property
    def flags(self) -> list[str]:
        return [f"--task_topology_group_count={self.threads or 0}"]

    def open(self, count: int) -> tuple[Any, list[Any]]:
        """A driver and `count` devices. CPU devices share one pool of threads."""
        from iree.runtime import _binding

        _binding.parse_flags(*self.flags)
        driver = _binding.create_hal_driver(self.driver)  # get_driver would keep the old threads
        return driver, [driver.create_default_device() for _ in range(count)]


def runtime_tool(name: str) -> str:
    """The executable of the installed wheel, whatever is on the PATH."""
    return str(resources.files("iree._runtime_libs") / name)


def why_not_here(bundle: Bundle) -> str | None:
    """What this machine lacks to run the bundle's module, if anything."""
    compilation = bundle.manifest.compilation
    assert compilation is not None
    if compilation.architecture != platform.machine().replace("arm64", "aarch64"):
        return f"it is for {compilation.architecture}, and this machine is {platform.machine()}"
    missing = sorted(_absent_cpu_features().intersection(compilation.features))
    return f"this processor lacks {', '.join(missing)}" if missing else None


def require_this_machine(bundle: Bundle) -> None:
    if reason := why_not_here(bundle):
        raise InputError(
            f"{bundle.folder} cannot run here: {reason}; run `{bundle.rebuild_command()}`"
        )


@functools.cache
def _absent_cpu_features() -> frozenset[str]:
    listing = subprocess.run([runtime_tool("iree-cpuinfo")], capture_output=True, text=True).stdout
    return frozenset(line.split()[0] for line in listing.splitlines() if line.endswith(" 0"))
