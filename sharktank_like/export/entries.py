"""Public functions, in IREE's asynchronous (coarse-fences) ABI."""

from collections.abc import Mapping

import torch

from sharktank_like.export.functions import format_function
from sharktank_like.export.manifest import Port, Signature
from sharktank_like.ops.mlir import Size, Value
from sharktank_like.ops.tracing import ELEMENT_TYPES, Buffer, Library, Symbol, Trace
from sharktank_like.types.dtypes import dtype_name, parse_dtype

_VIEW = "!hal.buffer_view"

ABI_TYPES = ELEMENT_TYPES | {
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e4m3fnuz: "f8E4M3FNUZ",
    torch.float8_e5m2: "f8E5M2",
}
"""What callers pass. Inside the module, these are plain bytes."""


class Entry(Trace):
    """Comes out twice: as `name$async`, which takes two fences, and as `name`, which waits."""

    def __init__(self, name: str, library: Library) -> None:
        super().__init__(library)
        self.name = name
        self._arguments: list[Port] = []
        self._in_place: dict[Buffer, str] = {}
        self._devices: dict[Buffer, int] = {}
        self._letters: dict[Size, str] = {}

    def argument(self, port: Port, *, device: int = 0, in_place: bool = False) -> Symbol:
        self._arguments.append(port)
        view, shape = f"%{port.name}", list[Size]()
        for axis, size in enumerate(port.shape):
            if isinstance(size, str):
                value = self.op(f"hal.buffer_view.dim<{view} : {_VIEW}>[{axis}] : index", "index")
                self._letters[value] = size
                shape.append(value)
            else:
                shape.append(size)
        symbol = self.new(shape, parse_dtype(port.dtype))
        buffer = symbol.buffer
        abi_type = f"{_abi_type(buffer)} as " if _abi_type(buffer) != buffer.type else ""
        # Without `consume`, IREE takes the argument as borrowed and copies it on every call.
        source = f"consume {view}" if in_place else view
        self.lines.append(
            f"{buffer.name} = hal.tensor.import{self._on(device)} wait(%wait) => {source} "
            f": {_VIEW} -> {abi_type}{buffer.type}{buffer.dims}"
        )
        if in_place:
            self._in_place[buffer] = view
            self._devices[buffer] = device
        return symbol

    def finish(
        self, results: Mapping[str, Buffer], devices: Mapping[Buffer, int]
    ) -> tuple[str, Signature]:
        """Returns the MLIR of both forms, and their signature. Results default to device 0."""
        self._devices |= devices
        for buffer, view in self._in_place.items():
            source, buffer.name = f"{buffer.name} : {buffer.type}{buffer.dims}", self.new_name()
            self.lines.append(
                f"{buffer.name} = hal.tensor.alias{self._on(self._devices[buffer])} "
                f"wait(%wait) => {source} to {view} : {_VIEW}"
            )
        ready = {buffer: self.new_name() for buffer in (*results.values(), *self._in_place)}
        names, types = ", ".join(b.name for b in ready), ", ".join(b.type for b in ready)
        self.lines.append(
            f"{', '.join(ready.values())} = hal.tensor.barrier join({names} : {types}) "
            "=> %signal : !hal.fence"
        )
        views = []
        for buffer in results.values():
            on, source = self._on(self._devices.get(buffer, 0)), ready[buffer]
            text = f"hal.tensor.export{on} {source} : {buffer.type}{buffer.dims} -> {_VIEW}"
            views.append(self.op(text, _VIEW).name)
        ports = tuple(self._port(name, buffer) for name, buffer in results.items())
        return self._format(views), Signature(tuple(self._arguments), ports)

    def _on(self, device: int) -> str:
        return f" on({self.library.affinity(device)})" if self.library.device_count > 1 else ""

    def _port(self, name: str, buffer: Buffer) -> Port:
        shape = tuple(self._letters[s] if isinstance(s, Value) else s for s in buffer.shape)
        return Port(name, dtype_name(buffer.dtype), shape)

    def _format(self, views: list[str]) -> str:
        names = [f"%{port.name}" for port in self._arguments]
        declared = ", ".join(f"{name}: {_VIEW}" for name in names)
        argument_types, result_types = (", ".join([_VIEW] * len(v)) for v in (names, views))
        return_views = f"util.return {', '.join(views)} : {result_types}"
        asynchronous = format_function(
            f"util.func public @{self.name}$async({declared}, %wait: !hal.fence, "
            f"%signal: !hal.fence) -> ({result_types}) attributes {{iree.abi.stub, "
            'iree.abi.model = "coarse-fences", inlining_policy = #util.inline.never, '
            'iree.reflection = {iree.abi.model = "coarse-fences"}}',
            [*self.lines, return_views],
        )
        waiting = format_function(
            f"util.func public @{self.name}({declared}) -> ({result_types}) "
            "attributes {iree.abi.stub}",
            [
                "%first = arith.constant 0 : index",
                "%forever = arith.constant -1 : i32",
                "%device = hal.devices.get %first : !hal.device",
                "%wait = util.null : !hal.fence",
                "%signal = hal.fence.create device(%device : !hal.device) "
                'flags("None") : !hal.fence',
                f"{', '.join(views)} = util.call @{self.name}$async({', '.join(names)}, %wait, "
                f"%signal) : ({argument_types}, !hal.fence, !hal.fence) -> ({result_types})",
                "%status = hal.fence.await until([%signal]) timeout_millis(%forever) "
                'flags("None") : i32',
                f'util.status.check_ok %status, "{self.name} failed"',
                return_views,
            ],
        )
        return f"{asynchronous}\n\n{waiting}"


def _abi_type(buffer: Buffer) -> str:
    return (
        buffer.type.removesuffix(f"{ELEMENT_TYPES[buffer.dtype]}>") + f"{ABI_TYPES[buffer.dtype]}>"
    )
