"""Finding each value's bin."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int64, Real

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

_LANES = 64
_MAX_COUNTED_CUTS = 20
_CELLS_PER_TASK = 1 << 19
# The cuts that a binary search tries, level by level from place 1.
_SEARCH_ORDER = np.concatenate(
    [[0], *(np.arange(0, MAX_BINS, 2 << at) + (1 << at) - 1 for at in range(7, -1, -1))]
)


class Searchable(NamedTuple):
    """Cuts for the kernel. A feature that has many keeps them in the order of search."""

    values: Real[np.ndarray, " cuts"]
    features: Int64[np.ndarray, "features 4"]  # the source, start and count of cuts, and last bin


def searchable(cuts: Cuts, dtype: np.dtype) -> Searchable:
    """For features of that type."""
    values, starts, has_many = (
        cuts_for(dtype, cuts).values,
        cuts.starts.copy(),
        cuts.counts > _MAX_COUNTED_CUTS,
    )
    tables = values[starts[has_many, None] + np.minimum(_SEARCH_ORDER, cuts.counts[has_many, None])]
    starts[has_many] = len(values) + MAX_BINS * np.arange(len(tables))
    features = np.column_stack([cuts.column_of_feature, starts, cuts.counts, cuts.n_bins - 1])
    return Searchable(np.concatenate([values, tables.ravel()]), features)


@inlined
def _count_cuts(values: Any, cuts: np.ndarray, count: int) -> Any:
    """For each lane, how many cuts are at most its value."""
    found = simd.splat(np.int32(0), _LANES)
    for index in range(count):
        found = simd.where(values >= cuts[np.uint64(index)], found + 1, found)
    return found


@inlined
def _halved(found: Any, values: Any, cut: Any) -> Any:
    return simd.where(values >= cut, found + found + 1, found + found)


@inlined
def _search_cuts(values: Any, cuts: np.ndarray) -> Any:
    found = _halved(simd.splat(np.int32(0), _LANES), values, cuts[1])
    found = _halved(found, values, simd.pick(cuts, 2, 2, found))
    found = _halved(found, values, simd.pick(cuts, 4, 4, found))
    found = _halved(found, values, simd.pick(cuts, 8, 8, found))
    found = _halved(found, values, simd.pick(cuts, 16, 16, found))
    found = _halved(found, values, simd.pick(cuts, 32, 32, found))
    found = _halved(found, values, simd.pick(cuts, 64, 64, found))
    return _halved(found, values, simd.pick(cuts, 128, 128, found))


@kernel
def _bin(
    cells: np.ndarray,
    row_stride: int,
    column_stride: int,
    n_rows: int,
    values_of_cuts: np.ndarray,
    features: np.ndarray,
    by_feature: np.ndarray,
    offset: int,
) -> None:
    places = ffi.integers(ffi.stack_space(_LANES), _LANES)
    line = 64 // cells.itemsize
    for start in range(0, n_rows, _LANES):
        n_lanes = min(_LANES, n_rows - start)
        for lane in range(_LANES):
            places[lane] = min(lane, n_lanes - 1) * row_stride
        for index in range(features.shape[0]):
            source, count, own = (
                features[index, 0],
                features[index, 2],
                values_of_cuts[features[index, 1] :],
            )
            # Fetch the next rows in order, which the processor cannot guess from these strides.
            ahead = (start + _LANES) * row_stride + source * max(column_stride, _LANES)
            for lane in range(0, _LANES, line):
                simd.prefetch(cells, ahead + lane)
            first = start * row_stride + source * column_stride
            if row_stride == 1 and n_lanes == _LANES:
                values = simd.load(cells, first, _LANES)
            else:
                values = simd.gather(cells[first:], places, 0, _LANES)
            if count <= _MAX_COUNTED_CUTS:
                found = _count_cuts(values, own, count)
            else:
                found = _search_cuts(values, own)
                found = simd.where(found > count, count, found)
            found = simd.where(values != values, features[index, 3], found)
            simd.store(by_feature, (index, offset + start), simd.cast(found, np.uint8))


def bin_into(
    X: Real[np.ndarray, "rows sources"], cuts: Searchable, by_feature: np.ndarray, offset: int
) -> None:
    """Write the bins from column `offset` on. Arbitrary valid ones follow, to a multiple of 64."""
    (n_rows, width), is_by_column = X.shape, X.strides[0] < X.strides[1]
    cells = read_only(X.T if is_by_column else X, cuts.values.dtype).ravel()
    _bin(cells, *((1, n_rows) if is_by_column else (width, 1)), n_rows, *cuts, by_feature, offset)


def _bin_dense(
    X: np.ndarray, cuts: Cuts, by_feature: np.ndarray, by_row: np.ndarray | None
) -> None:
    prepared, features = searchable(cuts, X.dtype), cuts.column_of_feature
    step = BLOCK * max(1, min(_CELLS_PER_TASK // len(features), len(X) // 4) // BLOCK)

    def bin_rows(start: int) -> None:
        bin_into(X[start : start + step], prepared, by_feature, start)
        if by_row is not None:
            by_row[start : start + step] = by_feature[:, start : start + step].T

    map_on_cores(bin_rows, range(0, len(X), step), work=4 * len(X) * len(features))


def _bytes(shape: tuple[int, int]) -> np.ndarray:
    require_memory(2 * shape[0] * shape[1], "binning X")
    return aligned_zeros(shape, np.uint8)


def host_columns(X: Matrix, cuts: Cuts, n_padded: int) -> Columns:
    """Bin a table, in NumPy arrays. Rows of padding follow the real ones."""
    if isinstance(X, SparseTable):
        return bin_sparse(X, cuts, n_padded)
    by_feature = _bytes((len(cuts.column_of_feature), n_padded))
    _bin_dense(np.asarray(X), cuts, by_feature, None)
    return dense_columns(by_feature)


def _device_columns(X: Matrix, cuts: Cuts, n_padded: int) -> Columns:
    if isinstance(X, jax.Array):
        return bin_on_device(X, device_cuts(cuts, Schema(X.shape[1]), X.dtype), n_padded)
    return jax.device_put(host_columns(X, cuts, n_padded))


def bin_columns(X: Matrix, cuts: Cuts, n_padded: int) -> Columns | WidenedColumns:
    """Bin rows that are to be routed through trees that were grown on these cuts."""
    needs_bin = lacks_missing_bin(cuts) & columns_with_missing(X)[cuts.column_of_feature]
    if not needs_bin.any():
        return _device_columns(X, cuts, n_padded)
    widened, extra_features = with_missing_bins(cuts, needs_bin)
    return WidenedColumns(_device_columns(X, widened, n_padded), jax.device_put(extra_features))


def bin_for_growth(
    X: Matrix,
    cuts: Cuts,
    n_padded: int,
    like: Columns | None = None,
    allocate: Callable[[tuple[int, int]], np.ndarray] = _bytes,
) -> Bins:
    if isinstance(X, SparseTable):
        columns = bin_sparse(X, cuts, n_padded, like)
        return arrange(columns, sparse_rows(columns, cuts), cuts, X.shape[1])
    if isinstance(X, jax.Array):
        columns = _device_columns(X, cuts, n_padded)
        return arrange(columns, dense_rows(columns.dense.T), cuts, X.shape[1])
    shape = (len(cuts.column_of_feature), n_padded)
    by_feature, by_row = allocate(shape), allocate(shape[::-1])
    _bin_dense(X, cuts, by_feature, by_row)
    return arrange(dense_columns(by_feature), dense_rows(by_row), cuts, X.shape[1])


def with_complete_columns(
    bins: Bins, cuts: Cuts, is_complete: Bool[np.ndarray, " sources"]
) -> Bins:
    """The bins of rows that have no missing values in some columns, though the cuts' table had."""
    # A categorical feature's last bin may hold rare categories too.
    complete_features = cuts.is_complete | (
        is_complete[cuts.column_of_feature] & ~cuts.is_categorical
    )
    return bins._replace(unseen_bins=jax.device_put(unseen_bins(cuts, complete_features)))


def take_rows(
    bins: Bins, rows: Int64[np.ndarray, " chosen"], X: Matrix, cuts: Cuts, n_padded: int
) -> Bins:
    """The bins of some rows, whose features are X."""
    if not isinstance(X, np.ndarray):
        return bin_for_growth(X, cuts, n_padded, bins.columns)
    by_row, by_feature = _bytes((n_padded, bins.n_features)), _bytes((bins.n_features, n_padded))
    by_row[: len(rows)] = np.asarray(bins.by_row.dense)[rows]
    by_feature[:] = by_row.T
    return bins._replace(
        columns=bins.columns._replace(dense=jax.device_put(by_feature)),
        by_row=bins.by_row._replace(dense=jax.device_put(by_row)),
    )
