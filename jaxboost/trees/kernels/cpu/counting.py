"""Adding rows to a thread's counters: the inner loop of a histogram.

A plane of counters has a pair of words for each value of each dense column. For a sparse matrix,
a pair for each cell follows, into which the columns' are moved, and then a pair for all rows.
"""

import numpy as np

from jaxboost.data.bins import GROUP_SIZE, MAX_BINS
from jaxboost.native import ffi, jobs, simd
from jaxboost.native.compiler import helper, inlined
from jaxboost.native.simd import Vector
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.cpu.fixed_point import PAIRS, SCALES
from jaxboost.trees.kernels.cpu.workspace import END, JOB_WORDS, ROW_PARTS, START

# Words from one column's counters to the next. Being constant, it is folded into addresses; the
# odd cache line keeps the same bin of every column out of one cache set.
COUNTER_PITCH = 2 * MAX_BINS + 8
TOTAL_WORDS = 8
PREFETCH_ROWS = 32  # the row numbers end in this many spare entries; a wild prefetch is harmless

_ROWS_AHEAD = 8  # how far ahead a sparse matrix's entries are prefetched
_COLUMNS_PER_PASS = GROUP_SIZE  # so that the counters being updated stay in a core's own cache


@inlined
def word_of_cell_zero(frame: int) -> int:
    """Where a sparse matrix's cells start in a plane of counters."""
    return COUNTER_PITCH * ffi.argument(frame, workspace.BY_ROW, np.uint8, 2).shape[1]


@helper
def _count_run(
    counters: np.ndarray, bins: np.ndarray, row_start: int, first: int, length: int, value: Vector
) -> None:
    """Add one row's value to its bins in some columns, at four instructions a column."""
    for offset in range(length):
        column = np.uint64(first + offset)
        word = COUNTER_PITCH * np.int64(column) + 2 * np.int64(bins[np.uint64(row_start) + column])
        simd.store(counters, word, simd.load(counters, word, 2) + value)


@helper
def count(frame: int, counters: np.ndarray, start: int, end: int, first: int, stop: int) -> None:
    """Add the rows at start..end to the counters of columns first..stop, which are one pass."""
    pairs = ffi.argument(frame, PAIRS, np.float32, 2, 2)
    by_row = ffi.argument(frame, workspace.BY_ROW, np.uint8, 2)
    rows = ffi.result(frame, workspace.ROWS, np.uint32, 1)
    width = stop - first
    bins = by_row.reshape(-1)[first:]
    for plane in range(pairs.shape[0]):
        scale = simd.load(ffi.result(frame, SCALES, np.float32, 2), (0, 2 * plane), 2)
        values = pairs[plane]
        words = counters[plane][COUNTER_PITCH * first :]
        for place in range(start, end):
            ahead = rows[np.uint64(place + PREFETCH_ROWS)]
            simd.prefetch(values, (ahead, 0))
            simd.prefetch(by_row, (ahead, first))
            simd.prefetch(by_row, (ahead, stop - 1))
            row = rows[np.uint64(place)]
            value = simd.cast(simd.load(values, (row, 0), 2) * scale, np.int64)
            row_start = np.int64(row) * by_row.shape[1]
            # Runs of constant lengths are unrolled.
            for run in range(_COLUMNS_PER_PASS // 8):
                if width < 8 * run + 8:
                    break
                _count_run(words, bins, row_start, np.int64(8 * run), 8, value)
            if width & 4:
                _count_run(words, bins, row_start, width & ~7, 4, value)
            if width & 2:
                _count_run(words, bins, row_start, width & ~3, 2, value)
            if width & 1:
                _count_run(words, bins, row_start, width & ~1, 1, value)


@helper
def pass_count(n_columns: int) -> int:
    """How many passes over the rows so many columns take."""
    return (n_columns + _COLUMNS_PER_PASS - 1) // _COLUMNS_PER_PASS


@helper
def _count_cells(frame: int, plane: int, counters: np.ndarray, start: int, end: int) -> None:
    """Add the rows' listed entries to the cells, move the columns' counts there, and total."""
    values = ffi.argument(frame, PAIRS, np.float32, 2, 2)[plane]
    scale = simd.load(ffi.result(frame, SCALES, np.float32, 2), (0, 2 * plane), 2)
    rows = ffi.result(frame, workspace.ROWS, np.uint32, 1)
    slot_cells = ffi.argument(frame, workspace.SLOT_CELLS, np.int32, 2)
    starts = ffi.argument(frame, workspace.ROW_STARTS, np.uint32, 1)
    listed = ffi.argument(frame, workspace.ROW_CELLS, np.uint32, 1)
    cells = counters[COUNTER_PITCH * len(slot_cells) :]
    total = simd.splat(0, 2)
    for place in range(start, end):
        if place + _ROWS_AHEAD < end:
            simd.prefetch(starts, rows[np.uint64(place + 2 * _ROWS_AHEAD)])
            ahead = starts[rows[np.uint64(place + _ROWS_AHEAD)]]
            simd.prefetch(listed, ahead)
            simd.prefetch(listed, ahead + 16)
        row = np.uint64(rows[np.uint64(place)])
        value = simd.cast(simd.load(values, (row, 0), 2) * scale, np.int64)
        total = total + value
        for entry in range(starts[row], starts[row + np.uint64(1)]):
            word = 2 * np.int64(listed[entry])
            simd.store(cells, word, simd.load(cells, word, 2) + value)
    simd.store(cells, cells.size - TOTAL_WORDS, total)
    for column in range(len(slot_cells)):
        for slot in range(MAX_BINS):
            column_word = COUNTER_PITCH * column + 2 * slot
            if slot_cells[column, slot] >= 0:
                simd.store(cells, 2 * slot_cells[column, slot], simd.load(counters, column_word, 2))
            simd.store(counters, column_word, simd.splat(0, 2))


@ffi.task
def count_part(frame: int, job_address: int, part: int) -> int:
    """Count one share of a job's rows, in all features."""
    job = ffi.words(job_address, JOB_WORDS)
    start, end = jobs.share_of(job[END] - job[START], part, job[ROW_PARTS])
    start += job[START]
    end += job[START]
    thread = workspace.thread_index_of(job, part)
    counters = ffi.result(frame, workspace.COUNTERS, np.int64, 3)[thread]
    n_columns = ffi.argument(frame, workspace.BY_ROW, np.uint8, 2).shape[1]
    n_passes = pass_count(n_columns)
    for index in range(n_passes):
        first, stop = jobs.share_of(n_columns, index, n_passes)
        count(frame, counters, start, end, first, stop)
    if workspace.is_sparse(frame):
        for plane in range(len(counters)):
            _count_cells(frame, plane, counters[plane], start, end)
    return 0
