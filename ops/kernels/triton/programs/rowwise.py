"""Kernels that reduce each row: norms, and the rounding of a product's input."""

import triton
import triton.language as tl

from sharktank_like.ops.kernels.triton.programs.blocks import round_blocks
from sharktank_like.ops.kernels.triton.programs.numbers import (
    dynamic_scale,
    largest_magnitude,
    nearest_code,
    store_codes,
)


@triton.jit
def norm_kernel(
    x: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    static_scale: tl.tensor,
    total: tl.tensor,
    y: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    block_scales: tl.tensor,
    rows: tl.tensor,
    keep: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    CENTRED: tl.constexpr,
    LENGTH: tl.constexpr,
    CODES: tl.constexpr,
    AS_FNUZ: tl.constexpr,
    LARGEST: tl.constexpr,
    BOUND: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """`total = x + addend`, `y = norm(total)`, and y's codes. A row is one of a token's HEADS."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    mask = (row < rows)[:, None] & (column < SIZE)
    at = row[:, None] * SIZE + column
    source = x + row // HEADS * X_STRIDE + X_START + row % HEADS * SIZE
    value = tl.load(source[:, None] + column, mask, 0.0)
    if addend is not None:
        other = tl.load(addend + at, mask, 0.0).to(tl.float32)
        value = (value.to(tl.float32) + other).to(value.dtype)
        tl.store(total + at, value, mask)

    value = value.to(tl.float32)
    if CENTRED:
        value = tl.where(mask, value - tl.sum(value, 1)[:, None] / SIZE, 0.0)
    value *= (1 / tl.sqrt(tl.sum(value * value, 1) / SIZE + EPSILON))[:, None]
    value *= tl.load(weight + column, column < SIZE, 0.0)
    if bias is not None:
        value += tl.load(bias + column, column < SIZE, 0.0)
    normed = value.to(y.dtype.element_ty)
    if codes is None:
        tl.store(y + at, normed, mask)
    elif LENGTH is not None:
        if keep != 0:
            tl.store(y + at, normed, mask)
        round_blocks(
            *(normed.to(tl.float32), row, rows, 0, static_scale, codes, scales, block_scales),
            *(SIZE, LENGTH, CODES, AS_FNUZ, LARGEST),
        )
    else:
        if keep != 0:
            tl.store(y + at, normed, mask)
        value = normed.to(tl.float32)
        if static_scale is None:
            scale = dynamic_scale(
                largest_magnitude(value).to(tl.float32, bitcast=True), LARGEST, BOUND
            )
        else:
            scale = tl.load(static_scale + tl.zeros_like(row))
        tl.store(scales + row, scale, row < rows)
        scaled = tl.div_rn(value, tl.broadcast_to(scale[:, None], value.shape))
        store_codes(codes + at, nearest_code(scaled, CODES), mask, CODES, AS_FNUZ)


@triton.jit
def row_amax(source: tl.tensor, WIDTH: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    largest = tl.zeros(source.shape, tl.int32)
    for start in range(0, WIDTH, BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)[None, :]
        value = tl.load(source[:, None] + column, column < WIDTH, 0.0).to(tl.float32)
        largest = tl.maximum(largest, largest_magnitude(value))
    return largest.to(tl.float32, bitcast=True)


@triton.jit
def quantize_kernel(
    x: tl.tensor,
    static_scale: tl.tensor,
    amax: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    WIDTH: tl.constexpr,
    AMAX_STRIDE: tl.constexpr,
    CODES: tl.constexpr,
    AS_FNUZ: tl.constexpr,
    LARGEST: tl.constexpr,
    BOUND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program finds its rows' scales, and rounds some of their columns.

    With no `scales` to store, `codes` gets the values that the codes stand for.
    """
    place = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    row = tl.minimum(place, rows - 1)
    source = x + row * X_STRIDE + X_START
    if static_scale is not None:
        scale = tl.load(static_scale + tl.zeros_like(row))
    elif amax is not None:
        scale = dynamic_scale(tl.load(amax + row * AMAX_STRIDE), LARGEST, BOUND)
    else:
        scale = dynamic_scale(row_amax(source, WIDTH, BLOCK_K), LARGEST, BOUND)
    if scales is not None:
        tl.store(scales + row, scale, (place < rows) & (tl.program_id(1) == 0))
    for start in range(tl.program_id(1) * BLOCK_K, WIDTH, tl.num_programs(1) * BLOCK_K):
        column = start + tl.arange(0, BLOCK_K)[None, :]
        mask = (place < rows)[:, None] & (column < WIDTH)
        value = tl.load(source[:, None] + column, mask, 0.0).to(tl.float32)
        value = nearest_code(tl.div_rn(value, tl.broadcast_to(scale[:, None], value.shape)), CODES)
        if scales is None:
            value *= scale[:, None]
        store_codes(codes + row[:, None] * WIDTH + column, value, mask, CODES, AS_FNUZ)


@triton.jit
def token_amax_kernel(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    source = x + tl.minimum(row, rows - 1) * X_STRIDE + X_START
    tl.store(y + row, row_amax(source, WIDTH, BLOCK_K), row < rows)


@triton.jit
def mean_square_kernel(
    x: tl.tensor,
    y: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    value = tl.load(x + row * X_STRIDE + X_START + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(y + row, tl.sum(value * value, 0) / COUNT)


@triton.jit
def amax_kernel(
    per_row: tl.tensor,
    start_positions: tl.tensor,
    seq_lens: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """The largest of the rows that are not padding."""
    largest = tl.zeros((BLOCK_M,), tl.int32)
    for start in range(0, rows, BLOCK_M):
        row = start + tl.arange(0, BLOCK_M)
        is_live = row < rows
        if seq_lens is not None:
            token = tl.minimum(row, rows - 1) // ROWS_PER_TOKEN
            position = tl.load(start_positions + token // length) + token % length
            is_live &= position < tl.load(seq_lens + token // length)
        value = tl.load(per_row + row, is_live, 0.0)
        largest = tl.maximum(largest, value.to(tl.int32, bitcast=True))
    tl.store(y, tl.max(largest, 0).to(tl.float32, bitcast=True))
