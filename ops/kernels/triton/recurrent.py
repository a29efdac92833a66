"""The convolution and the delta rule, which update a sequence's state where it lies."""

from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.shared.recurrent import taps_by_age
from sharktank_like.ops.kernels.triton.chips import Tiles
from sharktank_like.ops.kernels.triton.launch import chip_of, count_tiles, launch, lengths, strided
from sharktank_like.ops.kernels.triton.programs import recurrent
from sharktank_like.ops.kernels.triton.tiles import power_of_two
from sharktank_like.ops.paging import Batch, LayerState
from sharktank_like.ops.recurrent import LENGTH_EPSILON
from sharktank_like.types.tensors import InferenceTensor

_MEMORY_ELEMENTS = 2048  # of a program, which holds them in registers
_CHUNK = _LEAST_TILE = 16


@ops.causal_conv.kernel("triton")
def causal_conv(
    trace: Trace, x: Symbol, weight: InferenceTensor, state: LayerState, batch: Batch
) -> Symbol:
    y = trace.new(x.shape, x.dtype)
    tiles = Tiles(1, 1, 256) if x.shape[1] == 1 else Tiles(16, 1, 64)
    arguments = _common(x, y, state, batch) | {"taps": taps_by_age(trace, weight)}
    grid = [count_tiles(x.width, tiles.k), x.shape[0]]
    launch(trace, "causal_conv", recurrent.conv_kernel, grid, tiles, arguments, updated="state")
    return y


@ops.delta_rule.kernel("triton")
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
    shape, depth = state.geometry, power_of_two(state.geometry.head_dim)
    y = trace.new((*x.shape[:-1], shape.head_count * shape.value_dim), x.dtype)
    tiles = Tiles(1, min(power_of_two(shape.value_dim), _MEMORY_ELEMENTS // depth), depth, warps=2)
    # A memory may not fit f16, and a chunk does not fit RDNA's registers.
    is_rdna = chip_of(trace).driver == "hip" and chip_of(trace).lanes == 32
    if x.shape[1] != 1 and x.dtype == torch.bfloat16 and not is_rdna:
        tiles = Tiles(_CHUNK, max(tiles.n, _LEAST_TILE), max(depth, _LEAST_TILE), warps=8)
    arguments = _common(x, y, state, batch) | strided("alpha", alpha) | strided("beta", beta)
    arguments |= {
        "rates": trace.f32_parameter(rates),
        "biases": trace.f32_parameter(biases),
        "HEADS": shape.head_count,
        "GROUP": shape.group,
        "DIM": shape.head_dim,
        "VALUE_DIM": shape.value_dim,
        "EPSILON": LENGTH_EPSILON,
    }
    grid = [count_tiles(shape.value_dim, tiles.n), shape.head_count, x.shape[0]]
    launch(trace, "delta_rule", recurrent.delta_kernel, grid, tiles, arguments, updated="state")
    return y


def _common(x: Symbol, y: Symbol, state: LayerState, batch: Batch) -> dict[str, Any]:
    return {
        **strided("x", x),
        **lengths(batch, x),
        "y": y,
        "state": state.pages,
        "page_ids": batch.page_ids,
        "pages": state.pages.shape[0],
        "layer": state.layer,
        "PAGE": state.geometry.page_elements,
        "LAYER": state.geometry.layer_elements,
        "CHANNELS": x.width,
        "HISTORY": state.geometry.history,
    }
