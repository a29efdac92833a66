"""The leaves that a graph reads and no Theta gives: a module's weights, and captured tensors."""

from collections.abc import Hashable
from typing import TypeVar

import torch

from sharktank_like.types.tensors import Leaf, PrimitiveTensor

L = TypeVar("L", bound=Leaf)


class Constants:
    """Gives each a name of its own, and tensors that are tied only one."""

    def __init__(self, leaves: dict[str, Leaf], prefix: str = "") -> None:
        self.leaves, self._prefix = leaves, prefix
        self._seen: dict[Hashable, Leaf] = {}

    def add(self, leaf: L) -> L:
        if not leaf.planes:
            return leaf
        return self._add(leaf, (*leaf.planes.values(), repr(leaf.to_record())))

    def add_tensor(self, name: str, tensor: torch.Tensor) -> PrimitiveTensor:
        identity = tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype
        return self._add(PrimitiveTensor(tensor, name=name), identity)

    def __contains__(self, leaf: Leaf) -> bool:
        return self.leaves.get(leaf.name) is leaf

    def _add(self, leaf: L, identity: Hashable) -> L:
        if identity not in self._seen:
            name = self._prefix + (leaf.name or "unnamed")
            name += f"#{len(self.leaves)}" if name in self.leaves else ""
            self._seen[identity] = self.leaves[name] = leaf.named(name)
        return self._seen[identity]  # type: ignore[return-value]
