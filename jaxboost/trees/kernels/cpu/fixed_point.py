"""Scales for exact sums, and the sums themselves by leaf.

Each channel is multiplied by the power of two that puts its sum of magnitudes just under 2⁶¹, and
added as int64. No order of addition then changes a sum.

Channels arrive interleaved two to a *plane*, so that one 128-bit addition serves both. The first
half of the channels are in lane 0 of the planes, and the second half in lane 1.
"""

import math

import numpy as np

from jaxboost.native import ffi, jobs, simd
from jaxboost.native.compiler import helper
from jaxboost.native.dispatch import xla_kernel
from jaxboost.trees.kernels.layout import FIXED_POINT_BITS, MAX_SCALE_EXPONENT

# Argument and result 0 of every kernel that sums. Row 0 of the scales converts to fixed point and
# row 1 back; that one is NaN for a channel that is not finite.
PAIRS = 0
SCALES = 0

# The other argument and results of `sum_by_leaf`.
_LEAVES = 1
_SUMS = 1
_PARTIAL_SUMS = 2

ROW_MULTIPLE = 16
ROWS_PER_PART = 8192
COPIES = 4  # of each sum, for neighbouring rows; else a run in one leaf would wait on each other
_MAX_PARTS = 64

# Words of the job that measures a plane.
_PLANE = 0
_N_PARTS = 1
_MAGNITUDES = 2  # from here on, a pair of float64 sums for each part
_JOB_WORDS = _MAGNITUDES + 2 * _MAX_PARTS


@ffi.task
def _measure_part(frame: int, job_address: int, part: int) -> int:
    """Sum the magnitudes of one share of a plane's rows."""
    pairs = ffi.argument(frame, PAIRS, np.float32, 2, 2)
    job = ffi.words(job_address, _JOB_WORDS)
    plane = job[_PLANE]
    start, end = jobs.share_of(pairs.shape[1] // ROW_MULTIPLE, part, job[_N_PARTS])
    total = simd.splat(0.0, 32)
    for block in range(start, end):
        values = simd.load(pairs, (plane, ROW_MULTIPLE * block, 0), 32)
        total = total + simd.cast(simd.where(values > 0, values, values * -1), np.float64)
    magnitudes = ffi.floats(job_address, _JOB_WORDS)[_MAGNITUDES:]
    magnitudes[2 * part] = simd.last(simd.running_sum(simd.every_other(total, 0)))
    magnitudes[2 * part + 1] = simd.last(simd.running_sum(simd.every_other(total, 1)))
    return 0


@ffi.task
def choose_scales(frame: int) -> int:
    """Fill in each channel's scale, and its inverse."""
    pairs = ffi.argument(frame, PAIRS, np.float32, 2, 2)
    scales = ffi.result(frame, SCALES, np.float32, 2)
    job_address = ffi.stack_space(_JOB_WORDS)
    job = ffi.words(job_address, _JOB_WORDS)
    magnitudes = ffi.floats(job_address, _JOB_WORDS)[_MAGNITUDES:]
    # These sums are in floating point, so their parts depend on the rows and not on the threads.
    n_parts = max(1, min(pairs.shape[1] // ROWS_PER_PART, _MAX_PARTS))
    job[_N_PARTS] = n_parts
    for plane in range(pairs.shape[0]):
        job[_PLANE] = plane
        jobs.run(_measure_part(), frame, job_address, n_parts)
        for lane in range(2):
            magnitude = 0.0
            for part in range(n_parts):
                magnitude += magnitudes[2 * part + lane]
            _, n_bits = math.frexp(magnitude)
            scale = math.ldexp(1.0, min(FIXED_POINT_BITS - n_bits, MAX_SCALE_EXPONENT))
            scales[0, 2 * plane + lane] = scale
            scales[1, 2 * plane + lane] = 1 / scale if magnitude < np.inf else np.nan
    return 0


@helper
def _sum_into_root(
    pairs: np.ndarray, scale: simd.Vector, start: int, end: int, sums: np.ndarray
) -> None:
    """Sum a plane's rows start..end as those of node 0."""
    total = simd.splat(0, 16)
    for row in range(start, end, 8):
        total = total + simd.cast(simd.load(pairs, (row, 0), 16) * simd.tile(scale, 8), np.int64)
    sums[0, 0, 0] = simd.last(simd.running_sum(simd.every_other(total, 0)))
    sums[0, 0, 1] = simd.last(simd.running_sum(simd.every_other(total, 1)))


@ffi.task
def _sum_part(frame: int, plane: int, part: int) -> int:
    """Sum one share of a plane's rows by leaf."""
    pairs = ffi.argument(frame, PAIRS, np.float32, 2, 2)[plane]
    leaves = ffi.argument(frame, _LEAVES, np.uint32, 1)
    scale = simd.load(ffi.result(frame, SCALES, np.float32, 2), (0, 2 * plane), 2)
    partial_sums = ffi.result(frame, _PARTIAL_SUMS, np.int64, 3, 2)
    sums = partial_sums[part]
    n_copies, n_nodes, _ = sums.shape
    for copy in range(n_copies):
        for node in range(n_nodes):
            simd.store(sums, (copy, node, 0), simd.splat(0, 2))
    start, end = jobs.share_of(pairs.shape[0] // ROW_MULTIPLE, part, partial_sums.shape[0])
    if leaves.size == 0:
        _sum_into_root(pairs, scale, ROW_MULTIPLE * start, ROW_MULTIPLE * end, sums)
        return 0
    for block in range(ROW_MULTIPLE // COPIES * start, ROW_MULTIPLE // COPIES * end):
        for offset in range(COPIES):
            row = COPIES * block + offset
            place = (offset & (n_copies - 1), leaves[np.uint64(row)], 0)
            value = simd.cast(simd.load(pairs, (row, 0), 2) * scale, np.int64)
            simd.store(sums, place, simd.load(sums, place, 2) + value)
    return 0


@xla_kernel
def sum_by_leaf(frame: int) -> int:
    """Sum each channel by leaf, and write each sum as a float32 and its remainder."""
    ffi.call(choose_scales(), frame)
    scales = ffi.result(frame, SCALES, np.float32, 2)
    sums = ffi.result(frame, _SUMS, np.float32, 3)
    partial_sums = ffi.result(frame, _PARTIAL_SUMS, np.int64, 3, 2)
    n_parts, n_copies, n_nodes, _ = partial_sums.shape
    n_planes = scales.shape[1] // 2
    for plane in range(n_planes):
        jobs.run(_sum_part(), frame, plane, n_parts)
        for channel in range(plane, sums.shape[1], n_planes):
            lane = channel // n_planes
            for node in range(n_nodes):
                total = 0
                for part in range(n_parts):
                    for copy in range(n_copies):
                        total += partial_sums[part, copy, node, lane]
                rounded = np.float32(total)
                unit = scales[1, 2 * plane + lane]
                sums[0, channel, node] = rounded * unit
                sums[1, channel, node] = np.float32(total - np.int64(rounded)) * unit
    jobs.dismiss(ffi.argument(frame, PAIRS, np.float32, 2).size)
    return 0
