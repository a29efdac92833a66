"""`head_linear`, as a product of experts in which each head chooses its own."""

from collections.abc import Callable, Sequence

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Size
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.types.tensors import InferenceTensor


def register_head_linear(backend: str, columns: Callable[[Symbol, Sequence[Size]], Symbol]) -> None:
    """`columns` gives an int64 tensor in which each element is its column's number.

    It must bind the tensor that it is given, or IREE would try to run it while compiling.
    """

    @ops.head_linear.kernel(backend)
    def head_linear(trace: Trace, x: Symbol, weight: InferenceTensor) -> Symbol:
        rows, (heads, outputs, inputs) = x.shape[:-1], weight.shape
        key = ("heads", heads, *map(str, rows))
        if key not in trace.memo:
            trace.memo[key] = columns(x, (*rows, heads))
        if x.columns:  # our own copy joins its neighbours' dispatch
            x = trace.apply(ops.scale, x, 1.0)
        by_head = trace.reshape(x, (*rows, heads, inputs))
        (y,) = trace.apply(ops.expert_linear, by_head, trace.memo[key], [weight])
        return trace.reshape(y, (*rows, heads * outputs))
