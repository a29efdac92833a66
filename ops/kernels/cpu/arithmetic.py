"""The innermost part of a product: how it reads weights and inputs, and what it does with them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from sharktank_like.ops.emit.mlir import Size, Value, Variable
from sharktank_like.ops.emit.tracing import Symbol
from sharktank_like.ops.kernels.cpu.dispatch import CpuDispatch, per_row
from sharktank_like.ops.kernels.cpu.panels import QUAD, FloatPanels, Panels, Strip
from sharktank_like.ops.kernels.cpu.processors import register_tile
from sharktank_like.ops.kernels.shared.channels import PANEL, round_up

Fields = Callable[[int], Value]
"""Gives, by its number, a vector of a step's decoded weights, with 32 bits for each channel."""
Sums = dict[Value, Variable]
"""Each row's running sum, by the row's `InputOrder.origin`."""


@dataclass(frozen=True)
class InputOrder:
    """A product's copy of its input is [slabs][rows][columns], which it reads front to back."""

    x: Symbol
    columns: int
    spare_rows: int
    """The last tile reads past the last row, and drops what comes of that."""

    def new(self, dtype: torch.dtype, columns_per_element: int = 1) -> Symbol:
        width = round_up(self.x.width, self.columns) // columns_per_element
        return self.x.trace.new((self.x.count_rows() + self.spare_rows, width), dtype)

    def origin(self, code: CpuDispatch, row: Size, column: Size) -> Value:
        """Add any column of the same slab to this, and you have its place."""
        later_rows = code.size(self.x.count_rows()) - 1
        return code.index((column // self.columns * later_rows + row) * self.columns)


class Arithmetic(ABC):
    """Goes through a panel in steps. Reading a step and using it are apart, so that a product
    with many rows can decode the weights once and use them often."""

    panels: Panels
    columns_per_step: int
    fields_per_step: int
    most_rows: int
    """How many rows' sums fit the registers."""
    decodes: bool = True
    """False if the fields are stored as they are used."""

    @abstractmethod
    def take_input(self, order: InputOrder) -> None:
        """Makes the copy that `add` reads."""

    @abstractmethod
    def steps(self, strip: Strip, start: Size, stop: Size) -> Iterator[tuple[Value, Fields]]:
        """Loops over some columns, and gives each step's first column and its weights."""

    @abstractmethod
    def add(self, code: CpuDispatch, k: Value, fields: Fields, sums: Sums) -> None:
        """Adds one step's products to each row's sum."""

    def result(self, code: CpuDispatch, row: Size, total: Value) -> Value:
        """What a row's finished sum stands for."""
        return total


class FloatArithmetic(Arithmetic):
    columns_per_step = fields_per_step = QUAD

    def __init__(self, panels: FloatPanels) -> None:
        self.panels: FloatPanels = panels
        _, self.most_rows = register_tile(panels.codes.trace.target)
        self.decodes = panels.codes.dtype != torch.float32

    def take_input(self, order: InputOrder) -> None:
        x, self._copy = order.x, order.new(torch.float32)
        with per_row(x.trace, "reorder", x) as (code, row):
            for k, lanes in code.chunks(x.width, PANEL):
                values = code.read(x).row(row).load(k, lanes)
                code.write(self._copy).store(order.origin(code, row, k) + k, values)

    def steps(self, strip: Strip, start: Size, stop: Size) -> Iterator[tuple[Value, Fields]]:
        return self.panels.quads(strip, start, stop)

    def add(self, code: CpuDispatch, k: Value, fields: Fields, sums: Sums) -> None:
        for column in range(QUAD):
            weights = fields(column)
            for origin, total in sums.items():
                total.set(weights.fma(code.read(self._copy).load(origin + k + column), total))
