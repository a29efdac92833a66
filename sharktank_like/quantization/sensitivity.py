"""`sensitivity`: ranks layers by what quantizing each alone costs in KL divergence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.checkpoints.sources import Source, load
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.calibration import Calibration, calibrate
from sharktank_like.quantization.fisher import layer_costs
from sharktank_like.quantization.plain import cleared_for, round_on_demand
from sharktank_like.quantization.report import QuantizationReport
from sharktank_like.quantization.samples import read_samples, with_fewer_samples
from sharktank_like.quantization.selection import Plan, plan_schemes
from sharktank_like.support.arguments import Lora, take_options
from sharktank_like.support.errors import InputError

_NOT_PER_LAYER = ("quantize_kv", "target_bits", "tune")


@dataclass(frozen=True)
class LayerCost:
    name: str
    kl: float


@dataclass(frozen=True)
class Sensitivity:
    scheme: str
    tokens: int
    layers: tuple[LayerCost, ...]
    """The worst first."""

    @property
    def kl(self) -> float:
        """The sum, which is near the whole model's while that is small."""
        return sum(layer.kl for layer in self.layers)

    def to_json(self) -> dict[str, Any]:
        layers = [vars(layer) for layer in self.layers]
        return {"scheme": self.scheme, "tokens": self.tokens, "kl": self.kl, "layers": layers}

    def __str__(self) -> str:
        width = max(len(layer.name) for layer in self.layers)
        rows = [
            f"{layer.name:<{width}}  {layer.kl:8.2e}  {layer.kl / (self.kl or 1):6.1%}"
            for layer in self.layers
        ]
        return "\n".join(
            [
                f"{'layer':<{width}}  {'KL':<8}   share",
                *rows,
                "",
                f"Each is the estimated KL divergence with that layer alone in {self.scheme}, "
                f"on {self.tokens} tokens. They add up to {self.kl:.3g}.",
            ]
        )


def sensitivity(
    source: Source, scheme: str = "fp8", *, lora: Lora = None, **flags: Any
) -> Sensitivity:
    """The keywords are the command's flags."""
    (options,) = take_options({"scheme": scheme or "fp8", **flags}, QuantizeOptions)
    if given := [name for name in _NOT_PER_LAYER if getattr(options, name)]:
        raise InputError(f"{given[0]} concerns the whole model, and this weighs each layer alone")
    model = Model.of(load(source, lora=lora))
    plan = plan_schemes(model.decoder, options)
    if not plan:
        raise InputError("no layer is quantized, so none costs anything; choose a --scheme")
    model = replace(model, theta=cleared_for(plan, model.theta))
    samples = read_samples(model, with_fewer_samples(options))
    costs = costs_of(model, plan, samples)
    worst_first = sorted(costs, key=lambda node: -costs[node])
    layers = tuple(LayerCost(node, costs[node]) for node in worst_first)
    return Sensitivity(options.scheme, sum(map(len, samples)), layers)


def costs_of(model: Model, plan: Plan, samples: Sequence[list[int]]) -> dict[str, float]:
    if any(scheme.needs_calibration for scheme in plan.values()):
        rounded = calibrate(model, Calibration(plan, samples, is_alone=True), QuantizationReport())
    else:
        rounded = round_on_demand(model, plan, QuantizationReport())
    return layer_costs(model, rounded, plan, samples)
