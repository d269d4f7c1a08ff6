"""Where the kernels that grow a tree find their buffers in the call frame, and what a job holds.

A kernel gets only the address of XLA's call frame, and views a buffer by its index there:
`ffi.argument(frame, FEATURES, np.int32, 2)`. `cpu._arguments` and `cpu._Buffers` are in this order.

A *part* is a share of a job that one thread does. The search is *fused* if the kernels score the
candidates themselves.
"""

from typing import NamedTuple

import numpy as np

from jaxboost.data.bins import FIRST_CELL, MAX_BINS
from jaxboost.native import ffi, jobs
from jaxboost.native.compiler import Word, inlined
from jaxboost.trees.kernels.traversal import ColumnArrays

# Arguments. 0 is `fixed_point.PAIRS`.
FEATURES = 1
REQUEST = 2  # the row sample at the root, and later the plan
ORDERING = 3
IS_CANDIDATE = 4
PENALTIES = 5  # empty unless the search is fused
ALLOWED = 6  # likewise
BY_ROW, SLOT_CELLS, ROW_STARTS, ROW_CELLS = range(7, 11)  # the arrays of `ByRow`
COLUMNS = 11  # the first of the arrays of `Columns`
PLACES = 12  # and the second

# Results, which each call updates in place. 0 is `fixed_point.SCALES`.
ROWS = 1  # row numbers, grouped by node and ascending within each
SPARE_ROWS = 2
SPANS = 3  # for each node, where its rows start and end
COUNTERS = 4  # a histogram per thread, all zero between calls
PREFIXES = 5  # per slot and channel, the running sum of the histogram over each feature's bins
BEST = 6  # if fused: for each part and node, the best candidate, as `scoring` lays it out
ROOT_SUMS = 7  # if fused
CANDIDATE_SUMS = 8  # by side, channel, node, direction and cell
RANKS = 9

# If the search is fused, CANDIDATE_SUMS is scratch memory. It has two nodes per thread and the
# cells of a few features, and a third side for their scores.
SCORES = 2
NODES_PER_THREAD = 6  # all but two are a gap, or one core would prefetch what another is writing
DENSE_CELLS_AT_ONCE = 2 * MAX_BINS
ORIGIN_MULTIPLE = 16

# Words of a job that builds the histograms of two siblings.
START = 0  # where the smaller child's rows start
END = 1
CHILD = 2  # its index in the batch; its sibling's is CHILD ^ 1
SLOT = 3  # as in the plan; 0 for the root
CHILD_SLOT = 4
ROW_PARTS = 5  # how many parts share the counting of rows
FEATURE_PARTS = 6  # and how many share the features
THREAD_INDEX = 7  # if one thread does it all, whose buffers it uses; else ALL_THREADS
JOB_WORDS = 8

ALL_THREADS = -1


class Destination(NamedTuple):
    """Where the sums of two siblings are written."""

    node: Word  # the smaller child's index in CANDIDATE_SUMS; its sibling's is `node ^ 1`
    origin: Word  # the cell at which CANDIDATE_SUMS starts
    slot: Word  # holds the parent's prefixes, and gets the left child's
    child_slot: Word  # gets the right child's; -1 if neither child's are kept


@inlined
def thread_index_of(job: np.ndarray, part: int) -> int:
    """Whose buffers a part uses."""
    return part if job[THREAD_INDEX] == ALL_THREADS else job[THREAD_INDEX]


@inlined
def threads_for(frame: int, thread_index: int) -> int:
    """How many threads may share some work."""
    if thread_index != ALL_THREADS:
        return 1
    n_histograms = ffi.result(frame, COUNTERS, np.int64, 1).size
    return min(n_histograms, jobs.at_hand())


@inlined
def is_fused(frame: int) -> bool:
    return ffi.argument(frame, PENALTIES, np.float32, 1).size > 0


@inlined
def is_sparse(frame: int) -> bool:
    return ffi.argument(frame, ROW_STARTS, np.int32, 1).size > 0


@inlined
def destination_of(frame: int, job: np.ndarray, part: int, first_feature: int) -> Destination:
    """Where a part writes the sums of some features."""
    node = job[CHILD]
    origin = np.int64(0)
    if is_fused(frame):
        node = NODES_PER_THREAD * thread_index_of(job, part) + job[CHILD] % 2
        first_cell = ffi.argument(frame, FEATURES, np.int32, 2)[FIRST_CELL, first_feature]
        origin = first_cell & -ORIGIN_MULTIPLE
    return Destination(node, origin, job[SLOT], job[CHILD_SLOT])


@inlined
def sibling_on(side: int, node: int) -> int:
    """Of the pair that a node is in, the index of the left one (side 0) or the right (side 1)."""
    return node // 2 * 2 + side


@inlined
def columns_at(frame: int, first: int) -> ColumnArrays:
    """View five arguments as the arrays of `Columns`."""
    return (
        ffi.argument(frame, first, np.uint8, 2),
        ffi.argument(frame, first + 1, np.int32, 2),
        ffi.argument(frame, first + 2, np.int32, 1),
        ffi.argument(frame, first + 3, np.int32, 1),
        ffi.argument(frame, first + 4, np.uint8, 1),
    )
