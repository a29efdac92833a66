"""Picks the next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sharktank_like.runtime.calls import Floats, Integers
from sharktank_like.support.arguments import check_fields
from sharktank_like.support.errors import InputError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    repetition_penalty: float | None = None
    """None leaves it to the model's own settings."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        check_fields(self)
        if self.repetition_penalty is not None and not 0 < self.repetition_penalty < math.inf:
            raise InputError(
                f"the repetition penalty must be above 0, not {self.repetition_penalty}"
            )
        for name in ("presence_penalty", "frequency_penalty"):
            if not -2 <= getattr(self, name) <= 2:
                raise InputError(f"{name} must be from -2 to 2, not {getattr(self, name)}")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature must be 0 or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k must be 1 or more, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if self.seed is not None and self.seed < 0:
            raise InputError(f"the seed must be 0 or more, not {self.seed}")
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1):
            raise InputError("top-k and top-p shape sampling, which needs a temperature above 0")

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty not in (None, 1)

    @property
    def counts_tokens(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)

    @property
    def takes_the_best(self) -> bool:
        return self.temperature == 0 and not self.penalizes

    def penalize(self, logits: Floats, token_ids: Integers | None, seen: Sequence[int]) -> Floats:
        """Lowers the logits of the tokens that the prompt or the continuation holds already."""
        if not self.penalizes:
            return logits
        places = np.unique(seen) if token_ids is None else np.isin(token_ids, seen)
        result, theirs = logits.copy(), logits[places]
        penalty = np.float32(self.repetition_penalty)
        result[places] = np.where(theirs < 0, theirs * penalty, theirs / penalty)
        return result

    def penalize_counts(self, logits: Floats, generated: Sequence[int]) -> Floats:
        """As OpenAI's API does, for all the logits. The prompt does not count."""
        tokens, counts = np.unique(np.array(generated, np.int64), return_counts=True)
        result = logits.copy()
        result[tokens] -= self.presence_penalty + self.frequency_penalty * counts
        return result

    def generator(self, draw: int) -> np.random.Generator:
        """One per request, so that batching does not change what is drawn."""
        return np.random.default_rng(None if self.seed is None else [self.seed, draw])

    def pick(self, logits: Floats, generator: np.random.Generator) -> int:
        best = _best_of(logits)
        if self.temperature == 0:
            return best
        candidates = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            candidates = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        weights = np.exp((logits[candidates].astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p < 1:
            order = np.argsort(-weights, kind="stable")
            kept = np.searchsorted(weights[order].cumsum(), self.top_p * weights.sum()) + 1
            candidates, weights = candidates[order[:kept]], weights[order[:kept]]
        return int(generator.choice(candidates, p=weights / weights.sum()))


class Logprob(NamedTuple):
    """By the model's own distribution, before any penalty, bias or temperature."""

    token: int
    value: float
    alternatives: list[tuple[int, float]]
    """The likeliest tokens with theirs, in falling order."""


def logprob_of(token: int, logits: Floats, alternatives: int) -> Logprob:
    shifted = logits - logits[_best_of(logits)]
    total, count = np.log(np.exp(shifted).sum(dtype=np.float64)), min(alternatives, len(logits))
    best = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    best.sort(key=lambda number: (-shifted[number], number))
    top = [(number, float(shifted[number] - total)) for number in best]
    return Logprob(token, float(shifted[token] - total), top)


def _best_of(logits: Floats) -> int:
    best = int(logits.argmax())  # or the first NaN
    if not np.isfinite(logits[best]):
        raise InputError(
            "the model's logits are not finite; if its activations or cache are float16, "
            "they may have overflowed, so try float32"
        )
    return best
