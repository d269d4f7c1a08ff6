"""The kernels that growth calls: open the root, split nodes, pick the best candidates."""

from typing import Any

import numpy as np

from jaxboost.data.bins import CELL_MULTIPLE, END_CELL, FIRST_CELL, GROUP_SIZE, MISSING_CELL
from jaxboost.native import ffi, simd
from jaxboost.native.compiler import helper
from jaxboost.native.dispatch import xla_kernel
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.cpu.fixed_point import choose_scales
from jaxboost.trees.kernels.cpu.histogram import build, clear
from jaxboost.trees.kernels.cpu.partition import partition
from jaxboost.trees.kernels.layout import BIN, CHILD_SLOT, FEATURE, LEFT, MISSING_BIN, NODE, SLOT

_NARROW = 16  # cells a feature


@xla_kernel
def open_root(frame: int) -> int:
    clear(frame)
    ffi.call(choose_scales(), frame)
    n_rows = ffi.result(frame, workspace.SPARE_ROWS, np.uint32, 1).size
    n_sampled = ffi.call(partition(), frame, -1, 0, n_rows)
    spans = ffi.result(frame, workspace.SPANS, np.int32, 2)
    spans[0, 0], spans[0, 1] = 0, n_sampled
    # The root passes for a right child. What is written for its sibling is never read.
    return ffi.call(build(), frame, 0, n_sampled, 1, 0, 1)


@xla_kernel
def split_nodes(frame: int) -> int:
    plan = ffi.argument(frame, workspace.REQUEST, np.int32, 2)
    spans = ffi.result(frame, workspace.SPANS, np.int32, 2)
    for row in range(plan.shape[0]):
        node, left = plan[row, NODE], plan[row, LEFT]
        if left < 0:
            break
        start, end = np.int64(spans[node, 0]), np.int64(spans[node, 1])
        middle = ffi.call(partition(), frame, row, start, end)
        spans[left, 0], spans[left, 1] = start, middle
        spans[left + 1, 0], spans[left + 1, 1] = middle, end
        slot, child_slot = np.int64(plan[row, SLOT]), np.int64(plan[row, CHILD_SLOT])
        if middle - start <= end - middle:
            ffi.call(build(), frame, start, middle, 2 * row, slot, child_slot)
        else:
            ffi.call(build(), frame, middle, end, 2 * row + 1, slot, child_slot)
    return 0


@helper
def highest(scores: np.ndarray, start: int, end: int) -> float:
    lanes = simd.splat(np.float32(-np.inf), CELL_MULTIPLE)
    for cell in range(start, end - CELL_MULTIPLE + 1, CELL_MULTIPLE):
        candidates = simd.load(scores, cell, CELL_MULTIPLE)
        lanes = simd.where(candidates > lanes, candidates, lanes)
    found = simd.last(simd.running_max(lanes))
    for cell in range(end - (end - start) % CELL_MULTIPLE, end):
        found = scores[cell] if scores[cell] > found else found
    return found


@helper
def _best_feature(features: np.ndarray, scores: np.ndarray, allowed: np.ndarray) -> Any:
    """The highest score, its feature and its direction."""
    best, winner, way, n_features = np.float32(-np.inf), 0, 0, features.shape[1]
    # Where features are narrow, one look at a whole group of them rules most groups out.
    size = GROUP_SIZE if scores.shape[1] < _NARROW * n_features else n_features
    for first in range(0, n_features, size):
        stop = min(first + size, n_features)
        cells = features[FIRST_CELL, first], features[END_CELL, stop - 1]
        if first and max(highest(scores[0], *cells), highest(scores[-1], *cells)) <= best:
            continue
        for feature in range(first, stop):
            cells = features[FIRST_CELL, feature], features[END_CELL, feature]
            for direction in range(
                allowed[feature] * (2 if features[MISSING_CELL, feature] else 1)
            ):
                own = highest(scores[direction], *cells)
                if own > best:
                    best, winner, way = own, feature, direction
    return best, winner, way


@xla_kernel
def best_candidates(frame: int) -> int:
    features = ffi.argument(frame, 0, np.int32, 2)
    sides = ffi.argument(frame, 1, np.float32, 5)
    scores = ffi.argument(frame, 2, np.float32, 3)
    allowed = ffi.argument(frame, 3, np.uint8, 2)
    routes = ffi.result(frame, 0, np.int32, 2)
    best_scores = ffi.result(frame, 1, np.float32, 1)
    sums = ffi.result(frame, 2, np.float32, 3)
    nothing = np.float32(-np.inf)
    for node in range(scores.shape[0]):
        best, winner, way = _best_feature(features, scores[node], allowed[node])
        start = features[FIRST_CELL, winner]
        cell = features[END_CELL, winner] - 1 if way else start
        while best > nothing and scores[node, way, cell] != best:
            cell += -1 if way else 1
        routes[node, FEATURE], routes[node, BIN] = winner, cell - start
        routes[node, MISSING_BIN] = features[MISSING_CELL, winner] - start if way else 0
        best_scores[node] = best
        for side in range(2):
            for channel in range(sums.shape[2]):
                sums[node, side, channel] = sides[side, channel, node, way, cell]
    return 0
