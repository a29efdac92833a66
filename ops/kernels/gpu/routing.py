"""Choosing the best few, and moving between a token's row and those of its choices."""

import math

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Operand, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.experts import Weighting
from sharktank_like.ops.kernels.gpu.dispatch import GpuDispatch, compute, reduce_rows
from sharktank_like.ops.kernels.shared.formulas import LOWEST, sigmoid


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


@ops.route.kernel("gpu")
def route(trace: Trace, logits: Symbol, k: int, weighting: Weighting) -> tuple[Symbol, Symbol]:
    chosen, experts = trace.apply(ops.top_k, logits, k)
    rivals = logits if weighting == "softmax_of_all" else chosen

    def exponential(code: GpuDispatch, x: Symbol, row: Value, column: Value) -> Value:
        return (code.at(x, row, column) - code.at(chosen, row, 0)).math("exp")

    def weight(code: GpuDispatch, row: Value, column: Value) -> Value:
        if total is None:
            return sigmoid(code.at(chosen, row, column))
        return exponential(code, chosen, row, column) / code.item(total, row)

    def term(code: GpuDispatch, row: Value, column: Value) -> Value:
        return exponential(code, rivals, row, column)

    total = None
    if weighting != "sigmoid":
        total = reduce_rows(trace, "route_total", rivals.shape[:-1], rivals.width, "sum", term)
    return compute(trace, "route", chosen.shape, torch.float32, weight), experts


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
