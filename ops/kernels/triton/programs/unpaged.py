"""Flash attention over keys and values that are plain tensors."""

import triton
import triton.language as tl


@triton.jit
def attend_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    y: tl.tensor,
    length: tl.tensor,
    key_count: tl.tensor,
    Q_STRIDE: tl.constexpr,
    Q_START: tl.constexpr,
    K_STRIDE: tl.constexpr,
    K_START: tl.constexpr,
    V_STRIDE: tl.constexpr,
    V_START: tl.constexpr,
    MASK_STRIDE: tl.constexpr,
    MASK_START: tl.constexpr,
    MASK_HAS_SEQUENCES: tl.constexpr,
    MASK_HAS_HEADS: tl.constexpr,
    MASK_HAS_QUERIES: tl.constexpr,
    KEY_COUNT: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One head of some queries. The grid has one axis, as CUDA's others end at 65535.

    The number of keys is `key_count` or, if it is known at export, KEY_COUNT. Only then has a mask
    a MASK_STRIDE.
    """
    count = key_count if KEY_COUNT is None else KEY_COUNT
    tiles = (length + BLOCK_M - 1) // BLOCK_M
    # If CAUSAL, the last tiles see the most keys, so they start first.
    first = (tiles - 1 - tl.program_id(0) % tiles) * BLOCK_M
    head = tl.program_id(0) // tiles % HEADS
    sequence = (tl.program_id(0) // tiles // HEADS).to(tl.int64)
    place = first + tl.arange(0, BLOCK_M)
    token = tl.minimum(place, length - 1)
    row = (sequence * length + token)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    query = tl.load(q + row * Q_STRIDE + Q_START + head * DIM + d, d < DIM, 0.0)
    keys = k + sequence * count * K_STRIDE + K_START + head // GROUP * DIM
    values = v + sequence * count * V_STRIDE + V_START + head // GROUP * DIM
    if mask is not None:
        mask_row = sequence if MASK_HAS_SEQUENCES else sequence * 0
        if MASK_HAS_HEADS:
            mask_row = mask_row * HEADS + head
        if MASK_HAS_QUERIES:
            mask_row = mask_row * length + token[:, None]
        terms = mask + mask_row * (count if MASK_STRIDE is None else MASK_STRIDE) + MASK_START

    LOG2_E: tl.constexpr = 1.4426950408889634
    LOWEST: tl.constexpr = -3.4028234663852886e38
    end = tl.minimum(first + BLOCK_M, count) if CAUSAL else count
    top = tl.full((BLOCK_M,), LOWEST, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    sums = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(0, end, BLOCK_N):
        key = start + tl.arange(0, BLOCK_N)
        at, is_inside = key.to(tl.int64)[:, None], (key[:, None] < count) & (d < DIM)
        own_keys = tl.load(keys + at * K_STRIDE + d, is_inside, 0.0)
        own_values = tl.load(values + at * V_STRIDE + d, is_inside, 0.0)
        scores = tl.dot(query, tl.trans(own_keys), input_precision="ieee") * SCALE
        is_seen = key[None, :] < count
        if mask is not None:
            scores += tl.load(terms + key[None, :], is_seen, 0.0)
        if CAUSAL:
            is_seen &= key[None, :] <= token[:, None]
        scores = tl.where(is_seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        # The base changes only now, as that would turn a mask's lowest number into -inf.
        weights = tl.exp2((scores - new_top[:, None]) * LOG2_E)
        fading = tl.exp2((top - new_top) * LOG2_E)
        top, total = new_top, total * fading + tl.sum(weights, 1)
        sums *= fading[:, None]
        sums = tl.dot(weights.to(query.dtype), own_values, sums, input_precision="ieee")

    result = (sums * tl.where(total == 0, 0.0, 1 / total)[:, None]).to(y.dtype.element_ty)
    tl.store(y + (row * HEADS + head) * DIM + d, result, (place[:, None] < length) & (d < DIM))
