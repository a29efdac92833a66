"""Kernels for GPUs, in linalg, which IREE maps to threads and matrix instructions.

We form each dispatch ourselves, so that an entry and its probe run the same machine code. That code
also compiles for a CPU, which is how it is checked where there is no GPU. Importing this package
registers the kernels.
"""

from sharktank_like.ops.kernels.gpu import (
    attention,
    linear,
    recurrent,
    routing,
    row_sums,
    tokenwise,
)

__all__ = ["attention", "linear", "recurrent", "routing", "row_sums", "tokenwise"]
