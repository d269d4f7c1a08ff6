"""Scales for exact sums, and the sums themselves by leaf.

Channels arrive interleaved two to a plane, so that one 128-bit addition serves both. The first half
of the channels are in lane 0 of the planes, and the second half in lane 1.
"""

import math

import numpy as np

from jaxboost.native import ffi, simd, thread_pool
from jaxboost.native.compiler import helper
from jaxboost.native.dispatch import xla_kernel
from jaxboost.trees.kernels.layout import FIXED_POINT_BITS, MAX_SCALE_EXPONENT

# Argument and result 0 of every kernel that sums. Row 0 of the scales converts to fixed point and
# row 1 back; that one is NaN for a channel that is not finite.
PAIRS, SCALES = 0, 0
_LEAVES = 1
_SUMS, _PARTIAL_SUMS = 1, 2

ROW_MULTIPLE = 16
ROWS_PER_PART = 8192
_MAX_PARTS = 64
_JOB_WORDS = 2 + 2 * _MAX_PARTS


@ffi.task
def _measure_part(frame: int, job: int, part: int) -> int:
    pairs = ffi.argument(frame, PAIRS, np.float32, 2, 2)
    posted = ffi.words(job, _JOB_WORDS)
    plane, parts = posted[0], posted[1]
    start, end = thread_pool.share_of(pairs.shape[1] // ROW_MULTIPLE, part, parts)
    total = simd.splat(0.0, 32)
    for block in range(start, end):
        values = simd.load(pairs, (plane, ROW_MULTIPLE * block, 0), 32)
        total = total + simd.cast(simd.where(values > 0, values, values * -1), np.float64)
    found = ffi.floats(job, _JOB_WORDS)
    found[2 + 2 * part] = simd.last(simd.running_sum(simd.every_other(total, 0)))
    found[3 + 2 * part] = simd.last(simd.running_sum(simd.every_other(total, 1)))
    return 0


@ffi.task
def choose_scales(frame: int) -> int:
    pairs = ffi.argument(frame, PAIRS, np.float32, 2, 2)
    scales = ffi.result(frame, SCALES, np.float32, 2)
    job = ffi.stack_space(_JOB_WORDS)
    posted = ffi.words(job, _JOB_WORDS)
    # These sums are in floating point, so their parts depend on the rows and not on the threads.
    parts = max(1, min(pairs.shape[1] // ROWS_PER_PART, _MAX_PARTS))
    for plane in range(pairs.shape[0]):
        posted[0], posted[1] = plane, parts
        thread_pool.run(_measure_part(), frame, job, parts)
        for lane in range(2):
            magnitude = 0.0
            for part in range(parts):
                magnitude += ffi.floats(job, _JOB_WORDS)[2 + 2 * part + lane]
            exponent = min(FIXED_POINT_BITS - math.frexp(magnitude)[1], MAX_SCALE_EXPONENT)
            scale = math.ldexp(1.0, exponent)
            scales[0, 2 * plane + lane] = scale
            scales[1, 2 * plane + lane] = 1 / scale if magnitude < np.inf else np.nan
    return 0


@helper
def _total(pairs: np.ndarray, scale: object, start: int, end: int, sums: np.ndarray) -> None:
    total = simd.splat(0, 16)
    for row in range(start, end, 8):
        total = total + simd.cast(simd.load(pairs, (row, 0), 16) * simd.tile(scale, 8), np.int64)
    sums[0, 0, 0] = simd.last(simd.running_sum(simd.every_other(total, 0)))
    sums[0, 0, 1] = simd.last(simd.running_sum(simd.every_other(total, 1)))


@ffi.task
def _sum_part(frame: int, plane: int, part: int) -> int:
    pairs = ffi.argument(frame, PAIRS, np.float32, 2, 2)[plane]
    leaves = ffi.argument(frame, _LEAVES, np.uint32, 1)
    scale = simd.load(ffi.result(frame, SCALES, np.float32, 2), (0, 2 * plane), 2)
    partial_sums = ffi.result(frame, _PARTIAL_SUMS, np.int64, 3, 2)
    sums = partial_sums[part]
    copies, nodes, _ = sums.shape
    for copy in range(copies):
        for node in range(nodes):
            simd.store(sums, (copy, node, 0), simd.splat(0, 2))
    start, end = thread_pool.share_of(pairs.shape[0] // ROW_MULTIPLE, part, partial_sums.shape[0])
    if leaves.size == 0:
        _total(pairs, scale, ROW_MULTIPLE * start, ROW_MULTIPLE * end, sums)
        return 0
    # Neighbouring rows use different copies, or a run of rows in one leaf would wait on each other.
    for block in range(ROW_MULTIPLE // 4 * start, ROW_MULTIPLE // 4 * end):
        for offset in range(4):
            row = 4 * block + offset
            place = (offset & (copies - 1), leaves[np.uint64(row)], 0)
            value = simd.cast(simd.load(pairs, (row, 0), 2) * scale, np.int64)
            simd.store(sums, place, simd.load(sums, place, 2) + value)
    return 0


@xla_kernel
def sum_by_leaf(frame: int) -> int:
    ffi.call(choose_scales(), frame)
    scales = ffi.result(frame, SCALES, np.float32, 2)
    sums = ffi.result(frame, _SUMS, np.float32, 3)
    partial_sums = ffi.result(frame, _PARTIAL_SUMS, np.int64, 3, 2)
    parts, copies, nodes, _ = partial_sums.shape
    planes = scales.shape[1] // 2
    for plane in range(planes):
        thread_pool.run(_sum_part(), frame, plane, parts)
        for channel in range(plane, sums.shape[1], planes):
            lane = channel // planes
            for node in range(nodes):
                total = 0
                for part in range(parts):
                    for copy in range(copies):
                        total += partial_sums[part, copy, node, lane]
                rounded, unit = np.float32(total), scales[1, 2 * plane + lane]
                sums[0, channel, node] = rounded * unit
                sums[1, channel, node] = np.float32(total - np.int64(rounded)) * unit
    thread_pool.dismiss(ffi.argument(frame, PAIRS, np.float32, 2).size)
    return 0
