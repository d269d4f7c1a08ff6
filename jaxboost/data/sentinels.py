"""Finding the sentinel: the number that a user has named to mean missing."""

import numpy as np
from jaxtyping import Bool, Shaped

from jaxboost.data.arrays import EXACT_INTEGERS, as_floats


def spellings(missing: float) -> set[float]:
    """Return the float64 values that stand for the sentinel.

    -999.9 has become -999.900024 if it was ever float32. A whole number stands only for itself,
    since its neighbours may be real values.
    """
    is_whole = missing.is_integer() and abs(missing) < EXACT_INTEGERS
    with np.errstate(over="ignore"):
        narrow = np.float32(missing)
    if is_whole or not np.isfinite(narrow):
        return {missing}
    if float(narrow) == missing:
        return {missing, float(str(narrow))}
    return {missing, float(narrow)}


def is_sentinel(values: Shaped[np.ndarray, "*shape"], missing: float) -> Bool[np.ndarray, "*shape"]:
    """Return which values are the sentinel, in any of its spellings."""
    with np.errstate(over="ignore"):
        is_match = values == missing
        for spelling in spellings(missing) - {missing}:
            is_match |= values == spelling
    return is_match


def without_sentinel(
    name: str, values: Shaped[np.ndarray, "*shape"], missing: float
) -> Shaped[np.ndarray, "*shape"]:
    """Return the values with NaN for the sentinel; the same array if it is not there."""
    if np.isnan(missing):
        return values
    is_missing = is_sentinel(values, missing)
    if not is_missing.any():
        return values
    # A JAX array is to stay on its device.
    return values.__array_namespace__().where(is_missing, np.nan, as_floats(name, values))
