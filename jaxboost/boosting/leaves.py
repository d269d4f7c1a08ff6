"""Trying a round's leaf values against the true loss."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32, Shaped

from jaxboost.boosting.line_search import best_multiples
from jaxboost.boosting.problem import Margins, PerRow, Problem, map_first_axis, not_before
from jaxboost.boosting.tangents import held_fixed, quotient, with_derivative
from jaxboost.trees.constraints import made_monotone
from jaxboost.trees.penalties import Penalties

Values = Float[Array, "outputs nodes"]
Leaves = Int32[Array, "trees rows"]  # a tree per output, or one for all
Sample = Shaped[Array, " rows"]  # whether each row is in a round's sample, or how many times

MAX_HALVINGS = 10
_WILD = 1e6  # times the loss of all rows


def moved(margins: Margins, values: Values, leaves: Leaves) -> Margins:
    # One flat look-up, which XLA fuses; for a batched one it first writes out pairs of indices.
    places = leaves + values.shape[1] * jnp.arange(len(values), dtype=leaves.dtype)[:, None]
    return margins + values.ravel().at[places].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def in_sample(sample: Sample, terms: Float[Array, "*axes rows"]) -> Float[Array, "*axes rows"]:
    sample = jnp.broadcast_to(sample, terms.shape)
    return jnp.where(sample != 0, terms if sample.dtype == bool else sample * terms, 0)


def materialised(values: Values) -> Values:
    """Leaf values exactly as they will be stored.

    Left as a product, they could be fused into the addition to the margins without being rounded,
    and prediction would differ from training in the last bit.
    """
    return with_derivative(lambda own: jnp.where(own == 0, 0, own), lambda _, own: own, values)


class Monotony(NamedTuple):
    """What it takes to make any values of a round's leaves obey the monotone constraints."""

    routes: Int32[Array, "trees nodes columns"]
    covers: Float[Array, "trees nodes"]
    directions: Int32[Array, "trees nodes"]
    depth: int
    is_obeyed: bool = False  # by the steps that growth has proposed

    def __call__(self, values: Values) -> Values:
        one_tree = functools.partial(made_monotone, depth=self.depth)
        return jax.vmap(one_tree)(values, self.routes, self.covers, self.directions)


class Proposal(NamedTuple):
    """A round's trees, with the steps that minimise the quadratic model of the loss."""

    problem: Problem
    margins: Margins
    sample: Sample
    leaves: Leaves
    steps: Values
    gradients: Values
    penalties: Penalties
    has_drifted: bool  # whether the loss has changed since the end of the last round
    monotony: Monotony | None

    def constrained(self, values: Values) -> Values:
        if self.monotony is None or (self.monotony.is_obeyed and values is self.steps):
            return values
        return self.monotony(values)

    def losses_after(self, values: Values) -> PerRow:
        return self.problem.losses(moved(self.margins, values, self.leaves))

    def changes(self, losses: PerRow) -> PerRow:
        """Rows outside the sample have no say, unless the loss couples them to those inside."""
        change = losses - self.problem.losses(self.margins)
        return in_sample(self.sample, change) if self.problem.is_separable else change


def _searched(
    change: Callable[[Array], Array], slope: Array, proposal: Proposal, n_trials: int
) -> Array:
    """The best multiples within the longest step. Those that are short of it have no derivative."""
    is_limited = proposal.penalties.max_step[:, None] < jnp.inf
    longest = jnp.where(is_limited, proposal.penalties.max_step[:, None], 1)
    limits = quotient(longest, jnp.where(is_limited, jnp.abs(proposal.steps), 0), jnp.inf)
    limit = (
        limits.reshape(len(slope), -1, slope.shape[1]).min(axis=1) if slope.ndim else limits.min()
    )
    found = best_multiples(change, slope, lax.stop_gradient(limit), n_trials)
    return jnp.where(found == limit, limit, found)


def search_leaves(proposal: Proposal, penalised: bool, n_trials: int) -> Values:
    """Each leaf's step, stretched to minimise its rows' loss while other trees stand still."""
    given, proposal = proposal, held_fixed(proposal)
    problem, steps, penalties = proposal.problem, proposal.steps, proposal.penalties
    n_trees, n_nodes = len(proposal.leaves), steps.shape[1]
    l1, l2 = (penalty[:, None] * penalised for penalty in (penalties.l1, penalties.l2))
    tree_of_output = jnp.arange(len(steps)) * n_trees // len(steps)
    ceiling = _WILD * problem.total(jnp.abs(problem.losses(proposal.margins)))[0]

    def by_tree(values: Values) -> Float[Array, "trees width nodes"]:
        return values.reshape(n_trees, -1, n_nodes)

    def change(multiples: Float[Array, "trees nodes"]) -> Float[Array, "trees nodes"]:
        values = multiples[tree_of_output] * steps

        def one_tree(tree: Int32[Array, ""]) -> Float[Array, " nodes"]:
            alone = jnp.where((tree_of_output == tree)[:, None], values, 0)
            changes = proposal.changes(proposal.losses_after(alone))
            # One overflowing leaf would set the scale of the sums, and erase the others.
            tame = (changes <= ceiling) & (changes > -jnp.inf)
            terms = (jnp.where(tame, changes, 0), 1 - tame.astype(changes.dtype))
            total, n_wild = problem.sum_by_leaf(terms, proposal.leaves[tree], n_nodes)
            return jnp.where(n_wild > 0, jnp.inf, total)

        penalty = by_tree(l1 * jnp.abs(values) + 0.5 * l2 * values * values).sum(axis=1)
        return map_first_axis(one_tree, jnp.arange(n_trees)) + penalty

    slope = by_tree(proposal.gradients * steps + l1 * jnp.abs(steps)).sum(axis=1)
    multiples = _searched(change, slope, given, n_trials)[tree_of_output]
    return given.steps * jnp.where(steps == 0, 0, multiples)


def search_round(proposal: Proposal, n_trials: int) -> Values:
    """All steps, stretched by the one multiple that minimises the loss."""
    given, proposal = proposal, held_fixed(proposal)
    problem, steps = proposal.problem, proposal.steps

    def change(multiple: Float[Array, ""]) -> Float[Array, ""]:
        return problem.total(proposal.changes(proposal.losses_after(multiple * steps)))[0]

    slope = problem.total_of_nodes((proposal.gradients * steps).ravel())[0]
    return given.steps * jnp.where(steps == 0, 0, _searched(change, slope, given, n_trials))


class Verified(NamedTuple):
    values: Values
    total_loss: Float[Array, ""]
    halvings: Int32[Array, ""]
    harmful: Bool[Array, "outputs nodes"]


def at_same_fractions(shortened: Values, values: Values) -> Values:
    """Shortened values as fixed fractions of the full ones, which gives them a derivative."""
    return values * quotient(jnp.abs(shortened), jnp.abs(lax.stop_gradient(values)), 1)


def halve_harmful(
    proposal: Proposal,
    values: Values,
    total_before: Array | float,
    enough: Array,
    tolerance: Array | float = 0.0,
) -> Verified:
    """Halve the leaves that would raise the loss until the round lowers it; at last, drop them.

    No leaf is examined if the total falls by `enough` of what the gradients promise. Where a row's
    change cannot be pinned on one leaf, or halving one could break a monotone constraint, all
    leaves stand or fall together. A rise within the `tolerance` does not count as harm.
    """

    def smooth(found: Verified, proposal: Proposal, values: Values, *_: Any) -> Verified:
        kept = at_same_fractions(found.values, values)
        total = proposal.problem.total(proposal.losses_after(kept))[0]
        return found._replace(values=kept, total_loss=total)

    return with_derivative(_halve, smooth, proposal, values, total_before, enough, tolerance)


def _halve(
    proposal: Proposal,
    values: Values,
    total_before: Array | float,
    enough: Array,
    tolerance: Array | float,
) -> Verified:
    problem, eps, values = proposal.problem, jnp.finfo(values.dtype).eps, materialised(values)
    by_leaf = problem.is_separable and len(proposal.leaves) == 1 and proposal.monotony is None

    def examine(last: Verified) -> Verified:
        factor = jnp.where(last.halvings < MAX_HALVINGS, 0.5, 0).astype(values.dtype)
        tried = materialised(
            jnp.where(last.harmful & (last.halvings >= 0), last.values * factor, last.values)
        )
        here = proposal._replace(margins=not_before(tried, proposal.margins))
        losses = here.losses_after(tried)
        leaves, n_nodes = (proposal.leaves[0], values.shape[1]) if by_leaf else (None, 1)
        change, loss = problem.sum_by_leaf((here.changes(losses), losses), leaves, n_nodes)
        excess = change - eps * jnp.abs(loss) - tolerance
        rise, fall, total = problem.total_of_nodes(
            jnp.maximum(excess, 0), jnp.maximum(-change, 0), loss
        )
        # Rounding alone makes a few leaves rise a little, which is not worth another pass.
        harmful = ~(excess <= 0) & ~(rise <= 0.01 * fall)
        return Verified(tried, total, last.halvings + 1, harmful[None] & (tried != 0))

    def unsettled(last: Verified) -> Bool[Array, ""]:
        return last.harmful.any() & (last.halvings < 2 * MAX_HALVINGS)

    total = problem.total(proposal.losses_after(values))[0]
    promised = -problem.total_of_nodes((proposal.gradients * values).ravel())[0]
    in_doubt = jnp.full(values.shape, ~(total_before - total >= enough * promised))
    end = lax.while_loop(unsettled, examine, Verified(values, total, jnp.int32(-1), in_doubt))
    return end._replace(halvings=jnp.maximum(end.halvings, 0))
