"""Choosing the boundaries between bins: exact weighted quantiles, in the features' type."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int32, Real

from jaxboost.data.bins import MAX_BINS
from jaxboost.native.compiler import kernel
from jaxboost.native.host import core_count, map_on_cores

_COPIED_FEATURES = 16  # a cache line of float32: each pass over the table uses all that it reads
_CELLS_PER_COPY = 1 << 14


class Cuts(NamedTuple):
    """A value's bin is the number of its feature's cuts that are at most the value.

    Missing values go in the last bin. It is theirs alone where `has_missing` is set; elsewhere
    they share it with the largest values, and so always go right.
    """

    values: Real[np.ndarray, "features 256"]  # ascending, then filled with the largest number
    counts: Int32[np.ndarray, " features"]
    has_missing: Bool[np.ndarray, " features"]

    @property
    def n_bins(self) -> Int32[np.ndarray, " features"]:
        return self.counts + 1 + self.has_missing


def working_dtype(dtype: np.dtype) -> np.dtype:
    """Whichever of float32, float64 and int64 holds such features without loss."""
    if dtype.kind in "iu" and dtype.itemsize == 8:
        return np.dtype(np.int64)
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize <= 4 else np.float64)


def comparison_dtype(cuts: np.dtype, features: np.dtype) -> np.dtype:
    """The type in which to compare new features with cuts.

    It is the coarser of the two, since a cut is a training value: 0.1 must equal float32(0.1).
    """
    dtypes = {cuts, working_dtype(features)}
    if len(dtypes) == 1:
        return cuts
    return np.dtype(np.float32 if np.dtype(np.float32) in dtypes else np.float64)


def narrowed(cuts: Cuts, dtype: np.dtype) -> Cuts | None:
    """The cuts as floats of at most that precision, or None if that would merge any."""
    with np.errstate(over="ignore"):
        values = cuts.values.astype(np.float32 if cuts.values.dtype == np.float32 else dtype)
    is_merged = (values[:, 1:] == values[:, :-1]) & (cuts.values[:, 1:] != cuts.values[:, :-1])
    return None if is_merged.any() else cuts._replace(values=values)


def pack_cuts(
    cuts: list[np.ndarray], has_missing: Bool[np.ndarray, " features"], dtype: np.dtype
) -> Cuts:
    largest = np.inf if dtype.kind == "f" else np.iinfo(dtype).max
    values = np.full((len(cuts), MAX_BINS), largest, dtype)
    with np.errstate(over="ignore"):
        for row, own in zip(values, cuts, strict=True):
            row[: len(own)] = own
    return Cuts(values, np.array([len(own) for own in cuts], np.int32), has_missing)


@kernel
def _choose_starts(weight_below: np.ndarray, total: float, chosen: np.ndarray) -> int:
    """Choose the distinct values that start a bin; `weight_below` omits the smallest value.

    Each bin aims at an equal share of the weight that is left, so a heavy value uses up one bin
    and not many.
    """
    count, index, used = 0, 0, 0.0
    while count < chosen.size and index < weight_below.size:
        if weight_below.size - index > chosen.size - count:
            target = used + (total - used) / (chosen.size - count + 1)
            while index + 1 < weight_below.size and (
                weight_below[index] + weight_below[index + 1] < 2 * target
            ):
                index += 1
        chosen[count], used = index, weight_below[index]
        count, index = count + 1, index + 1
    return count


def _column_cuts(
    column: Real[np.ndarray, " rows"], weight: Float[np.ndarray, " rows"] | None, max_bin: int
) -> tuple[np.ndarray, bool]:
    if weight is None:
        column.sort()
    else:
        order = np.argsort(column)
        column, weight = column[order], weight[order]
    has_missing = bool(np.isnan(column[-1]))
    if has_missing:
        column = column[: np.searchsorted(column, column[-1])]
    starts = np.flatnonzero(column[1:] != column[:-1]) + 1
    if weight is None:
        weight_below, total = starts.astype(np.float64), float(len(column))
    else:
        running = np.cumsum(weight[: len(column)], dtype=np.float64)
        weight_below, total = running[starts - 1], running[-1] if len(column) else 0.0
    chosen = np.empty(min(max_bin, MAX_BINS - has_missing) - 1, np.int64)
    count = _choose_starts(weight_below, total, chosen)
    return column[starts[chosen[:count]]], has_missing


def find_cuts(
    X: Real[np.ndarray, "rows features"], weight: Float[np.ndarray, " rows"] | None, max_bin: int
) -> Cuts:
    """Cuts that give each feature at most `max_bin` bins of values. Weight 0 has no say."""
    n_rows, n_features = X.shape
    dtype = working_dtype(X.dtype)
    kept = slice(None) if weight is None or weight.all() else weight > 0
    if weight is not None:
        weight = weight[kept]
        weight = weight if np.ptp(weight) > 0 else None
    # The copies of all threads together stay within a quarter of the table.
    width = int(np.clip(n_features // (4 * core_count()), 1, _COPIED_FEATURES))
    step = _CELLS_PER_COPY // width

    def group_cuts(first: int) -> list[tuple[np.ndarray, bool]]:
        group = X[:, first : first + width]
        columns = np.empty(group.shape[::-1], dtype)
        for start in range(0, n_rows, step):
            columns[:, start : start + step] = group[start : start + step].T
        return [_column_cuts(column[kept], weight, max_bin) for column in columns]

    groups = map_on_cores(group_cuts, range(0, n_features, width), work=5 * X.size)
    cuts, has_missing = zip(*(column for group in groups for column in group), strict=True)
    return pack_cuts(list(cuts), np.array(has_missing), dtype)
