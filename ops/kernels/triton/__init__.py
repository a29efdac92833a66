"""Kernels for AMD and NVIDIA GPUs, in Triton, compiled at export and linked into the module.

`programs` is the code that runs on the GPU. The files that `load_kernels` imports
register the kernels that launch it. They fuse as they
go: a launch stays open in the trace, and the next op joins it if it can.
"""

import importlib

_VERSIONS = ("3.6", "3.7", "3.8", "3.9")
_REMEDY = """install the gpu extra: `pip install ".[gpu]"`, or `pip install 'triton>=3.6,<3.10'`"""


def installed_version() -> str | None:
    try:
        return importlib.import_module("triton").__version__
    except ModuleNotFoundError:
        return None


def problem() -> str | None:
    """What keeps these kernels from being compiled or interpreted here, if anything does."""
    version = installed_version()
    if version is None:
        return f"Triton is not installed; {_REMEDY}"
    if ".".join(version.split(".")[:2]) not in _VERSIONS:
        return f"Triton {version} is not supported; {_REMEDY}"
    if importlib.import_module("triton").knobs.runtime.interpret:
        return "TRITON_INTERPRET is set, so Triton cannot compile; unset it"
    return None


def load_kernels() -> None:
    for name in ("attention", "linear", "recurrent", "routing", "tokenwise", "unpaged"):
        importlib.import_module(f"{__name__}.{name}")
