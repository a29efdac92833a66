"""x86 instructions that LLVM does not choose by itself. Each records the feature that it needs."""

from sharktank_like.ops.emit.executables import Executable
from sharktank_like.ops.emit.mlir import Value, type_of

FEATURES = {
    "avx2.pmadd.ub.sw": "avx2",
    "avx2.pmadd.wd": "avx2",
    "avx2.pshuf.b": "avx2",
    "avx512.vpdpbusd.512": "avx512vnni",
    "avx512.vpermi2var.qi.512": "avx512vbmi",
    "vdpbf16ps": "avx512bf16",
}


def instruction(name: str, element: str, *operands: Value) -> Value:
    """Applies an instruction to each register's worth of the operands."""
    code, width = operands[0].code, 256 if FEATURES[name] == "avx2" else 512
    if operands[0].lanes * int(operands[0].element[1:]) > width:
        halves = zip(*(operand.halves() for operand in operands), strict=True)
        low, high = (instruction(name, element, *half) for half in halves)
        return low.joined(high)
    assert isinstance(code, Executable)
    code.trace.library.cpu_features.add(FEATURES[name])
    lanes, types = width // int(element[1:]), ", ".join(operand.type for operand in operands)
    names = ", ".join(map(str, operands))
    call = f'llvm.call_intrinsic "llvm.x86.{name}"({names})'
    if name == "vdpbf16ps":  # its intrinsic takes bfloat16, a type that IREE rewrites
        call = f'llvm.inline_asm "{name} $3, $2, $0", "=v,0,v,v" {names}'
    if name == "avx512.vpdpbusd.512":  # left free, LLVM loads all operands first, and spills them
        call = f'llvm.inline_asm has_side_effects "vpdpbusd $3, $2, $0", "=v,0,v,v" {names}'
    return code.op(f"{call} : ({types}) -> {type_of(element, lanes)}", element, lanes)
