"""Moving cuts to the middle of the gaps between training values."""

from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Float, Int64, Real

from jaxboost.data.cuts import Cuts, SubFeature, pack_cuts

_EXACT_HALVES = 2**52  # float64 holds every half of an integer below this
_DIGITS = 13
_EXACT_POWERS_OF_TEN = 22

Floats = Float[np.ndarray, " cuts"]
Numbers = Real[np.ndarray, " cuts"]


def _middle(below: Floats, above: Floats) -> Floats:
    """The midpoint as one would write it: 0.15, and not 0.15000000000000002.

    A new value of 0.15 then lies on the cut in float32 and float64 alike.
    """
    middle = below / 2 + above / 2
    if middle.dtype == np.float32:
        return middle
    magnitude = np.ceil(np.log10(np.maximum(np.abs(below), np.abs(above))))
    scale = 10.0 ** np.clip(_DIGITS - magnitude, 0, _EXACT_POWERS_OF_TEN)
    rounded = np.rint(middle * scale) / scale
    return np.where(np.abs(rounded - middle) < 1e-3 * (above - below), rounded, middle)


def _integer_middle(
    below: Int64[np.ndarray, " cuts"], above: Int64[np.ndarray, " cuts"]
) -> Int64[np.ndarray, " cuts"]:
    """Rounded up, and with no sum that could overflow."""
    return (below >> 1) + (above >> 1) + ((below | above) & 1)


def _midpoints(below: Numbers, above: Numbers) -> Numbers:
    """Where the middle would round to the lower value, the cut stays on the upper one."""
    middle = _integer_middle(below, above) if below.dtype.kind == "i" else _middle(below, above)
    parts_in_float32 = middle.astype(np.float32) > below.astype(np.float32)
    is_ambiguous_in_float32 = above.astype(np.float32) == below.astype(np.float32)
    return np.where(parts_in_float32 | (is_ambiguous_in_float32 & (middle > below)), middle, above)


def pack_midway(pages: Sequence[SubFeature], dtype: np.dtype, narrow: Collection[int] = ()) -> Cuts:
    """Pack pages whose cuts are training values, each moved halfway to the value below it.

    `narrow` lists the columns that were float32 before they joined a wider table.
    """
    cuts = pack_cuts(pages, dtype)
    lower = [page.cuts if page.below is None else page.below for page in pages]
    below = np.concatenate(lower, dtype=dtype, casting="unsafe")
    is_cut = cuts.is_cut
    above, values = cuts.values[is_cut], cuts.values

    ends = np.concatenate([below, above])
    if dtype.kind == "i" and np.abs(ends.astype(np.float64)).max(initial=0) < _EXACT_HALVES:
        below, above = below.astype(np.float64), above.astype(np.float64)
        values = np.full(len(values), np.inf)
    with np.errstate(all="ignore"):
        middles = _midpoints(below, above)
        is_narrow = np.repeat(np.isin(cuts.column_of_feature, list(narrow)), cuts.counts)
        middles[is_narrow] = middles[is_narrow].astype(np.float32)
    values[is_cut] = middles
    is_ambiguous_in_float32 = cuts.is_ambiguous_in_float32
    is_ambiguous_in_float32[~is_cut] = [page.holds_infinity for page in pages]
    return cuts._replace(values=values, is_ambiguous_in_float32=is_ambiguous_in_float32)
