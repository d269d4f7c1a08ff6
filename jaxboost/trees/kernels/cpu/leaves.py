"""The kernel that finds every row's leaf in one tree."""

import numpy as np

from jaxboost.data.bins import BLOCK
from jaxboost.native import ffi, thread_pool
from jaxboost.native.dispatch import xla_kernel
from jaxboost.trees.kernels.cpu.fixed_point import ROWS_PER_PART
from jaxboost.trees.kernels.cpu.workspace import columns_at
from jaxboost.trees.kernels.layout import LEFT
from jaxboost.trees.kernels.traversal import route_block


@ffi.task
def _find_part(frame: int, parts: int, part: int) -> int:
    splits, columns = ffi.argument(frame, 0, np.int32, 2), columns_at(frame, np.int64(1))
    leaves = ffi.result(frame, 0, np.int32, 1)
    n_nodes = node = 1
    while node <= n_nodes:
        n_nodes = max(n_nodes, splits[node - 1, LEFT] + 2 if splits[node - 1, LEFT] else 0)
        node += 1
    splits = splits[:n_nodes]
    first, stop = thread_pool.share_of(leaves.size // BLOCK, part, parts)
    for start in range(first * BLOCK, stop * BLOCK, BLOCK):
        route_block(columns, start, np.int64(BLOCK), splits, leaves[start:])
    return 0


@xla_kernel
def find_leaves(frame: int) -> int:
    n_rows = ffi.result(frame, 0, np.int32, 1).size
    parts = max(1, min(n_rows // ROWS_PER_PART, thread_pool.MAX_THREADS))
    thread_pool.run(_find_part(), frame, parts, parts)
    thread_pool.dismiss(n_rows)
    return 0
