"""The histogram of the smaller child, its sibling's by subtraction, and the sides of both."""

from typing import Any

import numpy as np

from jaxboost.data.bins import CELL_MULTIPLE, END_CELL, FIRST_CELL, MAX_BINS, MISSING_CELL
from jaxboost.native import ffi, simd, team
from jaxboost.native.compiler import helper
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.cpu.fixed_point import PAIRS, SCALES

# Words of a job. CHILD is the smaller child's index in the sides; its sibling's is CHILD ^ 1.
_START, _END, _CHILD, _SLOT, _CHILD_SLOT, _ROW_PARTS, _FEATURE_PARTS = range(7)

# Words from one feature's counters to the next. Being constant, it is folded into addresses; the
# odd cache line keeps the same bin of every feature out of one cache set.
COUNTER_PITCH = 2 * MAX_BINS + 8
PREFETCH_ROWS = 32  # the row numbers end in this many spare entries; a wild prefetch is harmless

_LANES = CELL_MULTIPLE
_PAIR_LANES = 2 * _LANES
_FEATURES_PER_PASS = 32  # so that the counters being updated stay in a core's own cache
UPDATES_PER_PART = 60_000  # counter updates, or the like; fewer do not repay a second cache
_ROWS_PER_PART = 2048  # fewer do not repay adding up the parts' counters


@helper
def _count_run(
    counters: np.ndarray, bins: np.ndarray, at: int, first: int, length: int, value: Any
) -> None:
    """Inlined with a constant length, this costs four instructions a feature."""
    for offset in range(length):
        feature = np.uint64(first + offset)
        place = (0, COUNTER_PITCH * np.int64(feature) + 2 * np.int64(bins[np.uint64(at) + feature]))
        simd.store(counters, place, simd.load(counters, place, 2) + value)


@helper
def _count(frame: int, counters: np.ndarray, start: int, end: int, first: int, stop: int) -> None:
    """Add the rows at start..end to the counters of features first..stop."""
    pairs = ffi.argument(frame, PAIRS, np.float32, 2, 2)
    by_row = ffi.argument(frame, workspace.BY_ROW, np.uint8, 2)
    rows = ffi.result(frame, workspace.ROWS, np.uint32, 1)
    width, bins_from_first = stop - first, by_row.reshape(-1)[first:]
    for plane in range(pairs.shape[0]):
        scale = simd.load(ffi.result(frame, SCALES, np.float32, 2), (0, 2 * plane), 2)
        values, own = pairs[plane], counters[plane][first:]
        for place in range(start, end):
            ahead = rows[np.uint64(place + PREFETCH_ROWS)]
            simd.prefetch(values, (ahead, 0))
            simd.prefetch(by_row, (ahead, first))
            simd.prefetch(by_row, (ahead, stop - 1))
            row = rows[np.uint64(place)]
            value = simd.cast(simd.load(values, (row, 0), 2) * scale, np.int64)
            at = np.int64(row) * by_row.shape[1]
            for run in range(_FEATURES_PER_PASS // 8):
                if width < 8 * run + 8:
                    break
                _count_run(own, bins_from_first, at, np.int64(8 * run), 8, value)
            if width & 4:
                _count_run(own, bins_from_first, at, width & ~7, 4, value)
            if width & 2:
                _count_run(own, bins_from_first, at, width & ~3, 2, value)
            if width & 1:
                _count_run(own, bins_from_first, at, width & ~1, 1, value)


@helper
def _passes(n_features: int) -> int:
    return (n_features + _FEATURES_PER_PASS - 1) // _FEATURES_PER_PASS


@ffi.task
def _count_part(frame: int, job: int, part: int) -> int:
    posted = ffi.words(job, 7)
    start, end = team.share_of(posted[_END] - posted[_START], part, posted[_ROW_PARTS])
    counters = ffi.result(frame, workspace.COUNTERS, np.int64, 4)[part]
    n_features = counters.shape[1]
    for index in range(_passes(n_features)):
        first, stop = team.share_of(n_features, index, _passes(n_features))
        _count(frame, counters, posted[_START] + start, posted[_START] + end, first, stop)
    return 0


@helper
def _merge(counters: np.ndarray, into: int, parts: int, feature: int, n_cells: int) -> None:
    for part in range(parts):
        if part == into:
            continue
        for plane in range(counters.shape[1]):
            for word in range(0, 2 * n_cells, _LANES):
                source, target = (part, plane, feature, word), (into, plane, feature, word)
                added = simd.load(counters, source, _LANES)
                simd.store(counters, target, simd.load(counters, target, _LANES) + added)
                simd.store(counters, source, simd.splat(0, _LANES))


@helper
def _write_sides(sides: np.ndarray, place: Any, left: Any, total: int, unit: float) -> None:
    channel, node, direction, cell = place
    right = simd.splat(total, _LANES) - left
    simd.store(sides, (0, channel, node, direction, cell), simd.cast(left, np.float32) * unit)
    simd.store(sides, (1, channel, node, direction, cell), simd.cast(right, np.float32) * unit)


@helper
def _finish(frame: int, posted: np.ndarray, counters: np.ndarray, first: int, stop: int) -> None:
    """Turn the counters of features first..stop into prefixes and sides, and zero them."""
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    prefixes = ffi.result(frame, workspace.PREFIXES, np.int64, 3)
    sides = ffi.result(frame, workspace.SIDES, np.float32, 5)
    units = ffi.result(frame, SCALES, np.float32, 2)[1]
    child, slot, child_slot = posted[_CHILD], posted[_SLOT], posted[_CHILD_SLOT]
    for channel in range(sides.shape[1]):
        lane, index = divmod(channel, len(counters))
        plane, unit = counters[index], units[2 * index + lane]
        parent = prefixes[slot, channel]
        is_last_of_plane = channel + len(counters) >= sides.shape[1]
        total = 0
        for bin_ in range(features[END_CELL, first] - features[FIRST_CELL, first]):
            total += plane[first, np.uint64(2 * bin_ + lane)]
        sibling_total = parent[features[END_CELL, first] - 1] - total
        for feature in range(first, stop):
            missing = sibling_missing = 0
            first_cell, missing_cell = (
                features[FIRST_CELL, feature],
                features[MISSING_CELL, feature],
            )
            if missing_cell:
                missing = plane[feature, 2 * (missing_cell - first_cell) + lane]
                sibling_missing = parent[missing_cell] - parent[missing_cell - 1] - missing
            carried = simd.splat(0, _LANES)
            for cell in range(first_cell, features[END_CELL, feature], _LANES):
                both = simd.load(plane, (feature, 2 * (cell - first_cell)), _PAIR_LANES)
                own = simd.running_sum(
                    simd.every_other(both, 1) if lane else simd.every_other(both, 0)
                )
                left = own + carried
                carried = carried + simd.last(own)
                sibling = simd.load(parent, cell, _LANES) - left
                if is_last_of_plane:
                    simd.store(
                        plane, (feature, 2 * (cell - first_cell)), simd.splat(0, _PAIR_LANES)
                    )
                if child_slot >= 0:
                    simd.store(prefixes, (child_slot + child % 2, channel, cell), left)
                    simd.store(prefixes, (child_slot + 1 - child % 2, channel, cell), sibling)
                _write_sides(sides, (channel, child, 0, cell), left, total, unit)
                _write_sides(sides, (channel, child ^ 1, 0, cell), sibling, sibling_total, unit)
                if missing_cell:
                    left, sibling = left + missing, sibling + sibling_missing
                    _write_sides(sides, (channel, child, 1, cell), left, total, unit)
                    _write_sides(sides, (channel, child ^ 1, 1, cell), sibling, sibling_total, unit)


@ffi.task
def _finish_part(frame: int, job: int, part: int) -> int:
    posted = ffi.words(job, 7)
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    counters = ffi.result(frame, workspace.COUNTERS, np.int64, 4)
    row_parts = posted[_ROW_PARTS]
    start, end = team.share_of(features.shape[1], part, posted[_FEATURE_PARTS])
    own = part % row_parts
    for index in range(_passes(end - start)):
        first, stop = team.share_of(end - start, index, _passes(end - start))
        first, stop = start + first, start + stop
        if row_parts == 1:
            _count(frame, counters[own], posted[_START], posted[_END], first, stop)
        for feature in range(first, stop):
            n_cells = features[END_CELL, feature] - features[FIRST_CELL, feature]
            _merge(counters, own, row_parts, feature, n_cells)
        _finish(frame, posted, counters[own], first, stop)
    return 0


@helper
def clear(frame: int) -> None:
    """Zero the counters that are in use."""
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    counters = ffi.result(frame, workspace.COUNTERS, np.int64, 4)
    for thread, plane, feature in np.ndindex(counters.shape[:3]):
        n_cells = features[END_CELL, feature] - features[FIRST_CELL, feature]
        for word in range(0, 2 * n_cells, _LANES):
            simd.store(counters, (thread, plane, feature, word), simd.splat(0, _LANES))


@ffi.task
def build(frame: int, start: int, end: int, child: int, slot: int, child_slot: int) -> int:
    """Fill in the sides of the child whose rows are at start..end, and of its sibling."""
    threads, _, n_features = ffi.result(frame, workspace.COUNTERS, np.int64, 3).shape
    n_cells = ffi.result(frame, workspace.PREFIXES, np.int64, 3).shape[2]
    parts = max(1, min(threads, ((end - start) * n_features + 4 * n_cells) // UPDATES_PER_PART))
    row_parts = max(1, min(parts, (end - start) // _ROWS_PER_PART))
    job = ffi.stack_space(7)
    posted = ffi.words(job, 7)
    posted[_START], posted[_END], posted[_CHILD] = start, end, child
    posted[_SLOT], posted[_CHILD_SLOT], posted[_ROW_PARTS] = slot, child_slot, row_parts
    posted[_FEATURE_PARTS] = min(parts, n_features)
    if row_parts > 1:
        team.run(_count_part(), frame, job, row_parts)
    team.run(_finish_part(), frame, job, posted[_FEATURE_PARTS])
    return 0
