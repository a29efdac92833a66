"""The stored tensors of one module, such as `model.layers.0.mlp.up_proj`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import torch

from sharktank_like.support.errors import InputError, raise_problems
from sharktank_like.support.reporting import notice
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.planes import Plane, Shape
from sharktank_like.types.tensors import InferenceTensor, Leaf, PrimitiveTensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass
class StoredModule:
    """A reader takes out the leaves that it understands, and puts ours in their place."""

    name: str
    leaves: dict[str, Leaf] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def __contains__(self, key: str) -> bool:
        return key in self.leaves

    def holds(self, key: str, dtypes: Collection[torch.dtype]) -> bool:
        leaf = self.leaves.get(key)
        return isinstance(leaf, PrimitiveTensor) and leaf.dtype in dtypes

    def take(
        self,
        key: str,
        dtypes: Collection[torch.dtype],
        shape: tuple[int | None, ...] | None = None,
    ) -> Plane:
        """None in `shape` stands for any size."""
        if key not in self.leaves:
            self.refuse(f"is quantized but has no {key}")
        is_expected = self.holds(key, dtypes)
        leaf = self.leaves.pop(key)
        if not is_expected:
            self.refuse(f"has {key} as {leaf.describe()}, not {'/'.join(map(dtype_name, dtypes))}")
        plane = leaf.planes["data"]
        if 0 in plane.shape or (shape is not None and not _fits(plane.shape, shape)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape or (None,))
            self.refuse(f"has {key} of the shape {list(plane.shape)}, not [{wanted}]")
        return plane

    def refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self.name} {problem}")


Reader = Callable[[StoredModule], None]


def read_modules(
    tensors: Mapping[str, InferenceTensor], reader: Reader, heading: str
) -> dict[str, Leaf]:
    modules: dict[str, StoredModule] = {}
    for name, tensor in tensors.items():
        parent, _, key = name.rpartition(".")
        modules.setdefault(parent, StoredModule(parent)).leaves[key] = tensor
    visit(modules.values(), reader, heading)
    return leaves_of(modules.values())


def visit(modules: Iterable[StoredModule], action: Reader, heading: str) -> None:
    """What many modules have to say, as a problem or a notice, is said once."""
    problems, notices = [], defaultdict(list)
    for module in modules:
        try:
            action(module)
        except InputError as error:
            problems.append(str(error))
        for message in module.notices:
            notices[message].append(module.name)
    raise_problems(heading, problems)
    for message, (first, *rest) in notices.items():
        notice(f"{message} ({first}{f' and {len(rest)} more' if rest else ''})")


def leaves_of(modules: Iterable[StoredModule]) -> dict[str, Leaf]:
    return {
        f"{module.name}.{key}".removeprefix("."): leaf
        for module in modules
        for key, leaf in module.leaves.items()
    }


def _fits(shape: Shape, wanted: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(size in (None, found) for found, size in pairs)
