"""Intervals for scores from splits whose training rows overlap."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxboost.studies.folds import Split


class Estimate(NamedTuple):
    mean: float
    standard_error: float
    low: float
    high: float
    p_value: float  # two-sided, against a mean of 0


def estimate(
    values: Float[np.ndarray, " splits"], splits: Sequence[Split], confidence: float
) -> Estimate:
    """Nadeau and Bengio's corrected resampled t.

    Splits share rows, so their scores are correlated, and the variance of the mean is taken to be
    (1 / splits + test rows / other rows) times that of one score.
    """
    from scipy import special

    mean, freedom = float(np.mean(values)), len(values) - 1
    if freedom == 0 or not np.isfinite(mean):
        return Estimate(mean, np.nan, np.nan, np.nan, np.nan)
    overlap = np.mean([len(own.test) / (len(own.train) + len(own.validation)) for own in splits])
    error = float(np.sqrt((1 / len(values) + overlap) * np.var(values, ddof=1)))
    half = float(special.stdtrit(freedom, (1 + confidence) / 2)) * error
    p_value = 2 * special.stdtr(freedom, -abs(mean) / error) if error else mean == 0
    return Estimate(mean, error, mean - half, mean + half, float(p_value))
