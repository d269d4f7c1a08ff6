"""`num_parallel_tree`: a round that adds the mean of several fits, as a random forest does."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxboost.boosting.draws import PARALLEL, fold_in
from jaxboost.boosting.parts import Fitted, Key, ManyMargins, Step, Trees, Values
from jaxboost.boosting.task import Task


class Attempt(NamedTuple):
    """A learner that was fitted to one sample, and the step that was chosen for it."""

    fitted: Fitted
    step: Step
    update_state: PyTree


class _Forest(NamedTuple):
    """Several fits as one `Fitted`. Keeping every row's leaf in each would take too much memory."""

    task: Task
    trees: Trees | None
    values: Values
    is_finite: Bool[Array, ""]

    def add_to(self, margins: ManyMargins, values: Values) -> ManyMargins:
        task = self.task
        return task.algorithm.learner.add_to(
            task.loss.kernels, task.features.columns, self.trees, margins, values
        )


def averaged(fit_once: Callable[[Key], Attempt], key: Key, task: Task) -> Attempt:
    """Fit `n_parallel` times, each with its own key, and take the mean of the steps."""
    n_fits = task.algorithm.n_parallel
    if n_fits == 1:
        return fit_once(key)

    def fit_and_keep(key: Key) -> PyTree:
        fitted, step, update_state = fit_once(key)
        return fitted.trees, step.values, fitted.is_finite, dict(step.info), update_state

    keys = fold_in(key, PARALLEL, jnp.arange(n_fits))
    trees, values, is_finite, infos, update_states = lax.map(fit_and_keep, keys)
    trees, values = jax.tree.map(_merge_leading_axes, (trees, values))
    last_info, last_state = jax.tree.map(lambda stacked: stacked[-1], (infos, update_states))
    mean = values / n_fits
    return Attempt(_Forest(task, trees, mean, is_finite.all()), Step(mean, last_info), last_state)


def _merge_leading_axes(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])
