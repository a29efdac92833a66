"""Keeps the memory of a long job from growing with its length."""

import ctypes
import sys


def return_freed_memory() -> None:
    """glibc keeps the holes between small, lasting objects, so its heap would creep up."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)
