"""`CompiledModule`: calls the bundle of a torch module. This needs only numpy beside IREE."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from sharktank_like.bundle import structure
from sharktank_like.bundle.example import numpy_type
from sharktank_like.bundle.folder import Bundle
from sharktank_like.bundle.manifest import FORWARD
from sharktank_like.runtime.compiled import PerProcess, load_program
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.memory import memory_for
from sharktank_like.runtime.module_arguments import as_arrays, bind, is_tensor
from sharktank_like.runtime.session import Program
from sharktank_like.runtime.transfers import TYPES, Array
from sharktank_like.support.files import PathLike


class CompiledModule:
    """Takes the arguments of the module's `forward`, and returns what that does.

    Results are torch tensors if an argument is one, and else numpy arrays.
    """

    def __init__(
        self, bundle: PathLike, *, device: str | None = None, threads: int | None = None
    ) -> None:
        placement, opened = Placement(device, threads), Bundle(bundle)
        self._interface = opened.require_torch_module()
        opened.require_compiled()
        placement.require_fit(opened)
        (stage,), (devices,) = opened.manifest.stages, placement.devices(opened.manifest)
        self._signature = stage.entries[FORWARD]

        def load(bundle: Bundle) -> Program:
            return load_program(bundle, stage, devices, bundle.folder / stage.vmfb)

        self._program = PerProcess(opened, load)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = bind(self._interface, args, kwargs)
        results: list[Any] = self._run(given)
        if any(is_tensor(value) for _, value in given):
            results = [_as_tensor(array) for array in results]
        return structure.rebuild(self._interface.result, results)

    def _run(self, given: Sequence[tuple[str, Any]]) -> list[Array]:
        arrays = as_arrays(self._interface, self._signature.arguments, given)
        taken = [port.dtype for port in self._signature.arguments]
        returned = [port.dtype for port in self._signature.results]
        bits: list[Array] = [x.view(TYPES[t][1]) for x, t in zip(arrays, taken, strict=True)]
        program = self._program.get()
        with program.in_use(), memory_for("the module's activations"):
            views = program.invoke(FORWARD, program.transfers[0].upload(bits, taken))
            results = program.transfers[0].download(views, returned)
        return [y.view(numpy_type(dtype)) for y, dtype in zip(results, returned, strict=True)]


def run_flat(module: CompiledModule, arrays: Sequence[Array]) -> list[Array]:
    """On the tensors alone, in the order of the entry's ports."""
    return module._run(list(zip(module._interface.argument_labels, arrays, strict=True)))


def _as_tensor(array: Array) -> Any:
    """By its bits, as torch takes no bfloat16 or fp8 from numpy."""
    torch = sys.modules["torch"]
    bits = array.view(np.dtype(f"i{array.itemsize}"))
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))
