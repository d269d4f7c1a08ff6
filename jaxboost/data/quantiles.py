"""Choosing cuts: exact weighted quantiles, in the features' own type.

The pages that are found here cut at training values; `midpoints` then moves those cuts.
"""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Float, Int64, Real

from jaxboost.data import cuts as paging
from jaxboost.data.cuts import CATEGORIES_PER_PAGE, MAX_BINS, Cuts, SubFeature, working_dtype
from jaxboost.data.midpoints import pack_midway
from jaxboost.data.schema import Matrix, Schema
from jaxboost.data.shares import WeightBelow, fair_cuts
from jaxboost.data.sparse import SparseTable
from jaxboost.native.host import core_count, map_on_cores

MAX_CATEGORIES = 64 * CATEGORIES_PER_PAGE

_COPIED_FEATURES = 16  # a cache line of float32: each pass over the table uses all that it reads
_CELLS_PER_COPY = 1 << 14

Weights = Float[np.ndarray, " rows"] | None
# From the weight below each gap, the total weight and the number of cuts, to the chosen gaps.
ChooseCuts = Callable[[WeightBelow, float, int], Int64[np.ndarray, " cuts"]]


def _is_ambiguous_in_float32(
    column: np.ndarray, starts: Int64[np.ndarray, " cuts"]
) -> Bool[np.ndarray, " cuts"]:
    with np.errstate(over="ignore"):
        return column[starts].astype(np.float32) == column[starts - 1].astype(np.float32)


def _clear_of_blur(
    column: np.ndarray,
    starts: np.ndarray,
    weight_below: np.ndarray,
    chosen: np.ndarray,
    slack: float,
) -> Int64[np.ndarray, " cuts"]:
    """Move cuts to where float32 keeps the values apart too, if that moves little weight.

    Among a million float64 values a few neighbours always merge, which would forbid an export.
    """
    if not _is_ambiguous_in_float32(column, starts[chosen]).any():
        return chosen
    clear = np.append(np.flatnonzero(~_is_ambiguous_in_float32(column, starts)), len(starts))
    moved = clear[np.searchsorted(clear, chosen)]
    is_near = np.append(weight_below, np.inf)[moved] - weight_below[chosen] <= slack
    return np.unique(np.where(is_near, moved, chosen))


def column_cuts(
    source: int,
    column: Real[np.ndarray, " rows"],
    weight: Weights,
    max_bin: int,
    choose: ChooseCuts,
) -> SubFeature:
    """Find the value that starts each bin but the first. This may sort the column in place."""
    if weight is None:
        column.sort()
    else:
        order = np.argsort(column)
        column, weight = column[order], weight[order]
    has_missing = bool(np.isnan(column[-1]))
    if has_missing:
        column = column[: np.searchsorted(column, column[-1])]
    is_new = np.zeros(len(column), bool)
    np.not_equal(column[1:], column[:-1], out=is_new[1:])
    starts = np.flatnonzero(is_new)
    n_cuts = max_bin - 1 - (has_missing and max_bin == MAX_BINS)  # so that one page is enough
    if len(starts) > n_cuts:
        running = None if weight is None else np.cumsum(weight[: len(column)], dtype=np.float64)
        weight_below = starts if running is None else running[starts - 1]
        total = float(len(column) if running is None else running[-1])
        chosen = choose(weight_below, total, n_cuts)
        starts = starts[_clear_of_blur(column, starts, weight_below, chosen, total / max_bin / 4)]
    return SubFeature(
        source,
        cuts=column[starts],
        is_ambiguous_in_float32=column.dtype != np.float32
        and _is_ambiguous_in_float32(column, starts),
        has_missing=has_missing,
        is_complete=not has_missing,
        below=column[starts - 1],
        holds_infinity=len(column) > 0 and paging.is_infinite(column[-1]),
    )


def category_pages(
    source: int, counts: Float[np.ndarray, " categories"], has_missing: bool
) -> Iterator[SubFeature]:
    """Beyond the first page, the codes end with the last that occurs twice."""
    is_kept = counts[:MAX_CATEGORIES] >= 2
    is_kept[:CATEGORIES_PER_PAGE] = counts[:CATEGORIES_PER_PAGE] >= 1
    n_used = 1 + int(np.flatnonzero(is_kept).max(initial=-1))
    for first in range(0, max(n_used, 1), CATEGORIES_PER_PAGE):
        n_categories = min(n_used - first, CATEGORIES_PER_PAGE)
        # Later categories share a page's last bin with missing values.
        is_complete = not has_missing and not counts[first + n_categories :].any()
        yield paging.categorical_subfeature(source, first, n_categories)._replace(
            is_complete=is_complete
        )


def _exactly_summable(weight: Weights) -> Weights:
    """Whole numbers, so that no sum depends on the order of the rows; None if all are equal."""
    if weight is None or weight.min() == weight.max():
        return None
    exponent = np.frexp(weight.sum(dtype=np.float64))[1]
    return np.round(np.ldexp(weight.astype(np.float64), 51 - exponent))


def _dense_pages(
    X: np.ndarray, schema: Schema, weight: Weights, max_bin: int, choose: ChooseCuts
) -> list[SubFeature]:
    (n_rows, n_features), dtype = X.shape, working_dtype(X.dtype)
    kept = slice(None) if weight is None or weight.all() else weight > 0
    weight = None if weight is None else weight[kept]
    whole = _exactly_summable(weight)
    # The copies of all threads together stay within a quarter of the table.
    width = int(np.clip(n_features // (4 * core_count()), 1, _COPIED_FEATURES))
    step = n_rows if X.flags.f_contiguous else _CELLS_PER_COPY // width

    def pages(source: int, column: np.ndarray) -> Iterator[SubFeature]:
        if source in schema.categories:
            present = ~np.isnan(column)
            repeats = None if weight is None else np.maximum(weight[present], 1)
            counts = np.bincount(column[present].astype(np.intp), repeats)
            return category_pages(source, counts, not present.all())
        return paging.split_into_subfeatures(column_cuts(source, column, whole, max_bin, choose))

    def group_pages(first: int) -> list[SubFeature]:
        group = X[:, first : first + width]
        columns = np.empty(group.shape[::-1], dtype)
        for start in range(0, n_rows, step):
            columns[:, start : start + step] = group[start : start + step].T
        return [page for at, own in enumerate(columns, first) for page in pages(at, own[kept])]

    groups = map_on_cores(group_pages, range(0, n_features, width), work=5 * X.size)
    return [page for group in groups for page in group]


def _sparse_pages(
    X: SparseTable, weight: Weights, max_bin: int, choose: ChooseCuts
) -> list[SubFeature]:
    """A column's absent entries count as one heavy value. Empty columns get no feature."""
    if weight is not None and not weight.all():
        X, weight = X[weight > 0], weight[weight > 0]
    whole, by_column = _exactly_summable(weight), X.matrix.tocsc()
    pages: list[SubFeature] = []
    total, ends = len(X) if whole is None else whole.sum(), by_column.indptr
    values = by_column.data.astype(working_dtype(X.dtype), copy=False)
    fill = np.array([X.fill], values.dtype)
    sources, lengths = np.flatnonzero(np.diff(ends)), np.diff(ends)
    # A column of one value and some absent entries, as one-hot ones are, needs no search.
    lowest, highest = (own.reduceat(values, ends[sources]) for own in (np.minimum, np.maximum))
    is_flag = (
        (lowest == highest) & (lengths[sources] < len(X)) & (np.abs(lowest) > 1e-30) & (X.fill == 0)
    )
    flag_values = np.sort(np.column_stack([lowest, np.zeros_like(lowest)])[is_flag], axis=1)
    flags = dict(zip(sources[is_flag].tolist(), flag_values, strict=True))
    for source in sources.tolist() or [0]:
        if source in flags:
            pair = flags[source]
            pages.append(SubFeature(source, cuts=pair[1:], is_complete=True, below=pair[:1]))
            continue
        entries = slice(ends[source], ends[source + 1])
        column, is_full = values[entries], entries.stop - entries.start == len(X)
        if whole is not None:
            own = whole[by_column.indices[entries]]
        elif len(column) and (column == column[0]).all():
            column, own = column[:1].copy(), np.array([len(column)], float)
        else:
            column, own = np.unique(column, return_counts=True)
        if not is_full:
            column, own = np.concatenate([column, fill]), np.concatenate([own, [total - own.sum()]])
        pages += paging.split_into_subfeatures(column_cuts(source, column, own, max_bin, choose))
    return pages


def find_pages(
    X: Matrix, schema: Schema, weight: Weights, max_bin: int, choose: ChooseCuts
) -> list[SubFeature]:
    if isinstance(X, SparseTable):
        return _sparse_pages(X, weight, max_bin, choose)
    return _dense_pages(X, schema, weight, max_bin, choose)


def find_cuts(X: Matrix, schema: Schema, weight: Weights, max_bin: int) -> Cuts:
    """Cuts that give each numeric column at most `max_bin` bins of values. Weight 0 has no say."""
    pages = find_pages(X, schema, weight, max_bin, fair_cuts)
    return pack_midway(pages, working_dtype(X.dtype), schema.narrow)
