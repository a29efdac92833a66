"""Names x86 instructions that LLVM does not choose by itself.

`export/compiler.py` lists them, to refuse a processor that lacks one.
"""

from sharktank_like.ops.emit.mlir import Value, type_of


def intrinsic(name: str, element: str, *operands: Value) -> Value:
    """Applies an instruction to each register's worth of the operands."""
    width = 512 if name.startswith("avx512") else 256
    if operands[0].lanes * int(operands[0].element[1:]) > width:
        halves = zip(*(operand.halves() for operand in operands), strict=True)
        low, high = (intrinsic(name, element, *half) for half in halves)
        return low.joined(high)
    lanes, types = width // int(element[1:]), ", ".join(operand.type for operand in operands)
    call = f'llvm.call_intrinsic "llvm.x86.{name}"({", ".join(map(str, operands))})'
    return operands[0].code.op(f"{call} : ({types}) -> {type_of(element, lanes)}", element, lanes)
