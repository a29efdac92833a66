"""GPTQ: rounds one column at a time, and moves its error into the columns that are left.

After Frantar et al., "GPTQ" (2022). A row's loss is `error @ XᵀX @ error.T`.
"""

from dataclasses import dataclass

import torch

from sharktank_like.quantization.grids import Grid, GridFitter
from sharktank_like.quantization.statistics import Statistics

_LEAST_DAMPING = 0.01
_DRIFT_SHARE = 0.5
"""How much of the earlier blocks' error is made up for. All of it would fit the sample's noise."""
_BATCH_COLUMNS = 64


def damped_gram(statistics: Statistics) -> torch.Tensor:
    """XᵀX with a stronger diagonal: the fewer tokens per channel, the less the rest is trusted.

    Each channel is damped by its own size, as a mean would be that of the few outliers.
    """
    assert statistics.gram is not None
    diagonal = statistics.gram.diagonal()
    live = diagonal[diagonal > 0]
    typical = live.median() if len(live) else 1.0
    share = _LEAST_DAMPING + len(diagonal) / (8 * max(statistics.count, 1))
    return statistics.gram + torch.diag(share * (diagonal + typical))


@dataclass(frozen=True)
class Compensation:
    order: torch.Tensor
    """The columns, from the largest input to the smallest."""
    spread: torch.Tensor
    """In that order, the upper triangular U for which UᵀU is the inverse of XᵀX."""

    @classmethod
    def of(cls, statistics: Statistics) -> "Compensation | None":
        """None if XᵀX cannot be factorized."""
        gram = damped_gram(statistics)
        rising = gram.diagonal().argsort(stable=True)
        lower, failed = torch.linalg.cholesky_ex(gram[rising][:, rising])
        identity = torch.eye(len(gram), device=gram.device)
        spread = torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1)
        return None if failed or not spread.isfinite().all() else cls(rising.flip(0), spread)

    def corrected(self, weight: torch.Tensor, statistics: Statistics) -> torch.Tensor:
        """Moves `weight` so that, from the quantized model's input, it gives the float result."""
        if statistics.drift is None:
            return weight
        change = (weight @ statistics.drift)[:, self.order] @ self.spread.T @ self.spread
        return weight + _DRIFT_SHARE * change[:, self.order.argsort()]

    def round(self, weight: torch.Tensor, fitter: GridFitter) -> tuple[torch.Tensor, Grid]:
        """The codes and their grids. Grids are fixed first, so groups stay contiguous."""
        restore, pivots = self.order.argsort(), self.spread.diagonal()
        grid = fitter.clipped(weight, torch.diag(pivots[restore] ** -2))
        scales, zeros = (part[..., 0].T.contiguous() for part in (grid.scale, grid.zero))
        grids = [Grid(scale, zero) for scale, zero in zip(scales, zeros, strict=True)]
        groups = (self.order // fitter.group_size(weight.shape[1])).tolist()

        columns, shares = weight.T[self.order].contiguous(), self.spread / pivots[:, None]
        for start in range(0, len(columns), _BATCH_COLUMNS):
            stop = min(start + _BATCH_COLUMNS, len(columns))
            errors = torch.empty_like(columns[start:stop])
            for done, index in enumerate(range(start, stop)):
                column = columns[index].addmv_(errors[:done].T, shares[start:index, index])
                errors[done] = grids[groups[index]].nearest(column).sub_(column)
            columns[stop:].addmm_(shares[start:stop, stop:].T, errors)
        return fitter.codes(columns[restore].T.contiguous(), grid), grid
