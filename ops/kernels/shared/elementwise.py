"""The kernels that differ between the backends only in how they loop over elements."""

from collections.abc import Callable

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.shared.formulas import ACTIVATIONS, sigmoid, soft_cap
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.types.tensors import InferenceTensor


def register_elementwise(backend: str, elementwise: Callable[..., Symbol]) -> None:
    """`elementwise` takes a name, a function of f32 values, the result's type and the inputs.

    An input with one axis serves every row, and one of width 1 every column.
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

    @ops.scale.kernel(backend)
    def scale(trace: Trace, x: Symbol, factor: float, cap: float | None) -> Symbol:
        return elementwise("scale", lambda v: soft_cap(v * factor, cap), x.dtype, x)

    @ops.gate.kernel(backend)
    def gate(trace: Trace, x: Symbol, logits: Symbol) -> Symbol:
        return elementwise("gate", lambda a, b: a * sigmoid(b), x.dtype, x, logits)

    @ops.clamped_swiglu.kernel(backend)
    def swiglu(trace: Trace, x: Symbol, up: Symbol, steepness: float, limit: float) -> Symbol:
        def formula(a: Value, b: Value) -> Value:
            a = a.at_most(limit)
            return a * sigmoid(a * steepness) * (b.at_most(limit).at_least(-limit) + 1)

        return elementwise("swiglu", formula, x.dtype, x, up)

    @ops.normalize.kernel(backend)
    def normalize(
        trace: Trace, x: Symbol, squares: Symbol, weight: InferenceTensor, epsilon: float
    ) -> Symbol:
        def formula(value: Value, square: Value, factor: Value) -> Value:
            return value / (square + epsilon).math("sqrt") * factor

        return elementwise("normalize", formula, x.dtype, x, squares, trace.f32_parameter(weight))

    @ops.biased_scores.kernel(backend)
    def biased_scores(trace: Trace, logits: Symbol, bias: InferenceTensor) -> Symbol:
        biases = trace.f32_parameter(bias)
        return elementwise("scores", lambda a, b: sigmoid(a) + b, torch.float32, logits, biases)
