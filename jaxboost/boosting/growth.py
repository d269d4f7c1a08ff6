"""A round's trees: their structure, which has no derivative, and then their leaves' steps."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int32, Real

from jaxboost.boosting.leaves import Leaves, Monotony, Sample, Values, in_sample
from jaxboost.boosting.method import Method
from jaxboost.boosting.params import Settings
from jaxboost.boosting.problem import Problem, diagonal, map_first_axis
from jaxboost.boosting.sampling import Key, fold_in, sample_features
from jaxboost.boosting.tangents import with_derivative
from jaxboost.boosting.updates import LEAST_GAIN, Target
from jaxboost.data.bins import Bins
from jaxboost.objectives.objective import SAMPLE_WEIGHT
from jaxboost.trees import gain
from jaxboost.trees.gain import Criterion
from jaxboost.trees.grow import grow
from jaxboost.trees.kernels.layout import BIN, FEATURE, LEFT
from jaxboost.trees.missing import with_unseen_to_larger_child
from jaxboost.trees.penalties import Penalties
from jaxboost.trees.search import Rules
from jaxboost.trees.structure import Structure, pruned

GROWN = "grown"  # names the trees to `jax.checkpoint`


class Grown(NamedTuple):
    """Each field has a leading axis of trees."""

    trees: Structure
    covers: Float[Array, "trees nodes"]
    leaves: Leaves


class _Common(NamedTuple):
    """What a round's trees have in common."""

    settings: Settings
    bins: Bins
    sample: Sample
    row_weight: Real[Array, " rows"]


class TreeTargets(NamedTuple):
    """What a round's trees are fitted to."""

    each: Target  # with its rows weighted, and a leading axis of trees
    row_weight: Real[Array, " rows"]


def by_tree(problem: Problem, target: Target, shares_trees: bool) -> TreeTargets:
    """Weigh the target's rows, and give each tree its part."""
    target = Target._make((*jax.tree.map(problem.weighted, target[:3]), *target[3:5], {}))
    if shares_trees:
        each = jax.tree.map(lambda field: field[None], target)
    else:
        each = jax.tree.map(
            lambda field: (diagonal(field) if field.ndim == 3 else field)[:, None], target
        )
    rows = problem.rows
    if problem.is_separable or SAMPLE_WEIGHT not in rows.extras:
        return TreeTargets(each, rows.weight)
    # A loss that couples rows applies their weights itself.
    return TreeTargets(each, problem.weighted(rows.extras[SAMPLE_WEIGHT]))


def _grow_tree(
    method: Method, axis_names: tuple[str, ...], common: _Common, key: Key, target: Target
) -> Grown:
    settings, bins, sample, row_weight = common
    channels = gain.as_channels(target.gradient, target.split_curvature)
    if sample.dtype != bool:
        channels = in_sample(sample, channels)
    if method.counts_rows:
        channels = jnp.pad(channels, ((0, 1), (0, 0)), constant_values=1)
    narrow = Penalties(*(penalty.astype(jnp.float32) for penalty in target.penalties))
    is_full = target.split_curvature.ndim == 3
    # Exact search, as in XGBoost, applies γ once the tree is grown.
    in_growth = (
        narrow._replace(min_gain=jnp.minimum(narrow.min_gain, LEAST_GAIN))
        if method.is_exact
        else narrow
    )
    criterion = Criterion(in_growth, is_full, method.counts_rows, method.criterion)
    features, eps = (
        sample_features(key, settings.colsample, bins),
        settings.sketch_eps.astype(jnp.float32),
    )
    rules = Rules(criterion, features, method.constraints, settings.max_depth, method.proposal, eps)
    rows = (channels.astype(jnp.float32), sample.astype(bool))
    tree = grow(method.kernels, bins, *rows, rules, method.limits, axis_names)
    tree = pruned(tree, narrow.min_gain[0]) if method.is_exact else tree
    leaves = method.kernels.find_leaves(bins.columns, tree.splits)
    tree = tree._replace(row_weights=method.kernels.weigh_nodes(tree.splits, leaves, row_weight))
    return Grown(with_unseen_to_larger_child(tree, bins), criterion.cover(tree.sums.T), leaves)


def _grow_trees(
    method: Method, axis_names: tuple[str, ...], common: _Common, keys: Array, targets: Target
) -> Grown:
    if len(keys) > 1 and method.kernels.grows_together(common.bins, len(keys)):
        one = functools.partial(_grow_tree, method, (*axis_names, "trees"), common)
        return jax.vmap(one, axis_name="trees")(keys, targets)
    return map_first_axis(lambda own: _grow_tree(method, axis_names, common, *own), (keys, targets))


def grow_round(
    method: Method, settings: Settings, bins: Bins, sample: Sample, key: Key, targets: TreeTargets
) -> Grown:
    """Grow a tree for each of `targets`, as `by_tree` gives them."""

    @custom_vmap
    def grow_all(*arguments: Any) -> Grown:
        return _grow_trees(method, (), *arguments)

    # A caller's own `vmap` has no name, without which it would copy the workspace at every node.
    @grow_all.def_vmap
    def _(size: int, is_batched: Any, *arguments: Any) -> Any:
        axes = jax.tree.map(lambda own: 0 if own else None, tuple(is_batched))
        named = functools.partial(_grow_trees, method, ("fits",))
        grown = jax.vmap(named, axes, axis_name="fits", axis_size=size)(*arguments)
        return grown, jax.tree.map(lambda _: True, grown)

    keys = fold_in(key, jnp.arange(len(targets.each.gradient)))
    common = _Common(settings, bins, sample, targets.row_weight)
    grown = grow_all(*lax.stop_gradient((common, keys, targets.each)))
    return jax.tree.map(lambda own: checkpoint_name(own, GROWN), grown)


def _tree_steps(
    method: Method,
    problem: Problem,
    sample: Sample,
    keywords: Mapping[str, Any],
    output: Int32[Array, ""],
    grown: Grown,
    target: Target,
) -> tuple[Values, Values]:
    tree, g, penalties = grown.trees, target.gradient, target.penalties
    curvature = target.split_curvature if target.leaf_curvature is None else target.leaf_curvature

    def sum_rows(problem: Problem, sample: Sample, leaves: Array, terms: Array) -> Array:
        return problem.sum_by_leaf((in_sample(sample, terms),), leaves, n_nodes)[0]

    terms, n_nodes = gain.as_channels(g, curvature), len(tree.gains)
    if target.leaf_curvature is None and g.dtype == tree.sums.dtype:
        # Growth has summed them already.
        sums = with_derivative(
            lambda known, *_: known,
            lambda _, known, *arguments: sum_rows(*arguments),
            *(tree.sums.T[: len(terms)], problem, sample, grown.leaves, terms),
        )
    else:
        sums = sum_rows(problem, sample, grown.leaves, terms)
    # Growth has applied the least curvature, to the curvature on which it chose splits.
    if target.leaf_curvature is not None:
        penalties = penalties._replace(min_curvature=jnp.zeros_like(penalties.l2))
    solver, is_leaf = Criterion(penalties, curvature.ndim == 3, False), tree.splits[:, LEFT] == 0
    if method.solver is None:
        steps = solver.value(sums)
        if tree.bounds is not None and target.leaf_curvature is None:
            steps = jnp.clip(steps, *tree.bounds.T[:, None].astype(steps.dtype))
    else:
        count = sum_rows(problem, sample > 0, grown.leaves, jnp.ones_like(g[0]))
        is_leaf &= count > 0
        # Nodes that hold no rows must not give 0 / 0, whose derivative would spoil the others.
        G, H, _ = solver.unpack(jnp.where(is_leaf[None], sums, 1))
        own = {**keywords, "output": output}
        steps = method.solver((G, H, jnp.maximum(count, 1)), penalties.l2, own, grown.leaves)
    gradients = jnp.where(jnp.isfinite(sums).all(), sums[: len(g)], jnp.nan)
    return jnp.where(is_leaf[None], steps, 0), gradients


def leaf_steps(
    method: Method,
    problem: Problem,
    sample: Sample,
    keywords: Mapping[str, Any],
    grown: Grown,
    targets: TreeTargets,
) -> tuple[Values, Values]:
    """Each node's step before shrinkage, and its gradient, which is NaN if any sum is."""
    one = functools.partial(_tree_steps, method, problem, sample, keywords)
    trees = (jnp.arange(len(grown.leaves), dtype=jnp.int32), grown, targets.each)
    if len(grown.leaves) > 1:
        steps, gradients = jax.vmap(one)(*trees)
    else:
        steps, gradients = one(*jax.tree.map(lambda own: own[0], trees))
    return steps.reshape(-1, steps.shape[-1]), gradients.reshape(-1, steps.shape[-1])


def monotony_of(method: Method, bins: Bins, routes: Array, covers: Array) -> Monotony:
    directions = method.constraints.of_splits(bins, routes[..., FEATURE], routes[..., BIN])
    return Monotony(routes, covers, directions, method.limits.depth)
