"""Makes one stored tensor of the nodes that a checkpoint's module was split into."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import torch

from sharktank_like.checkpoints.quantized.modules import StoredModule
from sharktank_like.checkpoints.renaming import hold_the_same
from sharktank_like.models.families.translation import Module
from sharktank_like.support.errors import InputError
from sharktank_like.types.layouts import WHOLE, ScaledLayout
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, Leaf, PrimitiveTensor

_REPEATED = "rows of a fused module cannot share a scale, so each has a copy of its own"


class Part(NamedTuple):
    leaf: Leaf
    form: Module


def joined(parts: Sequence[Part], key: str, module: StoredModule) -> Leaf:
    """Undoes the steps of `renaming.reshaped`, from the last to the first."""
    form, leaves = parts[0].form, [part.leaf for part in parts]
    tensors = [leaf for leaf in leaves if isinstance(leaf, InferenceTensor)]
    if form.rows and sum(len(p.form.rows.picked) for p in parts if p.form.rows) != form.rows.total:
        _refuse(leaves, module)
    if form.restore:
        tensors = [_computed(form.restore, tensors)]
    elif form.columns:
        return _computed(lambda *columns: torch.cat(columns, -1), tensors)
    elif form.rows is None or key not in ("weight", "bias"):
        return _the_same(leaves, module)
    if form.rows is None:
        return tensors[0]
    order = torch.cat([part.form.rows.picked for part in parts if part.form.rows]).argsort()
    return _fused(tensors, order, module)


def _refuse(leaves: Sequence[Leaf], module: StoredModule) -> NoReturn:
    names = " and ".join(leaf.name for leaf in leaves[:3])
    raise InputError(
        f"compressed-tensors cannot hold {names}: their nodes are one module there "
        f"({module.name}), so they must be quantized alike"
    )


def _the_same(leaves: Sequence[Leaf], module: StoredModule) -> Leaf:
    if not all(hold_the_same(leaves[0], leaf) for leaf in leaves[1:]):
        _refuse(leaves, module)
    return leaves[0]


def _computed(
    function: Callable[..., torch.Tensor], tensors: Sequence[InferenceTensor]
) -> InferenceTensor:
    dtype = tensors[0].dtype if isinstance(tensors[0], PrimitiveTensor) else torch.float32
    shape = function(*(torch.empty(tensor.shape, device="meta") for tensor in tensors)).shape
    plane = Plane(tuple(shape), dtype, lambda: function(*(t.dequantize(dtype) for t in tensors)))
    return PrimitiveTensor(plane, name=tensors[0].name)


def _fused(
    tensors: Sequence[InferenceTensor], order: torch.Tensor, module: StoredModule
) -> InferenceTensor:
    tensors = [_scaled_by_row(tensor, module) for tensor in tensors]
    first = tensors[0]
    if any(tensor.storage != first.storage for tensor in tensors):
        _refuse(tensors, module)
    specs = first.layout.planes() if isinstance(first, PlanarQuantizedTensor) else {}

    def plane_of(key: str) -> Plane:
        planes = [tensor.planes[key] for tensor in tensors]
        if key in specs and specs[key].block[0] == WHOLE:  # as NVFP4's global scale
            if not all(plane.load().equal(planes[0].load()) for plane in planes[1:]):
                _refuse(tensors, module)
            return planes[0]
        shape = (len(order), *planes[0].shape[1:])
        return Plane(shape, planes[0].dtype, lambda: torch.cat([p.load() for p in planes])[order])

    shape = (len(order), *first.shape[1:])
    return first.with_planes(shape, {key: plane_of(key) for key in first.planes})


def _scaled_by_row(tensor: InferenceTensor, module: StoredModule) -> InferenceTensor:
    if not isinstance(tensor, PlanarQuantizedTensor):
        return tensor
    layout, scale = tensor.layout, tensor.planes.get("scale")
    if not isinstance(layout, ScaledLayout) or layout.block[0] == 1 or scale is None:
        return tensor
    module.notices[:] = [_REPEATED]
    shape = (tensor.shape[0], scale.shape[1])
    planes = tensor.planes | {
        "scale": Plane(shape, scale.dtype, lambda: tensor.rows_of_plane("scale"))
    }
    by_row, origin = ScaledLayout((1, layout.block[1])), (0, tensor.origin[1])
    return PlanarQuantizedTensor(tensor.shape, by_row, planes, origin=origin, name=tensor.name)
