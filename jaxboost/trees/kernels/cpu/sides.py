"""From counters to running sums, and to the two sides of every candidate."""

from typing import Any

import numpy as np

from jaxboost.data.bins import (
    CATEGORY_BINS,
    CELL_MULTIPLE,
    DEFAULT,
    END_CELL,
    FIRST_CELL,
    MAX_BINS,
    MISSING_CELL,
)
from jaxboost.native import ffi, simd
from jaxboost.native.compiler import helper, inlined
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.cpu.counting import COUNTER_PITCH, TOTAL_WORDS, word_of_cell_zero
from jaxboost.trees.kernels.cpu.fixed_point import SCALES
from jaxboost.trees.kernels.layout import CURVATURE_CHANNEL, L2, LEAST_CURVATURE

_LANES = CELL_MULTIPLE
_PAIR_LANES = 2 * _LANES


@helper
def _write_sides(sides: np.ndarray, place: Any, left: Any, total: int, unit: float) -> None:
    channel, node, direction, cell = place
    right = simd.splat(total, _LANES) - left
    simd.store(sides, (0, channel, node, direction, cell), simd.cast(left, np.float32) * unit)
    simd.store(sides, (1, channel, node, direction, cell), simd.cast(right, np.float32) * unit)


@helper
def _unit(frame: int, channel: int) -> float:
    units = ffi.result(frame, SCALES, np.float32, 2)[1]
    return units[2 * channel if 2 * channel < units.size else 2 * channel - units.size + 1]


@inlined
def _record(buffers: Any, slots: Any, place: Any, left: Any, totals: Any, unit: float) -> Any:
    """Store the smaller child's running sums and sides, and its sibling's; give the latter's."""
    (prefixes, sides), (channel, cell) = buffers, place
    child, origin, slot, child_slot = slots
    sibling = simd.load(prefixes, (slot, channel, cell), _LANES) - left
    if child_slot >= 0:
        simd.store(prefixes, (child_slot if child & 1 else slot, channel, cell), left)
        simd.store(prefixes, (slot if child & 1 else child_slot, channel, cell), sibling)
    _write_sides(sides, (channel, child, 0, cell - origin), left, totals[0], unit)
    _write_sides(sides, (channel, child ^ 1, 0, cell - origin), sibling, totals[1], unit)
    return sibling


@inlined
def _buffers(frame: int) -> Any:
    return ffi.result(frame, workspace.PREFIXES, np.int64, 3), ffi.result(
        frame, workspace.SIDES, np.float32, 5
    )


@helper
def note_totals(frame: int, counters: np.ndarray, feature: int) -> None:
    """Put each plane's sum over all rows in the spare words after a dense feature's counters."""
    features, word = ffi.argument(frame, workspace.FEATURES, np.int32, 2), COUNTER_PITCH * feature
    n_cells = features[END_CELL, feature] - features[FIRST_CELL, feature]
    for plane in range(len(counters)):
        total = simd.splat(0, 2)
        for at in range(word, word + 2 * n_cells, 2):
            total = total + simd.load(counters, (plane, at), 2)
        simd.store(counters, (plane, word + 2 * MAX_BINS), total)


@helper
def finish(frame: int, slots: Any, counters: np.ndarray, noted: int, first: int, stop: int) -> None:
    """Turn the counters of dense features first..stop into prefixes and sides, and zero them."""
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    buffers, (child, origin, slot, _) = _buffers(frame), slots
    prefixes, sides = buffers
    for channel in range(sides.shape[1]):
        lane = np.int64(channel >= len(counters))
        plane, unit = counters[channel - lane * len(counters)], _unit(frame, channel)
        parent, is_last_of_plane = (
            prefixes[slot, channel],
            channel + len(counters) >= sides.shape[1],
        )
        total = plane[COUNTER_PITCH * noted + 2 * MAX_BINS + lane]
        totals = total, parent[features[END_CELL, first] - 1] - total
        for feature in range(first, stop):
            missing = sibling_missing = 0
            first_cell, missing_cell = (
                features[FIRST_CELL, feature],
                features[MISSING_CELL, feature],
            )
            word = COUNTER_PITCH * feature - 2 * first_cell
            if missing_cell:
                missing = plane[word + 2 * missing_cell + lane]
                sibling_missing = parent[missing_cell] - parent[missing_cell - 1] - missing
            carried = simd.splat(0, _LANES)
            for cell in range(first_cell, features[END_CELL, feature], _LANES):
                both = simd.load(plane, word + 2 * cell, _PAIR_LANES)
                own = simd.running_sum(
                    simd.every_other(both, 1) if lane else simd.every_other(both, 0)
                )
                left = own + carried
                carried = carried + simd.last(own)
                if is_last_of_plane:
                    simd.store(plane, word + 2 * cell, simd.splat(0, _PAIR_LANES))
                sibling = _record(buffers, slots, (channel, cell), left, totals, unit)
                if missing_cell:
                    left, sibling = left + missing, sibling + sibling_missing
                    _write_sides(sides, (channel, child, 1, cell - origin), left, totals[0], unit)
                    _write_sides(
                        sides, (channel, child ^ 1, 1, cell - origin), sibling, totals[1], unit
                    )


@helper
def _accumulate(frame: int, cells: np.ndarray, total: Any, first: int, stop: int) -> None:
    """Running sums in place. Rows with no entry in a feature are all rows less those with one."""
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    places = ffi.argument(frame, workspace.COLUMNS + 1, np.int32, 2)
    for feature in range(first, stop):
        start, end = np.int64(features[FIRST_CELL, feature]), np.int64(features[END_CELL, feature])
        default, left, right = start + places[feature, DEFAULT], simd.splat(0, 2), total
        for cell in range(start, default):
            left = left + simd.load(cells, 2 * cell, 2)
            simd.store(cells, 2 * cell, left)
        for cell in range(end - 1, default - 1, -1):
            own = simd.load(cells, 2 * cell, 2)
            simd.store(cells, 2 * cell, right)
            right = right - own


@helper
def _missing_left(
    frame: int, slots: Any, channel: int, own: np.ndarray, parent: np.ndarray, cells: Any
) -> None:
    """Direction 1 of a sparse feature. `own` has the child's running sums at every other word."""
    sides, unit, (start, last) = _buffers(frame)[1], _unit(frame, channel), cells
    child, origin, _, _ = slots
    for cell in range(start, last - 1):
        right = own[2 * (last - 1)] - own[2 * cell]
        for node, total in ((child, own[2 * last]), (child ^ 1, parent[last] - own[2 * last])):
            sides[0, channel, node, 1, cell - origin] = np.float32(total - right) * unit
            sides[1, channel, node, 1, cell - origin] = np.float32(right) * unit
            right = parent[last - 1] - parent[cell] - right


@helper
def finish_sparse(
    frame: int, slots: Any, counters: np.ndarray, part: int, first: int, stop: int
) -> None:
    """The same for a group of sparse features, from one of all parts' counters."""
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    buffers = _buffers(frame)
    start, end = features[FIRST_CELL, first], features[END_CELL, stop - 1]
    for index in range(counters.shape[1]):
        cells, total = counters[part, index][word_of_cell_zero(frame) :], simd.splat(0, 2)
        for other in range(len(counters)):
            total = total + simd.load(counters, (other, index, counters.shape[2] - TOTAL_WORDS), 2)
        _accumulate(frame, cells, total, first, stop)
        for channel in range(index, buffers[1].shape[1], counters.shape[1]):
            lane, parent = channel // counters.shape[1], buffers[0][slots[2], channel]
            for feature in range(first, stop if buffers[1].shape[3] == 2 else first):
                ends = (
                    np.int64(features[FIRST_CELL, feature]),
                    np.int64(features[MISSING_CELL, feature]),
                )
                _missing_left(frame, slots, channel, cells[lane:], parent, ends)
            own, unit = cells[2 * (end - 1) + lane], _unit(frame, channel)
            totals = own, parent[end - 1] - own
            for cell in range(start, end, _LANES):
                both = simd.load(cells, 2 * cell, _PAIR_LANES)
                left = simd.every_other(both, 1) if lane else simd.every_other(both, 0)
                _record(buffers, slots, (channel, cell), left, totals, unit)
        for cell in range(start, end, _LANES):
            simd.store(cells, 2 * cell, simd.splat(0, _PAIR_LANES))


@helper
def _in_bin(prefix: np.ndarray, bin_: int) -> int:
    return prefix[bin_] - (prefix[bin_ - 1] if bin_ else 0)


@helper
def _sort_keys(
    frame: int, prefixes: np.ndarray, start: int, n_cells: int, keys: np.ndarray
) -> None:
    """Distinct integers that are in the order that `layout.Ordering` describes."""
    ordering = ffi.argument(frame, workspace.ORDERING, np.float32, 2)
    own, strongest = ffi.integers(ffi.stack_space(MAX_BINS), MAX_BINS), np.float32(-1)
    for output in range(ordering.shape[1]):
        channel, strength = np.int64(ordering[CURVATURE_CHANNEL, output]), np.float32(0)
        gradients, curvatures = prefixes[output][start:], prefixes[channel][start:]
        units = _unit(frame, output), _unit(frame, channel)
        for bin_ in range(n_cells):
            G = np.float32(_in_bin(gradients, bin_)) * units[0]
            H = np.float32(_in_bin(curvatures, bin_)) * units[1]
            is_known = H > 0 and ordering[LEAST_CURVATURE, output] <= H
            ratio = G / (H + ordering[L2, output]) if is_known else np.float32(0)
            bits, strength = (
                simd.last(simd.reinterpret(simd.splat(ratio, 1), np.int32)),
                max(strength, G * ratio),
            )
            own[bin_] = (bits ^ (bits >> 31 & 0x7FFFFFFF)) & -MAX_BINS | bin_
        if strength > strongest or output == 0:
            strongest = strength
            for bin_ in range(n_cells):
                keys[bin_] = own[bin_]


@helper
def order_categories(frame: int, feature: int, row: int, slot: int, target: Any) -> None:
    """Rewrite a categorical feature's sides for its bins in sorted order."""
    node, origin = target
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    prefixes = ffi.result(frame, workspace.PREFIXES, np.int64, 3)[slot]
    sides = ffi.result(frame, workspace.SIDES, np.float32, 5)
    start = np.int64(features[FIRST_CELL, feature])
    n_cells, n_bins = features[END_CELL, feature] - start, features[CATEGORY_BINS, feature]
    ranks = ffi.result(frame, workspace.RANKS, np.uint8, 2)[row][start:]
    keys = ffi.integers(ffi.stack_space(MAX_BINS), MAX_BINS)
    _sort_keys(frame, prefixes, start, np.int64(n_bins), keys)
    for bin_ in range(n_bins, n_cells):
        keys[bin_] = 0x7FFFFF00 | bin_
    for first in range(0, n_cells, _LANES):
        own, below = simd.load(keys, first, _LANES), simd.splat(np.int32(0), _LANES)
        for bin_ in range(n_cells):
            below = below + simd.cast(own > keys[np.uint64(bin_)], np.int32)
        simd.store(ranks, first, simd.cast(below, np.uint8))
    in_order = ffi.words(ffi.stack_space(MAX_BINS), MAX_BINS)
    for channel in range(sides.shape[1]):
        prefix, unit = prefixes[channel][start:], _unit(frame, channel)
        for bin_ in range(n_cells):
            in_order[ranks[bin_]] = _in_bin(prefix, bin_)
        carried = 0
        for first in range(0, n_cells, _LANES):
            left = simd.running_sum(simd.load(in_order, first, _LANES)) + carried
            carried = simd.last(left)
            _write_sides(
                sides, (channel, node, 0, start - origin + first), left, prefix[n_cells - 1], unit
            )
