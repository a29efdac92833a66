"""Tensors enter and leave a function as buffer views, with fences that say when they are ready."""

from collections.abc import Iterable

from sharktank_like.bundle.manifest import ABI_TYPE_NAMES
from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.emit.tracing import ELEMENT_TYPES, Buffer, Trace
from sharktank_like.types.dtypes import parse_dtype

VIEW, FENCE = "!hal.buffer_view", "!hal.fence"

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
        return f" on({self.library.affinity(device)})" if self.library.device_count > 1 else ""


def _abi_type(buffer: Buffer) -> str:
    return (
        buffer.type.removesuffix(f"{ELEMENT_TYPES[buffer.dtype]}>") + f"{ABI_TYPES[buffer.dtype]}>"
    )
