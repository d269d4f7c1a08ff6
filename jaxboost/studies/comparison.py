"""Intervals for scores from splits whose training rows overlap."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxboost.studies.folds import Split


class Estimate(NamedTuple):
    """A mean over splits, with its confidence interval."""

    mean: float
    standard_error: float
    low: float
    high: float
    p_value: float  # two-sided, against a mean of 0


def estimate(
    values: Float[np.ndarray, " splits"], splits: Sequence[Split], confidence: float
) -> Estimate:
    """Estimate the mean of a score or a difference, by Nadeau and Bengio's corrected resampled t.

    Splits share rows, so their scores are correlated, and the variance of the mean is taken to be
    (1 / splits + test rows / other rows) times that of one score.
    """
    from scipy import special

    mean = float(np.mean(values))
    degrees_of_freedom = len(values) - 1
    if degrees_of_freedom == 0 or not np.isfinite(mean):
        return Estimate(mean=mean, standard_error=np.nan, low=np.nan, high=np.nan, p_value=np.nan)
    overlap = np.mean(
        [len(split.test) / (len(split.train) + len(split.validation)) for split in splits]
    )
    error = float(np.sqrt((1 / len(values) + overlap) * np.var(values, ddof=1)))
    half_width = float(special.stdtrit(degrees_of_freedom, (1 + confidence) / 2)) * error
    p_value = 2 * special.stdtr(degrees_of_freedom, -abs(mean) / error) if error else mean == 0
    return Estimate(
        mean=mean,
        standard_error=error,
        low=mean - half_width,
        high=mean + half_width,
        p_value=float(p_value),
    )
