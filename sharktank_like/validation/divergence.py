"""The end-to-end measure: KL divergence, against how far rounding alone moves the model."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharktank_like.validation.report import F32_TOLERANCE

Array = NDArray[Any]

_NOISE_MARGIN = 9
"""Two correct runs whose roundings have drifted apart differ by about twice the noise."""
_MOST_SHARE_OF_ZEROS, _MOST_NATS = 0.25, 1.0


def log_probabilities(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergences(reference: Array, logits: Array) -> Array:
    """KL(reference ‖ logits) of each row, in nats. Infinite where either is not finite."""
    expected, got = log_probabilities(reference), log_probabilities(logits)
    with np.errstate(invalid="ignore"):
        nats = (np.exp(expected) * (expected - got)).sum(-1)
    return np.where(np.isfinite(nats), np.maximum(nats, 0), math.inf)


def limit_for(reference: Array, noise: Array) -> float:
    """For the mean over `reference`'s rows. `noise` has the divergences of those and others.

    A few rows may all be noisy ones, so they are held to as many of the noisiest.
    """
    noisiest = np.sort(noise[np.isfinite(noise)])[-len(reference) :]
    summing = F32_TOLERANCE**2 / 2 * np.square(reference, dtype=np.float64).mean()
    limit = _NOISE_MARGIN * noisiest.sum() / max(1, len(noisiest)) + summing
    return max(float(limit), 1e-12) if np.isfinite(limit) else 1e-12


def is_conclusive(limit: float, of_zeros: float) -> bool:
    """Whether passing means anything. `of_zeros` is what logits that are all 0 would score."""
    return limit < min(_MOST_SHARE_OF_ZEROS * of_zeros, _MOST_NATS)
