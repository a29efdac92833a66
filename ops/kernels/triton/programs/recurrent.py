"""The convolution and the delta rule. `StateGeometry` draws a page.

Each program has a part of the state to itself, and writes it only after its last branch.
"""

import triton
import triton.language as tl

from sharktank_like.ops.kernels.triton.programs.numbers import logistic


@triton.jit
def find_state(
    page_ids: tl.tensor,
    sequence: tl.tensor,
    pages: tl.tensor,
    layer: tl.tensor,
    PAGE: tl.constexpr,
    LAYER: tl.constexpr,
) -> tl.tensor:
    page = tl.minimum(tl.maximum(tl.load(page_ids + sequence), 0), pages - 1)
    return page * PAGE + layer * LAYER


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def conv_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    start_positions: tl.tensor,
    seq_lens: tl.tensor,
    page_ids: tl.tensor,
    state: tl.tensor,
    y: tl.tensor,
    length: tl.tensor,
    pages: tl.tensor,
    layer: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    PAGE: tl.constexpr,
    LAYER: tl.constexpr,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Some channels of one sequence."""
    sequence = tl.program_id(1)
    channel = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    exists = channel < CHANNELS
    start = tl.load(start_positions + sequence).to(tl.int32)
    count = tl.minimum(tl.load(seq_lens + sequence).to(tl.int32) - start, length)
    first_row = (sequence * length).to(tl.int64)
    kept = state + find_state(page_ids, sequence, pages, layer, PAGE, LAYER) + channel
    inputs = x + first_row * X_STRIDE + X_START + channel
    for first in range(0, length, BLOCK_M):
        token = first + tl.arange(0, BLOCK_M)[:, None]
        is_live = exists & (token < count)
        total = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
        for age in tl.static_range(HISTORY + 1):
            source = token - age
            value = tl.load(inputs + source * X_STRIDE, is_live & (source >= 0), 0.0).to(tl.float32)
            if age > 0:
                slot = (start + source + HISTORY) % HISTORY
                is_kept = is_live & (source < 0) & (start + source >= 0)
                value += tl.load(kept + slot * CHANNELS, is_kept, 0.0)
            total += value * tl.load(taps + age * CHANNELS + channel, exists, 0.0)
        result = (total * logistic(total)).to(y.dtype.element_ty)
        tl.store(y + (first_row + token) * CHANNELS + channel, result, exists & (token < length))
    tl.debug_barrier()  # other threads may still be reading the slots
    for age in tl.static_range(HISTORY):
        last = count - 1 - age
        is_new = exists & (last >= 0)
        newest = tl.load(inputs + last * X_STRIDE, is_new, 0.0).to(tl.float32)
        tl.store(kept + (start + tl.maximum(last, 0)) % HISTORY * CHANNELS, newest, is_new)


@triton.jit
def delta_kernel(
    x: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    start_positions: tl.tensor,
    seq_lens: tl.tensor,
    page_ids: tl.tensor,
    state: tl.tensor,
    y: tl.tensor,
    length: tl.tensor,
    pages: tl.tensor,
    layer: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    ALPHA_STRIDE: tl.constexpr,
    ALPHA_START: tl.constexpr,
    BETA_STRIDE: tl.constexpr,
    BETA_START: tl.constexpr,
    PAGE: tl.constexpr,
    LAYER: tl.constexpr,
    CHANNELS: tl.constexpr,
    HISTORY: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Some columns of one head's memory, which stay in registers from token to token."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    d, column = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    exists = (d < DIM)[:, None] & (column < VALUE_DIM)[None, :]
    start = tl.load(start_positions + sequence).to(tl.int32)
    count = tl.minimum(tl.load(seq_lens + sequence).to(tl.int32) - start, length)
    first_row = (sequence * length).to(tl.int64)
    stored = state + find_state(page_ids, sequence, pages, layer, PAGE, LAYER) + HISTORY * CHANNELS
    stored += (head * DIM + d[:, None]) * VALUE_DIM + column[None, :]
    memory = tl.load(stored, exists & (start > 0) & (count > 0), 0.0)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    outputs = y + head * VALUE_DIM + column
    for token in range(count):
        row = first_row + token
        own = x + row * X_STRIDE + X_START + head // GROUP * (2 * DIM + GROUP * VALUE_DIM)
        q = tl.load(own + d, d < DIM, 0.0).to(tl.float32)
        k = tl.load(own + DIM + d, d < DIM, 0.0).to(tl.float32)
        v = tl.load(own + 2 * DIM + head % GROUP * VALUE_DIM + column, column < VALUE_DIM, 0.0)
        q *= DIM**-0.5 / tl.sqrt(tl.sum(q * q, 0) + EPSILON)
        k *= 1 / tl.sqrt(tl.sum(k * k, 0) + EPSILON)
        speed = tl.load(alpha + row * ALPHA_STRIDE + ALPHA_START + head).to(tl.float32)
        share = logistic(tl.load(beta + row * BETA_STRIDE + BETA_START + head).to(tl.float32))
        memory *= tl.exp(rate * softplus(speed + bias))
        change = (v.to(tl.float32) - tl.sum(memory * k[:, None], 0)) * share
        memory += k[:, None] * change[None, :]
        result = tl.sum(memory * q[:, None], 0).to(y.dtype.element_ty)
        tl.store(outputs + row * (HEADS * VALUE_DIM), result, column < VALUE_DIM)
    for token in range(tl.maximum(count, 0), length):
        zeros = tl.zeros((BLOCK_N,), y.dtype.element_ty)
        tl.store(outputs + (first_row + token) * (HEADS * VALUE_DIM), zeros, column < VALUE_DIM)
    tl.store(stored, memory, exists & (count > 0))
