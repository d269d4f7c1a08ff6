"""Keeping row numbers grouped by node.

Each part sorts its share of the rows into the spare buffer, left from the front and right from the
back. When every part's counts are known, each copies its rows to their final places. The first
part's left rows need no such detour.
"""

from typing import Any

import numpy as np

from jaxboost.data.bins import COLUMN, DEFAULT, OFFSET
from jaxboost.native import ffi, simd, thread_pool
from jaxboost.native.compiler import helper, inlined
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.layout import FEATURE
from jaxboost.trees.kernels.traversal import bin_of, first_entry, side_of, sides_of, unbundled

_LANES = 16
_ROWS_PER_PART = 6144

# Words of a job. PLAN_ROW is -1 at the root, where sampled rows go left and the rest right.
_START, _COUNT, _PARTS, _PLAN_ROW, _LEFT_COUNTS = range(5)
_JOB_WORDS = _LEFT_COUNTS + thread_pool.MAX_THREADS


@helper
def _share(posted: np.ndarray, part: int) -> tuple[int, int]:
    start, end = thread_pool.share_of(posted[_COUNT], part, posted[_PARTS])
    return posted[_START] + start, posted[_START] + end


@helper
def _sort_sample(sampled: np.ndarray, lefts: np.ndarray, start: int, end: int) -> int:
    front, row = start, start
    while row + _LANES <= end:
        kept = simd.load(sampled, row, _LANES) != 0
        numbers = simd.running_sum(simd.splat(np.uint32(1), _LANES)) + (row - 1)
        simd.store(lefts, front, simd.compress(kept, numbers))
        front, row = front + simd.count_true(kept), row + _LANES
    for last in range(row, end):
        lefts[front] = last
        front += sampled[last]
    return front


@inlined
def _listed_bins(columns: Any, feature: int, entry: int, rows: np.ndarray) -> tuple[Any, int]:
    """Some rows' bins, found by going on along the feature's list, and the entry reached."""
    _, places, starts, listed_rows, listed_bins = columns
    found, end = ffi.octets(ffi.stack_space(_LANES), _LANES), starts[feature + 1]
    for lane in range(_LANES):
        while entry < end and listed_rows[np.uint64(entry)] < rows[lane]:
            entry += 1
        is_listed = entry < end and listed_rows[np.uint64(entry)] == rows[lane]
        found[lane] = listed_bins[entry] if is_listed else places[feature, DEFAULT]
    return simd.load(found, 0, _LANES), entry


@helper
def _sort_rows(
    columns: Any, route: np.ndarray, rows: np.ndarray, targets: Any, start: int, end: int
) -> int:
    lefts, spare = targets
    dense, places, feature = columns[0], columns[1], np.int64(route[FEATURE])
    index, is_bundled = feature, len(places) > 0 and places[feature, OFFSET] > 0
    if len(places):
        index = np.int64(places[feature, COLUMN])
    entry = first_entry(columns, feature, np.int64(rows[start])) if index < 0 else 0
    column, front, back, place = dense[max(index, 0)], start, end, start
    # Whole vectors are written to both ends, so stop before they could overlap.
    while place + 2 * _LANES <= end:
        if index < 0:
            bins, entry = _listed_bins(columns, feature, entry, rows[place:])
        else:
            bins = simd.gather(column, rows, place, _LANES)
            bins = unbundled(bins, places[feature]) if is_bundled else bins
        numbers, sides = simd.load(rows, place, _LANES), sides_of(bins, route)
        simd.store(lefts, front, simd.compress(sides == 0, numbers))
        simd.store(spare, back - _LANES, simd.reverse(simd.compress(sides != 0, numbers)))
        n_right = simd.count_true(sides != 0)
        front, back, place = front + _LANES - n_right, back - n_right, place + _LANES
    for last in range(place, end):
        row = rows[np.uint64(last)]
        side = side_of(bin_of(columns, feature, np.int64(row)), route)
        lefts[np.uint64(front)] = spare[np.uint64(back - 1)] = row
        front, back = front + 1 - side, back - side
    return front


@ffi.task
def _sort_part(frame: int, job: int, part: int) -> int:
    posted = ffi.words(job, _JOB_WORDS)
    rows = ffi.result(frame, workspace.ROWS, np.uint32, 1)
    spare = ffi.result(frame, workspace.SPARE_ROWS, np.uint32, 1)
    start, end = _share(posted, part)
    lefts = spare if part else rows
    if posted[_PLAN_ROW] < 0:
        front = _sort_sample(ffi.argument(frame, workspace.REQUEST, np.uint8, 1), lefts, start, end)
    else:
        route = ffi.argument(frame, workspace.REQUEST, np.int32, 2)[posted[_PLAN_ROW]]
        columns = workspace.columns_at(frame, np.int64(workspace.COLUMNS))
        front = _sort_rows(columns, route, rows, (lefts, spare), start, end)
    posted[_LEFT_COUNTS + part] = front - start
    return 0


@ffi.task
def _place_part(frame: int, job: int, part: int) -> int:
    posted = ffi.words(job, _JOB_WORDS)
    rows = ffi.result(frame, workspace.ROWS, np.uint32, 1)
    spare = ffi.result(frame, workspace.SPARE_ROWS, np.uint32, 1)
    start, end = _share(posted, part)
    left_before = left_after = 0
    for other in range(posted[_PARTS]):
        left_before += posted[_LEFT_COUNTS + other] if other < part else 0
        left_after += posted[_LEFT_COUNTS + other] if other >= part else 0
    n_left = posted[_LEFT_COUNTS + part]
    for index in range(n_left if part else 0):
        rows[np.uint64(posted[_START] + left_before + index)] = spare[np.uint64(start + index)]
    if posted[_PLAN_ROW] >= 0:
        for index in range(end - start - n_left):
            rows[np.uint64(start + left_after + index)] = spare[np.uint64(end - 1 - index)]
    return 0


@ffi.task
def partition(frame: int, plan_row: int, start: int, end: int, seat: int) -> int:
    """Put the rows that go left before those that go right, and return where the latter start."""
    parts = max(1, min(workspace.threads_for(frame, seat), (end - start) // _ROWS_PER_PART))
    job = ffi.stack_space(_JOB_WORDS)
    posted = ffi.words(job, _JOB_WORDS)
    posted[_START], posted[_COUNT] = start, end - start
    posted[_PARTS], posted[_PLAN_ROW] = parts, plan_row
    thread_pool.run(_sort_part(), frame, job, parts)
    thread_pool.run(_place_part(), frame, job, parts)
    for part in range(parts):
        start += posted[_LEFT_COUNTS + part]
    return start
