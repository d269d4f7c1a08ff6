"""Choosing cuts: exact weighted quantiles, in the features' own type.

The cuts that are found here lie on training values; `midpoints` then moves them into the gaps.
"""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Float64, Int64, Real, Shaped

from jaxboost.data.cuts import (
    CATEGORIES_PER_SUBFEATURE,
    MAX_BINS,
    Cuts,
    SubFeature,
    categorical_subfeature,
    is_infinite_in_float32,
    split_into_subfeatures,
    working_dtype,
)
from jaxboost.data.midpoints import pack_midway
from jaxboost.data.schema import Matrix, Schema
from jaxboost.data.shares import WeightBelow, fair_cuts
from jaxboost.data.sparse import SciPyMatrix, SparseTable
from jaxboost.native.host import core_count, map_on_cores

MAX_CATEGORIES = 64 * CATEGORIES_PER_SUBFEATURE

_COLUMNS_PER_COPY = 16  # a cache line of float32: each pass over the table uses all that it reads
_CELLS_PER_COPY = 1 << 14

Weights = Shaped[np.ndarray, " rows"] | None
# From the weight below each gap, the total weight and the number of cuts, to the chosen gaps.
ChooseCuts = Callable[[WeightBelow, float, int], Int64[np.ndarray, " cuts"]]


def _is_ambiguous_in_float32(
    ascending: Real[np.ndarray, " rows"], gap_ends: Int64[np.ndarray, " gaps"]
) -> Bool[np.ndarray, " gaps"]:
    """Return whether float32 merges the values on the two sides of each gap."""
    with np.errstate(over="ignore"):
        return ascending[gap_ends].astype(np.float32) == ascending[gap_ends - 1].astype(np.float32)


def _avoid_ambiguous_gaps(
    ascending: Real[np.ndarray, " rows"],
    gap_ends: Int64[np.ndarray, " gaps"],
    weight_below: WeightBelow,
    chosen: Int64[np.ndarray, " cuts"],
    max_moved_weight: float,
) -> Int64[np.ndarray, " kept_cuts"]:
    """Move cuts up to gaps that float32 has too, if that moves little weight between bins.

    Among a million float64 values a few neighbours always merge, which would forbid an export.
    """
    if ascending.dtype == np.float32:
        return chosen
    if not _is_ambiguous_in_float32(ascending, gap_ends[chosen]).any():
        return chosen
    # One more gap, infinitely far off, serves the cuts that have no clear gap above them.
    clear_gaps = np.flatnonzero(~_is_ambiguous_in_float32(ascending, gap_ends))
    clear_gaps = np.append(clear_gaps, len(gap_ends))
    moved = clear_gaps[np.searchsorted(clear_gaps, chosen)]
    moved_weight = np.append(weight_below, np.inf)[moved] - weight_below[chosen]
    return np.unique(np.where(moved_weight <= max_moved_weight, moved, chosen))


def column_cuts(
    column: int,
    values: Real[np.ndarray, " rows"],
    weight: Weights,
    max_bin: int,
    choose: ChooseCuts,
) -> SubFeature:
    """Find the value that starts each bin but the first. This may sort `values` in place.

    The result holds all of the column's cuts, which may be too many for one feature.
    """
    if weight is None:
        values.sort()
    else:
        order = np.argsort(values)
        values = values[order]
        weight = weight[order]
    has_missing = bool(np.isnan(values[-1]))  # NaN sorts last
    if has_missing:
        values = values[: np.searchsorted(values, values[-1])]

    # A cut can lie in any gap between distinct values. A gap is known by the row just above it.
    ends_gap = np.zeros(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=ends_gap[1:])
    gap_ends = np.flatnonzero(ends_gap)
    n_cuts = max_bin - 1 - (has_missing and max_bin == MAX_BINS)  # so that one feature is enough
    if len(gap_ends) > n_cuts:
        if weight is None:
            weight_below: WeightBelow = gap_ends
            total = float(len(values))
        else:
            running_weight = np.cumsum(weight[: len(values)], dtype=np.float64)
            weight_below = running_weight[gap_ends - 1]
            total = float(running_weight[-1])
        chosen = choose(weight_below, total, n_cuts)
        quarter_of_a_bin = total / max_bin / 4
        chosen = _avoid_ambiguous_gaps(values, gap_ends, weight_below, chosen, quarter_of_a_bin)
        gap_ends = gap_ends[chosen]
    is_ambiguous = values.dtype != np.float32 and _is_ambiguous_in_float32(values, gap_ends)
    return SubFeature(
        column=column,
        cuts=values[gap_ends],
        is_ambiguous_in_float32=is_ambiguous,
        has_missing=has_missing,
        is_complete=not has_missing,
        below=values[gap_ends - 1],
        holds_infinity=len(values) > 0 and is_infinite_in_float32(values[-1]),
    )


def categorical_features(
    column: int, counts: Real[np.ndarray, " categories"], has_missing: bool
) -> Iterator[SubFeature]:
    """Divide a categorical column, whose codes are in order of frequency, into features.

    Beyond the first feature, the codes that get a bin end with the last that occurs twice.
    """
    is_kept = counts[:MAX_CATEGORIES] >= 2
    is_kept[:CATEGORIES_PER_SUBFEATURE] = counts[:CATEGORIES_PER_SUBFEATURE] >= 1
    n_used = 1 + int(np.flatnonzero(is_kept).max(initial=-1))
    for first in range(0, max(n_used, 1), CATEGORIES_PER_SUBFEATURE):
        n_categories = min(n_used - first, CATEGORIES_PER_SUBFEATURE)
        # Later categories share a feature's last bin with missing values.
        is_complete = not has_missing and not counts[first + n_categories :].any()
        yield categorical_subfeature(column, first, n_categories)._replace(is_complete=is_complete)


def _exactly_summable(weight: Weights) -> Float64[np.ndarray, " rows"] | None:
    """Scale weights to whole numbers, so that no sum depends on the order of the rows.

    Returns None if all are equal, since a plain sort is then enough.
    """
    if weight is None or weight.min() == weight.max():
        return None
    _, exponent = np.frexp(weight.sum(dtype=np.float64))
    return np.round(np.ldexp(weight.astype(np.float64), 51 - exponent))


def _dense_features(
    X: Shaped[np.ndarray, "rows columns"],
    schema: Schema,
    weight: Weights,
    max_bin: int,
    choose: ChooseCuts,
) -> list[SubFeature]:
    """Find the cuts of a dense table, on all cores, copying a few columns at a time to sort."""
    n_rows, n_columns = X.shape
    dtype = working_dtype(X.dtype)
    counted_rows = slice(None) if weight is None or weight.all() else weight > 0
    weight = None if weight is None else weight[counted_rows]
    whole_weight = _exactly_summable(weight)
    # The copies of all threads together stay within a quarter of the table.
    group_size = int(np.clip(n_columns // (4 * core_count()), 1, _COLUMNS_PER_COPY))
    rows_per_copy = n_rows if X.flags.f_contiguous else _CELLS_PER_COPY // group_size

    def features_of_column(column: int, values: np.ndarray) -> Iterator[SubFeature]:
        if column in schema.categories:
            is_present = ~np.isnan(values)
            repeats = None if weight is None else np.maximum(weight[is_present], 1)
            counts = np.bincount(values[is_present].astype(np.intp), repeats)
            return categorical_features(column, counts, has_missing=not is_present.all())
        return split_into_subfeatures(column_cuts(column, values, whole_weight, max_bin, choose))

    def features_of_group(first_column: int) -> list[SubFeature]:
        group = X[:, first_column : first_column + group_size]
        by_column = np.empty(group.shape[::-1], dtype)
        for start in range(0, n_rows, rows_per_copy):
            rows = slice(start, start + rows_per_copy)
            by_column[:, rows] = group[rows].T
        features: list[SubFeature] = []
        for column, values in enumerate(by_column, first_column):
            features += features_of_column(column, values[counted_rows])
        return features

    groups = map_on_cores(features_of_group, range(0, n_columns, group_size), work=5 * X.size)
    return [feature for group in groups for feature in group]


def _indicator_features(
    by_column: SciPyMatrix, values: Real[np.ndarray, " entries"]
) -> dict[int, SubFeature]:
    """Find, all at once, the one cut of each CSC column that holds only zeros and one other value.

    One-hot columns are such, and there may be millions of them.
    """
    lengths = np.diff(by_column.indptr)
    columns = np.flatnonzero(lengths)
    lowest = np.minimum.reduceat(values, by_column.indptr[columns])
    highest = np.maximum.reduceat(values, by_column.indptr[columns])
    has_zeros = lengths[columns] < by_column.shape[0]
    is_indicator = (lowest == highest) & has_zeros & (np.abs(lowest) > 1e-30)
    pairs = np.sort(np.column_stack([lowest, np.zeros_like(lowest)])[is_indicator], axis=1)
    return {
        column: SubFeature(column=column, cuts=pair[1:], is_complete=True, below=pair[:1])
        for column, pair in zip(columns[is_indicator].tolist(), pairs, strict=True)
    }


def _sparse_features(
    X: SparseTable, weight: Weights, max_bin: int, choose: ChooseCuts
) -> list[SubFeature]:
    """Find the cuts of a sparse table. A column's absent entries count as one heavy value."""
    if weight is not None and not weight.all():
        X = X[weight > 0]
        weight = weight[weight > 0]
    whole_weight = _exactly_summable(weight)
    total_weight = len(X) if whole_weight is None else whole_weight.sum()
    by_column = X.matrix.tocsc()
    starts = by_column.indptr
    all_values = by_column.data.astype(working_dtype(X.dtype), copy=False)
    fill = np.array([X.fill], all_values.dtype)
    indicators = _indicator_features(by_column, all_values) if X.fill == 0 else {}

    features: list[SubFeature] = []
    # Empty columns get no feature, but the trees need at least one.
    for column in np.flatnonzero(np.diff(starts)).tolist() or [0]:
        if column in indicators:
            features.append(indicators[column])
            continue
        entries = slice(starts[column], starts[column + 1])
        values = all_values[entries]
        has_absent = len(values) < len(X)
        if whole_weight is not None:
            weights = whole_weight[by_column.indices[entries]]
        elif len(values) and (values == values[0]).all():
            weights = np.array([len(values)], float)
            values = values[:1].copy()
        else:
            values, weights = np.unique(values, return_counts=True)
        if has_absent:
            values = np.concatenate([values, fill])
            weights = np.concatenate([weights, [total_weight - weights.sum()]])
        features += split_into_subfeatures(column_cuts(column, values, weights, max_bin, choose))
    return features


def find_features(
    X: Matrix, schema: Schema, weight: Weights, max_bin: int, choose: ChooseCuts
) -> list[SubFeature]:
    """Return the features of every column, with cuts that still lie on training values."""
    if isinstance(X, SparseTable):
        return _sparse_features(X, weight, max_bin, choose)
    return _dense_features(X, schema, weight, max_bin, choose)


def find_cuts(X: Matrix, schema: Schema, weight: Weights, max_bin: int) -> Cuts:
    """Find cuts that give each numeric column at most `max_bin` bins. Weight 0 has no say."""
    features = find_features(X, schema, weight, max_bin, fair_cuts)
    return pack_midway(features, working_dtype(X.dtype), schema.narrow)
