"""Searching the true loss for the length of a step: one for each leaf, or one for the round."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxboost.boosting.autodiff import safe_divide
from jaxboost.boosting.compiler_hints import map_first_axis
from jaxboost.boosting.fitted import FittedTrees
from jaxboost.boosting.loss import BoundLoss, Scalar
from jaxboost.boosting.parts import Values
from jaxboost.objectives.bound import Margins

StepSizes = Float[Array, "*steps"]  # multiples of the proposed steps, each searched on its own
PerLeaf = Float[Array, "trees nodes"]

_REQUESTED_TRIALS = 20
_GROWTH = 4.0  # the most by which one trial exceeds the last
_SHRINKAGE = 16.0  # and the most by which it falls short
_LEAST_NOVELTY = 1.1  # a trial this near an end of the bracket would show nothing new
_OVERFLOW_FACTOR = 1e6  # times the loss of all rows


def requested_search(
    loss: BoundLoss, margins: Margins, fitted: FittedTrees, line_search: str | None
) -> Values:
    """Run the search that the `line_search` parameter asks for, if any. It ignores λ and α."""
    if line_search == "leaf":
        return search_leaves(loss, margins, fitted, _REQUESTED_TRIALS, is_penalised=False)
    if line_search == "tree":
        return search_round(loss, margins, fitted, _REQUESTED_TRIALS)
    return fitted.values


def search_leaves(
    loss: BoundLoss, margins: Margins, fitted: FittedTrees, n_trials: int, is_penalised: bool
) -> Values:
    """Stretch each leaf's value to minimise its rows' loss, while other trees stand still."""
    loss, margins, fixed = lax.stop_gradient((loss, margins, fitted))
    n_trees = len(fixed.leaves)
    n_outputs, n_nodes = fixed.values.shape
    l1 = fixed.penalties.l1[:, None] * is_penalised
    l2 = fixed.penalties.l2[:, None] * is_penalised
    tree_of_output = jnp.arange(n_outputs) * n_trees // n_outputs
    before = loss.row_losses(margins)
    ceiling = _OVERFLOW_FACTOR * loss.sum(jnp.abs(before))

    def sum_outputs(by_output: Values) -> PerLeaf:
        return by_output.reshape(n_trees, -1, n_nodes).sum(axis=1)

    def change_of_loss(step_sizes: PerLeaf) -> PerLeaf:
        values = step_sizes[tree_of_output] * fixed.values

        def in_one_tree(tree: Int[Array, ""]) -> Float[Array, " nodes"]:
            alone = jnp.where((tree_of_output == tree)[:, None], values, 0)
            after = loss.row_losses(fixed.add_to(margins, alone))
            changes = fixed.counted_changes(loss, before, after)
            # One overflowing leaf would set the scale of the sums, and erase the others.
            is_tame = (changes <= ceiling) & (changes > -jnp.inf)
            terms = (jnp.where(is_tame, changes, 0), 1 - is_tame.astype(changes.dtype))
            total, n_overflowing = loss.sums_by_leaf(terms, fixed.leaves[tree], n_nodes)
            return jnp.where(n_overflowing > 0, jnp.inf, total)

        penalty = sum_outputs(l1 * jnp.abs(values) + 0.5 * l2 * values * values)
        return map_first_axis(in_one_tree, jnp.arange(n_trees)) + penalty

    slope = sum_outputs(fixed.gradient_sums * fixed.values + l1 * jnp.abs(fixed.values))
    step_sizes = _search_within_limit(change_of_loss, slope, fitted, n_trials)
    return fitted.values * jnp.where(fixed.values == 0, 0, step_sizes[tree_of_output])


def search_round(loss: BoundLoss, margins: Margins, fitted: FittedTrees, n_trials: int) -> Values:
    """Stretch all values by the one step size that minimises the loss."""
    loss, margins, fixed = lax.stop_gradient((loss, margins, fitted))
    before = loss.row_losses(margins)

    def change_of_loss(step_size: Scalar) -> Scalar:
        after = loss.row_losses(fixed.add_to(margins, step_size * fixed.values))
        return loss.sum(fixed.counted_changes(loss, before, after))

    (slope,) = loss.sums_of_nodes((fixed.gradient_sums * fixed.values).ravel())
    step_size = _search_within_limit(change_of_loss, slope, fitted, n_trials)
    return fitted.values * jnp.where(fixed.values == 0, 0, step_size)


def _search_within_limit(
    change_of_loss: Callable[[StepSizes], StepSizes],
    slope: StepSizes,
    fitted: FittedTrees,
    n_trials: int,
) -> StepSizes:
    """Find step sizes within `max_delta_step`. Only those that reach it have a derivative."""
    max_step = fitted.penalties.max_step[:, None]
    is_limited = max_step < jnp.inf
    lengths = jnp.where(is_limited, jnp.abs(fitted.values), 0)
    limits = safe_divide(jnp.where(is_limited, max_step, 1), lengths, jnp.inf)
    if slope.ndim:
        limit = limits.reshape(len(slope), -1, slope.shape[1]).min(axis=1)
    else:
        limit = limits.min()
    step_sizes = best_step_sizes(change_of_loss, slope, lax.stop_gradient(limit), n_trials)
    return jnp.where(step_sizes == limit, limit, step_sizes)


class _Bracket(NamedTuple):
    """The best step size so far, between `low` and `high`. It is 0 until one lowers the loss."""

    low: StepSizes
    best: StepSizes
    high: StepSizes
    best_change: StepSizes
    trial: StepSizes  # the next to be tried


def best_step_sizes(
    change_of_loss: Callable[[StepSizes], StepSizes],
    slope: StepSizes,
    limit: StepSizes,
    n_trials: int,
) -> StepSizes:
    """Find the step sizes, up to `limit`, that lower the loss most; `slope` is its slope at 0.

    Where no trial lowers it, the result is the next that would have been tried, which is shorter.
    """

    def refine(_: Array, last: _Bracket) -> _Bracket:
        trial = last.trial
        change = change_of_loss(trial)
        is_better = change < last.best_change
        is_further = trial > last.best
        low_if_not_passed = jnp.where(is_better | is_further, last.low, trial)
        low = jnp.where(is_better & is_further, last.best, low_if_not_passed)
        high_if_better = jnp.where(is_further, last.high, last.best)
        high = jnp.where(is_better, high_if_better, jnp.where(is_further, trial, last.high))
        best = jnp.where(is_better, trial, last.best)
        best_change = jnp.where(is_better, change, last.best_change)

        # The minimum of the parabola that has the right slope at 0 and passes through the trial.
        bend = 2 * (1 - change / (slope * trial))
        vertex = trial / jnp.where(bend < _SHRINKAGE, jnp.maximum(bend, 1 / _GROWTH), _SHRINKAGE)
        is_inside = (vertex > _LEAST_NOVELTY * low) & (_LEAST_NOVELTY * vertex < high)
        uses_vertex = (is_better & is_inside) | (best == 0)

        # Failing that, the geometric middle of the wider side of the bracket.
        above = jnp.minimum(high, _GROWTH**2 * best)
        below = jnp.maximum(low, best / _GROWTH)
        wider_side = jnp.where(above / best >= best / below, above, below)
        halfway = best * jnp.sqrt(wider_side / best)

        # Few digits, so that how XLA happens to round the lines above hardly ever matters.
        trial = jnp.where(uses_vertex, vertex, halfway)
        trial = lax.reduce_precision(trial, exponent_bits=8, mantissa_bits=10)
        return _Bracket(low, best, high, best_change, jnp.minimum(trial, limit))

    zero = jnp.zeros_like(slope)
    first = _Bracket(zero, zero, zero + jnp.inf, zero, jnp.minimum(zero + 1, limit))
    last = lax.fori_loop(0, n_trials, refine, first)
    return jnp.where(last.best > 0, last.best, last.trial)
