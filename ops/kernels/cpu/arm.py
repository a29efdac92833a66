"""Arm's dot-product instruction, which LLVM does not choose by itself."""

import re

from sharktank_like.ops.emit.executables import Executable
from sharktank_like.ops.emit.mlir import Code, Value

DOT_PRODUCT = "dotprod"

_CALL = 'llvm.call_intrinsic "llvm.aarch64.neon.sdot"'
_LANES = 4


def add_dots(sums: Value, a: Value, b: Value) -> Value:
    """Adds to each i32 the products of four signed bytes of `a` and of `b`."""
    if sums.lanes > _LANES:
        low, high = map(add_dots, sums.halves(), a.halves(), b.halves())
        return low.joined(high)
    assert isinstance(sums.code, Executable)
    sums.code.trace.library.cpu_features.add(DOT_PRODUCT)
    types = f"({sums.type}, {a.type}, {b.type}) -> {sums.type}"
    return sums.code.op(f"{_CALL}({sums}, {a}, {b}) : {types}", "i32", _LANES)


def spelled_out(mlir: str) -> str:
    """With plain arithmetic in the instruction's place, for another processor."""

    def plain(call: re.Match[str]) -> str:
        code = Code(f"{call[1]}_")
        a, b = (Value(code, name, "i8", 4 * _LANES).to("i32") for name in (call[3], call[4]))
        products = a * b
        *parts, last = (products.shuffled(products, range(n, 4 * _LANES, 4)) for n in range(4))
        total = sum(parts, Value(code, call[2], "i32", _LANES))
        return "\n".join([*code.lines, f"%{call[1]} = arith.addi {total}, {last} : {total.type}"])

    return re.sub(rf"%(\w+) = {_CALL}\((%\w+), (%\w+), (%\w+)\).*", plain, mlir)
