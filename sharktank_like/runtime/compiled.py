"""Runs a bundle in IREE's runtime. This needs only numpy beside it."""

import threading
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
from iree.runtime._binding import create_hal_driver
from numpy.typing import NDArray

from sharktank_like.export import bundle as files
from sharktank_like.export.manifest import SCOPE, Manifest
from sharktank_like.runtime.calls import Call, Kind, Limits, Scores
from sharktank_like.runtime.devices import Placement, require_this_machine
from sharktank_like.support.errors import InputError
from sharktank_like.support.tokenizer import Tokenizer

_ELEMENT_TYPES = {  # name: (IREE's type, bytes)
    "float32": (rt.HalElementType.FLOAT_32, 4),
    "float16": (rt.HalElementType.FLOAT_16, 2),
    "bfloat16": (rt.HalElementType.BFLOAT_16, 2),
    "int64": (rt.HalElementType.INT_64, 8),
}
_MEMORY = {"memory_type": rt.MemoryType.DEVICE_LOCAL, "allowed_usage": rt.BufferUsage.DEFAULT}
_KINDS: tuple[Kind, ...] = ("prefill", "decode", "score")


def limits_of(manifest: Manifest) -> Limits:
    return Limits(
        manifest.vocabulary_size,
        manifest.max_seq_len,
        manifest.options.block_seq_stride,
        {kind: manifest.batch_sizes(kind) for kind in _KINDS},
        manifest.options.top_k,
    )


class CompiledEngine:
    def __init__(
        self, bundle: files.Bundle, placement: Placement, vmfb: Path | None = None
    ) -> None:
        """`vmfb` is a stand-in for the bundle's module, compiled for this machine."""
        bundle.require_runnable()
        if vmfb is None:
            require_this_machine(bundle)
        self.tokenizer = Tokenizer.from_folder(bundle.folder)
        self.end_tokens = bundle.manifest.end_tokens
        self.manifest = bundle.manifest
        self.limits = limits_of(bundle.manifest)
        self._lock = threading.Lock()  # a VM context runs one call at a time

        rt.flags.parse_flags(*placement.flags)
        self._driver = create_hal_driver(placement.driver)  # rt.get_driver would keep old threads
        self._device = self._driver.create_default_device()
        instance, parameters = rt.VmInstance(), rt.ParameterIndex()
        try:
            parameters.load(str(bundle.folder / files.PARAMETERS))
            module = rt.VmModule.copy_buffer(
                instance, (vmfb or bundle.folder / files.VMFB).read_bytes()
            )
            modules = [
                rt.create_io_parameters_module(instance, parameters.create_provider(scope=SCOPE)),
                rt.create_hal_module(instance, devices=[self._device]),
                module,
            ]
            self._context = rt.VmContext(instance, modules=modules)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"IREE cannot load {bundle.folder}; build it again: {error}") from None
        self._functions = {name: module.lookup_function(name) for name in self.manifest.entries}

    def new_cache(self, page_count: int) -> Any:
        """Left as it is found: slots are written before they are read."""
        element_type, itemsize = _ELEMENT_TYPES[self.manifest.options.kv_cache_dtype]
        shape = [page_count, self.manifest.page_elements]
        size = shape[0] * shape[1] * itemsize
        buffer = self._device.allocator.allocate_buffer(**_MEMORY, allocation_size=size)
        return rt.HalBufferView(buffer, shape, element_type)

    def run(self, call: Call, cache: Any) -> Scores:
        signature = self.manifest.entries[call.entry]
        arguments = rt.VmVariantList(len(signature.arguments))
        for port in signature.arguments:
            given = cache if port.name == "cache" else self._upload(getattr(call, port.name))
            arguments.push_ref(given)
        results = rt.VmVariantList(len(signature.results))
        with self._lock:
            self._context.invoke(self._functions[call.entry], arguments, results)
        return Scores(*(self._download(results, index) for index in range(len(results))))

    def _upload(self, array: NDArray[np.int64]) -> Any:
        return self._device.allocator.allocate_buffer_copy(
            **_MEMORY, device=self._device, buffer=array, element_type=rt.HalElementType.INT_64
        )

    def _download(self, results: Any, index: int) -> Any:
        view = results.get_as_object(index, rt.HalBufferView)
        return np.array(rt.DeviceArray(self._device, view).to_host())  # a copy outlives the device
