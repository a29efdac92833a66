"""What IREE's CUDA driver leaves undone: contexts, peer access, and waking one GPU from another.

CUDA acts on the calling thread's current context, which IREE sets only when it opens a device.
Around each call we make the module's GPU current. A module for several GPUs goes from one to the
next within a call, so there each GPU gets an IREE driver of its own, whose functions switch to it
first.
"""

import ctypes
import functools
import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sharktank_like.runtime.gpu_libraries import cuda_path
from sharktank_like.support.elf import forwarding_library
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice

IREE_NAME = "libcuda.so"

_API_VERSION = 11030  # IREE's
_PEER_ACCESS_ALREADY_ENABLED = 704
_ATTACH_GLOBAL = 1
_NEED_CONTEXT = {
    b"cuFuncSetAttribute",
    b"cuMemAlloc",
    b"cuMemAllocManaged",
    b"cuMemHostAlloc",
    b"cuMemHostGetDevicePointer",
    b"cuMemHostRegister",
    b"cuMemPrefetchAsync",
    b"cuModuleGetFunction",
    b"cuModuleLoadDataEx",
}
"""IREE calls these on its caller's thread. Its own threads have their context, and must not come
back to Python, as IREE may wait for them with the GIL held."""

_Function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)
"""Any of those. One with fewer arguments ignores the other registers."""
_GetProcAddress = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p), ctypes.c_int, ctypes.c_uint64
)


class CudaLibrary:
    """NVIDIA's driver, behind a library of ours with the name that IREE looks for."""

    def __init__(self) -> None:
        self._binding = threading.local()
        self._callbacks: list[Any] = [_GetProcAddress(self._find_for_iree)]
        ours = {"cuGetProcAddress": _address_of(self._callbacks[0])}
        with tempfile.NamedTemporaryFile(prefix="sharktank-like-", suffix=".so") as file:
            file.write(forwarding_library(IREE_NAME, os.fsencode(cuda_path()), ours))
            file.flush()
            ctypes.CDLL(file.name)
        self._find = _GetProcAddress(("cuGetProcAddress", ctypes.CDLL(str(cuda_path()))))
        self._function = functools.cache(self._look_up)
        self.context_of = functools.cache(self._retain_context)

    @contextmanager
    def current(self, number: int) -> Iterator[None]:
        """Gives the thread its context back, as torch picks its GPU by it.

        A thread that had none keeps this one, which it needs to free buffers later.
        """
        before = ctypes.c_void_p()
        self._check("cuCtxGetCurrent", ctypes.byref(before))
        self._check("cuCtxSetCurrent", self.context_of(number))
        try:
            yield
        finally:
            if before:
                self._check("cuCtxSetCurrent", before)

    def bound_driver(self, number: int, create: Callable[[], Any]) -> Any:
        """The IREE driver that `create` gives, with functions that act on this GPU."""
        count, self._binding.number = len(self._callbacks), number
        try:
            driver = create()
        finally:
            del self._binding.number
        if len(self._callbacks) == count:
            raise InputError(
                f"something in this process has already loaded {IREE_NAME} by that name, so IREE "
                "cannot be made to use several GPUs; open the bundle before it"
            )
        return driver

    def enable_peer_access(self, numbers: Sequence[int]) -> bool:
        """Kernels read what another GPU sent where it lies. Tells whether all of them can."""
        apart = set()
        for one, other in itertools.permutations(set(numbers), 2):
            is_able = ctypes.c_int()
            devices = self._device(one), self._device(other)
            self._check("cuDeviceCanAccessPeer", ctypes.byref(is_able), *devices)
            if not is_able:
                apart.add(f"{min(one, other)} and {max(one, other)}")
                continue
            with self.current(one):
                peer, again = self.context_of(other), _PEER_ACCESS_ALREADY_ENABLED
                self._check("cuCtxEnablePeerAccess", peer, 0, harmless=again)
        if apart:
            notice(
                f"GPUs {', '.join(sorted(apart))} have no peer access, so what they exchange "
                "goes through host memory, which is slower"
            )
        return not apart

    @contextmanager
    def managed_memory(self) -> Iterator[None]:
        """What bound drivers allocate meanwhile moves to whichever GPU touches it."""
        self._binding.is_managed = True
        try:
            yield
        finally:
            del self._binding.is_managed

    def _device(self, number: int) -> ctypes.c_int:
        device = ctypes.c_int()
        self._check("cuDeviceGet", ctypes.byref(device), number)
        return device

    def _retain_context(self, number: int) -> ctypes.c_void_p:
        context = ctypes.c_void_p()
        self._check("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device(number))
        return context

    def _look_up(self, name: str) -> Any:
        address = ctypes.c_void_p()
        if self._find(name.encode(), ctypes.byref(address), _API_VERSION, 0) or not address.value:
            raise InputError(f"{cuda_path()} has no {name}; update NVIDIA's driver")
        return ctypes.CFUNCTYPE(ctypes.c_int)(address.value)

    def _check(self, name: str, *arguments: Any, harmless: int = 0) -> None:
        if (status := self._function(name)(*arguments)) not in (0, harmless):
            text = ctypes.c_char_p(b"an unknown error")
            self._function("cuGetErrorName")(status, ctypes.byref(text))
            raise InputError(f"{name} failed with {(text.value or b'').decode()} ({status})")

    def _find_for_iree(self, name: bytes, found: Any, version: int, flags: int) -> int:
        status: int = self._find(name, found, version, flags)
        number = getattr(self._binding, "number", None)
        if name == b"cuGetProcAddress":  # IREE goes on with the one that it is told of
            found[0] = _address_of(self._callbacks[0])
        elif status == 0 and number is not None and name in _NEED_CONTEXT:
            function = _Function(found[0])
            function = self._maybe_managed(function) if name == b"cuMemAlloc" else function
            self._callbacks.append(_Function(self._in_context(number, function)))
            found[0] = _address_of(self._callbacks[-1])
        return status

    def _maybe_managed(self, allocate: Any) -> Any:
        managed = ctypes.cast(self._function("cuMemAllocManaged"), _Function)

        def choose(address: int, size: int, *_: int) -> int:
            chosen = managed if hasattr(self._binding, "is_managed") else allocate
            return chosen(address, size, _ATTACH_GLOBAL, 0, 0)

        return choose

    def _in_context(self, number: int, function: Any) -> Callable[..., int]:
        """It runs inside `current`, which restores the context. No exception could pass IREE."""
        context, switch = self.context_of(number), self._function("cuCtxSetCurrent")
        return lambda *arguments: switch(context) or function(*arguments)


class Waker:
    """Work that waits for another GPU is looked at again only when its own GPU signals something.

    A call would hang on that, so while one runs, a thread keeps signalling on each device.
    """

    def __init__(self, devices: Sequence[Any]) -> None:
        self._semaphores = [device.create_semaphore(0) for device in devices]
        self._calls, self._changed = 0, threading.Condition()
        threading.Thread(target=self._signal, daemon=True).start()

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._changed:
            self._calls += change
            self._changed.notify()

    def _signal(self) -> None:
        give_way = ctypes.CDLL(None).sched_yield  # lets go of the GIL, far sooner than a sleep
        for value in itertools.count(1):
            with self._changed:
                self._changed.wait_for(lambda: self._calls)
            for semaphore in self._semaphores:
                semaphore.signal(value)
            give_way()


@functools.cache
def library() -> CudaLibrary:
    return CudaLibrary()


def _address_of(callback: Any) -> int:
    return ctypes.cast(callback, ctypes.c_void_p).value or 0
