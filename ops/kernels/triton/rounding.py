"""Norms and the rounding of activations, which share a launch with the addition before them."""

from dataclasses import dataclass, field
from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.triton.chips import Tiles
from sharktank_like.ops.kernels.triton.launch import chip_of, count_tiles, launch, lengths, strided
from sharktank_like.ops.kernels.triton.programs import blocks, rowwise
from sharktank_like.ops.kernels.triton.tiles import power_of_two, row_tiles
from sharktank_like.ops.paging import Batch
from sharktank_like.types.dtypes import dtype_name, largest_code
from sharktank_like.types.quantizers import (
    BlockQuantizer,
    DynamicScaledQuantizer,
    FP4Quantizer,
    NVFP4Quantizer,
    Quantizer,
)

_ROWS_PER_STEP = 1024
_COLUMNS_OF_BLOCKS = 1024
_ROUNDED = ("codes", "scales", "block_scales")


@dataclass
class OpenNorm:
    """An open launch, whose result the next product may have rounded as well."""

    y: Symbol
    size: int
    arguments: dict[str, Any]
    rounding: dict[str, Any] = field(default_factory=dict)

    def close(self) -> None:
        trace, heads, fixed = self.y.trace, self.y.width // self.size, self.y.fixed_rows
        rows = trace.product(self.y.count_rows(), heads)
        known_rows = None if fixed is None else fixed * heads
        tiles = row_tiles(chip_of(trace), known_rows, self.size, power_of_two(self.size))
        name = "add_norm" if "addend" in self.arguments else "norm"
        shape = {"rows": rows, "HEADS": heads, "SIZE": self.size}
        launch(
            trace,
            f"{name}_quantize" if self.rounding else name,
            rowwise.norm_kernel,
            [count_tiles(rows, tiles.m)],
            tiles,
            self.arguments | self.rounding | shape | {"y": self.y},
            outputs=("total", "y", *_ROUNDED),
            optional="y" if self.rounding else None,
        )


def rounded(
    x: Symbol, quantizer: Quantizer, amax: Symbol | None, dtype: torch.dtype
) -> tuple[Symbol, Symbol]:
    """The codes of `x`, as `dtype`, and each row's scale."""
    trace = x.trace
    codes, scales = trace.new(x.shape, dtype), trace.new((*x.shape[:-1], 1), torch.float32)
    arguments = _rounding(x, quantizer, amax, codes) | {"scales": scales}
    if (norm := _free_norm(x)) and "amax" not in arguments:
        norm.rounding = arguments
    else:
        _launch_quantize(x, arguments)
    return codes, scales


def fits_tiles(quantizer: Quantizer) -> bool:
    """Any other blocks are left to the portable kernel."""
    return not isinstance(quantizer, BlockQuantizer) or _COLUMNS_OF_BLOCKS % quantizer.length == 0


def rounded_in_blocks(
    x: Symbol, quantizer: BlockQuantizer, dtype: torch.dtype
) -> tuple[Symbol, Symbol | None, Symbol | None]:
    """The codes of `x` as `dtype`, each row's scale, and each block's.

    As uint8, 4-bit codes are packed. As floats they include their block's scale, which even 16 bits
    hold exactly.
    """
    trace, rows, is_packed = x.trace, x.shape[:-1], dtype == torch.uint8
    codes = trace.new((*rows, (x.width + 1) // 2 if is_packed else x.width), dtype)
    scales = block_scales = None
    if isinstance(quantizer, NVFP4Quantizer):
        scales = trace.new((*rows, 1), torch.float32)
    if is_packed or not isinstance(quantizer, FP4Quantizer):
        scale_type = quantizer.scale_dtype if isinstance(quantizer, FP4Quantizer) else torch.float32
        block_scales = trace.new((*rows, quantizer.block_count(x.width)), scale_type)
    arguments = _rounding(x, quantizer, None, codes)
    arguments |= {"scales": scales, "block_scales": block_scales}
    if (norm := _free_norm(x)) and x.width >= quantizer.length:
        norm.rounding = arguments
    else:
        _launch_quantize_blocks(x, arguments)
    return codes, scales, block_scales


@ops.quantize.kernel("triton", accepts=lambda target, quantizer, **_: fits_tiles(quantizer))
def quantize(trace: Trace, x: Symbol, quantizer: Quantizer, amax: Symbol | None) -> Symbol:
    values = trace.new(x.shape, torch.float32)
    start = _launch_quantize_blocks if isinstance(quantizer, BlockQuantizer) else _launch_quantize
    start(x, _rounding(x, quantizer, amax, values))
    return values


@ops.token_amax.kernel("triton")
def token_amax(trace: Trace, x: Symbol) -> Symbol:
    y, rows = trace.new((*x.shape[:-1], 1), torch.float32), x.count_rows()
    tiles = row_tiles(chip_of(trace), x.fixed_rows, x.width)
    arguments = strided("x", x) | {"y": y, "rows": rows, "WIDTH": x.width}
    grid = [count_tiles(rows, tiles.m)]
    launch(trace, "token_amax", rowwise.token_amax_kernel, grid, tiles, arguments)
    return y


@ops.amax.kernel("triton")
def amax(trace: Trace, x: Symbol, batch: Batch | None) -> Symbol:
    y, per_row = trace.new((1,), torch.float32), trace.apply(ops.token_amax, x)
    arguments = {"per_row": per_row, "y": y, "rows": x.count_rows()}
    if batch is not None:
        arguments |= lengths(batch, x) | {"ROWS_PER_TOKEN": trace.product(*x.shape[2:-1])}
    launch(trace, "amax", rowwise.amax_kernel, [1], Tiles(_ROWS_PER_STEP, 1, 1), arguments)
    return y


def _free_norm(x: Symbol) -> OpenNorm | None:
    """The launch that makes `x`, if it can round it as well."""
    norm = x.trace.joinable(OpenNorm)
    return norm if norm and norm.y == x and norm.size == x.width and not norm.rounding else None


def _rounding(
    x: Symbol, quantizer: Quantizer, amax: Symbol | None, codes: Symbol
) -> dict[str, Any]:
    arguments = {
        "codes": codes,
        "CODES": dtype_name(quantizer.dtype),
        "AS_FNUZ": codes.dtype == torch.float8_e4m3fnuz,
    }
    if isinstance(quantizer, BlockQuantizer):
        arguments |= {"LENGTH": quantizer.length, "LARGEST": largest_code(quantizer.dtype)}
        if not quantizer.planes:
            return arguments
    if not isinstance(quantizer, DynamicScaledQuantizer):
        return arguments | {"static_scale": x.trace.scale_parameter(quantizer)}
    if amax is not None:
        arguments |= {"amax": amax, "AMAX_STRIDE": int(amax.fixed_rows != 1)}
    return arguments | {"LARGEST": largest_code(quantizer.dtype), "BOUND": quantizer.amax_bound}


def _launch_quantize(x: Symbol, arguments: dict[str, Any]) -> None:
    """A few rows are shared out by columns as well, and each workgroup finds the scale anew."""
    chip, rows = chip_of(x.trace), x.count_rows()
    tiles = row_tiles(chip, x.fixed_rows, x.width)
    is_few = x.fixed_rows is not None and x.fixed_rows < chip.processors
    grid = [count_tiles(rows, tiles.m), count_tiles(x.width, tiles.k) if is_few else 1]
    arguments = strided("x", x) | arguments | {"rows": rows, "WIDTH": x.width}
    launch(x.trace, "quantize", rowwise.quantize_kernel, grid, tiles, arguments, outputs=_ROUNDED)


def _launch_quantize_blocks(x: Symbol, arguments: dict[str, Any]) -> None:
    rows, columns = x.count_rows(), max(x.width, arguments["LENGTH"])
    tiles = row_tiles(chip_of(x.trace), x.fixed_rows, columns, _COLUMNS_OF_BLOCKS)
    grid = [count_tiles(rows, tiles.m), count_tiles(x.width, tiles.k)]
    arguments = strided("x", x) | arguments | {"rows": rows, "WIDTH": x.width}
    program = blocks.quantize_blocks_kernel
    launch(x.trace, "quantize", program, grid, tiles, arguments, outputs=_ROUNDED)
