"""Sorting a node's categories, so that they can be scored as any other bins are.

Sorted by G / (H + λ), the categories that the best split sends left are the first few. So only the
boundaries in that order are candidates. `layout.Ordering` gives the details.
"""

import numpy as np

from jaxboost.data.bins import CATEGORY_BINS, CELL_MULTIPLE, END_CELL, FIRST_CELL, MAX_BINS
from jaxboost.native import ffi, simd
from jaxboost.native.compiler import helper, inlined
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.cpu.candidate_sums import unit_of, write_both_sides
from jaxboost.trees.kernels.layout import CURVATURE_CHANNEL, L2, LEAST_CURVATURE

_LANES = CELL_MULTIPLE
_LAST_KEY = 0x7FFFFF00  # above that of any ratio


@helper
def _in_bin(prefixes: np.ndarray, bin_: int) -> int:
    """One bin's sum, from its feature's prefixes."""
    return prefixes[bin_] - (prefixes[bin_ - 1] if bin_ else 0)


@inlined
def _sort_key(ratio: float, bin_: int) -> int:
    """An int32 that is in the order of the ratio, with the bin in place of its last 8 bits."""
    bits = simd.last(simd.reinterpret(simd.splat(ratio, 1), np.int32))
    in_order = bits ^ (bits >> 31 & 0x7FFFFFFF)  # the bits of negative floats run backwards
    return in_order & -MAX_BINS | bin_


@helper
def _fill_keys(frame: int, prefixes: np.ndarray, start: int, n_bins: int, keys: np.ndarray) -> None:
    """Give each bin a distinct key, by the output that has the greatest G² / (H + λ)."""
    ordering = ffi.argument(frame, workspace.ORDERING, np.float32, 2)
    keys_of_output = ffi.integers(ffi.stack_space(MAX_BINS), MAX_BINS)
    greatest_strength = np.float32(-1)
    for output in range(ordering.shape[1]):
        curvature_channel = np.int64(ordering[CURVATURE_CHANNEL, output])
        gradients = prefixes[output][start:]
        curvatures = prefixes[curvature_channel][start:]
        gradient_unit = unit_of(frame, output)
        curvature_unit = unit_of(frame, curvature_channel)
        strength = np.float32(0)
        for bin_ in range(n_bins):
            G = np.float32(_in_bin(gradients, bin_)) * gradient_unit
            H = np.float32(_in_bin(curvatures, bin_)) * curvature_unit
            has_curvature = H > 0 and ordering[LEAST_CURVATURE, output] <= H
            ratio = G / (H + ordering[L2, output]) if has_curvature else np.float32(0)
            strength = max(strength, G * ratio)
            keys_of_output[bin_] = _sort_key(ratio, bin_)
        if strength > greatest_strength or output == 0:
            greatest_strength = strength
            for bin_ in range(n_bins):
                keys[bin_] = keys_of_output[bin_]


@helper
def sort_categories(
    frame: int, feature: int, entry: int, slot: int, node: int, origin: int
) -> None:
    """Rank a categorical feature's bins in one node, and rewrite its sums in that order.

    The node is `entry` in the batch, and `node` in the candidates' sums, which start at `origin`.
    """
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    prefixes = ffi.result(frame, workspace.PREFIXES, np.int64, 3)[slot]
    sums = ffi.result(frame, workspace.CANDIDATE_SUMS, np.float32, 5)
    start = np.int64(features[FIRST_CELL, feature])
    n_cells = features[END_CELL, feature] - start
    n_bins = features[CATEGORY_BINS, feature]
    ranks = ffi.result(frame, workspace.RANKS, np.uint8, 2)[entry][start:]

    keys = ffi.integers(ffi.stack_space(MAX_BINS), MAX_BINS)
    _fill_keys(frame, prefixes, start, np.int64(n_bins), keys)
    for padding in range(n_bins, n_cells):
        keys[padding] = _LAST_KEY | padding

    # A bin's rank is the number of keys below its own. With vectors, counting beats sorting.
    for first in range(0, n_cells, _LANES):
        lanes = simd.load(keys, first, _LANES)
        n_below = simd.splat(np.int32(0), _LANES)
        for bin_ in range(n_cells):
            n_below = n_below + simd.cast(lanes > keys[np.uint64(bin_)], np.int32)
        simd.store(ranks, first, simd.cast(n_below, np.uint8))

    in_order = ffi.words(ffi.stack_space(MAX_BINS), MAX_BINS)
    for channel in range(sums.shape[1]):
        unsorted = prefixes[channel][start:]
        total = unsorted[n_cells - 1]
        unit = unit_of(frame, channel)
        for bin_ in range(n_cells):
            in_order[ranks[bin_]] = _in_bin(unsorted, bin_)
        carry = 0
        for first in range(0, n_cells, _LANES):
            left = simd.running_sum(simd.load(in_order, first, _LANES)) + carry
            carry = simd.last(left)
            write_both_sides(sums, (channel, node, 0, start - origin + first), left, total, unit)
