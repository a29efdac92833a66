"""Opens IREE's devices."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sharktank_like.runtime import cuda
from sharktank_like.runtime.forks import cannot_inherit, never_free
from sharktank_like.runtime.gate import native_code
from sharktank_like.runtime.gpu_libraries import cuda_path, hip_flags

CPU_DRIVERS = ("local-task", "local-sync")

_KEPT_MEMORY = "caching:device_local=*;512mib;1024"
"""Freed buffers are kept for the next call, while they and those in use come to no more."""

_started_by: dict[str, int] = {}
"""For each GPU driver that has started, the id of the process."""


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


class OpenDevices:
    def __init__(self, chosen: Devices) -> None:
        self._chosen, self._are_peers = chosen, True
        create = functools.partial(_create_driver, chosen.driver)  # get_driver keeps old threads
        self._drivers = [create()] * len(chosen.numbers)
        found = self._drivers[0].query_available_devices()
        options = {"allocators": [_KEPT_MEMORY]} if chosen.is_remote else {}
        with self.current():
            if chosen.spans_cuda_gpus:
                self._drivers = [cuda.library().bound_driver(n, create) for n in chosen.numbers]
                self._are_peers = cuda.library().enable_peer_access(chosen.numbers)
            pairs = zip(self._drivers, chosen.numbers, strict=True)
            self.devices = [driver.create_device(found[n], **options) for driver, n in pairs]
        self._waker = cuda.Waker(self.devices) if chosen.spans_cuda_gpus else None

    def current(self) -> AbstractContextManager[None]:
        """Goes around all work with the devices."""
        if self._chosen.driver != "cuda":
            return nullcontext()
        return cuda.library().current(self._chosen.numbers[0])

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Goes around the call of an entry."""
        with ExitStack() as stack:
            if self._chosen.driver == "local-task":
                stack.enter_context(_not_preempting())
            if self._waker is not None:
                stack.enter_context(self._waker.awake())
            if not self._are_peers:
                stack.enter_context(cuda.library().managed_memory())
            yield


@contextmanager
def _not_preempting() -> Iterator[None]:
    """A thread that IREE wakes spins until its waker goes on, so it must not take that one's core.

    Linux never lets a batch thread do so. A policy that the user chose is left alone.
    """
    is_ordinary = sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER
    try:
        if is_ordinary:
            _set_policy(os.SCHED_BATCH)
        yield
    finally:
        if is_ordinary:
            _set_policy(os.SCHED_OTHER)


def _set_policy(policy: int) -> None:
    with suppress(OSError):  # some sandboxes have only one
        os.sched_setscheduler(0, policy, os.sched_param(0))


def open_devices(chosen: Devices) -> OpenDevices:
    """Opened once and never closed: IREE crashes if a buffer outlives its device, as at exit.

    A forked child opens its own, as it lacks the threads of its parent's.
    """
    require_own_driver(chosen.driver)
    with native_code():
        return _open_devices(chosen, os.getpid())


def require_own_driver(driver: str) -> None:
    if _started_by.get(driver, os.getpid()) != os.getpid():
        raise cannot_inherit(f"a GPU once its parent has started the {driver} driver")


@functools.cache
def _open_devices(chosen: Devices, pid: int) -> OpenDevices:
    from iree.runtime import _binding

    _binding.parse_flags(chosen.threads_flag)
    opened = OpenDevices(chosen)
    never_free(opened)
    _binding.disable_leak_checker()
    return opened


@functools.cache
def search_gpus(driver: str) -> Found:
    try:
        with native_code():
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
    driver = _binding.create_hal_driver(name)
    if name not in CPU_DRIVERS:
        _started_by.setdefault(name, os.getpid())
    return driver
