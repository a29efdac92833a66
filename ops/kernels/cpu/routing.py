"""Choosing a token's experts, and moving between its row and those of its choices."""

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.experts import Weighting
from sharktank_like.ops.kernels.cpu.dispatch import per_row
from sharktank_like.ops.kernels.shared.formulas import sigmoid


@ops.route.kernel("cpu")
def route(trace: Trace, logits: Symbol, k: int, weighting: Weighting) -> tuple[Symbol, Symbol]:
    chosen, experts = trace.apply(ops.top_k, logits, k)
    weights = trace.new(chosen.shape, torch.float32)
    with per_row(trace, "route", logits) as (code, row):
        source, output = code.read(chosen).row(row), code.write(weights).row(row)
        if weighting == "sigmoid":
            output.store(0, sigmoid(source.load(0, k)))
        else:
            rivals, largest = logits if weighting == "softmax_of_all" else chosen, source.load(0)
            scores = code.read(rivals).row(row)
            total = code.sum_of(scores, rivals.width, lambda v: (v - largest).math("exp"))
            output.store(0, (source.load(0, k) - largest).math("exp") / total)
    return weights, experts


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
