"""Choosing a token's experts, and moving between its row and those of its choices."""

import math
from collections.abc import Sequence

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Size
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.experts import SMALLEST_TOTAL, Groups, Weighting
from sharktank_like.ops.kernels.cpu.dispatch import per_row
from sharktank_like.ops.kernels.shared.formulas import sigmoid
from sharktank_like.ops.kernels.shared.heads import register_head_linear
from sharktank_like.types.tensors import InferenceTensor


@ops.limit_groups.kernel("cpu")
def limit_groups(trace: Trace, scores: Symbol, groups: Groups) -> Symbol:
    result, size = trace.new(scores.shape, scores.dtype), scores.width // groups.count
    with per_row(trace, "limit_groups", scores) as (code, row):
        source, merits = code.read(scores).row(row), code.stack(groups.count, 1)
        for group in code.range(0, groups.count):
            best, second = (code.variable(code.constant(-math.inf, "f32")) for _ in range(2))
            for column in code.range(group * size, (group + 1) * size):
                score = source.load(column)
                second.set(second.at_least(score.at_most(best)))
                best.set(best.at_least(score))
            merits.store(group, best + second if groups.by_best == 2 else best)
        for group in code.range(0, groups.count):
            own, ahead = merits.load(group), code.variable(code.index(0))
            for other in code.range(0, groups.count):
                wins = (other < group).select(merits.load(other) >= own, merits.load(other) > own)
                ahead.set(wins.select(ahead + 1, ahead))
            for column in code.range(group * size, (group + 1) * size):
                score = (ahead < groups.kept).select(source.load(column), -math.inf)
                code.write(result).row(row).store(column, score)
    return result


@ops.route.kernel("cpu")
def route(
    trace: Trace,
    logits: Symbol,
    k: int,
    weighting: Weighting,
    scores: Symbol | None,
    factor: float,
    scales: InferenceTensor | None,
) -> tuple[Symbol, Symbol]:
    _, experts = trace.apply(ops.top_k, scores or logits, k)
    weights = trace.new(experts.shape, torch.float32)
    with per_row(trace, "route", logits) as (code, row):
        source, output = code.read(logits).row(row), code.write(weights).row(row)
        numbers = code.read(experts).row(row)
        for choice in code.range(0, k):
            output.store(choice, source.load(numbers.load(choice)))
        if weighting.startswith("sigmoid"):
            own = sigmoid(output.load(0, k))
            own = own if weighting == "sigmoid" else own / (own.reduce("add") + SMALLEST_TOTAL)
        else:
            rivals, count = (source, logits.width) if weighting == "softmax_of_all" else (output, k)
            largest = code.variable(rivals.load(0))
            for column in code.range(1, count):
                largest.set(largest.at_least(rivals.load(column)))
            total = code.sum_of(rivals, count, lambda v: (v - largest).math("exp"))
            own = (output.load(0, k) - largest).math("exp") / total
        output.store(0, own * factor)
        if scales is not None:
            for choice in code.range(0, k):
                scale = code.item(trace.f32_parameter(scales), numbers.load(choice))
                output.store(choice, output.load(choice) * scale)
    return weights, experts


@ops.expert_bias.kernel("cpu")
def expert_bias(trace: Trace, x: Symbol, experts: Symbol, bias: InferenceTensor) -> Symbol:
    result = trace.new(x.shape, x.dtype)
    with per_row(trace, "expert_bias", x) as (code, row):
        expert = code.item(experts, row).at_least(0).at_most(bias.shape[0] - 1)
        source, own = code.read(x).row(row), code.read(trace.f32_parameter(bias)).row(expert)
        for column, lanes in code.chunks(x.width, code.lanes):
            total = source.load(column, lanes) + own.load(column, lanes)
            code.write(result).row(row).store(column, total)
    return result


@ops.renumber.kernel("cpu")
def renumber(trace: Trace, experts: Symbol, first: int) -> Symbol:
    result = trace.new(experts.shape, experts.dtype)
    with per_row(trace, "renumber", experts) as (code, row):
        for choice in code.range(0, experts.width):
            code.write(result).row(row).store(
                choice, code.read(experts).row(row).load(choice) - first
            )
    return result


@ops.keep_rows.kernel("cpu")
def keep_rows(trace: Trace, x: Symbol, experts: Symbol, count: int) -> Symbol:
    result = trace.new(x.shape, x.dtype)
    with per_row(trace, "keep_rows", x) as (code, row):
        expert, source = code.item(experts, row), code.read(x).row(row)
        for column, lanes in code.chunks(x.width, code.lanes):
            value = ((expert >= 0) & (expert < count)).select(source.load(column, lanes), 0)
            code.write(result).row(row).store(column, value)
    return result


def _columns(x: Symbol, shape: Sequence[Size]) -> Symbol:
    result = x.trace.new(shape, torch.int64)
    with per_row(x.trace, "columns", result) as (code, row):
        code.read(x)
        for column in code.range(0, result.width):
            code.write(result).row(row).store(column, column)
    return result


register_head_linear("cpu", _columns)


@ops.spread.kernel("cpu")
def spread(trace: Trace, x: Symbol, k: int, weights: Symbol | None) -> Symbol:
    result = trace.new((*x.shape[:-1], k, x.width), x.dtype)
    with per_row(trace, "spread", x) as (code, row):
        source = code.read(x).row(row)
        for choice in code.range(0, k):
            output = code.write(result).row(row * k + choice)
            weight = code.item(weights, row * k + choice) if weights else 1
            for column, lanes in code.chunks(x.width, code.lanes):
                output.store(column, source.load(column, lanes) * weight)
    return result


@ops.mix.kernel("cpu")
def mix(trace: Trace, x: Symbol, weights: Symbol | None) -> Symbol:
    result, k = trace.new((*x.shape[:-2], x.width), x.dtype), x.shape[-2]
    with per_row(trace, "mix", result) as (code, row):
        for column, lanes in code.chunks(x.width, code.lanes):
            with code.scope():
                total = code.variable(code.constant(0, "f32", lanes))
                for choice in code.range(0, k):
                    part = code.read(x).row(row * k + choice).load(column, lanes)
                    weight = code.item(weights, row * k + choice) if weights else 1
                    total.set(part.fma(weight, total))
                code.write(result).row(row).store(column, total)
    return result
