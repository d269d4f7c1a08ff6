"""Finding a node's best candidate, and scoring candidates while their sides are still in cache.

A choice is a row of float32, which holds the numbers of features and bins exactly.
"""

from typing import Any

import numpy as np

from jaxboost.data.bins import CELL_MULTIPLE, END_CELL, FIRST_CELL, GROUP_SIZE, MISSING_CELL
from jaxboost.native import ffi, simd
from jaxboost.native.compiler import helper, share_with_kernels
from jaxboost.trees import penalties as formulas
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.layout import BIN, FEATURE, MISSING_BIN
from jaxboost.trees.penalties import Penalties, if_enough_rows, leaf_score

SCORE, SUMS = 3, 4  # the columns of a choice that follow its route
LANES = 16

_NARROW = 16  # cells a feature

simd.define_where(formulas.where)
share_with_kernels(formulas.clip, formulas.has_curvature, leaf_score, if_enough_rows)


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
def forget(choice: np.ndarray) -> None:
    for column in range(choice.size):
        choice[column] = 0
    choice[SCORE] = -np.inf


@helper
def _keep_best(
    features: np.ndarray,
    span: Any,
    sides: np.ndarray,
    node: int,
    scores: np.ndarray,
    allowed: np.ndarray,
    choice: np.ndarray,
) -> None:
    """Replace the choice if features first..stop beat it. CandidateSums and scores start at `origin`."""
    (first, stop, origin), best, winner, way = span, choice[SCORE], -1, 0
    for feature in range(first, stop):
        start, end = features[FIRST_CELL, feature] - origin, features[END_CELL, feature] - origin
        for direction in range(allowed[feature] * (2 if features[MISSING_CELL, feature] else 1)):
            own = highest(scores[direction], start, end)
            if own > best:
                best, winner, way = own, feature, direction
    if winner < 0:
        return
    start, end = features[FIRST_CELL, winner] - origin, features[END_CELL, winner] - origin
    cell, own_scores = end - 1 if way else start, scores[way]
    while not way and cell + LANES <= end:
        if simd.count_true(simd.load(own_scores, cell, LANES) == best):
            break
        cell += LANES
    while own_scores[np.uint64(cell)] != best:
        cell += -1 if way else 1
    choice[FEATURE], choice[BIN], choice[SCORE] = winner, cell - start, best
    choice[MISSING_BIN] = features[MISSING_CELL, winner] - origin - start if way else 0
    for side in range(2):
        for channel in range(sides.shape[1]):
            choice[SUMS + side * sides.shape[1] + channel] = sides[side, channel, node, way, cell]


@helper
def choose_by_scores(
    features: np.ndarray,
    sides: np.ndarray,
    node: int,
    scores: np.ndarray,
    allowed: np.ndarray,
    choice: np.ndarray,
) -> None:
    forget(choice)
    # Where features are narrow, one look at a whole group of them rules most groups out.
    n_features = features.shape[1]
    size = GROUP_SIZE if scores.shape[1] < _NARROW * n_features else n_features
    for first in range(0, n_features, size):
        stop = min(first + size, n_features)
        cells = np.int64(features[FIRST_CELL, first]), np.int64(features[END_CELL, stop - 1])
        if (
            not first
            or max(highest(scores[0], *cells), highest(scores[-1], *cells)) > choice[SCORE]
        ):
            _keep_best(features, (first, stop, np.int64(0)), sides, node, scores, allowed, choice)


@helper
def _side_score(sides: np.ndarray, side: int, place: Any, penalties: Any) -> Any:
    G, H = simd.load(sides, (side, 0, *place), LANES), simd.load(sides, (side, 1, *place), LANES)
    score = leaf_score(G, H, penalties, -np.inf)
    if sides.shape[1] > 2:
        return if_enough_rows(score, simd.load(sides, (side, 2, *place), LANES), penalties)
    return score


@helper
def _score(frame: int, node: int, origin: int, n_cells: int, penalties: Any) -> float:
    """Fill in the scores, and give a number that none of them exceeds."""
    sides = ffi.result(frame, workspace.SIDES, np.float32, 5)
    is_candidate = ffi.argument(frame, workspace.CANDIDATES, np.uint8, 2)
    top = nothing = simd.splat(np.float32(-np.inf), LANES)
    for direction in range(len(is_candidate)):
        for cell in range(0, n_cells, LANES):
            place, scores = (node, direction, cell), nothing
            counts = simd.load(is_candidate, (direction, origin + cell), LANES) != 0
            if direction == 0 or simd.count_true(counts):
                left = _side_score(sides, np.int64(0), place, penalties)
                scores = simd.where(
                    counts, left + _side_score(sides, np.int64(1), place, penalties), nothing
                )
            simd.store(sides, (workspace.SCORES, 0, *place), scores)
            top = simd.where(scores > top, scores, top)
    return simd.last(simd.running_max(top))


@ffi.task
def choose_among(frame: int, job: int, part: int, first: int, stop: int) -> int:
    """Score both children's candidates in features first..stop, whose sides a part has written."""
    posted = ffi.words(job, workspace.JOB_WORDS)
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    sides = ffi.result(frame, workspace.SIDES, np.float32, 5)
    allowed = ffi.argument(frame, workspace.ALLOWED, np.uint8, 2)
    given = ffi.argument(frame, workspace.PENALTIES, np.float32, 1)
    l2, l1, max_step = simd.splat(given[0], LANES), given[1], simd.splat(given[2], LANES)
    penalties = Penalties(
        l2,
        simd.splat(l1, LANES),
        max_step,
        simd.splat(given[3], LANES),
        given[4],
        given[5],
        given[6],
        given[7],
        given[8],
    )
    (own, origin), is_root = (
        workspace.target(frame, posted, part, first),
        posted[workspace.SLOT] == 0,
    )
    for side in range(is_root, 2):
        node, row = own // 2 * 2 + side, posted[workspace.CHILD] // 2 * 2 + side
        choice = ffi.result(frame, workspace.CHOICES, np.float32, 3)[part, row]
        if (
            _score(frame, node, origin, features[END_CELL, stop - 1] - origin, penalties)
            > choice[SCORE]
        ):
            scores = sides[workspace.SCORES, 0, node]
            _keep_best(features, (first, stop, origin), sides, node, scores, allowed[row], choice)
    for channel in range(sides.shape[1] if is_root and first == 0 else 0):
        total = sides[0, channel, own, 0, features[END_CELL, 0] - 1]
        ffi.result(frame, workspace.ROOT_SUMS, np.float32, 1)[channel] = total
    return 0
