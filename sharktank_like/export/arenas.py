"""A block's parameters, laid end to end in one flat tensor for each type.

IREE's time to compile grows with the square of a module's globals, and the largest models would
have ten thousand. It turns the slices into offsets, so no weight is copied.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch

from sharktank_like.ops.emit.tracing import Recipe, Symbol, Trace
from sharktank_like.ops.kernels.shared.channels import round_up
from sharktank_like.types.planes import Plane

_ALIGNMENT = 256  # bytes, as a GPU aligns an allocation


class Arenas:
    """For one rank. They serve every block that is built alike."""

    def __init__(self, parameters: Mapping[Recipe, Symbol]) -> None:
        self.sizes: dict[torch.dtype, int] = {}
        self.places: dict[Recipe, tuple[torch.dtype, range]] = {}
        for recipe, like in parameters.items():
            start = round_up(self.sizes.get(like.dtype, 0), _ALIGNMENT // like.dtype.itemsize)
            stop = start + math.prod(size for size in like.shape if isinstance(size, int))
            self.sizes[like.dtype], self.places[recipe] = stop, (like.dtype, range(start, stop))

    def plane(self, dtype: torch.dtype, pack: Callable[[Recipe], Plane]) -> Plane:
        parts = {span: pack(r) for r, (own, span) in self.places.items() if own == dtype}
        size = self.sizes[dtype]
        return Plane((size,), dtype, functools.partial(_joined, parts, size, dtype))

    def unpack(
        self, trace: Trace, parameters: Mapping[Recipe, Symbol], stored: Sequence[Symbol]
    ) -> list[Symbol]:
        """`stored` has the arenas, and then the parameters that are in none."""
        flat, loose = dict(zip(self.sizes, stored, strict=False)), iter(stored[len(self.sizes) :])
        return [
            self._take(trace, flat[x.dtype], recipe, x) if recipe in self.places else next(loose)
            for recipe, x in parameters.items()
        ]

    def _take(self, trace: Trace, arena: Symbol, recipe: Recipe, like: Symbol) -> Symbol:
        (_, span), whole = self.places[recipe], arena.buffer
        flat, shaped = trace.new((len(span),), like.dtype), trace.new(like.shape, like.dtype)
        start, length = trace.index(span.start), trace.index(len(span))
        trace.lines += [
            f"{flat.buffer} = flow.tensor.slice {whole}[{start} for {length}] "
            f": {whole.type} -> {flat.buffer.type}",
            f"{shaped.buffer} = flow.tensor.reshape {flat.buffer} "
            f": {flat.buffer.type} -> {shaped.buffer.type}",
        ]
        return shaped


def _joined(parts: Mapping[range, Plane], size: int, dtype: torch.dtype) -> torch.Tensor:
    arena = torch.zeros(size, dtype=dtype)
    for span, plane in parts.items():
        arena[span.start : span.stop] = plane.load().flatten()
    return arena
