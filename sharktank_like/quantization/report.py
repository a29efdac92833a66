"""What quantizing did to a model: its size, its layers' errors, and the fallbacks taken."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from sharktank_like.bundle.quantize_options import BitsRecipe
from sharktank_like.support.reporting import format_bytes, track
from sharktank_like.types.tensors import InferenceTensor
from sharktank_like.types.theta import Theta

_WORST_SHOWN, _LAYERS_NAMED = 5, 3
_WEIGHTS_MEASURED = 2**20  # of a larger layer, evenly spaced rows


def relative_error(squares: torch.Tensor) -> float:
    """From the squared norms of an error and of the exact value, which may be all zeros."""
    return float((squares[0] / squares[1]).sqrt()) if squares[1] > 0 else 0.0


@dataclass(frozen=True)
class LayerError:
    error: float
    """Relative: of the layer's result on calibration tokens, or without any, of its weight."""
    plain_error: float | None = None
    """What plain rounding would give on those tokens."""


@dataclass(frozen=True)
class TuningStage:
    name: str
    kl: float
    """On the held-out samples."""
    is_kept: bool

    def __str__(self) -> str:
        return (
            f"{self.name:<24}{self.kl:.4g}  {'kept' if self.is_kept else 'no better, so dropped'}"
        )


@dataclass
class QuantizationReport:
    bytes_before: int = 0
    bytes_after: int = 0
    calibration_tokens: int = 0
    errors: dict[str, LayerError] = field(default_factory=dict)
    fallbacks: dict[str, list[str]] = field(default_factory=dict)
    """The layers that took each."""
    unmeasured: dict[str, InferenceTensor] = field(default_factory=dict)
    """By node, the originals of weights that are rounded only when they are read."""
    recipe: BitsRecipe | None = None
    tuning: list[TuningStage] = field(default_factory=list)

    def add(self, record: Mapping[str, Any]) -> None:
        """The errors and fallbacks that another's `to_json` gave."""
        self.errors |= {node: LayerError(**error) for node, error in record["errors"].items()}
        for description, layers in record["fallbacks"].items():
            self.fallbacks.setdefault(description, []).extend(layers)

    def fall_back(self, layer: str, description: str) -> None:
        self.fallbacks.setdefault(description, []).append(layer)

    def measure_weights(self, quantized: Theta) -> None:
        if not self.unmeasured:
            return
        for node, before in track(self.unmeasured.items(), "Measuring errors"):
            rows = slice(None, None, -(-math.prod(before.shape) // _WEIGHTS_MEASURED))
            exact, got = (
                before.decode_rows(rows),
                quantized.tensor(node, "weight").decode_rows(rows),
            )
            norms = torch.stack([(got - exact).norm(), exact.float().norm()])
            self.errors[node] = LayerError(relative_error(norms.double().square()))
        self.unmeasured.clear()

    def fallback_lines(self) -> list[str]:
        lines = []
        for description, layers in self.fallbacks.items():
            rest = len(layers) - _LAYERS_NAMED
            named = ", ".join(layers[:_LAYERS_NAMED]) + (f" and {rest} more" if rest > 0 else "")
            lines.append(f"{named}: {description}")
        return lines

    def to_json(self) -> dict[str, Any]:
        return {
            "bytes_before": self.bytes_before,
            "bytes_after": self.bytes_after,
            "calibration_tokens": self.calibration_tokens,
            "errors": {node: vars(error) for node, error in self._worst_first()},
            "fallbacks": self.fallbacks,
            "recipe": self.recipe and vars(self.recipe),
            "tuning": [vars(stage) for stage in self.tuning],
        }

    def __str__(self) -> str:
        before, after = format_bytes(self.bytes_before), format_bytes(self.bytes_after)
        lines = [f"{before} of weights became {after}"]
        if worst := self._worst_first()[:_WORST_SHOWN]:
            tokens = self.calibration_tokens
            what = f"results, calibrated on {tokens} tokens" if tokens else "weights"
            lines += ["", f"Largest errors in layers' {what}:"]
        for node, own in worst:
            plain = "" if own.plain_error is None else f"  (plain rounding: {own.plain_error:.2%})"
            lines.append(f"  {node:<24}{own.error:7.2%}{plain}")
        if worst:
            lines.append("These do not tell which layers hurt predictions; `sensitivity` does.")
        if self.recipe:
            lines += ["", str(self.recipe)]
        if self.tuning:
            lines += ["", "KL divergence on held-out samples:", *(f"  {s}" for s in self.tuning)]
        fallbacks = [f"  {line}" for line in self.fallback_lines()]
        return "\n".join([*lines, "", "Fallbacks:" if fallbacks else "No fallbacks", *fallbacks])

    def _worst_first(self) -> list[tuple[str, LayerError]]:
        return sorted(self.errors.items(), key=lambda item: -item[1].error)
