"""The state before the first round, one round, and a whole fit."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxboost.boosting import step as core_step
from jaxboost.boosting import task as core_task
from jaxboost.boosting.combiners import PastRounds
from jaxboost.boosting.parts import Round, Trees, Values
from jaxboost.boosting.task import State
from jaxboost.boosting.tree_learner import GROWN
from jaxboost.functional.ensemble import Ensemble
from jaxboost.functional.intercept import best_constant
from jaxboost.functional.task import Task
from jaxboost.native.xla import protected_jit


@protected_jit
def init(task: Task) -> State:
    """Make the state before the first round. Its intercept is NaN if the loss has no minimum."""
    intercept = task.start
    offset = task.offset
    if offset is None:
        offset = jnp.zeros((intercept.shape[-1], task.features.n_rows), intercept.dtype)
    if intercept.ndim == 2:
        intercept = best_constant(task.loss, offset, task.start)
    margins = offset + intercept[:, None]
    update_state = task.algorithm.update.init(task.loss, margins)
    return core_task.init(task, intercept, margins, None, task.optimiser_state, update_state)


@protected_jit
def step(task: Task, state: State) -> tuple[State, Round]:
    """Add one round. Gives the next state, and the round's trees, values and mean `loss`."""
    return core_step.step(task, state)


def collect(task: Task, state: State, rounds: Round) -> Ensemble:
    """Make the ensemble of some rounds, which are stacked as `lax.scan` stacks them."""
    assert rounds.trees is not None
    values = rounds.values
    if isinstance(state.combiner, PastRounds):  # dart has rescaled them since
        values = state.combiner.values[: len(rounds.loss)]
    # Nothing can be raised here, so a fit that has failed must not predict numbers.
    values = jnp.where(jnp.isfinite(rounds.loss)[:, None, None], values, jnp.nan)
    return Ensemble(
        intercept=state.intercept,
        trees=rounds.trees.structure,
        covers=rounds.trees.covers,
        values=values,
        momentum=rounds.rescaling.momentum if task.has_momentum else None,
        params=jnp.concatenate([task.loss.params[None], rounds.params]),
        losses=rounds.loss,
        cuts=task.cuts,
        kernels=task.loss.kernels,
        layout=task.layout,
        needs_base_margin=task.offset is not None,
    )


def constrain(task: Task, ensemble: Ensemble) -> Ensemble:
    """Clip leaf values of your own, so that they obey the task's monotone constraints."""

    def project(trees: Trees, values: Values) -> Values:
        projection = task.algorithm.learner.projection(task.features, trees)  # type: ignore[attr-defined]
        return values if projection is None else projection(values)

    trees = Trees(ensemble.trees, ensemble.covers)
    return ensemble.replace(values=jax.vmap(project)(trees, ensemble.values))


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
