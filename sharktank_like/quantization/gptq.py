"""GPTQ: rounds one column at a time, and moves its error into the columns that are left.

After Frantar et al., "GPTQ" (2022). A row's loss is `error @ XᵀX @ error.T`.

Given the Fisher matrix of the layer's outputs, rows likewise make up for the rows before them,
after Tseng et al., "Model-Preserving Adaptive Rounding" (YAQA, 2025).
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from sharktank_like.quantization.grids import Grid, GridFitter
from sharktank_like.quantization.recoding import Recoder
from sharktank_like.quantization.rounding import grouped_tensor
from sharktank_like.quantization.statistics import Statistics
from sharktank_like.types.planar import PlanarQuantizedTensor

_LEAST_DAMPING = 0.03
_DRIFT_SHARE = 0.5
"""How much of the earlier blocks' error is made up for. All of it would fit the sample's noise."""
_BATCH_COLUMNS = 64
_ROW_TURNS = 8
"""Rows are rounded in this many turns. More gain a little, and each sweeps every column."""
_ROW_DAMPING = 0.2

_RoundRun = Callable[[slice, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
"""From a run of the order, the numbers of some rows and their values, to what `_sweep` gives."""


def damped_gram(statistics: Statistics) -> torch.Tensor:
    """XᵀX with a stronger diagonal: the fewer tokens per channel, the less the rest is trusted."""
    assert statistics.gram is not None
    share = _LEAST_DAMPING + len(statistics.gram) / (2 * max(statistics.count, 1))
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
    runs: Sequence[slice]
    """Of the order. A run's errors reach the later runs all at once."""

    @classmethod
    def of(cls, statistics: Statistics, group: int | None = None) -> "Compensation | None":
        """None if XᵀX cannot be factorized. With a `group`'s size, each run is one group."""
        gram = damped_gram(statistics)
        if group is None:
            return cls._in_runs(gram, _largest_first(gram.diagonal()).split(_BATCH_COLUMNS))
        sizes = gram.diagonal().split(group)
        groups = _largest_first(torch.stack([size.mean() for size in sizes])).tolist()
        return cls._in_runs(gram, [n * group + _largest_first(sizes[n]) for n in groups])

    @classmethod
    def of_rows(cls, fishers: Sequence[torch.Tensor]) -> "list[Compensation] | None":
        """One for each slab of rows, whose `order` has their numbers in the whole weight."""
        slabs, start = [], 0
        for fisher in fishers:
            damped = _damped(fisher, _ROW_DAMPING)
            turns = _largest_first(damped.diagonal()).tensor_split(_ROW_TURNS)
            if (slab := cls._in_runs(damped, turns)) is None:
                return None
            slabs.append(cls(start + slab.order, slab.spread, slab.runs))
            start += len(fisher)
        return slabs

    @classmethod
    def _in_runs(cls, gram: torch.Tensor, runs: Sequence[torch.Tensor]) -> "Compensation | None":
        rising = torch.cat(list(runs)).flip(0)
        lower, failed = torch.linalg.cholesky_ex(gram[rising][:, rising])
        identity = torch.eye(len(gram), device=gram.device)
        spread = torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1)
        if failed or not spread.isfinite().all():
            return None
        ends = itertools.accumulate(map(len, runs), initial=0)
        return cls(rising.flip(0), spread, [slice(*pair) for pair in itertools.pairwise(ends)])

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
        recoder = Recoder(like, weight.device)

        def round_run(
            run: slice, rows: torch.Tensor, values: torch.Tensor
        ) -> tuple[torch.Tensor, torch.Tensor]:
            return self._sweep(run, values, recoder.part(self.order[run], rows).nearest)

        return recoder.holding(self._rounded(weight, round_run, slabs))

    def round_groups(
        self, weight: torch.Tensor, fitter: GridFitter, slabs: Sequence["Compensation"] = ()
    ) -> PlanarQuantizedTensor:
        """Where runs are groups. Each is rounded onto several grids, and keeps its best."""
        size = fitter.group_size(weight.shape[1])
        scale, zero = weight.new_empty(2, len(weight), len(self.runs), 1)

        def round_run(
            run: slice, rows: torch.Tensor, values: torch.Tensor
        ) -> tuple[torch.Tensor, torch.Tensor]:
            grids = fitter.candidates(*values.aminmax(dim=0))
            copies = values[:, None].expand(-1, len(grids.scale), -1)
            rounded, errors = self._sweep(run, copies, lambda column, _: grids.nearest(column))
            costs = torch.tensordot(self.spread.diagonal()[run] ** -2, errors.square(), 1)
            best = costs.argmin(0), torch.arange(len(rows), device=rows.device)
            place = rows, self.order[run.start] // size, 0
            scale[place], zero[place] = grids.scale[best], grids.zero[best]
            return rounded[:, *best], errors[:, *best]

        rounded = self._rounded(weight, round_run, slabs)
        grid = Grid(scale, zero, fitter.largest_code)
        return grouped_tensor(fitter.codes(rounded.T, grid).contiguous(), grid, fitter)

    def _rounded(
        self, weight: torch.Tensor, round_run: _RoundRun, slabs: Sequence["Compensation"]
    ) -> torch.Tensor:
        """Transposed, so that a column is contiguous."""
        columns = weight.T[self.order].contiguous()
        if not slabs:
            rows = torch.arange(len(weight), device=weight.device)
            columns = self._round_rows(columns, rows, round_run)
        for turn in zip(*(slab.runs for slab in slabs), strict=True):
            own = [slab.order[run] for slab, run in zip(slabs, turn, strict=True)]
            rows = torch.cat(own)
            rounded = self._round_rows(columns[:, rows], rows, round_run)
            errors = (rounded - columns[:, rows]).split(list(map(len, own)), 1)
            columns[:, rows] = rounded
            for slab, run, error in zip(slabs, turn, errors, strict=True):
                pivots, rest = slab.spread[run, run], slab.spread[run, run.stop :]
                shares = torch.linalg.solve_triangular(pivots, rest, upper=True)
                columns[:, slab.order[run.stop :]] += error @ shares
        return columns[self.order.argsort()]

    def _round_rows(
        self, columns: torch.Tensor, rows: torch.Tensor, round_run: _RoundRun
    ) -> torch.Tensor:
        """In place."""
        for run in self.runs if len(rows) else ():
            columns[run], errors = round_run(run, rows, columns[run])
            columns[run.stop :].addmm_(self._shares(run)[:, run.stop :].T, errors)
        return columns

    def _sweep(
        self, run: slice, values: torch.Tensor, nearest: Callable[[torch.Tensor, int], torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Rounds a run's columns in turn. Also gives how far rounding moved each."""
        rounded, shares = values.clone(memory_format=torch.contiguous_format), self._shares(run)
        errors = torch.empty_like(rounded)
        for done, column in enumerate(rounded):
            column.view(-1).addmv_(errors[:done].flatten(1).T, shares[:done, run.start + done])
            torch.sub(nearest(column, done), column, out=errors[done])
        return rounded.add_(errors), errors

    def _shares(self, run: slice) -> torch.Tensor:
        """How much of each of these columns' errors every column takes."""
        return self.spread[run] / self.spread.diagonal()[run, None]


def left_by_gptq(statistics: Statistics) -> Statistics:
    """Those of unrelated channels, on which plain rounding costs what GPTQ's does on these."""
    if (compensation := Compensation.of(statistics)) is None:
        return statistics
    left = copy.copy(statistics)
    left.squares, left.gram = compensation.column_costs, None
    return left


def _largest_first(sizes: torch.Tensor) -> torch.Tensor:
    return sizes.argsort(stable=True).flip(0)
