"""Tracing: layers run on symbols, and each op's kernel writes its MLIR into the function."""

import functools
import math
import operator
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import torch

from sharktank_like.ops import products
from sharktank_like.ops.emit.mlir import Code, Size, Value, Variable
from sharktank_like.ops.emit.specialization import Specialization
from sharktank_like.ops.registry import Kernel, Op, Target
from sharktank_like.support.errors import InputError
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, Leaf

Open = TypeVar("Open")

ELEMENT_TYPES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "i8",  # IREE casts fp8 wrongly or not at all, so kernels handle the bits
    torch.float8_e4m3fnuz: "i8",
    torch.float8_e5m2: "i8",
    torch.float8_e8m0fnu: "i8",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bool: "i1",
    torch.float64: "f64",
    torch.complex64: "complex<f32>",
}


@dataclass(eq=False)
class Buffer:
    """An MLIR tensor. An update in place gives it a new name."""

    name: str
    shape: tuple[Size, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return self.name

    @property
    def type(self) -> str:
        sizes = ("?" if isinstance(size, Value) else str(size) for size in self.shape)
        return f"tensor<{'x'.join([*sizes, ELEMENT_TYPES[self.dtype]])}>"

    @property
    def dims(self) -> str:
        """The dynamic sizes, as IREE's ops want them after a type."""
        dynamic = [size.name for size in self.shape if isinstance(size, Value)]
        return f"{{{', '.join(dynamic)}}}" if dynamic else ""

    @property
    def largest_bytes(self) -> int:
        sizes = (size.largest if isinstance(size, Value) else size for size in self.shape)
        return math.prod(sizes) * self.dtype.itemsize


@dataclass(frozen=True)
class Symbol:
    """Stands for a torch tensor while tracing: a buffer, or a range of its last axis."""

    trace: "Trace"
    buffer: Buffer
    columns: range | None = None

    @property
    def shape(self) -> tuple[Size, ...]:
        whole = self.buffer.shape
        return whole if self.columns is None else (*whole[:-1], len(self.columns))

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def width(self) -> int:
        assert isinstance(self.shape[-1], int)
        return self.shape[-1]

    @property
    def fixed_rows(self) -> int | None:
        """The product of all sizes but the last, if it is known at export."""
        fixed = [size for size in self.shape[:-1] if isinstance(size, int)]
        return math.prod(fixed) if len(fixed) == len(self.shape) - 1 else None

    def count_rows(self) -> Size:
        return self.trace.product(*self.shape[:-1])

    def narrow(self, start: int, width: int) -> "Symbol":
        columns = (self.columns or range(self.width))[start : start + width]
        return Symbol(self.trace, self.buffer, None if width == self.buffer.shape[-1] else columns)

    def with_name(self, name: str) -> "Symbol":
        """Another tensor of the same type."""
        return replace(self, buffer=replace(self.buffer, name=name))


@dataclass(frozen=True)
class Recipe:
    """How to make a parameter from some leaves. It serves every block that is built alike."""

    form: str
    leaf_names: tuple[str, ...]
    pack: Callable[..., Plane] = field(compare=False)


@dataclass
class Library:
    """What the functions of one module share."""

    target: Target
    device_count: int = 1
    page_stride: int = 32
    """A number of tokens that is chosen at run time is a multiple of this."""
    executables: dict[str, str] = field(default_factory=dict)
    """MLIR text, by name."""
    triton_kernels: dict[str, tuple[Any, Specialization]] = field(default_factory=dict)
    """Each one's function and its constants, by name. They are compiled at the end."""
    cpu_features: set[str] = field(default_factory=set)
    """Those whose instructions the kernels name."""
    functions: dict[str, str] = field(default_factory=dict)
    """MLIR text of the torch code that turbine has lowered, by name."""
    constants: dict[str, Leaf] = field(default_factory=dict)
    """The leaves that torch code reads, and that are in no Theta."""

    def affinity(self, device: int) -> str:
        return f"#hal.device.promise<@__device_{device}>"

    def placed_on(self, device: int) -> str:
        """The attribute that pins an op or a global to a device, where there is a choice."""
        return f" {{stream.affinity = {self.affinity(device)}}}" if self.device_count > 1 else ""


@dataclass(frozen=True)
class KernelUse:
    op: str
    kernel: Kernel
    weights: tuple[str, ...]


class Trace(Code):
    """One device's part of a function that is being written."""

    def __init__(self, library: Library, device: int = 0, *, on_one_queue: bool = False) -> None:
        """CPU devices share their memory and threads, so the first one's queue can serve all."""
        super().__init__(f"d{device}_" if device else "v")
        self.library, self.device, self.on_one_queue = library, device, on_one_queue
        self.parameters: dict[Recipe, Symbol] = {}
        """The function takes these as arguments, so that it holds no weights of its own."""
        self._products: dict[tuple[object, ...], Value] = {}
        self.uses: list[KernelUse] = []
        self.open_dispatch: Any = None
        """A dispatch that the next kernel may still join. `flush` closes it."""
        self.is_decoding = False
        """Its kernels are then so short that the waits between them count."""
        self.stored_sizes: dict[Value, tuple[Symbol, int]] = {}
        """Sizes that kernels load, from that place in a tensor, and do not take as arguments."""
        self.launches: list[Any] = []
        """Of Triton kernels."""
        self.memo: dict[Hashable, Any] = {}
        """For what one kernel computes and later ones reuse."""
        self._buffers: list[Buffer] = []
        self._skipped: dict[Buffer, tuple[int, str]] = {}

    @property
    def target(self) -> Target:
        return self.library.target

    def queue_of(self, device: int) -> int:
        return 0 if self.on_one_queue else device

    def apply(self, op: Op[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Has the best kernel write `op`. Kernels may call this too, to build on one another."""
        arguments = op.bind(*args, **kwargs)
        for name in ("weights", "amax"):  # kernels read these as flat vectors
            if isinstance(arguments.get(name), Symbol):
                arguments[name] = self.compact(arguments[name])
        if getattr(arguments.get("quantizer"), "per", None) == "tensor":  # no row alone tells it
            arguments["amax"] = arguments["amax"] or self.apply(products.amax, arguments["x"])
        kernel = op.choose(self.target, arguments)
        given = (value for name, value in arguments.items() if name != "biases")
        items = (item for a in given for item in (a if isinstance(a, list) else [a]))
        weights = (f"{w.name}: {w.describe()}" for w in items if isinstance(w, InferenceTensor))
        self.uses.append(KernelUse(op.name, kernel, tuple(weights)))
        return kernel.emit(self, *arguments.values())

    def product(self, *sizes: Size) -> Size:
        """The same factors give the same value, so that a kernel can see that two sizes are one."""
        fixed = math.prod(size for size in sizes if isinstance(size, int))
        factors = [size for size in sizes if isinstance(size, Value)]
        if not factors or (fixed == 1 and len(factors) == 1):
            return factors[0] if factors else fixed
        key = (fixed, *sorted(factor.name for factor in factors))
        if key not in self._products:
            self._products[key] = functools.reduce(operator.mul, factors) * fixed
            self._products[key].largest = fixed * math.prod(factor.largest for factor in factors)
        return self._products[key]

    def new(self, shape: Sequence[Size], dtype: torch.dtype) -> Symbol:
        """A tensor for a kernel to define."""
        self._buffers.append(Buffer(self.new_name(), tuple(shape), dtype))
        return Symbol(self, self._buffers[-1])

    def zeros(self, count: int, dtype: torch.dtype) -> Symbol:
        result, zero = self.new((count,), dtype), self.constant(0, ELEMENT_TYPES[dtype])
        self.lines.append(f"{result.buffer} = flow.tensor.splat {zero} : {result.buffer.type}")
        return result

    def scratch_bytes(self) -> int:
        """Of all the tensors that its kernels define, as if none shared memory."""
        others = {symbol.buffer for symbol in self.parameters.values()} | self._skipped.keys()
        return sum(buffer.largest_bytes for buffer in self._buffers if buffer not in others)

    def append_until_required(self, buffer: Buffer, skipping: str, keeping: str) -> None:
        """For a fused kernel, which stores a step on its way only if something wants it."""
        self._skipped[buffer] = len(self.lines), keeping
        self.lines.append(skipping)

    def require(self, buffer: Buffer) -> None:
        """Comes before every read of a tensor."""
        if buffer in self._skipped:
            number, self.lines[number] = self._skipped.pop(buffer)

    def parameter(self, form: str, pack: Callable[..., Plane], *leaves: Leaf) -> Symbol:
        """The parameter that `pack(*leaves)` gives. `form` tells it from other uses of them."""
        for leaf in leaves:
            if not leaf.name:
                raise InputError(f"to be exported, {leaf!r} must come from the layer's Theta")
        recipe = Recipe(form, tuple(leaf.name for leaf in leaves), pack)
        if recipe not in self.parameters:
            plane = pack(*leaves)
            self.parameters[recipe] = self.new(plane.shape, plane.dtype)
        return self.parameters[recipe]

    def f32_parameter(self, tensor: InferenceTensor) -> Symbol:
        return self.parameter("f32", lambda t: Plane(t.shape, torch.float32, t.dequantize), tensor)

    def table(self, name: str, values: Sequence[float]) -> Symbol:
        """A parameter that holds constants."""
        plane = Plane.of(torch.tensor(values, dtype=torch.float32))
        return self.parameter(f"{name}.{zlib.crc32(repr(values).encode()):08x}", lambda: plane)

    def scale_parameter(self, quantizer: Leaf) -> Symbol:
        return self.parameter("scale", lambda leaf: leaf.planes["scale"], quantizer)

    def compact(self, symbol: Symbol) -> Symbol:
        """A tensor that holds just this symbol's columns."""
        if symbol.columns is None:
            return symbol
        self.flush()
        self.require(symbol.buffer)
        source, result = symbol.buffer, self.new(symbol.shape, symbol.dtype).buffer
        offsets = ", ".join(["0"] * (len(source.shape) - 1) + [str(symbol.columns.start)])
        sizes, strides = ", ".join(map(str, result.shape)), ", ".join("1" * len(source.shape))
        self.lines.append(
            f"{result.name} = tensor.extract_slice {source.name}[{offsets}] [{sizes}] [{strides}] "
            f": {source.type} to {result.type}"
        )
        return Symbol(self, result)

    def reshape(self, x: Symbol, shape: Sequence[Size]) -> Symbol:
        """The same memory, unless `x` is only some columns."""
        source, result = self.compact(x).buffer, Buffer(self.new_name(), tuple(shape), x.dtype)
        self.flush()
        self.require(source)
        self.lines.append(
            f"{result.name} = flow.tensor.reshape {source.name} : {source.type}{source.dims} "
            f"-> {result.type}{result.dims}"
        )
        return Symbol(self, result)

    def carrying(self, buffers: Sequence[Buffer], count: Size) -> Iterator[Value]:
        """A loop of dispatches. Each round sees the buffers under the names that the last left."""
        self.flush()
        products = dict(self._products)
        with self.scope():
            self._variables += cast(list[Variable], buffers)
            for number in self.range(0, count):
                yield number
                self.flush()
        self._products = products

    def transfer(self, x: Symbol, device: int, name: str | None = None) -> Symbol:
        self.flush()
        self.require(x.buffer)
        source, copy = x.buffer, x.with_name(name or self.new_name())
        self._buffers.append(copy.buffer)  # each rank receives about as much as it sends
        self.lines.append(
            f"{copy.buffer.name} = flow.tensor.transfer {source.name} : {source.type}{source.dims} "
            f"to {self.library.affinity(self.queue_of(device))}"
        )
        return copy

    def begin(self, dispatch: Open) -> Open:
        """Leaves a dispatch open. Its `close` writes it."""
        self.flush()
        self.open_dispatch = dispatch
        return dispatch

    def joinable(self, kind: type[Open]) -> Open | None:
        return self.open_dispatch if isinstance(self.open_dispatch, kind) else None

    def flush(self) -> None:
        dispatch, self.open_dispatch = self.open_dispatch, None
        if dispatch is not None:
            dispatch.close()
