"""Finds the vendors' libraries, which IREE knows only by their developer packages' names."""

import ctypes
import functools
import os
from collections.abc import Sequence
from pathlib import Path

from sharktank_like.support.errors import InputError

_HIP_NAMES = ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")
_CUDA_NAMES = ("libcuda.so.1", "libcuda.so")  # the second may be the CUDA toolkit's empty stub
_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("path", ctypes.c_char_p))


@functools.cache
def cuda_path() -> Path:
    """The library is closed again, which frees the name `libcuda.so` for `cuda.Library`."""
    library = _open_first(_CUDA_NAMES)
    path = _path_of(library)
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
    return path


@functools.cache
def hip_flags() -> tuple[str, ...]:
    """For IREE. Its own variable for this wins."""
    if os.environ.get("IREE_HIP_DYLIB_PATH"):
        return ()
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm")) / "lib"
    library = _open_first([*_HIP_NAMES, *(str(rocm / name) for name in _HIP_NAMES)])
    return (f"--hip_dylib_path=file:{_path_of(library)}",)


def _open_first(names: Sequence[str]) -> ctypes.CDLL:
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            if not str(error).startswith(f"{name}: cannot open shared object file: No such file"):
                raise InputError(f"{name} does not load: {error}") from None
    raise InputError(f"{names[0]} was not found, under that or another version")


def _path_of(library: ctypes.CDLL) -> Path:
    entry, handle = ctypes.POINTER(_LinkMap)(), ctypes.c_void_p(library._handle)
    ctypes.CDLL(None).dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(entry))
    return Path(os.fsdecode(entry.contents.path)).absolute()
