"""The boundaries between bins.

A *column* is one of the user's table, and a *feature* is what a tree splits on. They are usually
the same. But a bin is a byte, so a column that needs more than 256 is seen by the trees as several
features, its sub-features, each of which has a run of the column's cuts.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int32, Int64, Real

MAX_BINS = 256
CATEGORIES_PER_SUBFEATURE = MAX_BINS - 2  # the first and last bins are for all other codes

_FLOAT32_INFINITY = 2.0**128 - 2.0**103  # from here on, a float64 rounds to infinity


class Cuts(NamedTuple):
    """Every feature's cuts, end to end. A value's bin is the number that are at most the value.

    Attributes:
        values: Each feature's cuts in ascending order, followed by the largest number of the type.
        is_ambiguous_in_float32: Whether float32 would merge the training values on the two sides
            of a cut. For the entry that follows a feature's cuts, whether the column holds a value
            that float32 takes for infinity.
        starts: Where each feature's cuts begin in `values`.
        counts: How many cuts each feature has.
        has_missing: Whether the last bin, where missing values go, is theirs alone. If not, they
            share it with the largest values (`unseen` parts them for rows that are only routed).
        is_categorical: Whether the cuts are consecutive codes. The first and last bins then hold
            all codes that belong to the column's other sub-features.
        column_of_feature: The column of the table that each feature is read from.
        is_complete: Whether no training row counts as missing.
    """

    values: Real[np.ndarray, " cuts"]
    is_ambiguous_in_float32: Bool[np.ndarray, " cuts"]
    starts: Int64[np.ndarray, " features"]
    counts: Int32[np.ndarray, " features"]
    has_missing: Bool[np.ndarray, " features"]
    is_categorical: Bool[np.ndarray, " features"]
    column_of_feature: Int32[np.ndarray, " features"]
    is_complete: Bool[np.ndarray, " features"]

    @property
    def is_cut(self) -> Bool[np.ndarray, " cuts"]:
        """Which entries of `values` are cuts: all but the one that follows each feature's."""
        is_cut = np.ones(len(self.values), bool)
        is_cut[self.starts + self.counts] = False
        return is_cut

    @property
    def n_features(self) -> int:
        return len(self.counts)

    @property
    def n_bins(self) -> Int32[np.ndarray, " features"]:
        return self.counts + 1 + self.has_missing


class SubFeature(NamedTuple):
    """One feature's cuts, before `pack_cuts` joins them. `Cuts` explains the shared fields."""

    column: int
    cuts: Real[np.ndarray, " cuts"]
    is_ambiguous_in_float32: Bool[np.ndarray, " cuts"] | bool = False
    has_missing: bool = False
    is_categorical: bool = False
    is_complete: bool = False
    below: Real[np.ndarray, " cuts"] | None = None  # the greatest training value under each cut
    holds_infinity: bool = False  # as float32 sees the column


def is_infinite_in_float32(value: float) -> bool:
    """Return whether float32 takes a value for +inf."""
    return float(value) >= _FLOAT32_INFINITY


def cuts_per_subfeature(has_missing: bool) -> int:
    """Return the most cuts whose bins a byte can number."""
    return MAX_BINS - 1 - has_missing


def split_into_subfeatures(whole: SubFeature) -> Iterator[SubFeature]:
    """Divide all of a numeric column's cuts among as few features as will hold them."""
    size = cuts_per_subfeature(whole.has_missing)
    if len(whole.cuts) <= size:
        yield whole
        return
    is_ambiguous = np.broadcast_to(whole.is_ambiguous_in_float32, whole.cuts.shape)
    for first in range(0, len(whole.cuts), size):
        run = slice(first, first + size)
        yield whole._replace(
            cuts=whole.cuts[run],
            is_ambiguous_in_float32=is_ambiguous[run],
            below=None if whole.below is None else whole.below[run],
        )


def categorical_subfeature(column: int, first_code: int, n_categories: int) -> SubFeature:
    """Return a feature that gives a bin to each of some consecutive codes."""
    cuts = np.arange(first_code, first_code + n_categories + 1)
    return SubFeature(column=column, cuts=cuts, is_categorical=True)


def pack_cuts(features: Sequence[SubFeature], dtype: np.dtype) -> Cuts:
    """Lay the features' cuts end to end, in that type."""
    counts = np.array([len(feature.cuts) for feature in features], np.int32)
    lengths = counts.astype(np.int64) + 1
    starts = np.cumsum(lengths) - lengths
    largest = np.inf if dtype.kind == "f" else np.iinfo(dtype).max
    values = np.full(lengths.sum(), largest, dtype)
    is_ambiguous = np.zeros(len(values), bool)
    with np.errstate(over="ignore"):
        for start, feature in zip(starts.tolist(), features, strict=True):
            run = slice(start, start + len(feature.cuts))
            values[run] = feature.cuts
            is_ambiguous[run] = feature.is_ambiguous_in_float32
    return Cuts(
        values=values,
        is_ambiguous_in_float32=is_ambiguous,
        starts=starts,
        counts=counts,
        has_missing=np.array([feature.has_missing for feature in features], bool),
        is_categorical=np.array([feature.is_categorical for feature in features], bool),
        column_of_feature=np.array([feature.column for feature in features], np.int32),
        is_complete=np.array([feature.is_complete for feature in features], bool),
    )


def working_dtype(dtype: np.dtype) -> np.dtype:
    """Return whichever of float32, float64 and int64 holds such features without loss."""
    if dtype.kind in "iu" and dtype.itemsize == 8:
        return np.dtype(np.int64)
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64)


def cuts_for(feature_dtype: np.dtype, cuts: Cuts) -> Cuts:
    """Convert the cuts to the type in which to compare them with such features.

    It is the coarser of the two, so that 0.1 and float32(0.1) lie on one side of every cut.
    """
    dtypes = {cuts.values.dtype, working_dtype(feature_dtype)}
    if len(dtypes) == 1:
        return cuts
    dtype = np.float32 if np.dtype(np.float32) in dtypes else np.float64
    with np.errstate(over="ignore"):
        return cuts._replace(values=cuts.values.astype(dtype, copy=False))
