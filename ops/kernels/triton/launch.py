"""The `flow.dispatch` that launches a Triton kernel."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.specialization import Pointer, Role, Specialization
from sharktank_like.ops.emit.tracing import Buffer, Symbol, Trace
from sharktank_like.ops.kernels.triton.chips import CHIPS, Chip, Tiles
from sharktank_like.ops.paging import Batch

_TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
}
_FP8_TYPES = {torch.float8_e4m3fn: "fp8e4nv", torch.float8_e4m3fnuz: "fp8e4b8"}


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[Size, ...]
    tensors: tuple[tuple[Buffer, Role], ...]
    scalars: tuple[Size, ...]


def chip_of(trace: Trace) -> Chip:
    return CHIPS[trace.target.name]


def strided(name: str, x: Symbol | None) -> dict[str, Any]:
    """The arguments for a tensor that may be some columns of a wider one."""
    if x is None:
        return {}
    start = x.columns.start if x.columns else 0
    return {name: x, f"{name.upper()}_STRIDE": x.buffer.shape[-1], f"{name.upper()}_START": start}


def lengths(batch: Batch, x: Symbol) -> dict[str, Any]:
    """The arguments that tell which rows of `x` are padding."""
    starts, stops, _ = batch
    return {"start_positions": starts, "seq_lens": stops, "length": x.shape[1]}


def count_tiles(size: Size, tile: int) -> Size:
    return (size + (tile - 1)) // tile


def launch(
    trace: Trace,
    label: str,
    program: Any,
    grid: Sequence[Size],
    tiles: Tiles,
    arguments: Mapping[str, Any],
    *,
    outputs: Sequence[str] = ("y",),
    updated: str | None = None,
    optional: str | None = None,
) -> None:
    """`arguments` go by the program's names, and those left out are None. Tiles give `BLOCK_*`.

    The `optional` output is stored only if something later turns out to read it.
    """
    trace.flush()
    assert arguments.keys() <= set(program.arg_names), arguments.keys() - set(program.arg_names)
    roles: dict[str | None, Role] = dict.fromkeys(outputs, "output")
    roles |= {updated: "updated", optional: "optional"}
    blocks = {"BLOCK_M": tiles.m, "BLOCK_N": tiles.n, "BLOCK_K": tiles.k, "BLOCK_D": tiles.k}
    given = {**blocks, **arguments, "keep": 0 if arguments.get(optional or "") else None}
    tensors: dict[str, tuple[Buffer, Role]] = {}
    scalars: dict[str, Size] = {}
    constants: dict[str, Any] = {}
    for parameter in program.params:
        value = given.get(parameter.name)
        if parameter.is_constexpr or value is None:
            constants[parameter.name] = value
        elif isinstance(value, Symbol):
            tensors[parameter.name] = value.buffer, roles.get(parameter.name, "input")
        else:
            scalars[parameter.name] = value

    sizes = list(dict.fromkeys(s for b, _ in tensors.values() for s in _dynamic_sizes(b)))
    numbers = {size: number for number, size in enumerate(sizes, len(scalars))}
    pointers = tuple(_pointer(trace, name, *tensor, numbers) for name, tensor in tensors.items())
    kernel = Specialization(
        program.__name__, pointers, tuple(scalars), constants, tiles.warps, tiles.stages
    )
    name = f"{label}_{hashlib.sha256(repr(kernel).encode()).hexdigest()[:8]}"
    trace.library.triton_kernels[name] = program, kernel
    passed = [*scalars.values(), *sizes, 0, 0][: kernel.scalar_count]
    record = Launch(name, (*grid, 1, 1)[:3], tuple(tensors.values()), tuple(passed))
    write_dispatch(trace, record, list(scalars).index("keep") if "keep" in scalars else None)


def write_dispatch(trace: Trace, launch: Launch, keep_at: int | None = None) -> None:
    """`keep_at` is the place of `keep` among the scalars."""
    trace.launches.append(launch)
    grid = ", ".join(trace.index(count).name for count in launch.grid)
    scalars = [trace.index(size).to("i32").name for size in launch.scalars]
    inputs = [buffer for buffer, role in launch.tensors if role in ("input", "updated")]
    operands = [buffer.name for buffer in inputs]
    types = [*(buffer.type + buffer.dims for buffer in inputs), *["i32"] * len(scalars)]
    results: dict[Buffer, str] = {}
    for buffer in inputs:
        trace.require(buffer)
    for buffer, role in launch.tensors:
        if role == "updated":
            results[buffer], buffer.name = buffer.name + buffer.dims, trace.new_name()
        elif role != "input":
            results[buffer] = buffer.type + buffer.dims
    head = (
        f"{', '.join(buffer.name for buffer in results)} = "
        f"flow.dispatch @{launch.kernel}::@{launch.kernel}[{grid}]"
    )

    def text() -> str:
        return (
            f"{head}({', '.join(operands + scalars)}){trace.library.placed_on(trace.device)} "
            f": ({', '.join(types)}) -> ({', '.join(results.values())})"
        )

    if keep_at is None:
        trace.lines.append(text())
        return
    (optional,) = (buffer for buffer, role in launch.tensors if role == "optional")
    skipping, scalars[keep_at] = scalars[keep_at], trace.constant(1, "i32").name
    keeping = text()
    scalars[keep_at], results[optional] = skipping, "tensor<1xi32>"
    trace.append_until_required(optional, text(), keeping)


def _dynamic_sizes(buffer: Buffer) -> list[Value]:
    return [size for size in buffer.shape if isinstance(size, Value)]


def _pointer(
    trace: Trace, name: str, buffer: Buffer, role: Role, numbers: Mapping[Value, int]
) -> Pointer:
    """fp8 is read as such only where the chip has it, and is always written as bytes."""
    is_native = buffer.dtype == chip_of(trace).fp8 and role == "input"
    element = _FP8_TYPES[buffer.dtype] if is_native else _TYPES.get(buffer.dtype, "u8")
    fixed = math.prod(size for size in buffer.shape if isinstance(size, int))
    sizes = tuple(numbers[size] for size in _dynamic_sizes(buffer))
    return Pointer(name, element, role, fixed * buffer.dtype.itemsize, sizes)
