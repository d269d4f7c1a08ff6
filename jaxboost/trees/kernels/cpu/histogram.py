"""The histogram of the smaller child, its sibling's by subtraction, and the sides of both."""

import numpy as np

from jaxboost.data.bins import CATEGORY_BINS, CELL_MULTIPLE, END_CELL, FIRST_CELL, GROUP_SIZE
from jaxboost.native import ffi, simd, team
from jaxboost.native.compiler import helper
from jaxboost.trees.kernels.cpu import counting, sides, workspace
from jaxboost.trees.kernels.cpu.counting import COUNTER_PITCH, count_part
from jaxboost.trees.kernels.cpu.workspace import (
    CHILD,
    CHILD_SLOT,
    END,
    FEATURE_PARTS,
    JOB_WORDS,
    ROW_PARTS,
    SLOT,
    START,
)

_LANES = CELL_MULTIPLE
UPDATES_PER_PART = 60_000  # counter updates, or the like; fewer do not repay a second cache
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


@ffi.task
def _finish_dense(frame: int, job: int, part: int) -> int:
    posted = ffi.words(job, JOB_WORDS)
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    counters = ffi.result(frame, workspace.COUNTERS, np.int64, 3)
    start, end = team.share_of(features.shape[1], part, posted[FEATURE_PARTS])
    row_parts, own = posted[ROW_PARTS], part % posted[ROW_PARTS]
    for index in range(counting.passes(end - start)):
        first, stop = team.share_of(end - start, index, counting.passes(end - start))
        first, stop = start + first, start + stop
        if row_parts == 1:
            counting.count(frame, counters[own], posted[START], posted[END], first, stop)
        for feature in range(first, stop if row_parts > 1 else first):
            word, n_cells = (
                COUNTER_PITCH * feature,
                features[END_CELL, feature] - features[FIRST_CELL, feature],
            )
            _merge(counters, own, row_parts, word, word + 2 * n_cells)
        sides.finish(frame, posted, counters[own], first, stop)
        for feature in range(first, stop):
            for side in range(2 if features[CATEGORY_BINS, feature] else 0):
                node = posted[CHILD] // 2 * 2 + side
                sides.order_categories(frame, feature, node, posted[CHILD_SLOT if side else SLOT])
    return 0


@ffi.task
def _finish_sparse(frame: int, job: int, part: int) -> int:
    posted = ffi.words(job, JOB_WORDS)
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    counters = ffi.result(frame, workspace.COUNTERS, np.int64, 3)
    start, end = team.share_of(counting.passes(features.shape[1]), part, posted[FEATURE_PARTS])
    own, word = part % posted[ROW_PARTS], counting.word_of_cell_zero(frame)
    for first in range(GROUP_SIZE * start, GROUP_SIZE * end, GROUP_SIZE):
        stop = min(first + GROUP_SIZE, features.shape[1])
        words = word + 2 * features[FIRST_CELL, first], word + 2 * features[END_CELL, stop - 1]
        _merge(counters, own, posted[ROW_PARTS], *words)
        sides.finish_sparse(frame, posted, counters, own, first, stop)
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


@ffi.task
def build(frame: int, start: int, end: int, child: int, slot: int, child_slot: int) -> int:
    """Fill in the sides of the child whose rows are at start..end, and of its sibling."""
    threads = ffi.result(frame, workspace.COUNTERS, np.int64, 1).size
    n_features = ffi.argument(frame, workspace.FEATURES, np.int32, 2).shape[1]
    n_rows, n_columns = ffi.argument(frame, workspace.BY_ROW, np.uint8, 2).shape
    per_row = n_columns + ffi.argument(frame, workspace.ROW_CELLS, np.int32, 1).size // n_rows
    n_cells = ffi.result(frame, workspace.PREFIXES, np.int64, 3).shape[2]
    parts = max(1, min(threads, ((end - start) * per_row + 4 * n_cells) // UPDATES_PER_PART))
    row_parts = max(1, min(parts, (end - start) // _ROWS_PER_PART))
    job = ffi.stack_space(JOB_WORDS)
    posted = ffi.words(job, JOB_WORDS)
    posted[START], posted[END], posted[CHILD] = start, end, child
    posted[SLOT], posted[CHILD_SLOT], posted[ROW_PARTS] = slot, child_slot, row_parts
    posted[FEATURE_PARTS] = min(parts, n_features)
    if row_parts > 1 or workspace.is_sparse(frame):
        team.run(count_part(), frame, job, row_parts)
    finish = _finish_sparse() if workspace.is_sparse(frame) else _finish_dense()
    team.run(finish, frame, job, posted[FEATURE_PARTS])
    return 0
