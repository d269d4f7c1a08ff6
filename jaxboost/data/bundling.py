"""Binning a sparse matrix, in time and memory that follow its entries.

Features that are never present together share a column of bytes: this is exclusive feature bundling
(Ke et al. 2017, section 4), with no conflicts allowed. Those that do not fill enough of a column
are kept as lists of their entries. `bins.Columns` describes both.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int32, UInt8

from jaxboost.data.bins import (
    COLUMN,
    DEFAULT,
    OFFSET,
    SLOTS,
    ByRow,
    Columns,
    as_field,
    cell_ranges,
    padded_size,
)
from jaxboost.data.cuts import MAX_BINS, Cuts, cuts_for
from jaxboost.data.sparse import MAX_ENTRIES, SparseTable
from jaxboost.native.compiler import helper, kernel
from jaxboost.native.host import aligned_zeros, read_only

_OPEN_BUNDLES = 32  # only the newest take more features, so that a row's flags fit in one word
_MIN_DENSITY = 1 / 8  # from here on, a column takes about as little memory as a list


class _EntryLists(NamedTuple):
    """The sparse fields of `Columns`, while the kernels fill them in."""

    places: Int32[np.ndarray, "features 4"]
    starts: Int32[np.ndarray, " features_and_end"]
    rows: Int32[np.ndarray, " entries"]
    bins: UInt8[np.ndarray, " entries"]


@helper
def bin_of_value(value: float, cuts: Cuts, feature: int) -> int:
    """Find one value's bin by binary search. NaN goes in the last bin."""
    low = 0
    high = int(cuts.counts[feature])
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
    column_starts: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    fill: float,
    cuts: Cuts,
    lists: _EntryLists,
) -> None:
    """List each feature's entries in a CSC matrix, apart from those in the bin of absent ones."""
    n_listed = 0
    for feature in range(cuts.column_of_feature.size):
        column = cuts.column_of_feature[feature]
        default_bin = bin_of_value(fill, cuts, feature)
        for entry in range(column_starts[column], column_starts[column + 1]):
            bin_ = bin_of_value(values[entry], cuts, feature)
            # To avoid a branch, every entry is written, and the next overwrites it if unwanted.
            lists.rows[n_listed] = rows[entry]
            lists.bins[n_listed] = bin_
            n_listed += bin_ != default_bin
        lists.places[feature, DEFAULT] = default_bin
        lists.starts[feature + 1] = n_listed


@kernel
def _bundle(
    lists: _EntryLists, is_taken: np.ndarray, last_member: np.ndarray, previous_member: np.ndarray
) -> None:
    """Put each feature in the newest open bundle that has room and none of its rows.

    Args:
        lists: The entries. Each feature's COLUMN is set to its bundle, and its OFFSET within that.
        is_taken: Zeros, for a word per row, with a bit for each open bundle that uses the row.
        last_member: -1s, for the feature that joined each open bundle last.
        previous_member: Room for each feature's predecessor in its bundle.
    """
    places = lists.places
    n_bundles = 0
    for feature in range(places.shape[0]):
        rows = lists.rows[lists.starts[feature] : lists.starts[feature + 1]]
        conflicts = 0
        for row in rows:
            conflicts |= is_taken[row]

        bundle = n_bundles
        offset = 1  # a byte of 0 means that no feature of the bundle is present
        oldest_open = max(n_bundles - _OPEN_BUNDLES, 0)
        for candidate in range(n_bundles - 1, oldest_open - 1, -1):
            bit = candidate % _OPEN_BUNDLES
            last = last_member[bit]
            n_used = places[last, OFFSET] + places[last, SLOTS]
            has_conflict = (conflicts >> bit) & 1
            if not has_conflict and n_used + places[feature, SLOTS] <= MAX_BINS:
                bundle = candidate
                offset = n_used
                break

        bit = bundle % _OPEN_BUNDLES
        if bundle == n_bundles:
            n_bundles += 1
            # The new bundle takes over the bit of the oldest, whose rows must be released.
            while last_member[bit] >= 0:
                member = last_member[bit]
                for row in lists.rows[lists.starts[member] : lists.starts[member + 1]]:
                    is_taken[row] &= ~(1 << bit)
                last_member[bit] = previous_member[member]

        places[feature, COLUMN] = bundle
        places[feature, OFFSET] = offset
        previous_member[feature] = last_member[bit]
        last_member[bit] = feature
        for row in rows:
            is_taken[row] |= 1 << bit


@kernel
def _fill_columns(lists: _EntryLists, dense: np.ndarray) -> int:
    """Move entries from the lists to their columns, and count those that are left."""
    start = 0
    n_listed = 0
    for feature in range(lists.places.shape[0]):
        place = lists.places[feature]
        end = lists.starts[feature + 1]
        if place[COLUMN] >= 0 and place[OFFSET] == 0:
            for row in range(dense.shape[1]):
                dense[place[COLUMN], row] = place[DEFAULT]
        for entry in range(start, end):
            row = lists.rows[entry]
            bin_ = lists.bins[entry]
            if place[COLUMN] < 0:
                lists.rows[n_listed] = row
                lists.bins[n_listed] = bin_
                n_listed += 1
            else:
                # In a bundle the default bin has no slot, so the later bins move down by one.
                is_past_default = place[OFFSET] > 0 and bin_ > place[DEFAULT]
                dense[place[COLUMN], row] = place[OFFSET] + bin_ - is_past_default
        lists.starts[feature + 1] = n_listed
        start = end
    return n_listed


def _place_features(
    lists: _EntryLists, n_bins: Int32[np.ndarray, " features"], n_rows: int
) -> None:
    """Fill in `lists.places`: bundle the features, and give the fuller bundles a column each."""
    places = lists.places
    places[:, SLOTS] = np.maximum(n_bins - 1, 1)
    is_taken = np.zeros(n_rows, np.uint32)
    last_member = np.full(_OPEN_BUNDLES, -1, np.int32)
    previous_member = np.empty(len(places), np.int32)
    _bundle(lists, is_taken, last_member, previous_member)

    bundle_of_feature = places[:, COLUMN].copy()
    entries_per_bundle = np.bincount(bundle_of_feature, weights=np.diff(lists.starts))
    is_dense = entries_per_bundle >= _MIN_DENSITY * n_rows
    column_of_bundle = np.where(is_dense, np.cumsum(is_dense) - 1, -1)
    places[:, COLUMN] = column_of_bundle[bundle_of_feature]
    is_alone = np.bincount(bundle_of_feature)[bundle_of_feature] == 1
    places[is_alone, OFFSET] = 0


def _resized(values: np.ndarray, count: int, capacity: int) -> np.ndarray:
    """Return the first `count` values, padded with zeros."""
    resized = aligned_zeros((capacity,), values.dtype)
    resized[:count] = values[:count]
    return resized


def _entry_lists(X: SparseTable, cuts: Cuts) -> _EntryLists:
    """Bin the stored entries of a sparse table, into a list for each feature."""
    cuts = cuts_for(X.dtype, cuts)
    by_column = X.matrix.tocsc()
    max_entries = int(np.diff(by_column.indptr)[cuts.column_of_feature].sum())
    if max_entries > MAX_ENTRIES:
        raise ValueError(f"X's bins would have {max_entries:,} entries; use a smaller max_bin")
    lists = _EntryLists(
        places=np.zeros((cuts.n_features, 4), np.int32),
        starts=np.zeros(cuts.n_features + 1, np.int32),
        rows=np.zeros(max_entries + 1, np.int32),
        bins=np.zeros(max_entries + 1, np.uint8),
    )
    dtype = cuts.values.dtype
    column_starts = read_only(by_column.indptr, np.int64)
    rows = read_only(by_column.indices, np.int32)
    values = read_only(by_column.data, dtype)
    _list_entries(column_starts, rows, values, dtype.type(X.fill), cuts, lists)
    return lists


def bin_sparse(X: SparseTable, cuts: Cuts, n_padded: int, like: Columns | None = None) -> Columns:
    """Bin a sparse table into NumPy arrays.

    Rows of a table that was binned as `like` keep its bundles, and get lists of a length that
    depends only on `n_padded` if they can, so that the folds of a study share compiled code.
    """
    lists = _entry_lists(X, cuts)
    if like is None:
        _place_features(lists, cuts.n_bins, len(X))
    else:
        lists.places[:] = like.places
    n_dense_columns = max(lists.places[:, COLUMN].max() + 1, 1)
    dense = aligned_zeros((n_dense_columns, n_padded), np.uint8)
    n_listed = _fill_columns(lists, dense)
    n_expected = 0 if like is None else int(1.1 * len(like.rows) * n_padded / like.n_rows)
    capacity = padded_size(max(n_listed, n_expected, 1))
    return Columns(
        dense=as_field(dense),
        places=as_field(lists.places),
        starts=as_field(lists.starts),
        rows=as_field(_resized(lists.rows, n_listed, capacity)),
        bins=as_field(_resized(lists.bins, n_listed, capacity)),
    )


def _slot_cells(
    columns: Columns, cuts: Cuts, first_cells: Int32[np.ndarray, " features"]
) -> Int32[np.ndarray, "columns 256"]:
    """Return the histogram cell that each byte of each dense column stands for, or -1."""
    # These arrays have an entry for every bin of every feature.
    feature = np.repeat(np.arange(cuts.n_features), cuts.n_bins)
    bins_before = np.cumsum(cuts.n_bins) - cuts.n_bins
    bin_ = np.arange(len(feature)) - bins_before[feature]
    cell = first_cells[feature] + bin_
    places = np.asarray(columns.places)[feature]
    column = places[:, COLUMN]
    is_past_default = (places[:, OFFSET] > 0) & (bin_ > places[:, DEFAULT])
    byte = places[:, OFFSET] + bin_ - is_past_default

    is_stored = (column >= 0) & (bin_ != places[:, DEFAULT])
    slot_cells = np.full((len(columns.dense), MAX_BINS), -1, np.int32)
    slot_cells[column[is_stored], byte[is_stored]] = cell[is_stored]
    return slot_cells


def sparse_rows(columns: Columns, cuts: Cuts) -> ByRow:
    """Transpose what `bin_sparse` returned, and turn its bins into cells of the histogram."""
    from scipy import sparse  # slow to import, and dense tables never need it

    first_cells, _ = cell_ranges(cuts, is_sparse=True)
    n_listed = int(columns.starts[-1])
    cells = np.repeat(first_cells, np.diff(columns.starts)) + columns.bins[:n_listed]
    shape = (columns.n_rows, cuts.n_features)
    by_row = sparse.csc_array((cells, columns.rows[:n_listed], columns.starts), shape).tocsr()
    cells_by_row = _resized(by_row.data.astype(np.int32, copy=False), n_listed, len(columns.rows))

    dense = aligned_zeros(columns.dense.shape[::-1], np.uint8)
    dense[:] = columns.dense.T
    return ByRow(
        dense=as_field(dense),
        slot_cells=as_field(_slot_cells(columns, cuts, first_cells)),
        starts=by_row.indptr.astype(np.int32),
        cells=as_field(cells_by_row),
    )
