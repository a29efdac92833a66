"""Products with no matrix instructions: each output is one thread's sum."""

from collections.abc import Sequence
from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.gpu.dispatch import GpuDispatch, compute, reduce_rows
from sharktank_like.ops.kernels.gpu.weights import Matrices, laid_out
from sharktank_like.ops.kernels.shared.channels import for_experts, has_known_layout
from sharktank_like.ops.registry import Target
from sharktank_like.types.quantizers import Quantizer
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor

_EXPERTS = "experts get no matrix instructions on a GPU: each token's choices are multiplied alone"


def _cannot_be_tiled(
    target: Target, x: Symbol, weights: Sequence[InferenceTensor], **_: Any
) -> bool:
    """On Vulkan, IREE's tiled product is wrong for weights that are decoded in it. With a fixed
    number of rows, it is also unrolled into more code than a driver compiles in minutes."""
    is_float_prefill = x.fixed_rows is None and isinstance(weights[0], PrimitiveTensor)
    return "matrix" not in target.features and not is_float_prefill and has_known_layout(weights[0])


@ops.fused_linear.kernel("gpu", priority=1, accepts=_cannot_be_tiled)
def row_sums(
    trace: Trace,
    x: Symbol,
    weights: Sequence[InferenceTensor],
    biases: Sequence[InferenceTensor | None],
    quantizer: Quantizer | None,
    amax: Symbol | None,
    dtype: torch.dtype | None,
    experts: Symbol | None = None,
) -> list[Symbol]:
    inputs = x if quantizer is None else trace.apply(ops.quantize, x, quantizer, amax)
    results: list[Symbol] = []
    for matrix in laid_out(trace, weights, x.dtype):
        own_biases = matrix.channels.biases(trace, biases[len(results) :])
        results += _multiply(inputs, matrix, own_biases, dtype or x.dtype, experts)
    return results


ops.expert_linear.kernel(
    "gpu",
    "expert_row_sums",
    accepts=lambda target, weights, **_: has_known_layout(weights[0]),
    drawback=_EXPERTS,
)(for_experts(row_sums))


def _multiply(
    x: Symbol, matrix: Matrices, biases: Symbol | None, dtype: torch.dtype, experts: Symbol | None
) -> list[Symbol]:
    count, scales = matrix.channels.count, matrix.scales(of_codes=False)

    def expert_of(code: GpuDispatch, row: Value) -> Size:
        last = matrix.weights[0].shape[0] - 1
        return code.item(experts, row).at_least(0).at_most(last) if experts else 0

    def term(code: GpuDispatch, place: Value, column: Value) -> Value:
        row, channel = place // count, place % count
        weight = matrix.unscaled(code, channel, column, expert_of(code, row))
        return code.at(x, row, column) * weight

    def finish(code: GpuDispatch, row: Value, channel: Value) -> Value:
        value = code.item(sums, row * count + channel)
        if scales is not None:
            value = value * code.at(scales, expert_of(code, row), channel)
        return value if biases is None else value + code.item(biases, channel)

    shape = (*x.shape[:-1], count)
    sums = reduce_rows(x.trace, "row_sums", shape, x.width, "sum", term)
    return matrix.channels.split(compute(x.trace, "row_sums_scale", shape, dtype, finish))
