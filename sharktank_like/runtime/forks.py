"""A forked child has its parent's objects, but not the threads that they rely on."""

import ctypes
import os
import sys
import threading
import weakref
from contextlib import ExitStack

from sharktank_like.runtime.gate import at_very_end, native_code, stop_other_threads
from sharktank_like.support.errors import InputError

_OMP_PAUSE_SOFT = 1

_bound: list[weakref.ref[object]] = []
"""Not a `WeakSet`, whose callbacks would swallow a Ctrl-C that struck in them."""
_adding = threading.Lock()
_forking = threading.local()


def never_free_in_children(owner: object) -> None:
    """For what holds objects whose destructors wait for threads."""
    with native_code(), _adding:
        _bound[:] = [*(ref for ref in _bound if ref() is not None), weakref.ref(owner)]


def never_free(thing: object) -> None:
    """Not even when Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def cannot_inherit(what: str) -> InputError:
    return InputError(
        f"a forked process cannot use {what}; start it with the `spawn` method, as in "
        'multiprocessing.get_context("spawn")'
    )


def _before() -> None:
    _forking.stopped, _forking.owners = ExitStack(), []
    stop_other_threads(_forking.stopped)
    _forking.owners = [ref() for ref in _bound]  # now, as a child first drops other threads' state
    _end_openmp_threads()


def _in_parent() -> None:
    _forking.stopped.close()
    _forking.owners = []


def _in_child() -> None:
    never_free(_forking.owners)
    _forking.stopped.close()
    at_very_end(_replace_torch_pool)


def _end_openmp_threads() -> None:
    """GNU's OpenMP would wait for them in the child. Both sides start new ones on demand."""
    if (torch := sys.modules.get("torch._C")) is not None:
        library = ctypes.CDLL(torch.__file__)
        if hasattr(library, "omp_pause_resource_all"):  # not every torch is built with OpenMP
            library.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _replace_torch_pool() -> None:
    """torch has a second pool, whose threads it joins at exit unless this makes it see the fork."""
    if (torch := sys.modules.get("torch._C")) is not None:
        torch.set_num_threads(torch.get_num_threads())


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
