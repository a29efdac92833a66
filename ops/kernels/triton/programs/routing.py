"""Choosing the best few, and sorting rows by their expert."""

import triton
import triton.language as tl

from sharktank_like.ops.kernels.triton.programs.numbers import logistic


@triton.jit
def rank_keys(value: tl.tensor, column: tl.tensor) -> tl.tensor:
    """i64 that order as the values do, with NaN on top and the first of equals ahead."""
    bits = tl.where(value == 0, 0, value.to(tl.int32, bitcast=True))
    bits = tl.where(value != value, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
    return (bits.to(tl.int64) << 32) | (0x7FFFFFFF - column).to(tl.int64)


@triton.jit
def top_k_kernel(
    x: tl.tensor,
    candidates: tl.tensor,
    survivors: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The K best in a part of a row. A wide row takes rounds, each on the last one's survivors."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = part * BLOCK_K + tl.arange(0, BLOCK_K)
    source = x + row * X_STRIDE + X_START
    if candidates is None:
        keys = rank_keys(tl.load(source + column, column < WIDTH, 0.0).to(tl.float32), column)
    else:
        keys = tl.load(candidates + row * WIDTH + column, column < WIDTH, 0)
    TAKEN: tl.constexpr = -(2**63) + 1
    keys = tl.where(column < WIDTH, keys, TAKEN)
    for number in range(K):
        best = tl.max(keys, 0)
        keys = tl.where(keys == best, TAKEN, keys)
        at = (row * tl.num_programs(1) + part) * K + number
        if survivors is not None:
            tl.store(survivors + at, best)
        else:
            index = 0x7FFFFFFF - (best & 0x7FFFFFFF)
            tl.store(indices + at, index)
            tl.store(values + at, tl.load(source + index))


@triton.jit
def groups_kernel(
    x: tl.tensor,
    y: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    KEPT: tl.constexpr,
    BY_BEST: tl.constexpr,
) -> None:
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(GROUPS))
    member = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    at, exists = group[:, None] * SIZE + member, (group[:, None] < GROUPS) & (member < SIZE)
    scores = tl.load(x + row * X_STRIDE + X_START + at, exists, float("-inf"))
    merit = tl.max(scores, 1)
    if BY_BEST == 2:
        first = -tl.max(tl.where(scores == merit[:, None], -member, -SIZE), 1)
        merit += tl.max(tl.where(member == first[:, None], float("-inf"), scores), 1)
    keys = rank_keys(merit, group)
    ahead = tl.sum((keys[None, :] > keys[:, None]).to(tl.int32), 1)
    result = tl.where((ahead < KEPT)[:, None], scores, float("-inf"))
    tl.store(y + row * (GROUPS * SIZE) + at, result, exists)


@triton.jit
def route_kernel(
    logits: tl.tensor,
    experts: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    LOGITS_START: tl.constexpr,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    WEIGHTING: tl.constexpr,
    FACTOR: tl.constexpr,
    LEAST: tl.constexpr,
) -> None:
    row, choice = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(K))
    source = logits + row * LOGITS_STRIDE + LOGITS_START
    expert = tl.load(experts + row * K + choice, choice < K, 0)
    own = tl.load(source + expert, choice < K, float("-inf")).to(tl.float32)
    if WEIGHTING == "sigmoid":
        weight = logistic(own)
    elif WEIGHTING == "sigmoid_normalized":
        weight = logistic(own)
        weight /= tl.sum(weight, 0) + LEAST
    else:
        rivals = own
        if WEIGHTING == "softmax_of_all":
            each = tl.arange(0, triton.next_power_of_2(EXPERTS))
            rivals = tl.load(source + each, each < EXPERTS, float("-inf")).to(tl.float32)
        top = tl.max(rivals, 0)
        weight = tl.exp(own - top) / tl.sum(tl.exp(rivals - top), 0)
    if scales is not None:
        weight *= tl.load(scales + expert)
    tl.store(weights + row * K + choice, weight * FACTOR, choice < K)


@triton.jit
def sort_kernel(
    experts: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """One program per expert e, whose rows end up in `order[starts[e] : starts[e + 1]]`."""
    own, lane = tl.program_id(0), tl.arange(0, BLOCK_M)
    place = tl.zeros_like(own)
    for start in range(0, rows, BLOCK_M):
        expert = load_experts(experts, start + lane, rows, EXPERTS)
        place += tl.sum((expert < own).to(tl.int32), 0)
    tl.store(starts + own, place)
    for start in range(0, rows, BLOCK_M):
        is_own = (load_experts(experts, start + lane, rows, EXPERTS) == own).to(tl.int32)
        tl.store(order + place + tl.cumsum(is_own, 0) - 1, start + lane, is_own != 0)
        place += tl.sum(is_own, 0)
    tl.store(starts + EXPERTS, place, own == EXPERTS - 1)


@triton.jit
def load_experts(
    experts: tl.tensor, row: tl.tensor, rows: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """Rows past the end belong to none, and nor do those of another rank's experts."""
    expert = tl.load(experts + row, row < rows, EXPERTS)
    return tl.where(expert < 0, EXPERTS, expert)
