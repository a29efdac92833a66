"""The matrix product, with all that comes right after it."""

import triton
import triton.language as tl

from sharktank_like.ops.kernels.triton.programs.numbers import activation, widen


@triton.jit
def product_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_block_scales: tl.tensor,
    codes: tl.tensor,
    high_bits: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    offset: tl.tensor,
    super_scale: tl.tensor,
    super_offset: tl.tensor,
    group_index: tl.tensor,
    channel_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    experts: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    y: tl.tensor,
    before: tl.tensor,
    rows: tl.tensor,
    keep: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    X_FACTOR: tl.constexpr,
    X_BLOCK: tl.constexpr,
    OPERANDS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
    BITS: tl.constexpr,
    HIGH_BITS: tl.constexpr,
    CENTER: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    SUPERGROUP: tl.constexpr,
    ORIGIN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    UP_START: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """[rows, INPUTS] times [EXPERTS, CHANNELS, DEPTH], to [rows, OUTPUTS].

    With one row to a tile it only streams the weights. With more, it uses matrix instructions.
    OPERANDS tells what those take: "fp4" with its scales, "codes" whose sums are scaled after each
    step, or with None, the weights as decoded to the type of `x`.
    `before` gets the product as it was before the activation or the residual.
    """
    tile = tl.program_id(0)
    if order is not None:
        expert, first, stop = tile_of_expert(starts, tile, EXPERTS, BLOCK_M)
        if first >= stop:
            return
        place = first + tl.arange(0, BLOCK_M)
        is_live = place < stop
        row = tl.load(order + tl.minimum(place, stop - 1)).to(tl.int64)
    else:
        expert = 0
        if experts is not None:
            expert = tl.load(experts + tile)
            if (expert < 0) | (expert >= EXPERTS):  # another rank's
                return
        place = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        is_live = place < rows
        row = tl.minimum(place, rows - 1).to(tl.int64)

    lane = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    if UP_START is None:
        column, channel = lane, tl.minimum(lane, OUTPUTS - 1)
    else:  # a gate and its up lie side by side in the tile
        column = lane // 2
        channel = tl.minimum(column, OUTPUTS - 1) + lane % 2 * UP_START
    line = channel.to(tl.int64) + expert * CHANNELS

    if OPERANDS == "fp4":
        sums = multiply_fp4(
            x, x_block_scales, row, codes, scale, line, INPUTS, DEPTH, GROUP, GROUPS, BLOCK_K
        )
    else:
        k = tl.arange(0, BLOCK_K)
        inputs = x + (row * X_STRIDE + X_START)[:, None] + k[None, :]
        UNITS: tl.constexpr = BLOCK_K // UNIT
        SUMS: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
        if BLOCK_M == 1:
            sums = tl.zeros((BLOCK_N, UNITS), tl.float32)
        else:
            sums = tl.zeros((BLOCK_N, BLOCK_M), SUMS if X_BLOCK is None else tl.float32)
        if X_BLOCK is not None:  # as offsets, which take half the registers of pointers
            blocks = row.to(tl.int32) * ((INPUTS + X_BLOCK - 1) // X_BLOCK)
        for start in range(0, INPUTS, BLOCK_K):
            if INPUTS % BLOCK_K == 0:
                a = tl.load(inputs + start)
            else:
                a = tl.load(inputs + start, k[None, :] < INPUTS - start, 0.0)
            w = load_codes(codes, high_bits, line, start, DEPTH, BITS, HIGH_BITS, BLOCK_K)
            columns = start + tl.arange(0, UNITS) * UNIT
            if scale is not None and OPERANDS is None:
                w = tl.reshape(code_values(w, CODES, CENTER), (BLOCK_N, UNITS, UNIT))
                factor, term = group_factors(
                    *(scale, zero, offset, super_scale, super_offset, group_index, line, columns),
                    *(expert, INPUTS, SCALES, GROUP, GROUPS, SUPERGROUP, ORIGIN),
                )
            if BLOCK_M == 1:
                a = tl.reshape(widen(a, None, tl.float32), (1, UNITS, UNIT))
                if X_BLOCK is not None:
                    block = tl.minimum(columns, INPUTS - 1) // X_BLOCK
                    a *= tl.load(x_block_scales + blocks[:, None] + block[None, :])[:, :, None]
                if scale is None:
                    w = tl.reshape(widen(w, CODES, tl.float32), (BLOCK_N, UNITS, UNIT))
                    sums += tl.sum(w * a, 2)
                else:
                    sums += tl.sum(w * a, 2) * factor + tl.sum(a, 2) * term
            else:
                if scale is not None and OPERANDS is None:
                    w = tl.reshape(w * factor[:, :, None] + term[:, :, None], (BLOCK_N, BLOCK_K))
                    w = w.to(a.dtype)
                elif w.dtype != a.dtype:
                    w = widen(w, CODES, a.dtype)
                # The weights go first, as Hopper takes only that operand from registers.
                if X_BLOCK is None and OPERANDS is None:
                    sums = multiply(w, tl.trans(a), sums)
                else:
                    part = multiply(w, tl.trans(a), tl.zeros(sums.shape, SUMS)).to(tl.float32)
                    if OPERANDS == "codes":
                        group = scale + line * GROUPS + (start + ORIGIN % GROUP) // GROUP
                        part *= widen(tl.load(group), SCALES, tl.float32)[:, None]
                    if X_BLOCK is not None:
                        part *= tl.load(x_block_scales + (blocks + start // X_BLOCK))[None, :]
                    sums += part

    if BLOCK_M == 1:
        result = tl.sum(sums, 1)[None, :]
    else:
        result = tl.trans(sums.to(tl.float32))
    if x_scales is not None:
        result *= tl.load(x_scales + row)[:, None]
    if X_FACTOR is not None:
        result *= X_FACTOR
    if channel_scales is not None:
        result *= tl.load(channel_scales + line)[None, :]
    if bias is not None:
        result += tl.load(bias + channel)[None, :]
    result = result.to(y.dtype.element_ty)

    mask = is_live[:, None] & (column < OUTPUTS)[None, :]
    if before is not None:
        if keep != 0:
            WIDTH: tl.constexpr = OUTPUTS if UP_START is None else CHANNELS
            tl.store(before + row[:, None] * WIDTH + channel[None, :], result, mask)
    if UP_START is not None:
        gate, up = tl.split(tl.reshape(result, (BLOCK_M, BLOCK_N // 2, 2)))
        result = activation(gate.to(tl.float32), ACTIVATION) * up.to(tl.float32)
        column = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        mask = is_live[:, None] & (column < OUTPUTS)[None, :]
    elif ACTIVATION is not None:
        result = activation(result.to(tl.float32), ACTIVATION)
    at = row[:, None] * OUTPUTS + column[None, :]
    if residual is not None:
        result = result.to(tl.float32) + tl.load(residual + at, mask).to(tl.float32)
    tl.store(y + at, result.to(y.dtype.element_ty), mask)


@triton.jit
def multiply_fp4(
    x: tl.tensor,
    x_block_scales: tl.tensor,
    row: tl.tensor,
    codes: tl.tensor,
    scale: tl.tensor,
    line: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[lines, rows]. Both sides stay packed, and the instruction applies their blocks' scales."""
    sums = tl.zeros((line.shape[0], row.shape[0]), tl.float32)
    BYTES: tl.constexpr = BLOCK_K // 2
    BLOCKS: tl.constexpr = BLOCK_K // GROUP
    for step in range((INPUTS + BLOCK_K - 1) // BLOCK_K):
        a = load_columns(x, row, step * BYTES, (INPUTS + 1) // 2, BYTES)
        a_scales = load_columns(x_block_scales, row, step * BLOCKS, GROUPS, BLOCKS)
        w = load_columns(codes, line, step * BYTES, DEPTH // 2, BYTES)
        w_scales = load_columns(scale, line, step * BLOCKS, GROUPS, BLOCKS)
        sums = tl.dot_scaled(w, w_scales, "e2m1", tl.trans(a), a_scales, "e2m1", sums)
    return sums


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if a.dtype == tl.int8:
        return tl.dot(a, b, sums, out_dtype=tl.int32)
    elif a.dtype.is_fp8():  # Hopper's own sums are short, so each tile's are added in f32
        return tl.dot(a, b, sums, max_num_imprecise_acc=a.shape[1])
    else:
        return tl.dot(a, b, sums, input_precision="ieee")


@triton.jit
def tile_of_expert(
    starts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each expert's rows take whole tiles. Gives this tile's expert and its span of `order`."""
    each = tl.arange(0, triton.next_power_of_2(EXPERTS))
    first = tl.load(starts + each, each < EXPERTS, 0)
    stop = tl.load(starts + each + 1, each < EXPERTS, 0)
    tiles = (stop - first + BLOCK_M - 1) // BLOCK_M
    own = tile - (tl.cumsum(tiles, 0) - tiles)
    is_here = (own >= 0) & (own < tiles)
    return (
        tl.sum(tl.where(is_here, each, 0), 0).to(tl.int64),
        tl.sum(tl.where(is_here, first + own * BLOCK_M, 0), 0),
        tl.sum(tl.where(is_here, stop, 0), 0),
    )


@triton.jit
def load_codes(
    codes: tl.tensor,
    high_bits: tl.tensor,
    line: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    HIGH_BITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[lines, BLOCK_K]. With BITS, codes are packed in words or bytes, and come out as i32."""
    if BITS is None:
        return load_columns(codes, line, start, DEPTH, BLOCK_K)
    elif high_bits is None:
        return unpack(codes, line, start, DEPTH, BITS, BLOCK_K)
    else:
        high = unpack(high_bits, line, start, DEPTH, HIGH_BITS, BLOCK_K)
        return unpack(codes, line, start, DEPTH, BITS, BLOCK_K) | (high << BITS)


@triton.jit
def load_columns(
    plane: tl.tensor, line: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    column = start + tl.arange(0, COUNT)
    at = (plane + line * WIDTH)[:, None] + column[None, :]
    if WIDTH % COUNT == 0:
        return tl.load(at)
    else:
        return tl.load(at, column[None, :] < WIDTH, 0.0)


@triton.jit
def unpack(
    plane: tl.tensor,
    line: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    EACH: tl.constexpr = plane.dtype.element_ty.primitive_bitwidth // BITS
    words = load_columns(plane, line, start // EACH, DEPTH // EACH, BLOCK_K // EACH)
    fields = words.to(tl.int32)[:, :, None] >> (tl.arange(0, EACH) * BITS)[None, None, :]
    return tl.reshape(fields & ((1 << BITS) - 1), (line.shape[0], BLOCK_K))


@triton.jit
def code_values(w: tl.tensor, CODES: tl.constexpr, CENTER: tl.constexpr) -> tl.tensor:
    if CODES is not None:
        return widen(w, CODES, tl.float32)
    else:  # as the mantissa of 2²³, since a GPU converts integers slowly
        return (w | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + CENTER)


@triton.jit
def group_factors(
    scale: tl.tensor,
    zero: tl.tensor,
    offset: tl.tensor,
    super_scale: tl.tensor,
    super_offset: tl.tensor,
    group_index: tl.tensor,
    line: tl.tensor,
    columns: tl.tensor,
    expert: tl.tensor,
    INPUTS: tl.constexpr,
    SCALES: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    SUPERGROUP: tl.constexpr,
    ORIGIN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A weight is `code * factor + term`. Both are f32 [lines, columns]."""
    columns = tl.minimum(columns, INPUTS - 1)
    if group_index is None:
        group = (columns + ORIGIN % GROUP) // GROUP
    else:
        group = tl.load(group_index + expert * INPUTS + columns)
        group = tl.minimum(tl.maximum(group, 0), GROUPS - 1)
    at = line[:, None] * GROUPS + group[None, :]
    factor = widen(tl.load(scale + at), SCALES, tl.float32)
    term = tl.zeros(factor.shape, tl.float32)
    if offset is not None:
        term = tl.load(offset + at).to(tl.float32)
    if super_scale is not None:
        COUNT: tl.constexpr = (ORIGIN % SUPERGROUP + INPUTS + SUPERGROUP - 1) // SUPERGROUP
        outer = line[:, None] * COUNT + ((columns + ORIGIN % SUPERGROUP) // SUPERGROUP)[None, :]
        factor *= tl.load(super_scale + outer).to(tl.float32)
        if super_offset is not None:
            term *= tl.load(super_offset + outer).to(tl.float32)
    if zero is not None:
        term -= tl.load(zero + at).to(tl.float32) * factor
    return factor, term


@triton.jit
def embedding_kernel(
    tokens: tl.tensor,
    codes: tl.tensor,
    high_bits: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    offset: tl.tensor,
    super_scale: tl.tensor,
    super_offset: tl.tensor,
    group_index: tl.tensor,
    channel_scales: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    FIRST_TOKEN: tl.constexpr,
    TOKENS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    CODES: tl.constexpr,
    SCALES: tl.constexpr,
    BITS: tl.constexpr,
    HIGH_BITS: tl.constexpr,
    CENTER: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    SUPERGROUP: tl.constexpr,
    ORIGIN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Reads the table as a product would, so that one that is tied to the head is stored once."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    wanted = tl.load(tokens + row, row < rows, 0) - FIRST_TOKEN
    line = tl.minimum(tl.maximum(wanted, 0), TOKENS - 1)
    start = tl.program_id(1) * BLOCK_K
    columns = start + tl.arange(0, BLOCK_K)
    w = load_codes(codes, high_bits, line, start, DEPTH, BITS, HIGH_BITS, BLOCK_K)
    values = code_values(w, CODES, CENTER)
    if scale is not None:
        factor, term = group_factors(
            *(scale, zero, offset, super_scale, super_offset, group_index, line, columns),
            *(0, INPUTS, SCALES, GROUP, GROUPS, SUPERGROUP, ORIGIN),
        )
        values = values * factor + term
    if channel_scales is not None:
        values *= tl.load(channel_scales + line)[:, None]
    values = tl.where((line == wanted)[:, None], values, 0.0).to(y.dtype.element_ty)
    mask = (row < rows)[:, None] & (columns < INPUTS)[None, :]
    tl.store(y + row[:, None] * INPUTS + columns[None, :], values, mask)
