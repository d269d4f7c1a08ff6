"""Finding a node's best candidate, and scoring candidates while their sums are still in cache.

A node's best candidate is kept as a row of float32: FEATURE, BIN, MISSING_BIN and SCORE, then the
left child's sums and the right child's. Float32 holds the numbers of features and bins exactly.
"""

import numpy as np

from jaxboost.data.bins import CELL_MULTIPLE, END_CELL, FIRST_CELL, GROUP_SIZE, MISSING_CELL
from jaxboost.native import ffi, simd
from jaxboost.native.compiler import helper, inlined, share_with_kernels
from jaxboost.native.simd import Vector
from jaxboost.trees import penalties as formulas
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.layout import BIN, FEATURE, MISSING_BIN
from jaxboost.trees.penalties import Penalties, if_enough_rows, leaf_score

SCORE = 3
SUMS = 4

_LANES = 16
_NARROW = 16  # features with fewer cells than this, on average, are looked at in groups

# The penalties arrive as one array, in the order of their fields.
_L2 = Penalties._fields.index("l2")
_L1 = Penalties._fields.index("l1")
_MAX_STEP = Penalties._fields.index("max_step")
_MIN_CURVATURE = Penalties._fields.index("min_curvature")
_MIN_RANKED = Penalties._fields.index("min_ranked")
_EMPHASIS = Penalties._fields.index("emphasis")
_MIN_COUNT = Penalties._fields.index("min_count")
_MIN_GAIN = Penalties._fields.index("min_gain")
_MIN_RELATIVE_GAIN = Penalties._fields.index("min_relative_gain")

simd.define_where(formulas.where)
share_with_kernels(formulas.clip, formulas.has_curvature, leaf_score, if_enough_rows)


@helper
def highest(scores: np.ndarray, start: int, end: int) -> float:
    """The greatest of `scores[start:end]`, ignoring NaN; -inf if there is none."""
    tops = simd.splat(np.float32(-np.inf), CELL_MULTIPLE)
    for cell in range(start, end - CELL_MULTIPLE + 1, CELL_MULTIPLE):
        lanes = simd.load(scores, cell, CELL_MULTIPLE)
        tops = simd.where(lanes > tops, lanes, tops)
    top = simd.last(simd.running_max(tops))
    for cell in range(end - (end - start) % CELL_MULTIPLE, end):
        top = scores[cell] if scores[cell] > top else top
    return top


@helper
def reset(best: np.ndarray) -> None:
    """Make a node's best candidate one that any other beats."""
    for column in range(best.size):
        best[column] = 0
    best[SCORE] = -np.inf


@inlined
def _cell_with(score: float, scores: np.ndarray, start: int, end: int, from_end: int) -> int:
    """Find the first or the last cell of start..end that has a score. One must."""
    cell = end - 1 if from_end else start
    while not from_end and cell + _LANES <= end:
        if simd.count_true(simd.load(scores, cell, _LANES) == score):
            break
        cell += _LANES
    while scores[np.uint64(cell)] != score:
        cell += -1 if from_end else 1
    return cell


@helper
def _keep_best(
    features: np.ndarray,
    first: int,
    stop: int,
    origin: int,
    sums: np.ndarray,
    node: int,
    scores: np.ndarray,
    allowed: np.ndarray,
    best: np.ndarray,
) -> None:
    """Replace `best` if features first..stop beat it. Sums and scores start at cell `origin`."""
    best_score = best[SCORE]
    best_feature = -1
    best_direction = 0
    for feature in range(first, stop):
        start = features[FIRST_CELL, feature] - origin
        end = features[END_CELL, feature] - origin
        n_directions = 2 if features[MISSING_CELL, feature] else 1
        for direction in range(allowed[feature] * n_directions):
            score = highest(scores[direction], start, end)
            if score > best_score:
                best_score = score
                best_feature = feature
                best_direction = direction
    if best_feature < 0:
        return
    start = features[FIRST_CELL, best_feature] - origin
    end = features[END_CELL, best_feature] - origin
    # XGBoost scans direction 1 from the highest bin down, and keeps the first of equal scores.
    cell = _cell_with(best_score, scores[best_direction], start, end, best_direction)
    missing_bin = features[MISSING_CELL, best_feature] - origin - start
    best[FEATURE] = best_feature
    best[BIN] = cell - start
    best[MISSING_BIN] = missing_bin if best_direction else 0
    best[SCORE] = best_score
    n_channels = sums.shape[1]
    for side in range(2):
        for channel in range(n_channels):
            column = SUMS + side * n_channels + channel
            best[column] = sums[side, channel, node, best_direction, cell]


@helper
def best_by_scores(
    features: np.ndarray,
    sums: np.ndarray,
    node: int,
    scores: np.ndarray,
    allowed: np.ndarray,
    best: np.ndarray,
) -> None:
    """Fill in a node's best candidate, from scores that JAX has computed."""
    reset(best)
    # Where features are narrow, one look at a whole group of them rules most groups out.
    n_features = features.shape[1]
    group_size = GROUP_SIZE if scores.shape[1] < _NARROW * n_features else n_features
    for first in range(0, n_features, group_size):
        stop = min(first + group_size, n_features)
        if first > 0:
            start = np.int64(features[FIRST_CELL, first])
            end = np.int64(features[END_CELL, stop - 1])
            if max(highest(scores[0], start, end), highest(scores[-1], start, end)) <= best[SCORE]:
                continue
        _keep_best(features, first, stop, np.int64(0), sums, node, scores, allowed, best)


@inlined
def _read_penalties(frame: int) -> Penalties:
    """Read the penalties, as vectors where a formula has them on the left of an operator."""
    values = ffi.argument(frame, workspace.PENALTIES, np.float32, 1)
    return Penalties(
        l2=simd.splat(values[_L2], _LANES),
        l1=simd.splat(values[_L1], _LANES),
        max_step=simd.splat(values[_MAX_STEP], _LANES),
        min_curvature=simd.splat(values[_MIN_CURVATURE], _LANES),
        min_ranked=values[_MIN_RANKED],
        emphasis=values[_EMPHASIS],
        min_count=values[_MIN_COUNT],
        min_gain=values[_MIN_GAIN],
        min_relative_gain=values[_MIN_RELATIVE_GAIN],
    )


@helper
def _side_score(
    sums: np.ndarray, side: int, node: int, direction: int, cell: int, penalties: Penalties
) -> Vector:
    """Score one side of a vector of candidates. A third channel is a count of rows."""
    G = simd.load(sums, (side, 0, node, direction, cell), _LANES)
    H = simd.load(sums, (side, 1, node, direction, cell), _LANES)
    score = leaf_score(G, H, penalties, -np.inf)
    if sums.shape[1] > 2:
        count = simd.load(sums, (side, 2, node, direction, cell), _LANES)
        return if_enough_rows(score, count, penalties)
    return score


@helper
def _score_cells(frame: int, node: int, origin: int, n_cells: int, penalties: Penalties) -> float:
    """Fill in a node's scores for some cells, and give a number that none of them exceeds."""
    sums = ffi.result(frame, workspace.CANDIDATE_SUMS, np.float32, 5)
    is_candidate = ffi.argument(frame, workspace.IS_CANDIDATE, np.uint8, 2)
    invalid = simd.splat(np.float32(-np.inf), _LANES)
    tops = invalid
    for direction in range(len(is_candidate)):
        for cell in range(0, n_cells, _LANES):
            scores = invalid
            is_valid = simd.load(is_candidate, (direction, origin + cell), _LANES) != 0
            if direction == 0 or simd.count_true(is_valid):
                left = _side_score(sums, np.int64(0), node, direction, cell, penalties)
                right = _side_score(sums, np.int64(1), node, direction, cell, penalties)
                scores = simd.where(is_valid, left + right, invalid)
            simd.store(sums, (workspace.SCORES, 0, node, direction, cell), scores)
            tops = simd.where(scores > tops, scores, tops)
    return simd.last(simd.running_max(tops))


@ffi.task
def search_features(frame: int, job_address: int, part: int, first: int, stop: int) -> int:
    """Score two siblings' candidates in features first..stop, whose sums a part has written."""
    job = ffi.words(job_address, workspace.JOB_WORDS)
    features = ffi.argument(frame, workspace.FEATURES, np.int32, 2)
    sums = ffi.result(frame, workspace.CANDIDATE_SUMS, np.float32, 5)
    allowed = ffi.argument(frame, workspace.ALLOWED, np.uint8, 2)
    penalties = _read_penalties(frame)
    destination = workspace.destination_of(frame, job, part, first)
    origin = destination.origin
    n_cells = features[END_CELL, stop - 1] - origin
    is_root = job[workspace.SLOT] == 0  # which has no left sibling
    for side in range(is_root, 2):
        node = workspace.sibling_on(side, destination.node)
        entry = workspace.sibling_on(side, job[workspace.CHILD])
        best = ffi.result(frame, workspace.BEST, np.float32, 3)[part, entry]
        if _score_cells(frame, node, origin, n_cells, penalties) > best[SCORE]:
            scores = sums[workspace.SCORES, 0, node]
            _keep_best(features, first, stop, origin, sums, node, scores, allowed[entry], best)
    if is_root and first == 0:
        root_sums = ffi.result(frame, workspace.ROOT_SUMS, np.float32, 1)
        for channel in range(sums.shape[1]):
            root_sums[channel] = sums[0, channel, destination.node, 0, features[END_CELL, 0] - 1]
    return 0
