"""Keeping each column's entries grouped by node, and routing rows by their values."""

import numpy as np

from jaxboost.data.bins import BLOCK
from jaxboost.data.presorted import MISSING_RANK, RANK, ROW
from jaxboost.native import ffi, simd, thread_pool
from jaxboost.native.compiler import helper
from jaxboost.native.dispatch import xla_kernel
from jaxboost.trees.kernels.cpu.fixed_point import PAIRS, ROWS_PER_PART, SCALES, choose_scales
from jaxboost.trees.kernels.layout import BIN, FEATURE, LEFT, MISSING_BIN, NODE, THRESHOLD

_REQUEST, _PRESORTED = 1, 2  # arguments: the sample or the plan; at the root, all entries
_ENTRIES, _SPARE, _GOES_RIGHT, _SPANS, _LATEST, _EXACT_TOTALS, _TOTALS = range(1, 8)
_ENTRIES_PER_PART = 20_000


@helper
def _describe_child(frame: int, side: int, start: int, end: int) -> None:
    pairs, scales = (
        ffi.argument(frame, PAIRS, np.float32, 2, 2),
        ffi.result(frame, SCALES, np.float32, 2),
    )
    entries = ffi.result(frame, _ENTRIES, np.uint32, 3)[0]
    exact, totals = (
        ffi.result(frame, _EXACT_TOTALS, np.int64, 3),
        ffi.result(frame, _TOTALS, np.float32, 2),
    )
    latest = ffi.result(frame, _LATEST, np.int32, 2)
    latest[side, 0], latest[side, 1] = start, end
    for plane in range(len(pairs)):
        total, scale = simd.splat(0, 2), simd.load(scales, (0, 2 * plane), 2)
        for place in range(start, end):
            total = total + simd.cast(
                simd.load(pairs, (plane, entries[place, ROW], 0), 2) * scale, np.int64
            )
        simd.store(exact, (side, plane, 0), total)
        for channel in range(plane, totals.shape[1], len(pairs)):
            lane = channel // len(pairs)
            totals[side, channel] = (
                np.float32(exact[side, plane, lane]) * scales[1, 2 * plane + lane]
            )


@ffi.task
def _sample_column(frame: int, job: int, feature: int) -> int:
    sampled = ffi.argument(frame, _REQUEST, np.uint8, 1)
    given = ffi.argument(frame, _PRESORTED, np.uint64, 2)[feature]
    entries, count = ffi.result(frame, _ENTRIES, np.uint64, 2)[feature], np.uint64(0)
    for entry in given:
        entries[count] = entry
        count += np.uint64(sampled[np.uint32(entry)])
    ffi.words(job, 1)[0] = count
    return 0


@xla_kernel
def open_sorted_root(frame: int) -> int:
    ffi.call(choose_scales(), frame)
    job, spans = ffi.stack_space(1), ffi.result(frame, _SPANS, np.int32, 2)
    thread_pool.run(_sample_column(), frame, job, ffi.result(frame, _ENTRIES, np.int32, 1).size)
    spans[0, 0], spans[0, 1] = 0, ffi.words(job, 1)[0]
    for side in range(2):
        _describe_child(frame, side, np.int64(0), side * np.int64(spans[0, 1]))
    return 0


@ffi.task
def _split_part(frame: int, job: int, part: int) -> int:
    posted = ffi.words(job, 3)
    columns, spare = (
        ffi.result(frame, _ENTRIES, np.uint64, 2),
        ffi.result(frame, _SPARE, np.uint64, 2)[part],
    )
    goes_right = ffi.result(frame, _GOES_RIGHT, np.uint8, 1)
    first, stop = thread_pool.share_of(len(columns), part, posted[2])
    for feature in range(first, stop):
        entries, n_left, n_right = (
            columns[feature][posted[0] : posted[1]],
            np.uint64(0),
            np.uint64(0),
        )
        for entry in entries:
            side = np.uint64(goes_right[np.uint32(entry)])
            entries[n_left] = spare[n_right] = entry
            n_left, n_right = n_left + np.uint64(1) - side, n_right + side
        for index in range(n_right):
            entries[n_left + index] = spare[index]
    return 0


@xla_kernel
def split_sorted(frame: int) -> int:
    line = ffi.argument(frame, _REQUEST, np.int32, 2)[0]
    if line[LEFT] < 0:
        return 0
    spans, entries = (
        ffi.result(frame, _SPANS, np.int32, 2),
        ffi.result(frame, _ENTRIES, np.uint32, 3),
    )
    goes_right = ffi.result(frame, _GOES_RIGHT, np.uint8, 1)
    start, end = np.int64(spans[line[NODE], 0]), np.int64(spans[line[NODE], 1])
    middle = end
    for entry in entries[line[FEATURE]][start:end]:
        side = entry[RANK] > line[BIN] and not (line[MISSING_BIN] and entry[RANK] == MISSING_RANK)
        goes_right[entry[ROW]], middle = side, middle - side
    threads, job = ffi.result(frame, _SPARE, np.int32, 1).size, ffi.stack_space(3)
    posted = ffi.words(job, 3)
    posted[0], posted[1] = start, end
    posted[2] = max(
        1, min(threads, len(entries), len(entries) * (end - start) // _ENTRIES_PER_PART)
    )
    thread_pool.run(_split_part(), frame, job, posted[2])
    for side in range(2):
        span = (middle, end) if side else (start, middle)
        spans[line[LEFT] + side, 0], spans[line[LEFT] + side, 1] = span
        _describe_child(frame, side, span[0], span[1])
    return 0


@ffi.task
def _walk_part(frame: int, parts: int, part: int) -> int:
    splits, values = ffi.argument(frame, 0, np.int32, 2), ffi.argument(frame, 1, np.float64, 2)
    leaves = ffi.result(frame, 0, np.uint32, 1)
    first, stop = thread_pool.share_of(leaves.size // BLOCK, part, parts)
    for start in range(first * BLOCK, stop * BLOCK, BLOCK):
        simd.store(leaves, start, simd.splat(np.uint32(0), BLOCK))
        is_moving = True
        while is_moving:
            is_moving = False
            for row in range(start, start + BLOCK):
                route = splits[leaves[row]]
                value = values[np.uint32(route[FEATURE]), np.uint64(row)]
                threshold = simd.last(
                    simd.reinterpret(simd.load(route, route.size + THRESHOLD, 2), np.float64)
                )
                side = (value >= threshold) | ((value != value) & (route[MISSING_BIN] == 0))
                leaves[row] = route[LEFT] + side if route[LEFT] else leaves[row]
                is_moving |= route[LEFT] > 0
    return 0


@xla_kernel
def walk_values(frame: int) -> int:
    n_rows = ffi.result(frame, 0, np.int32, 1).size
    parts = max(1, min(n_rows // ROWS_PER_PART, thread_pool.MAX_THREADS))
    thread_pool.run(_walk_part(), frame, parts, parts)
    thread_pool.dismiss(n_rows)
    return 0
