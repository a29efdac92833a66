"""GPTQ: rounds one column at a time, and moves its error into the columns that are left.

After Frantar et al., "GPTQ" (2022). A row's loss is `error @ XᵀX @ error.T`.

Given the Fisher matrix of the layer's outputs, rows likewise make up for the rows before them,
after Tseng et al., "Model-Preserving Adaptive Rounding" (YAQA, 2025).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sharktank_like.quantization.recoding import Recoder
from sharktank_like.quantization.statistics import Statistics
from sharktank_like.types.planar import PlanarQuantizedTensor

_LEAST_DAMPING = 0.01
_DRIFT_SHARE = 0.5
"""How much of the earlier blocks' error is made up for. All of it would fit the sample's noise."""
_BATCH_COLUMNS = 64
_ROW_TURNS = 4
"""Rows are rounded in this many turns. One at a time would gain little more."""
_ROW_DAMPING = 0.5


def damped_gram(statistics: Statistics) -> torch.Tensor:
    """XᵀX with a stronger diagonal: the fewer tokens per channel, the less the rest is trusted."""
    assert statistics.gram is not None
    share = _LEAST_DAMPING + len(statistics.gram) / (8 * max(statistics.count, 1))
    return _damped(statistics.gram, share)


def _damped(gram: torch.Tensor, share: float) -> torch.Tensor:
    """Each channel is damped by its own size, as a mean would be that of the few outliers."""
    diagonal = gram.diagonal()
    live = diagonal[diagonal > 0]
    return gram + torch.diag(share * (diagonal + (live.median() if len(live) else 1.0)))


@dataclass(frozen=True)
class Compensation:
    order: torch.Tensor
    """The columns, from the largest input to the smallest."""
    spread: torch.Tensor
    """In that order, the upper triangular U for which UᵀU is the inverse of XᵀX."""

    @classmethod
    def of(cls, statistics: Statistics) -> "Compensation | None":
        """None if XᵀX cannot be factorized."""
        return cls._of_matrix(damped_gram(statistics))

    @classmethod
    def of_rows(cls, fishers: Sequence[torch.Tensor]) -> "list[Compensation] | None":
        """One for each run of rows, whose `order` has their numbers in the whole weight."""
        slabs, start = [], 0
        for fisher in fishers:
            if (slab := cls._of_matrix(_damped(fisher, _ROW_DAMPING))) is None:
                return None
            slabs.append(cls(start + slab.order, slab.spread))
            start += len(fisher)
        return slabs

    @classmethod
    def _of_matrix(cls, gram: torch.Tensor) -> "Compensation | None":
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

    @property
    def column_costs(self) -> torch.Tensor:
        """What a squared error in each column costs, once the later ones have made up for it."""
        return self.spread.diagonal()[self.order.argsort()] ** -2

    def round(
        self,
        weight: torch.Tensor,
        like: PlanarQuantizedTensor,
        slabs: Sequence["Compensation"] = (),
    ) -> PlanarQuantizedTensor:
        """With the format and the scales of `like`. `slabs` is what `of_rows` gave."""
        recoder, columns = Recoder(like, weight.device), weight.T[self.order].contiguous()
        if not slabs:
            self._round_columns(columns, recoder)
        for turn in range(_ROW_TURNS if slabs else 0):
            spans = [[len(s.order) * t // _ROW_TURNS for t in (turn, turn + 1)] for s in slabs]
            own = [slab.order[start:stop] for slab, (start, stop) in zip(slabs, spans, strict=True)]
            rows = torch.cat(own)
            rounded = self._round_columns(columns[:, rows], recoder.of_rows(rows))
            errors = (rounded - columns[:, rows]).split(list(map(len, own)), 1)
            columns[:, rows] = rounded
            for slab, (start, stop), error in zip(slabs, spans, errors, strict=True):
                pivots, rest = slab.spread[start:stop, start:stop], slab.spread[start:stop, stop:]
                shares = torch.linalg.solve_triangular(pivots, rest, upper=True)
                columns[:, slab.order[stop:]] += error @ shares
        return recoder.holding(columns[self.order.argsort()])

    def _round_columns(self, columns: torch.Tensor, recoder: Recoder) -> torch.Tensor:
        """In place."""
        order, shares = self.order.tolist(), self.spread / self.spread.diagonal()[:, None]
        for start in range(0, len(columns), _BATCH_COLUMNS):
            stop = min(start + _BATCH_COLUMNS, len(columns))
            errors = torch.empty_like(columns[start:stop])
            for done, index in enumerate(range(start, stop)):
                column = columns[index].addmv_(errors[:done].T, shares[start:index, index])
                torch.sub(recoder.nearest(column, order[index]), column, out=errors[done])
            columns[start:stop] += errors
            columns[stop:].addmm_(shares[start:stop, stop:].T, errors)
        return columns
