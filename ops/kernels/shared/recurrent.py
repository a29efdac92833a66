"""The parameters of the recurrent kernels."""

import torch

from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor


def taps_by_age(trace: Trace, weight: InferenceTensor) -> Symbol:
    """A convolution's weight as [how many tokens back][channel]."""

    def pack(leaf: InferenceTensor) -> Plane:
        return Plane(
            leaf.shape[::-1], torch.float32, lambda: leaf.dequantize().T.flip(0).contiguous()
        )

    return trace.parameter("by_age", pack, weight)
