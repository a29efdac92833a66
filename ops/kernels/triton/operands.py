"""What a product multiplies: its rounded input, in the form that the chip's instructions take."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.tracing import Symbol
from sharktank_like.ops.kernels.gpu.weights import is_grouped
from sharktank_like.ops.kernels.shared.channels import is_scaled_per_channel
from sharktank_like.ops.kernels.triton.chips import Chip
from sharktank_like.ops.kernels.triton.launch import chip_of
from sharktank_like.ops.kernels.triton.rounding import fits_tiles, rounded, rounded_in_blocks
from sharktank_like.ops.kernels.triton.tiles import LEAST_DEPTH
from sharktank_like.ops.kernels.triton.weights import shared_columns
from sharktank_like.types.layouts import ScaledLayout
from sharktank_like.types.quantizers import BlockQuantizer, FP4Quantizer, Quantizer
from sharktank_like.types.tensors import InferenceTensor


@dataclass(frozen=True)
class Operand:
    x: Symbol
    arguments: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    """If sums are scaled after each step of the loop, the most columns that a step may take."""


def multiplies_codes(chip: Chip, weight: InferenceTensor, quantizer: Quantizer | None) -> bool:
    """Whether matrix instructions take both sides' 8-bit codes as they are."""
    if quantizer is None or weight.dtype != quantizer.dtype or not _takes_steps(quantizer):
        return False
    if weight.dtype == torch.int8:
        return is_scaled_per_channel(weight)
    is_scaled = isinstance(getattr(weight, "layout", None), ScaledLayout)
    is_native = weight.dtype == torch.float8_e4m3fn and chip.fp8 is not None
    return is_scaled and is_native and shared_columns(weight) % LEAST_DEPTH == 0


def multiplies_fp4(chip: Chip, weight: InferenceTensor, quantizer: Quantizer | None) -> bool:
    """Whether they take both sides' 4-bit codes and block scales, which must line up."""
    return (
        isinstance(quantizer, FP4Quantizer)
        and quantizer.layout.kind in chip.fp4
        and getattr(weight, "layout", None) == quantizer.layout
        and shared_columns(weight) == quantizer.length
    )


def operand_for(
    x: Symbol,
    weight: InferenceTensor,
    quantizer: Quantizer | None,
    amax: Symbol | None,
    *,
    is_streamed: bool,
) -> Operand:
    trace, chip = x.trace, chip_of(x.trace)
    if quantizer is None:
        return Operand(x)
    if isinstance(quantizer, FP4Quantizer):
        is_packed = multiplies_fp4(chip, weight, quantizer) and not is_streamed
        codes, scales, blocks = rounded_in_blocks(
            x, quantizer, torch.uint8 if is_packed else x.dtype
        )
        form = "fp4" if is_packed else None
        return Operand(codes, {"x_scales": scales, "x_block_scales": blocks, "OPERANDS": form})
    if not _takes_steps(quantizer):
        return Operand(trace.apply(ops.convert, trace.apply(ops.quantize, x, quantizer), x.dtype))

    dtype, step, arguments = x.dtype, 0, dict[str, Any]()
    if multiplies_codes(chip, weight, quantizer):
        dtype = chip.fp8 if chip.fp8 and weight.dtype.is_floating_point else weight.dtype
        if dtype != quantizer.dtype:  # e4m3fn's bits, read as fnuz; a channel's scale allows for it
            arguments["X_FACTOR"] = 4 if is_grouped(weight) else 2
        if is_grouped(weight) and not is_streamed:
            step, arguments["OPERANDS"] = shared_columns(weight), "codes"
    if isinstance(quantizer, BlockQuantizer):
        codes, _, arguments["x_block_scales"] = rounded_in_blocks(x, quantizer, dtype)
        step, arguments["X_BLOCK"] = math.gcd(step, quantizer.length), quantizer.length
    else:
        codes, arguments["x_scales"] = rounded(x, quantizer, amax, dtype)
    return Operand(codes, arguments, step & -step)  # a tile's sizes are powers of two


def _takes_steps(quantizer: Quantizer) -> bool:
    """Whether an input's scale changes only between the steps of a product's loop."""
    if not isinstance(quantizer, BlockQuantizer):
        return True
    return fits_tiles(quantizer) and quantizer.length % LEAST_DEPTH == 0
