"""The state before the first round, one round, and a whole fit."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxboost.boosting import step as core
from jaxboost.boosting.growth import GROWN, monotony_of
from jaxboost.boosting.position import Position
from jaxboost.boosting.step import Round, State, first_past
from jaxboost.functional.ensemble import Ensemble
from jaxboost.functional.intercept import best_constant
from jaxboost.functional.task import Task
from jaxboost.native.xla import protected_jit


@protected_jit
def init(task: Task) -> State:
    """The state before the first round. Its intercept is NaN if the loss has no minimum."""
    problem, intercept = task.method.problem(task.rows, task.params), task.start
    zeros = jnp.zeros((intercept.shape[-1], task.bins.n_rows), intercept.dtype)
    offset = zeros if task.offset is None else task.offset
    if intercept.ndim == 2:
        intercept = best_constant(problem, offset, task.start)
    margins = offset + intercept[:, None]
    memory = (task.method.update.init(problem, margins), *task.optimiser_state)
    position = Position(margins, zeros if task.has_momentum else None)
    return State(
        jnp.int32(0),
        intercept,
        position,
        task.params,
        memory,
        first_past(task.method, task.bins, margins),
    )


@protected_jit
def step(task: Task, state: State) -> tuple[State, Round]:
    """Add one round. Gives the next state, and the round's trees, values and mean `loss`."""
    return core.step(task.method, task.settings, task.bins, task.rows, state)


def collect(task: Task, state: State, rounds: Any) -> Ensemble:
    """The ensemble of some rounds, which are stacked as `lax.scan` stacks them."""
    values = rounds.values if state.past is None else state.past.values[: len(rounds.loss)]
    # Nothing can be raised here, so a fit that has failed must not predict numbers.
    values = jnp.where(jnp.isfinite(rounds.loss)[:, None, None], values, jnp.nan)
    return Ensemble(
        intercept=state.intercept,
        trees=rounds.trees,
        covers=rounds.covers,
        values=values,
        momentum=rounds.momentum if task.has_momentum else None,
        params=jnp.concatenate([task.params[None], rounds.params]),
        losses=rounds.loss,
        cuts=task.cuts,
        method=task.method,
        needs_base_margin=task.offset is not None,
    )


def constrain(task: Task, ensemble: Ensemble) -> Ensemble:
    """The ensemble with values of your own clipped to obey the task's monotone constraints."""
    method = task.method
    if not method.constraints.is_monotone:
        return ensemble
    values = jax.vmap(lambda values, *trees: monotony_of(method, task.bins, *trees)(values))
    return ensemble.replace(values=values(ensemble.values, ensemble.trees.splits, ensemble.covers))


@protected_jit
def fit(task: Task) -> Ensemble:
    """Run `n_estimators` rounds."""

    # The backward pass keeps the margins and the trees, and works out the rest again.
    @functools.partial(
        jax.checkpoint,
        policy=jax.checkpoint_policies.save_only_these_names(GROWN),
        prevent_cse=False,
    )
    def advance(state: State, _: None) -> tuple[State, Round]:
        return step(task, state)

    return collect(task, *lax.scan(advance, init(task), length=task.n_rounds))
