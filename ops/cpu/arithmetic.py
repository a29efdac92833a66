"""The innermost part of a product: what it reads of the weights, and what it does with that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from sharktank_like.ops.cpu.dispatch import Dispatch, register_tile
from sharktank_like.ops.cpu.panels import Panels, Strip
from sharktank_like.ops.mlir import Size, Value, Variable
from sharktank_like.ops.tracing import Symbol

Fields = Callable[[int], Value]
"""Gives, by its number, a vector of a step's decoded weights, with 32 bits for each channel."""


class Arithmetic(ABC):
    """Goes through a panel in steps. Reading a step and using it are apart, so that a product
    with many rows can decode the weights once and use them often."""

    panels: Panels
    columns_per_step: int
    fields_per_step: int
    most_rows: int
    """How many rows' sums fit the registers."""

    @abstractmethod
    def steps(self, strip: Strip, start: Size, stop: Size) -> Iterator[tuple[Value, Fields]]:
        """Loops over some columns, and gives each step's first column and its weights."""

    @abstractmethod
    def add(
        self,
        code: Dispatch,
        k: Value,
        fields: Fields,
        rows: Sequence[Size],
        sums: Sequence[Variable],
    ) -> None:
        """Adds one step's products to each row's sum."""


class FloatArithmetic(Arithmetic):
    columns_per_step = fields_per_step = 1

    def __init__(self, panels: Panels, x: Symbol) -> None:
        self.panels, self._x = panels, x
        _, self.most_rows = register_tile(x.trace.target)

    def steps(self, strip: Strip, start: Size, stop: Size) -> Iterator[tuple[Value, Fields]]:
        for k, weights in self.panels.columns(strip, start, stop):
            yield k, [weights].__getitem__

    def add(
        self,
        code: Dispatch,
        k: Value,
        fields: Fields,
        rows: Sequence[Size],
        sums: Sequence[Variable],
    ) -> None:
        weights = fields(0)
        for row, total in zip(rows, sums, strict=True):
            total.set(weights.fma(code.read(self._x).row(row).load(k), total))
