"""Norms and the rounding of activations, which share a launch with the addition before them."""

from dataclasses import dataclass, field
from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.triton.chips import Tiles
from sharktank_like.ops.kernels.triton.launch import chip_of, count_tiles, launch, lengths, strided
from sharktank_like.ops.kernels.triton.programs import rowwise
from sharktank_like.ops.kernels.triton.tiles import power_of_two, row_tiles
from sharktank_like.ops.paging import Batch
from sharktank_like.types.dtypes import dtype_name, largest_code
from sharktank_like.types.quantizers import DynamicScaledQuantizer, Quantizer

_ROWS_PER_STEP = 1024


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
            outputs=("total", "y", "codes", "scales"),
            optional="y" if self.rounding else None,
        )


def rounded(
    x: Symbol, quantizer: Quantizer, amax: Symbol | None, dtype: torch.dtype
) -> tuple[Symbol, Symbol]:
    """The codes of `x`, as `dtype`, and each row's scale."""
    trace = x.trace
    codes, scales = trace.new(x.shape, dtype), trace.new((*x.shape[:-1], 1), torch.float32)
    arguments = _rounding(x, quantizer, amax, codes) | {"scales": scales}
    norm = trace.joinable(OpenNorm)
    is_free = norm and norm.y == x and norm.size == x.width and not norm.rounding
    if norm and is_free and "amax" not in arguments:
        norm.rounding = arguments
    else:
        _launch_quantize(x, arguments)
    return codes, scales


@ops.quantize.kernel("triton")
def quantize(trace: Trace, x: Symbol, quantizer: Quantizer, amax: Symbol | None) -> Symbol:
    values = trace.new(x.shape, torch.float32)
    _launch_quantize(x, _rounding(x, quantizer, amax, values))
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


def _rounding(
    x: Symbol, quantizer: Quantizer, amax: Symbol | None, codes: Symbol
) -> dict[str, Any]:
    arguments = {
        "codes": codes,
        "CODES": dtype_name(quantizer.dtype),
        "AS_FNUZ": codes.dtype == torch.float8_e4m3fnuz,
    }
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
    outputs = "codes", "scales"
    launch(x.trace, "quantize", rowwise.quantize_kernel, grid, tiles, arguments, outputs=outputs)
