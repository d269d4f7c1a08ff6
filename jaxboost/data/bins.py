"""Binned features, laid out for the kernels."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int32, Int64, UInt8

from jaxboost.native.host import aligned_zeros

MAX_BINS = 256
BLOCK = 512  # rows are padded to a multiple of this, and kernels take them a block at a time
CELL_MULTIPLE = 8

# A histogram has one cell per bin, feature after feature, each padded to CELL_MULTIPLE cells.
# These are the rows of `Bins.features`. MISSING_CELL is 0 for a feature with nothing missing.
FIRST_CELL, END_CELL, MISSING_CELL = range(3)


class Columns(NamedTuple):
    """The part of `Bins` that routing rows through a tree needs."""

    by_feature: UInt8[Array, "features rows"]

    @property
    def n_rows(self) -> int:
        return self.by_feature.shape[1]


class Bins(NamedTuple):
    """Every value's bin, in both orders, and where each bin lies in a histogram."""

    by_row: UInt8[Array, "rows features"]  # only histograms read this; else it may have no rows
    by_feature: UInt8[Array, "features rows"]
    features: Int32[Array, "3 features"]
    cell_feature: Int32[Array, " cells"]
    cell_bin: Int32[Array, " cells"]
    is_candidate: Bool[Array, "directions cells"]  # whether a split may end its left side here

    @property
    def n_rows(self) -> int:
        return self.by_feature.shape[1]

    @property
    def n_features(self) -> int:
        return self.by_feature.shape[0]

    @property
    def n_cells(self) -> int:
        return len(self.cell_bin)


def padded_size(size: int, least_multiple: int = BLOCK) -> int:
    """Round up a little, so that similar sizes share compiled code."""
    multiple = max(least_multiple, 1 << min(max(size.bit_length() - 5, 0), 16))
    return -(-size // multiple) * multiple


def take_rows(bins: Bins, rows: Int64[np.ndarray, " chosen"], n_padded: int) -> Bins:
    by_row = aligned_zeros((n_padded, bins.n_features), np.uint8)
    by_feature = aligned_zeros(by_row.shape[::-1], np.uint8)
    by_row[: len(rows)] = np.asarray(bins.by_row)[rows]
    by_feature[:] = by_row.T
    return bins._replace(by_row=jax.device_put(by_row), by_feature=jax.device_put(by_feature))


def arrange(
    by_row: UInt8[np.ndarray, "rows features"],
    by_feature: UInt8[np.ndarray, "features rows"],
    n_bins: Int32[np.ndarray, " features"],
    has_missing: Bool[np.ndarray, " features"],
) -> Bins:
    """Lay out the histogram, and put everything on the device."""
    widths = -(-n_bins // CELL_MULTIPLE) * CELL_MULTIPLE
    ends = np.cumsum(widths)
    starts = ends - widths
    cells = np.arange(padded_size(int(ends[-1]), 64))
    feature = np.searchsorted(starts, cells, side="right") - 1
    bin_ = np.minimum(cells - starts[feature], MAX_BINS - 1)
    is_candidate = [bin_ < n_bins[feature] - 1]
    if has_missing.any():
        is_candidate.append(has_missing[feature] & (bin_ < n_bins[feature] - 2))
    features = np.array([starts, ends, np.where(has_missing, starts + n_bins - 1, 0)], np.int32)
    layout = (features, feature.astype(np.int32), bin_.astype(np.int32), np.array(is_candidate))
    return Bins(*jax.device_put((by_row, by_feature, *layout)))
