"""Keeping each column's entries grouped by node, and routing rows by their values.

An *entry* is a pair of int32, a row and the rank of its value. To move one, it is viewed as a
uint64, whose low half is the row.
"""

import numpy as np

from jaxboost.data.bins import BLOCK
from jaxboost.data.presorted import MISSING_RANK, RANK, ROW
from jaxboost.native import ffi, jobs, simd, thread_pool
from jaxboost.native.compiler import helper, inlined
from jaxboost.native.dispatch import xla_kernel
from jaxboost.trees.kernels.cpu.fixed_point import PAIRS, ROWS_PER_PART, SCALES, choose_scales
from jaxboost.trees.kernels.layout import BIN, FEATURE, LEFT, MISSING_BIN, NODE, THRESHOLD

# Arguments, after the pairs of channels.
_REQUEST = 1  # the row sample at the root, and later the plan
_PRESORTED = 2  # at the root, the entries of all rows

# Results, after the scales, as in `exact._Buffers`.
_ENTRIES, _SPARE, _GOES_RIGHT, _SPANS, _CHILD_SPANS, _EXACT_TOTALS, _TOTALS = range(1, 8)

# Words of the job that splits a node.
_START, _END, _N_PARTS, _JOB_WORDS = range(4)

_ENTRIES_PER_PART = 20_000


@helper
def _describe_child(frame: int, side: int, start: int, end: int) -> None:
    """Note where a child's entries are, and sum its rows."""
    pairs = ffi.argument(frame, PAIRS, np.float32, 2, 2)
    scales = ffi.result(frame, SCALES, np.float32, 2)
    entries = ffi.result(frame, _ENTRIES, np.uint32, 3)[0]
    exact_totals = ffi.result(frame, _EXACT_TOTALS, np.int64, 3)
    totals = ffi.result(frame, _TOTALS, np.float32, 2)
    child_spans = ffi.result(frame, _CHILD_SPANS, np.int32, 2)
    child_spans[side, 0] = start
    child_spans[side, 1] = end
    n_planes = len(pairs)
    for plane in range(n_planes):
        scale = simd.load(scales, (0, 2 * plane), 2)
        total = simd.splat(0, 2)
        for place in range(start, end):
            pair = simd.load(pairs, (plane, entries[place, ROW], 0), 2)
            total = total + simd.cast(pair * scale, np.int64)
        simd.store(exact_totals, (side, plane, 0), total)
        for channel in range(plane, totals.shape[1], n_planes):
            lane = channel // n_planes
            unit = scales[1, 2 * plane + lane]
            totals[side, channel] = np.float32(exact_totals[side, plane, lane]) * unit


@ffi.task
def _sample_column(frame: int, count_address: int, feature: int) -> int:
    """Copy one column's entries of sampled rows, and write their number to an address."""
    sampled = ffi.argument(frame, _REQUEST, np.uint8, 1)
    presorted = ffi.argument(frame, _PRESORTED, np.uint64, 2)[feature]
    entries = ffi.result(frame, _ENTRIES, np.uint64, 2)[feature]
    count = np.uint64(0)
    for entry in presorted:
        entries[count] = entry
        count += np.uint64(sampled[np.uint32(entry)])
    ffi.words(count_address, 1)[0] = count
    return 0


@xla_kernel
def open_sorted_root(frame: int) -> int:
    """Put the sampled rows in node 0, and describe it as a right child with an empty sibling."""
    ffi.call(choose_scales(), frame)
    count_address = ffi.stack_space(1)
    n_features = ffi.result(frame, _ENTRIES, np.int32, 1).size
    jobs.run(_sample_column(), frame, count_address, n_features)
    n_sampled = ffi.words(count_address, 1)[0]
    spans = ffi.result(frame, _SPANS, np.int32, 2)
    spans[0, 0] = 0
    spans[0, 1] = n_sampled
    for side in range(2):
        _describe_child(frame, side, np.int64(0), side * n_sampled)
    return 0


@ffi.task
def _split_part(frame: int, job_address: int, part: int) -> int:
    """In one share of the columns, put a node's left entries before its right ones, in order."""
    job = ffi.words(job_address, _JOB_WORDS)
    columns = ffi.result(frame, _ENTRIES, np.uint64, 2)
    spare = ffi.result(frame, _SPARE, np.uint64, 2)[part]
    goes_right = ffi.result(frame, _GOES_RIGHT, np.uint8, 1)
    first, stop = jobs.share_of(len(columns), part, job[_N_PARTS])
    for feature in range(first, stop):
        entries = columns[feature][job[_START] : job[_END]]
        n_left = np.uint64(0)
        n_right = np.uint64(0)
        for entry in entries:
            side = np.uint64(goes_right[np.uint32(entry)])
            # Writing to both lists, and advancing only one, takes no branch.
            entries[n_left] = entry
            spare[n_right] = entry
            n_left += np.uint64(1) - side
            n_right += side
        for index in range(n_right):
            entries[n_left + index] = spare[index]
    return 0


@xla_kernel
def split_sorted(frame: int) -> int:
    """Split the node in the plan's first row, if there is one, and describe its children."""
    split = ffi.argument(frame, _REQUEST, np.int32, 2)[0]
    if split[LEFT] < 0:
        return 0
    spans = ffi.result(frame, _SPANS, np.int32, 2)
    entries = ffi.result(frame, _ENTRIES, np.uint32, 3)
    goes_right = ffi.result(frame, _GOES_RIGHT, np.uint8, 1)
    start = np.int64(spans[split[NODE], 0])
    end = np.int64(spans[split[NODE], 1])

    middle = end
    for entry in entries[split[FEATURE]][start:end]:
        is_missing_on_left = split[MISSING_BIN] and entry[RANK] == MISSING_RANK
        is_right = entry[RANK] > split[BIN] and not is_missing_on_left
        goes_right[entry[ROW]] = is_right
        middle -= is_right

    n_threads = ffi.result(frame, _SPARE, np.int32, 1).size
    n_features = len(entries)
    n_entries = n_features * (end - start)
    job_address = ffi.stack_space(_JOB_WORDS)
    job = ffi.words(job_address, _JOB_WORDS)
    job[_START] = start
    job[_END] = end
    job[_N_PARTS] = max(1, min(n_threads, n_features, n_entries // _ENTRIES_PER_PART))
    jobs.run(_split_part(), frame, job_address, job[_N_PARTS])

    for side in range(2):
        child_start = middle if side else start
        child_end = end if side else middle
        spans[split[LEFT] + side, 0] = child_start
        spans[split[LEFT] + side, 1] = child_end
        _describe_child(frame, side, child_start, child_end)
    return 0


@inlined
def _threshold_of(split: np.ndarray) -> float:
    """Read the float64 in the last two columns of a split."""
    return simd.last(simd.reinterpret(simd.load(split, split.size + THRESHOLD, 2), np.float64))


@ffi.task
def _walk_part(frame: int, n_parts: int, part: int) -> int:
    """Route one share of the blocks of rows. All of a block step before any steps again."""
    splits = ffi.argument(frame, 0, np.int32, 2)
    values = ffi.argument(frame, 1, np.float64, 2)
    leaves = ffi.result(frame, 0, np.uint32, 1)
    first, stop = jobs.share_of(leaves.size // BLOCK, part, n_parts)
    for start in range(first * BLOCK, stop * BLOCK, BLOCK):
        simd.store(leaves, start, simd.splat(np.uint32(0), BLOCK))
        is_moving = True
        while is_moving:
            is_moving = False
            for row in range(start, start + BLOCK):
                split = splits[leaves[row]]
                value = values[np.uint32(split[FEATURE]), np.uint64(row)]
                is_missing_on_right = (value != value) & (split[MISSING_BIN] == 0)
                side = (value >= _threshold_of(split)) | is_missing_on_right
                leaves[row] = split[LEFT] + side if split[LEFT] else leaves[row]
                is_moving |= split[LEFT] > 0
    return 0


@xla_kernel
def walk_values(frame: int) -> int:
    """Find every row's leaf. The arguments are the splits and the features' values."""
    n_rows = ffi.result(frame, 0, np.int32, 1).size
    n_parts = max(1, min(n_rows // ROWS_PER_PART, thread_pool.MAX_THREADS))
    jobs.run(_walk_part(), frame, n_parts, n_parts)
    jobs.dismiss(n_rows)
    return 0
