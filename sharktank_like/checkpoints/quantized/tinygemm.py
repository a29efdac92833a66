"""The int4 of torchao, torchtune and gpt-fast, in the tiles of their CUDA kernel, tinygemm."""

from collections.abc import Mapping

import torch

from sharktank_like.checkpoints.quantized.modules import FLOATS, Reader, StoredModule
from sharktank_like.types.layouts import GroupedLayout
from sharktank_like.types.planar import PlanarQuantizedTensor

_FACTORS = "scales_and_zeros"
_PADDED_TO = 1024
_CUDA_ORDER = "int4 tiles are read in CUDA's order; a file that was packed on ROCm has another"


def tinygemm(inputs: Mapping[str, int]) -> Reader:
    """`inputs` has the number of inputs that the config gives each module."""

    def read(module: StoredModule) -> None:
        if _FACTORS in module and module.holds("weight", [torch.uint8]):
            module.refuse(
                "is int4 in the CPU's packing, which depends on the processor that made it"
            )
        if _FACTORS not in module and module.holds("weight", [torch.int32]):
            module.refuse(f"is packed int4 but has no {_FACTORS}")
        if _FACTORS in module:
            weight = _read_weight(module)
            padded = weight.shape[1]
            wanted = inputs.get(module.name, padded)
            is_padded = wanted < padded == wanted + -wanted % _PADDED_TO
            module.leaves["weight"] = weight.narrow(1, range(wanted)) if is_padded else weight
            module.notices.append(_CUDA_ORDER)

    return read


def _read_weight(module: StoredModule) -> PlanarQuantizedTensor:
    tiles = module.take("weight", [torch.int32], (None, None, 32, None))
    row_tiles, column_tiles, _, words = tiles.shape
    outputs, inputs = 8 * row_tiles, 32 * words * column_tiles
    factors = module.take(_FACTORS, FLOATS, (None, outputs, 2))
    groups = factors.shape[0]
    if inputs % groups:
        module.refuse(f"has {groups} groups in its {_FACTORS}, which do not divide {inputs} inputs")

    def untile(data: torch.Tensor) -> torch.Tensor:
        # A word has 8 columns of a block of 32: its low half the even ones, its high half the odd.
        halves = data.contiguous().view(torch.uint8).view(row_tiles, -1, 8, 4, words, 2, 2)
        even, odd = halves.unbind(5)
        pairs = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 0xF0], -1)
        return pairs.permute(0, 2, 1, 4, 5, 6, 3).reshape(outputs, inputs // 2)

    planes = {
        "codes": tiles.map(untile, (outputs, inputs // 2), torch.uint8),
        "scale": factors.map(lambda data: data[..., 0].T, (outputs, groups)),
        "offset": factors.map(lambda data: data[..., 1].T, (outputs, groups)),
    }
    layout = GroupedLayout(4, inputs // groups, center=8, has_offset=True)
    return PlanarQuantizedTensor((outputs, inputs), layout, planes)
