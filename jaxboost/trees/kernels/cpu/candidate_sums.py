"""From a child's counters to the sums on both sides of every candidate, for it and its sibling.

A *prefix* is the running sum of a histogram over one feature's bins, and so the sum on the left of
a candidate. Only the smaller child is counted: its sibling's prefixes are the parent's less its
own. All of this is in int64, and sums are rounded to float32 only as they are written.
"""

import numpy as np

from jaxboost.data.bins import CELL_MULTIPLE, DEFAULT, END_CELL, FIRST_CELL, MAX_BINS, MISSING_CELL
from jaxboost.native import ffi, simd
from jaxboost.native.compiler import helper, inlined
from jaxboost.native.simd import Vector
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.cpu.counting import COUNTER_PITCH, TOTAL_WORDS, word_of_cell_zero
from jaxboost.trees.kernels.cpu.fixed_point import SCALES
from jaxboost.trees.kernels.cpu.workspace import Destination

_LANES = CELL_MULTIPLE
_PAIR_LANES = 2 * _LANES
_TOTAL_WORD = 2 * MAX_BINS  # a spare word after a dense feature's counters


@helper
def unit_of(frame: int, channel: int) -> float:
    """What 1 in a channel's fixed-point sums stands for."""
    units = ffi.result(frame, SCALES, np.float32, 2)[1]
    return units[2 * channel if 2 * channel < units.size else 2 * channel - units.size + 1]


@helper
def write_both_sides(
    sums: np.ndarray, index: tuple[int, int, int, int], left: Vector, total: int, unit: float
) -> None:
    """Write a vector of left sums, and the rest of the total as the right sums."""
    channel, node, direction, cell = index
    right = simd.splat(total, _LANES) - left
    simd.store(sums, (0, channel, node, direction, cell), simd.cast(left, np.float32) * unit)
    simd.store(sums, (1, channel, node, direction, cell), simd.cast(right, np.float32) * unit)


@inlined
def _lane_of_pairs(pairs: Vector, lane: int) -> Vector:
    return simd.every_other(pairs, 1) if lane else simd.every_other(pairs, 0)


@inlined
def _subtract_from_parent(
    prefixes: np.ndarray, destination: Destination, channel: int, cell: int, child: Vector
) -> Vector:
    """Give a vector of the sibling's prefixes, and keep both children's if they have slots."""
    sibling = simd.load(prefixes, (destination.slot, channel, cell), _LANES) - child
    if destination.child_slot >= 0:
        is_right = destination.node & 1
        slot_of_child = destination.child_slot if is_right else destination.slot
        slot_of_sibling = destination.slot if is_right else destination.child_slot
        simd.store(prefixes, (slot_of_child, channel, cell), child)
        simd.store(prefixes, (slot_of_sibling, channel, cell), sibling)
    return sibling


@inlined
def _write_siblings(
    sums: np.ndarray,
    destination: Destination,
    index: tuple[int, int, int],
    lefts: tuple[Vector, Vector],
    totals: tuple[int, int],
    unit: float,
) -> None:
    """Write both sides of a vector of candidates. Each pair is the child's, then its sibling's."""
    channel, direction, cell = index
    child_left, sibling_left = lefts
    child_total, sibling_total = totals
    node = destination.node
    cell -= destination.origin
    write_both_sides(sums, (channel, node, direction, cell), child_left, child_total, unit)
    write_both_sides(sums, (channel, node ^ 1, direction, cell), sibling_left, sibling_total, unit)


@helper
def note_totals(frame: int, counters: np.ndarray, feature: int) -> None:
    """Put each plane's sum over all rows in the spare words after a dense feature's counters."""
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    first_word = COUNTER_PITCH * feature
    n_cells = features[END_CELL, feature] - features[FIRST_CELL, feature]
    for plane in range(len(counters)):
        total = simd.splat(0, 2)
        for word in range(first_word, first_word + 2 * n_cells, 2):
            total = total + simd.load(counters, (plane, word), 2)
        simd.store(counters, (plane, first_word + _TOTAL_WORD), total)


@helper
def finish_dense(
    frame: int,
    destination: Destination,
    counters: np.ndarray,
    feature_with_totals: int,
    first: int,
    stop: int,
) -> None:
    """Turn the counters of dense features first..stop into prefixes and sums, and zero them."""
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    prefixes = ffi.result(frame, workspace.PREFIXES, np.int64, 3)
    sums = ffi.result(frame, workspace.CANDIDATE_SUMS, np.float32, 5)
    n_planes = len(counters)
    n_channels = sums.shape[1]
    for channel in range(n_channels):
        lane = np.int64(channel >= n_planes)
        plane = counters[channel - lane * n_planes]
        is_last_of_plane = channel + n_planes >= n_channels
        unit = unit_of(frame, channel)
        parent = prefixes[destination.slot, channel]
        child_total = plane[COUNTER_PITCH * feature_with_totals + _TOTAL_WORD + lane]
        totals = (child_total, parent[features[END_CELL, first] - 1] - child_total)
        for feature in range(first, stop):
            first_cell = features[FIRST_CELL, feature]
            missing_cell = features[MISSING_CELL, feature]
            offset = COUNTER_PITCH * feature - 2 * first_cell  # cell c is at word offset + 2c
            child_missing = 0
            sibling_missing = 0
            if missing_cell:
                child_missing = plane[offset + 2 * missing_cell + lane]
                sibling_missing = parent[missing_cell] - parent[missing_cell - 1] - child_missing
            carry = simd.splat(0, _LANES)
            for cell in range(first_cell, features[END_CELL, feature], _LANES):
                pairs = simd.load(plane, offset + 2 * cell, _PAIR_LANES)
                running = simd.running_sum(_lane_of_pairs(pairs, lane))
                child = running + carry
                carry = carry + simd.last(running)
                if is_last_of_plane:
                    simd.store(plane, offset + 2 * cell, simd.splat(0, _PAIR_LANES))
                sibling = _subtract_from_parent(prefixes, destination, channel, cell, child)
                lefts = (child, sibling)
                _write_siblings(sums, destination, (channel, 0, cell), lefts, totals, unit)
                if missing_cell:
                    lefts = (child + child_missing, sibling + sibling_missing)
                    _write_siblings(sums, destination, (channel, 1, cell), lefts, totals, unit)


@helper
def _sparse_prefixes(frame: int, cells: np.ndarray, total: Vector, first: int, stop: int) -> None:
    """Turn one plane's counters of sparse features into prefixes, in place.

    Rows with no entry were not counted. They are in the default bin, so from there on a prefix is
    the total less the bins after it.
    """
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    places = ffi.argument(frame, workspace.PLACES, np.int32, 2)
    for feature in range(first, stop):
        start = np.int64(features[FIRST_CELL, feature])
        end = np.int64(features[END_CELL, feature])
        default_cell = start + places[feature, DEFAULT]
        prefix = simd.splat(0, 2)
        for cell in range(start, default_cell):
            prefix = prefix + simd.load(cells, 2 * cell, 2)
            simd.store(cells, 2 * cell, prefix)
        prefix = total
        for cell in range(end - 1, default_cell - 1, -1):
            in_bin = simd.load(cells, 2 * cell, 2)
            simd.store(cells, 2 * cell, prefix)
            prefix = prefix - in_bin


@helper
def _write_sparse_missing_left(
    frame: int, destination: Destination, channel: int, child: np.ndarray, feature: int
) -> None:
    """Write direction 1 of a sparse feature. `child` has its prefixes at every other word."""
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    parent = ffi.result(frame, workspace.PREFIXES, np.int64, 3)[destination.slot, channel]
    sums = ffi.result(frame, workspace.CANDIDATE_SUMS, np.float32, 5)
    unit = unit_of(frame, channel)
    missing_cell = np.int64(features[MISSING_CELL, feature])  # its last, or 0 if it has none
    for cell in range(np.int64(features[FIRST_CELL, feature]), missing_cell - 1):
        child_total = child[2 * missing_cell]
        child_right = child[2 * (missing_cell - 1)] - child[2 * cell]
        sibling_total = parent[missing_cell] - child_total
        sibling_right = parent[missing_cell - 1] - parent[cell] - child_right
        for node, total, right in (
            (destination.node, child_total, child_right),
            (destination.node ^ 1, sibling_total, sibling_right),
        ):
            sums[0, channel, node, 1, cell - destination.origin] = np.float32(total - right) * unit
            sums[1, channel, node, 1, cell - destination.origin] = np.float32(right) * unit


@helper
def finish_sparse(
    frame: int, destination: Destination, counters: np.ndarray, merged: int, first: int, stop: int
) -> None:
    """Turn the counters of a group of sparse features into prefixes and sums, and zero them.

    `counters` are those of all parts. Their cells, but not their totals, are in part `merged`.
    """
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    prefixes = ffi.result(frame, workspace.PREFIXES, np.int64, 3)
    sums = ffi.result(frame, workspace.CANDIDATE_SUMS, np.float32, 5)
    n_parts, n_planes, n_words = counters.shape
    _, n_channels, _, n_directions, _ = sums.shape
    start = features[FIRST_CELL, first]
    end = features[END_CELL, stop - 1]
    for plane in range(n_planes):
        cells = counters[merged, plane][word_of_cell_zero(frame) :]
        total = simd.splat(0, 2)
        for part in range(n_parts):
            total = total + simd.load(counters, (part, plane, n_words - TOTAL_WORDS), 2)
        _sparse_prefixes(frame, cells, total, first, stop)
        for channel in range(plane, n_channels, n_planes):
            lane = channel // n_planes
            if n_directions == 2:  # first, since the parent's prefixes are about to be replaced
                for feature in range(first, stop):
                    _write_sparse_missing_left(frame, destination, channel, cells[lane:], feature)
            unit = unit_of(frame, channel)
            child_total = cells[2 * (end - 1) + lane]
            totals = (child_total, prefixes[destination.slot, channel, end - 1] - child_total)
            for cell in range(start, end, _LANES):
                child = _lane_of_pairs(simd.load(cells, 2 * cell, _PAIR_LANES), lane)
                sibling = _subtract_from_parent(prefixes, destination, channel, cell, child)
                lefts = (child, sibling)
                _write_siblings(sums, destination, (channel, 0, cell), lefts, totals, unit)
        for cell in range(start, end, _LANES):
            simd.store(cells, 2 * cell, simd.splat(0, _PAIR_LANES))
