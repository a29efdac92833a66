"""Kernels that treat each token by itself."""

from collections.abc import Callable, Sequence

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Operand, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.gpu.dispatch import Dispatch, compute, reduce_rows
from sharktank_like.ops.kernels.gpu.paging import Token
from sharktank_like.ops.kernels.shared.formulas import ACTIVATIONS, cos_and_sin
from sharktank_like.ops.paging import Batch
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.types.tensors import InferenceTensor


def _elementwise(
    name: str, function: Callable[..., Value], dtype: torch.dtype, *xs: Symbol
) -> Symbol:
    def element(code: Dispatch, row: Value, column: Value) -> Value:
        return function(*(code.at(x, row, column) for x in xs))

    return compute(xs[0].trace, name, xs[0].shape, dtype, element)


@ops.convert.kernel("gpu")
def convert(trace: Trace, x: Symbol, dtype: torch.dtype) -> Symbol:
    return x if x.dtype == dtype else _elementwise("convert", lambda v: v, dtype, x)


@ops.add.kernel("gpu")
def add(trace: Trace, x: Symbol, y: Symbol) -> Symbol:
    return _elementwise("add", lambda a, b: a + b, x.dtype, x, y)


@ops.maximum.kernel("gpu")
def maximum(trace: Trace, x: Symbol, y: Symbol) -> Symbol:
    return _elementwise("maximum", Value.at_least, x.dtype, x, y)


@ops.activate.kernel("gpu")
def activate(trace: Trace, x: Symbol, up: Symbol | None, activation: Activation) -> Symbol:
    function = ACTIVATIONS[activation]
    if up is None:
        return _elementwise(activation, function, x.dtype, x)
    return _elementwise(activation, lambda a, b: function(a) * b, x.dtype, x, up)


@ops.scale_channels.kernel("gpu")
def scale_channels(trace: Trace, x: Symbol, factors: InferenceTensor) -> Symbol:
    def element(code: Dispatch, row: Value, column: Value) -> Value:
        return code.at(x, row, column) * code.item(trace.f32_parameter(factors), column)

    return compute(trace, "scale", x.shape, x.dtype, element)


@ops.concatenate.kernel("gpu")
def concatenate(trace: Trace, x: Symbol, others: list[Symbol]) -> Symbol:
    def element(code: Dispatch, row: Value, column: Value) -> Value:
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
    runs = (*x.shape[:-1], count)

    def in_run(code: Dispatch, run: Value, index: Value) -> Value:
        if count == 1:
            return code.at(x, run, index)
        return code.at(x, run // count, run % count * size + index)

    sums = reduce_rows(trace, "norm_sum", runs, size, "sum", in_run) if centred else None

    def centre(code: Dispatch, value: Value, run: Value) -> Value:
        return value if sums is None else value - code.item(sums, run) / size

    def square(code: Dispatch, run: Value, index: Value) -> Value:
        value = centre(code, in_run(code, run, index), run)
        return value * value

    squares = reduce_rows(trace, "norm_squares", runs, size, "sum", square)

    def element(code: Dispatch, row: Value, column: Value) -> Value:
        run, index = (row, column) if count == 1 else (row * count + column // size, column % size)
        value = centre(code, code.at(x, row, column), run)
        value = value / (code.item(squares, run) / size + epsilon).math("sqrt")
        value = value * code.item(trace.f32_parameter(weight), index)
        return value if bias is None else value + code.item(trace.f32_parameter(bias), index)

    return compute(trace, "norm", x.shape, x.dtype, element)


@ops.last_token.kernel("gpu")
def last_token(trace: Trace, x: Symbol, batch: Batch) -> Symbol:
    def element(code: Dispatch, row: Value, column: Value) -> Value:
        length = code.size(x.shape[1])
        count = code.item(batch.seq_lens, row) - code.item(batch.start_positions, row)
        return code.at(x, row * length + (count - 1).at_least(0).at_most(length - 1), column)

    if x.shape[1] == 1:
        return x
    return compute(trace, "last_token", (x.shape[0], 1, x.width), x.dtype, element)


@ops.positions.kernel("gpu")
def positions(trace: Trace, tokens: Symbol, batch: Batch) -> Symbol:
    def element(code: Dispatch, row: Value, column: Value) -> Value:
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
    half, speeds = len(frequencies), trace.table("frequencies", frequencies)

    def element(code: Dispatch, row: Value, column: Value) -> Value:
        channel, own = column % head_dim, code.at(x, row, column)
        position = Token.of_row(code, batch, x, row).position.to("i32").to("f32")
        cos, sin = cos_and_sin(position * code.item(speeds, channel % half))
        partner = code.at(x, row, (channel < half).select(column + half, column - half))
        turned = own * cos + (channel < half).select(partner * -1, partner) * sin
        return (channel < 2 * half).select(turned * magnitude, own)

    return compute(trace, "rotary", x.shape, x.dtype, element)
