"""Finding the number that a user has named to mean missing."""

import numpy as np
from jaxtyping import Bool, Real

from jaxboost.data.arrays import as_floats

_EXACT_INTEGERS = 2**53


def spellings(missing: float) -> set[float]:
    """The float64 values that stand for it: -999.9 has become -999.900024 if it was ever float32.

    A whole number stands only for itself, since its neighbours may be real values.
    """
    is_whole = missing.is_integer() and abs(missing) < _EXACT_INTEGERS
    with np.errstate(over="ignore"):
        narrow = np.float32(missing)
    if is_whole or not np.isfinite(narrow):
        return {missing}
    if float(narrow) == missing:
        return {missing, float(str(narrow))}
    return {missing, float(narrow)}


def is_sentinel(values: Real[np.ndarray, "*shape"], missing: float) -> Bool[np.ndarray, "*shape"]:
    with np.errstate(over="ignore"):
        found = values == missing
        for spelling in spellings(missing) - {missing}:
            found |= values == spelling
    return found


def without_sentinel(
    name: str, values: Real[np.ndarray, "*shape"], missing: float
) -> Real[np.ndarray, "*shape"]:
    """The values with NaN for the sentinel; the same array if it is not there."""
    if np.isnan(missing) or not (is_missing := is_sentinel(values, missing)).any():
        return values
    return values.__array_namespace__().where(is_missing, np.nan, as_floats(name, values))
