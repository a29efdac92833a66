"""Rotary positions, the write to the cache, and flash attention over its pages.

`PageGeometry` draws a page. A wrong table of pages cannot reach outside the cache.
"""

import triton
import triton.language as tl

from sharktank_like.ops.kernels.triton.programs.numbers import (
    cos_and_sin,
    nearest_code,
    soft_cap,
    store_codes,
    widen,
)


@triton.jit
def find_pages(
    page_ids: tl.tensor,
    sequence: tl.tensor,
    position: tl.tensor,
    columns: tl.tensor,
    pages: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """As i64, since a cache may pass 2 GiB."""
    page = tl.load(page_ids + sequence * columns + tl.minimum(position // STRIDE, columns - 1))
    return tl.minimum(tl.maximum(page, 0), pages - 1)


@triton.jit
def rotate(
    head: tl.tensor,
    position: tl.tensor,
    frequencies: tl.tensor,
    HALF: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Loads a head of each token, and rotates it if there are frequencies."""
    d = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    own = tl.load(head[:, None] + d, d < DIM, 0.0)
    if frequencies is None:
        return own
    else:
        other = tl.load(head[:, None] + tl.where(d < HALF, d + HALF, d - HALF), d < 2 * HALF, 0.0)
        other = tl.where(d < HALF, -other.to(tl.float32), other.to(tl.float32))
        cos, sin = cos_and_sin(position.to(tl.float32)[:, None] * tl.load(frequencies + d % HALF))
        rotated = (own.to(tl.float32) * cos + other * sin) * MAGNITUDE
        return tl.where(d < 2 * HALF, rotated.to(own.dtype), own)


@triton.jit
def write_head(
    at: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    scales: tl.tensor,
    head: tl.tensor,
    SCALES: tl.constexpr,
    CODES: tl.constexpr,
    AS_FNUZ: tl.constexpr,
) -> None:
    value = value.to(tl.float32)
    if scales is not None:
        scale = tl.broadcast_to(tl.load(scales + head % SCALES), value.shape)
        value = nearest_code(tl.div_rn(value, scale), CODES)
    store_codes(at, value, mask, CODES, AS_FNUZ)


@triton.jit
def rotary_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    frequencies: tl.tensor,
    start_positions: tl.tensor,
    seq_lens: tl.tensor,
    page_ids: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    cache: tl.tensor,
    rotated_q: tl.tensor,
    rotated_k: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    columns: tl.tensor,
    pages: tl.tensor,
    layer: tl.tensor,
    keep: tl.tensor,
    Q_STRIDE: tl.constexpr,
    Q_START: tl.constexpr,
    K_STRIDE: tl.constexpr,
    K_START: tl.constexpr,
    V_STRIDE: tl.constexpr,
    V_START: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HALF: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    K_SCALES: tl.constexpr,
    V_SCALES: tl.constexpr,
    CODES: tl.constexpr,
    AS_FNUZ: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """One head of some tokens: a query head, or past those, a head of keys and values."""
    place = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    row = tl.minimum(place, rows - 1)
    sequence = row // length
    position = tl.load(start_positions + sequence).to(tl.int32) + row % length
    row = row.to(tl.int64)
    d = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    mask = (place < rows)[:, None] & (d < DIM)
    head = tl.program_id(1)
    if q is not None:
        if head < HEADS:
            source = q + row * Q_STRIDE + Q_START + head * DIM
            query = rotate(source, position, frequencies, HALF, MAGNITUDE, DIM)
            tl.store(rotated_q + (row[:, None] * HEADS + head) * DIM + d, query, mask)
    if k is not None:
        if head >= HEADS:
            own = head - HEADS
            keys = k + row * K_STRIDE + K_START + own * DIM
            key = rotate(keys, position, frequencies, HALF, MAGNITUDE, DIM)
            if rotated_k is not None:
                if keep != 0:
                    tl.store(rotated_k + (row[:, None] * KV_HEADS + own) * DIM + d, key, mask)
            if cache is not None:
                is_live = ((place < rows) & (position < tl.load(seq_lens + sequence)))[:, None]
                e = tl.arange(0, triton.next_power_of_2(VALUE_DIM))[None, :]
                has_key, has_value = is_live & (d < DIM), is_live & (e < VALUE_DIM)
                values = v + row * V_STRIDE + V_START + own * VALUE_DIM
                value = tl.load(values[:, None] + e, has_value, 0.0)
                page = find_pages(page_ids, sequence, position, columns, pages, STRIDE)[:, None]
                slot = (position % STRIDE)[:, None]
                at = cache + page * PAGE + layer * (KV_HEADS * (DIM + VALUE_DIM) * STRIDE)
                to_key = at + (own * DIM + d) * STRIDE + slot
                write_head(to_key, key, has_key, k_scales, own, K_SCALES, CODES, AS_FNUZ)
                to_value = at + KV_HEADS * DIM * STRIDE + (own * STRIDE + slot) * VALUE_DIM + e
                write_head(to_value, value, has_value, v_scales, own, V_SCALES, CODES, AS_FNUZ)


@triton.jit
def first_key(position: tl.tensor, WINDOW: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    first = tl.zeros_like(position)
    if CHUNK is not None:
        first = position - position % CHUNK
    if WINDOW is not None:
        first = tl.maximum(first, position - (WINDOW - 1))
    return first


@triton.jit
def attention_kernel(
    q: tl.tensor,
    cache: tl.tensor,
    start_positions: tl.tensor,
    seq_lens: tl.tensor,
    page_ids: tl.tensor,
    k_scales: tl.tensor,
    v_scales: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    latent_q: tl.tensor,
    y: tl.tensor,
    log_totals: tl.tensor,
    length: tl.tensor,
    columns: tl.tensor,
    pages: tl.tensor,
    layer: tl.tensor,
    Q_STRIDE: tl.constexpr,
    Q_START: tl.constexpr,
    LATENT_Q_STRIDE: tl.constexpr,
    LATENT_Q_START: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    K_SCALES: tl.constexpr,
    V_SCALES: tl.constexpr,
    CODES: tl.constexpr,
    CODE_FACTOR: tl.constexpr,
    IN_F32: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    STRENGTH: tl.constexpr,
    PERIOD: tl.constexpr,
    OFFSET: tl.constexpr,
    CAP: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A tile's rows are the query heads of one KV head, token after token.

    With SPLITS, each program sees a share of the keys, and `merge_kernel` joins their results.
    """
    # The last tiles see the most keys, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // SPLITS
    split = tl.program_id(0) % SPLITS
    kv_head, sequence = tl.program_id(1), tl.program_id(2)
    start = tl.load(start_positions + sequence).to(tl.int32)
    end = tl.load(seq_lens + sequence).to(tl.int32)
    place = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    token = tl.minimum(place // GROUP, length - 1)
    head = kv_head * GROUP + place % GROUP
    position = start + token
    row = (sequence * length + token).to(tl.int64)
    at = (row * (KV_HEADS * GROUP) + head) * SPLITS + split
    is_inside = place < length * GROUP

    earliest = start + tile * BLOCK_M // GROUP
    low = first_key(earliest, WINDOW, CHUNK)
    high = tl.minimum(start + (tile * BLOCK_M + BLOCK_M - 1) // GROUP + 1, end)
    high = tl.where(earliest < end, high, 0)
    first_step, steps = low // BLOCK_N, (high + BLOCK_N - 1) // BLOCK_N
    if SPLITS > 1:
        share = (tl.maximum(steps - first_step, 0) + SPLITS - 1) // SPLITS
        first_step += split * share
        steps = tl.minimum(steps, first_step + share)
        if first_step >= steps:
            tl.store(log_totals + at, -1e30, is_inside)
            return

    d, e = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_D)  # channels of keys, and of values
    query = tl.load(
        (q + row * Q_STRIDE + Q_START + head * DIM)[:, None] + d[None, :], d[None, :] < DIM, 0.0
    )
    if IN_F32:
        query = query.to(tl.float32)
    if latent_q is not None:
        source = latent_q + row * LATENT_Q_STRIDE + LATENT_Q_START + head * VALUE_DIM
        absorbed = tl.load(source[:, None] + e[None, :], e[None, :] < VALUE_DIM, 0.0).to(
            query.dtype
        )
    LOG2_E: tl.constexpr = 1.4426950408889634
    factor = tl.full((BLOCK_M,), SCALE * LOG2_E, tl.float32)
    if k_scales is not None:
        factor *= tl.load(k_scales + kv_head % K_SCALES) * CODE_FACTOR
    if STRENGTH is not None:
        factor *= 1 + STRENGTH * tl.log(((position + OFFSET) // PERIOD + 1).to(tl.float32))
    if slopes is not None:
        slope = tl.load(slopes + head) * LOG2_E

    own_layer = cache + layer * (KV_HEADS * (DIM + VALUE_DIM) * STRIDE)
    keys = own_layer + kv_head * (DIM * STRIDE)
    values = own_layer + (KV_HEADS * DIM + kv_head * VALUE_DIM) * STRIDE
    last = tl.minimum(position, end - 1)[:, None]
    top = tl.full((BLOCK_M,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, top)
        total = tl.where(split == 0, total + 1, total)
    sums = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for step in range(first_step, steps):
        key = step * BLOCK_N + tl.arange(0, BLOCK_N)
        page = find_pages(page_ids, sequence, key, columns, pages, STRIDE) * PAGE
        slot = key % STRIDE
        # A mask along the slots would break up the loads. A stray key spoils only its own score.
        k = tl.load(keys + (page + slot)[None, :] + d[:, None] * STRIDE, d[:, None] < DIM, 0.0)
        is_written = ((key >= low) & (key < high))[:, None] & (e[None, :] < VALUE_DIM)
        v = tl.load(values + (page + slot * VALUE_DIM)[:, None] + e[None, :], is_written, 0.0)

        scores = tl.dot(query, widen(k, CODES, query.dtype), input_precision="ieee")
        v = widen(v, CODES, query.dtype)
        if latent_q is not None:
            more = tl.dot(absorbed, tl.trans(v), input_precision="ieee")
            if k_scales is not None:
                more *= tl.load(v_scales) / tl.load(k_scales)
            scores += more
        scores *= factor[:, None]
        if CAP is not None:
            scores = soft_cap(scores, CAP * LOG2_E)
        if slopes is not None:
            scores -= slope[:, None] * (position[:, None] - key[None, :]).to(tl.float32)
        mask = key[None, :] <= last
        if WINDOW is not None or CHUNK is not None:
            mask &= key[None, :] >= first_key(position, WINDOW, CHUNK)[:, None]
        scores = tl.where(mask, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fading + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * fading[:, None], input_precision="ieee")

    is_empty = (position >= end) | (total == 0)
    result = sums * (1 / total)[:, None]
    if v_scales is not None:
        result *= tl.load(v_scales + kv_head % V_SCALES) * CODE_FACTOR
    result = tl.where(is_empty[:, None], 0.0, result).to(y.dtype.element_ty)
    exists = is_inside[:, None] & (e[None, :] < VALUE_DIM)
    tl.store(y + at[:, None] * VALUE_DIM + e[None, :], result, exists)
    if log_totals is not None:
        tl.store(log_totals + at, tl.where(is_empty, -1e30, top + tl.log2(total)), is_inside)


@triton.jit
def merge_kernel(
    parts: tl.tensor, log_totals: tl.tensor, y: tl.tensor, SPLITS: tl.constexpr, DIM: tl.constexpr
) -> None:
    """One head of one token: the mean of its parts, weighted by their share of the softmax."""
    head = tl.program_id(0).to(tl.int64)
    at = head * SPLITS + tl.arange(0, SPLITS)
    d = tl.arange(0, triton.next_power_of_2(DIM))
    logs = tl.load(log_totals + at)
    weights = tl.exp2(logs - tl.max(logs, 0))
    has_keys = (logs > -1e30)[:, None] & (d[None, :] < DIM)
    sums = tl.sum(
        tl.load(parts + at[:, None] * DIM + d[None, :], has_keys, 0.0) * weights[:, None], 0
    )
    tl.store(y + head * DIM + d, (sums / tl.sum(weights, 0)).to(y.dtype.element_ty), d < DIM)
