"""The convolution and the delta rule, on a copy of each sequence's state.

linalg has no scan, so the delta rule takes some dispatches for each token in turn.
"""

from collections.abc import Callable

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.gpu.dispatch import GpuDispatch, compute, reduce_rows
from sharktank_like.ops.kernels.gpu.paging import Token, pages_of, scatter
from sharktank_like.ops.kernels.shared.formulas import sigmoid, softplus
from sharktank_like.ops.kernels.shared.recurrent import taps_by_age
from sharktank_like.ops.paging import Batch, LayerState
from sharktank_like.ops.recurrent import LENGTH_EPSILON
from sharktank_like.types.tensors import InferenceTensor

Place = Callable[[GpuDispatch, Value, Value], tuple[Value, Value]]
_SLOW = "the portable kernels take several dispatches for each token of a prompt, which is slow"


@ops.causal_conv.kernel("gpu")
def causal_conv(
    trace: Trace, x: Symbol, weight: InferenceTensor, state: LayerState, batch: Batch
) -> Symbol:
    history, width, taps = state.geometry.history, x.width, taps_by_age(trace, weight)
    kept = _read_state(state, batch, 0, history * width)

    def value_at(code: GpuDispatch, sequence: Value, position: Value, channel: Value) -> Value:
        start, length = code.item(batch.start_positions, sequence), code.size(x.shape[1])
        number = (position - start).at_least(0).at_most(length - 1)
        earlier = code.at(kept, sequence, position.at_least(0) % history * width + channel)
        value = (position < start).select(earlier, code.at(x, sequence * length + number, channel))
        return (position < 0).select(0, value)

    def convolved(code: GpuDispatch, row: Value, channel: Value) -> Value:
        token = Token.of_row(code, batch, x, row)
        first, *rest = (
            value_at(code, token.sequence, token.position - age, channel)
            * code.at(taps, age, channel)
            for age in range(history + 1)
        )
        total = sum(rest, first)
        return token.is_live.select(total * sigmoid(total), 0)

    def to_keep(code: GpuDispatch, sequence: Value, column: Value) -> Value:
        last, slot = code.item(batch.seq_lens, sequence) - 1, column // width
        position = last - (last + history - slot) % history
        value = value_at(code, sequence, position, column % width)
        return (position < 0).select(code.at(kept, sequence, column), value)

    result = compute(trace, "causal_conv", x.shape, x.dtype, convolved)
    _write_state(compute(trace, "conv_history", kept.shape, kept.dtype, to_keep), state, batch, 0)
    return result


@ops.delta_rule.kernel("gpu", drawback=_SLOW)
def delta_rule(
    trace: Trace,
    x: Symbol,
    alpha: Symbol,
    beta: Symbol,
    rates: InferenceTensor,
    biases: InferenceTensor,
    state: LayerState,
    batch: Batch,
) -> Symbol:
    shape, (count, length, _) = state.geometry, x.shape
    dim, value_dim, width = shape.head_dim, shape.value_dim, shape.head_count * shape.value_dim
    first = shape.history * shape.channels

    def square(code: GpuDispatch, part: Value, i: Value) -> Value:
        """The parts are each key head's query and key."""
        row, head = part // 2 // shape.kv_head_count, part // 2 % shape.kv_head_count
        value = code.at(x, row, head * shape.head_channels + part % 2 * dim + i)
        return value * value

    squares = reduce_rows(
        trace, "delta_norms", (count, length, 2 * shape.kv_head_count), dim, "sum", square
    )

    def unit(code: GpuDispatch, row: Value, head: Value, part: int, i: Value) -> Value:
        head //= shape.group
        size = code.item(squares, (row * shape.kv_head_count + head) * 2 + part) + LENGTH_EPSILON
        return code.at(x, row, head * shape.head_channels + part * dim + i) / size.math("sqrt")

    def step(memory: Symbol, number: Size) -> tuple[Symbol, Symbol]:
        def locate(code: GpuDispatch, sequence: Value) -> tuple[Value, Token]:
            own = code.size(number, tokens=False)
            return sequence * code.size(length) + own, Token.new(code, batch, sequence, own)

        def held(code: GpuDispatch, memory: Symbol, sequence: Value, place: Value) -> Value:
            is_new = locate(code, sequence)[1].position.equals(0)
            return is_new.select(0, code.at(memory, sequence, place))

        def by_key(code: GpuDispatch, at: Value, i: Value) -> Value:
            sequence, head = at // width, at % width // value_dim
            place = (head * dim + i) * value_dim + at % value_dim
            key = unit(code, locate(code, sequence)[0], head, 1, i)
            return held(code, memory, sequence, place) * key

        def updated(code: GpuDispatch, sequence: Value, place: Value) -> Value:
            (row, token), head = locate(code, sequence), place // (dim * value_dim)
            rate, bias = (code.item(trace.f32_parameter(p), head) for p in (rates, biases))
            fading = (softplus(code.at(alpha, row, head) + bias) * rate).math("exp")
            values = head // shape.group * shape.head_channels + 2 * dim
            value = code.at(x, row, values + head % shape.group * value_dim + place % value_dim)
            old = code.item(recalled, sequence * width + head * value_dim + place % value_dim)
            change = (value - old * fading) * sigmoid(code.at(beta, row, head))
            key = unit(code, row, head, 1, place // value_dim % dim)
            new = held(code, memory, sequence, place) * fading + key * change
            return token.is_live.select(new, code.at(memory, sequence, place))

        def by_query(code: GpuDispatch, at: Value, i: Value) -> Value:
            sequence, head = at // width, at % width // value_dim
            (row, token), place = (
                locate(code, sequence),
                (head * dim + i) * value_dim + at % value_dim,
            )
            term = code.at(after, sequence, place) * unit(code, row, head, 0, i) * dim**-0.5
            return token.is_live.select(term, 0)

        recalled = reduce_rows(trace, "delta_by_key", (count, width), dim, "sum", by_key)
        after = compute(trace, "delta_update", memory.shape, memory.dtype, updated)
        result = reduce_rows(trace, "delta_by_query", (count, width), dim, "sum", by_query)
        return after, trace.reshape(result, (count, width))

    memory = _read_state(state, batch, first, dim * width)
    if length == 1:
        memory, results = step(memory, 0)
    else:
        rows = trace.product(count, length)
        results = compute(
            trace, "zeros", (rows, width), torch.float32, lambda c, *_: c.constant(0, "f32")
        )
        for number in trace.carrying([memory.buffer, results.buffer], length):
            after, new = step(memory, number)
            _scatter(new, results, _row_of(length, number))
            memory.buffer.name = after.buffer.name
    _write_state(memory, state, batch, first)
    return trace.apply(ops.convert, trace.reshape(results, (count, length, width)), x.dtype)


def _row_of(length: Size, number: Size) -> Place:
    return lambda code, row, column: (
        row * code.size(length) + code.size(number, tokens=False),
        column,
    )


def _place_in(state: LayerState, batch: Batch, first: int) -> Place:
    def place(code: GpuDispatch, sequence: Value, column: Value) -> tuple[Value, Value]:
        """A row that is not in use gets page 0."""
        last = code.size(state.pages.shape[0], tokens=False) - 1
        page = code.item(batch.page_ids, sequence).at_least(0).at_most(last)
        layer = code.size(state.layer, tokens=False) * state.geometry.layer_elements
        return Token.new(code, batch, sequence, 0).is_live.select(page, 0), column + layer + first

    return place


def _read_state(state: LayerState, batch: Batch, first: int, size: int) -> Symbol:
    def element(code: GpuDispatch, *at: Value) -> Value:
        return code.read(pages_of(code, state.pages), *_place_in(state, batch, first)(code, *at))

    shape = (batch.page_ids.shape[0], size)
    return compute(state.pages.trace, "read_state", shape, torch.float32, element)


def _write_state(new: Symbol, state: LayerState, batch: Batch, first: int) -> None:
    _scatter(new, state.pages, _place_in(state, batch, first))


def _scatter(new: Symbol, storage: Symbol, place_of: Place) -> None:
    def place(code: GpuDispatch, element: Value, axis: Value) -> Value:
        return axis.equals(0).select(*place_of(code, element // new.width, element % new.width))

    shape = (new.trace.product(*new.shape), 2)
    scatter(new, compute(new.trace, "places", shape, torch.int32, place), storage)
