"""The inputs that a torch module is validated on: its example, and that at other sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph

from sharktank_like.bundle.manifest import FORWARD, FreeSize, Interface, Port
from sharktank_like.export.graphs.capture import Captured
from sharktank_like.export.graphs.nodes import expression_of, inputs_of, value_of
from sharktank_like.export.graphs.sizes import as_number, solve


@dataclass(frozen=True)
class Case:
    name: str
    tensors: list[torch.Tensor]


def choose_cases(
    interface: Interface, ports: Sequence[Port], captured: Captured, example: list[torch.Tensor]
) -> list[Case]:
    """Larger sizes repeat the example's values, so that ids and masks stay valid."""

    def resized(choose: Callable[[int, int, int], int]) -> Case:
        tensors, chosen = [], dict[str, int]()
        for port, x in zip(ports, example, strict=True):
            for axis, name in enumerate(port.shape):
                if isinstance(name, str):
                    size = interface.sizes[name]
                    root = (x.shape[axis] - size.offset) // size.factor
                    root = chosen.setdefault(size.root, choose(root, *_bounds(interface, size)))
                    places = torch.arange(size.factor * root + size.offset) % x.shape[axis]
                    x = x.index_select(axis, places)
            tensors.append(x)
        sizes = ", ".join(f"{name}={size}" for name, size in chosen.items())
        return Case(f"{FORWARD}({sizes})" if sizes else FORWARD, tensors)

    def is_allowed(case: Case) -> bool:
        sizes = solve(inputs_of(captured.graph), (x.shape for x in case.tensors))
        return all(as_number(each.expression, sizes) for each in captured.conditions)

    own = resized(lambda size, least, most: size)
    others = [
        resized(lambda size, least, most: _other(size, least, most, size // 2 | 1)),
        resized(lambda size, least, most: _other(size, least, most, size)),
    ]
    smallest = resized(lambda size, least, most: least)
    cases = [own, *[case for case in others if is_allowed(case)][:1]]
    cases += [smallest] if is_allowed(smallest) else []
    return list({case.name: case for case in cases}.values())


def count_activations(graph: Graph, case: Case) -> int:
    sizes = solve(inputs_of(graph), (x.shape for x in case.tensors))
    counts = (value_of(node).numel() for node in graph.nodes if "tap" in node.meta)
    return sum(as_number(expression_of(count), sizes) for count in counts)


def _other(size: int, least: int, most: int, step: int) -> int:
    return min(size + step, most) if size < most else max(size - step, least)


def _bounds(interface: Interface, size: FreeSize) -> tuple[int, int]:
    """Of its root."""
    family = [each for each in interface.sizes.values() if each.root == size.root]
    least = max((each.least - each.offset) // each.factor for each in family)
    mosts = [(each.most - each.offset) // each.factor for each in family if each.most]
    return least, min(mosts, default=2**31)
