"""Keeps other threads out of native code while the process forks, and from when it exits.

A child would inherit that code's locks as they are held. And Python ends a daemon thread by
unwinding its stack, which aborts the process if there are C++ frames on it.
"""

import atexit
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

_SECONDS_TO_SETTLE = 0.2

_entrance = threading.RLock()
_own = threading.local()
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
"""One for each thread, so threads do not wait for each other. Unlike a count, a lock in a `with`
is given back wherever Ctrl-C strikes."""
_last_steps: list[Callable[[], None]] = []


def native_code() -> AbstractContextManager[object]:
    """Goes around work in IREE, torch or the tokenizer, but no wait for another process."""
    lock: Any = getattr(_own, "lock", None)
    if lock is None or not lock._is_owned():
        with _entrance:
            if lock is None:
                lock = threading.RLock()
                _locks.add(lock)
                _own.lock = lock
    return lock


def stop_other_threads(until_closed: ExitStack) -> None:
    """Waits for those in native code to leave it."""
    until_closed.enter_context(_entrance)
    for lock in list(_locks):
        until_closed.enter_context(lock)


def at_very_end(step: Callable[[], None]) -> None:
    """Runs `step` after all `atexit` handlers, once other threads have stopped."""
    _last_steps.append(step)


class _Exit:
    """Any `atexit` handler may still generate, or join a thread that does, so ours must come last.

    Python drops the handlers after it has run them all, and before it ends threads.
    """

    _has_begun = False

    def begin(self) -> None:
        self._has_begun = True

    def __del__(self) -> None:
        if not self._has_begun:  # multiprocessing drops a child's handlers without running them
            return
        stop_other_threads(ExitStack())
        if any(lock is not getattr(_own, "lock", None) for lock in _locks):
            time.sleep(_SECONDS_TO_SETTLE)  # on its way to the entrance, one may free a tensor
        for step in _last_steps:
            step()


atexit.register(_Exit().begin)
