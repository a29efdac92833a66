"""Kernels that quantize activations."""

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.gpu.dispatch import GpuDispatch, compute, reduce_rows
from sharktank_like.ops.kernels.gpu.paging import Token
from sharktank_like.ops.kernels.shared.blocks import block_scale
from sharktank_like.ops.kernels.shared.elements import nearest_code
from sharktank_like.ops.kernels.shared.formulas import dynamic_scale
from sharktank_like.ops.paging import Batch
from sharktank_like.types.quantizers import BlockQuantizer, DynamicScaledQuantizer, Quantizer


@ops.token_amax.kernel("gpu")
def token_amax(trace: Trace, x: Symbol) -> Symbol:
    def magnitude(code: GpuDispatch, row: Value, column: Value) -> Value:
        return code.at(x, row, column).math("absf")

    return reduce_rows(trace, "token_amax", x.shape[:-1], x.width, "max", magnitude)


@ops.amax.kernel("gpu")
def amax(trace: Trace, x: Symbol, batch: Batch | None) -> Symbol:
    per_token = trace.apply(ops.token_amax, x)

    def if_live(code: GpuDispatch, _: Value, row: Value) -> Value:
        value = code.item(per_token, row)
        return Token.of_row(code, batch, x, row).is_live.select(value, 0) if batch else value

    return reduce_rows(trace, "amax", (), x.count_rows(), "max", if_live)


@ops.quantize.kernel("gpu")
def quantize(trace: Trace, x: Symbol, quantizer: Quantizer, amax: Symbol | None) -> Symbol:
    if isinstance(quantizer, BlockQuantizer):
        return rounded_in_blocks(x, quantizer, torch.float32)
    scales = row_scales(trace, x, quantizer, amax, x.count_rows())

    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        scale = code.item(scales, row)
        return nearest_code(code.at(x, row, column) / scale, quantizer.dtype) * scale

    return compute(trace, "quantize", x.shape, torch.float32, element)


def rounded_in_blocks(x: Symbol, quantizer: BlockQuantizer, dtype: torch.dtype) -> Symbol:
    """The values that the codes stand for, as `dtype`."""
    trace, length = x.trace, min(quantizer.length, x.width)
    blocks = quantizer.block_count(x.width)

    def magnitude(code: GpuDispatch, block: Value, inside: Value) -> Value:
        column = (block % blocks * length + inside).at_most(x.width - 1)
        return code.at(x, block // blocks, column).math("absf")

    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        largest = code.item(peaks, row * blocks + column // length)
        scale = block_scale(trace, quantizer, largest, lambda p: code.item(p, 0))
        return nearest_code(code.at(x, row, column) / scale, quantizer.dtype) * scale

    peaks = reduce_rows(trace, "block_amax", (*x.shape[:-1], blocks), length, "max", magnitude)
    return compute(trace, "quantize", x.shape, dtype, element)


def row_scales(
    trace: Trace, x: Symbol, quantizer: Quantizer, amax: Symbol | None, rows: Size
) -> Symbol:
    """f32 [rows, 1]. Rows past those of `x` repeat its last."""
    if not isinstance(quantizer, DynamicScaledQuantizer):
        source = trace.scale_parameter(quantizer)
    else:
        source = amax or trace.apply(ops.token_amax, x)

    def element(code: GpuDispatch, row: Value, _: Value) -> Value:
        value = code.item(source, row.at_most(code.size(source.count_rows()) - 1))
        if isinstance(quantizer, DynamicScaledQuantizer):
            return dynamic_scale(value, quantizer)
        return value

    return compute(trace, "scales", (rows, 1), torch.float32, element)
