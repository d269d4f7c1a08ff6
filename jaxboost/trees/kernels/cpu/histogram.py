"""The histogram of the smaller child, its sibling's by subtraction, and the sides of both."""

from typing import Any

import numpy as np

from jaxboost.data.bins import CATEGORY_BINS, CELL_MULTIPLE, END_CELL, FIRST_CELL, GROUP_SIZE
from jaxboost.native import ffi, simd, thread_pool
from jaxboost.native.compiler import helper
from jaxboost.trees.kernels.cpu import counting, sides, workspace
from jaxboost.trees.kernels.cpu.choosing import choose_among
from jaxboost.trees.kernels.cpu.counting import COUNTER_PITCH, count_part
from jaxboost.trees.kernels.cpu.workspace import (
    CHILD,
    CHILD_SLOT,
    END,
    FEATURE_PARTS,
    JOB_WORDS,
    ROW_PARTS,
    SEAT,
    SLOT,
    START,
)

_LANES = CELL_MULTIPLE
UPDATES_PER_PART = 12_000  # counter updates, or the like; fewer do not repay a second cache
_ROWS_PER_CELL = 1
_CELLS_PER_COLUMN = 64  # about what counting a column costs, in a small node
_ROWS_PER_PART = 2048  # fewer do not repay adding up the parts' counters


@helper
def _merge(counters: np.ndarray, into: int, parts: int, start: int, end: int) -> None:
    for part in range(parts):
        if part == into:
            continue
        for plane in range(counters.shape[1]):
            for word in range(start, end, _LANES):
                source, target = (part, plane, word), (into, plane, word)
                added = simd.load(counters, source, _LANES)
                simd.store(counters, target, simd.load(counters, target, _LANES) + added)
                simd.store(counters, source, simd.splat(0, _LANES))


@helper
def _slots(frame: int, posted: np.ndarray, part: int, first: int) -> Any:
    child, origin = workspace.target(frame, posted, part, first)
    return child, origin, posted[SLOT], posted[CHILD_SLOT]


@helper
def _finish_pass(
    frame: int, job: int, part: int, counters: np.ndarray, first: int, end: int
) -> None:
    """If the kernels are to choose, they take few enough features at once to stay in cache."""
    posted, noted, chooses = ffi.words(job, JOB_WORDS), first, workspace.chooses(frame)
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    sides.note_totals(frame, counters, noted)
    while first < end:
        stop, limit = first + 1, features[FIRST_CELL, first] + workspace.DENSE_CELLS_AT_ONCE
        while stop < end and (features[END_CELL, stop] <= limit or not chooses):
            stop += 1
        slots = _slots(frame, posted, part, first)
        sides.finish(frame, slots, counters, noted, first, stop)
        for feature in range(first, stop):
            for side in range(2 if features[CATEGORY_BINS, feature] else 0):
                row, node = posted[CHILD] // 2 * 2 + side, slots[0] // 2 * 2 + side
                slot = posted[CHILD_SLOT if side else SLOT]
                sides.order_categories(frame, feature, row, slot, (node, slots[1]))
        if chooses:
            ffi.call(choose_among(), frame, job, part, first, stop)
        first = stop


@helper
def _first_feature(features: np.ndarray, part: int, parts: int) -> int:
    """A thread always gets the same features, so their histograms never leave its cache."""
    low, high = 0, features.shape[1]
    goal = (features[END_CELL, high - 1] + _CELLS_PER_COLUMN * high) * part // parts
    while low < high:
        middle = (low + high) // 2
        centre = (
            features[FIRST_CELL, middle] + features[END_CELL, middle] + _CELLS_PER_COLUMN
        ) // 2
        is_before = centre + _CELLS_PER_COLUMN * middle < goal
        low, high = (middle + 1, high) if is_before else (low, middle)
    return low


@ffi.task
def finish_dense(frame: int, job: int, part: int) -> int:
    posted = ffi.words(job, JOB_WORDS)
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    counters = ffi.result(frame, workspace.COUNTERS, np.int64, 3)
    start, end = (
        _first_feature(features, part, posted[FEATURE_PARTS]),
        _first_feature(features, part + 1, posted[FEATURE_PARTS]),
    )
    row_parts = posted[ROW_PARTS]
    own = workspace.seat_of(posted, part) if row_parts == 1 else part % row_parts
    for index in range(counting.passes(end - start)):
        first, stop = thread_pool.share_of(end - start, index, counting.passes(end - start))
        first, stop = start + first, start + stop
        if row_parts == 1:
            counting.count(frame, counters[own], posted[START], posted[END], first, stop)
        for feature in range(first, stop if row_parts > 1 else first):
            word = COUNTER_PITCH * feature
            n_cells = features[END_CELL, feature] - features[FIRST_CELL, feature]
            _merge(counters, own, row_parts, word, word + 2 * n_cells)
        _finish_pass(frame, job, part, counters[own], first, stop)
    return 0


@ffi.task
def _finish_sparse(frame: int, job: int, part: int) -> int:
    posted = ffi.words(job, JOB_WORDS)
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    counters = ffi.result(frame, workspace.COUNTERS, np.int64, 3)[max(posted[SEAT], 0) :][
        : posted[ROW_PARTS]
    ]
    start, end = thread_pool.share_of(
        counting.passes(features.shape[1]), part, posted[FEATURE_PARTS]
    )
    own, word = part % posted[ROW_PARTS], counting.word_of_cell_zero(frame)
    for first in range(GROUP_SIZE * start, GROUP_SIZE * end, GROUP_SIZE):
        stop = min(first + GROUP_SIZE, features.shape[1])
        words = word + 2 * features[FIRST_CELL, first], word + 2 * features[END_CELL, stop - 1]
        _merge(counters, own, posted[ROW_PARTS], *words)
        sides.finish_sparse(frame, _slots(frame, posted, part, first), counters, own, first, stop)
        if workspace.chooses(frame):
            ffi.call(choose_among(), frame, job, part, first, stop)
    return 0


@helper
def clear(frame: int) -> None:
    """Zero the counters that are in use."""
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    counters = ffi.result(frame, workspace.COUNTERS, np.int64, 3)
    is_sparse = workspace.is_sparse(frame)
    for thread, plane in np.ndindex(counters.shape[:2]):
        for feature in range(1 if is_sparse else features.shape[1]):
            n_words = 2 * (features[END_CELL, feature] - features[FIRST_CELL, feature])
            start = COUNTER_PITCH * feature
            for word in range(start, counters.shape[2] if is_sparse else start + n_words, _LANES):
                simd.store(counters, (thread, plane, word), simd.splat(0, _LANES))


@helper
def cost(frame: int, n_rows: int) -> int:
    """Of a histogram, in counter updates."""
    n_padded, n_columns = ffi.argument(frame, workspace.BY_ROW, np.uint8, 2).shape
    per_row = n_columns + ffi.argument(frame, workspace.ROW_CELLS, np.int32, 1).size // n_padded
    return n_rows * per_row + 4 * ffi.result(frame, workspace.PREFIXES, np.int64, 3).shape[2]


@helper
def is_mostly_rows(frame: int, n_rows: int) -> bool:
    """Whether threads had better share out so many rows than the features."""
    n_cells = ffi.result(frame, workspace.PREFIXES, np.int64, 3).shape[2]
    return workspace.is_sparse(frame) or n_rows > _ROWS_PER_CELL * n_cells


@ffi.task
def build(frame: int, job: int) -> int:
    """Fill in the sides of the job's child and of its sibling. It decides on the job's parts."""
    posted = ffi.words(job, JOB_WORDS)
    n_rows, threads = posted[END] - posted[START], workspace.threads_for(frame, posted[SEAT])
    parts = posted[FEATURE_PARTS] = max(1, min(threads, cost(frame, n_rows) // UPDATES_PER_PART))
    is_by_rows = is_mostly_rows(frame, n_rows)
    posted[ROW_PARTS] = max(1, min(parts, n_rows // _ROWS_PER_PART)) if is_by_rows else 1
    if posted[ROW_PARTS] > 1 or workspace.is_sparse(frame):
        thread_pool.run(count_part(), frame, job, posted[ROW_PARTS])
    thread_pool.run(
        _finish_sparse() if workspace.is_sparse(frame) else finish_dense(), frame, job, parts
    )
    return 0
