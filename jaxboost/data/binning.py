"""Finding each value's bin."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Real

from jaxboost.data.bins import BLOCK, Bins, arrange
from jaxboost.data.cuts import Cuts, comparison_dtype
from jaxboost.native import simd
from jaxboost.native.compiler import helper, kernel
from jaxboost.native.host import aligned_zeros, map_on_cores, read_only

_LANES = 64
_STRIDE = 16
_MAX_COUNTED_CUTS = 40
_CELLS_PER_TASK = 1 << 19


class _Scratch(NamedTuple):
    places: np.ndarray
    values: np.ndarray
    found: np.ndarray


@helper
def _count_cuts(values: Any, cuts: np.ndarray, count: int, stride: int) -> Any:
    """For each lane, how many whole strides of cuts are at most its value."""
    found = simd.splat(np.int32(0), _LANES)
    for index in range(stride - 1, count, stride):
        found = simd.where(values >= cuts[np.uint64(index)], found + stride, found)
    return found


@helper
def _count_within_stride(value: float, cuts: np.ndarray, first: int) -> int:
    return first + simd.count_true(simd.splat(value, _STRIDE) >= simd.load(cuts, first, _STRIDE))


@kernel
def _bin(
    cells: np.ndarray,
    width: int,
    features: np.ndarray,
    cuts: Cuts,
    scratch: _Scratch,
    by_feature: np.ndarray,
    offset: int,
) -> None:
    n_rows, line = cells.size // width, 64 // cells.itemsize
    for start in range(0, n_rows, _LANES):
        n_lanes = min(_LANES, n_rows - start)
        for lane in range(_LANES):
            scratch.places[lane] = min(lane, n_lanes - 1) * width
        for index in range(features.size):
            # Fetch the next rows in order, which the processor cannot guess from these strides.
            for ahead in range(0, _LANES, line):
                simd.prefetch(cells, (start + _LANES) * width + features[index] * _LANES + ahead)
            own, count = cuts.values[index], np.int64(cuts.counts[index])
            values = simd.gather(
                cells[start * width + features[index] :], scratch.places, 0, _LANES
            )
            if count <= _MAX_COUNTED_CUTS:
                found = _count_cuts(values, own, count, 1)
            else:
                simd.store(scratch.values, 0, values)
                simd.store(scratch.found, 0, _count_cuts(values, own, count, _STRIDE))
                for lane in range(n_lanes):
                    scratch.found[lane] = _count_within_stride(
                        scratch.values[lane], own, scratch.found[lane]
                    )
                found = simd.load(scratch.found, 0, _LANES)
                found = simd.where(found > count, count, found)
            found = simd.where(values != values, count + cuts.has_missing[index], found)
            simd.store(by_feature, (index, offset + start), simd.cast(found, np.uint8))


def bin_into(
    X: Real[np.ndarray, "rows all_features"],
    features: np.ndarray,
    cuts: Cuts,
    by_feature: np.ndarray,
    offset: int,
) -> None:
    """Write the bins of the listed features, whose cuts these are, from column `offset` on.

    Arbitrary valid bins follow, up to a multiple of 64 columns.
    """
    dtype = cuts.values.dtype
    scratch = _Scratch(
        np.empty(_LANES, np.uint32), np.empty(_LANES, dtype), np.zeros(_LANES, np.int32)
    )
    _bin(read_only(X, dtype).ravel(), X.shape[1], features, cuts, scratch, by_feature, offset)


def cuts_for(X: np.ndarray, cuts: Cuts) -> Cuts:
    """The cuts in the type in which they are to be compared with X."""
    dtype = comparison_dtype(cuts.values.dtype, X.dtype)
    if dtype == cuts.values.dtype:
        return cuts
    with np.errstate(over="ignore"):
        return cuts._replace(values=cuts.values.astype(dtype))


def bin_features(
    X: Real[np.ndarray, "rows features"], cuts: Cuts, n_padded: int, for_growth: bool = True
) -> Bins:
    """Bin a table. Rows of padding follow the real ones."""
    n_rows, n_features = X.shape
    cuts, features = cuts_for(X, cuts), np.arange(n_features)
    by_feature = aligned_zeros((n_features, n_padded), np.uint8)
    by_row = aligned_zeros((by_feature.shape[1] * for_growth, n_features), np.uint8)
    step = BLOCK * max(1, _CELLS_PER_TASK // (BLOCK * n_features))

    def bin_rows(start: int) -> None:
        bin_into(X[start : start + step], features, cuts, by_feature, start)
        if for_growth:
            by_row[start : start + step] = by_feature[:, start : start + step].T

    map_on_cores(bin_rows, range(0, n_rows, step), work=2 * X.size)
    return arrange(by_row, by_feature, cuts.n_bins, cuts.has_missing)
