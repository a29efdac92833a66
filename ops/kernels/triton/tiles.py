"""Fits a chip's tiles to a shape."""

from sharktank_like.ops.kernels.triton.chips import Chip, Tiles

_LEAST_ROWS, LEAST_DEPTH = 16, 32  # of a matrix instruction
_FULL = 0.8  # the share of a chip's processors that counts as filling it
_STREAMING_THREADS, _STREAMED_WEIGHTS = 128, 16384  # the second is for each step
_WAVES = 3  # workgroups to a processor, which hide one another's waits for memory
_MOST_SPLITS = 64
_ELEMENTS = 4096


def power_of_two(size: int) -> int:
    """The least that holds `size`."""
    return 1 << max(0, size - 1).bit_length()


def streaming_tiles(chip: Chip, rows: int, channels: int, depth: int, unit: int) -> Tiles:
    """For one row at a time. A thread keeps a sum for each `unit` of weights that it holds.

    Where a tile is as wide as one load by each thread, no thread waits for another in the loop.
    """
    weights = min(_STREAMED_WEIGHTS, 16 * _STREAMING_THREADS * unit)
    k = min(max(LEAST_DEPTH, power_of_two(depth)), _STREAMING_THREADS * unit)
    n = min(weights // k, power_of_two(channels))
    while n > 4 and depth > k and rows * channels < n * _WAVES * chip.processors:
        n //= 2
    return Tiles(1, n, k, warps=_STREAMING_THREADS // chip.lanes)


def matrix_tiles(
    chip: Chip,
    rows: int,
    stacks: int,
    channels: int,
    depth: int,
    itemsize: int,
    is_decoded: bool,
    step: int = 0,
) -> Tiles:
    """For `rows` rows on each of `stacks` matrices, with operands of `itemsize` bytes.

    With `step`, at most that many columns are summed at a time, and then scaled and added.
    """
    choices = chip.decoded if is_decoded else chip.prefill
    if itemsize == 4:  # no matrix instructions take f32, so sums and operands crowd the registers
        choices = (Tiles(32, 32, 128, 4, 2),)
    elif rows <= chip.batch.m:
        choices = (chip.batch._replace(k=min(256, chip.batch.k)) if is_decoded else chip.batch,)

    if stacks > 1:  # an expert's rows are gathered, and each one's address takes registers
        choices = tuple(t._replace(m=min(t.m, 64), n=min(t.n, 128)) for t in choices)

    if step:  # a step's sums and each row's scale take registers too
        choices = tuple(t._replace(m=min(t.m, chip.stepped_rows)) for t in choices)

    def fills(tiles: Tiles) -> bool:
        return stacks * -(-rows // tiles.m) * -(-channels // tiles.n) >= _FULL * chip.processors

    # The sums pass through shared memory on their way out.
    choices = tuple(tiles for tiles in choices if tiles.m * tiles.n * 4 <= chip.shared_bytes)
    tiles = next(filter(fills, choices), choices[-1])
    return tiles._replace(
        m=min(tiles.m, max(_LEAST_ROWS, power_of_two(rows))),
        k=max(LEAST_DEPTH, min(tiles.k // itemsize, power_of_two(depth), step or tiles.k)),
    )


def fp4_tiles(chip: Chip, rows: int, stacks: int) -> Tiles:
    """For 4-bit matrix instructions. They take no fewer channels or columns, so only rows fit."""
    tiles = chip.fp4_tiles
    most = min(tiles.m, 64) if stacks > 1 else tiles.m
    return tiles._replace(m=min(most, max(2 * _LEAST_ROWS, power_of_two(rows))), k=2 * tiles.k)


def attention_tiles(chip: Chip, rows: int, head_dim: int, itemsize: int) -> Tiles:
    """The table is for heads of 256 bytes. Larger ones get fewer rows and keys."""
    dim, tiles = max(_LEAST_ROWS, power_of_two(head_dim)), chip.attention
    excess = max(1, dim * itemsize // 256) * (4 if itemsize == 4 else 1)
    m = max(_LEAST_ROWS, min(tiles.m // excess, power_of_two(rows)))
    is_large = m * dim >= tiles.m * 128 or itemsize == 4
    warps = tiles.warps if is_large else min(4, tiles.warps)
    return Tiles(m, max(_LEAST_ROWS, tiles.n // excess), dim, warps, tiles.stages)


def key_splits(chip: Chip, workgroups: int) -> int:
    """Among how many the keys are shared, so that these workgroups come to fill the chip."""
    return min(_MOST_SPLITS, power_of_two(-(-3 * chip.processors // (2 * workgroups))))


def row_tiles(chip: Chip, rows: int | None, width: int, most_columns: int = _ELEMENTS) -> Tiles:
    """For kernels that only pass over activations. Narrow rows go several to a tile."""
    k = min(power_of_two(width), most_columns)
    m = min(max(1, _ELEMENTS // k), power_of_two(rows or _ELEMENTS), 64)
    threads = min(1024 if m * k > 2 * _ELEMENTS else 512, max(128, m * k // 8))
    return Tiles(m, 0, k, threads // chip.lanes)
