"""Loads and stores that convert between a tensor's stored type and f32."""

from dataclasses import dataclass, replace

import torch

from sharktank_like.ops.emit.mlir import Code, Size, Value, type_of
from sharktank_like.ops.kernels.shared.elements import from_stored, stored_type, to_stored

CACHE_LINE = 64
INTO_L2, READ_ONCE = 2, 0
"""For a prefetch. L2 can wait for more lines at once than L1. What is read once passes it by."""


@dataclass(frozen=True)
class Memory:
    """A pointer into a binding or the stack. Indices count elements; 0 lanes means a scalar."""

    code: Code
    name: str
    type: str
    dtype: torch.dtype
    row_stride: Size = 0
    offset: Size = 0

    def __add__(self, elements: Size) -> "Memory":
        return replace(self, offset=self.offset + elements)

    def row(self, row: Size) -> "Memory":
        return self + row * self.row_stride

    def load(self, index: Size = 0, lanes: int = 0) -> Value:
        """Floats and codes come back as f32, and int64 as an index."""
        return from_stored(self.load_raw(index, lanes), self.dtype)

    def store(self, index: Size, value: Value) -> None:
        self.store_raw(index, to_stored(value, self.dtype))

    def scatter(self, index: Size, stride: int, value: Value) -> None:
        raw = to_stored(value, self.dtype)
        for lane in range(raw.lanes):
            text = f"vector.extract {raw}[{lane}] : {raw.element} from {raw.type}"
            self.store_raw(index + lane * stride, self.code.op(text, raw.element))

    def load_raw(self, index: Size = 0, lanes: int = 0) -> Value:
        element = stored_type(self.dtype)
        if lanes:
            text = f"vector.load {self._place(index)} : {self.type}, {type_of(element, lanes)}"
            return self.code.op(text, element, lanes)
        return self.code.op(f"memref.load {self._place(index)} : {self.type}", element)

    def store_raw(self, index: Size, value: Value) -> None:
        op, suffix = ("vector.store", f", {value.type}") if value.lanes else ("memref.store", "")
        self.code.lines.append(f"{op} {value}, {self._place(index)} : {self.type}{suffix}")

    def update(self, kind: str, index: Size, value: Value) -> Value:
        """Atomically, as `addi` or `ori`. Returns what was there."""
        operands = f"{value}, {self._place(index)} : ({value.type}, {self.type})"
        return self.code.op(f"memref.atomic_rmw {kind} {operands} -> {value.type}", value.element)

    def prefetch(self, index: Size, locality: int = INTO_L2) -> None:
        hints = f"read, locality<{locality}>, data"
        self.code.lines.append(f"memref.prefetch {self._place(index)}, {hints} : {self.type}")

    def _place(self, index: Size) -> str:
        return f"{self.name}[{self.code.index(self.offset + index)}]"
