"""The convolution and the delta rule, which update a sequence's state where it lies."""

from collections.abc import Sequence

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.dispatch import CpuDispatch, per_row, per_workgroup
from sharktank_like.ops.kernels.cpu.memory import Memory
from sharktank_like.ops.kernels.cpu.paging import BatchRow
from sharktank_like.ops.kernels.cpu.softmax import largest_divisor
from sharktank_like.ops.kernels.shared.formulas import sigmoid, softplus
from sharktank_like.ops.kernels.shared.recurrent import taps_by_age
from sharktank_like.ops.paging import Batch, LayerState, StateGeometry
from sharktank_like.ops.recurrent import LENGTH_EPSILON
from sharktank_like.types.tensors import InferenceTensor

_STACK_FLOATS = 4096
_CHANNELS_PER_WORKGROUP = 512
_FADING, _SHARE, _TO_UNIT_Q, _TO_UNIT_K, _OVERLAP = _FACTORS = range(5)


@ops.causal_conv.kernel("cpu")
def causal_conv(
    trace: Trace, x: Symbol, weight: InferenceTensor, state: LayerState, batch: Batch
) -> Symbol:
    """A workgroup takes some channels of one sequence, so none reads what another writes."""
    result, history = trace.new(x.shape, x.dtype), state.geometry.history
    width, taps = largest_divisor(x.width, _CHANNELS_PER_WORKGROUP), taps_by_age(trace, weight)
    with per_workgroup(trace, "causal_conv", x.shape[0] * (x.width // width)) as code:
        number, first = code.workgroup // (x.width // width), code.workgroup * width % x.width
        sequence, length = BatchRow(code, batch, number), code.size(x.shape[1])
        start, count = sequence.start, sequence.count(length)
        inputs, outputs = (
            m.row(number * length) + first for m in (code.read(x), code.write(result))
        )
        kept = _own_state(code, state, sequence) + first
        for token in code.range(0, length):
            for column, lanes in code.chunks(width, code.lanes):
                total = code.constant(0, "f32", lanes)
                for age in range(history + 1):
                    value = inputs.row((token - age).at_least(0)).load(column, lanes)
                    if age:
                        slot = (start + token + (history - age)) % history
                        earlier = kept.load(slot * x.width + column, lanes)
                        earlier = (start + token >= age).select(earlier, 0)
                        value = (token >= age).select(value, earlier)
                    total = value.fma(code.read(taps).row(age).load(first + column, lanes), total)
                outputs.row(token).store(column, (token < count).select(total * sigmoid(total), 0))
        for token in code.range((count - history).at_least(0), count):
            for column, lanes in code.chunks(width, code.lanes):
                slot = (start + token) % history
                kept.store(slot * x.width + column, inputs.row(token).load(column, lanes))
    return result


@ops.delta_rule.kernel("cpu")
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
    """A memory's columns are independent. A workgroup keeps a strip of them in the L1 cache."""
    shape, dim = state.geometry, state.geometry.head_dim
    lanes = largest_divisor(shape.value_dim, min(32, _STACK_FLOATS // dim))
    width, strips = shape.head_count * shape.value_dim, shape.value_dim // lanes
    result = trace.new((*x.shape[:-1], width), x.dtype)
    factors = _factors(x, alpha, beta, rates, biases, shape)
    with per_workgroup(trace, "delta_rule", x.shape[0] * (width // lanes)) as code:
        number, column = code.workgroup // (width // lanes), code.workgroup % strips * lanes
        head, length = code.workgroup // strips % shape.head_count, code.size(x.shape[1])
        sequence, memory = BatchRow(code, batch, number), code.stack(dim, lanes, torch.float32)
        count, stored = sequence.count(length), _own_state(code, state, sequence)
        stored += shape.history * shape.channels + head * (dim * shape.value_dim) + column
        outputs = code.write(result).row(number * length) + (head * shape.value_dim + column)
        for i in code.range(0, dim):
            earlier = stored.load(i * shape.value_dim, lanes)
            memory.row(i).store(0, (sequence.start > 0).select(earlier, 0))
        for token in code.range(0, count):
            row = number * length + token
            q = code.read(x).row(row) + head // shape.group * shape.head_channels
            value = q.load(2 * dim + head % shape.group * shape.value_dim + column, lanes)
            own = code.read(factors).row(row) + head
            numbers = [own.load(number * shape.head_count) for number in _FACTORS]
            outputs.row(token).store(0, _step(code, memory, dim, q, value, numbers))
        for token in code.range(count, length):
            outputs.row(token).store(0, code.constant(0, "f32", lanes))
        for i in code.range(0, (count > 0).select(code.index(dim), 0)):
            stored.store(i * shape.value_dim, memory.row(i).load(0, lanes))
    return result


def _factors(
    x: Symbol,
    alpha: Symbol,
    beta: Symbol,
    rates: InferenceTensor,
    biases: InferenceTensor,
    shape: StateGeometry,
) -> Symbol:
    """[factors][heads] for each token. All strips of a head share them."""
    trace, heads, dim = x.trace, shape.head_count, shape.head_dim
    result = trace.new((*x.shape[:-1], len(_FACTORS) * heads), torch.float32)
    with per_row(trace, "delta_factors", x) as (code, row):
        output = code.write(result).row(row)
        for first, lanes in code.chunks(heads, code.lanes):
            rate, bias = (
                code.read(trace.f32_parameter(p)).load(first, lanes) for p in (rates, biases)
            )
            speed, share = (code.read(each).row(row).load(first, lanes) for each in (alpha, beta))
            output.store(_FADING * heads + first, (softplus(speed + bias) * rate).math("exp"))
            output.store(_SHARE * heads + first, sigmoid(share))
        for head in code.range(0, heads):
            q, lanes = (
                code.read(x).row(row) + head // shape.group * shape.head_channels,
                largest_divisor(dim, code.lanes),
            )
            sums = [code.variable(code.constant(0, "f32", lanes)) for _ in range(3)]
            for i in code.range(0, dim, lanes):
                query, key = q.load(i, lanes), q.load(dim + i, lanes)
                for total, a, b in zip(sums, (query, key, query), (query, key, key), strict=True):
                    total.set(a.fma(b, total))
            *squares, overlap = (total.reduce("add") for total in sums)
            for number, own in zip((_TO_UNIT_Q, _TO_UNIT_K), squares, strict=True):
                output.store(number * heads + head, 1 / (own + LENGTH_EPSILON).math("sqrt"))
            output.store(_OVERLAP * heads + head, overlap)
    return result


def _step(
    code: CpuDispatch, memory: Memory, dim: int, q: Memory, v: Value, factors: Sequence[Value]
) -> Value:
    """Both products read the old memory, in even and odd rows, so that their sums overlap."""
    k, (fading, share, to_unit_q, to_unit_k, overlap) = q + dim, factors
    chains, zero = largest_divisor(dim, 2), code.constant(0, "f32", v.lanes)
    by_query, by_key = ([code.variable(zero) for _ in range(chains)] for _ in range(2))
    for first in code.range(0, dim, chains):
        for n in range(chains):
            held = memory.row(first + n).load(0, v.lanes)
            by_query[n].set(held.fma(q.load(first + n), by_query[n]))
            by_key[n].set(held.fma(k.load(first + n), by_key[n]))
    change = (v - sum(by_key, zero) * (fading * to_unit_k)) * (share * to_unit_k)
    result = change.fma(overlap, sum(by_query, zero) * fading) * (to_unit_q * dim**-0.5)
    for i in code.range(0, dim):
        memory.row(i).store(0, change.fma(k.load(i), memory.row(i).load(0, v.lanes) * fading))
    return result


def _own_state(code: CpuDispatch, state: LayerState, sequence: BatchRow) -> Memory:
    page = sequence.page_at(state.pages, code.index(0))
    return (
        code.update(state.pages).row(page) + code.size(state.layer) * state.geometry.layer_elements
    )
