"""The pure core of boosting: one round."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting import linear
from jaxboost.boosting.growth import Grown, by_tree, grow_round, leaf_steps, monotony_of
from jaxboost.boosting.leaves import Proposal, Sample, Values
from jaxboost.boosting.method import Method
from jaxboost.boosting.params import Settings
from jaxboost.boosting.parts import row_keywords
from jaxboost.boosting.position import (
    Dropout,
    Past,
    Position,
    draw_dropout,
    dropped_margins,
    with_round,
)
from jaxboost.boosting.problem import Margins, Problem, diagonal
from jaxboost.boosting.row_samplers import SAMPLERS
from jaxboost.boosting.sampling import PARALLEL, Key, fold_in
from jaxboost.boosting.tangents import held_fixed
from jaxboost.boosting.updates import Memory, Notes, Outcome, Target
from jaxboost.objectives.bound import Params, Rows
from jaxboost.trees.structure import Structure, split_table_width


class State(NamedTuple):
    round: Int32[Array, ""]
    intercept: Float[Array, " outputs"]
    position: Position
    params: Params
    memory: tuple[Array, ...]  # the update's, then the leaves of the optimiser's state
    past: Any = None  # dart's `Past`, or gblinear's weights


class Round(NamedTuple):
    """What one round made. `trees` and `covers` have a leading axis of trees."""

    trees: Structure | None
    covers: Float[Array, "trees nodes"] | None
    values: Values  # or, with no trees, the changes of the weights
    momentum: Float[Array, ""]
    dropout: Dropout | None
    params: Params
    loss: Float[Array, ""]  # NaN if a loss, derivative or leaf value was not finite
    notes: Notes


class _Scene(NamedTuple):
    """What a round's trees are fitted in."""

    method: Method
    settings: Settings
    bins: Any
    problem: Problem
    margins: Margins
    round: Int32[Array, ""]
    has_drifted: bool  # whether the loss there differs from that at the end of the last round


def _sample(scene: _Scene, key: Key, target: Target) -> Sample:
    sampler, rows = scene.method.sampler, scene.problem.rows
    terms = (target.gradient, diagonal(target.split_curvature))
    if isinstance(sampler, str):
        drawn = SAMPLERS[sampler](*held_fixed((scene.problem, scene.settings, key, *terms)))
    else:
        drawn = sampler(rows, scene.margins, scene.round, *terms, key, scene.settings.subsample)
        drawn = jnp.where(drawn >= 0, drawn, jnp.nan)
    return jnp.where(rows.weight > 0, drawn, jnp.zeros_like(drawn))


def _target(scene: _Scene, memory: Memory) -> Target:
    method, settings, _, problem, margins, round_, _ = scene
    target, rows = method.update.target(problem, settings, memory, margins, round_), problem.rows
    if not method.has_equivalent_minimum:
        return target
    # Sigrist's leaf minimum: so many rows' worth of the mean curvature. Exactly that many equal
    # rows must be enough, however the mean was rounded.
    total = problem.total(problem.weighted(diagonal(target.split_curvature)))[0]
    least = (
        settings.min_equivalent_samples * (1 - 1e-5) * total * (rows.row_weight / rows.total_weight)
    )
    return target._replace(penalties=target.penalties._replace(min_curvature=least))


def _fit_trees(scene: _Scene, key: Key, target: Target) -> tuple[Grown, Outcome, Bool[Array, ""]]:
    """A tree for each output, or one for all; and whether their sums and steps were finite."""
    method, settings, bins, problem, margins, round_, has_drifted = scene
    sample, targets = _sample(scene, key, target), by_tree(problem, target, method.shares_trees)
    grown, rows, keywords = (
        grow_round(method, settings, bins, sample, key, targets),
        problem.rows,
        {},
    )
    if method.solver is not None:
        sampled = rows._replace(weight=rows.weight.astype(rows.dtype) * sample.astype(rows.dtype))
        keywords = row_keywords(sampled, margins, round_, method.solver.n_rows)
    steps, gradients = leaf_steps(method, problem, sample, keywords, grown, targets)
    is_finite, monotony = jnp.isfinite(gradients).all() & jnp.isfinite(steps).all(), None
    if method.constraints.is_monotone:
        monotony = monotony_of(method, bins, grown.trees.splits, grown.covers)
        monotony = monotony._replace(
            is_obeyed=target.leaf_curvature is None and method.solver is None
        )
    # A round that fails leaves the margins as they were, for the diagnosis.
    found = (grown.leaves, jnp.where(is_finite, steps, 0), gradients, target.penalties)
    proposal = Proposal(problem, margins, sample, *found, has_drifted, monotony)
    return grown, method.update.settle(proposal, settings, target.memory), is_finite


def _fit_forest(scene: _Scene, key: Key, target: Target) -> tuple[Grown, Outcome, Bool[Array, ""]]:
    """The mean of several such fits, each to its own sample."""

    def fit(own_key: Key) -> Any:
        grown, *others = _fit_trees(scene, own_key, target)
        return grown._replace(leaves=None), *others  # type: ignore[arg-type]

    count = scene.method.n_parallel
    grown, outcome, is_finite = lax.map(fit, fold_in(key, PARALLEL, jnp.arange(count)))
    grown, values = jax.tree.map(
        lambda own: own.reshape(-1, *own.shape[2:]), (grown, outcome.values)
    )
    last = jax.tree.map(lambda own: own[-1], outcome)
    return grown, last._replace(values=values / count), is_finite.all()


def _add_trees(scene: _Scene, key: Key, state: State) -> tuple[State, Round]:
    (method, settings, bins, problem), past, dropout = scene[:4], state.past, None
    position = state.position.coasted(settings.momentum)
    if past is not None:
        dropout = draw_dropout(past, settings, key, method.normalize_type == "forest")
        dropped = dropped_margins(method.kernels, bins.columns, past, dropout, scene.margins)
        position = Position(scene.margins - (1 - dropout.kept_share) * dropped, None)
        scene = scene._replace(margins=scene.margins - dropped)
    target = _target(scene, state.memory[0])
    grown, outcome, is_finite = (_fit_trees if method.n_parallel == 1 else _fit_forest)(
        scene, key, target
    )
    values, total_loss = outcome[:2]
    if dropout is not None:
        values = values * dropout.new_share
        past = with_round(past, dropout, grown.trees.splits, values)
    if method.n_parallel == 1:
        position = position.stepped(values, grown.leaves)
    else:
        position = position.through(method.kernels, bins.columns, grown.trees.splits, values)
    if dropout is not None or method.n_parallel > 1:
        total_loss = problem.total(problem.losses(position.margins))[0]
    loss, notes = (
        jnp.where(is_finite, total_loss / problem.rows.loss_divisor, jnp.nan),
        target.notes | outcome.notes,
    )
    made = Round(*grown[:2], values, settings.momentum, dropout, state.params, loss, notes)
    return state._replace(
        position=position, memory=(outcome.memory, *state.memory[1:]), past=past
    ), made


def _add_weights(scene: _Scene, state: State) -> tuple[State, Round]:
    method, settings, numbers, problem, margins = scene[:5]
    target, is_checked = _target(scene, state.memory[0]), method.update.checks_steps
    change = linear.sweep(problem, settings, numbers.columns, target, state.past, is_checked)
    is_finite, share = jnp.isfinite(change).all(), jnp.ones((), margins.dtype)
    change = jnp.where(is_finite, change, 0)
    shift = linear.shift_of(numbers.columns, change)
    if is_checked:
        share = linear.harmless_share(problem, settings, margins, shift, state.past, change)
    margins, change = margins + share * shift, share * change
    memory = (method.update.remember(target.memory, share, settings), *state.memory[1:])
    loss = jnp.where(is_finite, problem.mean_loss(margins), jnp.nan)
    made = Round(None, None, change, settings.momentum, None, state.params, loss, target.notes)
    return state._replace(
        position=Position(margins, None), memory=memory, past=state.past + change
    ), made


def step(
    method: Method, settings: Settings, bins: Any, rows: Rows, state: State
) -> tuple[State, Round]:
    """Update the loss's parameters, then add a round of trees, or of linear weights."""
    settings, key = settings.at(state.round), fold_in(settings.random_state, state.round)
    margins = state.position.ahead(settings.momentum)
    if method.params_rule is not None:
        before = method.problem(rows, state.params)
        params, optimiser_state = method.params_rule(before, margins, state.memory[1:])
        state = state._replace(params=params, memory=(state.memory[0], *optimiser_state))
    is_plain = state.position.velocity is None and state.past is None and method.n_parallel == 1
    has_drifted = bool(state.params.size) or not is_plain
    scene = _Scene(
        method,
        settings,
        bins,
        method.problem(rows, state.params),
        margins,
        state.round,
        has_drifted,
    )
    state, made = _add_weights(scene, state) if method.is_linear else _add_trees(scene, key, state)
    is_finite = jnp.isfinite(made.values).all() & jnp.isfinite(state.params).all()
    return state._replace(round=state.round + 1), made._replace(
        loss=jnp.where(is_finite, made.loss, jnp.nan)
    )


def follow(
    kernels: Any, columns: Any, position: Position, made: Round, past: Past | None
) -> Position:
    """Move other rows as a round moved the training rows. `past` is as that round left it."""
    if made.trees is None:
        return Position(position.margins + linear.shift_of(columns, made.values), None)
    if past is not None and made.dropout is not None:
        dropped = dropped_margins(kernels, columns, past, made.dropout, position.margins)
        position = Position(position.margins - (1 / made.dropout.kept_share - 1) * dropped, None)
    return position.coasted(made.momentum).through(kernels, columns, made.trees.splits, made.values)


def first_past(method: Method, bins: Any, like: Margins, weights: Any = None) -> Any:
    """`weights` are those of an earlier linear model."""
    if method.is_linear:
        return (
            jnp.zeros((len(like), len(bins.columns) + 1), like.dtype)
            if weights is None
            else weights
        )
    if method.dart_rounds is None:
        return None
    n_trees, n_nodes = (
        method.n_parallel * (1 if method.shares_trees else len(like)),
        method.n_nodes(bins.n_rows),
    )
    routes = jnp.zeros((method.dart_rounds, n_trees, n_nodes, split_table_width(bins)), jnp.int32)
    values = jnp.zeros((method.dart_rounds, method.n_parallel * len(like), n_nodes), like.dtype)
    return Past(routes, values, jnp.int32(0))
