"""Chooses other codes for a rounded matrix of any format, while its scales stay."""

import copy

import torch

from sharktank_like.quantization.grids import Grid
from sharktank_like.types import fp4
from sharktank_like.types.layouts import FP4Layout, GroupedLayout
from sharktank_like.types.packing import pack_bits
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import SMALLEST_SCALE, encode, nearest_codes


class Recoder:
    """Holds a scale for each weight, transposed so that a column is contiguous."""

    def __init__(self, rounded: PlanarQuantizedTensor, device: torch.device) -> None:
        def spread(key: str) -> torch.Tensor:
            plane = rounded.spread_plane(key).float() if key in rounded.planes else torch.ones(())
            return plane.expand(rounded.shape).T.contiguous().to(device)

        self._rounded, layout = rounded, rounded.layout
        self._scale = (spread("scale") * spread("global_scale")).clamp_(min=SMALLEST_SCALE)
        self._dtype = fp4.FP4 if isinstance(layout, FP4Layout) else rounded.dtype
        self._bits = layout.planes()["codes"].bits
        self._zero = None
        if isinstance(layout, GroupedLayout):
            self._zero = spread("zero") if layout.has_zero else spread("zero") * layout.center

    def part(self, columns: torch.Tensor, rows: torch.Tensor) -> "Recoder":
        """For `nearest`."""
        part = copy.copy(self)
        part._scale = self._scale[columns][:, rows]
        part._zero = None if self._zero is None else self._zero[columns][:, rows]
        return part

    def nearest(self, values: torch.Tensor, column: int) -> torch.Tensor:
        """The values that the column can hold."""
        scale = self._scale[column]
        if self._zero is None:
            return nearest_codes(values, scale, self._dtype).mul_(scale)
        return Grid(scale, self._zero[column], 2**self._bits - 1).nearest(values)

    def holding(self, columns: torch.Tensor) -> PlanarQuantizedTensor:
        """The matrix with the nearest codes to `columns`, which is transposed."""
        if self._zero is not None:
            codes = Grid(self._scale, self._zero, 2**self._bits - 1).encode(columns)
        elif self._dtype == fp4.FP4:
            codes = fp4.encode_fp4(columns / self._scale)
        else:
            codes = encode(columns, self._scale, self._dtype)
        codes = codes.T.contiguous().cpu()
        planes: dict[str, torch.Tensor | Plane] = {
            **self._rounded.planes,
            "codes": codes if self._bits == 8 else pack_bits(codes, self._bits),
        }
        return PlanarQuantizedTensor(self._rounded.shape, self._rounded.layout, planes)
