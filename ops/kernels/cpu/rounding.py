"""Kernels that quantize activations. They match torch bit for bit."""

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.dispatch import CpuDispatch, per_row, per_workgroup
from sharktank_like.ops.kernels.cpu.memory import Memory
from sharktank_like.ops.kernels.cpu.paging import locate
from sharktank_like.ops.kernels.shared.blocks import block_scale
from sharktank_like.ops.kernels.shared.elements import nearest_code
from sharktank_like.ops.kernels.shared.formulas import dynamic_scale
from sharktank_like.ops.paging import Batch
from sharktank_like.types.quantizers import BlockQuantizer, DynamicScaledQuantizer, Quantizer


@ops.amax.kernel("cpu")
def amax(trace: Trace, x: Symbol, batch: Batch | None) -> Symbol:
    result, rows = trace.new((1,), torch.float32), x.count_rows()
    with per_workgroup(trace, "amax", 1) as code:
        largest = code.variable(code.constant(0, "f32"))
        for row in code.range(0, code.size(rows)):
            in_row = code.amax_of(code.read(x).row(row), x.width)
            if batch is not None:
                sequence, position = locate(code, batch, x, row)
                in_row = (position < sequence.length).select(in_row, 0)
            largest.set(largest.at_least(in_row))
        code.write(result).store(0, largest)
    return result


@ops.token_amax.kernel("cpu")
def token_amax(trace: Trace, x: Symbol) -> Symbol:
    result = trace.new((*x.shape[:-1], 1), torch.float32)
    with per_row(trace, "token_amax", x) as (code, row):
        code.write(result).store(row, code.amax_of(code.read(x).row(row), x.width))
    return result


@ops.quantize.kernel("cpu")
def quantize(trace: Trace, x: Symbol, quantizer: Quantizer, amax: Symbol | None) -> Symbol:
    result = trace.new(x.shape, torch.float32)
    with per_row(trace, "quantize", x) as (code, row):
        source, output = code.read(x).row(row), code.write(result).row(row)
        if isinstance(quantizer, BlockQuantizer):
            for start, length in code.chunks(x.width, quantizer.length):
                largest = code.amax_of(source + start, length)
                scale = block_scale(trace, quantizer, largest, lambda p: code.item(p, 0))
                _round(code, source + start, output + start, length, scale, quantizer.dtype)
        else:
            scale = scale_of_row(code, x, row, quantizer, amax)
            _round(code, source, output, x.width, scale, quantizer.dtype)
    return result


def _round(
    code: CpuDispatch, source: Memory, output: Memory, width: int, scale: Value, dtype: torch.dtype
) -> None:
    for column, lanes in code.chunks(width, code.lanes):
        output.store(column, nearest_code(source.load(column, lanes) / scale, dtype) * scale)


def scale_of_row(
    code: CpuDispatch, x: Symbol, row: Value, quantizer: Quantizer, amax: Symbol | None
) -> Value:
    if quantizer.dtype == torch.bfloat16:
        return code.constant(1, "f32")
    if not isinstance(quantizer, DynamicScaledQuantizer):
        return code.read(code.trace.scale_parameter(quantizer)).load()
    if amax is None:
        largest = code.amax_of(code.read(x).row(row), x.width)
    else:
        largest = code.read(amax).load(row if len(amax.shape) > 1 else 0)
    return dynamic_scale(largest, quantizer)
