"""Growing one tree: search some nodes, record their splits, choose the next nodes, and repeat.

Without a limit on leaves, every node is split if it gains enough and its depth allows, so the tree
is the level-wise one whatever the order of visits. Nodes are then taken a tile at a time from a
stack, deepest first, so that only two tiles of histograms per level are ever alive. With a limit,
they are taken one at a time from a queue.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxboost.data.bins import END_CELL, Bins
from jaxboost.data.presorted import Presorted
from jaxboost.trees.constraints import PathFeatures, children_bounds
from jaxboost.trees.kernels.layout import (
    CHILD_SLOT,
    FEATURE,
    HEAP_INDEX,
    LEFT,
    Capacity,
    Channels,
    Plan,
)
from jaxboost.trees.search import Found, Rules, allowed_features, proposed, search
from jaxboost.trees.structure import (
    MAX_DEPTH,
    Structure,
    depth_of,
    node_capacity,
    put,
    split_table_width,
)

_MOST_SERIAL_SUMS = 1 << 19


class Limits(NamedTuple):
    """These size the arrays."""

    depth: int  # the greatest `max_depth` that there is room for
    leaves: int | None = None
    is_best_first: bool = False


class _Growth(NamedTuple):
    tree: Structure
    lineage: PathFeatures | None
    n_nodes: Int32[Array, ""]
    waiting: Any  # a stack of lines of a plan, with its height; or what was `Found`, by node
    plan: Plan  # the nodes whose children `sides` describes
    workspace: Any
    sides: Any


def _ranks(chosen: Bool[Array, " batch"]) -> tuple[Int32[Array, " batch"], Int32[Array, ""]]:
    """How many are chosen before each, and in all."""
    index = jnp.arange(len(chosen) + 1)
    counts = jnp.sum(chosen[None] & (index[None, :-1] < index[:, None]), axis=1, dtype=jnp.int32)
    return counts[:-1], counts[-1]


def _idle_plan(tile: int, n_columns: int, position: int) -> Plan:
    """One whose only line has no left child, and the root's number and slot for its right child."""
    plan = np.full((tile, n_columns), -2, np.int32)
    plan[0, [LEFT, HEAP_INDEX, CHILD_SLOT]] = -1, position, 1
    return jnp.asarray(plan)


def _record(bins: Any, rules: Rules, growth: _Growth, found: Found) -> tuple[_Growth, Array]:
    """Put the worthwhile splits in the tree. Also gives the first columns of their routes."""
    tree, lineage, nodes, splits = growth.tree, growth.lineage, found.nodes, found.is_worthwhile
    rank, n_splits = _ranks(splits)
    left, sources = growth.n_nodes + 2 * rank, bins.sources[found.route[:, FEATURE]]
    heads = jnp.column_stack([found.route, left, found.positions])
    children = jnp.repeat(left, 2) + jnp.tile(jnp.arange(2, dtype=jnp.int32), len(left))

    def for_children(table: Array, values: Array) -> Array:
        return put(table, children, values.reshape(-1, *table.shape[1:]), jnp.repeat(splits, 2))

    bounds = tree.bounds
    if bounds is not None:
        steps = rules.criterion.bounded_step(found.sums.T, bounds[nodes].T[:, None]).T
        bounds = for_children(
            bounds, children_bounds(bounds[nodes], steps, rules.constraints.directions(sources))
        )
    if lineage is not None:
        below = (lineage.groups[nodes] & rules.constraints.memberships(sources), sources)
        lineage = PathFeatures(
            *map(for_children, lineage, (own.repeat(2, axis=0) for own in below))
        )
    routes = put(tree.splits, nodes, jnp.column_stack([heads, found.tail]), splits)
    tree = tree._replace(
        splits=routes,
        gains=put(tree.gains, nodes, found.gain, splits),
        sums=for_children(tree.sums, found.sums),
        bounds=bounds,
    )
    return growth._replace(tree=tree, lineage=lineage, n_nodes=growth.n_nodes + 2 * n_splits), heads


def _next_on_stack(bins: Any, rules: Rules, growth: _Growth, found: Found) -> _Growth:
    """Stack the splits that can go deeper, and plan those on top that share the topmost's depth."""
    (growth, heads), tile, depth = (
        _record(bins, rules, growth, found),
        len(growth.plan),
        depth_of(found.positions[1]),
    )
    lines = jnp.column_stack([heads, found.nodes, found.slots, found.slots, found.tail])
    goes_on = found.is_worthwhile & (depth + 1 < rules.max_depth)
    goes_on &= rules.criterion.might_split(found.sums.T).any(axis=0)
    (stack, height), (place, n_stacked) = growth.waiting, _ranks(goes_on)
    stack, height = put(stack, height + place, lines, goes_on), height + n_stacked

    index = jnp.arange(tile, dtype=jnp.int32)
    lines = stack[jnp.maximum(height - 1 - index, 0)]
    depths = depth_of(lines[:, HEAP_INDEX])
    taken = (index < height) & (depths == depths[0])
    # The deepest histograms have no children to serve, but categories are sorted from them.
    is_kept = (depths + 2 < rules.max_depth) | bins.has_categories
    child_slots = jnp.where(is_kept, (depths + 2) * tile + index, -1)
    lines = jnp.where((jnp.arange(lines.shape[1]) == CHILD_SLOT)[None], child_slots[:, None], lines)
    waiting = (stack, height - taken.sum(dtype=jnp.int32))
    return growth._replace(plan=jnp.where(taken[:, None], lines, -2), waiting=waiting)


def _next_in_queue(
    bins: Any, rules: Rules, limits: Limits, growth: _Growth, found: Found
) -> _Growth:
    """Make the split that gains most, or else the first, level by level."""
    queue = jax.tree.map(
        lambda old, new: put(old, found.nodes, new, found.is_worthwhile), growth.waiting, found
    )
    priority = queue.gain if limits.is_best_first else 2**30 - queue.positions
    best = jnp.argmax(jnp.where(queue.is_worthwhile, priority, 0))
    chosen = jax.tree.map(lambda own: lax.dynamic_slice_in_dim(own, best, 1), queue)
    most_nodes = 2 * (limits.leaves or 0) - 1
    chosen = chosen._replace(is_worthwhile=chosen.is_worthwhile & (growth.n_nodes < most_nodes))
    growth, heads = _record(bins, rules, growth, chosen)
    line = jnp.column_stack(
        [heads, chosen.nodes, chosen.slots, heads[:, LEFT] // 2 + 2, chosen.tail]
    )
    # Children that cannot split get a plan that moves no rows, at a depth where nothing is found.
    is_last = ~rules.criterion.might_split(chosen.sums.T).any() | (
        depth_of(chosen.positions) + 1 >= rules.max_depth
    )
    line = jnp.where(is_last[:, None], _idle_plan(1, line.shape[1], 1 << MAX_DEPTH - 1), line)
    plan = jnp.where(chosen.is_worthwhile[:, None] & (growth.n_nodes < most_nodes), line, -2)
    waiting = queue._replace(is_worthwhile=queue.is_worthwhile.at[best].set(False))
    return growth._replace(plan=plan, waiting=waiting)


def _leaves_choice_to_kernels(kernels: Any, rules: Rules) -> bool:
    is_plain = rules.criterion.is_plain and not (rules.constraints.is_monotone or rules.proposal)
    return is_plain and hasattr(kernels, "split_and_choose")


def _start(
    kernels: Any, bins: Any, channels: Channels, sampled: Array, rules: Rules, limits: Limits
) -> _Growth:
    n_nodes = node_capacity(limits.depth, limits.leaves, kernels.n_shards * bins.n_rows)
    chooses, tile = _leaves_choice_to_kernels(kernels, rules), 1
    if not limits.leaves:
        tile_size = kernels.tile_to_choose if chooses else kernels.tile_size
        tile = tile_size(bins, len(channels), limits.depth)
    n_slots = min(limits.leaves, n_nodes) + 1 if limits.leaves else tile * (limits.depth + 1)
    given = (bins, channels, rules.criterion.ordering(), sampled, Capacity(n_nodes, tile, n_slots))
    if chooses:
        workspace, sides = kernels.open_to_choose(*given, rules.criterion.penalties), None
        root_sums = 0
    elif isinstance(bins, Presorted):
        workspace, sides = kernels.open_root(*given)
        root_sums = sides.totals[1]
    else:
        workspace, sides = kernels.open_root(*given)
        root_sums = sides.sums[0, :, 1, 0, bins.features[END_CELL, 0] - 1]
    n_words = split_table_width(bins) - HEAP_INDEX - 1

    def zeros(*shape: int, dtype: Any = jnp.int32) -> Array:
        return jnp.zeros((n_nodes, *shape), dtype)

    gains, unbounded = zeros(dtype=jnp.float32), jnp.array([[-jnp.inf, jnp.inf]], jnp.float32)
    tree = Structure(
        zeros(HEAP_INDEX + 1 + n_words),
        gains,
        zeros(len(channels), dtype=jnp.float32).at[0].set(root_sums),
        unbounded.repeat(n_nodes, axis=0) if rules.constraints.is_monotone else None,
        row_weights=jnp.zeros(0, jnp.float32),
    )
    # The root is the right child of a parent at position 0, whose left child is no node.
    plan = _idle_plan(tile, CHILD_SLOT + 1 + n_words, 0)
    waiting: Any = jnp.zeros((2 * tile * limits.depth, plan.shape[1]), jnp.int32), jnp.int32(0)
    if limits.leaves:
        sums = zeros(2, len(channels), dtype=jnp.float32)
        waiting = Found(
            zeros(), zeros(), zeros(), zeros(3), zeros(n_words), gains, sums, zeros(dtype=bool)
        )
    lineage = rules.constraints.first_lineage(n_nodes)
    return _Growth(tree, lineage, jnp.int32(1), waiting, plan, workspace, sides)


def grow(
    kernels: Any,
    bins: Bins | Presorted,
    channels: Channels,
    sampled: Bool[Array, " rows"],
    rules: Rules,
    limits: Limits,
    axis_names: tuple[str, ...] = (),
) -> Structure:
    """Grow a tree on the sampled rows. The channels are those that the criterion sums.

    Under `vmap`, name its axes: all trees then step until the last is done, which for the others
    changes nothing. Otherwise JAX would copy the workspace at every step to hold them still.
    """
    start, candidates = _start(kernels, bins, channels, sampled, rules, limits), None
    if rules.proposal == "tree" and isinstance(bins, Bins):
        candidates = proposed(bins, rules, start.sides)[1:2]

    def for_any_tree(condition: Bool[Array, ""]) -> Bool[Array, ""]:
        return lax.pmax(condition, axis_names) if axis_names else condition

    def plan(growth: _Growth) -> _Growth:
        found = search(kernels, bins, rules, *growth[:2], growth.plan, growth.sides, candidates)
        if limits.leaves:
            return _next_in_queue(bins, rules, limits, growth, found)
        return _next_on_stack(bins, rules, growth, found)

    def split(growth: _Growth) -> _Growth:
        workspace, sides = kernels.split_nodes(bins, growth.workspace, growth.sides, growth.plan)
        return growth._replace(workspace=workspace, sides=sides)

    def split_and_plan(growth: _Growth) -> _Growth:
        allowed = allowed_features(bins, rules, growth.lineage, growth.plan)
        workspace, chosen = kernels.split_and_choose(bins, growth.workspace, growth.plan, allowed)
        tree = growth.tree._replace(sums=growth.tree.sums.at[0].set(chosen.root_sums))
        return plan(growth._replace(tree=tree, workspace=workspace, sides=chosen))._replace(
            sides=None
        )

    def goes_on(growth: _Growth) -> Bool[Array, ""]:
        return for_any_tree(growth.plan[0, LEFT] >= -1)

    def finish() -> Structure:
        # The first way compiles the search once. The second never splits by an empty plan.
        if kernels.cost_follows_plan:
            return lax.while_loop(goes_on, lambda own: split(plan(own)), start).tree
        return lax.while_loop(goes_on, lambda own: plan(split(own)), plan(start)).tree

    if start.sides is None:
        return lax.while_loop(goes_on, split_and_plan, start).tree
    is_large = isinstance(bins, Bins) and start.sides.sums.size > _MOST_SERIAL_SUMS
    if is_large or not kernels.cost_follows_plan:
        return finish()
    # On a CPU, XLA would wake its threads to score a few microseconds' worth of candidates. Inside
    # a conditional it does not.
    return lax.cond(
        for_any_tree(jnp.isfinite(start.tree.sums[0]).all()), finish, lambda: start.tree
    )
