"""Tensors enter and leave a function as buffer views, with fences that say when they are ready."""

from collections.abc import Iterable, Sequence

import torch

from sharktank_like.bundle.manifest import ABI_TYPE_NAMES
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import ELEMENT_TYPES, Buffer, Symbol, Trace
from sharktank_like.types.dtypes import parse_dtype

VIEW, FENCE, MEMORY = "!hal.buffer_view", "!hal.fence", "!hal.buffer"

ABI_TYPES = ELEMENT_TYPES | {parse_dtype(ours): name for ours, name in ABI_TYPE_NAMES.items()}
"""What callers pass. Inside the module, these are plain bytes."""


class FencedTrace(Trace):
    def view_size(self, view: str, axis: int) -> Value:
        return self.op(f"hal.buffer_view.dim<{view} : {VIEW}>[{axis}] : index", "index")

    def import_view(
        self, buffer: Buffer, view: str, device: int, wait: str, *, in_place: bool = False
    ) -> None:
        """Defines `buffer`."""
        abi_type = f"{_abi_type(buffer)} as " if _abi_type(buffer) != buffer.type else ""
        # Without `consume`, IREE takes the argument as borrowed and copies it on every call.
        source = f"consume {view}" if in_place else view
        self.lines.append(
            f"{buffer.name} = hal.tensor.import{self.on(device)} wait({wait}) => {source} "
            f": {VIEW} -> {abi_type}{buffer.type}{buffer.dims}"
        )

    def checked(self, view: str, shape: Sequence[Size], like: Buffer) -> str:
        """A view's memory, after the checks that `import_view` would make."""
        element = self.op(f"hal.element_type<{ABI_TYPES[like.dtype]}> : i32", "i32")
        encoding = self.op("hal.encoding_type<dense_row_major> : i32", "i32")
        sizes = ", ".join(self.index(size).name for size in shape)
        self.lines.append(
            f'hal.buffer_view.assert<{view} : {VIEW}> message("tensor") shape([{sizes}]) '
            f"type({element}) encoding({encoding})"
        )
        return self.op(f"hal.buffer_view.buffer<{view} : {VIEW}> : {MEMORY}", MEMORY).name

    def import_memory(
        self, buffer: Buffer, memory: str, device: int, *, in_place: bool = False
    ) -> None:
        """Defines `buffer`, as the start of that memory."""
        self.lines.append(
            f"{buffer.name} = hal.tensor.import{self.on(device)} wait(%wait) => "
            f"{'consume ' * in_place}{memory} : {MEMORY} -> {buffer.type}{buffer.dims}"
        )

    def from_host(self, values: Sequence[Value], device: int) -> Symbol:
        """An int32 tensor that no command fills, so that the commands do not depend on it."""
        result, kind = self.new((len(values),), torch.int32), "!hal.allocator"
        own = self.op(f"hal.devices.get {self.index(0)} : !hal.device", "!hal.device")
        allocator = self.op(f"hal.device.allocator<{own} : !hal.device> : {kind}", kind)
        place = self.op('hal.memory_type<"DeviceLocal|HostVisible"> : i32', "i32")
        use = self.op('hal.buffer_usage<"Transfer|DispatchStorage|Mapping"> : i32', "i32")
        memory = self.op(
            f"hal.allocator.allocate<{allocator} : {kind}> affinity({self.constant(-1, 'i64')}) "
            f"type({place}) usage({use}) : {MEMORY}{{{self.index(result.buffer.largest_bytes)}}}",
            MEMORY,
        )
        for number, value in enumerate(values):
            target = f"<{memory} : {MEMORY}>[{self.index(number * torch.int32.itemsize)}]"
            self.lines.append(f"hal.buffer.store{target} value({value.to('i32')} : i32)")
        self.import_memory(result.buffer, memory.name, device)
        return result

    def export_view(self, buffer: Buffer, device: int) -> str:
        source = f"{buffer.name} : {buffer.type}{buffer.dims}"
        return self.op(f"hal.tensor.export{self.on(device)} {source} -> {VIEW}", VIEW).name

    def signal_when_ready(self, buffers: Iterable[Buffer], fence: str) -> None:
        """The buffers get new names, which may be exported. The first must be on device 0.

        It goes last, as IREE signals from the last one's device, and CUDA only from the fence's.
        """
        first, *others = dict.fromkeys(buffers)
        unique = [*others, first]
        joined = f"{', '.join(b.name for b in unique)} : {', '.join(b.type for b in unique)}"
        for buffer in unique:
            buffer.name = self.new_name()
        self.lines.append(
            f"{', '.join(b.name for b in unique)} = hal.tensor.barrier join({joined}) "
            f"=> {fence} : {FENCE}"
        )

    def new_fence(self) -> str:
        device = self.op(f"hal.devices.get {self.index(0)} : !hal.device", "!hal.device")
        text = f'hal.fence.create device({device} : !hal.device) flags("None") : {FENCE}'
        return self.op(text, FENCE).name

    def wait_on_host(self, fence: str, failure: str) -> None:
        forever = self.constant(-1, "i32")
        text = f'hal.fence.await until([{fence}]) timeout_millis({forever}) flags("None") : i32'
        self.lines.append(f'util.status.check_ok {self.op(text, "i32")}, "{failure}"')

    def on(self, device: int) -> str:
        affinity = self.library.affinity(self.queue_of(device))
        return f" on({affinity})" if self.library.device_count > 1 else ""


def _abi_type(buffer: Buffer) -> str:
    return (
        buffer.type.removesuffix(f"{ELEMENT_TYPES[buffer.dtype]}>") + f"{ABI_TYPES[buffer.dtype]}>"
    )
