"""Kernels that find each element of a [rows, WIDTH] result by itself."""

import triton
import triton.language as tl

from sharktank_like.ops.kernels.triton.programs.numbers import activation, clamp, logistic, soft_cap


@triton.jit
def own_tile(
    rows: tl.tensor, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows and columns, and which of them exist."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit
def elementwise_kernel(
    x: tl.tensor,
    other: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    OTHER_STRIDE: tl.constexpr,
    OTHER_START: tl.constexpr,
    OTHER_STEP: tl.constexpr,
    FACTOR: tl.constexpr,
    LIMIT: tl.constexpr,
    EPSILON: tl.constexpr,
    ACTIVATION: tl.constexpr,
    COMBINE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row, column, mask = own_tile(rows, WIDTH, BLOCK_M, BLOCK_K)
    value = tl.load(x + row * X_STRIDE + X_START + column, mask).to(tl.float32)
    if ACTIVATION is not None:
        value = activation(value, ACTIVATION)
    if other is not None:
        second = tl.load(other + row * OTHER_STRIDE + OTHER_START + column * OTHER_STEP, mask, 1.0)
        second = second.to(tl.float32)
        if COMBINE == "add":
            value += second
        elif COMBINE == "gate":
            value *= logistic(second)
        elif COMBINE == "score":
            value = logistic(value) + second
        elif COMBINE == "swiglu":
            value = tl.where(value > LIMIT, LIMIT, value)
            value *= logistic(value * FACTOR) * (clamp(second, LIMIT) + 1)
        elif COMBINE == "normalize":
            value *= tl.load(weight + column, column < WIDTH) / tl.sqrt(second + EPSILON)
        elif COMBINE == "multiply":
            value *= second
        else:
            value = tl.maximum(value, second, propagate_nan=tl.PropagateNan.ALL)
    elif FACTOR is not None:
        value *= FACTOR
        if LIMIT is not None:
            value = soft_cap(value, LIMIT)
    tl.store(y + row * WIDTH + column, value.to(y.dtype.element_ty), mask)


@triton.jit
def concatenate_kernel(
    x: tl.tensor,
    other: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    OTHER_STRIDE: tl.constexpr,
    OTHER_START: tl.constexpr,
    X_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row, column, mask = own_tile(rows, WIDTH, BLOCK_M, BLOCK_K)
    is_first = column < X_WIDTH
    first = tl.load(x + row * X_STRIDE + X_START + column, mask & is_first)
    second = tl.load(other + row * OTHER_STRIDE + OTHER_START + column - X_WIDTH, mask & ~is_first)
    tl.store(y + row * WIDTH + column, tl.where(is_first, first, second), mask)


@triton.jit
def last_token_kernel(
    x: tl.tensor,
    start_positions: tl.tensor,
    seq_lens: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row, column, mask = own_tile(rows, WIDTH, BLOCK_M, BLOCK_K)
    count = tl.load(seq_lens + row, row < rows, 0) - tl.load(start_positions + row, row < rows, 0)
    token = row * length + tl.minimum(tl.maximum(count - 1, 0), length - 1)
    tl.store(y + row * WIDTH + column, tl.load(x + token * X_STRIDE + X_START + column, mask), mask)


@triton.jit
def positions_kernel(
    start_positions: tl.tensor, y: tl.tensor, length: tl.tensor, BLOCK_M: tl.constexpr
) -> None:
    token, sequence = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(1)
    tl.store(
        y + sequence * length + token, tl.load(start_positions + sequence) + token, token < length
    )


@triton.jit
def columns_kernel(
    unread: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row, column, mask = own_tile(rows, WIDTH, BLOCK_M, BLOCK_K)
    tl.store(y + row * WIDTH + column, row * 0 + column, mask)


@triton.jit
def renumber_kernel(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row, column, mask = own_tile(rows, WIDTH, BLOCK_M, BLOCK_K)
    tl.store(y + row * WIDTH + column, tl.load(x + row * WIDTH + column, mask) - FIRST, mask)


@triton.jit
def by_expert_kernel(
    x: tl.tensor,
    experts: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Adds a row's expert's bias, if there is one. Another rank's row gets zeros."""
    row, column, mask = own_tile(rows, WIDTH, BLOCK_M, BLOCK_K)
    expert = tl.load(experts + row, row < rows, 0)
    is_own = mask & (expert >= 0) & (expert < EXPERTS)
    value = tl.load(x + row * X_STRIDE + X_START + column, is_own, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + expert * WIDTH + column, is_own, 0.0)
    tl.store(y + row * WIDTH + column, value.to(y.dtype.element_ty), mask)


@triton.jit
def spread_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row, column, mask = own_tile(rows, WIDTH, BLOCK_M, BLOCK_K)
    value = tl.load(x + row // CHOICES * X_STRIDE + X_START + column, mask).to(tl.float32)
    if weights is not None:
        value *= tl.load(weights + row, row < rows)
    tl.store(y + row * WIDTH + column, value.to(y.dtype.element_ty), mask)


@triton.jit
def mix_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row, column, mask = own_tile(rows, WIDTH, BLOCK_M, BLOCK_K)
    sums = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for number in range(CHOICES):
        choice = row * CHOICES + number
        value = tl.load(x + choice * X_STRIDE + X_START + column, mask).to(tl.float32)
        if weights is not None:
            value *= tl.load(weights + choice, row < rows)
        sums += value
    tl.store(y + row * WIDTH + column, sums.to(y.dtype.element_ty), mask)
