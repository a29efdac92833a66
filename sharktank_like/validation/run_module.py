"""Calls an entry through `iree-run-module`, or where that cannot run it, in this process."""

import math
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sharktank_like.bundle.manifest import ANY, Port, Signature
from sharktank_like.export.views import ABI_TYPES
from sharktank_like.runtime.devices import runtime_tool
from sharktank_like.runtime.drivers import Devices
from sharktank_like.runtime.session import Program
from sharktank_like.runtime.transfers import TYPES, Array, Transfers
from sharktank_like.support import irpa
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice
from sharktank_like.types.dtypes import dtype_name, parse_dtype
from sharktank_like.types.planes import Plane, raw_bytes


@dataclass(frozen=True)
class ModuleRunner:
    """With raw files, which carry every element type."""

    vmfb: Path
    archives: Mapping[str, Path]
    """By scope: one per device."""
    devices: Devices
    scratch: Path

    def keep(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """The tool keeps nothing from one call to the next."""
        return dict(tensors)

    def run(
        self, entry: str, signature: Signature, arguments: Mapping[str, torch.Tensor]
    ) -> dict[str, Plane]:
        """The results by name. They stay in their files until they are needed."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        # The tool takes `@` and other characters in a path as its own syntax.
        (folder / "module.vmfb").symlink_to(self.vmfb.absolute())
        for scope, path in self.archives.items():
            (folder / f"{scope}.irpa").symlink_to(path.absolute())
        command = [
            runtime_tool("iree-run-module"),
            "--module=module.vmfb",
            *(f"--parameters={scope}={scope}.irpa" for scope in self.archives),
            *self.devices.flags,
            f"--function={entry}",
        ]
        sizes: dict[int | str, int] = {}
        for port in signature.arguments:
            tensor = arguments[port.name]
            sizes |= ((s, n) for s, n in zip(port.shape, tensor.shape, strict=True) if s != n)
            (folder / f"{port.name}.bin").write_bytes(raw_bytes(tensor).data)
            tensor_type = "x".join([*map(str, tensor.shape), ABI_TYPES[tensor.dtype]])
            command.append(f"--input={tensor_type}=@{port.name}.bin")
        command += [f"--output=@{number}.bin" for number in range(len(signature.results))]

        call = partial(
            subprocess.run,
            command,
            cwd=folder,
            env=self.devices.environment(folder),
            capture_output=True,
            text=True,
            errors="replace",
        )
        run = call()
        has_results = (folder / f"{len(signature.results) - 1}.bin").exists()
        if run.returncode < 0 and has_results and len(self.devices.numbers) > 1:
            # Now and then it closes a device while another's worker still holds a buffer of it.
            notice(f"iree-run-module crashed while it closed its devices, so {entry} is run again")
            run = call()
        if run.returncode != 0:
            reason = run.stderr.strip()[:600] or f"status {run.returncode}"
            raise InputError(f"iree-run-module could not run {entry} of {self.vmfb}: {reason}")
        return {
            port.name: _result(folder / f"{number}.bin", port, sizes)
            for number, port in enumerate(signature.results)
        }


@dataclass(frozen=True)
class ProgramRunner:
    """The same, on a module that is loaded here."""

    program: Program
    ranks: Mapping[str, int]
    """By name, of the arguments that are not on the first device."""
    scratch: Path

    def keep(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Arguments that stay on their device, so that a call sees what the last one wrote."""
        with self.program.in_use():
            return {name: self._on_device(name, tensor) for name, tensor in tensors.items()}

    def run(
        self, entry: str, signature: Signature, arguments: Mapping[str, Any]
    ) -> dict[str, Plane]:
        transfers = Transfers(self.program.devices[0])
        folder, planes = Path(tempfile.mkdtemp(dir=self.scratch)), {}
        with self.program.in_use():
            views = [self._on_device(p.name, arguments[p.name]) for p in signature.arguments]
            results = self.program.invoke(entry, views)
            for number, (port, view) in enumerate(zip(signature.results, results, strict=True)):
                (array,) = transfers.mapped([view], [port.dtype])
                array.tofile(path := folder / f"{number}.bin")
                planes[port.name] = _in_file(path, port, array.shape)
        return planes

    def _on_device(self, name: str, given: Any) -> Any:
        if not isinstance(given, torch.Tensor):
            return given
        dtype, device = dtype_name(given.dtype), self.program.devices[self.ranks.get(name, 0)]
        array: Array = raw_bytes(given).view(TYPES[dtype][1]).reshape(given.shape)
        return Transfers(device).upload([array], [dtype])[0]


def _result(path: Path, port: Port, sizes: Mapping[int | str, int]) -> Plane:
    """A raw file has no shape. Of the sizes that the port does not tell, one takes up the rest."""
    known, dtype = [sizes.get(size, size) for size in port.shape], parse_dtype(port.dtype)
    counts = [size if isinstance(size, int) else 1 for size in known]
    if ANY in known:
        counts[known.index(ANY)] = path.stat().st_size // (math.prod(counts) * dtype.itemsize)
    return _in_file(path, port, tuple(counts))


def _in_file(path: Path, port: Port, shape: tuple[int, ...]) -> Plane:
    dtype = parse_dtype(port.dtype)
    return Plane(
        shape, dtype, lambda: Plane.from_bytes(irpa.map_file(path), dtype, shape, port.name).load()
    )
