"""Moves a call's arguments to its device, and its results back."""

from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

TYPES = {  # IREE's type, and the numpy type that carries its bits
    "float32": (rt.HalElementType.FLOAT_32, np.float32),
    "float16": (rt.HalElementType.FLOAT_16, np.float16),
    "bfloat16": (rt.HalElementType.BFLOAT_16, np.uint16),
    "float8_e4m3fn": (rt.HalElementType.FLOAT_8_E4M3_FN, np.uint8),
    "float8_e4m3fnuz": (rt.HalElementType.FLOAT_8_E4M3_FNUZ, np.uint8),
    "float8_e5m2": (rt.HalElementType.FLOAT_8_E5M2, np.uint8),
    "int8": (rt.HalElementType.INT_8, np.int8),
    "uint8": (rt.HalElementType.INT_8, np.uint8),
    "int16": (rt.HalElementType.INT_16, np.int16),
    "int32": (rt.HalElementType.INT_32, np.int32),
    "int64": (rt.HalElementType.INT_64, np.int64),
    "bool": (rt.HalElementType.BOOL_8, np.bool_),
}
ON_DEVICE = {"memory_type": rt.MemoryType.DEVICE_LOCAL, "allowed_usage": rt.BufferUsage.DEFAULT}

_ON_HOST = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_STAGING_USAGE = int(rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING_SCOPED)
_LEAST_BYTES = 2**16


class Transfers:
    """With new buffers for each call. On a CPU they cost next to nothing."""

    def __init__(self, device: Any) -> None:
        self.device = device

    def allocate_lasting(self, size: int) -> Any:
        return self.device.allocator.allocate_buffer(**ON_DEVICE, allocation_size=size)

    def copy_on_device(self, source: Any, target: Any) -> None:
        """From one buffer view to the start of another."""
        self._copy([(source.get_buffer(), target.get_buffer(), source.byte_length)])

    def copy_row(self, view: Any, source: int, target: int) -> None:
        buffer, size = view.get_buffer(), view.byte_length // view.shape[0]
        self._copy([(buffer, buffer, size)], source * size, target * size)

    def upload(self, arrays: Sequence[Array], dtypes: Sequence[str]) -> list[Any]:
        return [
            self.device.allocator.allocate_buffer_copy(
                **ON_DEVICE, device=self.device, buffer=array, element_type=TYPES[dtype][0]
            )
            for array, dtype in zip(arrays, dtypes, strict=True)
        ]

    def download(self, views: Sequence[Any], dtypes: Sequence[str]) -> list[Array]:
        return [array.copy() for array in self.mapped(views, dtypes)]

    def mapped(self, views: Sequence[Any], dtypes: Sequence[str]) -> list[Array]:
        """By hand, as `DeviceArray.to_host` knows no bfloat16, and fails on Vulkan's alignment."""
        return [
            buffer.map().asarray(view.shape, np.dtype(TYPES[dtype][1]))
            for buffer, view, dtype in zip(self._mappable(views), views, dtypes, strict=True)
        ]

    def _mappable(self, views: Sequence[Any]) -> list[Any]:
        buffers = [view.get_buffer() for view in views]
        for number, buffer in enumerate(buffers):
            if not buffer.allowed_usage() & int(rt.BufferUsage.MAPPING_SCOPED):
                buffers[number] = self._on_host(buffer.byte_length(), _ON_HOST)
                self._copy([(buffer, buffers[number], buffer.byte_length())])
        return buffers

    def _on_host(self, size: int, memory_type: int) -> Any:
        return self.device.allocator.allocate_buffer(
            memory_type=memory_type, allowed_usage=_STAGING_USAGE, allocation_size=size
        )

    def _copy(
        self, copies: Sequence[tuple[Any, Any, int]], source_offset: int = 0, target_offset: int = 0
    ) -> None:
        commands, done = rt.HalCommandBuffer(self.device), self.device.create_semaphore(0)
        for source, target, size in copies:
            commands.copy(source, target, source_offset, target_offset, size)
        commands.end()
        self.device.queue_execute(commands, [], [(done, 1)])
        done.wait(1)


class PinnedTransfers(Transfers):
    """Through buffers that are kept between calls, since allocating on a GPU stalls it.

    What `upload` returns holds until the next one.
    """

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self._kept: dict[tuple[str, int], Any] = {}

    def allocate_lasting(self, size: int) -> Any:
        """Marked so that it passes the device's kept memory by, where it would leave no room."""
        usage = int(rt.BufferUsage.DEFAULT) | int(rt.BufferUsage.SHARING_EXPORT)
        memory = ON_DEVICE | {"allowed_usage": usage}
        return self.device.allocator.allocate_buffer(**memory, allocation_size=size)

    def upload(self, arrays: Sequence[Array], dtypes: Sequence[str]) -> list[Any]:
        copies, views = [], []
        for number, (array, dtype) in enumerate(zip(arrays, dtypes, strict=True)):
            host, own = (self._buffer(place, number, array.nbytes) for place in ("host", "device"))
            host.map().asarray(array.shape, array.dtype)[...] = array
            copies.append((host, own, array.nbytes))
            views.append(rt.HalBufferView(own, array.shape, TYPES[dtype][0]))
        self._copy(copies)
        return views

    def _mappable(self, views: Sequence[Any]) -> list[Any]:
        hosts = [self._buffer("host", n, view.byte_length) for n, view in enumerate(views)]
        self._copy([(v.get_buffer(), h, v.byte_length) for v, h in zip(views, hosts, strict=True)])
        return hosts

    def _buffer(self, place: str, number: int, size: int) -> Any:
        buffer = self._kept.get((place, number))
        if buffer is None or buffer.byte_length() < size:
            size = max(_LEAST_BYTES, 1 << (size - 1).bit_length())
            if place == "device":
                buffer = self.allocate_lasting(size)
            else:  # by default it is write-combined, which a CPU reads very slowly
                buffer = self._on_host(size, _ON_HOST | int(rt.MemoryType.HOST_CACHED))
            self._kept[place, number] = buffer
        return buffer
