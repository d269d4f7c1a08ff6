"""Keeping row numbers grouped by node.

Each part sorts its share of the rows into the spare buffer, left from the front and right from the
back. When every part's counts are known, each copies its rows to their final places.
"""

import numpy as np

from jaxboost.native import ffi, team
from jaxboost.native.compiler import helper
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.layout import BIN, FEATURE, MISSING_BIN

_ROWS_PER_PART = 2048

# Words of a job. PLAN_ROW is -1 at the root, where sampled rows go left and the rest right.
_START, _COUNT, _PARTS, _PLAN_ROW, _LEFT_COUNTS = range(5)
_JOB_WORDS = _LEFT_COUNTS + team.MAX_THREADS


@helper
def _share(posted: np.ndarray, part: int) -> tuple[int, int]:
    start, end = team.share_of(posted[_COUNT], part, posted[_PARTS])
    return posted[_START] + start, posted[_START] + end


@ffi.task
def _sort_part(frame: int, job: int, part: int) -> int:
    posted = ffi.words(job, _JOB_WORDS)
    rows = ffi.result(frame, workspace.ROWS, np.uint32, 1)
    spare = ffi.result(frame, workspace.SPARE_ROWS, np.uint32, 1)
    start, end = _share(posted, part)
    front, back = np.uint64(start), np.uint64(end - 1)
    if posted[_PLAN_ROW] < 0:
        sampled = ffi.argument(frame, workspace.REQUEST, np.uint8, 1)
        for row in range(np.uint64(start), np.uint64(end)):
            spare[front] = row
            front += np.uint64(sampled[row])
    else:
        route = ffi.argument(frame, workspace.REQUEST, np.int32, 2)[posted[_PLAN_ROW]]
        column = ffi.argument(frame, workspace.BY_FEATURE, np.uint8, 2)[route[FEATURE]]
        # The missing bin is the last, so the bins that go right form one range.
        first_right = np.uint64(route[BIN] + 1)
        width = np.uint64((route[MISSING_BIN] or 256) - route[BIN] - 1)
        for place in range(np.uint64(start), np.uint64(end)):
            row = rows[place]
            goes_right = np.uint64(np.uint64(column[row]) - first_right < width)
            spare[front] = row
            spare[back] = row
            front += np.uint64(1) - goes_right
            back -= goes_right
    posted[_LEFT_COUNTS + part] = np.int64(front) - start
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
