"""`head_linear`, as a product of experts in which each head chooses its own."""

from collections.abc import Callable, Sequence

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Size
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.types.tensors import InferenceTensor


def register_head_linear(backend: str, columns: Callable[[Trace, Sequence[Size]], Symbol]) -> None:
    """`columns` gives an int64 tensor in which each element is its column's number."""

    @ops.head_linear.kernel(backend)
    def head_linear(trace: Trace, x: Symbol, weight: InferenceTensor) -> Symbol:
        rows, (heads, outputs, inputs) = x.shape[:-1], weight.shape
        key = ("heads", heads, *map(str, rows))
        if key not in trace.memo:
            trace.memo[key] = columns(trace, (*rows, heads))
        by_head = trace.reshape(x, (*rows, heads, inputs))
        (y,) = trace.apply(ops.expert_linear, by_head, trace.memo[key], [weight])
        return trace.reshape(y, (*rows, heads * outputs))
