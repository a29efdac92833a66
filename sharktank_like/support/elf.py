"""Writes a shared library that has no code: only a name, a dependency and some addresses.

That is the one way to make `dlopen("libfoo.so")` find `libfoo.so.1` in a process that has already
started, on a machine that may have no linker.
"""

import struct
from collections.abc import Mapping
from pathlib import Path

_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SYMBOL, _DYNAMIC = struct.Struct("<IBBHQQ"), struct.Struct("<qQ")
_IDENTITY = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1
_ET_DYN, _PF_READ_WRITE, _GLOBAL_FUNCTION, _SHN_ABS = 3, 6, 0x12, 0xFFF1
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB = 0, 1, 4, 5, 6
_DT_STRSZ, _DT_SYMENT, _DT_SONAME = 10, 11, 14
_PAGE = 2**16


def forwarding_library(name: str, behind: bytes, functions: Mapping[str, int]) -> bytes:
    """Once loaded, it answers to `name`. Symbols other than `functions` are those of `behind`."""
    texts = [b"", name.encode(), behind, *(function.encode() for function in functions)]
    strings = b"\0".join([*texts, b""])
    _, soname, needed, *names = (sum(len(t) + 1 for t in texts[:n]) for n in range(len(texts)))
    symbols = bytes(_SYMBOL.size) + b"".join(
        _SYMBOL.pack(at, _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
        for at, address in zip(names, functions.values(), strict=True)
    )
    count = len(functions)  # one bucket, in which each symbol leads to the one before
    hashes = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))

    symbols_at = _HEADER.size + 3 * _SEGMENT.size
    hashes_at = symbols_at + len(symbols)
    strings_at = hashes_at + len(hashes)
    tables = symbols + hashes + strings
    tables += bytes(-len(tables) % _DYNAMIC.size)
    entries = {
        _DT_SONAME: soname,
        _DT_NEEDED: needed,
        _DT_SYMTAB: symbols_at,
        _DT_SYMENT: _SYMBOL.size,
        _DT_HASH: hashes_at,
        _DT_STRTAB: strings_at,
        _DT_STRSZ: len(strings),
        _DT_NULL: 0,
    }
    dynamic = b"".join(_DYNAMIC.pack(*entry) for entry in entries.items())
    dynamic_at = symbols_at + len(tables)
    segments = [
        _segment(_PT_LOAD, 0, dynamic_at + len(dynamic), _PAGE),
        _segment(_PT_DYNAMIC, dynamic_at, len(dynamic), 8),
        _segment(_PT_GNU_STACK, 0, 0, 16),
    ]
    sizes = (_HEADER.size, _SEGMENT.size, len(segments), 0, 0, 0)
    header = _HEADER.pack(_IDENTITY, _ET_DYN, _machine(), 1, 0, _HEADER.size, 0, 0, *sizes)
    return b"".join([header, *segments, tables, dynamic])


def _segment(kind: int, start: int, size: int, alignment: int) -> bytes:
    return _SEGMENT.pack(kind, _PF_READ_WRITE, start, start, start, size, size, alignment)


def _machine() -> int:
    with Path("/proc/self/exe").open("rb") as file:
        return _HEADER.unpack(file.read(_HEADER.size))[2]
