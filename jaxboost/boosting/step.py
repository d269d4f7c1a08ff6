"""The pure core of boosting: one round."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxboost.boosting.growth import by_tree, grow_round, leaf_steps
from jaxboost.boosting.leaves import Leaves, Proposal, Sample, Values, moved
from jaxboost.boosting.method import Method
from jaxboost.boosting.params import Settings
from jaxboost.boosting.parts import row_keywords
from jaxboost.boosting.problem import Margins, Problem, diagonal
from jaxboost.boosting.sampling import Key, fold_in, sample_rows
from jaxboost.boosting.updates import Notes, Target
from jaxboost.data.bins import Bins
from jaxboost.objectives.bound import Params, Rows
from jaxboost.trees.grow import Structure


class Position(NamedTuple):
    """The margins of some rows, and with momentum how far the last round moved them."""

    margins: Margins
    velocity: Margins | None

    def ahead(self, momentum: Float[Array, ""]) -> Margins:
        """Where momentum alone would take them, and so where the next trees are fitted."""
        return self.margins if self.velocity is None else self.margins + momentum * self.velocity

    def after(self, momentum: Float[Array, ""], values: Values, leaves: Leaves) -> "Position":
        margins = moved(self.ahead(momentum), values, leaves)
        if self.velocity is None:
            return Position(margins, None)
        return Position(margins, moved(momentum * self.velocity, values, leaves))


class State(NamedTuple):
    round: Int32[Array, ""]
    intercept: Float[Array, " outputs"]
    position: Position
    params: Params
    memory: tuple[Array, ...]  # the update's, then the leaves of the optimiser's state


class Round(NamedTuple):
    """What one round made. `trees` and `covers` have a leading axis of trees."""

    trees: Structure
    covers: Float[Array, "trees nodes"]
    values: Values
    momentum: Float[Array, ""]
    params: Params
    loss: Float[Array, ""]  # NaN if a loss, derivative or leaf value was not finite
    notes: Notes


def _sample(
    method: Method,
    settings: Settings,
    rows: Rows,
    key: Key,
    target: Target,
    margins: Margins,
    round_: Int32[Array, ""],
) -> Sample:
    if method.sampler is None:
        units = jnp.arange(len(rows.weight), dtype=jnp.uint32)
        units = units if rows.shard is None else rows.shard.numbers
        units = units if rows.groups is None else rows.groups.ids
        return (rows.weight > 0) & sample_rows(key, lax.stop_gradient(settings.subsample), units)
    terms = (target.gradient, diagonal(target.split_curvature))
    drawn = method.sampler(rows, margins, round_, *terms, key, settings.subsample)
    return jnp.where(rows.weight > 0, jnp.where(drawn >= 0, drawn, jnp.nan), 0)


def _with_equivalent_minimum(problem: Problem, settings: Settings, target: Target) -> Target:
    """Sigrist's leaf minimum: so many rows' worth of the mean curvature."""
    rows, curvature = problem.rows, problem.weighted(diagonal(target.split_curvature))
    per_row = problem.total(curvature)[0] * (rows.row_weight / rows.total_weight)
    # Exactly that many equal rows must be enough, however the mean was rounded.
    least = settings.min_equivalent_samples * per_row * (1 - 1e-5)
    return target._replace(penalties=target.penalties._replace(min_curvature=least))


def step(
    method: Method, settings: Settings, bins: Bins, rows: Rows, state: State
) -> tuple[State, Round]:
    """Update the loss's parameters, then add a round of trees."""
    settings, key = settings.at(state.round), fold_in(settings.random_state, state.round)
    margins = state.position.ahead(settings.momentum)
    params, memory, optimiser_state = state.params, state.memory[0], state.memory[1:]
    if method.params_rule is not None:
        before = method.problem(rows, params)
        params, optimiser_state = method.params_rule(before, margins, optimiser_state)
    problem = method.problem(rows, params)

    target = method.update.target(problem, settings, memory, margins, state.round)
    if method.has_equivalent_minimum:
        target = _with_equivalent_minimum(problem, settings, target)
    sample = _sample(method, settings, rows, key, target, margins, state.round)
    targets = by_tree(problem, target, method.shares_trees)
    grown = grow_round(method, settings, bins, sample, key, targets)

    keywords = {}
    if method.solver is not None:
        sampled = rows._replace(weight=rows.weight.astype(rows.dtype) * sample.astype(rows.dtype))
        keywords = row_keywords(sampled, margins, state.round, method.solver.n_rows)
    steps, gradients = leaf_steps(method, problem, sample, keywords, grown, targets)
    is_finite = jnp.isfinite(gradients).all() & jnp.isfinite(steps).all()
    # A round that fails leaves the margins as they were, for the diagnosis.
    steps = jnp.where(is_finite, steps, 0)
    has_drifted = bool(params.size) or state.position.velocity is not None
    proposal = Proposal(
        problem, margins, sample, grown.leaves, steps, gradients, target.penalties, has_drifted
    )
    values, total_loss, memory, notes = method.update.settle(proposal, settings, target.memory)

    is_finite &= jnp.isfinite(values).all() & jnp.isfinite(params).all()
    loss = jnp.where(is_finite, total_loss / rows.loss_divisor, jnp.nan)
    position = state.position.after(settings.momentum, values, grown.leaves)
    made = Round(*grown[:2], values, settings.momentum, params, loss, target.notes | notes)
    memories = (memory, *optimiser_state)
    return State(state.round + 1, state.intercept, position, params, memories), made
