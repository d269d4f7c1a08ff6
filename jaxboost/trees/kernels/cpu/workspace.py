"""Where the kernels that grow a tree find their buffers in the call frame."""

from typing import Any

import numpy as np

from jaxboost.data.bins import FIRST_CELL, MAX_BINS
from jaxboost.native import ffi, thread_pool
from jaxboost.native.compiler import inlined

# Arguments. 0 is the pairs of channels. REQUEST is the row sample at the root, and later the plan.
FEATURES, REQUEST, ORDERING = range(1, 4)
CANDIDATES, PENALTIES, ALLOWED = range(4, 7)  # no penalties unless the kernels are to choose
BY_ROW, SLOT_CELLS, ROW_STARTS, ROW_CELLS = range(7, 11)  # the arrays of `ByRow`
COLUMNS = 11  # and those of `Columns`

# Results, which each call updates in place. 0 is the scales.
ROWS = 1  # row numbers, grouped by node and ascending within each
SPARE_ROWS = 2
SPANS = 3  # for each node, where its rows start and end
COUNTERS = 4  # a histogram per thread, all zero between calls
PREFIXES = 5  # per slot and channel, the running sum of the histogram over each feature's bins
CHOICES, ROOT_SUMS = 6, 7  # only if the kernels are to choose: by part of the features, and node
SIDES = 8  # or, to choose, two nodes per thread and a few features, with a third side for SCORES
RANKS = 9

SCORES = 2
ANY_SEAT = -1
DENSE_CELLS_AT_ONCE = 2 * MAX_BINS
ORIGIN_MULTIPLE = 16
NODES_PER_SEAT = 6  # all but two are a gap, or one core would prefetch what another is writing

# Words of a job. CHILD is the smaller child's index in the batch; its sibling's is CHILD ^ 1.
START, END, CHILD, SLOT, CHILD_SLOT, ROW_PARTS, FEATURE_PARTS, SEAT, JOB_WORDS = range(9)


@inlined
def seat_of(posted: np.ndarray, part: int) -> int:
    return part if posted[SEAT] == ANY_SEAT else posted[SEAT]


@inlined
def threads_for(frame: int, seat: int) -> int:
    """A thread that has a seat works alone, in that seat's buffers."""
    return (
        1
        if seat != ANY_SEAT
        else min(ffi.result(frame, COUNTERS, np.int64, 1).size, thread_pool.at_hand())
    )


@inlined
def chooses(frame: int) -> bool:
    return ffi.argument(frame, PENALTIES, np.float32, 1).size > 0


@inlined
def target(frame: int, posted: np.ndarray, part: int, first: int) -> Any:
    """The smaller child's index in the sides, and the cell that they start at."""
    if not chooses(frame):
        return posted[CHILD], 0
    origin = ffi.argument(frame, FEATURES, np.int32, 2)[FIRST_CELL, first] & -ORIGIN_MULTIPLE
    return NODES_PER_SEAT * seat_of(posted, part) + posted[CHILD] % 2, origin


@inlined
def columns_at(frame: int, first: int) -> Any:
    return (
        ffi.argument(frame, first, np.uint8, 2),
        ffi.argument(frame, first + 1, np.int32, 2),
        ffi.argument(frame, first + 2, np.int32, 1),
        ffi.argument(frame, first + 3, np.int32, 1),
        ffi.argument(frame, first + 4, np.uint8, 1),
    )


@inlined
def is_sparse(frame: int) -> bool:
    return ffi.argument(frame, ROW_STARTS, np.int32, 1).size > 0
