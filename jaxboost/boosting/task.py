"""What a round works on: the `Task`, which never changes, and the `State`, which it advances."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32, PyTree

from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.loss import BoundLoss, PerOutput
from jaxboost.boosting.loss_params import OptimiserState, ParamsRule
from jaxboost.boosting.parts import (
    Combiner,
    FeatureColumns,
    Features,
    HeldOut,
    Learner,
    Round,
    Sampler,
    UpdateRule,
)
from jaxboost.boosting.records import pytree, static
from jaxboost.objectives.bound import LossParams, Margins


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """The parts of a round. Compiled code is kept for each different one."""

    update: UpdateRule
    sampler: Sampler
    learner: Learner
    combiner: Combiner
    params_rule: ParamsRule
    n_parallel: int = 1  # fits that are averaged in each round


@pytree
class Task:
    """Everything that a round needs and does not change."""

    features: Features
    loss: BoundLoss
    hyperparams: Hyperparams
    algorithm: Algorithm = static()


class State(NamedTuple):
    """A fit between two rounds.

    Attributes:
        round: How many rounds are done.
        intercept: The constant that the fit began from.
        margins: The model's output for each training row, of shape `(outputs, rows)`.
        params: The loss's own parameters.
        optimiser: The state of the optimiser that trains them.
        update: The update rule's state.
        learner: The learner's, such as a linear model's coefficients.
        combiner: The combiner's, such as momentum's velocity.
    """

    round: Int32[Array, ""]
    intercept: PerOutput
    margins: Margins
    params: LossParams
    optimiser: OptimiserState
    update: PyTree
    learner: PyTree
    combiner: PyTree


def init(
    task: Task,
    intercept: PerOutput,
    margins: Margins,
    velocity: Margins | None,
    optimiser_state: OptimiserState,
    update_state: PyTree,
) -> State:
    """Make the state before a fit's first round."""
    algorithm = task.algorithm
    return State(
        round=jnp.asarray(task.hyperparams.round),
        intercept=intercept,
        margins=margins,
        params=task.loss.params,
        optimiser=optimiser_state,
        update=update_state,
        learner=algorithm.learner.init(task.features, margins),
        combiner=algorithm.combiner.init(task.features, margins, velocity),
    )


def follow(
    task: Task, columns: FeatureColumns, held_out: HeldOut, added: Round, state: State
) -> HeldOut:
    """Move other rows as a round moved the training rows. The state is that after the round."""
    algorithm = task.algorithm
    kernels = task.loss.kernels

    def add_round(margins: PyTree) -> PyTree:
        return algorithm.learner.add_to(kernels, columns, added.trees, margins, added.values)

    return algorithm.combiner.follow(
        kernels, columns, held_out, add_round, added.rescaling, state.combiner
    )
