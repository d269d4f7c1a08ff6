"""Finding each value's bin."""

import numpy as np
from jaxtyping import Real

from jaxboost.data.bins import BLOCK, MAX_BINS, Bins, arrange, padded_size
from jaxboost.data.cuts import Cuts, comparison_dtype
from jaxboost.native import simd
from jaxboost.native.compiler import helper, kernel
from jaxboost.native.host import aligned_zeros, map_on_cores, read_only

_LANES = 64
_MAX_COUNTED_CUTS = 96  # up to here, comparing with every cut beats a binary search
_CELLS_PER_TASK = 1 << 19


@helper
def _count_cuts(values: np.ndarray, cuts: np.ndarray, missing_bin: int, bins: np.ndarray) -> None:
    lanes = simd.load(values, 0, _LANES)
    found = simd.splat(np.int32(0), _LANES)
    for index in range(cuts.size):
        found = simd.where(lanes >= cuts[index], found + 1, found)
    simd.store(bins, 0, simd.cast(simd.where(lanes != lanes, missing_bin, found), np.uint8))


@helper
def _search_cuts(
    values: np.ndarray, cuts: np.ndarray, count: int, missing_bin: int, bins: np.ndarray
) -> None:
    for row in range(values.size):
        value, found = values[row], np.uint64(0)
        for power in range(8):
            step = np.uint64(MAX_BINS >> (power + 1))
            found += step * np.uint64(cuts[found + step - np.uint64(1)] <= value)
        bins[row] = missing_bin if value != value else min(np.int64(found), count)


@kernel
def _bin(
    X: np.ndarray,
    features: np.ndarray,
    cuts: Cuts,
    values: np.ndarray,
    by_feature: np.ndarray,
    offset: int,
) -> None:
    for start in range(0, X.shape[0], _LANES):
        n_rows = min(_LANES, X.shape[0] - start)
        for index in range(features.size):
            feature, count = features[index], np.int64(cuts.counts[index])
            for row in range(n_rows):
                values[row] = X[np.uint64(start + row), np.uint64(feature)]
            missing_bin = count + cuts.has_missing[index]
            bins = by_feature[index][offset + start :]
            if count <= _MAX_COUNTED_CUTS and n_rows == _LANES:
                _count_cuts(values, cuts.values[index][:count], missing_bin, bins)
            else:
                _search_cuts(values[:n_rows], cuts.values[index], count, missing_bin, bins)


def bin_into(
    X: Real[np.ndarray, "rows all_features"],
    features: np.ndarray,
    cuts: Cuts,
    by_feature: np.ndarray,
    offset: int,
) -> None:
    """Write the bins of the listed features, whose cuts these are, from column `offset` on."""
    dtype = cuts.values.dtype
    _bin(read_only(X, dtype), features, cuts, np.empty(_LANES, dtype), by_feature, offset)


def cuts_for(X: np.ndarray, cuts: Cuts) -> Cuts:
    """The cuts in the type in which they are to be compared with X."""
    dtype = comparison_dtype(cuts.values.dtype, X.dtype)
    if dtype == cuts.values.dtype:
        return cuts
    with np.errstate(over="ignore"):
        return cuts._replace(values=cuts.values.astype(dtype))


def bin_features(X: Real[np.ndarray, "rows features"], cuts: Cuts) -> Bins:
    """Bin a table. Rows of padding follow the real ones, in bin 0."""
    n_rows, n_features = X.shape
    cuts, features = cuts_for(X, cuts), np.arange(n_features)
    by_row = aligned_zeros((padded_size(n_rows), n_features), np.uint8)
    by_feature = aligned_zeros(by_row.shape[::-1], np.uint8)
    step = BLOCK * max(1, _CELLS_PER_TASK // (BLOCK * n_features))

    def bin_rows(start: int) -> None:
        bin_into(X[start : start + step], features, cuts, by_feature, start)
        by_row[start : start + step] = by_feature[:, start : start + step].T

    map_on_cores(bin_rows, range(0, n_rows, step), work=2 * X.size)
    return arrange(by_row, by_feature, cuts.n_bins, cuts.has_missing)
