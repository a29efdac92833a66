"""Applies a family's name table backwards: from our nodes to a checkpoint's modules."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch

from sharktank_like.checkpoints.quantized.modules import StoredModule
from sharktank_like.models.decoder import Model
from sharktank_like.models.families.translation import Rows, Translation
from sharktank_like.support.errors import InputError
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import Quantizer
from sharktank_like.types.tensors import InferenceTensor, Leaf, PrimitiveTensor

_PLANES_OF_A_STACK = 3


def stored_modules(model: Model, translation: Translation) -> dict[str, StoredModule]:
    """Each module's leaves, by our keys. The cache's quantizers are left out."""
    parts = defaultdict[tuple[str, ...], list[tuple[Leaf, Any]]](list)
    for node in model.decoder.nodes():
        leaves = model.theta(node).flatten() if node in model.theta else {}
        module = translation.modules_of(node)[0]
        for key in leaves.keys() - {"q_cache"}:
            leaf = _less(leaves[key], module.offset) if key == "weight" else leaves[key]
            parts[module.name, key].append((leaf, module.rows))
        if module.bare:  # the format has modules, so this is a leaf of the one around it
            parts[tuple(module.name.rsplit(".", 1))] = parts.pop((module.name, "weight"))
    modules: dict[str, dict[str, Leaf]] = defaultdict(dict)
    # Experts are written in turn, so keeping one stack's planes saves rounding it for each.
    load = functools.lru_cache(_PLANES_OF_A_STACK)(lambda plane: plane.load())
    for (name, key), found in sorted(parts.items(), key=lambda item: item[0][1] != "weight"):
        leaves_found, rows_found = zip(*found, strict=True)
        leaf = leaves_found[0] if rows_found[0] is None else _fused(leaves_found, rows_found, name)
        if "{expert}" not in name:
            modules[name][key] = leaf
            continue
        stacked = cast(InferenceTensor, parts[name, "weight"][0][0])
        for number, own in enumerate(_unstacked(stacked, load)):
            modules[name.format(expert=number)][key] = own if key == "weight" else leaf
    return {name: StoredModule(name, leaves) for name, leaves in modules.items()}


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


def _fused(leaves: Sequence[Leaf], rows: Sequence[Rows], name: str) -> Leaf:
    first, order = leaves[0], torch.cat([part.picked for part in rows]).argsort()
    joined = "Q, K and V" if ".attn_" in first.name else "the gate and up"
    differ = InputError(
        f"compressed-tensors cannot hold {first.name}: {joined} are one module there "
        f"({name}), so they must be quantized alike, with scales per channel or per group"
    )
    if len(order) != rows[0].total:
        raise differ
    if isinstance(first, Quantizer):
        if not all(isinstance(leaf, Quantizer) and first.rounds_like(leaf) for leaf in leaves):
            raise differ
        return first
    tensors = [leaf for leaf in leaves if isinstance(leaf, InferenceTensor)]
    if first.name.endswith(".premul_input"):
        return first
    if len(tensors) == 1:
        return tensors[0].take_rows(order)
    if any(tensor.storage != tensors[0].storage or _shares_rows(tensor) for tensor in tensors):
        raise differ

    def plane_of(key: str) -> Plane:
        planes = [tensor.planes[key] for tensor in tensors]
        shape = (len(order), *planes[0].shape[1:])
        return Plane(shape, planes[0].dtype, lambda: torch.cat([p.load() for p in planes])[order])

    shape = (len(order), *tensors[0].shape[1:])
    return tensors[0].with_planes(shape, {key: plane_of(key) for key in first.planes})


def _shares_rows(tensor: InferenceTensor) -> bool:
    specs = tensor.layout.planes().values() if isinstance(tensor, PlanarQuantizedTensor) else ()
    return any(spec.block[0] != 1 for spec in specs)
