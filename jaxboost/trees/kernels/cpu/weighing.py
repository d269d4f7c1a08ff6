"""The kernel that sums the weights of the rows that pass each node of a tree."""

import numpy as np

from jaxboost.data.bins import BLOCK
from jaxboost.native import ffi, jobs
from jaxboost.native.compiler import helper
from jaxboost.native.dispatch import xla_kernel
from jaxboost.trees.kernels.layout import LEFT

# Of the two arguments that hold the rows' weights, one is empty. Flags are bytes of 1 or 0.
_SPLITS, _LEAVES, _WEIGHTS, _FLAGS = range(4)
_NODE_WEIGHTS, _PARTIAL_SUMS = range(2)

# Neighbouring rows add to different copies, or a run of rows in one leaf would wait on each other.
COPIES = 4


@helper
def _add_rows(leaves: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Set `sums` to the weight in each leaf, spread over its copies."""
    for node in range(sums.shape[0]):
        for copy in range(COPIES):
            sums[node, copy] = 0
    cells = sums.reshape(-1)
    for group in range(leaves.size // COPIES):
        for copy in range(COPIES):
            row = np.uint64(COPIES * group + copy)
            cells[np.uint64(COPIES * leaves[row] + copy)] += weights[row]


@ffi.task
def _weigh_part(frame: int, n_parts: int, part: int) -> int:
    """Weigh one share of the rows by leaf: flags as integers, and weights as float64."""
    leaves = ffi.argument(frame, _LEAVES, np.uint32, 1)
    flags = ffi.argument(frame, _FLAGS, np.uint8, 1)
    first, stop = jobs.share_of(leaves.size // BLOCK, part, n_parts)
    start = first * BLOCK
    end = stop * BLOCK
    if flags.size:
        counts = ffi.result(frame, _PARTIAL_SUMS, np.int64, 3)[part]
        _add_rows(leaves[start:end], flags[start:end], counts)
    else:
        weights = ffi.argument(frame, _WEIGHTS, np.float32, 1)
        sums = ffi.result(frame, _PARTIAL_SUMS, np.float64, 3)[part]
        _add_rows(leaves[start:end], weights[start:end], sums)
    return 0


@xla_kernel
def weigh_nodes(frame: int) -> int:
    """Weigh the leaves, and then each split as the sum of its children."""
    splits = ffi.argument(frame, _SPLITS, np.int32, 2)
    are_counts = ffi.argument(frame, _FLAGS, np.uint8, 1).size > 0
    counts = ffi.result(frame, _PARTIAL_SUMS, np.int64, 3)
    sums = ffi.result(frame, _PARTIAL_SUMS, np.float64, 3)
    node_weights = ffi.result(frame, _NODE_WEIGHTS, np.float32, 1)
    n_parts = len(sums)
    jobs.run(_weigh_part(), frame, n_parts, n_parts)
    # Children have greater numbers than their parents.
    for node in range(node_weights.size - 1, -1, -1):
        left = splits[node, LEFT]
        total = 0.0
        for part in range(n_parts):
            for copy in range(COPIES):
                total += counts[part, node, copy] if are_counts else sums[part, node, copy]
        node_weights[node] = node_weights[left] + node_weights[left + 1] if left else total
    jobs.dismiss(ffi.argument(frame, _LEAVES, np.uint32, 1).size)
    return 0
