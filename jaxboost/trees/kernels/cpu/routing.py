"""The kernel that finds every row's leaf in one tree."""

import numpy as np

from jaxboost.data.bins import BLOCK
from jaxboost.native import ffi, jobs, thread_pool
from jaxboost.native.compiler import helper
from jaxboost.native.dispatch import xla_kernel
from jaxboost.trees.kernels.cpu.fixed_point import ROWS_PER_PART
from jaxboost.trees.kernels.cpu.workspace import columns_at
from jaxboost.trees.kernels.layout import LEFT
from jaxboost.trees.kernels.traversal import route_block


@helper
def _nodes_in_use(splits: np.ndarray) -> int:
    """Count a tree's nodes, without reading the unused rows that follow them."""
    n_nodes = 1
    node = 0
    while node < n_nodes:
        if splits[node, LEFT]:
            n_nodes = max(n_nodes, splits[node, LEFT] + 2)
        node += 1
    return n_nodes


@ffi.task
def _find_part(frame: int, n_parts: int, part: int) -> int:
    """Route one share of the blocks of rows."""
    splits = ffi.argument(frame, 0, np.int32, 2)
    splits = splits[: _nodes_in_use(splits)]
    columns = columns_at(frame, np.int64(1))
    leaves = ffi.result(frame, 0, np.int32, 1)
    first, stop = jobs.share_of(leaves.size // BLOCK, part, n_parts)
    for start in range(first * BLOCK, stop * BLOCK, BLOCK):
        route_block(columns, start, np.int64(BLOCK), splits, leaves[start:])
    return 0


@xla_kernel
def find_leaves(frame: int) -> int:
    """Find every row's leaf. The arguments are the splits, then the arrays of `Columns`."""
    n_rows = ffi.result(frame, 0, np.int32, 1).size
    n_parts = max(1, min(n_rows // ROWS_PER_PART, thread_pool.MAX_THREADS))
    jobs.run(_find_part(), frame, n_parts, n_parts)
    jobs.dismiss(n_rows)
    return 0
