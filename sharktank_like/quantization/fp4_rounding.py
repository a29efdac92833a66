"""Rounds a weight to MXFP4 or NVFP4, on demand and a slab of rows at a time."""

from collections.abc import Callable, Sequence

import torch

from sharktank_like.types.packing import packed_size
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import (
    FP4Quantizer,
    MXFP4Quantizer,
    NVFP4Quantizer,
    global_scale_for,
)
from sharktank_like.types.tensors import InferenceTensor


def round_to_mxfp4(weight: InferenceTensor) -> PlanarQuantizedTensor:
    quantizer = MXFP4Quantizer()
    planes = _block_planes(weight, quantizer, lambda _: quantizer)
    return PlanarQuantizedTensor(weight.shape, quantizer.layout, planes)


def round_to_nvfp4(
    weight: InferenceTensor, peers: Sequence[InferenceTensor]
) -> PlanarQuantizedTensor:
    """The global scale covers `peers` too, since servers fuse them into a matrix with only one."""
    stack = weight.shape[:-2]

    def compute() -> torch.Tensor:
        alike = [weight, *(peer for peer in peers if peer.shape[:-2] == stack)]
        return global_scale_for(torch.stack([_matrix_amax(tensor) for tensor in alike]).amax(0))

    def quantizer_of(matrix: int) -> FP4Quantizer:
        return NVFP4Quantizer(scale=global_scale.load().flatten()[matrix])

    global_scale = Plane((*stack, 1, 1), torch.float32, compute, guarded=True).cached()
    planes = _block_planes(weight, NVFP4Quantizer(scale=1), quantizer_of)
    layout = NVFP4Quantizer.layout
    return PlanarQuantizedTensor(weight.shape, layout, planes | {"global_scale": global_scale})


def _matrix_amax(weight: InferenceTensor) -> torch.Tensor:
    per_row = torch.cat([slab.abs().amax(-1, keepdim=True) for _, slab in weight.slabs()])
    return per_row.amax(-2, keepdim=True).float()


def _block_planes(
    weight: InferenceTensor, like: FP4Quantizer, quantizer_of: Callable[[int], FP4Quantizer]
) -> dict[str, Plane]:
    """`quantizer_of` takes the number of a matrix in its stack."""
    *rows, width = weight.shape

    def plane(
        part: Callable[[FP4Quantizer, torch.Tensor], torch.Tensor], columns: int, dtype: torch.dtype
    ) -> Plane:
        def load() -> torch.Tensor:  # not kept: for a whole model, even the scales are large
            data = torch.empty(*rows, columns, dtype=dtype)
            for span, slab in weight.slabs():
                if slab.dim() == 2:
                    data[span] = part(quantizer_of(0), slab)
                else:
                    for number, matrix in enumerate(slab, span.start):
                        data[number] = part(quantizer_of(number), matrix)
            return data

        return Plane((*rows, columns), dtype, load, guarded=True)

    return {
        "codes": plane(FP4Quantizer.packed_codes, packed_size(width, 4), torch.uint8),
        "scale": plane(FP4Quantizer.stored_scales, like.block_count(width), like.scale_dtype),
    }
