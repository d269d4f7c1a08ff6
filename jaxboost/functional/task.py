"""A checked and binned problem, as a pytree."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxboost.boosting import task as core
from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.loss_params import OptimiserState
from jaxboost.boosting.records import pytree, static
from jaxboost.data.arrays import as_weights
from jaxboost.data.on_device import DeviceCuts, for_device
from jaxboost.objectives.bound import Margins, Rows
from jaxboost.objectives.names import suggestion
from jaxboost.objectives.objective import SAMPLE_WEIGHT
from jaxboost.training import prepare as training
from jaxboost.training import start
from jaxboost.training.algorithm import Layout
from jaxboost.training.inputs import ROW_DATA, training_set
from jaxboost.training.job import checked_params, make_job, objective_for
from jaxboost.training.params import SPECS, TRACED, Params
from jaxboost.training.schedules import SCHEDULED, hyperparams_of
from jaxboost.training.validation import check_value, without_effect

_REPLACEABLE = tuple(name for name in TRACED if name != "max_depth")  # which sizes the arrays


def as_margins(name: str, values: ArrayLike, shape: tuple[int, int], n_padded: int) -> Margins:
    """Go from an entry per row, as users hold margins, to a padded array of `(outputs, rows)`."""
    n_outputs, n_rows = shape
    if np.shape(values) != ((n_rows,) if n_outputs == 1 else (n_rows, n_outputs)):
        raise ValueError(
            f"{name} has shape {np.shape(values)}, but there are {n_rows} rows and {n_outputs} "
            "outputs"
        )
    return jnp.pad(jnp.asarray(values).reshape(n_rows, -1).T, ((0, 0), (0, n_padded - n_rows)))


@pytree
class Task(core.Task):
    """Data, a loss and parameters, as `prepare` makes them. Its arrays can be traced."""

    cuts: DeviceCuts | None  # None if JAX's floats cannot stand for the features
    offset: Margins | None
    start: Float[Array, "*guesses outputs"]  # the intercept, or where to search for it
    optimiser_state: OptimiserState
    layout: Layout = static()
    n_rows: int = static()
    n_rounds: int = static()
    has_momentum: bool = static()
    scale_pos_weight: float = static()
    unread: frozenset[str] = static()  # the parameters that would have no effect

    def __repr__(self) -> str:
        return f"Task({self.n_rows} rows, {self.n_rounds} rounds)"

    def replace(
        self,
        *,
        sample_weight: ArrayLike | None = None,
        base_margin: ArrayLike | None = None,
        hyper: Mapping[str, ArrayLike] | None = None,
        **params: ArrayLike,
    ) -> "Task":
        """Give the task other numbers, which may be traced. Traced ones cannot be checked.

        Args:
            sample_weight: A weight per row. The cuts stay as they are.
            base_margin: An offset per row and output.
            hyper: Some of the objective's `hyper` entries.
            **params: The rate or momentum, as a number or one per round; penalties; sampling
                rates; `random_state`.
        """
        rows = self.loss.rows
        offset = self.offset
        hyperparams = self.hyperparams
        for name, value in params.items():
            hyperparams = self._with_param(hyperparams, name, value)
        for name, value in (hyper or {}).items():
            if name not in rows.hyper or np.shape(value) != rows.hyper[name].shape:
                raise ValueError(f"the objective has no hyper[{name!r}] of shape {np.shape(value)}")
            rows = rows._replace(hyper={**rows.hyper, name: jnp.asarray(value, rows.dtype)})
        if sample_weight is not None:
            rows = self._weighted(rows, sample_weight)
        if base_margin is not None:
            shape = (self.start.shape[-1], self.n_rows)
            offset = as_margins("base_margin", base_margin, shape, len(rows.y)).astype(rows.dtype)
        loss = self.loss.with_rows(rows)
        return dataclasses.replace(self, hyperparams=hyperparams, loss=loss, offset=offset)

    def _with_param(self, hyperparams: Hyperparams, name: str, value: ArrayLike) -> Hyperparams:
        if name not in _REPLACEABLE:
            raise TypeError(
                f"{name!r} can be set only in prepare; {suggestion(name, _REPLACEABLE)}"
            )
        if name in self.unread:
            raise ValueError(f"{name} has no effect, as the task was prepared without it")
        if np.shape(value) not in ((), (self.n_rounds,) if name in SCHEDULED else ()):
            raise ValueError(f"{name} cannot have shape {np.shape(value)}")
        if np.ndim(value) == 0 and not isinstance(value, jax.core.Tracer):
            check_value(name, value)
        return hyperparams._replace(**{name: jnp.asarray(value, getattr(hyperparams, name).dtype)})

    def _weighted(self, rows: Rows, sample_weight: ArrayLike) -> Rows:
        if not isinstance(sample_weight, jax.core.Tracer):
            sample_weight = as_weights(sample_weight, self.n_rows)
        weight = as_margins(SAMPLE_WEIGHT, sample_weight, (1, self.n_rows), len(rows.y))[0]
        weight = weight.astype(rows.dtype)
        if self.scale_pos_weight != 1:
            weight = jnp.where(rows.y == 1, self.scale_pos_weight * weight, weight)
        if rows.groups is not None:
            if SAMPLE_WEIGHT not in rows.extras:
                raise ValueError("a loss that couples rows needs a `sample_weight` argument")
            return rows._replace(extras={**rows.extras, SAMPLE_WEIGHT: weight})
        total = self.loss.sum(weight)
        mean = total / jnp.count_nonzero(weight).astype(total.dtype)
        return rows._replace(weight=weight, total_weight=total, row_weight=jnp.minimum(mean, 1))


def _unread(params: Params) -> frozenset[str]:
    switched_off = [
        name
        for name, spec in SPECS.items()
        if spec.is_switched_on and not spec.is_switched_on(getattr(params, name))
    ]
    return frozenset([*without_effect(params), *switched_off])


def prepare(objective: Any, X: Any, y: ArrayLike | None = None, **params: Any) -> Task:
    """Check and bin the data, and freeze the loss. Call this outside `jit`.

    The arguments are those of `train`, without evaluation, callbacks and `init_model`.
    """
    parsed = checked_params(params, ROW_DATA)
    data = training_set(X, y, params)
    if parsed.booster == "gblinear" or parsed.tree_method == "exact":
        raise ValueError(
            "jb.functional grows trees on bins; use train for gblinear or exact search"
        )
    job = make_job(objective_for(objective, params, data), parsed, data)
    if job.dtype == np.float64 and not jax.enable_x64.value:
        raise ValueError("float32 would blur the labels, extras or offsets; turn on JAX's x64 mode")
    prepared = training.prepare(job, shares_depths=False)
    loss, n_outputs = prepared.task.loss, job.objective.n_outputs
    intercept = prepared.first.intercept
    if parsed.base_score is None and start.find_intercept(loss, data, n_outputs).is_minimum:
        # The others are for weights or offsets that put the minimum outside the domain.
        intercept = np.stack([intercept, np.zeros_like(intercept), np.ones_like(intercept)])
    offset = None
    if data.base_margin is not None:
        offset = start.constant_margins(np.zeros(n_outputs, job.dtype), data)
    is_plain = not (data.schema.categories or data.schema.times or data.bins.is_sparse)
    room = max(parsed.n_estimators, 1)
    task = Task(
        features=data.bins,
        loss=loss,
        hyperparams=hyperparams_of(parsed, job.dtype, range(room), room),
        algorithm=prepared.task.algorithm,
        cuts=for_device(data.cuts, data.schema, job.dtype) if is_plain else None,
        offset=None if offset is None else jnp.asarray(offset),
        start=jnp.asarray(intercept),
        optimiser_state=prepared.optimiser_state,
        layout=prepared.layout,
        n_rows=len(data),
        n_rounds=parsed.n_estimators,
        has_momentum=parsed.momentum != 0,
        scale_pos_weight=float(parsed.scale_pos_weight),
        unread=_unread(parsed),
    )
    return jax.device_put(task)
