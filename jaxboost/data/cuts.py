"""The boundaries between bins.

A bin is a byte. A column that needs more bins is seen by the trees as several features, its pages,
each of which has a run of the column's cuts.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int32, Int64, Real

MAX_BINS = 256
CATEGORIES_PER_PAGE = MAX_BINS - 2

_FLOAT32_INFINITY = 2.0**128 - 2.0**103  # from here on, a float64 rounds to infinity


class Cuts(NamedTuple):
    """A value's bin is the number of its feature's cuts that are at most the value.

    Missing values go in the last bin. It is theirs alone where `has_missing` is set; elsewhere
    they share it with the largest values (`unseen` parts them for rows that are only routed). The
    cuts of a categorical feature are consecutive codes, so its first and last bins hold all that
    are not on its page.

    Each feature's cuts ascend, and are followed by the largest number. That entry is blurred if
    the column holds a value that float32 takes for infinity.
    """

    values: Real[np.ndarray, " cuts"]
    is_ambiguous_in_float32: Bool[
        np.ndarray, " cuts"
    ]  # whether float32 would merge the training values there
    starts: Int64[np.ndarray, " features"]
    counts: Int32[np.ndarray, " features"]
    has_missing: Bool[np.ndarray, " features"]
    is_categorical: Bool[np.ndarray, " features"]
    column_of_feature: Int32[np.ndarray, " features"]  # the column of the table
    is_complete: Bool[np.ndarray, " features"]  # whether no training row counts as missing

    @property
    def is_cut(self) -> Bool[np.ndarray, " cuts"]:
        """False for the entry that follows each feature's cuts."""
        is_cut = np.ones(len(self.values), bool)
        is_cut[self.starts + self.counts] = False
        return is_cut

    @property
    def n_bins(self) -> Int32[np.ndarray, " features"]:
        return self.counts + 1 + self.has_missing


class SubFeature(NamedTuple):
    source: int
    cuts: Real[np.ndarray, " cuts"]
    is_ambiguous_in_float32: Bool[np.ndarray, " cuts"] | bool = False
    has_missing: bool = False
    is_categorical: bool = False
    is_complete: bool = False
    below: Real[np.ndarray, " cuts"] | None = None  # the greatest training value under each cut
    holds_infinity: bool = False


def is_infinite(value: float) -> bool:
    """Whether float32 takes it for +inf."""
    return float(value) >= _FLOAT32_INFINITY


def cuts_per_subfeature(has_missing: bool) -> int:
    return MAX_BINS - 1 - has_missing


def split_into_subfeatures(column: SubFeature) -> Iterator[SubFeature]:
    """A numeric column's cuts, as few features as will hold them."""
    size = cuts_per_subfeature(column.has_missing)
    if len(column.cuts) <= size:
        yield column
        return
    is_ambiguous_in_float32 = np.broadcast_to(column.is_ambiguous_in_float32, column.cuts.shape)
    for first in range(0, len(column.cuts), size):
        run = slice(first, first + size)
        below = None if column.below is None else column.below[run]
        yield column._replace(
            cuts=column.cuts[run], is_ambiguous_in_float32=is_ambiguous_in_float32[run], below=below
        )


def categorical_subfeature(source: int, first_code: int, n_categories: int) -> SubFeature:
    return SubFeature(
        source, np.arange(first_code, first_code + n_categories + 1), is_categorical=True
    )


def pack_cuts(pages: Sequence[SubFeature], dtype: np.dtype) -> Cuts:
    counts = np.array([len(page.cuts) for page in pages], np.int32)
    room = counts.astype(np.int64) + 1
    starts = np.cumsum(room) - room
    values = np.full(room.sum(), np.inf if dtype.kind == "f" else np.iinfo(dtype).max, dtype)
    is_ambiguous_in_float32 = np.zeros(len(values), bool)
    with np.errstate(over="ignore"):
        for start, page in zip(starts.tolist(), pages, strict=True):
            run = slice(start, start + len(page.cuts))
            values[run], is_ambiguous_in_float32[run] = page.cuts, page.is_ambiguous_in_float32
    return Cuts(
        values=values,
        is_ambiguous_in_float32=is_ambiguous_in_float32,
        starts=starts,
        counts=counts,
        has_missing=np.array([page.has_missing for page in pages], bool),
        is_categorical=np.array([page.is_categorical for page in pages], bool),
        column_of_feature=np.array([page.source for page in pages], np.int32),
        is_complete=np.array([page.is_complete for page in pages], bool),
    )


def working_dtype(dtype: np.dtype) -> np.dtype:
    """Whichever of float32, float64 and int64 holds such features without loss."""
    if dtype.kind in "iu" and dtype.itemsize == 8:
        return np.dtype(np.int64)
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64)


def cuts_for(features: np.dtype, cuts: Cuts) -> Cuts:
    """The cuts in the type in which to compare them with such features.

    It is the coarser of the two, so that 0.1 and float32(0.1) lie on one side of every cut.
    """
    dtypes = {cuts.values.dtype, working_dtype(features)}
    if len(dtypes) == 1:
        return cuts
    dtype = np.float32 if np.dtype(np.float32) in dtypes else np.float64
    with np.errstate(over="ignore"):
        return cuts._replace(values=cuts.values.astype(dtype, copy=False))
