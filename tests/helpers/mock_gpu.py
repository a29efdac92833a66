"""Runs Python on `mock_gpu.c`, with each kernel's launch handed to Triton's interpreter."""

import ctypes
import json
import os
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
NAMES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so.7"}
"""As on a machine without the vendors' developer packages."""
HOST, MANAGED = -1, -2

_Hook = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_char_p,
    ctypes.c_long,
    *[ctypes.c_uint] * 5,
    ctypes.POINTER(ctypes.c_void_p),
)
_hooks = []


class Call(NamedTuple):
    gpu: int
    kind: str
    words: list[str]


class Run(NamedTuple):
    status: int
    out: str
    err: str
    calls: list[Call]

    def of(self, *kinds):
        return [call for call in self.calls if call.kind in kinds]

    def after(self, mark):
        """With just the calls from that `note` to the next."""
        marks = [n for n, call in enumerate(self.calls) if call.kind == "note"]
        start = next(n for n in marks if self.calls[n].words == [mark])
        stop = next((n for n in marks if n > start), None)
        return self._replace(calls=self.calls[start + 1 : stop])


class MockGpu:
    def __init__(self, folder):
        self.folder = folder
        for driver, name in NAMES.items():
            flags = ["-shared", "-fPIC", "-O1", "-w", "-Wl,-Bsymbolic", f"-Wl,-soname,{name}"]
            source, hip = Path(__file__).with_suffix(".c"), ["-DHIP"] * (driver == "hip")
            subprocess.run(["cc", *flags, *hip, source, "-o", folder / name], check=True)

    def run(self, code, *arguments, status=0, timeout=600, **variables):
        """`code` runs in a process of its own, and may call this file's `interpret` and `note`."""
        log = self.folder / "log.txt"
        log.write_text("")
        variables = {"LD_LIBRARY_PATH": self.folder, "MOCK_LOG": log} | variables
        script = f"import sys\nfrom tests.helpers.mock_gpu import interpret, note\n{code}"
        done = subprocess.run(
            [sys.executable, "-c", script, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        lines = (line.split() for line in log.read_text().splitlines())
        calls = [Call(int(gpu), kind, words) for gpu, kind, *words in lines]
        run = Run(done.returncode, done.stdout, done.stderr, calls)
        assert run.status == status, done.stdout[-3000:] + done.stderr[-3000:]
        assert status or not run.of("error"), run.of("error")
        return run


def note(mark, driver="cuda"):
    ctypes.CDLL(NAMES[driver]).mock_note(mark.encode())


def interpret(*folders, driver="cuda"):
    """From now on, the mock runs the kernels of the `kernels.json` in these folders."""
    from sharktank_like.ops.emit.specialization import KernelSources
    from sharktank_like.ops.kernels.triton.interpreter import Interpreter, running
    from sharktank_like.support import records

    mock, interpreters, lock = ctypes.CDLL(NAMES[driver]), {}, threading.Lock()
    mock.mock_owner.restype = ctypes.c_long
    for folder in folders:
        record = json.loads((Path(folder) / "kernels.json").read_text())
        interpreter = Interpreter(records.from_json(KernelSources, record, "kernels.json"))
        interpreters |= dict.fromkeys(interpreter.kernels, interpreter)

    def run(name, gpu, grid, threads, arguments):
        kernel = interpreters[name].kernels[name]
        count = len(kernel.pointers)
        addresses = [ctypes.c_void_p.from_address(arguments[n]).value for n in range(count)]
        scalars = range(count, count + kernel.scalar_count)
        assert threads in (32 * kernel.warps, 64 * kernel.warps)
        for pointer, address in zip(kernel.pointers, addresses, strict=True):
            assert address % 16 == 0, f"{name}: {pointer.name} is not aligned"
            place = ctypes.c_long(gpu), ctypes.c_void_p(address)
            assert mock.mock_reaches(*place), f"{name}: GPU {gpu} cannot reach {pointer.name}"
            is_own = mock.mock_owner(place[1]) == gpu
            assert (
                is_own
                or pointer.name not in ("cache", "codes")
                or mock.mock_owner(place[1]) == MANAGED
            )
        with lock, running():
            values = [ctypes.c_int.from_address(arguments[n]).value for n in scalars]
            interpreters[name].launch(name, grid, addresses, values)

    def launch(name, gpu, x, y, z, threads, shared, arguments):
        try:
            run(name.decode(), gpu, (x, y, z), threads, arguments)
        except Exception:
            traceback.print_exc()
            os._exit(3)
        return 0

    _hooks.append(_Hook(launch))
    ctypes.c_void_p.in_dll(mock, "launch_hook").value = ctypes.cast(
        _hooks[-1], ctypes.c_void_p
    ).value
