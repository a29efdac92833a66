"""Rounds one node, given what its input was like, and measures what that costs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sharktank_like import ops
from sharktank_like.bundle.scheme_catalog import NVFP4, Scheme
from sharktank_like.quantization.gptq import Compensation, damped_gram
from sharktank_like.quantization.grids import GridFitter, fits_f16_scales, layout_for
from sharktank_like.quantization.observing import Observed
from sharktank_like.quantization.report import LayerError, QuantizationReport, relative_error
from sharktank_like.quantization.rounding import (
    grouped_tensor,
    input_quantizer,
    round_weight,
)
from sharktank_like.quantization.statistics import Statistics
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import Quantizer
from sharktank_like.types.tensors import InferenceTensor, Leaf, PrimitiveTensor, stack

_LARGEST_TRIED_GROUP = 128
"""GPTQ tries several grids for a group up to this size. Past it, they would differ too little."""


@dataclass(frozen=True)
class NodeFitter:
    name: str
    scheme: Scheme
    report: QuantizationReport
    peers: Sequence[torch.Tensor] = ()
    """The other weights that multiply the same input."""
    fishers: Sequence[torch.Tensor] = ()
    """Of its outputs, for consecutive runs of rows."""

    def fit(
        self, weight: torch.Tensor, observed: Observed, factors: torch.Tensor | None
    ) -> dict[str, Leaf]:
        """The node's leaves. `weight` has had `factors` applied, and `observed` has not."""
        seen = observed.by_expert or [observed.overall]
        matrices = weight.view(len(seen), *weight.shape[-2:])
        factors = (weight.new_ones(1) if factors is None else factors).expand(len(seen), -1)
        quantizer = self._quantizer([s.amax / f for s, f in zip(seen, factors, strict=True)])
        plain_quantizer, fitter = self._quantizer([s.amax for s in seen]), self._fitter(weight)
        parts, squares, plain_squares = [], torch.zeros(2), torch.zeros(2)
        for number, (matrix, raw, own) in enumerate(zip(matrices, seen, factors, strict=True)):
            label = f"{self.name}[{number}]" if observed.by_expert else self.name
            statistics = raw.divided_by(own)
            alike = (peer for peer in self.peers if peer.shape[:-2] == weight.shape[:-2])
            peers = [peer[number] if observed.by_expert else peer for peer in alike]
            rounded, goal = self._round(matrix, statistics, fitter, label, peers)
            parts.append(rounded)
            if raw.count:
                plain = self._plain(matrix / own, fitter, peers)
                squares += _squares(rounded, quantizer, goal, statistics.sample)
                plain_squares += _squares(plain, plain_quantizer, matrix / own, raw.sample)
        self.report.errors[self.name] = LayerError(*map(relative_error, (squares, plain_squares)))
        leaves = {"weight": stack(parts, self.name) if observed.by_expert else parts[0]}
        return {**leaves, **({"q_input": quantizer} if quantizer else {})}

    def _quantizer(self, amaxes: list[torch.Tensor]) -> Quantizer | None:
        return input_quantizer(self.scheme, torch.cat(amaxes).amax())

    def _fitter(self, weight: torch.Tensor) -> GridFitter | None:
        if not self.scheme.is_grouped:
            return None
        layout = layout_for(self.scheme, weight.shape[-1])
        if fits_f16_scales(float(weight.abs().amax())):
            return GridFitter(layout, torch.float16)
        self.report.fall_back(self.name, "f32 scales, as f16 cannot hold them")
        return GridFitter(layout, torch.float32)

    def _plain(
        self, weight: torch.Tensor, fitter: GridFitter | None, peers: Sequence[torch.Tensor] = ()
    ) -> PlanarQuantizedTensor:
        if fitter is None:
            own, *others = (PrimitiveTensor(matrix.cpu()) for matrix in (weight, *peers))
            return round_weight(own, self.scheme, others).map_planes(Plane.cached)
        grid = fitter.spanning(weight)
        return grouped_tensor(fitter.codes(weight, grid), grid, fitter)

    def _round(
        self,
        weight: torch.Tensor,
        statistics: Statistics,
        fitter: GridFitter | None,
        label: str,
        peers: Sequence[torch.Tensor],
    ) -> tuple[InferenceTensor, torch.Tensor]:
        """The rounded matrix, and the float one that it stands for."""
        if self.scheme.needs_calibration and statistics.count == 0:
            self.report.fall_back(label, "plain rounding, as no calibration token reached it")
        is_clipped = fitter is not None and self.scheme.has_methods
        if not (is_clipped or self.scheme.compensates) or statistics.count == 0:
            return self._plain(weight, fitter, peers), weight
        if statistics.count < weight.shape[1]:
            self.report.fall_back(label, "strong damping, for fewer tokens than input channels")
        if not statistics.amax.all():
            self.report.fall_back(label, "plain rounding of the columns whose input was always 0")
        if fitter is not None and not self.scheme.compensates:
            return _clipped(weight, fitter, damped_gram(statistics)), weight
        size = fitter and fitter.group_size(weight.shape[1])
        group = size if size and size <= _LARGEST_TRIED_GROUP else None
        compensation, slabs = Compensation.of(statistics, group), Compensation.of_rows(self.fishers)
        if compensation is None or slabs is None:
            self.report.fall_back(label, "plain rounding, as its XᵀX could not be factorized")
            return self._plain(weight, fitter, peers), weight
        goal = compensation.corrected(weight, statistics)
        if fitter is None:
            # Peers must agree on a global scale, so that comes from the weights as they were.
            like = self._plain(weight if self.scheme.codes == NVFP4 else goal, None, peers)
        elif group:
            return compensation.round_groups(goal, fitter, slabs), goal
        else:
            like = _clipped(goal, fitter, torch.diag(compensation.column_costs))
        return compensation.round(goal, like, slabs), goal


def _clipped(weight: torch.Tensor, fitter: GridFitter, gram: torch.Tensor) -> PlanarQuantizedTensor:
    grid = fitter.clipped(weight, gram)
    return grouped_tensor(fitter.codes(weight, grid), grid, fitter)


def _squares(
    rounded: InferenceTensor, quantizer: Quantizer | None, goal: torch.Tensor, x: torch.Tensor
) -> torch.Tensor:
    """Of the result on `x`, for `relative_error`."""
    inputs, exact = x if quantizer is None else ops.quantize(x, quantizer), x @ goal.T
    error = inputs @ rounded.dequantize().to(x.device).T - exact
    return torch.stack([error.square().sum(), exact.square().sum()]).cpu()
