"""Kernels that treat each token by itself."""

from collections.abc import Callable

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.dispatch import per_row, per_workgroup
from sharktank_like.ops.kernels.cpu.memory import Memory
from sharktank_like.ops.kernels.cpu.paging import BatchRow
from sharktank_like.ops.kernels.shared.elementwise import register_elementwise
from sharktank_like.ops.paging import Batch
from sharktank_like.types.tensors import InferenceTensor


def elementwise(name: str, apply: Callable[..., Value], dtype: torch.dtype, *xs: Symbol) -> Symbol:
    result = xs[0].trace.new(xs[0].shape, dtype)
    with per_row(result.trace, name, result) as (code, row):
        sources = [code.read(x).row(row if len(x.shape) > 1 else 0) for x in xs]
        output = code.write(result).row(row)
        for column, lanes in code.chunks(result.width, code.lanes):
            values = (
                source.load(column, lanes) if x.width > 1 else source.load(0).broadcast(lanes)
                for x, source in zip(xs, sources, strict=True)
            )
            output.store(column, apply(*values))
    return result


register_elementwise("cpu", elementwise)


@ops.concatenate.kernel("cpu")
def concatenate(trace: Trace, x: Symbol, others: list[Symbol]) -> Symbol:
    result = trace.new((*x.shape[:-1], sum(part.width for part in (x, *others))), x.dtype)
    with per_row(trace, "concatenate", x) as (code, row):
        output = code.write(result).row(row)
        for part in (x, *others):
            for column, lanes in code.chunks(part.width, code.lanes):
                output.store_raw(column, code.read(part).row(row).load_raw(column, lanes))
            output += part.width
    return result


@ops.norm.kernel("cpu")
def norm(
    trace: Trace,
    x: Symbol,
    weight: InferenceTensor,
    bias: InferenceTensor | None,
    epsilon: float,
    centred: bool,
) -> Symbol:
    result, (size,) = trace.new(x.shape, x.dtype), weight.shape
    with per_row(trace, "norm", x) as (code, row):

        def normalize(source: Memory, output: Memory) -> None:
            mean = code.sum_of(source, size, lambda v: v) / size if centred else 0
            squares = code.sum_of(source, size, lambda v: (v - mean) * (v - mean))
            factor = 1 / (squares / size + epsilon).math("sqrt")
            for column, lanes in code.chunks(size, code.lanes):
                y = (source.load(column, lanes) - mean) * factor
                y *= code.read(trace.f32_parameter(weight)).load(column, lanes)
                if bias is not None:
                    y += code.read(trace.f32_parameter(bias)).load(column, lanes)
                output.store(column, y)

        for group in code.range(0, x.width, size):
            normalize(code.read(x).row(row) + group, code.write(result).row(row) + group)
    return result


@ops.mean_square.kernel("cpu")
def mean_square(trace: Trace, x: Symbol, count: int) -> Symbol:
    result = trace.new((*x.shape[:-1], 1), torch.float32)
    with per_row(trace, "mean_square", x) as (code, row):
        squares = code.sum_of(code.read(x).row(row), x.width, lambda v: v * v)
        code.write(result).store(row, squares / count)
    return result


@ops.last_token.kernel("cpu")
def last_token(trace: Trace, x: Symbol, batch: Batch) -> Symbol:
    if x.shape[1] == 1:
        return x
    result = trace.new((x.shape[0], 1, x.width), x.dtype)
    with per_workgroup(trace, "last_token", x.shape[0]) as code:
        sequence, length = BatchRow(code, batch, code.workgroup), code.size(x.shape[1])
        last = (sequence.length - sequence.start - 1).at_least(0).at_most(length - 1)
        source = code.read(x).row(code.workgroup * length + last)
        output = code.write(result).row(code.workgroup)
        for column, lanes in code.chunks(x.width, code.lanes):
            output.store_raw(column, source.load_raw(column, lanes))
    return result


@ops.top_k.kernel("cpu")
def top_k(trace: Trace, x: Symbol, k: int) -> tuple[Symbol, Symbol]:
    """Keeps a sorted list, into which few values ever have to be inserted."""
    results = trace.new((*x.shape[:-1], k), x.dtype), trace.new((*x.shape[:-1], k), torch.int64)
    with per_row(trace, "top_k", x) as (code, row):
        source = code.read(x).row(row)
        values, indices = (code.write(result).row(row) for result in results)

        def beats(value: Value, column: Value, place: Value) -> Value:
            """NaN counts as the largest, and the places from `column` on are still empty."""
            held = values.load(place)
            return (place >= column) | value.equals(value).select(value > held, held.equals(held))

        def insert(value: Value, column: Value) -> None:
            with code.when(beats(value, column, code.index(k - 1))):
                for step in code.range(0, k):  # from the end, move smaller values down by one
                    place = k - 1 - step
                    above = (place - 1).at_least(0)
                    shift = (place > 0) & beats(value, column, above)
                    with code.when(beats(value, column, place)):
                        indices.store(place, shift.select(indices.load(above), column))
                        values.store(place, shift.select(values.load(above), value))

        for first, lanes in code.chunks(x.width, code.lanes):
            chunk, least = source.load(first, lanes), values.load(k - 1)
            cannot_enter = (chunk <= least).reduce("and") & (code.index(first) >= k)
            for column in code.range(first, cannot_enter.select(code.index(first), first + lanes)):
                insert(source.load(column), column)
    return results
