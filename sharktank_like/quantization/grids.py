"""Grids: the values that each group of a weight of 3 to 6 bits can take."""

import itertools
from dataclasses import dataclass

import torch
from torch.nn import functional

from sharktank_like.bundle.quantize_options import PER_CHANNEL
from sharktank_like.bundle.scheme_catalog import GROUPED_BITS, Scheme
from sharktank_like.types.layouts import WHOLE, GroupedLayout
from sharktank_like.types.quantizers import SMALLEST_SCALE

_DEFAULT_GROUPS = (128, 64, 32)
_SMALLEST_SCALES = {torch.float16: 2.0**-24, torch.float32: SMALLEST_SCALE}
_F16_WEIGHTS = (2.0**-13, 2.0**18)
_SHRINKS = (1.04, 1.0, 0.96, 0.92, 0.87, 0.8, 0.7)
"""Of either end of a range. Even a wider grid may happen to lie closer to the weights."""
_SEARCH_ELEMENTS = 2**14


def layout_for(scheme: Scheme, width: int) -> GroupedLayout:
    dividing = (size for size in _DEFAULT_GROUPS if width % size == 0)
    size = scheme.group_size or next(dividing, _DEFAULT_GROUPS[-1])
    bits, group = GROUPED_BITS[scheme.codes], WHOLE if size == PER_CHANNEL else size
    if scheme.symmetric:
        return GroupedLayout(bits, group, center=2 ** (bits - 1))
    return GroupedLayout(bits, group, has_zero=True)


def fits_f16_scales(amax: float) -> bool:
    """Whether a weight's scales neither overflow nor sink too far among f16's denormals."""
    return amax == 0 or _F16_WEIGHTS[0] <= amax <= _F16_WEIGHTS[1]


@dataclass(frozen=True)
class Grid:
    """`(code - zero) * scale`. Both are f32 and broadcast over a group."""

    scale: torch.Tensor
    zero: torch.Tensor
    largest_code: int

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        return (values / self.scale).round_().add_(self.zero).clamp_(0, self.largest_code)

    def nearest(self, values: torch.Tensor) -> torch.Tensor:
        return self.encode(values).sub_(self.zero).mul_(self.scale)


@dataclass(frozen=True)
class GridFitter:
    """Finds the grids of an [N, K] weight. They have the shape [N, groups, 1]."""

    layout: GroupedLayout
    scale_dtype: torch.dtype

    @property
    def largest_code(self) -> int:
        return (1 << self.layout.bits) - 1

    def grouped(self, weight: torch.Tensor) -> torch.Tensor:
        """[N, groups, size]. Zeros fill a short group, and every grid holds 0 anyway."""
        size = self.group_size(weight.shape[-1])
        if short := -weight.shape[-1] % size:
            weight = functional.pad(weight, (0, short))
        return weight.unflatten(-1, (-1, size))

    def group_size(self, width: int) -> int:
        return min(self.layout.group or width, width)

    def codes(self, weight: torch.Tensor, grid: Grid) -> torch.Tensor:
        return grid.encode(self.grouped(weight)).flatten(-2)[..., : weight.shape[-1]]

    def rounded(self, weight: torch.Tensor) -> torch.Tensor:
        """The values that plain rounding gives."""
        values = self.spanning(weight).nearest(self.grouped(weight))
        return values.flatten(-2)[..., : weight.shape[-1]]

    def spanning(self, weight: torch.Tensor) -> Grid:
        """Each group's grid reaches from its least value to its greatest."""
        groups = self.grouped(weight)
        return self._between(groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True))

    def clipped(self, weight: torch.Tensor, gram: torch.Tensor) -> Grid:
        """Narrows the grids, where that lowers `error @ gram @ error.T` for a row."""
        rows = max(1, _SEARCH_ELEMENTS // min(self.group_size(weight.shape[1]), 128))
        parts = [self._search(part, gram) for part in weight.split(rows)]
        scale, zero = (torch.cat(planes) for planes in zip(*parts, strict=True))
        return Grid(scale, zero, self.largest_code)

    def candidates(self, low: torch.Tensor, high: torch.Tensor) -> Grid:
        """Along a new first axis, the grids to try for groups with these extremes."""
        pairs = itertools.product(_SHRINKS, repeat=2)
        kept = [pair for pair in pairs if self.layout.has_zero or pair[0] == pair[1]]
        low_shrink, high_shrink = low.new_tensor(kept).T.view(2, -1, *[1] * low.dim())
        return self._between(low * low_shrink, high * high_shrink)

    def _search(
        self, weight: torch.Tensor, gram: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Group by group, each choosing in view of the errors that the others have by then."""
        errors, size = self.rounded(weight) - weight, self.group_size(weight.shape[1])
        rows, scales, zeros = torch.arange(len(weight), device=weight.device), [], []
        for start in range(0, weight.shape[1], size):
            own = slice(start, start + size)
            values = weight[:, own].contiguous()
            candidates = self.candidates(*values.aminmax(dim=1, keepdim=True))
            tried = candidates.nearest(values).sub_(values)
            errors[:, own] = 0
            from_others = 2 * errors @ gram[:, own]
            best = (tried @ gram[own, own]).add_(from_others).mul_(tried).sum(-1).argmin(0)
            errors[:, own] = tried[best, rows]
            scales.append(candidates.scale[best, rows])
            zeros.append(candidates.zero[best, rows])
        return torch.stack(scales, 1), torch.stack(zeros, 1)

    def _between(self, low: torch.Tensor, high: torch.Tensor) -> Grid:
        low, high = low.clamp(max=0), high.clamp(min=0)
        span = high - low if self.layout.has_zero else 2 * torch.maximum(high, -low)
        scale = (span / self.largest_code).clamp_(min=_SMALLEST_SCALES[self.scale_dtype])
        scale = scale.to(self.scale_dtype).float()  # codes must be chosen for the stored scale
        zero = torch.full_like(scale, self.layout.center)
        if self.layout.has_zero:
            zero = (-low / scale).round_().clamp_(0, self.largest_code)
        return Grid(scale, zero, self.largest_code)
