"""The scale of a block of activations, as `BlockQuantizer` and its subclasses take it."""

from collections.abc import Callable

from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.shared.elements import binade, nearest_code
from sharktank_like.ops.kernels.shared.formulas import scale_from_amax
from sharktank_like.types.fp4 import LARGEST_FP4, MX_ROUNDING, NV_SCALE, SMALLEST_NV_SCALE
from sharktank_like.types.quantizers import (
    SMALLEST_SCALE,
    BlockQuantizer,
    MXFP4Quantizer,
    NVFP4Quantizer,
)


def block_scale(
    trace: Trace, quantizer: BlockQuantizer, amax: Value, read: Callable[[Symbol], Value]
) -> Value:
    """`read` gives the one number in a parameter."""
    if isinstance(quantizer, MXFP4Quantizer):
        return (binade((amax.view("i32") + MX_ROUNDING).view("f32")) / 4).at_least(SMALLEST_SCALE)
    if isinstance(quantizer, NVFP4Quantizer):
        global_scale = read(trace.scale_parameter(quantizer))
        own = (amax / LARGEST_FP4 / global_scale).at_least(SMALLEST_NV_SCALE)
        return nearest_code(own, NV_SCALE) * global_scale
    return scale_from_amax(amax, quantizer.dtype)
