"""Kernels that treat each token by itself."""

from collections.abc import Callable, Sequence

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Operand, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.gpu.dispatch import GpuDispatch, compute, reduce_rows
from sharktank_like.ops.kernels.gpu.paging import Token
from sharktank_like.ops.kernels.shared.elementwise import register_elementwise
from sharktank_like.ops.kernels.shared.formulas import cos_and_sin
from sharktank_like.ops.paging import Batch
from sharktank_like.types.tensors import InferenceTensor


def elementwise(name: str, apply: Callable[..., Value], dtype: torch.dtype, *xs: Symbol) -> Symbol:
    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        def value(x: Symbol) -> Value:
            own = column if x.width == xs[0].width else 0
            return code.at(x, row, own) if x.shape[:-1] else code.item(x, own)

        return apply(*map(value, xs))

    return compute(xs[0].trace, name, xs[0].shape, dtype, element)


register_elementwise("gpu", elementwise)


@ops.concatenate.kernel("gpu")
def concatenate(trace: Trace, x: Symbol, others: list[Symbol]) -> Symbol:
    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        value, start = code.at(x, row, column.at_most(x.width - 1)), x.width
        for part in others:
            inside = (column - start).at_least(0).at_most(part.width - 1)
            value = (column >= start).select(code.at(part, row, inside), value)
            start += part.width
        return value

    width = sum(part.width for part in (x, *others))
    return compute(trace, "concatenate", (*x.shape[:-1], width), x.dtype, element)


@ops.norm.kernel("gpu")
def norm(
    trace: Trace,
    x: Symbol,
    weight: InferenceTensor,
    bias: InferenceTensor | None,
    epsilon: float,
    centred: bool,
) -> Symbol:
    (size,) = weight.shape
    count = x.width // size
    groups = (*x.shape[:-1], count)

    def in_group(code: GpuDispatch, group: Value, index: Value) -> Value:
        if count == 1:
            return code.at(x, group, index)
        return code.at(x, group // count, group % count * size + index)

    sums = reduce_rows(trace, "norm_sum", groups, size, "sum", in_group) if centred else None

    def centre(code: GpuDispatch, value: Value, group: Value) -> Value:
        return value if sums is None else value - code.item(sums, group) / size

    def square(code: GpuDispatch, group: Value, index: Value) -> Value:
        value = centre(code, in_group(code, group, index), group)
        return value * value

    squares = reduce_rows(trace, "norm_squares", groups, size, "sum", square)

    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        group = row if count == 1 else row * count + column // size
        index = column if count == 1 else column % size
        value = centre(code, code.at(x, row, column), group)
        value = value / (code.item(squares, group) / size + epsilon).math("sqrt")
        value = value * code.item(trace.f32_parameter(weight), index)
        return value if bias is None else value + code.item(trace.f32_parameter(bias), index)

    return compute(trace, "norm", x.shape, x.dtype, element)


@ops.mean_square.kernel("gpu")
def mean_square(trace: Trace, x: Symbol, count: int) -> Symbol:
    def term(code: GpuDispatch, row: Value, column: Value) -> Value:
        return code.at(x, row, column) * code.at(x, row, column) / count

    return reduce_rows(trace, "mean_square", x.shape[:-1], x.width, "sum", term)


@ops.last_token.kernel("gpu")
def last_token(trace: Trace, x: Symbol, batch: Batch) -> Symbol:
    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        length = code.size(x.shape[1])
        count = code.item(batch.seq_lens, row) - code.item(batch.start_positions, row)
        return code.at(x, row * length + (count - 1).at_least(0).at_most(length - 1), column)

    if x.shape[1] == 1:
        return x
    return compute(trace, "last_token", (x.shape[0], 1, x.width), x.dtype, element)


@ops.positions.kernel("gpu")
def positions(trace: Trace, tokens: Symbol, batch: Batch) -> Symbol:
    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        return Token.new(code, batch, row, column).position

    return compute(trace, "positions", tokens.shape, torch.int64, element)


@ops.rotary.kernel("gpu")
def rotary(
    trace: Trace,
    x: Symbol,
    batch: Batch,
    frequencies: Sequence[float],
    head_dim: int,
    magnitude: Operand,
) -> Symbol:
    half, table = len(frequencies), trace.table("frequencies", frequencies)

    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        channel, own = column % head_dim, code.at(x, row, column)
        position = Token.of_row(code, batch, x, row).position.to("i32").to("f32")
        cos, sin = cos_and_sin(position * code.item(table, channel % half))
        partner = code.at(x, row, (channel < half).select(column + half, column - half))
        rotated = own * cos + (channel < half).select(partner * -1, partner) * sin
        return (channel < 2 * half).select(rotated * magnitude, own)

    return compute(trace, "rotary", x.shape, x.dtype, element)
