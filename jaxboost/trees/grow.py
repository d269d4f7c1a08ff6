"""Growing one tree.

Every node is split if its best candidate gains enough and its depth allows, so the tree is the
level-wise one whatever the order of visits. Nodes are taken a tile at a time from a stack, deepest
first, so that only two tiles of histograms per level are ever alive.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jaxboost.data.bins import CATEGORY_BINS, END_CELL, FIRST_CELL, MAX_BINS, Bins
from jaxboost.trees.gain import Criterion
from jaxboost.trees.kernels.layout import (
    BIN,
    CHILD_SLOT,
    FEATURE,
    LEFT,
    POSITION,
    SET_WORDS,
    Capacity,
    Channels,
    Kernels,
    Plan,
    Ranks,
    Routes,
    Sides,
)

_MOST_SERIAL_SUMS = 1 << 19
MAX_DEPTH = 30  # a node's position must fit an int32

# Maps the positions of nodes at one depth to the features that each may split on.
FeatureFilter = Callable[[Int32[Array, " batch"], Int32[Array, ""]], Bool[Array, "batch features"]]


class Structure(NamedTuple):
    """A tree before it has leaf values. Nodes that are not in use hold zeros."""

    routes: Routes  # with the POSITION of nodes that split
    gains: Float32[Array, " nodes"]
    sums: Float32[Array, "nodes channels"]


class _Growth(NamedTuple):
    tree: Structure
    n_nodes: Int32[Array, ""]
    stack: Plan  # nodes whose children are yet to be searched
    height: Int32[Array, ""]
    plan: Plan  # the nodes whose children `sides` describes
    workspace: Any
    sides: Sides


def node_capacity(max_depth: int, n_rows: int) -> int:
    # One more than is needed. XLA would give an odd remainder code of its own, which rounds
    # differently, and a leaf's value would depend on its number.
    return min(2 ** (max_depth + 1), 2 * n_rows)


def _depth(position: Int32[Array, "*nodes"]) -> Int32[Array, "*nodes"]:
    return 31 - lax.clz(position)


def _ranks(chosen: Bool[Array, " batch"]) -> tuple[Int32[Array, " batch"], Int32[Array, ""]]:
    """How many are chosen before each, and in all."""
    index = jnp.arange(len(chosen) + 1)
    counts = jnp.sum(chosen[None] & (index[None, :-1] < index[:, None]), axis=1, dtype=jnp.int32)
    return counts[:-1], counts[-1]


def _put(
    table: Array, rows: Int32[Array, " batch"], values: Array, keep: Bool[Array, " batch"]
) -> Array:
    rows = jnp.where(keep, rows, len(table))
    return table.at[rows].set(values, mode="drop", wrap_negative_indices=False)


def _with_sets(
    bins: Bins, route: Int32[Array, "batch 3"], ranks: Ranks
) -> tuple[Int32[Array, "batch 3"], Int32[Array, "batch words"]]:
    """On a categorical feature, a candidate sends right the bins that are ranked after it."""
    if not bins.has_categories:
        return route, route[:, :0]
    first, n_bins = (
        bins.features[row, route[:, FEATURE], None] for row in (FIRST_CELL, CATEGORY_BINS)
    )
    bin_ = jnp.arange(MAX_BINS, dtype=jnp.int32)[None]
    own = jnp.take_along_axis(ranks, first + bin_, axis=1, mode="clip").astype(jnp.int32)
    bits = jnp.where((own > route[:, BIN, None]) & (bin_ < n_bins), jnp.int32(1) << bin_ % 32, 0)
    is_flag = (n_bins > 0) & (jnp.arange(route.shape[1]) == BIN)[None]
    words = bits.reshape(len(bits), SET_WORDS, -1).sum(axis=2, dtype=jnp.int32)
    return jnp.where(is_flag, -1, route), words


def _search(
    kernels: Kernels,
    bins: Bins,
    criterion: Criterion,
    features: FeatureFilter,
    max_depth: Int32[Array, ""],
    growth: _Growth,
) -> _Growth:
    """Choose splits for the children of the plan's nodes, and stack those that can go deeper."""
    tree, plan, sides = growth.tree, growth.plan, growth.sides
    batch = jnp.arange(2 * len(plan), dtype=jnp.int32)
    nodes = jnp.repeat(plan[:, LEFT], 2) + batch % 2
    positions = 2 * jnp.repeat(plan[:, POSITION], 2) + batch % 2
    depth = _depth(positions[1])

    scores = criterion.split_scores(sides.sums[0], sides.sums[1])
    scores = jnp.where(bins.is_candidate[None], scores, -jnp.inf)
    choice = kernels.best_candidates(bins, sides, scores, features(positions, depth))
    parent_score = criterion.baseline(tree.sums[nodes].T)
    gain = choice.score - parent_score
    splits = (nodes >= 0) & (gain >= criterion.least_gain(parent_score)) & (gain > 0)
    splits &= gain < jnp.inf

    rank, n_splits = _ranks(splits)
    left = growth.n_nodes + 2 * rank
    slots = depth * len(batch) + batch
    route, sets = _with_sets(bins, choice.route, sides.ranks)
    rows = jnp.column_stack([route, left, positions, nodes, slots, slots, sets])
    children = jnp.repeat(left, 2) + jnp.tile(batch[:2], len(batch))
    tree = Structure(
        _put(tree.routes, nodes, jnp.column_stack([rows[:, : POSITION + 1], sets]), splits),
        _put(tree.gains, nodes, gain, splits),
        _put(tree.sums, children, choice.sums.reshape(len(children), -1), jnp.repeat(splits, 2)),
    )
    goes_on = splits & (depth + 1 < max_depth) & criterion.might_split(choice.sums.T).any(axis=0)
    place, n_stacked = _ranks(goes_on)
    return growth._replace(
        tree=tree,
        n_nodes=growth.n_nodes + 2 * n_splits,
        stack=_put(growth.stack, growth.height + place, rows, goes_on),
        height=growth.height + n_stacked,
    )


def _pop(bins: Bins, max_depth: Int32[Array, ""], growth: _Growth) -> _Growth:
    """Plan to split the nodes on top of the stack that share the topmost's depth."""
    tile = len(growth.plan)
    index = jnp.arange(tile, dtype=jnp.int32)
    rows = growth.stack[jnp.maximum(growth.height - 1 - index, 0)]
    depths = _depth(rows[:, POSITION])
    taken = (index < growth.height) & (depths == depths[0])
    # The deepest histograms have no children to serve, but categories are sorted from them.
    is_kept = (depths + 2 < max_depth) | bins.has_categories
    child_slots = jnp.where(is_kept, 2 * ((depths + 1) * tile + index), -1)
    rows = jnp.where((jnp.arange(rows.shape[1]) == CHILD_SLOT)[None], child_slots[:, None], rows)
    plan = jnp.where(taken[:, None], rows, -2)
    return growth._replace(plan=plan, height=growth.height - taken.sum(dtype=jnp.int32))


def grow(
    kernels: Kernels,
    bins: Bins,
    channels: Channels,
    sampled: Bool[Array, " rows"],
    features: FeatureFilter,
    criterion: Criterion,
    max_depth: Int32[Array, ""],
    depth_limit: int,
    axis_names: tuple[str, ...] = (),
) -> Structure:
    """Grow a tree on the sampled rows. The channels are those that the criterion sums.

    `max_depth` is at most `depth_limit`, which sizes the arrays.

    Under `vmap`, name its axes: all trees then step until the last is done, which for the others
    changes nothing. Otherwise JAX would copy the workspace at every step to hold them still.
    """

    def for_any_tree(condition: Bool[Array, ""]) -> Bool[Array, ""]:
        return lax.pmax(condition, axis_names) if axis_names else condition

    tile = kernels.tile_size(bins, len(channels), depth_limit)
    capacity = Capacity(
        node_capacity(depth_limit, kernels.n_shards * bins.n_rows), tile, 2 * tile * depth_limit
    )
    workspace, sides = kernels.open_root(bins, channels, criterion.ordering(), sampled, capacity)
    root_sums = sides.sums[0, :, 1, 0, bins.features[END_CELL, 0] - 1]
    n_words = SET_WORDS * bins.has_categories
    tree = Structure(
        jnp.zeros((capacity.nodes, POSITION + 1 + n_words), jnp.int32),
        jnp.zeros(capacity.nodes, jnp.float32),
        jnp.zeros((capacity.nodes, len(channels)), jnp.float32).at[0].set(root_sums),
    )
    # The root is the right child of a parent at position 0, whose left child is no node.
    plan = jnp.full((tile, CHILD_SLOT + 1 + n_words), -2, jnp.int32)
    plan = plan.at[0, LEFT].set(-1).at[0, POSITION].set(0)
    stack = jnp.zeros((capacity.slots, plan.shape[1]), jnp.int32)

    def search(growth: _Growth) -> _Growth:
        return _pop(bins, max_depth, _search(kernels, bins, criterion, features, max_depth, growth))

    def split(growth: _Growth) -> _Growth:
        workspace, sides = kernels.split_nodes(bins, growth.workspace, growth.sides, growth.plan)
        return growth._replace(workspace=workspace, sides=sides)

    def goes_on(growth: _Growth) -> Bool[Array, ""]:
        return for_any_tree(growth.plan[0, LEFT] >= -1)

    start = _Growth(tree, jnp.int32(1), stack, jnp.int32(0), plan, workspace, sides)

    def finish() -> Structure:
        # The first way compiles the search once. The second never splits by an empty plan.
        if kernels.cost_follows_plan:
            return lax.while_loop(goes_on, lambda own: split(search(own)), start).tree
        return lax.while_loop(goes_on, lambda own: search(split(own)), search(start)).tree

    if sides.sums.size > _MOST_SERIAL_SUMS or not kernels.cost_follows_plan:
        return finish()
    # On a CPU, XLA would wake its threads to score a few microseconds' worth of candidates. Inside
    # a conditional it does not.
    return lax.cond(for_any_tree(jnp.isfinite(root_sums).all()), finish, lambda: tree)
