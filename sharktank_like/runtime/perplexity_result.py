"""What scoring a text found, and whether that is within a limit."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from sharktank_like.support.arguments import as_number
from sharktank_like.support.errors import InputError


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    tokens: int
    windows: int
    baseline_perplexity: float | None = None
    kl_divergence: float | None = None
    """The mean of KL(baseline || model) over all positions, in nats."""
    top1_agreement: float | None = None
    kl_standard_error: float | None = None
    top1_standard_error: float | None = None
    """Both are None for a text of one run."""
    max_kl: float | None = None

    @property
    def passed(self) -> bool:
        return self.max_kl is None or (self.kl_divergence or 0) <= self.max_kl

    def verdict(self) -> str:
        limit = f"--max-kl {self.max_kl:g}"
        if self.passed:
            return f"Passed: the KL divergence is within {limit}."
        return f"FAILED: a KL divergence of {self.kl_divergence:.3g} is past {limit}."

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def _figures(self) -> list[str]:
        def shown(value: float | None, error: float | None, form: str) -> str:
            return f"{value:{form}}" + ("" if error is None else f" ± {error:{form}}")

        lines = [f"perplexity       {self.perplexity:.3f} on {self.tokens} tokens"]
        if self.kl_divergence is None:
            return lines
        return [
            *lines,
            f"baseline's       {self.baseline_perplexity:.3f}",
            f"KL divergence    {shown(self.kl_divergence, self.kl_standard_error, '.4f')} nats",
            f"top-1 agreement  {shown(self.top1_agreement, self.top1_standard_error, '.1%')}",
        ]

    def __str__(self) -> str:
        return "\n".join([*self._figures(), *([] if self.max_kl is None else [self.verdict()])])


def as_max_kl(value: object) -> float | None:
    if value is not None and not 0 <= as_number(value, "max_kl") < math.inf:
        raise InputError(f"--max-kl is a finite number from 0 up, not {value}")
    return None if value is None else as_number(value, "max_kl")
