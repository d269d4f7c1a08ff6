"""Moving cuts to the middle of the gaps between training values.

That changes no training row's bin, and sends a new value the way of the nearer training value.
"""

from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Float, Int64, Real

from jaxboost.data.cuts import Cuts, SubFeature, pack_cuts

_EXACT_HALVES = 2**52  # float64 holds every half of an integer below this
_SIGNIFICANT_DIGITS = 13
_EXACT_POWERS_OF_TEN = 22  # float64 holds 10**k exactly up to this k

Floats = Float[np.ndarray, " cuts"]
Integers = Int64[np.ndarray, " cuts"]
Numbers = Real[np.ndarray, " cuts"]


def _float_middle(below: Floats, above: Floats) -> Floats:
    """Return the midpoints as one would write them: 0.15, and not 0.15000000000000002.

    A new value of 0.15 then lies on the cut in float32 and float64 alike.
    """
    middle = below / 2 + above / 2
    if middle.dtype == np.float32:
        return middle
    magnitude = np.ceil(np.log10(np.maximum(np.abs(below), np.abs(above))))
    scale = 10.0 ** np.clip(_SIGNIFICANT_DIGITS - magnitude, 0, _EXACT_POWERS_OF_TEN)
    rounded = np.rint(middle * scale) / scale
    is_close = np.abs(rounded - middle) < 1e-3 * (above - below)
    return np.where(is_close, rounded, middle)


def _integer_middle(below: Integers, above: Integers) -> Integers:
    """Return ⌈(below + above) / 2⌉, with no sum that could overflow."""
    return (below >> 1) + (above >> 1) + ((below | above) & 1)


def _midpoints(below: Numbers, above: Numbers) -> Numbers:
    """Return the middle of each gap, or its upper end if the middle would round to the lower."""
    is_integer = below.dtype.kind == "i"
    middle = _integer_middle(below, above) if is_integer else _float_middle(below, above)
    parts_in_float32 = middle.astype(np.float32) > below.astype(np.float32)
    # If float32 merges the two ends anyway, it is enough that their own type parts them.
    is_ambiguous = above.astype(np.float32) == below.astype(np.float32)
    return np.where(parts_in_float32 | (is_ambiguous & (middle > below)), middle, above)


def pack_midway(
    features: Sequence[SubFeature], dtype: np.dtype, narrow: Collection[int] = ()
) -> Cuts:
    """Pack features whose cuts are training values, each moved halfway to the value below it.

    `narrow` lists the columns that were float32 before they joined a wider table.
    """
    cuts = pack_cuts(features, dtype)
    is_cut = cuts.is_cut
    values = cuts.values
    above = values[is_cut]
    lower_ends = [feature.cuts if feature.below is None else feature.below for feature in features]
    below = np.concatenate(lower_ends, dtype=dtype, casting="unsafe")

    # Cuts between integers lie on halves, if float64 can hold those.
    if dtype.kind == "i":
        ends = np.concatenate([below, above]).astype(np.float64)
        if np.abs(ends).max(initial=0) < _EXACT_HALVES:
            below = below.astype(np.float64)
            above = above.astype(np.float64)
            values = np.full(len(values), np.inf)
    with np.errstate(all="ignore"):
        middles = _midpoints(below, above)
        is_narrow = np.repeat(np.isin(cuts.column_of_feature, list(narrow)), cuts.counts)
        middles[is_narrow] = middles[is_narrow].astype(np.float32)
    values[is_cut] = middles
    is_ambiguous = cuts.is_ambiguous_in_float32
    is_ambiguous[~is_cut] = [feature.holds_infinity for feature in features]
    return cuts._replace(values=values, is_ambiguous_in_float32=is_ambiguous)
