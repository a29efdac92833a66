"""Public functions, in IREE's asynchronous (coarse-fences) ABI."""

from collections.abc import Mapping, Sequence

from sharktank_like.bundle.manifest import ANY, Port, Signature
from sharktank_like.export.functions import format_function, free_sizes
from sharktank_like.export.views import FENCE, MEMORY, VIEW, FencedTrace
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Buffer, Library, Symbol
from sharktank_like.types.dtypes import dtype_name, parse_dtype

_SIDE_BY_SIDE = ', stream.partitioning = #stream.partitioning_config<"max-concurrency">'
"""By default IREE saves memory, and puts a barrier between one rank's dispatch and the next's."""


class EntryPoint(FencedTrace):
    """Comes out twice: as `name$async`, which takes two fences, and as `name`, which waits.

    IREE records an entry's commands once only if it knows every size. With `hides_sizes`, it is
    told that each free size is 1, and kernels read the true ones from `store_sizes`. That works on
    a CPU, where a binding is just a pointer.
    """

    def __init__(
        self,
        name: str,
        library: Library,
        *,
        is_probe: bool,
        on_one_queue: bool = False,
        hides_sizes: bool = False,
    ) -> None:
        super().__init__(library, on_one_queue=on_one_queue)
        self.name, self.is_probe, self.hides_sizes = name, is_probe, hides_sizes
        self.in_place: dict[Buffer, str] = {}
        """The arguments that are updated, and their views."""
        self.received: dict[Buffer, tuple[str, str]] = {}
        """What outlined blocks returned: each buffer's view and fence."""
        self._arguments: list[Port] = []
        self._devices: dict[Buffer, int] = {}
        self._letters: dict[Size, str] = {}
        self._storage: dict[Buffer, str] = {}
        self._true_sizes: dict[Size, Value] = {}

    def argument(
        self, port: Port, *, device: int = 0, in_place: bool = False, largest: int = 1
    ) -> Symbol:
        """`largest` is the most that the runtime makes of the port's free size."""
        self._arguments.append(port)
        view, shape = f"%{port.name}", list[Size]()
        for axis, size in enumerate(port.shape):
            if isinstance(size, str):
                true = self.view_size(view, axis)
                free = self.index(1) if self.hides_sizes else true
                self._true_sizes[free] = true
                free.largest, self._letters[free] = largest, size
            shape.append(free if isinstance(size, str) else size)
        symbol = self.new(shape, parse_dtype(port.dtype))
        self._import(symbol.buffer, view, device, in_place=in_place)
        if in_place:
            self.in_place[symbol.buffer] = view
            self._devices[symbol.buffer] = device
        return symbol

    def store_sizes(self, arguments: Sequence[Symbol], device: int) -> Symbol:
        """The true values of their free sizes, in a tensor."""
        return self.from_host([self._true_sizes[size] for size in free_sizes(arguments)], device)

    def finish(
        self, results: Mapping[str, Buffer], devices: Mapping[Buffer, int]
    ) -> tuple[str, Signature]:
        """Returns the MLIR of both forms, and their signature. Results default to device 0."""
        self._devices |= devices
        for buffer in self.in_place:
            source, buffer.name = f"{buffer.name} : {buffer.type}{buffer.dims}", self.new_name()
            self.lines.append(
                f"{buffer.name} = hal.tensor.alias{self.on(self._devices[buffer])} "
                f"wait(%wait) => {source} to {self._storage[buffer]}"
            )
        first, *others = results.values()  # it comes last, so it stands for whatever was received
        made_here = [first, *(buffer for buffer in others if buffer not in self.received)]
        self.signal_when_ready([*made_here, *self.in_place], "%signal")
        views = {b: self.export_view(b, self._devices.get(b, 0)) for b in made_here}
        returned = [views.get(b) or self.received[b][0] for b in results.values()]
        ports = tuple(self._port(name, buffer) for name, buffer in results.items())
        return self._format(returned), Signature(tuple(self._arguments), ports)

    def _import(self, buffer: Buffer, view: str, device: int, *, in_place: bool = False) -> None:
        shape = [self._true_sizes.get(size, size) for size in buffer.shape]
        if self.hides_sizes and buffer.dims:
            memory = self.checked(view, shape, buffer)
            self.import_memory(buffer, memory, device, in_place=in_place)
            self._storage[buffer] = f"{memory} : {MEMORY}"
        else:
            self._storage[buffer] = f"{view} : {VIEW}"
            self.import_view(buffer, view, device, "%wait", in_place=in_place)

    def _port(self, name: str, buffer: Buffer) -> Port:
        shape = tuple(
            self._letters.get(s, ANY) if isinstance(s, Value) else s for s in buffer.shape
        )
        return Port(name, dtype_name(buffer.dtype), shape)

    def _format(self, views: list[str]) -> str:
        names = [f"%{port.name}" for port in self._arguments]
        declared = ", ".join(f"{name}: {VIEW}" for name in names)
        argument_types, result_types = (", ".join([VIEW] * len(v)) for v in (names, views))
        return_views = f"util.return {', '.join(views)} : {result_types}"
        asynchronous = format_function(
            f"util.func public @{self.name}$async({declared}, %wait: {FENCE}, "
            f"%signal: {FENCE}) -> ({result_types}) attributes {{iree.abi.stub, "
            'iree.abi.model = "coarse-fences", inlining_policy = #util.inline.never, '
            'iree.reflection = {iree.abi.model = "coarse-fences"}'
            f"{_SIDE_BY_SIDE if self.on_one_queue else ''}}}",
            [*self.lines, return_views],
        )
        caller = FencedTrace(self.library)
        wait, signal = caller.op(f"util.null : {FENCE}", FENCE), caller.new_fence()
        results = ", ".join(caller.new_name() for _ in views)
        caller.lines.append(
            f"{results} = util.call @{self.name}$async({', '.join(names)}, {wait}, {signal}) "
            f": ({argument_types}, {FENCE}, {FENCE}) -> ({result_types})"
        )
        caller.wait_on_host(signal, f"{self.name} failed")
        waiting = format_function(
            f"util.func public @{self.name}({declared}) -> ({result_types}) "
            "attributes {iree.abi.stub}",
            [*caller.lines, f"util.return {results} : {result_types}"],
        )
        return f"{asynchronous}\n\n{waiting}"
