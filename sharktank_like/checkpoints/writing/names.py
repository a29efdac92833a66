"""Applies a family's name table backwards: from our nodes to a checkpoint's modules."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import cast

import torch

from sharktank_like.checkpoints.quantized.modules import StoredModule
from sharktank_like.checkpoints.writing.joining import Part, joined
from sharktank_like.models.decoder import Model
from sharktank_like.models.families.translation import Translation, pattern_of
from sharktank_like.support.errors import InputError
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, Leaf, PrimitiveTensor

_PLANES_OF_A_STACK = 3


def stored_modules(model: Model, translation: Translation) -> dict[str, StoredModule]:
    """Each module's leaves, by our keys. The cache's quantizers are left out."""
    modules: dict[str, StoredModule] = {}

    def module_at(name: str) -> StoredModule:
        return modules.setdefault(name, StoredModule(name))

    # Experts are written in turn, so keeping one stack's planes saves rounding it for each.
    load = functools.lru_cache(_PLANES_OF_A_STACK)(lambda plane: plane.load())
    parts = _parts(model, translation)
    for (name, key), found in sorted(parts.items(), key=lambda item: item[0][1] != "weight"):
        if "{expert}" not in name:
            module_at(name).leaves[key] = joined(found, key, module_at(name))
            continue
        leaf, stacked = found[0].leaf, cast(InferenceTensor, parts[name, "weight"][0].leaf)
        is_stacked = key in ("weight", "bias") and isinstance(leaf, InferenceTensor)
        each = _unstacked(cast(InferenceTensor, leaf) if is_stacked else stacked, load)
        for number, own in enumerate(each):
            module_at(name.format(expert=number)).leaves[key] = own if is_stacked else leaf
    return modules


def _parts(model: Model, translation: Translation) -> dict[tuple[str, str], list[Part]]:
    """By the name of a module, and the key of its leaf."""
    parts = defaultdict[tuple[str, str], list[Part]](list)
    for node in model.decoder.nodes():
        leaves = model.theta(node).flatten() if node in model.theta else {}
        if (constant := translation.constants.get(pattern_of(node))) is not None:
            if (model.theta.tensor(node, "weight").dequantize() != constant).any():
                raise InputError(f"compressed-tensors cannot hold {node}: its family has no weight")
            continue
        # The format has no stacks, so it takes the form with a module for each expert.
        module = max(translation.modules_of(node), key=lambda form: "{expert}" in form.name)
        for key in leaves.keys() - {"q_cache"}:
            leaf = _less(leaves[key], module.offset) if key == "weight" else leaves[key]
            parent, _, last = module.name.rpartition(".")
            parts[(parent, last) if module.bare else (module.name, key)].append(Part(leaf, module))
    return parts


def _less(weight: Leaf, offset: float) -> Leaf:
    if not offset or not isinstance(weight, InferenceTensor):
        return weight
    plane = Plane(weight.shape, torch.float32, lambda: weight.dequantize() - offset)
    return PrimitiveTensor(plane, name=weight.name)


def _unstacked(
    stacked: InferenceTensor, load: Callable[[Plane], torch.Tensor]
) -> Iterator[InferenceTensor]:
    def part(plane: Plane, number: int) -> Plane:
        return Plane(plane.shape[1:], plane.dtype, lambda: load(plane)[number % plane.shape[0]])

    for number in range(stacked.shape[0]):
        planes = {key: part(plane, number) for key, plane in stacked.planes.items()}
        yield stacked.with_planes(stacked.shape[1:], planes)
