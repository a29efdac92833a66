"""Turns a lack of memory into an error that says so."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import format_bytes

_MEMINFO = Path("/proc/meminfo")
_SYMPTOMS = re.compile("RESOURCE_EXHAUSTED|OUT_OF_(DEVICE_)?MEMORY|OutOfMemory|t allocate memory")
"""IREE, its drivers and torch have no type of exception for it."""


@contextmanager
def memory_for(purpose: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (MemoryError, RuntimeError, ValueError) as error:
        if isinstance(error, MemoryError) or _SYMPTOMS.search(str(error)):
            raise _out_of_memory(purpose, str(error) or "the allocation failed") from None
        raise


def describe_cache(size: int) -> str:
    return f"a KV cache of {format_bytes(size)}"


def require_host_memory(purpose: str, size: int) -> None:
    """Linux grants more memory than it has, and kills the process that goes on to use it."""
    found = _MEMINFO.exists() and re.search(r"MemAvailable: *(\d+) kB", _MEMINFO.read_text())
    if found and size > (available := int(found[1]) * 1024):
        raise _out_of_memory(purpose, f"{format_bytes(available)} are available")


def _out_of_memory(purpose: str, cause: str) -> InputError:
    return InputError(
        f"out of memory for {purpose} ({cause}); ask for fewer new tokens, or give fewer or "
        "shorter prompts"
    )
