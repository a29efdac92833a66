"""Matrix products, and the lookup in an embedding table."""

from collections.abc import Sequence
from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import ELEMENT_TYPES, Symbol, Trace
from sharktank_like.ops.kernels.gpu.dispatch import GpuDispatch, compute
from sharktank_like.ops.kernels.gpu.rounding import rounded_in_blocks, row_scales
from sharktank_like.ops.kernels.gpu.weights import Matrices, Stacked, laid_out
from sharktank_like.ops.kernels.shared.channels import (
    has_known_layout,
    is_fp4,
    is_scaled_per_channel,
    round_up,
)
from sharktank_like.ops.kernels.shared.elements import nearest_code, to_stored
from sharktank_like.ops.registry import Target
from sharktank_like.types.quantizers import BlockQuantizer, FP4Quantizer, Quantizer
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor

TILE_ROWS = 16
"""Matrix instructions take this many rows, so decode is padded to it."""

_FP8_ELEMENTS = {torch.float8_e4m3fn: "f8E4M3FN", torch.float8_e4m3fnuz: "f8E4M3FNUZ"}
FORMS = {
    **dict.fromkeys(
        ["matrix_fp8", "matrix_float", "matrix_decoded_integers", "matrix_decoded_fp4"]
    ),
    "matrix_emulated_fp4": "these 4-bit inputs get no 4-bit matrix instructions here, "
    "and are decoded for float products",
    "matrix_decoded_fp8": "these 8-bit weights get no fp8 matrix instructions here, "
    "and are decoded inside float products",
    "matrix_rounded_float": "these weights are rounded to the type of the activations",
}


def product_form(
    target: Target,
    x: Symbol,
    weights: Sequence[InferenceTensor],
    quantizer: Quantizer | None,
    **_: Any,
) -> str | None:
    weight = weights[0]
    if isinstance(weight, PrimitiveTensor):
        is_exact = x.dtype in (weight.dtype, torch.float32)
        return "matrix_float" if is_exact else "matrix_rounded_float"
    if not has_known_layout(weight):
        return None
    if is_fp4(weight):
        return (
            "matrix_emulated_fp4" if isinstance(quantizer, FP4Quantizer) else "matrix_decoded_fp4"
        )
    if not weight.dtype.is_floating_point:
        return "matrix_decoded_integers"
    both_e4m3 = quantizer is not None and weight.dtype == quantizer.dtype == torch.float8_e4m3fn
    scales_wait = is_scaled_per_channel(weight) and not isinstance(quantizer, BlockQuantizer)
    is_native = both_e4m3 and scales_wait and "fp8" in target.features
    return "matrix_fp8" if is_native else "matrix_decoded_fp8"


@ops.fused_linear.kernel_forms("gpu", product_form, FORMS)
def matrix_product(
    trace: Trace,
    x: Symbol,
    weights: Sequence[InferenceTensor],
    biases: Sequence[InferenceTensor | None],
    quantizer: Quantizer | None,
    amax: Symbol | None,
    dtype: torch.dtype | None,
) -> list[Symbol]:
    if isinstance(quantizer, BlockQuantizer):
        x, quantizer = rounded_in_blocks(x, quantizer, x.dtype), None
    matrices = laid_out(trace, weights, x.dtype)
    rows = x.count_rows() if x.fixed_rows is None else round_up(x.fixed_rows, TILE_ROWS)
    scales = None if quantizer is None else row_scales(trace, x, quantizer, amax, rows)
    first = matrices[0]
    in_fp8 = product_form(trace.target, x, weights, quantizer) == "matrix_fp8"
    operand_type = first.dtype if in_fp8 and isinstance(first, Stacked) else x.dtype
    left = _left_operand(x, (rows, first.depth), operand_type, quantizer, scales)

    results: list[Symbol] = []
    for matrix in matrices:
        own_biases = matrix.channels.biases(trace, biases[len(results) :])
        output = _multiply(left, scales, matrix, own_biases, x, dtype or x.dtype)
        results += matrix.channels.split(output)
    return results


def _left_operand(
    x: Symbol,
    shape: tuple[Size, int],
    dtype: torch.dtype,
    quantizer: Quantizer | None,
    scales: Symbol | None,
) -> Symbol:
    """`x` or its codes, which 16-bit floats hold exactly, padded with zeros to whole tiles."""
    is_padded = shape != (x.count_rows(), x.width)
    if quantizer is None and not is_padded and x.columns is None:
        return x

    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        last_row, last_column = code.size(x.count_rows()) - 1, x.width - 1
        if is_padded:
            value = code.at(x, row.at_most(last_row), column.at_most(last_column))
            value = ((row <= last_row) & (column <= last_column)).select(value, 0)
        else:
            value = code.at(x, row, column)
        if quantizer is None or scales is None:
            return value
        value = nearest_code(value / code.item(scales, row), quantizer.dtype)
        return value * 0.5 if dtype == torch.float8_e4m3fnuz else value

    return compute(x.trace, "linear_input", shape, dtype, element)


def _multiply(
    left: Symbol,
    scales: Symbol | None,
    matrix: Matrices,
    biases: Symbol | None,
    x: Symbol,
    dtype: torch.dtype,
) -> Symbol:
    trace, count, in_fp8 = left.trace, matrix.channels.count, left.dtype in _FP8_ELEMENTS
    rows, operand = left.count_rows(), _FP8_ELEMENTS.get(left.dtype) or ELEMENT_TYPES[left.dtype]
    size = f"{'L' if isinstance(rows, Value) else rows}x{count}x{matrix.depth}"
    code = GpuDispatch(
        trace, f"linear_{'fp8' if in_fp8 else operand}_{size}"
    )  # `compile` reads this

    def decoded(channel: Value, column: Value) -> Value:
        stored = to_stored(matrix.unscaled(code, channel, column), left.dtype)
        return stored.view("bf16") if left.dtype == torch.bfloat16 else stored

    if isinstance(matrix, Stacked) and matrix.dtype == left.dtype:
        right = code.load(matrix.matrix, (count, matrix.depth), operand)
    else:  # in this dispatch, so that no wide copy is ever written to memory
        right = code.map((count, matrix.depth), decoded)
    sums = code.multiply(code.load(left, (code.size(rows), matrix.depth), operand), right)
    channel_scales = matrix.scales(of_codes=in_fp8)

    def finish(row: Value, channel: Value) -> Value:
        value = code.read(sums, row, channel)
        if scales is not None:
            value *= code.item(scales, row) * (2 if left.dtype == torch.float8_e4m3fnuz else 1)
        if channel_scales is not None:
            value = value * code.item(channel_scales, channel)
        return to_stored(value if biases is None else value + code.item(biases, channel), dtype)

    is_padded = rows != x.count_rows()
    output = trace.new((rows, count) if is_padded else (*x.shape[:-1], count), dtype)
    code.store(code.map(sums.shape, finish), output)
    return _first_rows(output, x) if is_padded else output


def _first_rows(padded: Symbol, like: Symbol) -> Symbol:
    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        # At the loop's own counter, linalg would want as many rows in both tensors.
        return code.at(padded, Value(code, row.name, "index"), column)

    return compute(padded.trace, "unpad", (*like.shape[:-1], padded.width), padded.dtype, element)


@ops.embedding.kernel("gpu", accepts=lambda target, table, **_: has_known_layout(table))
def lookup(
    trace: Trace, tokens: Symbol, table: InferenceTensor, dtype: torch.dtype, first_token: int
) -> Symbol:
    """Reads the table as a product would, so that one that is tied to the head is stored once."""
    (matrix,) = laid_out(trace, [table], dtype)
    scales = matrix.scales(of_codes=False)

    def element(code: GpuDispatch, row: Value, column: Value) -> Value:
        wanted = code.item(tokens, row) - first_token
        token = wanted.at_least(0).at_most(table.shape[0] - 1)
        value = matrix.unscaled(code, token, column)
        value = value if scales is None else value * code.item(scales, token)
        return token.equals(wanted).select(value, 0)

    return compute(trace, "embedding", (*tokens.shape, table.shape[1]), dtype, element)
