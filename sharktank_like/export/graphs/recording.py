"""While `torch.export` runs, our ops and the planes of a Theta become custom ops in its graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from sharktank_like import ops
from sharktank_like.export.graphs.constants import Constants
from sharktank_like.export.graphs.nodes import Call, Stored, as_list, expression_of
from sharktank_like.ops.checks import NoKernelError
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import ELEMENT_TYPES, KernelUse, Library, Symbol, Trace
from sharktank_like.ops.registry import Kernel, Op, Target, intercepting
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, Leaf
from sharktank_like.types.theta import Theta

_FROM_DEFINITION = Kernel.elsewhere(
    "from_definition", "no kernel takes this, so it is lowered from its torch definition, and slow"
)

Result = tuple[list[int | tuple[int, int]], torch.dtype]
"""A shape and a type. A pair stands for the size of one of the given tensors, along an axis."""


@dataclass(frozen=True)
class _Record:
    target: Call | Stored
    results: Sequence[Result]


_records: ContextVar[list[_Record]] = ContextVar("records")


@torch.library.custom_op("sharktank_like::recorded", mutates_args=())
def _recorded(tensors: list[torch.Tensor], number: int) -> list[torch.Tensor]:
    raise AssertionError("this op is only traced")


@_recorded.register_fake
def _fake_results(tensors: list[torch.Tensor], number: int) -> list[torch.Tensor]:
    return [
        torch.empty(
            [s if isinstance(s, int) else tensors[s[0]].shape[s[1]] for s in shape], dtype=t
        )
        for shape, t in _records.get()[number].results
    ]


RECORDED = torch.fx.has_side_effect(torch.ops.sharktank_like.recorded.default)


class Recorder:
    def __init__(self, target: Target, constants: Constants) -> None:
        self.target, self.constants = target, constants
        self.lowered: list[KernelUse] = []
        """The calls that no kernel takes."""
        self._records: list[_Record] = []
        self._originals: dict[Plane, Leaf] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _records.set(self._records)
        try:
            with intercepting(self._op):
                yield
        finally:
            _records.reset(token)

    def target_of(self, number: int) -> Call | Stored:
        return self._records[number].target

    def watch(self, theta: Theta, *, is_constant: bool) -> Theta:
        """The same tree, with planes that are read in the graph, and so stay as they are stored."""

        def watched(leaf: Leaf) -> Leaf:
            original, copy = (
                self.constants.add(leaf) if is_constant else leaf,
                leaf.named(leaf.name),
            )
            copy.planes = {key: self._watched(Stored(original, key)) for key in leaf.planes}
            return copy

        return theta.transform(watched)

    def effect(self, function: Callable[..., object], **arguments: Any) -> None:
        call, tensors = Call.of(function, arguments)
        self._add(_Record(call, []), tensors)

    def alike(
        self, function: Callable[..., Any], x: torch.Tensor, **arguments: Any
    ) -> torch.Tensor:
        """For a function whose result has the shape and type of `x`."""
        call, tensors = Call.of(function, {"x": x, **arguments})
        return self._add(_Record(call, [([(0, n) for n in range(x.dim())], x.dtype)]), tensors)[0]

    def _watched(self, stored: Stored) -> Plane:
        plane = stored.leaf.planes[stored.key]
        record = _Record(stored, [(list(plane.shape), plane.dtype)])
        watched = replace(plane, load=lambda: self._add(record, [])[0], guarded=True)
        self._originals[watched] = stored.leaf
        return watched

    def _original(self, leaf: Leaf) -> Leaf:
        originals = [self._originals.get(plane) for plane in leaf.planes.values()]
        if not any(originals):
            return self.constants.add(leaf)
        if originals[0] is None or not all(originals):
            raise NoKernelError(f"{leaf.name} is changed inside the layer")
        return originals[0]

    def _op(self, op: Op[..., Any], arguments: dict[str, Any]) -> Any:
        if op is ops.fused_linear and arguments["x"].dim():
            _fix_width(arguments["x"])
        try:
            call, tensors = Call.of(op, pytree.tree_map_only(Leaf, self._original, arguments))
            results, is_single = try_kernel(call, tensors, self.target)
        except NoKernelError as error:
            return self._lower(op, arguments, error)
        recorded = self._add(_Record(call, results), tensors)
        return recorded[0] if is_single else recorded or None

    def _lower(self, op: Op[..., Any], arguments: dict[str, Any], why: NoKernelError) -> Any:
        items = pytree.tree_leaves({k: v for k, v in arguments.items() if k != "biases"})
        weights = (f"{w.name}: {w.describe()}" for w in items if isinstance(w, InferenceTensor))
        self.lowered.append(KernelUse(op.name, _FROM_DEFINITION, tuple(weights)))
        try:
            return op.run(arguments)
        except (RuntimeError, TypeError) as error:
            raise why from error

    def _add(self, record: _Record, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        self._records.append(record)
        return _recorded(tensors, len(self._records) - 1)


def _fix_width(x: torch.Tensor) -> None:
    """As torch's own product would. Torch then knows whether the user allowed that."""
    int(x.shape[-1])
    if not isinstance(expression_of(x.shape[-1]), int):
        raise ValueError("a linear layer's input has a fixed width, which dynamic_shapes frees")


def try_kernel(
    call: Call, tensors: Sequence[torch.Tensor], target: Target
) -> tuple[list[Result], bool]:
    """Writes the call into a trace that is thrown away, to see that it can be, and what it gives.

    Also tells whether the op returns one tensor by itself.
    """
    trace, origins = Trace(Library(target)), dict[Size, tuple[int, int]]()

    def symbol(number: int, tensor: torch.Tensor) -> Symbol:
        if tensor.dtype not in ELEMENT_TYPES:
            raise NoKernelError(f"no kernel takes {tensor.dtype}")
        sizes = map(expression_of, tensor.shape)
        shape = [size if isinstance(size, int) else trace.index(0) for size in sizes]
        origins.update({s: (number, n) for n, s in enumerate(shape) if isinstance(s, Value)})
        return trace.new(shape, tensor.dtype)

    if any(isinstance(item, torch.SymInt | torch.SymFloat) for item in call.constants):
        raise NoKernelError(f"an argument of ops.{call.__name__} depends on a dynamic size")
    symbols = [symbol(*pair) for pair in enumerate(tensors)]
    with _disable_current_modes(), torch._C.DisableTorchFunction(), intercepting(None):
        returned = call.function(**call.arguments(symbols))
    results = [([origins.get(s, s) for s in y.shape], y.dtype) for y in as_list(returned)]
    return results, isinstance(returned, Symbol)
