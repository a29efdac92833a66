"""Kernels for CPUs, in MLIR's vector dialect. Importing this package registers them.

IREE hands such code to LLVM almost as it is. Its own lowering of linalg is 7 to 30 times slower
on quantized weights.
"""

from sharktank_like.ops.kernels.cpu import (
    attention,
    linear,
    positions,
    recurrent,
    routing,
    tokenwise,
    unpaged,
)

__all__ = ["attention", "linear", "positions", "recurrent", "routing", "tokenwise", "unpaged"]
