"""The pure core of boosting: the state before the first round, and one round."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.leaves import Proposal, Values, moved
from jaxboost.boosting.loss_params import ParamsRule
from jaxboost.boosting.params import Settings
from jaxboost.boosting.problem import Margins, Problem, diagonal, map_first_axis
from jaxboost.boosting.sampling import Key, fold_in, sample_features, sample_rows
from jaxboost.boosting.updates import Notes, Target, Update
from jaxboost.data.bins import Bins
from jaxboost.objectives.bound import FrozenLoss, Params, Rows
from jaxboost.trees import gain
from jaxboost.trees.gain import Criterion, Penalties
from jaxboost.trees.grow import Structure, grow
from jaxboost.trees.kernels.layout import LEFT, Kernels


@dataclasses.dataclass(frozen=True)
class Method:
    """Everything about a fit that compiled code depends on, apart from shapes."""

    loss: FrozenLoss
    update: Update
    params_rule: ParamsRule | None
    kernels: Kernels
    max_depth: int
    counts_rows: bool
    shares_trees: bool  # one tree a round, with a value for every output in each leaf

    def problem(self, rows: Rows, params: Params) -> Problem:
        return Problem(self.loss, self.kernels, rows, params)


class State(NamedTuple):
    round: Int32[Array, ""]
    margins: Margins
    params: Params
    memory: tuple[Array, ...]  # the update's, then the leaves of the optimiser's state


class Round(NamedTuple):
    """What one round made. `trees` and `covers` have a leading axis of trees."""

    trees: Structure
    covers: Float[Array, "trees nodes"]
    values: Values
    params: Params
    loss: Float[Array, ""]  # NaN if a loss, derivative or leaf value was not finite
    notes: Notes


def _grow_tree(
    method: Method,
    settings: Settings,
    bins: Bins,
    problem: Problem,
    sampled: Bool[Array, " rows"],
    key: Key,
    target: Target,
    axis_name: str | None = None,
) -> tuple[Structure, Array, Int32[Array, " rows"], Values, Values]:
    """One tree's structure, covers, rows' leaves, steps and gradients."""
    g, is_full = problem.weighted(target.gradient), target.split_curvature.ndim == 3
    channels = gain.as_channels(g, problem.weighted(target.split_curvature)).astype(jnp.float32)
    if method.counts_rows:
        channels = jnp.pad(channels, ((0, 1), (0, 0)), constant_values=1)
    narrow = Penalties(*(penalty.astype(jnp.float32) for penalty in target.penalties))
    features = sample_features(key, settings.colsample, bins.n_features)
    criterion = Criterion(narrow, is_full, method.counts_rows)
    tree = grow(
        method.kernels, bins, channels, sampled, features, criterion, method.max_depth, axis_name
    )
    leaves = method.kernels.find_leaves(bins, tree.routes)

    sums, solver = tree.sums.T.astype(g.dtype), Criterion(target.penalties, is_full, False)
    if target.leaf_curvature is not None:
        terms = jnp.where(
            sampled[None], gain.as_channels(g, problem.weighted(target.leaf_curvature)), 0
        )
        sums = problem.sum_by_leaf((terms,), leaves, len(tree.gains))[0]
        unlimited = target.penalties._replace(min_curvature=jnp.zeros_like(target.penalties.l2))
        solver = Criterion(unlimited, target.leaf_curvature.ndim == 3, False)
    steps = jnp.where(tree.splits[None, :, LEFT] == 0, solver.value(sums), 0)
    gradients = jnp.where(jnp.isfinite(sums).all(), sums[: len(g)], jnp.nan)
    return tree, criterion.cover(tree.sums.T), leaves, steps, gradients


def _by_tree(target: Target, shares_trees: bool) -> Target:
    """The target with a leading axis of trees."""
    target = target._replace(notes={})
    if shares_trees:
        return jax.tree.map(lambda field: field[None], target)
    return jax.tree.map(
        lambda field: (diagonal(field) if field.ndim == 3 else field)[:, None], target
    )


def step(
    method: Method, settings: Settings, bins: Bins, rows: Rows, state: State
) -> tuple[State, Round]:
    """Update the loss's parameters, then add a round of trees."""
    params, memory, optimiser_state = state.params, state.memory[0], state.memory[1:]
    if method.params_rule is not None:
        params, optimiser_state = method.params_rule(
            method.problem(rows, params), state.margins, optimiser_state
        )
    problem, key = method.problem(rows, params), fold_in(settings.random_state, state.round)
    units = jnp.arange(bins.n_rows, dtype=jnp.uint32) if rows.groups is None else rows.groups.ids
    sampled = (rows.weight > 0) & sample_rows(key, settings.subsample, units)

    target = method.update.target(problem, settings, memory, state.margins)
    n_trees = 1 if method.shares_trees else len(state.margins)
    arguments = (fold_in(key, jnp.arange(n_trees)), _by_tree(target, method.shares_trees))
    grow_tree = functools.partial(_grow_tree, method, settings, bins, problem, sampled)
    if n_trees > 1 and method.kernels.grows_together(bins, n_trees):
        grown = jax.vmap(functools.partial(grow_tree, axis_name="trees"), axis_name="trees")(
            *arguments
        )
    else:
        grown = map_first_axis(lambda own: grow_tree(*own), arguments)
    trees, covers, leaves, *by_tree = grown
    steps, gradients = (own.reshape(len(state.margins), -1) for own in by_tree)
    # A round that fails leaves the margins as they were, for the diagnosis.
    steps = jnp.where(jnp.isfinite(gradients).all(), steps, 0)
    proposal = Proposal(problem, state.margins, sampled, leaves, steps, gradients, target.penalties)
    outcome = method.update.settle(proposal, settings, target.memory)

    finite = (
        jnp.isfinite(gradients).all()
        & jnp.isfinite(outcome.values).all()
        & jnp.isfinite(params).all()
    )
    loss = jnp.where(finite, outcome.total_loss / rows.loss_divisor, jnp.nan)
    margins = moved(state.margins, outcome.values, leaves)
    made = Round(trees, covers, outcome.values, params, loss, target.notes | outcome.notes)
    return State(state.round + 1, margins, params, (outcome.memory, *optimiser_state)), made
