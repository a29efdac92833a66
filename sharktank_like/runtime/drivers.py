"""Opens IREE's devices."""

import ctypes
import functools
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sharktank_like.runtime import cuda
from sharktank_like.runtime.gpu_libraries import cuda_path, hip_flags
from sharktank_like.support.errors import InputError

CPU_DRIVERS = ("local-task", "local-sync")

_KEPT_MEMORY = "caching:device_local=256mib;512mib;1024"
"""Freed buffers up to the first size are kept for the next call, up to the second size in all."""


class Found(NamedTuple):
    gpus: list[dict[str, Any]]
    problem: str | None = None
    """If the driver does not start, why."""


@dataclass(frozen=True)
class Devices:
    """The devices of one module."""

    driver: str
    numbers: tuple[int, ...]
    """Which of the driver's, for each rank. CPU devices are all number 0, and share threads."""
    threads: int | None = None

    @property
    def is_remote(self) -> bool:
        """Whether each allocation and each copy is worth saving."""
        return self.driver in ("cuda", "hip")

    @property
    def spans_cuda_gpus(self) -> bool:
        """Which IREE cannot do by itself, and so neither can `iree-run-module`."""
        return self.driver == "cuda" and len(self.numbers) > 1

    @property
    def flags(self) -> list[str]:
        """For `iree-run-module`."""
        if self.driver in CPU_DRIVERS:
            names = [self.driver] * len(self.numbers)
        else:
            names = [f"{self.driver}://{find_gpus(self.driver)[n]['path']}" for n in self.numbers]
        library = hip_flags() if self.driver == "hip" else ()
        return [self.threads_flag, *library, *(f"--device={name}" for name in names)]

    def environment(self, folder: Path) -> dict[str, str]:
        """For `iree-run-module`, which may get a link to a library in `folder`."""
        if self.driver != "cuda":
            return dict(os.environ)
        (folder / cuda.IREE_NAME).symlink_to(cuda_path())
        searched = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
        return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(searched)}

    def describe(self) -> str:
        return ", ".join(find_gpus(self.driver)[number]["name"] for number in self.numbers)

    @property
    def threads_flag(self) -> str:
        return f"--task_topology_group_count={self.threads or 0}"


@dataclass(frozen=True)
class OpenDevices:
    chosen: Devices
    devices: Sequence[Any]

    def current(self) -> AbstractContextManager[None]:
        if self.chosen.driver != "cuda":
            return nullcontext()
        return cuda.library().current(self.chosen.numbers[0])

    def kept_moving(self) -> AbstractContextManager[None]:
        return nullcontext()


@functools.cache
def open_devices(chosen: Devices) -> OpenDevices:
    """Opened once and never closed: IREE crashes if a buffer outlives its device, as at exit."""
    from iree.runtime import _binding

    _binding.parse_flags(chosen.threads_flag)
    create = functools.partial(_create_driver, chosen.driver)  # get_driver would keep old threads
    options = {"allocators": [_KEPT_MEMORY]} if chosen.is_remote else {}
    opened = OpenDevices(chosen, devices := list[Any]())
    try:
        drivers = [create()] * len(chosen.numbers)
        found = drivers[0].query_available_devices()
        with opened.current():
            if chosen.spans_cuda_gpus:
                drivers = [cuda.library().bound_driver(number, create) for number in chosen.numbers]
                cuda.library().enable_peer_access(chosen.numbers)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((drivers, devices)))
            for driver, number in zip(drivers, chosen.numbers, strict=True):
                devices.append(driver.create_device(found[number], **options))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"a {chosen.driver} device does not open: {error}") from None
    _binding.disable_leak_checker()
    return opened


@functools.cache
def search_gpus(driver: str) -> Found:
    try:
        return Found(_create_driver(driver).query_available_devices())
    except (RuntimeError, ValueError) as error:
        return Found([], " ".join(str(error).split()))


def find_gpus(driver: str) -> list[dict[str, Any]]:
    return search_gpus(driver).gpus


def _create_driver(name: str) -> Any:
    from iree.runtime import _binding

    # The drivers' own pools would take the allocations of a call past the kept memory.
    if name == "cuda":
        cuda.library()
        _binding.parse_flags("--cuda_async_allocations=false")
    elif name == "hip":
        _binding.parse_flags("--hip_async_allocations=false", *hip_flags())
    return _binding.create_hal_driver(name)
