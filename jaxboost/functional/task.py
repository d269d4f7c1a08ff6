"""A checked and binned problem, as a pytree."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxboost.boosting import start
from jaxboost.boosting.inputs import ROW_DATA, training_set
from jaxboost.boosting.job import checked_params, make_job, objective_for
from jaxboost.boosting.method import Method
from jaxboost.boosting.params import COLSAMPLE, PLAIN_SETTINGS, Settings, check_value, settings_of
from jaxboost.boosting.setup import set_up
from jaxboost.data.arrays import as_weights
from jaxboost.data.bins import Bins
from jaxboost.data.on_device import DeviceCuts, for_device
from jaxboost.objectives.bound import Margins, Params, Rows
from jaxboost.objectives.names import suggestion
from jaxboost.objectives.objective import SAMPLE_WEIGHT

_PACES = ("learning_rate", "momentum")
_REPLACEABLE = (*_PACES, "random_state", *COLSAMPLE, *PLAIN_SETTINGS)


def static() -> Any:
    return dataclasses.field(metadata={"static": True})


def as_margins(name: str, values: Any, shape: tuple[int, int], n_padded: int) -> Margins:
    """From one entry per row, as users hold margins, to the padded array of `(outputs, rows)`."""
    n_outputs, n_rows = shape
    if np.shape(values) != ((n_rows,) if n_outputs == 1 else (n_rows, n_outputs)):
        raise ValueError(
            f"{name} has shape {np.shape(values)}, but there are {n_rows} rows and {n_outputs} "
            "outputs"
        )
    return jnp.pad(jnp.asarray(values).reshape(n_rows, -1).T, ((0, 0), (0, n_padded - n_rows)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Task:
    """Data, a loss and parameters, as `prepare` makes them. Its arrays can be traced."""

    settings: Settings
    bins: Bins
    cuts: DeviceCuts | None  # None if JAX's floats cannot stand for the features
    rows: Rows
    offset: Margins | None
    start: Float[Array, "*guesses outputs"]  # the intercept, or where to search for it
    params: Params
    optimiser_state: tuple[Array, ...]
    method: Method = static()
    n_rows: int = static()
    n_rounds: int = static()
    has_momentum: bool = static()
    scale_pos_weight: float = static()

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
        """The task with other numbers, which may be traced. Traced ones cannot be checked.

        Args:
            sample_weight: A weight per row. The cuts stay as they are.
            base_margin: An offset per row and output.
            hyper: Some of the objective's `hyper` entries.
            **params: The rate or momentum, as a number or one per round; penalties; sampling
                rates; `random_state`.
        """
        rows, offset, settings = self.rows, self.offset, self.settings
        for name, value in params.items():
            settings = self._with_setting(settings, name, value)
        for name, value in (hyper or {}).items():
            if name not in rows.hyper or np.shape(value) != rows.hyper[name].shape:
                raise ValueError(f"the objective has no hyper[{name!r}] of shape {np.shape(value)}")
            rows = rows._replace(hyper={**rows.hyper, name: jnp.asarray(value, rows.dtype)})
        if sample_weight is not None:
            rows = self._weighted(rows, sample_weight)
        if base_margin is not None:
            shape = (self.start.shape[-1], self.n_rows)
            offset = as_margins("base_margin", base_margin, shape, len(rows.y)).astype(rows.dtype)
        return dataclasses.replace(self, settings=settings, rows=rows, offset=offset)

    def _with_setting(self, settings: Settings, name: str, value: Any) -> Settings:
        if name not in _REPLACEABLE:
            raise TypeError(
                f"{name!r} can be set only in prepare; {suggestion(name, _REPLACEABLE)}"
            )
        method, sampler = self.method, self.method.sampler
        is_compiled_in = {
            "momentum": self.has_momentum,
            "min_child_samples": method.counts_rows,
            "min_equivalent_samples": method.has_equivalent_minimum,
            "min_child_weight": not method.has_equivalent_minimum,
            "hessian_floor": getattr(method.update, "has_floor", False),
            "sketch_eps": method.proposal is not None,
            "subsample": sampler != "goss",
            **dict.fromkeys(("top_rate", "other_rate"), sampler == "goss"),
            **dict.fromkeys(("rate_drop", "skip_drop", "one_drop"), method.dart_rounds is not None),
        }
        if not is_compiled_in.get(name, True):
            raise ValueError(f"{name} has no effect, as the task was prepared without it")
        if np.shape(value) not in ((), (self.n_rounds,) * (name in _PACES)):
            raise ValueError(f"{name} cannot have shape {np.shape(value)}")
        if np.ndim(value) == 0 and not isinstance(value, jax.core.Tracer):
            check_value(name, value)
        if name in COLSAMPLE:
            shares = settings.colsample.at[COLSAMPLE.index(name)].set(jnp.float32(value))
            return settings._replace(colsample=shares)
        return settings._replace(**{name: jnp.asarray(value, getattr(settings, name).dtype)})

    def _weighted(self, rows: Rows, given: Any) -> Rows:
        if not isinstance(given, jax.core.Tracer):
            given = as_weights(given, self.n_rows)
        weight = as_margins(SAMPLE_WEIGHT, given, (1, self.n_rows), len(rows.y))[0]
        weight = weight.astype(rows.dtype)
        if self.scale_pos_weight != 1:
            weight = jnp.where(rows.y == 1, self.scale_pos_weight * weight, weight)
        if rows.groups is not None:
            if SAMPLE_WEIGHT not in rows.extras:
                raise ValueError("a loss that couples rows needs a `sample_weight` argument")
            return rows._replace(extras={**rows.extras, SAMPLE_WEIGHT: weight})
        total = self.method.problem(rows, self.params).total(weight)[0]
        mean = total / jnp.count_nonzero(weight).astype(total.dtype)
        return rows._replace(weight=weight, total_weight=total, row_weight=jnp.minimum(mean, 1))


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
    setup, n_outputs, n_rounds = set_up(job), job.objective.n_outputs, parsed.n_estimators
    method, first = setup.program.method, setup.first
    intercept = first.intercept
    if parsed.base_score is None:
        found = start.find_intercept(method.problem(setup.rows, first.params[0]), data, n_outputs)
        if found.is_minimum:
            # The others are for weights or offsets that put the minimum outside the domain.
            intercept = np.stack([intercept, np.zeros_like(intercept), np.ones_like(intercept)])
    zeros = np.zeros(n_outputs, job.dtype)
    is_plain = not (data.schema.categories or data.schema.times or data.bins.is_sparse)
    traced = (
        settings_of(parsed, job.dtype, range(max(n_rounds, 1)), max(n_rounds, 1)),
        data.bins,
        for_device(data.cuts, data.schema, job.dtype) if is_plain else None,
        setup.rows,
        None if data.base_margin is None else start.constant_margins(zeros, data),
        intercept,
        first.params[0],
        first.memory[1:],
    )
    fixed = (method, len(data), n_rounds, parsed.momentum != 0, float(parsed.scale_pos_weight))
    fields: Any = (*jax.device_put(traced), *fixed)
    return Task(*fields)
