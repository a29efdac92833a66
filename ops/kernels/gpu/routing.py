"""Choosing the best few, and moving between a token's row and those of its choices."""

import math
from collections.abc import Sequence

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Operand, Size, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.experts import SMALLEST_TOTAL, Groups, Weighting
from sharktank_like.ops.kernels.gpu.dispatch import GpuDispatch, compute, reduce_rows
from sharktank_like.ops.kernels.shared.formulas import LOWEST, sigmoid
from sharktank_like.ops.kernels.shared.heads import register_head_linear
from sharktank_like.types.tensors import InferenceTensor


@ops.top_k.kernel("gpu")
def top_k(trace: Trace, x: Symbol, k: int) -> tuple[Symbol, Symbol]:
    """In k rounds of parallel reductions. A row of `found` holds value, index, value, index..."""
    rows = x.shape[:-1]

    def start(code: GpuDispatch, row: Value, column: Value) -> Value:
        return (column % 2).equals(0).select(code.constant(math.inf, "f32"), -1)

    found = compute(trace, "top_k_start", (*rows, 2 * k + 2), torch.float32, start)
    for number in range(k):
        found = _next_best(trace, x, found, trace.index(2 * number))

    def value(code: GpuDispatch, row: Value, place: Value) -> Value:
        return code.at(found, row, place * 2 + 2)

    def index(code: GpuDispatch, row: Value, place: Value) -> Value:
        return code.at(found, row, place * 2 + 3).at_most(x.width - 1)

    return (
        compute(trace, "top_k_values", (*rows, k), x.dtype, value),
        compute(trace, "top_k_indices", (*rows, k), torch.int64, index),
    )


def _next_best(trace: Trace, x: Symbol, found: Symbol, latest: Value) -> Symbol:
    def is_left(code: GpuDispatch, row: Value, column: Value) -> Value:
        place = code.size(latest, tokens=False)
        own = code.at(x, row, column)
        value, index = code.at(found, row, place), code.at(found, row, place + 1)
        return (own < value) | (own.equals(value) & (column.to("i32").to("f32") > index))

    def candidate(code: GpuDispatch, row: Value, column: Value) -> Value:
        own = code.at(x, row, column)  # a NaN must show
        return own.equals(own).select(is_left(code, row, column).select(own, -math.inf), own)

    def earliness(code: GpuDispatch, row: Value, column: Value) -> Value:
        is_best = code.at(x, row, column).equals(code.item(best, row)) & is_left(code, row, column)
        return is_best.select(column.to("i32").to("f32") * -1, LOWEST)

    def record(code: GpuDispatch, row: Value, column: Value) -> Value:
        place = column - code.size(latest, tokens=False)
        kept = place.equals(3).select(code.item(first, row) * -1, code.at(found, row, column))
        return place.equals(2).select(code.item(best, row), kept)

    best = reduce_rows(trace, "top_k_best", x.shape[:-1], x.width, "max", candidate)
    first = reduce_rows(trace, "top_k_first", x.shape[:-1], x.width, "max", earliness)
    return compute(trace, "top_k_record", found.shape, torch.float32, record)


@ops.limit_groups.kernel("gpu")
def limit_groups(trace: Trace, scores: Symbol, groups: Groups) -> Symbol:
    rows, size = scores.shape[:-1], scores.width // groups.count
    grouped = trace.reshape(scores, (*rows, groups.count, size))
    best, _ = trace.apply(ops.top_k, grouped, groups.by_best)

    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        def merit(group: Operand) -> Value:
            first, *rest = (code.at(best, row * groups.count + group, n) for n in range(best.width))
            return sum(rest, first)

        group, ahead = column // size, code.index(0)
        for other in range(groups.count):
            wins = (group > other).select(merit(other) >= merit(group), merit(other) > merit(group))
            ahead = wins.select(ahead + 1, ahead)
        return (ahead < groups.kept).select(code.at(scores, row, column), -math.inf)

    return compute(trace, "limit_groups", scores.shape, scores.dtype, element)


@ops.route.kernel("gpu")
def route(
    trace: Trace,
    logits: Symbol,
    k: int,
    weighting: Weighting,
    scores: Symbol | None,
    factor: float,
    scales: InferenceTensor | None,
) -> tuple[Symbol, Symbol]:
    rows, (chosen, experts) = logits.shape[:-1], trace.apply(ops.top_k, scores or logits, k)

    def expert(code: GpuDispatch, row: Value, choice: Value) -> Value:
        return code.item(experts, row * k + choice)

    def logit(code: GpuDispatch, row: Value, choice: Value) -> Value:
        return code.at(logits, row, expert(code, row, choice))

    if scores is not None:
        chosen = compute(trace, "route_logits", experts.shape, torch.float32, logit)
    rivals, largest = logits if weighting == "softmax_of_all" else chosen, None
    if weighting.startswith("softmax"):
        largest = reduce_rows(
            trace, "route_max", rows, rivals.width, "max", lambda c, *at: c.at(rivals, *at)
        )

    def share(code: GpuDispatch, row: Value, column: Value, x: Symbol = rivals) -> Value:
        own = code.at(x, row, column)
        return sigmoid(own) if largest is None else (own - code.item(largest, row)).math("exp")

    def weight(code: GpuDispatch, row: Value, choice: Value) -> Value:
        own = share(code, row, choice, chosen) * factor
        if scales is not None:
            own *= code.item(trace.f32_parameter(scales), expert(code, row, choice))
        return own if total is None else own / (code.item(total, row) + SMALLEST_TOTAL)

    total = None
    if weighting != "sigmoid":
        total = reduce_rows(trace, "route_total", rows, rivals.width, "sum", share)
    return compute(trace, "route", experts.shape, torch.float32, weight), experts


@ops.expert_bias.kernel("gpu")
def expert_bias(trace: Trace, x: Symbol, experts: Symbol, bias: InferenceTensor) -> Symbol:
    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        expert = code.item(experts, row).at_least(0).at_most(bias.shape[0] - 1)
        return code.at(x, row, column) + code.at(trace.f32_parameter(bias), expert, column)

    return compute(trace, "expert_bias", x.shape, x.dtype, element)


@ops.renumber.kernel("gpu")
def renumber(trace: Trace, experts: Symbol, first: int) -> Symbol:
    def element(code: GpuDispatch, row: Value, choice: Value) -> Value:
        return code.item(experts, row * experts.width + choice) - first

    return compute(trace, "renumber", experts.shape, experts.dtype, element)


@ops.keep_rows.kernel("gpu")
def keep_rows(trace: Trace, x: Symbol, experts: Symbol, count: int) -> Symbol:
    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        expert = code.item(experts, row)
        return ((expert >= 0) & (expert < count)).select(code.at(x, row, column), 0)

    return compute(trace, "keep_rows", x.shape, x.dtype, element)


def _columns(x: Symbol, shape: Sequence[Size]) -> Symbol:
    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        code.at(x, row, 0)
        return column

    return compute(x.trace, "columns", shape, torch.int64, element)


register_head_linear("gpu", _columns)


@ops.spread.kernel("gpu")
def spread(trace: Trace, x: Symbol, k: int, weights: Symbol | None) -> Symbol:
    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        return code.at(x, row // k, column) * _weight(code, weights, row)

    return compute(trace, "spread", (*x.shape[:-1], k, x.width), x.dtype, element)


@ops.mix.kernel("gpu")
def mix(trace: Trace, x: Symbol, weights: Symbol | None) -> Symbol:
    k = x.shape[-2]
    assert isinstance(k, int)

    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        choices = [row * k + choice for choice in range(k)]
        first, *rest = (code.at(x, at, column) * _weight(code, weights, at) for at in choices)
        return sum(rest, first)

    return compute(trace, "mix", (*x.shape[:-2], x.width), x.dtype, element)


def _weight(code: GpuDispatch, weights: Symbol | None, choice: Value) -> Operand:
    return 1 if weights is None else code.item(weights, choice)
