"""Growing one tree: search a batch of nodes, make some splits, plan the next batch, and repeat.

Two parts do the work. A `Splitter` moves rows and finds each node's best candidate. A `Frontier`
decides which splits are made and which nodes are searched next. This module holds the loop, turns
scores into gains, and writes the tree.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxboost.data.bins import Bins
from jaxboost.data.presorted import Presorted
from jaxboost.trees.constraints import PathFeatures, children_bounds
from jaxboost.trees.frontiers import DepthFirstTiles, Frontier, PriorityQueue, has_work, root_plan
from jaxboost.trees.kernels.layout import (
    CHILD_SLOT,
    FEATURE,
    HEAP_INDEX,
    LEFT,
    SLOT,
    BestCandidate,
    Channels,
    Kernels,
    Plan,
)
from jaxboost.trees.search import Batch, BestSplit, Limits, Rules, TreeTask
from jaxboost.trees.splitters import Exact, FusedHistogram, Histogram, Splitter, SplitterState
from jaxboost.trees.structure import (
    Structure,
    depth_of,
    node_capacity,
    put,
    rank_among,
    split_table_width,
)

__all__ = ["Limits", "default_parts", "grow"]

_SplitterState = TypeVar("_SplitterState", bound=SplitterState)
_FrontierState = TypeVar("_FrontierState")


class _PartialTree(NamedTuple):
    """The splits that have been made so far."""

    structure: Structure
    paths: PathFeatures | None  # under interaction constraints
    n_nodes: Int32[Array, ""]


class _Growth(NamedTuple, Generic[_SplitterState, _FrontierState]):
    """What the loop carries."""

    tree: _PartialTree
    plan: Plan  # the nodes whose children are searched next
    splitter_state: _SplitterState
    frontier_state: _FrontierState


def default_parts(
    kernels: Kernels, bins: Bins | Presorted, rules: Rules, limits: Limits
) -> tuple[Splitter, Frontier]:
    """Choose the fastest splitter that can follow the rules, and the frontier for the limits."""
    frontier: Frontier = PriorityQueue(limits.is_best_first) if limits.leaves else DepthFirstTiles()
    if isinstance(bins, Presorted):
        return Exact(), frontier
    if FusedHistogram.supports(kernels, rules):
        return FusedHistogram(), frontier
    return Histogram(), frontier


def grow(
    kernels: Kernels,
    bins: Bins | Presorted,
    channels: Channels,
    sampled: Bool[Array, " rows"],
    rules: Rules,
    limits: Limits,
    axis_names: tuple[str, ...] = (),
    *,
    splitter: Splitter | None = None,
    frontier: Frontier | None = None,
) -> Structure:
    """Grow a tree on the sampled rows. The channels are those that the criterion sums.

    A part that is not given comes from `default_parts`.

    Under `vmap`, name its axes: all trees then step until the last is done, which for the others
    changes nothing. Otherwise JAX would copy the workspace at every step to hold them still.
    """
    default_splitter, default_frontier = default_parts(kernels, bins, rules, limits)
    splitter = default_splitter if splitter is None else splitter
    frontier = default_frontier if frontier is None else frontier
    n_nodes = node_capacity(limits.depth, limits.leaves, kernels.n_shards * bins.n_rows)
    preferred_tile = splitter.tile_size(kernels, bins, len(channels), limits.depth)
    capacity = frontier.capacity(limits, n_nodes, preferred_tile)
    task = TreeTask(kernels, bins, channels, sampled, rules, limits, capacity)

    root = splitter.open_root(task)
    start = _Growth(
        tree=_with_root_sums(_empty_tree(task), root),
        plan=root_plan(task),
        splitter_state=root,
        frontier_state=frontier.init(task),
    )

    def step(growth: _Growth, needs_splitting: bool = True) -> _Growth:
        batch = _children_of_plan(task, growth.tree, growth.plan, needs_splitting)
        splitter_state, best = splitter.split_and_search(task, growth.splitter_state, batch)
        tree = _with_root_sums(growth.tree, splitter_state)
        splits = _with_gains(task, tree, batch, best)
        frontier_state, splits = frontier.select(task, growth.frontier_state, splits, tree.n_nodes)
        tree, splits, left_children = _make_splits(task, tree, splits)
        frontier_state, plan = frontier.next_nodes(task, frontier_state, splits, left_children)
        return _Growth(tree, plan, splitter_state, frontier_state)

    def in_any_tree(condition: Bool[Array, ""]) -> Bool[Array, ""]:
        return lax.pmax(condition, axis_names) if axis_names else condition

    def finish(growth: _Growth) -> Structure:
        growth = lax.while_loop(lambda growth: in_any_tree(has_work(growth.plan)), step, growth)
        return growth.tree.structure

    if not kernels.cost_follows_plan:
        # Splitting by the root's plan would pass over all rows for nothing, so the search is
        # compiled a second time without it.
        return finish(step(start, needs_splitting=False))
    if root.prefers_one_thread:
        can_grow = in_any_tree(jnp.isfinite(root.root_sums).all())
        return _on_one_thread(can_grow, lambda: finish(start), otherwise=start.tree.structure)
    return finish(start)


def _on_one_thread(
    condition: Bool[Array, ""], compute: Callable[[], Structure], otherwise: Structure
) -> Structure:
    """Compute inside a conditional, where XLA does not share loops among threads.

    On a CPU (JAX 0.10 to 0.12), XLA would otherwise wake its threads at every node, to score a few
    microseconds' worth of candidates. The condition must not be a constant.
    """
    return lax.cond(condition, compute, lambda: otherwise)


def _empty_tree(task: TreeTask) -> _PartialTree:
    """A tree that is only a root."""
    n_nodes = task.capacity.nodes
    constraints = task.rules.constraints
    unbounded = jnp.array([[-jnp.inf, jnp.inf]], jnp.float32)
    structure = Structure(
        splits=jnp.zeros((n_nodes, split_table_width(task.bins)), jnp.int32),
        gains=jnp.zeros(n_nodes, jnp.float32),
        sums=jnp.zeros((n_nodes, len(task.channels)), jnp.float32),
        bounds=unbounded.repeat(n_nodes, axis=0) if constraints.is_monotone else None,
        row_weights=jnp.zeros(0, jnp.float32),
    )
    return _PartialTree(structure, constraints.empty_paths(n_nodes), n_nodes=jnp.int32(1))


def _with_root_sums(tree: _PartialTree, state: SplitterState) -> _PartialTree:
    sums = tree.structure.sums.at[0].set(state.root_sums)
    return tree._replace(structure=tree.structure._replace(sums=sums))


def _children_of_plan(
    task: TreeTask, tree: _PartialTree, plan: Plan, needs_splitting: bool
) -> Batch:
    """Describe the children of the plan's nodes to the splitter."""
    side = jnp.arange(2 * len(plan), dtype=jnp.int32) % 2
    nodes = jnp.repeat(plan[:, LEFT], 2) + side
    heap_indices = 2 * jnp.repeat(plan[:, HEAP_INDEX], 2) + side
    depth = depth_of(heap_indices[1])
    allowed = task.rules.features(heap_indices, depth)
    if tree.paths is not None:
        allowed &= task.rules.constraints.allowed(tree.paths.of_nodes(nodes), task.bins.sources)
    bounds = tree.structure.bounds
    return Batch(
        plan=plan,
        needs_splitting=needs_splitting,
        nodes=nodes,
        heap_indices=heap_indices,
        depth=depth,
        sums=tree.structure.sums[nodes],
        bounds=None if bounds is None else bounds[nodes],
        allowed=allowed,
    )


def _with_gains(task: TreeTask, tree: _PartialTree, batch: Batch, best: BestCandidate) -> BestSplit:
    """Find how much each best candidate improves on its node, and whether that is enough."""
    criterion = task.rules.criterion
    bounds = None if batch.bounds is None else batch.bounds.T
    baseline = criterion.baseline(tree.structure.sums[batch.nodes].T, bounds)
    gain = best.score - baseline
    gains_enough = (gain >= criterion.least_gain(baseline)) & (gain > 0) & (gain < jnp.inf)
    return BestSplit(
        nodes=batch.nodes,
        heap_indices=batch.heap_indices,
        slots=batch.plan[:, SLOT : CHILD_SLOT + 1].ravel(),
        test=best.test,
        words=best.words,
        gain=gain,
        child_sums=best.child_sums,
        is_worthwhile=gains_enough & (batch.nodes >= 0) & (batch.depth < task.rules.max_depth),
    )


def _make_splits(
    task: TreeTask, tree: _PartialTree, splits: BestSplit
) -> tuple[_PartialTree, BestSplit, Int32[Array, " batch"]]:
    """Write the worthwhile splits into the tree. Also give them back, with their left children."""
    structure = tree.structure
    constraints = task.rules.constraints
    places, n_splits = rank_among(splits.is_worthwhile)
    left_children = tree.n_nodes + 2 * places
    # Only a splitter that allows leaves with no rows can run out of room.
    is_made = splits.is_worthwhile & (left_children + 1 < task.capacity.nodes)
    side = jnp.tile(jnp.arange(2, dtype=jnp.int32), len(left_children))
    children = jnp.repeat(left_children, 2) + side
    sources = task.bins.sources[splits.test[:, FEATURE]]

    def put_children(table: Array, pairs: Array) -> Array:
        return put(table, children, pairs.reshape(-1, *table.shape[1:]), jnp.repeat(is_made, 2))

    bounds = structure.bounds
    if bounds is not None:
        inherited = bounds[splits.nodes]
        steps = task.rules.criterion.bounded_step(splits.child_sums.T, inherited.T[:, None]).T
        narrowed = children_bounds(inherited, steps, constraints.directions(sources))
        bounds = put_children(bounds, narrowed)

    paths = tree.paths
    if paths is not None:
        groups = paths.groups[splits.nodes] & constraints.memberships(sources)
        paths = PathFeatures(
            groups=put_children(paths.groups, groups.repeat(2, axis=0)),
            last_source=put_children(paths.last_source, sources.repeat(2, axis=0)),
        )

    rows = jnp.column_stack([splits.test, left_children, splits.heap_indices, splits.words])
    structure = structure._replace(
        splits=put(structure.splits, splits.nodes, rows, is_made),
        gains=put(structure.gains, splits.nodes, splits.gain, is_made),
        sums=put_children(structure.sums, splits.child_sums),
        bounds=bounds,
    )
    tree = _PartialTree(structure, paths, n_nodes=tree.n_nodes + 2 * n_splits)
    return tree, splits._replace(is_worthwhile=is_made), left_children
