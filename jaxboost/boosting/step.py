"""The pure core of boosting: the state before the first round, and one round."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.params import Settings
from jaxboost.boosting.problem import Margins, PerRow, Problem, Rows
from jaxboost.boosting.sampling import fold_in, sample_features, sample_rows
from jaxboost.boosting.updates import Memory, Outcome, Proposal, Update, Values
from jaxboost.data.bins import Bins
from jaxboost.objectives.intercept import Totals, fit_intercept
from jaxboost.objectives.tracing import Traced
from jaxboost.trees.gain import CURVATURE, Penalties, leaf_value
from jaxboost.trees.grow import Structure, grow
from jaxboost.trees.kernels.layout import LEFT, Kernels


@dataclasses.dataclass(frozen=True)
class Method:
    """Everything about a fit that compiled code depends on, apart from shapes."""

    loss: Traced
    update: Update
    kernels: Kernels
    max_depth: int
    counts_rows: bool

    def problem(self, rows: Rows) -> Problem:
        return Problem(self.loss, self.kernels, rows)


class State(NamedTuple):
    round: Int32[Array, ""]
    margins: Margins
    losses: PerRow | None
    memory: Memory


class Round(NamedTuple):
    """What one round made. `trees` has a leading axis of outputs."""

    trees: Structure
    values: Values
    memory: Memory
    loss: Float[Array, ""]  # NaN if a loss, derivative or leaf value was not finite


def for_each_output(function: Any, arguments: Any) -> Any:
    """`lax.map`, without the loop and its copies when there is one output."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return lax.map(function, arguments)
    return jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: x[0], arguments)))


def find_intercept(
    method: Method, rows: Rows, offset: Margins, guesses: Float[Array, "guesses outputs"]
) -> tuple[Float[Array, " outputs"], Bool[Array, ""]]:
    """The constant to add to the offset, and whether the loss is unbounded below."""
    problem = method.problem(rows)

    def output_totals(terms: tuple[PerRow, PerRow]) -> Float[Array, " 3"]:
        g, h = terms[0] * rows.weight, terms[1] * rows.weight
        return problem.total(g, jnp.abs(g), h)

    def evaluate(constant: Float[Array, " outputs"]) -> Totals:
        value, g, h = problem.expand(offset + constant[:, None])
        loss = problem.total(value * rows.weight, jnp.abs(value) * rows.weight)
        return Totals(*loss, *for_each_output(output_totals, (g, h)).T)

    return fit_intercept(evaluate, guesses)


def init(method: Method, rows: Rows, margins: Margins) -> State:
    memory, losses = method.update.init(method.problem(rows), margins)
    return State(jnp.int32(0), margins, losses, memory)


def step(
    method: Method, settings: Settings, bins: Bins, rows: Rows, state: State
) -> tuple[State, Round]:
    """Add one tree per output."""
    problem, key = method.problem(rows), fold_in(settings.random_state, state.round)
    sampled = (rows.weight > 0) & sample_rows(key, settings.subsample, bins.n_rows)

    def weighted(term: PerRow) -> PerRow:
        return jnp.where(rows.weight > 0, term * rows.weight, 0)

    def propose(own: tuple[Array, ...]) -> tuple[Structure, Proposal]:
        output, memory, g, h = own
        target = method.update.target(problem, settings, memory, g, h)
        channels = [weighted(g), weighted(target.split_curvature)]
        channels += [jnp.ones_like(g)] if method.counts_rows else []
        tree = grow(
            method.kernels,
            bins,
            tuple(channel.astype(jnp.float32) for channel in channels),
            sampled,
            sample_features(fold_in(key, output), settings.colsample, bins.n_features),
            Penalties(*(penalty.astype(jnp.float32) for penalty in target.penalties)),
            method.max_depth,
        )
        leaves = method.kernels.find_leaves(bins, tree.routes)
        sums, penalties = tree.sums.T[: CURVATURE + 1].astype(g.dtype), target.penalties
        if target.leaf_curvature is not None:
            terms = [jnp.where(sampled, weighted(term), 0) for term in (g, target.leaf_curvature)]
            sums = problem.sum_by_leaf(terms, leaves, len(tree.gains))
            penalties = penalties._replace(min_curvature=jnp.zeros_like(penalties.min_curvature))
        steps = jnp.where(tree.splits[:, LEFT] == 0, leaf_value(sums, penalties), 0)
        return tree, Proposal(leaves, steps, sums, penalties, target.notes)

    _, g, h = problem.expand(state.margins)
    trees, proposal = for_each_output(propose, (jnp.arange(len(g)), state.memory, g, h))
    last = Outcome(
        proposal.steps, state.margins, state.losses, jnp.zeros((), g.dtype), state.memory
    )
    outcome = method.update.settle(problem, settings, last, sampled, proposal)
    finite = jnp.isfinite(proposal.sums[:, :, 0]).all() & jnp.isfinite(outcome.values).all()
    loss = jnp.where(finite, outcome.total_loss / rows.total_weight, jnp.nan)
    next_state = State(state.round + 1, outcome.margins, outcome.losses, outcome.memory)
    return next_state, Round(trees, outcome.values, outcome.memory, loss)
