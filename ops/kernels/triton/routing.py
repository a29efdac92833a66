"""Choosing the best few, and moving between a token's row and those of its choices."""

from collections.abc import Sequence

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Size
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.experts import SMALLEST_TOTAL, Groups, Weighting
from sharktank_like.ops.kernels.shared.heads import register_head_linear
from sharktank_like.ops.kernels.triton.chips import Tiles
from sharktank_like.ops.kernels.triton.launch import chip_of, launch, strided
from sharktank_like.ops.kernels.triton.programs import elementwise, routing
from sharktank_like.ops.kernels.triton.tiles import power_of_two, row_tiles
from sharktank_like.ops.kernels.triton.tokenwise import each_element
from sharktank_like.types.tensors import InferenceTensor

_COLUMNS = 4096


@ops.top_k.kernel("triton")
def top_k(trace: Trace, x: Symbol, k: int) -> tuple[Symbol, Symbol]:
    leading, candidates = x.shape[:-1], None
    values, indices = trace.new((*leading, k), x.dtype), trace.new((*leading, k), torch.int64)
    while True:
        width = (candidates or x).width
        tiles = row_tiles(chip_of(trace), 1, width, max(_COLUMNS, power_of_two(2 * k)))
        parts = -(-width // tiles.k)
        results = {"values": values, "indices": indices}
        if parts > 1:
            results = {"survivors": trace.new((*leading, parts * k), torch.int64)}
        shape = {"candidates": candidates, "WIDTH": width, "K": k}
        arguments, grid = strided("x", x) | shape | results, [x.count_rows(), parts]
        launch(trace, "top_k", routing.top_k_kernel, grid, tiles, arguments, outputs=[*results])
        if parts == 1:
            return values, indices
        candidates = results["survivors"]


@ops.limit_groups.kernel("triton")
def limit_groups(trace: Trace, scores: Symbol, groups: Groups) -> Symbol:
    y = trace.new(scores.shape, scores.dtype)
    arguments = strided("x", scores) | {"y": y, "SIZE": scores.width // groups.count}
    arguments |= {"GROUPS": groups.count, "KEPT": groups.kept, "BY_BEST": groups.by_best}
    grid, tiles = [scores.count_rows()], Tiles(1, 1, 1, warps=1)
    launch(trace, "limit_groups", routing.groups_kernel, grid, tiles, arguments)
    return y


@ops.route.kernel("triton")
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
    arguments = strided("logits", logits) | {"experts": experts, "weights": weights}
    arguments |= {"EXPERTS": logits.width, "K": k, "WEIGHTING": weighting, "FACTOR": factor}
    arguments |= {"scales": scales and trace.f32_parameter(scales), "LEAST": SMALLEST_TOTAL}
    grid, tiles = [logits.count_rows()], Tiles(1, 1, 1, warps=1)
    launch(trace, "route", routing.route_kernel, grid, tiles, arguments, outputs=["weights"])
    return weights, experts


@ops.expert_bias.kernel("triton")
def expert_bias(trace: Trace, x: Symbol, experts: Symbol, bias: InferenceTensor) -> Symbol:
    arguments = strided("x", x) | {"experts": experts, "EXPERTS": bias.shape[0]}
    arguments["bias"], y = trace.f32_parameter(bias), trace.new(x.shape, x.dtype)
    return each_element("expert_bias", elementwise.by_expert_kernel, y, arguments)


@ops.renumber.kernel("triton")
def renumber(trace: Trace, experts: Symbol, first: int) -> Symbol:
    y = trace.new(experts.shape, experts.dtype)
    return each_element("renumber", elementwise.renumber_kernel, y, {"x": experts, "FIRST": first})


@ops.keep_rows.kernel("triton")
def keep_rows(trace: Trace, x: Symbol, experts: Symbol, count: int) -> Symbol:
    arguments, y = (
        strided("x", x) | {"experts": experts, "EXPERTS": count},
        trace.new(x.shape, x.dtype),
    )
    return each_element("keep_rows", elementwise.by_expert_kernel, y, arguments)


def _columns(x: Symbol, shape: Sequence[Size]) -> Symbol:
    y = x.trace.new(shape, torch.int64)
    return each_element("columns", elementwise.columns_kernel, y, {"unread": x})


register_head_linear("triton", _columns)


@ops.spread.kernel("triton")
def spread(trace: Trace, x: Symbol, k: int, weights: Symbol | None) -> Symbol:
    y = trace.new((*x.shape[:-1], k, x.width), x.dtype)
    arguments = strided("x", x) | {"weights": weights, "CHOICES": k}
    return each_element("spread", elementwise.spread_kernel, y, arguments)


@ops.mix.kernel("triton")
def mix(trace: Trace, x: Symbol, weights: Symbol | None) -> Symbol:
    y = trace.new((*x.shape[:-2], x.width), x.dtype)
    arguments = strided("x", x) | {"weights": weights, "CHOICES": x.shape[-2]}
    return each_element("mix", elementwise.mix_kernel, y, arguments)
