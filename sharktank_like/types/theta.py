"""Theta: a model's tensors and quantizers, as one tree of names."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from sharktank_like.support.arguments import require_type
from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import MOST_NESTING, require_at_most
from sharktank_like.types.printing import format_tree
from sharktank_like.types.tensors import Leaf, PrimitiveTensor

Transform = Callable[[Any], Leaf | torch.Tensor | Iterable[Leaf] | None]


class Theta:
    """Built from nested dicts, dotted names or a mix of both. Torch tensors are wrapped.

    A path may be given in parts or dotted: `theta("blk", 0)` is `theta("blk.0")`. Every leaf that
    comes out carries its dotted name from the root.
    """

    def __init__(self, tensors: Mapping[Any, Any]) -> None:
        require_type(tensors, Mapping, "a Theta's tensors", "a dict")
        self._tree: dict[str, Any] = {}
        self._prefix = ""
        for name, leaf in _walk(tensors):
            self._insert(name, leaf)

    @property
    def tree(self) -> dict[str, Any]:
        """The nested dicts themselves: changing them changes this Theta."""
        return self._tree

    @property
    def keys(self) -> list[str]:
        """The names of this node's children."""
        return list(self._tree)

    def __call__(self, *path: str | int) -> "Theta":
        """The subtree at `path`."""
        node = self._find(path)
        if not isinstance(node, dict):
            problem = "is missing" if node is None else "is a leaf; get it with tensor()"
            raise InputError(f"{self._name(path)} {problem}")
        subtree = Theta({})
        subtree._tree, subtree._prefix = node, self._name(path) + "."
        return subtree

    def __contains__(self, name: str) -> bool:
        return self._find((name,)) is not None

    def optional_tensor(self, *path: str | int) -> Any:
        """The tensor or quantizer at `path`, or None."""
        node = self._find(path)
        if isinstance(node, dict):
            raise InputError(f"{self._name(path)} is a subtree, with the children {list(node)}")
        return None if node is None else _as_leaf(node, self._name(path))

    def tensor(self, *path: str | int) -> Any:
        """The tensor or quantizer at `path`."""
        leaf = self.optional_tensor(*path)
        if leaf is None:
            raise InputError(f"{self._name(path)} is missing")
        return leaf

    def flatten(self) -> dict[str, Any]:
        """Every leaf, by its dotted name below this node."""
        return {name: leaf.named(self._prefix + name) for name, leaf in _walk(self._tree)}

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.flatten().values())

    def transform(self, *transforms: Transform) -> "Theta":
        """A new tree, with each function applied to every leaf in turn.

        A function returns the leaf's replacement, None to drop it, or a list of named leaves.
        """
        leaves = list(self.flatten().values())
        for transform in transforms:
            require_type(transform, Callable, "a transform", "a function")
            leaves = [new for leaf in leaves for new in _apply(transform, leaf)]
        result = Theta({})
        result._prefix = self._prefix
        for leaf in leaves:
            result._insert(leaf.name.removeprefix(self._prefix), leaf)
        return result

    def __repr__(self) -> str:
        return format_tree(Theta(self._tree).tree)

    def _name(self, path: Iterable[str | int]) -> str:
        return self._prefix + ".".join(map(str, path))

    def _find(self, path: Iterable[str | int]) -> Any:
        node: Any = self._tree
        for key in ".".join(map(str, path)).split("."):
            node = node.get(key) if isinstance(node, dict) else None
        return node

    def _insert(self, name: str, leaf: Leaf) -> None:
        *parents, last = keys = name.split(".")
        if not all(keys):
            raise InputError(f"{name!r} is not a valid name for a leaf")
        require_at_most(len(keys), MOST_NESTING, f"the number of parts in the name {name!r:.60}")
        node = self._tree
        for key in parents:
            node = node.setdefault(key, {})
            if not isinstance(node, dict):
                raise InputError(f"{name} cannot be placed: {key} is already a leaf")
        if last in node:
            raise InputError(f"{name} is given twice")
        node[last] = leaf


def _walk(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Leaf]]:
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, Theta | Mapping):
            yield from _walk(value.tree if isinstance(value, Theta) else value, name + ".")
        else:
            yield name, _as_leaf(value, name)


def _as_leaf(value: object, name: str) -> Leaf:
    if isinstance(value, torch.Tensor):
        return PrimitiveTensor(value, name=name)
    if not isinstance(value, Leaf):
        raise InputError(f"{name} is a {type(value).__name__}, not a tensor or a quantizer")
    return value if value.name == name else value.named(name)


def _apply(transform: Transform, leaf: Leaf) -> Iterable[Leaf]:
    result = transform(leaf)
    if isinstance(result, Leaf | torch.Tensor):
        return [_as_leaf(result, leaf.name)]
    name, expected = f"what a transform makes of {leaf.name}", "a leaf, a list of leaves, or None"
    require_type(result, Iterable | None, name, expected)
    leaves = [] if result is None else list(result)
    for each in leaves:
        require_type(each, Leaf, name, expected)
    return leaves
