"""Keeping row numbers grouped by node.

Each part sorts its share of the rows into the spare buffer, left from the front and right from the
back. When every part's counts are known, each copies its rows to their final places.
"""

import numpy as np

from jaxboost.data.bins import MAX_BINS
from jaxboost.native import ffi, simd, team
from jaxboost.native.compiler import helper
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.layout import BIN, FEATURE, MISSING_BIN

_LANES = 16
_ROWS_PER_PART = 6144

# Words of a job. PLAN_ROW is -1 at the root, where sampled rows go left and the rest right.
_START, _COUNT, _PARTS, _PLAN_ROW, _LEFT_COUNTS = range(5)
_JOB_WORDS = _LEFT_COUNTS + team.MAX_THREADS


@helper
def _share(posted: np.ndarray, part: int) -> tuple[int, int]:
    start, end = team.share_of(posted[_COUNT], part, posted[_PARTS])
    return posted[_START] + start, posted[_START] + end


@helper
def _sort_sample(sampled: np.ndarray, spare: np.ndarray, start: int, end: int) -> int:
    front, row = start, start
    while row + _LANES <= end:
        kept = simd.load(sampled, row, _LANES) != 0
        numbers = simd.running_sum(simd.splat(np.uint32(1), _LANES)) + (row - 1)
        simd.store(spare, front, simd.compress(kept, numbers))
        front, row = front + simd.count_true(kept), row + _LANES
    for last in range(row, end):
        spare[front] = last
        front += sampled[last]
    return front


@helper
def _sort_rows(
    column: np.ndarray, route: np.ndarray, rows: np.ndarray, spare: np.ndarray, start: int, end: int
) -> int:
    # The missing bin is the last, so the bins that go right form one range.
    first_right = route[BIN] + 1
    width = (route[MISSING_BIN] or MAX_BINS) - first_right
    front, back, place = start, end, start
    # Whole vectors are written to both ends, so stop before they could overlap.
    while place + 2 * _LANES <= end:
        shifted = simd.gather(column, rows, place, _LANES) - first_right
        numbers, goes_right = simd.load(rows, place, _LANES), shifted < width
        simd.store(spare, front, simd.compress(shifted >= width, numbers))
        simd.store(spare, back - _LANES, simd.reverse(simd.compress(goes_right, numbers)))
        n_right = simd.count_true(goes_right)
        front, back, place = front + _LANES - n_right, back - n_right, place + _LANES
    for last in range(place, end):
        row = rows[np.uint64(last)]
        is_right = np.uint8(column[row] - first_right) < width
        spare[np.uint64(front)] = spare[np.uint64(back - 1)] = row
        front, back = front + 1 - is_right, back - is_right
    return front


@ffi.task
def _sort_part(frame: int, job: int, part: int) -> int:
    posted = ffi.words(job, _JOB_WORDS)
    rows = ffi.result(frame, workspace.ROWS, np.uint32, 1)
    spare = ffi.result(frame, workspace.SPARE_ROWS, np.uint32, 1)
    start, end = _share(posted, part)
    if posted[_PLAN_ROW] < 0:
        front = _sort_sample(ffi.argument(frame, workspace.REQUEST, np.uint8, 1), spare, start, end)
    else:
        route = ffi.argument(frame, workspace.REQUEST, np.int32, 2)[posted[_PLAN_ROW]]
        column = ffi.argument(frame, workspace.BY_FEATURE, np.uint8, 2)[route[FEATURE]]
        front = _sort_rows(column, route, rows, spare, start, end)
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
    for index in range(n_left):
        rows[np.uint64(posted[_START] + left_before + index)] = spare[np.uint64(start + index)]
    if posted[_PLAN_ROW] >= 0:
        for index in range(end - start - n_left):
            rows[np.uint64(start + left_after + index)] = spare[np.uint64(end - 1 - index)]
    return 0


@ffi.task
def partition(frame: int, plan_row: int, start: int, end: int) -> int:
    """Put the rows that go left before those that go right, and return where the latter start."""
    threads = ffi.result(frame, workspace.COUNTERS, np.int64, 1).size
    parts = max(1, min(threads, (end - start) // _ROWS_PER_PART))
    job = ffi.stack_space(_JOB_WORDS)
    posted = ffi.words(job, _JOB_WORDS)
    posted[_START], posted[_COUNT] = start, end - start
    posted[_PARTS], posted[_PLAN_ROW] = parts, plan_row
    team.run(_sort_part(), frame, job, parts)
    team.run(_place_part(), frame, job, parts)
    for part in range(parts):
        start += posted[_LEFT_COUNTS + part]
    return start
