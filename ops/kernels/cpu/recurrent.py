"""The convolution and the delta rule, which update a sequence's state where it lies."""

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.dispatch import CpuDispatch, per_workgroup
from sharktank_like.ops.kernels.cpu.memory import Memory
from sharktank_like.ops.kernels.cpu.paging import BatchRow
from sharktank_like.ops.kernels.cpu.softmax import largest_divisor
from sharktank_like.ops.kernels.shared.formulas import sigmoid, softplus
from sharktank_like.ops.kernels.shared.recurrent import taps_by_age
from sharktank_like.ops.paging import Batch, LayerState
from sharktank_like.ops.recurrent import LENGTH_EPSILON
from sharktank_like.types.tensors import InferenceTensor

_STACK_FLOATS = 4096
_CHANNELS_PER_WORKGROUP = 512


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
            rate, bias = (code.item(trace.f32_parameter(p), head) for p in (rates, biases))
            fading = (softplus(code.read(alpha).row(row).load(head) + bias) * rate).math("exp")
            share = sigmoid(code.read(beta).row(row).load(head))
            outputs.row(token).store(0, _step(code, memory, dim, q, value, fading, share))
        for token in code.range(count, length):
            outputs.row(token).store(0, code.constant(0, "f32", lanes))
        for i in code.range(0, (count > 0).select(code.index(dim), 0)):
            stored.store(i * shape.value_dim, memory.row(i).load(0, lanes))
    return result


def _step(
    code: CpuDispatch, memory: Memory, dim: int, q: Memory, v: Value, fading: Value, share: Value
) -> Value:
    """Both products read the old memory, so that their chains of sums overlap."""
    k = q + dim
    to_unit_q, to_unit_k = (
        1 / (code.sum_of(part, dim, lambda x: x * x) + LENGTH_EPSILON).math("sqrt")
        for part in (q, k)
    )
    by_query, by_key = (code.variable(code.constant(0, "f32", v.lanes)) for _ in range(2))
    overlap = code.variable(code.constant(0, "f32"))
    for i in code.range(0, dim):
        held, query, key = memory.row(i).load(0, v.lanes), q.load(i), k.load(i)
        by_query.set(held.fma(query, by_query))
        by_key.set(held.fma(key, by_key))
        overlap.set(query.fma(key, overlap))
    change = (v - by_key * (fading * to_unit_k)) * (share * to_unit_k)
    result = change.fma(overlap, by_query * fading) * (to_unit_q * dim**-0.5)
    for i in code.range(0, dim):
        memory.row(i).store(0, change.fma(k.load(i), memory.row(i).load(0, v.lanes) * fading))
    return result


def _own_state(code: CpuDispatch, state: LayerState, sequence: BatchRow) -> Memory:
    page = sequence.page_at(state.pages, code.index(0))
    return (
        code.update(state.pages).row(page) + code.size(state.layer) * state.geometry.layer_elements
    )
