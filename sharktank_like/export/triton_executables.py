"""The MLIR that defines a Triton kernel: with its object for a GPU, or as a stand-in for a CPU.

Each definition is one line, so that one kind can take the other's place. Launches stay as they are.
"""

import platform
from collections.abc import Mapping

from sharktank_like.ops.emit.specialization import Specialization

_OPENING = "hal.executable.source private"
_TARGETS = {"cuda": '"cuda", "cuda-nvptx-fb"', "hip": '"rocm", "rocm-hsaco-fb"'}
_CALLS = {
    "x86_64": (
        "mov %rsp, %rbx; sub $$128, %rsp; and $$-16, %rsp; mov $1, %rdi; call *$0; mov %rbx, %rsp",
        "{r12},{r13}",
        "rax rbx rcx rdx rsi rdi r8 r9 r10 r11",
    ),
    "aarch64": (
        "mov x0, $1; blr $0",
        "{x20},{x21}",
        " ".join(["lr", *(f"x{n}" for n in range(19))]),
    ),
}
"""IREE refuses a call through a pointer, so it is assembly, with its inputs and what it changes."""


def linked_executable(
    name: str, kernel: Specialization, driver: str, code: bytes, threads: int, shared_bytes: int
) -> str:
    data = f'data = dense<"0x{code.hex()}"> : vector<{len(code)}xi8>'
    objects = (
        f"<objects = <{{#hal.executable.target<{_TARGETS[driver]}> = "
        f'[#hal.executable.object<{{path = "{name}", {data}}}>]}}>>'
    )
    sizes = (
        f"<workgroup_size = [{threads} : index, 1 : index, 1 : index], "
        f"workgroup_local_memory = {shared_bytes}>"
    )
    return f"{_OPENING} @{name} {objects} {{ {_export(name, kernel)} {sizes} }}"


def with_stand_ins(mlir: str, kernels: Mapping[str, Specialization], callback: int) -> str:
    """The module with each kernel calling `callback`, the address of a C function of an i64 array.

    That holds the kernel's number, the grid, the tensors' addresses and the scalars.
    """
    first, *rest = (line for line in mlir.split("\n") if not line.startswith(_OPENING))
    stand_ins = [_stand_in(n, name, kernels[name], callback) for n, name in enumerate(kernels)]
    return "\n".join([first, *stand_ins, *rest])


def _layout(kernel: Specialization) -> str:
    bindings = ", ".join(f"#hal.pipeline.binding<storage_buffer, {f}>" for f in _flags(kernel))
    return (
        f"layout(#hal.pipeline.layout<constants = {kernel.scalar_count}, "
        f"bindings = [{bindings}], flags = Indirect>)"
    )


def _flags(kernel: Specialization) -> list[str]:
    return ['"ReadOnly|Indirect"' if p.role == "input" else "Indirect" for p in kernel.pointers]


def _export(name: str, kernel: Specialization) -> str:
    return (
        f"hal.executable.export public @{name} ordinal(0) {_layout(kernel)} "
        "count(%device: !hal.device, %x: index, %y: index, %z: index) -> (index, index, index) "
        "{ hal.return %x, %y, %z : index, index, index }"
    )


def _stand_in(number: int, name: str, kernel: Specialization, callback: int) -> str:
    """The first workgroup hands the whole launch over."""
    layout, (call, inputs, changed) = _layout(kernel), _CALLS[platform.machine()]
    registers = ",".join([inputs, *(f"~{{{name}}}" for name in ["memory", *changed.split()])])
    lines = [f"%word0 = arith.constant {number} : index"]
    for axis in range(3):
        lines.append(f"%id{axis} = hal.interface.workgroup.id[{axis}] : index")
        lines.append(f"%word{1 + axis} = hal.interface.workgroup.count[{axis}] : index")
    for binding in range(len(kernel.pointers)):
        lines += [
            f"%tensor{binding} = hal.interface.binding.subspan {layout} binding({binding}) "
            ": memref<1xi8>",
            f"%word{4 + binding} = memref.extract_aligned_pointer_as_index %tensor{binding} "
            ": memref<1xi8> -> index",
        ]
    count = 4 + len(kernel.pointers) + kernel.scalar_count
    for scalar, word in enumerate(range(count - kernel.scalar_count, count)):
        lines += [
            f"%scalar{scalar} = hal.interface.constant.load {layout} ordinal({scalar}) : i32",
            f"%word{word} = arith.index_cast %scalar{scalar} : i32 to index",
        ]
    lines += [
        f"%count = llvm.mlir.constant({count} : i64) : i64",
        "%words = llvm.alloca %count x i64 : (i64) -> !llvm.ptr",
    ]
    for word in range(count):
        lines += [
            f"%value{word} = arith.index_cast %word{word} : index to i64",
            f"%at{word} = llvm.getelementptr %words[{word}] : (!llvm.ptr) -> !llvm.ptr, i64",
            f"llvm.store %value{word}, %at{word} : i64, !llvm.ptr",
        ]
    lines += [
        "%zero = arith.constant 0 : index",
        "%either = arith.ori %id0, %id1 : index",
        "%any = arith.ori %either, %id2 : index",
        "%is_first = arith.cmpi eq, %any, %zero : index",
        f"%callback = llvm.mlir.constant({callback} : i64) : i64",
        f'scf.if %is_first {{ llvm.inline_asm has_side_effects "{call}", "{registers}" '
        "%callback, %words : (i64, !llvm.ptr) -> () }",
    ]
    function = f"func.func @{name}() {{ {' '.join(lines)} return }}"
    return f"{_OPENING} @{name} {{ {_export(name, kernel)} builtin.module {{ {function} }} }}"
