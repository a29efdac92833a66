"""Flash attention without a cache."""

from typing import Any

from sharktank_like import ops
from sharktank_like.bundle.manifest import TOKENS_PER_CALL
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.triton.launch import chip_of, count_tiles, launch, strided
from sharktank_like.ops.kernels.triton.programs.unpaged import attend_kernel
from sharktank_like.ops.kernels.triton.tiles import attention_tiles

_LARGEST_HEAD = 512  # for the shared memory of the smallest chip
_ROWS_PER_WARP = 16


@ops.attend.kernel("triton", accepts=lambda target, head_dim, **_: head_dim <= _LARGEST_HEAD)
def flash_attend(
    trace: Trace,
    q: Symbol,
    k: Symbol,
    v: Symbol,
    head_dim: int,
    scale: float,
    mask: Symbol | None,
    causal: bool,
) -> Symbol:
    (sequences, length, _), key_count, heads = q.shape, k.shape[1], q.width // head_dim
    rows = length if isinstance(length, int) else TOKENS_PER_CALL
    tiles = attention_tiles(chip_of(trace), rows, head_dim, q.dtype.itemsize)
    # A mask takes as many registers as the scores, so a warp gets one matrix instruction's rows.
    if mask is not None:
        tiles = tiles._replace(m=min(tiles.m, _ROWS_PER_WARP * tiles.warps))
    if q.dtype.itemsize == 4:  # with no matrix instructions, the operands fill the registers
        tiles = tiles._replace(stages=1)
    y = trace.new(q.shape, q.dtype)
    arguments = {
        "y": y,
        "length": length,
        "KEY_COUNT" if isinstance(key_count, int) else "key_count": key_count,
        "HEADS": heads,
        "GROUP": q.width // k.width,
        "DIM": head_dim,
        "SCALE": float(scale),
        "CAUSAL": bool(causal),
    }
    arguments |= strided("q", q) | strided("k", k) | strided("v", v) | _masking(mask)
    grid = [trace.product(sequences, heads, count_tiles(length, tiles.m))]
    launch(trace, "attend", attend_kernel, grid, tiles, arguments)
    return y


def _masking(mask: Symbol | None) -> dict[str, Any]:
    if mask is None:
        return {}
    arguments = strided("mask", mask)
    if not isinstance(mask.shape[-1], int):
        del arguments["MASK_STRIDE"]
    axes = zip(("SEQUENCES", "HEADS", "QUERIES"), mask.shape, strict=False)
    return arguments | {f"MASK_HAS_{name}": size != 1 for name, size in axes}
