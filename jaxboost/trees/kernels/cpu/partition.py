"""Keeping row numbers grouped by node, and in ascending order within each.

Each part sorts its share of the rows into the spare buffer, left from the front and right from the
back. When every part has been counted, each copies its rows to their final places. The first
part's left rows need no such detour.
"""

import numpy as np

from jaxboost.data.bins import COLUMN, DEFAULT, OFFSET
from jaxboost.native import ffi, jobs, simd, thread_pool
from jaxboost.native.compiler import helper, inlined
from jaxboost.native.simd import Vector
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.layout import FEATURE
from jaxboost.trees.kernels.traversal import (
    ColumnArrays,
    bin_of,
    first_entry,
    side_of,
    sides_of,
    unbundled,
)

BY_SAMPLE = -1  # in place of a row of the plan: sampled rows go left, and the rest are dropped

_LANES = 16
_ROWS_PER_PART = 6144

# Words of a job.
_START = 0
_N_ROWS = 1
_N_PARTS = 2
_PLAN_ROW = 3
_LEFT_COUNTS = 4  # from here on, how many of each part's rows go left
_JOB_WORDS = _LEFT_COUNTS + thread_pool.MAX_THREADS


@helper
def _span_of_part(job: np.ndarray, part: int) -> tuple[int, int]:
    start, end = jobs.share_of(job[_N_ROWS], part, job[_N_PARTS])
    return job[_START] + start, job[_START] + end


@helper
def _sort_by_sample(sampled: np.ndarray, lefts: np.ndarray, start: int, end: int) -> int:
    """List the sampled rows of start..end from `lefts[start]` on, and give where they end."""
    front = start
    next_row = start
    while next_row + _LANES <= end:
        is_sampled = simd.load(sampled, next_row, _LANES) != 0
        numbers = simd.running_sum(simd.splat(np.uint32(1), _LANES)) + (next_row - 1)
        simd.store(lefts, front, simd.compress(is_sampled, numbers))
        front += simd.count_true(is_sampled)
        next_row += _LANES
    for row in range(next_row, end):
        lefts[front] = row
        front += sampled[row]
    return front


@inlined
def _listed_bins(
    columns: ColumnArrays, feature: int, entry: int, rows: np.ndarray
) -> tuple[Vector, int]:
    """Go on along a sparse feature's list. Give a vector of rows' bins, and the entry reached."""
    _, places, starts, listed_rows, listed_bins = columns
    bins = ffi.octets(ffi.stack_space(_LANES), _LANES)
    end = starts[feature + 1]
    for lane in range(_LANES):
        while entry < end and listed_rows[np.uint64(entry)] < rows[lane]:
            entry += 1
        is_listed = entry < end and listed_rows[np.uint64(entry)] == rows[lane]
        bins[lane] = listed_bins[entry] if is_listed else places[feature, DEFAULT]
    return simd.load(bins, 0, _LANES), entry


@helper
def _sort_by_split(
    columns: ColumnArrays,
    split: np.ndarray,
    rows: np.ndarray,
    lefts: np.ndarray,
    rights: np.ndarray,
    start: int,
    end: int,
) -> int:
    """Sort `rows[start:end]` into `lefts[start:]`, and backwards into `rights[:end]`.

    The result is where the left ones end.
    """
    dense, places, _, _, _ = columns
    feature = np.int64(split[FEATURE])
    is_sparse = len(places) > 0
    column_index = np.int64(places[feature, COLUMN]) if is_sparse else feature
    is_bundled = is_sparse and places[feature, OFFSET] > 0
    is_listed = column_index < 0
    entry = first_entry(columns, feature, np.int64(rows[start])) if is_listed else 0
    column = dense[0 if is_listed else column_index]
    front = start
    back = end
    next_place = start
    # Whole vectors are written to both ends, so stop before they could overlap.
    while next_place + 2 * _LANES <= end:
        if is_listed:
            bins, entry = _listed_bins(columns, feature, entry, rows[next_place:])
        else:
            bins = simd.gather(column, rows, next_place, _LANES)
            bins = unbundled(bins, places[feature]) if is_bundled else bins
        numbers = simd.load(rows, next_place, _LANES)
        sides = sides_of(bins, split)
        simd.store(lefts, front, simd.compress(sides == 0, numbers))
        simd.store(rights, back - _LANES, simd.reverse(simd.compress(sides != 0, numbers)))
        n_right = simd.count_true(sides != 0)
        front += _LANES - n_right
        back -= n_right
        next_place += _LANES
    for place in range(next_place, end):
        row = rows[np.uint64(place)]
        side = side_of(bin_of(columns, feature, np.int64(row)), split)
        # Writing to both ends, and advancing only one, takes no branch.
        lefts[np.uint64(front)] = row
        rights[np.uint64(back - 1)] = row
        front += 1 - side
        back -= side
    return front


@ffi.task
def _sort_part(frame: int, job_address: int, part: int) -> int:
    """Sort one share of the rows, and note how many go left."""
    job = ffi.words(job_address, _JOB_WORDS)
    rows = ffi.result(frame, workspace.ROWS, np.uint32, 1)
    spare = ffi.result(frame, workspace.SPARE_ROWS, np.uint32, 1)
    start, end = _span_of_part(job, part)
    lefts = spare if part else rows
    if job[_PLAN_ROW] == BY_SAMPLE:
        sampled = ffi.argument(frame, workspace.REQUEST, np.uint8, 1)
        end_of_lefts = _sort_by_sample(sampled, lefts, start, end)
    else:
        split = ffi.argument(frame, workspace.REQUEST, np.int32, 2)[job[_PLAN_ROW]]
        columns = workspace.columns_at(frame, np.int64(workspace.COLUMNS))
        end_of_lefts = _sort_by_split(columns, split, rows, lefts, spare, start, end)
    job[_LEFT_COUNTS + part] = end_of_lefts - start
    return 0


@ffi.task
def _place_part(frame: int, job_address: int, part: int) -> int:
    """Copy one sorted share from the spare buffer to its final places."""
    job = ffi.words(job_address, _JOB_WORDS)
    rows = ffi.result(frame, workspace.ROWS, np.uint32, 1)
    spare = ffi.result(frame, workspace.SPARE_ROWS, np.uint32, 1)
    start, end = _span_of_part(job, part)
    # Left rows follow the earlier parts' left rows. Right rows follow all the earlier parts' rows,
    # and the other left rows.
    left_start = job[_START]
    right_start = start
    for other in range(job[_N_PARTS]):
        if other < part:
            left_start += job[_LEFT_COUNTS + other]
        else:
            right_start += job[_LEFT_COUNTS + other]
    n_left = job[_LEFT_COUNTS + part]
    if part > 0:
        for index in range(n_left):
            rows[np.uint64(left_start + index)] = spare[np.uint64(start + index)]
    if job[_PLAN_ROW] != BY_SAMPLE:
        for index in range(end - start - n_left):
            rows[np.uint64(right_start + index)] = spare[np.uint64(end - 1 - index)]
    return 0


@ffi.task
def partition(frame: int, plan_row: int, start: int, end: int, thread_index: int) -> int:
    """Put the rows that go left before those that go right, and return where the latter start."""
    n_threads = workspace.threads_for(frame, thread_index)
    n_parts = max(1, min(n_threads, (end - start) // _ROWS_PER_PART))
    job_address = ffi.stack_space(_JOB_WORDS)
    job = ffi.words(job_address, _JOB_WORDS)
    job[_START] = start
    job[_N_ROWS] = end - start
    job[_N_PARTS] = n_parts
    job[_PLAN_ROW] = plan_row
    jobs.run(_sort_part(), frame, job_address, n_parts)
    jobs.run(_place_part(), frame, job_address, n_parts)
    middle = start
    for part in range(n_parts):
        middle += job[_LEFT_COUNTS + part]
    return middle
