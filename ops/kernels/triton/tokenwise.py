"""Kernels that treat each token by itself."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.triton.chips import Tiles
from sharktank_like.ops.kernels.triton.launch import chip_of, count_tiles, launch, lengths, strided
from sharktank_like.ops.kernels.triton.linear import OpenProduct
from sharktank_like.ops.kernels.triton.programs import elementwise, rowwise
from sharktank_like.ops.kernels.triton.rounding import OpenNorm
from sharktank_like.ops.kernels.triton.tiles import row_tiles
from sharktank_like.ops.paging import Batch
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.types.tensors import InferenceTensor

_COLUMNS = 1024


def each_element(label: str, program: Any, y: Symbol, arguments: dict[str, Any]) -> Symbol:
    """Launches a program over the tiles of `y`."""
    rows, tiles = y.count_rows(), row_tiles(chip_of(y.trace), y.fixed_rows, y.width, _COLUMNS)
    shape = {"y": y, "rows": rows, "WIDTH": y.width}
    grid = [count_tiles(rows, tiles.m), count_tiles(y.width, tiles.k)]
    launch(y.trace, label, program, grid, tiles, arguments | shape)
    return y


def _combine(
    label: str, x: Symbol, other: Symbol | None, y: Symbol | None = None, **arguments: Any
) -> Symbol:
    arguments = strided("x", x) | strided("other", other) | arguments
    if other is not None:
        arguments["OTHER_STEP"] = int(other.width > 1)
    y = y or x.trace.new(x.shape, x.dtype)
    return each_element(label, elementwise.elementwise_kernel, y, arguments)


@dataclass
class _OpenSum:
    """An open launch, which a norm takes over."""

    x: Symbol
    addend: Symbol
    total: Symbol

    def close(self) -> None:
        _combine("add", self.x, self.addend, self.total, COMBINE="add")


@ops.add.kernel("triton")
def add(trace: Trace, x: Symbol, y: Symbol) -> Symbol:
    product = trace.joinable(OpenProduct)
    fused = product.add(x, y) if product else None
    return fused or trace.begin(_OpenSum(x, y, trace.new(x.shape, x.dtype))).total


@ops.norm.kernel("triton")
def norm(
    trace: Trace,
    x: Symbol,
    weight: InferenceTensor,
    bias: InferenceTensor | None,
    epsilon: float,
    centred: bool,
) -> Symbol:
    source, earlier = strided("x", x), trace.joinable(_OpenSum)
    if earlier and earlier.total == x and earlier.addend.columns is None:
        source = strided("x", earlier.x) | {"addend": earlier.addend, "total": earlier.total}
        trace.open_dispatch = None
    arguments = source | {
        "weight": trace.f32_parameter(weight),
        "bias": bias and trace.f32_parameter(bias),
        "EPSILON": epsilon,
        "CENTRED": centred,
    }
    return trace.begin(OpenNorm(trace.new(x.shape, x.dtype), weight.shape[0], arguments)).y


@ops.activate.kernel("triton")
def activate(trace: Trace, x: Symbol, up: Symbol | None, activation: Activation) -> Symbol:
    product = trace.joinable(OpenProduct)
    fused = product.activate(x, up, activation) if product else None
    return fused or _combine(activation, x, up, ACTIVATION=activation, COMBINE="multiply")


@ops.convert.kernel("triton")
def convert(trace: Trace, x: Symbol, dtype: torch.dtype) -> Symbol:
    return x if x.dtype == dtype else _combine("convert", x, None, trace.new(x.shape, dtype))


@ops.maximum.kernel("triton")
def maximum(trace: Trace, x: Symbol, y: Symbol) -> Symbol:
    return _combine("maximum", x, y, COMBINE="maximum")


@ops.scale_channels.kernel("triton")
def scale_channels(trace: Trace, x: Symbol, factors: InferenceTensor) -> Symbol:
    return _combine("scale", x, trace.f32_parameter(factors), COMBINE="multiply", OTHER_STRIDE=0)


@ops.scale.kernel("triton")
def scale(trace: Trace, x: Symbol, factor: float, cap: float | None) -> Symbol:
    return _combine("scale", x, None, FACTOR=factor, LIMIT=cap)


@ops.gate.kernel("triton")
def gate(trace: Trace, x: Symbol, logits: Symbol) -> Symbol:
    return _combine("gate", x, logits, COMBINE="gate")


@ops.clamped_swiglu.kernel("triton")
def swiglu(trace: Trace, x: Symbol, up: Symbol, steepness: float, limit: float) -> Symbol:
    return _combine("swiglu", x, up, COMBINE="swiglu", FACTOR=steepness, LIMIT=limit)


@ops.biased_scores.kernel("triton")
def biased_scores(trace: Trace, logits: Symbol, bias: InferenceTensor) -> Symbol:
    y = trace.new(logits.shape, torch.float32)
    return _combine("scores", logits, trace.f32_parameter(bias), y, COMBINE="score", OTHER_STRIDE=0)


@ops.mean_square.kernel("triton")
def mean_square(trace: Trace, x: Symbol, count: int) -> Symbol:
    y = trace.new((*x.shape[:-1], 1), torch.float32)
    arguments = strided("x", x) | {"y": y, "WIDTH": x.width, "COUNT": count}
    grid, tiles = [x.count_rows()], Tiles(1, 1, 1)
    launch(trace, "mean_square", rowwise.mean_square_kernel, grid, tiles, arguments)
    return y


@ops.normalize.kernel("triton")
def normalize(
    trace: Trace, x: Symbol, squares: Symbol, weight: InferenceTensor, epsilon: float
) -> Symbol:
    factors = trace.f32_parameter(weight)
    return _combine("normalize", x, squares, COMBINE="normalize", weight=factors, EPSILON=epsilon)


@ops.concatenate.kernel("triton")
def concatenate(trace: Trace, x: Symbol, others: list[Symbol]) -> Symbol:
    def join(first: Symbol, second: Symbol) -> Symbol:
        y = trace.new((*x.shape[:-1], first.width + second.width), x.dtype)
        arguments = strided("x", first) | strided("other", second) | {"X_WIDTH": first.width}
        return each_element("concatenate", elementwise.concatenate_kernel, y, arguments)

    return functools.reduce(join, others, x)


@ops.last_token.kernel("triton")
def last_token(trace: Trace, x: Symbol, batch: Batch) -> Symbol:
    if x.shape[1] == 1:
        return x
    y = trace.new((x.shape[0], 1, x.width), x.dtype)
    arguments = strided("x", x) | lengths(batch, x)
    return each_element("last_token", elementwise.last_token_kernel, y, arguments)


@ops.positions.kernel("triton")
def positions(trace: Trace, tokens: Symbol, batch: Batch) -> Symbol:
    y, (count, length), tiles = trace.new(tokens.shape, torch.int64), tokens.shape, Tiles(128, 1, 1)
    arguments = {"start_positions": batch.start_positions, "y": y, "length": length}
    grid = [count_tiles(length, tiles.m), count]
    launch(trace, "positions", elementwise.positions_kernel, grid, tiles, arguments)
    return y
