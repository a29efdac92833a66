"""How far a tensor of any shape and type is from its reference. This needs no torch."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

CONCLUSIVE_BELOW = 0.5
"""A wider tolerance would pass outputs that are far off."""


def relative_error(got: NDArray[Any], reference: NDArray[Any]) -> float:
    """Of floats, that of the worst row. Of anything else, the share of elements that differ.

    A row is measured against the typical row if that is longer, since its own terms may cancel.
    """
    if got.shape != reference.shape:
        return math.inf
    if "float" not in reference.dtype.name or reference.size == 0:
        return np.count_nonzero(got != reference) / max(reference.size, 1)
    # A mask's "minus infinity" would drown the rest of its row.
    masking = float(ml_dtypes.finfo(reference.dtype).max) / 2
    got, reference = (np.atleast_1d(x).astype(np.float64) for x in (got, reference))
    with np.errstate(invalid="ignore", divide="ignore"):
        if (is_apart := ~(np.abs(reference) < masking)).any():
            if not np.allclose(got[is_apart], reference[is_apart], rtol=0.01, equal_nan=True):
                return math.inf
            got, reference = (np.where(is_apart, 0, x) for x in (got, reference))
        differences, lengths = (np.linalg.norm(x, axis=-1) for x in (got - reference, reference))
        errors = differences / np.maximum(lengths, np.sqrt(np.mean(lengths**2)))
    return float(
        np.nan_to_num(np.where(differences == 0, 0, errors), nan=math.inf, posinf=math.inf).max()
    )
