"""Tunes each channel's factor, for int8 inputs with a scale per token and weights per row.

The noise of either side has a variance that goes with the square of its row's largest magnitude.
The Fisher matrix of the layer's outputs then tells what that noise costs in KL divergence.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_POWER = 8
"""This norm stands in for the largest magnitude. A sharper one would fit the sample's noise."""
_WEIGHT_NOISE_LEFT = 0.3
"""After GPTQ."""
_STEPS, _RATE = 60, 0.1


class NoiseCost:
    """Of one layer, as a function of the factors."""

    def __init__(self, weight: Tensor, tokens: Tensor, fishers: Sequence[Tensor]) -> None:
        """`tokens` are some of its inputs, each multiplied by its importance."""
        if fishers:
            total = torch.stack([fisher.trace() for fisher in fishers]).sum().clamp(min=1e-30)
            slabs = weight.split(list(map(len, fishers)))
            pulled = torch.cat([f @ slab for f, slab in zip(fishers, slabs, strict=True)]) / total
            rows = torch.cat([fisher.diagonal() for fisher in fishers]) / total
        else:
            pulled, rows = weight / len(weight), weight.new_full([len(weight)], 1 / len(weight))
        self._columns, self._squares = (pulled * weight).sum(0), tokens.square().mean(0)
        self._inputs, self._weights = _Peaks(tokens), _Peaks(weight * rows.sqrt()[:, None])

    def __call__(self, factors: Tensor) -> Tensor:
        of_inputs = self._inputs.squared(1 / factors).mean() * (self._columns @ factors**2)
        of_weights = self._weights.squared(factors).sum() * (self._squares @ factors**-2)
        return of_inputs + _WEIGHT_NOISE_LEFT * of_weights


class _Peaks:
    def __init__(self, rows: Tensor) -> None:
        self._sizes = rows.abs().amax(1).double()
        self._powers = (rows.double() / self._sizes[:, None]).nan_to_num_(0).pow_(_POWER)

    def squared(self, factors: Tensor) -> Tensor:
        """Of each row's largest magnitude, once its columns are multiplied."""
        sums = (self._powers @ factors.double() ** _POWER).clamp(min=1e-200)
        return sums ** (2 / _POWER) * self._sizes**2


def tuned_factors(costs: Sequence[NoiseCost], start: Tensor, origins: Tensor) -> Tensor:
    """For the layers that read one input. Channels with equal `origins` keep equal factors."""
    change = start.new_zeros(int(origins.max()) + 1, requires_grad=True)
    optimizer = torch.optim.Adam([change], _RATE)
    with torch.enable_grad():
        for _ in range(_STEPS):
            factors = start * change[origins].exp()
            total = torch.stack([cost(factors) for cost in costs]).sum()
            (change.grad,) = torch.autograd.grad(total.clamp(min=1e-200).log(), change)
            optimizer.step()
            optimizer.param_groups[0]["lr"] -= _RATE / _STEPS
    return start * change.detach()[origins].exp()
