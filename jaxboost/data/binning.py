"""Finding each value's bin: the number of its feature's cuts that are at most the value.

Dense NumPy arrays are binned here, 64 rows at a time in vector registers. Sparse matrices are
handed to `bundling`, and JAX arrays to `on_device`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Int64, Shaped, UInt8

from jaxboost.data.bins import BLOCK, Bins, Columns, arrange, dense_columns, dense_rows, unseen_bins
from jaxboost.data.bundling import bin_sparse, sparse_rows
from jaxboost.data.cuts import MAX_BINS, Cuts, cuts_for
from jaxboost.data.on_device import bin_on_device, device_cuts
from jaxboost.data.schema import Matrix, Schema
from jaxboost.data.sparse import SparseTable
from jaxboost.data.unseen import (
    WidenedColumns,
    columns_with_missing,
    lacks_missing_bin,
    with_missing_bins,
)
from jaxboost.native import ffi, simd
from jaxboost.native.compiler import inlined, kernel
from jaxboost.native.host import aligned_zeros, map_on_cores, read_only, require_memory

_Vector: TypeAlias = Any  # of `native.simd`, which exists only inside a kernel

_LANES = 64
_CACHE_LINE_BYTES = 64
_MAX_COUNTED_CUTS = 20  # up to here, comparing with every cut is faster than a binary search
_CELLS_PER_TASK = 1 << 19

# The cuts that a binary search tries, as a heap from place 1: cut 127; then 63 and 191; and so on.
# The candidates of each step are then adjacent, and can be looked up in registers.
_SEARCH_ORDER = np.concatenate(
    [[0], *(np.arange(0, MAX_BINS, 2 << height) + (1 << height) - 1 for height in range(7, -1, -1))]
)

# The columns of `Searchable.features`.
_COLUMN, _FIRST_CUT, _N_CUTS, _LAST_BIN = range(4)


class Searchable(NamedTuple):
    """Cuts for the kernel. A feature that has many keeps them in the order of search."""

    values: Shaped[np.ndarray, " cuts"]
    features: Int64[np.ndarray, "features 4"]


def searchable(cuts: Cuts, dtype: np.dtype) -> Searchable:
    """Lay out the cuts for binning features of that type."""
    ascending = cuts_for(dtype, cuts).values
    is_searched = cuts.counts > _MAX_COUNTED_CUTS
    # A search past a feature's last cut meets the largest number, which follows them.
    offsets = np.minimum(_SEARCH_ORDER, cuts.counts[is_searched, None])
    heaps = ascending[cuts.starts[is_searched, None] + offsets]
    starts = cuts.starts.copy()
    starts[is_searched] = len(ascending) + MAX_BINS * np.arange(len(heaps))
    return Searchable(
        values=np.concatenate([ascending, heaps.ravel()]),
        features=np.column_stack([cuts.column_of_feature, starts, cuts.counts, cuts.n_bins - 1]),
    )


@inlined
def _count_cuts(values: _Vector, cuts: np.ndarray, n_cuts: int) -> _Vector:
    """Count, for each lane, the cuts that are at most its value."""
    bins = simd.splat(np.int32(0), _LANES)
    for index in range(n_cuts):
        bins = simd.where(values >= cuts[np.uint64(index)], bins + 1, bins)
    return bins


@inlined
def _append_bit(bins: _Vector, values: _Vector, cut: _Vector) -> _Vector:
    """Take one step of a binary search, which decides the next bit of each lane's bin."""
    return simd.where(values >= cut, bins + bins + 1, bins + bins)


@inlined
def _search_cuts(values: _Vector, heap: np.ndarray) -> _Vector:
    """Count as `_count_cuts` does, by binary search. `simd.pick` needs constants, so no loop."""
    bins = _append_bit(simd.splat(np.int32(0), _LANES), values, heap[1])
    bins = _append_bit(bins, values, simd.pick(heap, 2, 2, bins))
    bins = _append_bit(bins, values, simd.pick(heap, 4, 4, bins))
    bins = _append_bit(bins, values, simd.pick(heap, 8, 8, bins))
    bins = _append_bit(bins, values, simd.pick(heap, 16, 16, bins))
    bins = _append_bit(bins, values, simd.pick(heap, 32, 32, bins))
    bins = _append_bit(bins, values, simd.pick(heap, 64, 64, bins))
    return _append_bit(bins, values, simd.pick(heap, 128, 128, bins))


@kernel
def _bin(
    flat_table: np.ndarray,
    row_stride: int,
    column_stride: int,
    n_rows: int,
    cut_values: np.ndarray,
    features: np.ndarray,
    by_feature: np.ndarray,
    offset: int,
) -> None:
    """Write the bins of a table's rows to `by_feature[:, offset:]`. Strides count values."""
    lane_offsets = ffi.integers(ffi.stack_space(_LANES), _LANES)
    values_per_line = _CACHE_LINE_BYTES // flat_table.itemsize
    for start in range(0, n_rows, _LANES):
        n_lanes = min(_LANES, n_rows - start)
        for lane in range(_LANES):
            # Spare lanes repeat the last row, so that nothing is read past the table's end.
            lane_offsets[lane] = min(lane, n_lanes - 1) * row_stride
        for feature in range(features.shape[0]):
            column = features[feature, _COLUMN]
            n_cuts = features[feature, _N_CUTS]
            cuts = cut_values[features[feature, _FIRST_CUT] :]
            # Fetch the next rows in order, which the processor cannot guess from these strides.
            ahead = (start + _LANES) * row_stride + column * max(column_stride, _LANES)
            for lane in range(0, _LANES, values_per_line):
                simd.prefetch(flat_table, ahead + lane)
            first = start * row_stride + column * column_stride
            if row_stride == 1 and n_lanes == _LANES:
                values = simd.load(flat_table, first, _LANES)
            else:
                values = simd.gather(flat_table[first:], lane_offsets, 0, _LANES)
            if n_cuts <= _MAX_COUNTED_CUTS:
                bins = _count_cuts(values, cuts, n_cuts)
            else:
                bins = _search_cuts(values, cuts)
                bins = simd.where(bins > n_cuts, n_cuts, bins)  # infinity passes the filler too
            bins = simd.where(values != values, features[feature, _LAST_BIN], bins)
            simd.store(by_feature, (feature, offset + start), simd.cast(bins, np.uint8))


def bin_into(
    X: Shaped[np.ndarray, "rows columns"],
    cuts: Searchable,
    by_feature: UInt8[np.ndarray, "features padded_rows"],
    offset: int,
) -> None:
    """Write X's bins to `by_feature[:, offset:]`, then arbitrary valid ones to a multiple of 64."""
    n_rows, n_columns = X.shape
    is_column_major = X.strides[0] < X.strides[1]
    flat_table = read_only(X.T if is_column_major else X, cuts.values.dtype).ravel()
    row_stride = 1 if is_column_major else n_columns
    column_stride = n_rows if is_column_major else 1
    _bin(
        flat_table,
        row_stride,
        column_stride,
        n_rows,
        cuts.values,
        cuts.features,
        by_feature,
        offset,
    )


def _bin_dense(
    X: Shaped[np.ndarray, "rows columns"],
    cuts: Cuts,
    by_feature: UInt8[np.ndarray, "features padded_rows"],
    by_row: UInt8[np.ndarray, "padded_rows features"] | None,
) -> None:
    """Fill `by_feature`, and its transpose if there is one, on all cores."""
    search_cuts = searchable(cuts, X.dtype)
    rows_per_task = min(_CELLS_PER_TASK // cuts.n_features, len(X) // 4)
    step = BLOCK * max(1, rows_per_task // BLOCK)

    def bin_rows(start: int) -> None:
        rows = slice(start, start + step)
        bin_into(X[rows], search_cuts, by_feature, start)
        if by_row is not None:
            by_row[rows] = by_feature[:, rows].T  # while they are still in cache

    map_on_cores(bin_rows, range(0, len(X), step), work=4 * len(X) * cuts.n_features)


def _allocate_bins(shape: tuple[int, int]) -> UInt8[np.ndarray, "_ _"]:
    """Return zeroed bins, if there is memory for them and for their transpose."""
    require_memory(2 * shape[0] * shape[1], "binning X")
    return aligned_zeros(shape, np.uint8)


def host_columns(X: Matrix, cuts: Cuts, n_padded: int) -> Columns:
    """Bin a table into NumPy arrays. Rows of padding follow the real ones."""
    if isinstance(X, SparseTable):
        return bin_sparse(X, cuts, n_padded)
    by_feature = _allocate_bins((cuts.n_features, n_padded))
    _bin_dense(np.asarray(X), cuts, by_feature, by_row=None)
    return dense_columns(by_feature)


def _device_columns(X: Matrix, cuts: Cuts, n_padded: int) -> Columns:
    """Bin a table into JAX arrays."""
    if isinstance(X, jax.Array):
        return bin_on_device(X, device_cuts(cuts, Schema(X.shape[1]), X.dtype), n_padded)
    return jax.device_put(host_columns(X, cuts, n_padded))


def bin_columns(X: Matrix, cuts: Cuts, n_padded: int) -> Columns | WidenedColumns:
    """Bin rows that are to be routed through trees that were grown on these cuts."""
    needs_bin = lacks_missing_bin(cuts) & columns_with_missing(X)[cuts.column_of_feature]
    if not needs_bin.any():
        return _device_columns(X, cuts, n_padded)
    widened, extra_features = with_missing_bins(cuts, needs_bin)
    return WidenedColumns(
        columns=_device_columns(X, widened, n_padded),
        extra_features=jax.device_put(extra_features),
    )


def bin_for_growth(
    X: Matrix,
    cuts: Cuts,
    n_padded: int,
    like: Columns | None = None,
    allocate: Callable[[tuple[int, int]], np.ndarray] = _allocate_bins,
) -> Bins:
    """Bin training rows, both by feature for partitioning and by row for histograms.

    Args:
        X: The features.
        cuts: The boundaries between their bins.
        n_padded: The number of rows with padding.
        like: The bins of a sparse table that these rows came from, whose bundles they are to keep.
        allocate: Makes the arrays for a dense table's bins, which may be mapped from files.
    """
    if isinstance(X, SparseTable):
        columns = bin_sparse(X, cuts, n_padded, like)
        return arrange(columns, sparse_rows(columns, cuts), cuts, X.shape[1])
    if isinstance(X, jax.Array):
        columns = _device_columns(X, cuts, n_padded)
        return arrange(columns, dense_rows(columns.dense.T), cuts, X.shape[1])
    by_feature = allocate((cuts.n_features, n_padded))
    by_row = allocate((n_padded, cuts.n_features))
    _bin_dense(X, cuts, by_feature, by_row)
    return arrange(dense_columns(by_feature), dense_rows(by_row), cuts, X.shape[1])


def with_complete_columns(
    bins: Bins, cuts: Cuts, is_complete: Bool[np.ndarray, " columns"]
) -> Bins:
    """Note that these rows have no missing values in some columns, though the cuts' table had."""
    # A categorical feature's last bin may hold rare categories too.
    is_newly_complete = is_complete[cuts.column_of_feature] & ~cuts.is_categorical
    missing_bins = unseen_bins(cuts, cuts.is_complete | is_newly_complete)
    return bins._replace(unseen_bins=jax.device_put(missing_bins))


def take_rows(
    bins: Bins, rows: Int64[np.ndarray, " chosen"], X: Matrix, cuts: Cuts, n_padded: int
) -> Bins:
    """Return the bins of some rows. X holds the features of just those."""
    if not isinstance(X, np.ndarray):
        return bin_for_growth(X, cuts, n_padded, like=bins.columns)
    by_row = _allocate_bins((n_padded, bins.n_features))
    by_row[: len(rows)] = np.asarray(bins.by_row.dense)[rows]
    by_feature = _allocate_bins((bins.n_features, n_padded))
    by_feature[:] = by_row.T
    return bins._replace(
        columns=bins.columns._replace(dense=jax.device_put(by_feature)),
        by_row=bins.by_row._replace(dense=jax.device_put(by_row)),
    )
