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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Some columns of one head's memory, which stay in registers from chunk to chunk."""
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
    for first in range(0, length, BLOCK_M):
        token = first + tl.arange(0, BLOCK_M)
        row, is_live = first_row + token, token < count
        own = x + row[:, None] * X_STRIDE + X_START + head // GROUP * (2 * DIM + GROUP * VALUE_DIM)
        has_key, has_value = (d < DIM)[None, :], (column < VALUE_DIM)[None, :]
        q = tl.load(own + d[None, :], is_live[:, None] & has_key, 0.0)
        k = tl.load(own + DIM + d[None, :], is_live[:, None] & has_key, 0.0)
        values = own + 2 * DIM + head % GROUP * VALUE_DIM + column[None, :]
        v = tl.load(values, is_live[:, None] & has_value, 0.0).to(tl.float32)
        speed = tl.load(alpha + row * ALPHA_STRIDE + ALPHA_START + head, is_live, 0.0)
        share = tl.load(beta + row * BETA_STRIDE + BETA_START + head, is_live, 0.0)
        decay = tl.where(is_live, rate * softplus(speed.to(tl.float32) + bias), 0.0)
        share = logistic(share.to(tl.float32))[:, None]
        if BLOCK_M == 1:
            key = tl.trans(k.to(tl.float32) * unit_factors(k, EPSILON))
            memory *= tl.exp(decay)[:, None]
            memory += key * ((v - tl.sum(memory * key, 0)[None, :]) * share)
            result = tl.sum(memory * tl.trans(q).to(tl.float32), 0)[None, :]
        else:
            result, memory = delta_chunk(q, k, v, decay, share, memory, EPSILON, BLOCK_M)
        result *= unit_factors(q, EPSILON) * DIM**-0.5
        outputs = y + (row[:, None] * HEADS + head) * VALUE_DIM + column[None, :]
        result = tl.where(is_live[:, None], result, 0.0).to(y.dtype.element_ty)
        tl.store(outputs, result, (token < length)[:, None] & has_value)
    tl.store(stored, memory, exists & (count > 0))


@triton.jit
def delta_chunk(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    share: tl.tensor,
    memory: tl.tensor,
    EPSILON: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The results and the new memory, by matrix products. `decay` is the logarithm of fading.

    Each token's change depends linearly on the earlier ones', so all solve one triangular system.
    Keys are normalized after each product, as they are exact in bf16 only before.
    """
    i, j = tl.arange(0, TOKENS)[:, None], tl.arange(0, TOKENS)[None, :]
    so_far, unit = tl.where(j <= i, decay[None, :], 0.0), unit_factors(k, EPSILON)
    # Summed and not subtracted: after a token that forgets all, a difference would be only noise.
    between = tl.dot(so_far, tl.where(i > j, 1.0, 0.0), input_precision="ieee")
    fading = tl.where(j <= i, tl.exp(between), 0.0) * tl.trans(unit)
    since_start = tl.exp(tl.sum(so_far, 1))[:, None]
    until_end = tl.exp(tl.sum(tl.where(j > i, decay[None, :], 0.0), 1))[:, None]
    solver = invert_unit_triangle(tl.dot(k, tl.trans(k)) * fading * (unit * share), TOKENS)
    surprise = (v - dot_in_halves(k, memory) * (unit * since_start)) * share
    changes = tl.dot(solver, surprise, input_precision="ieee")
    recalled = dot_in_halves(q, memory) * since_start
    result = tl.dot(tl.dot(q, tl.trans(k)) * fading, changes, recalled, input_precision="ieee")
    written = dot_in_halves(tl.trans(k), changes * (unit * until_end))
    return result, memory * tl.exp(tl.sum(decay, 0)) + written


@triton.jit
def unit_factors(x: tl.tensor, EPSILON: tl.constexpr) -> tl.tensor:
    """A column of what takes each row to length 1."""
    wide = x.to(tl.float32)
    return 1 / tl.sqrt(tl.sum(wide * wide, 1) + EPSILON)[:, None]


@triton.jit
def dot_in_halves(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """bf16 by f32, of which two bf16 hold the first 16 bits."""
    high = b.to(tl.bfloat16)
    return tl.dot(a, high, tl.dot(a, (b - high.to(tl.float32)).to(tl.bfloat16)))


@triton.jit
def invert_unit_triangle(a: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Of the matrix with ones on its diagonal and `a` below it, in blocks that double in size."""
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & ((i ^ j) == 1), -a, 0.0))
    for level in tl.static_range(1, 6):
        if SIZE >> level > 1:
            corners = tl.where((i > j) & ((i ^ j) >> level == 1), a, 0.0)
            corners = tl.dot(corners, inverse, input_precision="ieee")
            inverse -= tl.dot(inverse, corners, input_precision="ieee")
    return inverse
