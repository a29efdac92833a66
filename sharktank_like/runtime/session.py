"""One module of a bundle, loaded into IREE's runtime."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from sharktank_like.export.bundle import Bundle
from sharktank_like.export.manifest import Port, Stage
from sharktank_like.runtime.calls import Call
from sharktank_like.support.errors import InputError

_TYPES = {  # IREE's type, and the numpy type that carries its bits
    "float32": (rt.HalElementType.FLOAT_32, np.float32),
    "float16": (rt.HalElementType.FLOAT_16, np.float16),
    "bfloat16": (rt.HalElementType.BFLOAT_16, np.uint16),
    "float8_e4m3fn": (rt.HalElementType.FLOAT_8_E4M3_FN, np.uint8),
    "float8_e4m3fnuz": (rt.HalElementType.FLOAT_8_E4M3_FNUZ, np.uint8),
    "float8_e5m2": (rt.HalElementType.FLOAT_8_E5M2, np.uint8),
    "int8": (rt.HalElementType.INT_8, np.int8),
    "int64": (rt.HalElementType.INT_64, np.int64),
}
_MEMORY = {"memory_type": rt.MemoryType.DEVICE_LOCAL, "allowed_usage": rt.BufferUsage.DEFAULT}
_STAGING = {
    "memory_type": int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE),
    "allowed_usage": int(rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED),
}

Array = NDArray[Any]


class Session:
    def __init__(self, bundle: Bundle, stage: Stage, devices: Sequence[Any], vmfb: Path) -> None:
        self.stage, self._devices = stage, list(devices)
        self._cache_dtype = bundle.manifest.kv_cache_dtype
        self._lock = threading.Lock()  # a VM context runs one call at a time
        instance = rt.VmInstance()
        try:
            providers = []
            for device in stage.devices:
                index = rt.ParameterIndex()
                index.load(str(bundle.folder / device.archive))
                providers.append(index.create_provider(scope=device.scope))
            module = rt.VmModule.copy_buffer(instance, vmfb.read_bytes())
            modules = [
                rt.create_io_parameters_module(instance, *providers),
                rt.create_hal_module(instance, devices=self._devices),
                module,
            ]
            self._context = rt.VmContext(instance, modules=modules)
        except (RuntimeError, ValueError) as error:
            remedy = f"run `{bundle.rebuild_command()}`"
            raise InputError(f"IREE cannot load {vmfb} ({error}); {remedy}") from None
        self._functions = {name: module.lookup_function(name) for name in stage.entries}

    def new_caches(self, page_count: int) -> list[Any]:
        """One per device, left as they are found: slots are written before they are read."""
        element_type, carrier = _TYPES[self._cache_dtype]
        caches = []
        for record, device in zip(self.stage.devices, self._devices, strict=True):
            size = page_count * record.page_elements * np.dtype(carrier).itemsize
            buffer = device.allocator.allocate_buffer(**_MEMORY, allocation_size=size)
            caches.append(
                rt.HalBufferView(buffer, [page_count, record.page_elements], element_type)
            )
        return caches

    def run(self, call: Call, first: Array, caches: Sequence[Any]) -> list[Array]:
        """`first` is the tokens, or what the stage before this one returned."""
        signature = self.stage.entries[call.entry]
        first_port, *batch_ports = signature.arguments[: -len(caches)]
        arguments = rt.VmVariantList(len(signature.arguments))
        arguments.push_ref(self._upload(first, first_port))
        for port in batch_ports:
            arguments.push_ref(self._upload(getattr(call, port.name), port))
        for cache in caches:
            arguments.push_ref(cache)
        results = rt.VmVariantList(len(signature.results))
        with self._lock:
            self._context.invoke(self._functions[call.entry], arguments, results)
        return [
            self._download(results.get_as_object(index, rt.HalBufferView), port)
            for index, port in enumerate(signature.results)
        ]

    def _upload(self, array: Array, port: Port) -> Any:
        device = self._devices[0]
        return device.allocator.allocate_buffer_copy(
            **_MEMORY, device=device, buffer=array, element_type=_TYPES[port.dtype][0]
        )

    def _download(self, view: Any, port: Port) -> Array:
        """By hand, as `DeviceArray.to_host` knows no bfloat16, and fails on Vulkan's alignment."""
        buffer, device = view.get_buffer(), self._devices[0]
        if not buffer.allowed_usage() & int(rt.BufferUsage.MAPPING_SCOPED):
            staging = device.allocator.allocate_buffer(
                **_STAGING, allocation_size=buffer.byte_length()
            )
            semaphore = device.create_semaphore(0)
            device.queue_copy(
                buffer, staging, *(rt.HalFence.create_at(semaphore, n) for n in (0, 1))
            )
            semaphore.wait(1)
            buffer = staging
        return buffer.map().asarray(view.shape, np.dtype(_TYPES[port.dtype][1])).copy()


def empty_array(port: Port, length: int) -> Array:
    """Room for a tensor whose only free size is the number of tokens in a row."""
    shape = [length if isinstance(size, str) else size for size in port.shape]
    return np.empty(shape, _TYPES[port.dtype][1])
