"""EETQ: int8 with a scale per row, saved in the order in which CUTLASS reads it."""

import torch

from sharktank_like.checkpoints.quantized.modules import Reader, StoredModule
from sharktank_like.checkpoints.quantized.scales import PER_ROW, scaled_weight, take_scale
from sharktank_like.models.families.settings import Settings

_TILE = 64


def eetq(config: Settings) -> Reader:
    config.expect(weights="int8")
    return _read


def _read(module: StoredModule) -> None:
    if "weight_scales" not in module and not module.holds("weight", [torch.int8]):
        return
    stored = module.take("weight", [torch.int8], (None, None))
    inputs, outputs = stored.shape
    if inputs % _TILE or outputs % 2:
        module.refuse(f"has a weight of the shape {list(stored.shape)}, which EETQ cannot tile")

    def untile(data: torch.Tensor) -> torch.Tensor:
        # Two rows alternate by tile, and within 16 columns the two halves alternate by byte.
        tiles = data.reshape(outputs // 2, inputs // _TILE, 2, 4, 8, 2)
        return tiles.permute(0, 2, 1, 3, 5, 4).reshape(outputs, inputs) ^ -128  # they add 128

    codes = stored.map(untile, (outputs, inputs))
    scale = take_scale(module, "weight_scales", codes.shape, PER_ROW)
    module.leaves["weight"] = scaled_weight(codes, scale)
