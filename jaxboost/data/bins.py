"""Binned features, laid out for the kernels."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int32, UInt8

from jaxboost.data.cuts import MAX_BINS, Cuts

BLOCK = 512  # rows are padded to a multiple of this, and kernels take them a block at a time
CELL_MULTIPLE = 8
GROUP_SIZE = 32
_MOST_COARSELY_PADDED = 1 << 15  # up to here, compiling takes far longer than any padding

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
    places: Int32[Array, "features 4"]
    starts: Int32[Array, " features_and_end"]  # of each feature's list
    rows: Int32[Array, " entries"]  # ascending within a list
    bins: UInt8[Array, " entries"]

    @property
    def n_rows(self) -> int:
        return self.dense.shape[1]


class ByRow(NamedTuple):
    """The same, row by row, for histograms."""

    dense: UInt8[Array, "rows columns"]
    slot_cells: Int32[Array, "columns 256"]  # the cell that each value stands for, or -1
    starts: Int32[Array, " rows_and_end"]
    cells: Int32[Array, " entries"]


class Bins(NamedTuple):
    """Every value's bin, in both orders, and where each bin lies in a histogram."""

    columns: Columns
    by_row: ByRow
    features: Int32[Array, "4 features"]
    cell_feature: Int32[Array, " cells"]
    cell_bin: Int32[Array, " cells"]
    is_candidate: Bool[Array, "directions cells"]  # whether a split may end its left side here
    sources: Int32[Array, " features"]  # the column of the user's table
    all_sources: Bool[Array, " sources"]
    categorical: Int32[Array, " categorical_features"]
    unseen_bins: Int32[Array, " features"]  # the bin for missing values if no row has one, else 0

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


_NO_NUMBERS = np.zeros(0, np.int32)
_NO_LISTS = (np.zeros((0, 4), np.int32), _NO_NUMBERS, _NO_NUMBERS, np.zeros(0, np.uint8))


def dense_columns(by_feature: Any) -> Columns:
    return Columns._make((by_feature, *_NO_LISTS))


def dense_rows(by_row: Any) -> ByRow:
    return ByRow._make((by_row, np.zeros((0, MAX_BINS), np.int32), _NO_NUMBERS, _NO_NUMBERS))


def padded_size(size: int, least_multiple: int = BLOCK) -> int:
    """Round up a little, so that similar sizes share compiled code."""
    kept_bits = 3 if size <= _MOST_COARSELY_PADDED else 5
    multiple = max(least_multiple, 1 << min(max(size.bit_length() - kept_bits, 0), 16))
    return -(-size // multiple) * multiple


def cell_ranges(cuts: Cuts, is_sparse: bool) -> tuple[Int32[np.ndarray, " features"], ...]:
    widths, size = cuts.n_bins, GROUP_SIZE if is_sparse else 1
    firsts = np.arange(0, len(widths), size)
    widths[np.minimum(firsts + size, len(widths)) - 1] += (
        -np.add.reduceat(widths, firsts) % CELL_MULTIPLE
    )
    ends = np.cumsum(widths, dtype=np.int32)
    return ends - widths, ends


def unseen_bins(cuts: Cuts, is_complete: Bool[np.ndarray, " features"]) -> np.ndarray:
    """For a numeric feature it follows the bins of values, and so can be 256. See `unseen`."""
    missing_bins = np.where(cuts.is_categorical, cuts.counts, cuts.counts + 1)
    return np.where(is_complete, missing_bins, 0).astype(np.int32)


def arrange(columns: Columns, by_row: ByRow, cuts: Cuts, n_sources: int) -> Bins:
    """Lay out the histogram, and put everything on the device."""
    starts, ends = cell_ranges(cuts, len(columns.places) > 0)
    n_bins, has_missing = cuts.n_bins, cuts.has_missing
    cells = np.arange(padded_size(int(ends[-1]), 64))
    feature = np.searchsorted(starts, cells, side="right") - 1
    bin_ = np.minimum(cells - starts[feature], MAX_BINS - 1)
    is_candidate = [bin_ < n_bins[feature] - 1]
    if has_missing.any():
        is_candidate.append(has_missing[feature] & (bin_ < n_bins[feature] - 2))
    missing_cells = np.where(has_missing, starts + n_bins - 1, 0)
    layout = (
        np.array([starts, ends, missing_cells, cuts.is_categorical * n_bins], np.int32),
        feature.astype(np.int32),
        bin_.astype(np.int32),
        np.array(is_candidate),
        cuts.column_of_feature,
        np.ones(n_sources, bool),
        np.flatnonzero(cuts.is_categorical).astype(np.int32),
        unseen_bins(cuts, cuts.is_complete),
    )
    return Bins(*jax.device_put((columns, by_row, *layout)))
