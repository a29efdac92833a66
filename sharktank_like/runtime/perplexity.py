"""Perplexity on a text, and how far a model's predictions are from a baseline's."""

import math
from dataclasses import dataclass

import numpy as np

from sharktank_like.runtime.calls import Engine, Floats
from sharktank_like.runtime.generation import score
from sharktank_like.runtime.llm import require_tokenizer
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import track

DEFAULT_WINDOW = 512


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    tokens: int
    windows: int
    baseline_perplexity: float | None = None
    kl_divergence: float | None = None
    """The mean of KL(baseline || model) over all positions, in nats."""
    top1_agreement: float | None = None


def measure_perplexity(
    engine: Engine,
    text: str,
    baseline: Engine | None = None,
    window: int | None = None,
    most_windows: int | None = None,
) -> Perplexity:
    """Scores consecutive windows, each by itself and with no special tokens."""
    engines = [engine] if baseline is None else [engine, baseline]
    windows = _cut_windows(engines, text, window)[:most_windows]
    losses, divergence, agreements = np.zeros(len(engines)), 0.0, 0
    for tokens in track(windows, "Scoring"):
        logs = [_log_softmax(score(each, tokens)) for each in engines]
        losses -= [log[np.arange(len(tokens) - 1), tokens[1:]].sum(dtype=float) for log in logs]
        if baseline is not None:
            ours, theirs = logs
            divergence += float((np.exp(theirs) * (theirs - ours)).sum(dtype=float))
            agreements += int((ours.argmax(-1) == theirs.argmax(-1)).sum())

    count = sum(map(len, windows))
    perplexities = np.exp(losses / (count - len(windows))).tolist()
    if not all(map(math.isfinite, perplexities)):
        raise InputError("the model's logits are not finite; if it runs in float16, try float32")
    if baseline is None:
        return Perplexity(perplexities[0], count, len(windows))
    comparison = perplexities[1], divergence / count, agreements / count
    return Perplexity(perplexities[0], count, len(windows), *comparison)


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
