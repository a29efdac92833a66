"""A tree as text, with repeated blocks folded into one."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from sharktank_like.support.reporting import format_bytes
from sharktank_like.types.tensors import Leaf

_Line = tuple[str, str, str]  # the indented name, a description and a size


def format_tree(tree: Mapping[str, Any]) -> str:
    lines = _lines(tree)
    if not lines:
        return "(empty)"
    name_width, text_width, size_width = (max(map(len, c)) for c in zip(*lines, strict=True))
    return "\n".join(
        f"{name:{name_width}}  {text:{text_width}}  {size:>{size_width}}".rstrip()
        for name, text, size in lines
    )


def format_ranges(numbers: Iterable[int]) -> str:
    """0, 1, 2 and 5 become "0-2,5"."""
    groups = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in group] for _, group in groups]
    return ",".join(str(s[0]) if len(s) == 1 else f"{s[0]}-{s[-1]}" for s in spans)


def _lines(tree: Mapping[str, Any]) -> list[_Line]:
    lines: list[_Line] = []
    alike = defaultdict(list)
    for key, node in tree.items():
        if isinstance(node, Leaf):
            lines.append((key, node.describe(), format_bytes(node.nbytes) if node.nbytes else ""))
        elif key.isdecimal():
            alike[tuple(_lines(node))].append(int(key))
        else:
            lines += _subtree(key, _lines(node))
    for children, numbers in alike.items():
        count = f" ({len(numbers)} alike)" if len(numbers) > 1 else ""
        lines += [(format_ranges(numbers) + count, "", ""), *_indent(children)]
    return lines


def _subtree(key: str, children: list[_Line]) -> list[_Line]:
    if len(children) == 1:
        name, text, size = children[0]
        return [(f"{key}.{name}", text, size)]
    return [(key, "", ""), *_indent(children)]


def _indent(lines: Iterable[_Line]) -> list[_Line]:
    return [("  " + name, text, size) for name, text, size in lines]
