"""Binning a sparse matrix, in time and memory that follow its entries.

Features that are never present together share a column of bytes. Those that do not fill enough of
one are kept as lists of their entries. `bins.Columns` describes both.
"""

from typing import Any

import numpy as np
from jaxtyping import Int32

from jaxboost.data.bins import (
    COLUMN,
    DEFAULT,
    OFFSET,
    SLOTS,
    ByRow,
    Columns,
    cell_ranges,
    padded_size,
)
from jaxboost.data.cuts import MAX_BINS, Cuts, cuts_for
from jaxboost.data.sparse import MAX_ENTRIES, SparseTable
from jaxboost.native.compiler import helper, kernel
from jaxboost.native.host import aligned_zeros, read_only

_OPEN_BUNDLES = 32
_LEAST_DENSITY = 1 / 8  # from here on, a column takes about as little memory as a list


@helper
def bin_of_value(value: float, cuts: Cuts, feature: int) -> int:
    low, high = 0, int(cuts.counts[feature])
    if value != value:
        return high + cuts.has_missing[feature]
    while low < high:
        middle = (low + high) // 2
        if cuts.values[cuts.starts[feature] + middle] <= value:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _list_entries(
    ends: np.ndarray, rows: np.ndarray, values: np.ndarray, fill: Any, cuts: Cuts, lists: Columns
) -> None:
    """List each feature's entries, apart from those in the same bin as absent ones."""
    count = 0
    for feature in range(cuts.column_of_feature.size):
        source, default = cuts.column_of_feature[feature], bin_of_value(fill, cuts, feature)
        for entry in range(ends[source], ends[source + 1]):
            found = bin_of_value(values[entry], cuts, feature)
            lists.rows[count], lists.bins[count] = rows[entry], found
            count += found != default
        lists.places[feature, DEFAULT], lists.starts[feature + 1] = default, count


@kernel
def _bundle(lists: Any, taken: np.ndarray, recent: np.ndarray, earlier: np.ndarray) -> None:
    """Put each feature in the newest open bundle that has room and none of its rows.

    A row has a bit in `taken` for each open bundle. `recent` has each one's last feature, and
    `earlier` each feature's predecessor in its bundle.
    """
    places, n_bundles = lists.places, 0
    for feature in range(places.shape[0]):
        rows, clashes = lists.rows[lists.starts[feature] : lists.starts[feature + 1]], 0
        for row in rows:
            clashes |= taken[row]
        bundle, offset = n_bundles, 1
        for other in range(n_bundles - 1, max(n_bundles - _OPEN_BUNDLES, 0) - 1, -1):
            last = recent[other % _OPEN_BUNDLES]
            used = places[last, OFFSET] + places[last, SLOTS]
            if (
                not clashes >> other % _OPEN_BUNDLES & 1
                and used + places[feature, SLOTS] <= MAX_BINS
            ):
                bundle, offset = other, used
                break
        bit = bundle % _OPEN_BUNDLES
        if bundle == n_bundles:
            n_bundles += 1
            while recent[bit] >= 0:
                for row in lists.rows[lists.starts[recent[bit]] : lists.starts[recent[bit] + 1]]:
                    taken[row] &= ~(1 << bit)
                recent[bit] = earlier[recent[bit]]
        places[feature, COLUMN], places[feature, OFFSET] = bundle, offset
        earlier[feature], recent[bit] = recent[bit], feature
        for row in rows:
            taken[row] |= 1 << bit


@kernel
def _fill_columns(lists: Any, dense: np.ndarray) -> int:
    """Move entries from the lists to their columns, and count those that are left."""
    start, count = 0, 0
    for feature in range(lists.places.shape[0]):
        place, end = lists.places[feature], lists.starts[feature + 1]
        if place[COLUMN] >= 0 and place[OFFSET] == 0:
            for row in range(dense.shape[1]):
                dense[place[COLUMN], row] = place[DEFAULT]
        for entry in range(start, end):
            row, found = lists.rows[entry], lists.bins[entry]
            if place[COLUMN] < 0:
                lists.rows[count], lists.bins[count] = row, found
                count += 1
            else:
                skipped = place[OFFSET] > 0 and found > place[DEFAULT]
                dense[place[COLUMN], row] = place[OFFSET] + found - skipped
        start, lists.starts[feature + 1] = end, count
    return count


def _place(lists: Any, n_bins: Int32[np.ndarray, " features"], n_rows: int) -> None:
    places, lengths = lists.places, np.diff(lists.starts)
    places[:, SLOTS] = np.maximum(n_bins - 1, 1)
    recent, earlier = np.full(_OPEN_BUNDLES, -1, np.int32), np.empty(len(places), np.int32)
    _bundle(lists, np.zeros(n_rows, np.uint32), recent, earlier)
    bundles = places[:, COLUMN].copy()
    is_dense = np.bincount(bundles, lengths) >= _LEAST_DENSITY * n_rows
    places[:, COLUMN] = np.where(is_dense, np.cumsum(is_dense) - 1, -1)[bundles]
    places[np.bincount(bundles)[bundles] == 1, OFFSET] = 0


def _resized(values: np.ndarray, count: int, room: int) -> np.ndarray:
    resized = aligned_zeros((room,), values.dtype)
    resized[:count] = values[:count]
    return resized


def bin_sparse(X: SparseTable, cuts: Cuts, n_padded: int, like: Columns | None = None) -> Columns:
    """In NumPy arrays. Rows of a table that was binned as `like` get the same layout."""
    cuts, by_column = cuts_for(X.dtype, cuts), X.matrix.tocsc()
    n_features, dtype = len(cuts.column_of_feature), cuts.values.dtype
    if (most := int(np.diff(by_column.indptr)[cuts.column_of_feature].sum())) > MAX_ENTRIES:
        raise ValueError(f"X's bins would have {most:,} entries; use a smaller max_bin")
    shapes = [(0, 0), (n_features, 4), n_features + 1, most + 1, most + 1]
    types = [np.uint8, np.int32, np.int32, np.int32, np.uint8]
    lists: Any = Columns._make(map(np.zeros, shapes, types))
    ends, rows = read_only(by_column.indptr, np.int64), read_only(by_column.indices, np.int32)
    _list_entries(ends, rows, read_only(by_column.data, dtype), dtype.type(X.fill), cuts, lists)
    if like is None:
        _place(lists, cuts.n_bins, len(X))
    else:
        lists.places[:] = like.places
    dense = aligned_zeros((max(lists.places[:, COLUMN].max() + 1, 1), n_padded), np.uint8)
    count = _fill_columns(lists, dense)
    expected = 0 if like is None else int(1.1 * len(like.rows) * n_padded / like.n_rows)
    room = padded_size(max(count, expected, 1))
    rows, bins = (_resized(own, count, room) for own in (lists.rows, lists.bins))
    return lists._replace(dense=dense, rows=rows, bins=bins)


def sparse_rows(columns: Any, cuts: Cuts) -> ByRow:
    from scipy import sparse

    first_cells, places, count = cell_ranges(cuts, True)[0], columns.places, columns.starts[-1]
    cells = np.repeat(first_cells, np.diff(columns.starts)) + columns.bins[:count]
    shape = (columns.n_rows, len(places))
    listed = sparse.csc_array((cells, columns.rows[:count], columns.starts), shape).tocsr()

    feature = np.repeat(np.arange(len(places)), cuts.n_bins)
    bin_ = np.arange(len(feature)) - (np.cumsum(cuts.n_bins) - cuts.n_bins)[feature]
    column, offset, _, default = places[feature].T
    is_stored = (column >= 0) & (bin_ != default)
    value = offset + bin_ - ((offset > 0) & (bin_ > default))
    slot_cells = np.full((len(columns.dense), MAX_BINS), -1, np.int32)
    slot_cells[column[is_stored], value[is_stored]] = (first_cells[feature] + bin_)[is_stored]

    dense = aligned_zeros(columns.dense.shape[::-1], np.uint8)
    dense[:] = columns.dense.T
    cells = _resized(listed.data.astype(np.int32, copy=False), count, len(columns.rows))
    return ByRow._make((dense, slot_cells, listed.indptr.astype(np.int32), cells))
