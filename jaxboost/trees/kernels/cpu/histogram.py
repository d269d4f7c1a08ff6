"""Building the histograms of two siblings, and sharing that work among threads.

Threads either count a share of the rows each, and then merge their counters, or each take a share
of the features and count all rows. `counting` does the first half of the work, and
`candidate_sums` the second.
"""

import numpy as np

from jaxboost.data.bins import CATEGORY_BINS, CELL_MULTIPLE, END_CELL, FIRST_CELL, GROUP_SIZE
from jaxboost.native import ffi, jobs, simd
from jaxboost.native.compiler import helper
from jaxboost.trees.kernels.cpu import candidate_sums, counting, workspace
from jaxboost.trees.kernels.cpu.categories import sort_categories
from jaxboost.trees.kernels.cpu.counting import COUNTER_PITCH, count_part
from jaxboost.trees.kernels.cpu.scoring import search_features
from jaxboost.trees.kernels.cpu.workspace import (
    CHILD,
    END,
    FEATURE_PARTS,
    JOB_WORDS,
    ROW_PARTS,
    START,
    THREAD_INDEX,
)

UPDATES_PER_PART = 12_000  # counter updates, or the like; fewer do not repay a second cache

_LANES = CELL_MULTIPLE
_UPDATES_PER_CELL = 4  # about what finishing a cell costs
_CELLS_PER_COLUMN = 64  # about what counting a column costs, in a small node
_ROWS_PER_PART = 2048  # fewer do not repay adding up the parts' counters


@helper
def _merge(counters: np.ndarray, into: int, n_parts: int, start: int, end: int) -> None:
    """Move words start..end of all parts' counters into those of one part."""
    for part in range(n_parts):
        if part == into:
            continue
        for plane in range(counters.shape[1]):
            for word in range(start, end, _LANES):
                source = (part, plane, word)
                target = (into, plane, word)
                added = simd.load(counters, source, _LANES)
                simd.store(counters, target, simd.load(counters, target, _LANES) + added)
                simd.store(counters, source, simd.splat(0, _LANES))


@helper
def _finish_pass(
    frame: int, job_address: int, part: int, counters: np.ndarray, start: int, end: int
) -> None:
    """Turn the counters of dense features start..end into sums, and search them if fused."""
    job = ffi.words(job_address, JOB_WORDS)
    is_fused = workspace.is_fused(frame)
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    candidate_sums.note_totals(frame, counters, start)
    first = start
    while first < end:
        # A fused search takes few enough features at once for their sums to stay in cache.
        cell_limit = features[FIRST_CELL, first] + workspace.DENSE_CELLS_AT_ONCE
        stop = first + 1
        while stop < end and (features[END_CELL, stop] <= cell_limit or not is_fused):
            stop += 1
        destination = workspace.destination_of(frame, job, part, first)
        candidate_sums.finish_dense(frame, destination, counters, start, first, stop)
        for feature in range(first, stop):
            if not features[CATEGORY_BINS, feature]:
                continue
            for side in range(2):
                entry = workspace.sibling_on(side, job[CHILD])
                node = workspace.sibling_on(side, destination.node)
                slot = destination.child_slot if side else destination.slot
                sort_categories(frame, feature, entry, slot, node, destination.origin)
        if is_fused:
            ffi.call(search_features(), frame, job_address, part, first, stop)
        first = stop


@helper
def _first_feature(features: np.ndarray, part: int, n_parts: int) -> int:
    """Find where a part's share of the features starts, so that all shares cost about the same.

    A thread always gets the same features, so their histograms never leave its cache.
    """
    low = 0
    high = features.shape[1]
    goal = (features[END_CELL, high - 1] + _CELLS_PER_COLUMN * high) * part // n_parts
    while low < high:
        middle = (low + high) // 2
        centre = features[FIRST_CELL, middle] + features[END_CELL, middle] + _CELLS_PER_COLUMN
        if centre // 2 + _CELLS_PER_COLUMN * middle < goal:
            low = middle + 1
        else:
            high = middle
    return low


@ffi.task
def dense_features_part(frame: int, job_address: int, part: int) -> int:
    """Finish a share of the dense features, counting them first unless that is done."""
    job = ffi.words(job_address, JOB_WORDS)
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    counters = ffi.result(frame, workspace.COUNTERS, np.int64, 3)
    start = _first_feature(features, part, job[FEATURE_PARTS])
    end = _first_feature(features, part + 1, job[FEATURE_PARTS])
    row_parts = job[ROW_PARTS]
    thread = workspace.thread_index_of(job, part) if row_parts == 1 else part % row_parts
    n_passes = counting.pass_count(end - start)
    for index in range(n_passes):
        first, stop = jobs.share_of(end - start, index, n_passes)
        first += start
        stop += start
        if row_parts == 1:
            counting.count(frame, counters[thread], job[START], job[END], first, stop)
        else:
            for feature in range(first, stop):
                word = COUNTER_PITCH * feature
                n_cells = features[END_CELL, feature] - features[FIRST_CELL, feature]
                _merge(counters, thread, row_parts, word, word + 2 * n_cells)
        _finish_pass(frame, job_address, part, counters[thread], first, stop)
    return 0


@ffi.task
def _sparse_features_part(frame: int, job_address: int, part: int) -> int:
    """Finish a share of the groups of sparse features, which have been counted."""
    job = ffi.words(job_address, JOB_WORDS)
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    n_features = features.shape[1]
    first_thread = max(job[THREAD_INDEX], 0)
    counters = ffi.result(frame, workspace.COUNTERS, np.int64, 3)[first_thread:][: job[ROW_PARTS]]
    merged = part % job[ROW_PARTS]
    offset = counting.word_of_cell_zero(frame)
    n_groups = (n_features + GROUP_SIZE - 1) // GROUP_SIZE
    first_group, stop_group = jobs.share_of(n_groups, part, job[FEATURE_PARTS])
    for first in range(GROUP_SIZE * first_group, GROUP_SIZE * stop_group, GROUP_SIZE):
        stop = min(first + GROUP_SIZE, n_features)
        start_word = offset + 2 * features[FIRST_CELL, first]
        end_word = offset + 2 * features[END_CELL, stop - 1]
        _merge(counters, merged, job[ROW_PARTS], start_word, end_word)
        destination = workspace.destination_of(frame, job, part, first)
        candidate_sums.finish_sparse(frame, destination, counters, merged, first, stop)
        if workspace.is_fused(frame):
            ffi.call(search_features(), frame, job_address, part, first, stop)
    return 0


@helper
def clear_counters(frame: int) -> None:
    """Zero the counters that are in use."""
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    counters = ffi.result(frame, workspace.COUNTERS, np.int64, 3)
    n_threads, n_planes, n_words = counters.shape
    is_sparse = workspace.is_sparse(frame)
    for thread, plane in np.ndindex(n_threads, n_planes):
        # A sparse matrix uses them all, as if it had one feature.
        for feature in range(1 if is_sparse else features.shape[1]):
            n_cells = features[END_CELL, feature] - features[FIRST_CELL, feature]
            start = COUNTER_PITCH * feature
            end = n_words if is_sparse else start + 2 * n_cells
            for word in range(start, end, _LANES):
                simd.store(counters, (thread, plane, word), simd.splat(0, _LANES))


@helper
def cost(frame: int, n_rows: int) -> int:
    """Estimate the cost of a histogram of so many rows, in counter updates."""
    n_padded, n_columns = ffi.argument(frame, workspace.BY_ROW, np.uint8, 2).shape
    per_row = n_columns + ffi.argument(frame, workspace.ROW_CELLS, np.int32, 1).size // n_padded
    n_cells = ffi.result(frame, workspace.PREFIXES, np.int64, 3).shape[2]
    return n_rows * per_row + _UPDATES_PER_CELL * n_cells


@helper
def is_mostly_rows(frame: int, n_rows: int) -> bool:
    """Whether threads had better share out so many rows than the features."""
    n_cells = ffi.result(frame, workspace.PREFIXES, np.int64, 3).shape[2]
    return workspace.is_sparse(frame) or n_rows > n_cells


@ffi.task
def build_siblings(frame: int, job_address: int) -> int:
    """Divide a job into parts, and fill in the sums of its child and of that one's sibling."""
    job = ffi.words(job_address, JOB_WORDS)
    n_rows = job[END] - job[START]
    n_threads = workspace.threads_for(frame, job[THREAD_INDEX])
    n_parts = max(1, min(n_threads, cost(frame, n_rows) // UPDATES_PER_PART))
    job[FEATURE_PARTS] = n_parts
    job[ROW_PARTS] = 1
    if is_mostly_rows(frame, n_rows):
        job[ROW_PARTS] = max(1, min(n_parts, n_rows // _ROWS_PER_PART))
    is_sparse = workspace.is_sparse(frame)
    if job[ROW_PARTS] > 1 or is_sparse:
        jobs.run(count_part(), frame, job_address, job[ROW_PARTS])
    finish_part = _sparse_features_part() if is_sparse else dense_features_part()
    jobs.run(finish_part, frame, job_address, n_parts)
    return 0
