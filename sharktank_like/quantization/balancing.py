"""SmoothQuant and AWQ: factors that divide a layer's input, and multiply its weight's columns.

After Xiao et al., "SmoothQuant" (2022), and Lin et al., "AWQ" (2023). Both try powers of the sizes
of input and weight, and keep the best for each input. No factors at all is always a candidate.
"""

from collections.abc import Sequence

import torch

from sharktank_like import ops
from sharktank_like.bundle.scheme_catalog import Scheme
from sharktank_like.quantization.gptq import left_by_gptq
from sharktank_like.quantization.grids import GridFitter, layout_for
from sharktank_like.quantization.rounding import input_quantizer, round_weight
from sharktank_like.quantization.statistics import Statistics
from sharktank_like.types.tensors import PrimitiveTensor

_SCORED_ROWS = 384
_LARGEST_FACTOR = 100.0
_SMOOTHING_STRENGTHS = (0.35, 0.5, 0.65, 0.8)
_INPUT_POWERS, _WEIGHT_POWERS = (0.2, 0.35, 0.5, 0.65, 0.8), (0.0, 0.4, 0.8)


def find_factors(
    weights: Sequence[torch.Tensor], statistics: Statistics, scheme: Scheme, origins: torch.Tensor
) -> torch.Tensor:
    """For the weights that read one input. Channels with equal `origins` get equal factors."""
    ones, weights = torch.ones_like(statistics.amax), [w.flatten(0, -2) for w in weights]
    if statistics.count == 0:
        return ones
    if scheme.balances_by_gram and scheme.compensates:
        statistics = left_by_gptq(statistics)
    propose = _awq_candidates if scheme.balancing == "awq" else _smoothing_candidates
    candidates = [ones, *map(_centered, propose(weights, statistics, origins))]
    loss = _loss_by_gram if scheme.balances_by_gram else _loss_on_samples
    scored = [_some_rows(weight) for weight in weights]
    losses = torch.tensor([[loss(w, c, statistics, scheme) for w in scored] for c in candidates])
    # Relative to no factors, so that each layer has the same say whatever its size.
    relative = (losses / losses[0]).nan_to_num(1.0)
    return candidates[int(relative.sum(1).argmin())]


def _awq_candidates(
    weights: Sequence[torch.Tensor], statistics: Statistics, origins: torch.Tensor
) -> list[torch.Tensor]:
    inputs = _sizes(statistics.squares, origins, "mean").sqrt()
    shares = (w.square() / w.square().mean(1, keepdim=True).clamp(min=1e-30) for w in weights)
    columns = _sizes(torch.stack([s.mean(0) for s in shares]).mean(0), origins, "mean").sqrt()
    return [inputs**a / columns**b for a in _INPUT_POWERS for b in _WEIGHT_POWERS]


def _loss_by_gram(
    weight: torch.Tensor, factors: torch.Tensor, statistics: Statistics, scheme: Scheme
) -> float:
    """The squared error of the output, from XᵀX or only its diagonal: no token is run again."""
    error, gram = _rounded(weight * factors, scheme).div_(factors).sub_(weight), statistics.gram
    weighted = error * statistics.squares if gram is None else error @ gram
    return float(weighted.mul_(error).sum())


def _smoothing_candidates(
    weights: Sequence[torch.Tensor], statistics: Statistics, origins: torch.Tensor
) -> list[torch.Tensor]:
    columns = _sizes(torch.stack([w.abs().amax(0) for w in weights]).amax(0), origins, "amax")
    peaks, typical = statistics.amax, statistics.squares.sqrt()
    return [
        _sizes(inputs, origins, "amax") ** strength / columns ** (1 - strength)
        for inputs in (peaks, typical)
        for strength in _SMOOTHING_STRENGTHS
    ]


def _loss_on_samples(
    weight: torch.Tensor, factors: torch.Tensor, statistics: Statistics, scheme: Scheme
) -> float:
    """The relative squared error of each sample token's output, with both sides rounded."""
    quantizer = input_quantizer(scheme, (statistics.amax / factors).amax())
    assert quantizer is not None
    x = ops.quantize(statistics.sample / factors, quantizer)
    got, exact = x @ _rounded(weight * factors, scheme).T, statistics.sample @ weight.T
    return float(((got - exact).square().sum(1) / exact.square().sum(1)).nan_to_num(0, 0).sum())


def _rounded(weight: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    if scheme.is_grouped:  # with no packing, and no limit on the scales
        return GridFitter(layout_for(scheme, weight.shape[1]), torch.float32).rounded(weight)
    return round_weight(PrimitiveTensor(weight.cpu()), scheme).dequantize().to(weight.device)


def _sizes(values: torch.Tensor, origins: torch.Tensor, how: str) -> torch.Tensor:
    """Pools the channels of one origin. A dead channel counts as a typical one."""
    members = values[origins.argsort(stable=True)].view(int(origins.max()) + 1, -1)
    pooled = (members.mean(1) if how == "mean" else members.amax(1))[origins]
    live = pooled > 0
    return pooled.where(live, pooled[live].median()) if live.any() else torch.ones_like(pooled)


def _centered(factors: torch.Tensor) -> torch.Tensor:
    """Keeps activations near their own range, which may have to fit f16."""
    return (factors / factors.median()).clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)


def _some_rows(weight: torch.Tensor) -> torch.Tensor:
    drawn = torch.randperm(len(weight), generator=torch.Generator().manual_seed(0))
    return weight[drawn[:_SCORED_ROWS].to(weight.device)]
