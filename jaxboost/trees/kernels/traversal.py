"""Routing binned rows through a tree in Numba, for training on a CPU and for prediction."""

from typing import Any

import numpy as np

from jaxboost.data.bins import BLOCK
from jaxboost.native import ffi, simd
from jaxboost.native.compiler import helper
from jaxboost.trees.kernels.layout import BIN, FEATURE, LEFT, MISSING_BIN

_SWEPT_NODES = 256  # node numbers must fit a byte
_FEWEST_SWEPT_ROWS = 16


@helper
def _sweep(by_feature: np.ndarray, start: int, routes: np.ndarray) -> Any:
    """Route a block through the first nodes, by comparing each node with the whole block."""
    nodes = simd.splat(np.uint8(0), BLOCK)
    for node in range(min(routes.shape[0], _SWEPT_NODES)):
        left = routes[node, LEFT]
        if 0 < left < _SWEPT_NODES - 1:
            bins = simd.load(by_feature, (routes[node, FEATURE], start), BLOCK)
            if routes[node, MISSING_BIN]:
                bins = simd.where(bins == routes[node, MISSING_BIN], 0, bins)
            children = simd.cast(bins > routes[node, BIN], np.uint8) + left
            nodes = simd.where(nodes == node, children, nodes)
    return nodes


@helper
def _walk(
    by_feature: np.ndarray, start: int, routes: np.ndarray, nodes: np.ndarray, count: int
) -> None:
    """Take rows the rest of the way. All step before any steps again, so their reads overlap."""
    moving, n_moving = ffi.words(ffi.stack_space(BLOCK), BLOCK), np.uint64(0)
    for row in range(count):
        moving[n_moving] = row
        n_moving += np.uint64(routes[np.uint32(nodes[row]), LEFT] > 0)
    while n_moving:
        n_moved, n_moving = n_moving, np.uint64(0)
        for index in range(n_moved):
            own = np.uint64(moving[index])
            node = np.uint32(nodes[own])
            found = by_feature[np.uint32(routes[node, FEATURE]), np.uint64(start) + own]
            child = routes[node, LEFT] + (
                (found > routes[node, BIN]) & (found != routes[node, MISSING_BIN])
            )
            nodes[own], moving[n_moving] = child, own
            n_moving += np.uint64(routes[np.uint32(child), LEFT] > 0)


@helper
def route_block(
    by_feature: np.ndarray, start: int, count: int, routes: np.ndarray, leaves: np.ndarray
) -> None:
    """Find the leaves of `count` rows from column `start`. Both arrays have room for a block."""
    if count < _FEWEST_SWEPT_ROWS:
        simd.store(leaves, 0, simd.splat(np.int32(0), _FEWEST_SWEPT_ROWS))
    else:
        simd.store(leaves, 0, simd.cast(_sweep(by_feature, start, routes), np.int32))
    if count < _FEWEST_SWEPT_ROWS or routes.shape[0] > _SWEPT_NODES - 1:
        _walk(by_feature, start, routes, leaves, count)
