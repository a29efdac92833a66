"""Tokens' positions, and the rotary embedding."""

from collections.abc import Sequence

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.dispatch import per_row, per_workgroup
from sharktank_like.ops.kernels.cpu.paging import BatchRow, locate
from sharktank_like.ops.kernels.shared.formulas import cos_and_sin
from sharktank_like.ops.paging import Batch


@ops.positions.kernel("cpu")
def positions(trace: Trace, tokens: Symbol, batch: Batch) -> Symbol:
    result = trace.new(tokens.shape, torch.int64)
    with per_workgroup(trace, "positions", tokens.shape[0]) as code:
        start = BatchRow(code, batch, code.workgroup).start
        for token in code.range(0, code.size(tokens.shape[1])):
            code.write(result).row(code.workgroup).store(token, start + token)
    return result


@ops.rotary.kernel("cpu")
def rotary(
    trace: Trace,
    x: Symbol,
    batch: Batch,
    frequencies: Sequence[float],
    head_dim: int,
    magnitude: float,
) -> Symbol:
    result, half = trace.new(x.shape, x.dtype), len(frequencies)
    with per_row(trace, "rotary", x) as (code, row):
        source, output = code.read(x).row(row), code.write(result).row(row)
        position = locate(code, batch, x, row)[1].to("i32").to("f32")
        for channel in range(0, half, code.lanes):
            angles = position * code.vector(frequencies[channel : channel + code.lanes], "f32")
            cos, sin = (part * magnitude for part in cos_and_sin(angles))
            for at in code.range(channel, x.width, head_dim):
                first, second = source.load(at, cos.lanes), source.load(at + half, cos.lanes)
                output.store(at, first * cos - second * sin)
                output.store(at + half, second * cos + first * sin)
        for column, lanes in code.chunks(head_dim - 2 * half, code.lanes):
            for at in code.range(2 * half + column, x.width, head_dim):
                output.store_raw(at, source.load_raw(at, lanes))
    return result
