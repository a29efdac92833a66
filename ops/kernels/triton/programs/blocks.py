"""The rounding of a product's input in blocks, each of which has a scale of its own."""

import triton
import triton.language as tl

from sharktank_like.ops.kernels.triton.programs.numbers import (
    dynamic_scale,
    nearest_code,
    store_codes,
)


@triton.jit
def quantize_blocks_kernel(
    x: tl.tensor,
    static_scale: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    block_scales: tl.tensor,
    rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_START: tl.constexpr,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    CODES: tl.constexpr,
    AS_FNUZ: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    start = tl.program_id(1) * BLOCK_K
    column = start + tl.arange(0, BLOCK_K)[None, :]
    mask = (row < rows)[:, None] & (column < WIDTH)
    value = tl.load(x + (row * X_STRIDE + X_START)[:, None] + column, mask, 0.0).to(tl.float32)
    round_blocks(
        *(value, row, rows, start, static_scale, codes, scales, block_scales),
        *(WIDTH, LENGTH, CODES, AS_FNUZ, LARGEST),
    )


@triton.jit
def round_blocks(
    value: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    static_scale: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    block_scales: tl.tensor,
    WIDTH: tl.constexpr,
    LENGTH: tl.constexpr,
    CODES: tl.constexpr,
    AS_FNUZ: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """Rounds and stores a tile of whole blocks, which begins at the column `start`.

    `static_scale` is NVFP4's global scale, which `scales` gets for each row. A scale that has no
    tensor to go to is multiplied into `codes`.
    """
    M: tl.constexpr = value.shape[0]
    K: tl.constexpr = value.shape[1]
    COUNT: tl.constexpr = (WIDTH + LENGTH - 1) // LENGTH
    is_live = (row < rows)[:, None]
    blocks = tl.reshape(value, (M, K // LENGTH, LENGTH))
    bits = tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2)
    amax = bits.to(tl.float32, bitcast=True)
    if CODES != "float4_e2m1fn_x2":
        own = dynamic_scale(amax, LARGEST, None)
        whole = own
    elif static_scale is None:  # NaN becomes infinity, whose exponent is e8m0's NaN
        power = (tl.minimum(bits, 0x7F800000) + 0x200000) & 0x7F800000
        own = tl.maximum(power.to(tl.float32, bitcast=True) * 0.25, 2.0**-100)
        whole = own
    else:
        outer = tl.load(static_scale + tl.zeros_like(bits))
        own = tl.div_rn(dynamic_scale(amax, LARGEST, None), outer)
        own = nearest_code(tl.where(own < 2.0**-9, 2.0**-9, own), "float8_e4m3fn")
        whole = own * outer
    blocks = nearest_code(
        tl.div_rn(blocks, tl.broadcast_to(whole[:, :, None], blocks.shape)), CODES
    )

    if scales is not None:
        tl.store(
            scales + row, tl.load(static_scale + tl.zeros_like(row)), (row < rows) & (start == 0)
        )
    if block_scales is None:
        blocks *= (whole if scales is None else own)[:, :, None]
    else:
        block = start // LENGTH + tl.arange(0, K // LENGTH)[None, :]
        at, mask = block_scales + row[:, None] * COUNT + block, is_live & (block < COUNT)
        if CODES == "float4_e2m1fn_x2" and static_scale is None:
            tl.store(at, (own.to(tl.int32, bitcast=True) >> 23).to(tl.uint8), mask)
        else:
            store_codes(at, own, mask, "float8_e4m3fn", False)

    if CODES == "float4_e2m1fn_x2" and block_scales is not None:
        low, high = tl.split(fp4_bits(tl.reshape(blocks, (M, K // 2, 2))))
        BYTES: tl.constexpr = (WIDTH + 1) // 2
        byte = start // 2 + tl.arange(0, K // 2)[None, :]
        tl.store(codes + row[:, None] * BYTES + byte, low | (high << 4), is_live & (byte < BYTES))
    else:
        column = start + tl.arange(0, K)[None, :]
        target, inside = codes + row[:, None] * WIDTH + column, is_live & (column < WIDTH)
        store_codes(target, tl.reshape(blocks, (M, K)), inside, CODES, AS_FNUZ)


@triton.jit
def fp4_bits(value: tl.tensor) -> tl.tensor:
    """From a code's value, by way of the f16 s000eem000000000."""
    half = (value * 2.0**-14).to(tl.float16).to(tl.int16, bitcast=True)
    return (((half >> 12) & 8) | ((half >> 9) & 7)).to(tl.uint8)
