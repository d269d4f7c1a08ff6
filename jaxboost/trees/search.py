"""Choosing the best split of each of a few nodes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from jaxboost.data.bins import CATEGORY_BINS, FIRST_CELL, MAX_BINS, MISSING_CELL, Bins
from jaxboost.data.presorted import Presorted
from jaxboost.trees.constraints import Constraints, PathFeatures
from jaxboost.trees.gain import Criterion
from jaxboost.trees.kernels.layout import (
    BIN,
    CHILD_SLOT,
    FEATURE,
    HEAP_INDEX,
    LEFT,
    SET_WORDS,
    SLOT,
    CandidateSums,
    Choice,
    Chosen,
    Plan,
    Ranks,
)
from jaxboost.trees.structure import Structure, depth_of

# Maps the positions of nodes at one depth to the features that each may split on.
FeatureFilter = Callable[[Int32[Array, " batch"], Int32[Array, ""]], Bool[Array, "batch features"]]


class Rules(NamedTuple):
    """All that decides how a node is split."""

    criterion: Criterion
    features: FeatureFilter
    constraints: Constraints
    max_depth: Int32[Array, ""]
    proposal: str | None  # "tree" or "node", if only quantiles of the curvature are candidates
    sketch_eps: Float32[Array, ""]


class Found(NamedTuple):
    """Each node's best split."""

    nodes: Int32[Array, " batch"]
    positions: Int32[Array, " batch"]
    slots: Int32[Array, " batch"]
    route: Int32[Array, "batch 3"]
    tail: Int32[Array, "batch words"]  # the last columns of its row of splits
    gain: Float32[Array, " batch"]
    sums: Float32[Array, "batch 2 channels"]
    is_worthwhile: Bool[Array, " batch"]


def proposed(
    bins: Bins, rules: Rules, sides: CandidateSums
) -> Bool[Array, "nodes directions cells"]:
    """The candidates at which the curvature on the left passes a multiple of ε of all of it."""
    left, right = (rules.criterion.cover(own)[:, 0] for own in sides.sums)
    steps = jnp.floor(left / ((left + right) * rules.sketch_eps))
    # A page goes on from the last candidate of the one before, if they are of one column.
    is_first, feature = bins.cell_bin == 0, bins.cell_feature
    follows = is_first & (feature > 0) & (bins.sources[feature] == bins.sources[feature - 1])
    cells = jnp.arange(bins.n_cells, dtype=jnp.int32)
    parts_missing = cells + 1 == bins.features[MISSING_CELL][feature]
    latest = jax.lax.cummax(jnp.where(bins.is_candidate[0] & ~parts_missing, cells, 0))
    before = jnp.where((is_first & ~follows)[None], 0, steps[:, jnp.roll(latest, 1)])
    is_exempt = parts_missing | (bins.features[CATEGORY_BINS][feature] > 0)
    return bins.is_candidate[None] & ((steps > before) | is_exempt[None])[:, None]


def _sets(bins: Bins, choice: Choice, ranks: Ranks) -> tuple[Choice, Int32[Array, "batch words"]]:
    """On a categorical feature, a candidate sends right the bins that are ranked after it."""
    route = choice.route
    if not bins.has_categories:
        return choice, route[:, :0]
    first, n_bins = (
        bins.features[row, route[:, FEATURE], None] for row in (FIRST_CELL, CATEGORY_BINS)
    )
    bin_ = jnp.arange(MAX_BINS, dtype=jnp.int32)[None]
    own = jnp.take_along_axis(ranks, first + bin_, axis=1, mode="clip").astype(jnp.int32)
    bits = jnp.where((own > route[:, BIN, None]) & (bin_ < n_bins), jnp.int32(1) << bin_ % 32, 0)
    is_flag = (n_bins > 0) & (jnp.arange(route.shape[1]) == BIN)[None]
    words = bits.reshape(len(bits), SET_WORDS, -1).sum(axis=2, dtype=jnp.int32)
    return choice._replace(route=jnp.where(is_flag, -1, route)), words


def _scores(
    bins: Any,
    rules: Rules,
    bounds: Array | None,
    sums: Array,
    features: Int32[Array, "nodes cells"],
) -> Float32[Array, "nodes directions cells"]:
    if bounds is None:
        return rules.criterion.split_scores(sums[0], sums[1])
    last_left = 0 if isinstance(bins, Presorted) else bins.cell_bin[None]
    directions = rules.constraints.of_splits(bins, features, last_left)[:, None]
    return rules.criterion.split_scores(sums[0], sums[1], bounds.T[..., None, None], directions)


def _children(plan: Plan) -> tuple[Int32[Array, " batch"], Int32[Array, " batch"]]:
    """Their numbers and positions."""
    side = jnp.arange(2 * len(plan), dtype=jnp.int32) % 2
    return jnp.repeat(plan[:, LEFT], 2) + side, 2 * jnp.repeat(plan[:, HEAP_INDEX], 2) + side


def allowed_features(
    bins: Bins | Presorted, rules: Rules, lineage: PathFeatures | None, plan: Plan
) -> Bool[Array, "batch features"]:
    """For the children of the plan's nodes."""
    nodes, positions = _children(plan)
    allowed = rules.features(positions, depth_of(positions[1]))
    if lineage is None:
        return allowed
    return allowed & rules.constraints.allowed(
        PathFeatures(*(own[nodes] for own in lineage)), bins.sources
    )


def search(
    kernels: Any,
    bins: Any,
    rules: Rules,
    tree: Structure,
    lineage: PathFeatures | None,
    plan: Plan,
    sides: Any,
    candidates: Bool[Array, "1 directions cells"] | None,
) -> Found:
    """Search the children of the plan's nodes. `candidates` are those proposed for the tree."""
    (nodes, positions), criterion = _children(plan), rules.criterion
    depth, bounds = depth_of(positions[1]), None if tree.bounds is None else tree.bounds[nodes]
    score = functools.partial(_scores, bins, rules, bounds)
    if isinstance(sides, Chosen):
        choice, tail = _sets(bins, sides.choice, sides.ranks)
    elif isinstance(bins, Presorted):
        allowed = allowed_features(bins, rules, lineage, plan)
        choice, tail = kernels.best_thresholds(bins, sides, plan, score, allowed)
    else:
        if candidates is None:
            candidates = proposed(bins, rules, sides) if rules.proposal else bins.is_candidate[None]
        scores = jnp.where(candidates, score(sides.sums, bins.cell_feature[None]), -jnp.inf)
        allowed = allowed_features(bins, rules, lineage, plan)
        choice, tail = _sets(
            bins, kernels.best_candidates(bins, sides, scores, allowed), sides.ranks
        )
    baseline = criterion.baseline(tree.sums[nodes].T, None if bounds is None else bounds.T)
    gain = choice.score - baseline
    is_worthwhile = (nodes >= 0) & (gain >= criterion.least_gain(baseline)) & (gain > 0)
    is_worthwhile &= (gain < jnp.inf) & (depth < rules.max_depth)
    slots = plan[:, SLOT : CHILD_SLOT + 1].ravel()
    return Found(nodes, positions, slots, choice.route, tail, gain, choice.sums, is_worthwhile)
