"""Where the kernels that grow a tree find their buffers in the call frame."""

from typing import Any

import numpy as np

from jaxboost.native import ffi
from jaxboost.native.compiler import inlined

# Arguments. 0 is the pairs of channels. REQUEST is the row sample at the root, and later the plan.
FEATURES, REQUEST, ORDERING = range(1, 4)
BY_ROW, SLOT_CELLS, ROW_STARTS, ROW_CELLS = range(4, 8)  # the arrays of `ByRow`
COLUMNS = 8  # and those of `Columns`

# Results, which each call updates in place. 0 is the scales.
ROWS = 1  # row numbers, grouped by node and ascending within each
SPARE_ROWS = 2
SPANS = 3  # for each node, where its rows start and end
COUNTERS = 4  # a histogram per thread, all zero between calls
PREFIXES = 5  # per slot and channel, the running sum of the histogram over each feature's bins
RANKS = 6
SIDES = 7

# Words of a job. CHILD is the smaller child's index in the sides; its sibling's is CHILD ^ 1.
START, END, CHILD, SLOT, CHILD_SLOT, ROW_PARTS, FEATURE_PARTS, JOB_WORDS = range(8)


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
