"""The kernels that differ between the backends only in how they loop over elements."""

from collections.abc import Callable

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.shared.formulas import ACTIVATIONS
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.types.tensors import InferenceTensor


def register_elementwise(backend: str, elementwise: Callable[..., Symbol]) -> None:
    """`elementwise` takes a name, a function of f32 values, the result's type and the inputs.

    An input with one axis serves every row.
    """

    @ops.convert.kernel(backend)
    def convert(trace: Trace, x: Symbol, dtype: torch.dtype) -> Symbol:
        return x if x.dtype == dtype else elementwise("convert", lambda v: v, dtype, x)

    @ops.add.kernel(backend)
    def add(trace: Trace, x: Symbol, y: Symbol) -> Symbol:
        return elementwise("add", lambda a, b: a + b, x.dtype, x, y)

    @ops.maximum.kernel(backend)
    def maximum(trace: Trace, x: Symbol, y: Symbol) -> Symbol:
        def larger(a: Value, b: Value) -> Value:
            return b.equals(b).select(a.at_least(b), b)  # a NaN on either side stays

        return elementwise("maximum", larger, x.dtype, x, y)

    @ops.activate.kernel(backend)
    def activate(trace: Trace, x: Symbol, up: Symbol | None, activation: Activation) -> Symbol:
        function = ACTIVATIONS[activation]
        if up is None:
            return elementwise(activation, function, x.dtype, x)
        return elementwise(activation, lambda a, b: function(a) * b, x.dtype, x, up)

    @ops.scale_channels.kernel(backend)
    def scale_channels(trace: Trace, x: Symbol, factors: InferenceTensor) -> Symbol:
        return elementwise("scale", lambda a, b: a * b, x.dtype, x, trace.f32_parameter(factors))
