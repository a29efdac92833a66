"""Perplexity on a text, and how far a model's predictions are from a baseline's."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from sharktank_like.runtime.calls import Engine, Floats
from sharktank_like.runtime.generation import score
from sharktank_like.runtime.llm import require_tokenizer
from sharktank_like.runtime.perplexity_result import Perplexity
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import track

DEFAULT_WINDOW = 512
_RUN = 32
"""Neighbouring tokens are alike, so standard errors take runs of this many as independent."""


def measure_perplexity(
    engine: Engine,
    text: str,
    baseline: Engine | None = None,
    window: int | None = None,
    most_windows: int | None = None,
) -> Perplexity:
    """Scores consecutive windows, each by itself and with no special tokens."""
    engines = [engine] if baseline is None else [engine, baseline]
    return score_windows(engines, _cut_windows(engines, text, window)[:most_windows])


def score_windows(engines: Sequence[Engine], windows: Sequence[list[int]]) -> Perplexity:
    """A second engine is the baseline."""
    losses, divergences, agreements = np.zeros(len(engines)), [], []
    for tokens in track(windows, "Scoring"):
        logs = [_log_softmax(score(each, tokens)) for each in engines]
        losses -= [log[np.arange(len(tokens) - 1), tokens[1:]].sum(dtype=float) for log in logs]
        for ours, theirs in itertools.pairwise(logs):
            divergences.append((np.exp(theirs) * (theirs - ours)).sum(-1, dtype=float))
            agreements.append(ours.argmax(-1) == theirs.argmax(-1))

    count = sum(map(len, windows))
    perplexities = np.exp(losses / max(1, count - len(windows))).tolist()
    if not all(map(math.isfinite, perplexities)):
        raise InputError("the model's logits are not finite; if it runs in float16, try float32")
    if not divergences:
        return Perplexity(perplexities[0], count, len(windows))
    (kl, kl_error), (top1, top1_error) = map(_mean_and_error, (divergences, agreements))
    comparison = perplexities[1], kl, top1, kl_error, top1_error
    return Perplexity(perplexities[0], count, len(windows), *comparison)


def _mean_and_error(windows: Sequence[Floats]) -> tuple[float, float | None]:
    values = np.concatenate(windows).astype(float)
    sums = np.add.reduceat(values - values.mean(), range(0, len(values), _RUN))
    error = float(sums.std(ddof=1)) * len(sums) ** 0.5 / len(values) if len(sums) > 1 else None
    return float(values.mean()), error


def _cut_windows(engines: list[Engine], text: str, window: int | None) -> list[list[int]]:
    if len({engine.limits.vocabulary_size for engine in engines}) > 1:
        raise InputError("the baseline has another vocabulary, so the two cannot be compared")
    context = min(engine.limits.max_seq_len for engine in engines)
    window = min(DEFAULT_WINDOW, context) if window is None else window
    if not 2 <= window <= context:
        raise InputError(f"--window is from 2 to the context length of {context}, not {window}")
    tokens = require_tokenizer(engines[0].tokenizer).encode(text, special_tokens=False)
    if len(tokens) < 2:
        raise InputError(f"the text has {len(tokens)} tokens, and scoring needs at least 2")
    return [tokens[start : start + window] for start in range(0, len(tokens) - 1, window)]


def _log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
