"""Routing binned rows through a tree in Numba, for training on a CPU and for prediction."""

from typing import Any

import numpy as np

from jaxboost.data.bins import BLOCK
from jaxboost.native import simd
from jaxboost.native.compiler import helper
from jaxboost.trees.kernels.layout import BIN, FEATURE, LEFT, MISSING_BIN

MAX_SWEPT_NODES = 256  # node numbers must fit a byte


@helper
def sweep(by_feature: np.ndarray, start: int, routes: np.ndarray) -> Any:
    """The leaves of a block of rows, as lanes, found by comparing each node with the whole block."""
    nodes = simd.splat(np.uint8(0), BLOCK)
    for node in range(routes.shape[0]):
        left = routes[node, LEFT]
        if left:
            bins = simd.load(by_feature, (routes[node, FEATURE], start), BLOCK)
            if routes[node, MISSING_BIN]:
                bins = simd.where(bins == routes[node, MISSING_BIN], 0, bins)
            children = simd.cast(bins > routes[node, BIN], np.uint8) + left
            nodes = simd.where(nodes == node, children, nodes)
    return nodes


@helper
def walk(by_feature: np.ndarray, start: int, routes: np.ndarray, leaves: np.ndarray) -> None:
    """Fill in the leaves of some rows of a tree of any size.

    All rows take a step before any takes the next, so that their memory reads overlap.
    """
    for row in range(leaves.size):
        leaves[row] = 0
    moving = True
    while moving:
        moving = False
        for row in range(leaves.size):
            node = np.uint32(leaves[row])
            left = routes[node, LEFT]
            found = by_feature[np.uint32(routes[node, FEATURE]), np.uint64(start + row)]
            right = (found > routes[node, BIN]) & (found != routes[node, MISSING_BIN])
            leaves[row] = max(np.int64(node), (left + right) * (left > 0))
            moving |= left > 0
