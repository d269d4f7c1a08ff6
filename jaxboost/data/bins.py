"""Binned features, laid out for the kernels.

The records here hold JAX arrays. While they are being built, and for prediction outside XLA, they
hold NumPy arrays of the same shapes.
"""

from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Int32, UInt8

from jaxboost.data.cuts import MAX_BINS, Cuts

BLOCK = 512  # rows are padded to a multiple of this, and kernels take them a block at a time
CELL_MULTIPLE = 8
GROUP_SIZE = 32
_COARSE_PADDING_MAX_SIZE = 1 << 15  # up to here, compiling takes far longer than any padding

# A histogram has one cell per bin, feature after feature, each padded to CELL_MULTIPLE cells.
# A sparse matrix has many features of few bins, so only each GROUP_SIZE of them is padded.
# These are the rows of `Bins.features`. MISSING_CELL is 0 for a feature with nothing missing,
# and CATEGORY_BINS, its number of bins, is 0 unless it is categorical.
FIRST_CELL, END_CELL, MISSING_CELL, CATEGORY_BINS = range(4)

# Columns of `Columns.places`. DEFAULT is the bin of a sparse matrix's absent entries. If COLUMN is
# -1, the feature's other entries are listed. Else, if OFFSET is 0, the column holds its bins. Else
# it is in a bundle of features that are never present together, where the SLOTS values from OFFSET
# on stand for its other bins in order.
COLUMN, OFFSET, SLOTS, DEFAULT = range(4)


class Columns(NamedTuple):
    """Every value's bin, feature by feature. For a dense table, only `dense` has any entries."""

    dense: UInt8[Array, "columns rows"]
    places: Int32[Array, "features 4"]  # where each feature is stored, as described above
    starts: Int32[Array, " features_and_end"]  # of each feature's list
    rows: Int32[Array, " entries"]  # ascending within a list
    bins: UInt8[Array, " entries"]  # the bin of each of those rows

    @property
    def n_rows(self) -> int:
        return self.dense.shape[1]


class ByRow(NamedTuple):
    """Every value's bin, row by row, for histograms. A dense table needs only `dense`."""

    dense: UInt8[Array, "rows columns"]
    slot_cells: Int32[Array, "columns 256"]  # the cell that each value stands for, or -1
    starts: Int32[Array, " rows_and_end"]  # of each row's list
    cells: Int32[Array, " entries"]  # the cell that each listed entry counts towards


class Bins(NamedTuple):
    """Every value's bin, in both orders, and where each bin lies in a histogram.

    Attributes:
        columns: The bins feature by feature, for partitioning rows and routing them.
        by_row: The bins row by row, for histograms.
        features: Each feature's FIRST_CELL, END_CELL, MISSING_CELL and CATEGORY_BINS.
        cell_feature: The feature that each cell of a histogram belongs to.
        cell_bin: The bin of that feature which the cell counts.
        is_candidate: Whether a split may end its left side at a cell, with missing values going
            right and, in a second row if any value is missing, with them going left.
        sources: The column of the user's table for each feature: `Cuts.column_of_feature`.
        all_sources: True for every column. Its shape tells compiled code how many there are.
        categorical: The numbers of the categorical features.
        unseen_bins: The bin that a feature's missing values get when rows are only routed, if no
            training row has one; else 0.
    """

    columns: Columns
    by_row: ByRow
    features: Int32[Array, "4 features"]
    cell_feature: Int32[Array, " cells"]
    cell_bin: Int32[Array, " cells"]
    is_candidate: Bool[Array, "directions cells"]
    sources: Int32[Array, " features"]
    all_sources: Bool[Array, " sources"]
    categorical: Int32[Array, " categorical_features"]
    unseen_bins: Int32[Array, " features"]

    @property
    def n_rows(self) -> int:
        return self.columns.n_rows

    @property
    def n_features(self) -> int:
        return len(self.sources)

    @property
    def n_cells(self) -> int:
        return len(self.cell_bin)

    @property
    def n_entries(self) -> int:
        """How many counters a histogram of all rows updates."""
        return self.by_row.dense.size + self.by_row.cells.size

    @property
    def is_sparse(self) -> bool:
        return len(self.columns.places) > 0

    @property
    def has_categories(self) -> bool:
        return len(self.categorical) > 0


def as_field(array: Array | np.ndarray) -> Array:
    """Let a NumPy array stand in a field that will hold a JAX array. Nothing is converted."""
    return cast(Array, array)


_NO_INTEGERS = as_field(np.zeros(0, np.int32))
_NO_BYTES = as_field(np.zeros(0, np.uint8))
_NO_PLACES = as_field(np.zeros((0, 4), np.int32))
_NO_SLOT_CELLS = as_field(np.zeros((0, MAX_BINS), np.int32))


def dense_columns(by_feature: UInt8[Array | np.ndarray, "features rows"] | None) -> Columns:
    """Wrap a dense table's bins, which need no lists of entries. None leaves a gap for them."""
    return Columns(
        dense=cast(Array, by_feature),
        places=_NO_PLACES,
        starts=_NO_INTEGERS,
        rows=_NO_INTEGERS,
        bins=_NO_BYTES,
    )


def dense_rows(by_row: UInt8[Array | np.ndarray, "rows features"]) -> ByRow:
    """Wrap the transpose of a dense table's bins."""
    return ByRow(
        dense=as_field(by_row), slot_cells=_NO_SLOT_CELLS, starts=_NO_INTEGERS, cells=_NO_INTEGERS
    )


def padded_size(size: int, least_multiple: int = BLOCK) -> int:
    """Round a size up to a few significant bits, so that similar sizes share compiled code."""
    significant_bits = 3 if size <= _COARSE_PADDING_MAX_SIZE else 5
    dropped_bits = min(max(size.bit_length() - significant_bits, 0), 16)
    multiple = max(least_multiple, 1 << dropped_bits)
    return size + -size % multiple


def cell_ranges(
    cuts: Cuts, is_sparse: bool
) -> tuple[Int32[np.ndarray, " features"], Int32[np.ndarray, " features"]]:
    """Return where each feature's cells start and end in a histogram, padding included."""
    widths = cuts.n_bins
    group_size = GROUP_SIZE if is_sparse else 1
    group_firsts = np.arange(0, len(widths), group_size)
    group_lasts = np.minimum(group_firsts + group_size, len(widths)) - 1
    widths[group_lasts] += -np.add.reduceat(widths, group_firsts) % CELL_MULTIPLE
    ends = np.cumsum(widths, dtype=np.int32)
    return ends - widths, ends


def unseen_bins(
    cuts: Cuts, is_complete: Bool[np.ndarray, " features"]
) -> Int32[np.ndarray, " features"]:
    """Return `Bins.unseen_bins`.

    A numeric feature's follows its bins of values, and so can be 256, which `unseen` deals with.
    """
    missing_bins = np.where(cuts.is_categorical, cuts.counts, cuts.counts + 1)
    return np.where(is_complete, missing_bins, 0).astype(np.int32)


def arrange(columns: Columns, by_row: ByRow, cuts: Cuts, n_columns: int) -> Bins:
    """Lay out the histogram for a table of so many columns, and put everything on the device."""
    starts, ends = cell_ranges(cuts, is_sparse=len(columns.places) > 0)
    n_bins = cuts.n_bins
    cells = np.arange(padded_size(int(ends[-1]), 64))
    cell_feature = np.searchsorted(starts, cells, side="right") - 1
    cell_bin = np.minimum(cells - starts[cell_feature], MAX_BINS - 1)

    # A split must leave some bin on its right, and missing values that go left are not one.
    last_bin = n_bins[cell_feature] - 1
    is_candidate = [cell_bin < last_bin]
    if cuts.has_missing.any():
        is_candidate.append(cuts.has_missing[cell_feature] & (cell_bin < last_bin - 1))

    features = np.empty((4, cuts.n_features), np.int32)
    features[FIRST_CELL] = starts
    features[END_CELL] = ends
    features[MISSING_CELL] = np.where(cuts.has_missing, starts + n_bins - 1, 0)
    features[CATEGORY_BINS] = np.where(cuts.is_categorical, n_bins, 0)
    on_host = Bins(
        columns=columns,
        by_row=by_row,
        features=as_field(features),
        cell_feature=as_field(cell_feature.astype(np.int32)),
        cell_bin=as_field(cell_bin.astype(np.int32)),
        is_candidate=as_field(np.array(is_candidate)),
        sources=as_field(cuts.column_of_feature),
        all_sources=as_field(np.ones(n_columns, bool)),
        categorical=as_field(np.flatnonzero(cuts.is_categorical).astype(np.int32)),
        unseen_bins=as_field(unseen_bins(cuts, cuts.is_complete)),
    )
    return jax.device_put(on_host)
