"""Loads and stores that convert between a tensor's stored type and f32."""

from dataclasses import dataclass, replace

import torch

from sharktank_like.ops.mlir import Code, Size, Value, type_of
from sharktank_like.ops.tracing import ELEMENT_TYPES

SHRINKAGE = {torch.float8_e4m3fn: 256.0, torch.float8_e4m3fnuz: 128.0}
"""`load` gives these types' values divided by this. Callers fold it into a scale, at no cost."""


def stored_type(dtype: torch.dtype) -> str:
    return "i16" if dtype == torch.bfloat16 else ELEMENT_TYPES[dtype]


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
        return _widen(self.load_raw(index, lanes), self.dtype)

    def store(self, index: Size, value: Value) -> None:
        """For an 8-bit type, `value` must be that of a code already; see `nearest_code`."""
        self.store_raw(index, _narrow(value, self.dtype))

    def load_raw(self, index: Size = 0, lanes: int = 0) -> Value:
        element = stored_type(self.dtype)
        if lanes:
            text = f"vector.load {self._place(index)} : {self.type}, {type_of(element, lanes)}"
            return self.code.op(text, element, lanes)
        return self.code.op(f"memref.load {self._place(index)} : {self.type}", element)

    def store_raw(self, index: Size, value: Value) -> None:
        operands = f"{value}, {self._place(index)} : {self.type}"
        text = (
            f"vector.store {operands}, {value.type}" if value.lanes else f"memref.store {operands}"
        )
        self.code.lines.append(text)

    def prefetch(self, index: Size) -> None:
        place = self._place(index)
        self.code.lines.append(f"memref.prefetch {place}, read, locality<3>, data : {self.type}")

    def _place(self, index: Size) -> str:
        return f"{self.name}[{self.code.index(self.offset + index)}]"


def _widen(raw: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.int64:
        return raw.to("index")
    if dtype == torch.bfloat16:
        return (raw.to("i32", signed=False) << 16).view("f32")
    if dtype == torch.float8_e5m2:
        return (raw.to("i16") << 8).view("f16").to("f32")
    if dtype in SHRINKAGE:
        # seeeemmm becomes the f16 s0eeeemmm0000000. Going through f16 keeps subnormal codes,
        # which as f32 denormals IREE's workers would flush to zero.
        return ((raw.to("i16") << 7) & ~0x4000).view("f16").to("f32")
    return raw.to("f32", signed=dtype != torch.uint8)


def _narrow(value: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bfloat16:
        bits = value.view("i32")
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return value.equals(value).select(nearest_even, 0x7FC0).to("i16")
    if dtype == torch.float8_e5m2:
        return (value.to("f16").view("i16") >> 8).to("i8")
    if dtype in SHRINKAGE:
        half = (value / SHRINKAGE[dtype]).to("f16").view("i16")
        return (((half >> 8) & 0x80) | ((half >> 7) & 0x7F)).to("i8")
    return value.to(stored_type(dtype))
