"""Any loss as a safeguarded custom objective for XGBoost or LightGBM."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxboost.boosting import start
from jaxboost.boosting.compilation import run_compiled
from jaxboost.boosting.diagnosis import explain_failure
from jaxboost.boosting.loss_params import params_rule
from jaxboost.boosting.problem import Margins, Problem, diagonal
from jaxboost.boosting.trust_memory import RADIUS
from jaxboost.boosting.trust_region import TrustRegion
from jaxboost.data import arrays
from jaxboost.data.targets import Targets
from jaxboost.model.link import FrozenLink, link_of
from jaxboost.objectives.bound import Params, Rows, precision_for
from jaxboost.objectives.names import resolve_objective
from jaxboost.objectives.objective import Objective, RowFunction
from jaxboost.objectives.parameters import unflatten
from jaxboost.tools.binding import bind

_TOLERATED_CURVATURE = 2.0  # how far a smooth loss may exceed its model before the radius shrinks


def _next_round(
    static: tuple[Any, ...],
    rows: Rows,
    params: Params,
    memory: tuple[Any, ...],
    last: Margins,
    margins: Margins,
) -> tuple[Any, ...]:
    """The other library fixes the leaves, so the radius follows from how the slopes changed."""
    loss, kernels, update, rule = static
    problem, (own, *optimiser_state) = Problem(loss, kernels, rows, params), memory
    if rule is not None:
        params, optimiser_state = rule(problem, margins, tuple(optimiser_state))
        problem = problem._replace(params=params)
    (old_g, old_h), (g, h) = (update.quadratic(problem, at, own) for at in (last, margins))
    step, h = margins - last, diagonal(h)
    found, modelled = problem.total(
        problem.weighted((g - old_g) * step), problem.weighted(diagonal(old_h) * step**2)
    )
    stretch = jnp.where(modelled > 0, modelled / jnp.maximum(found, 0), 1)
    stretch = (
        jnp.sqrt(stretch) if update.is_rough else jnp.minimum(_TOLERATED_CURVATURE * stretch, 1)
    )
    unit = update.scales(problem, own, lambda _: (g, h))[0][:, None]
    unit = jnp.where(unit == 0, 1, unit)
    own = own.at[:, RADIUS].set(update.next_radius(own, stretch))
    return problem.weighted(g / unit), problem.weighted(h / unit), params, (own, *optimiser_state)


class Adapter:
    """A custom objective for `xgboost.train(obj=...)` or `lightgbm.train({"objective": ...})`.

    It gives the gradients and curvatures that `update="auto"` would use, weighted, and divided by
    the penalty unit. Rows must be in the order of the other library's training data.

    Args:
        objective: A loss function, an `Objective` or one of XGBoost's names.
        y: Labels. This and the next four arguments are as for `Dataset`.
        sample_weight: A weight per row.
        extras: Further arrays with one entry per row.
        group: An id per row.
        base_margin: An offset, on top of which `intercept` is fitted.
        **options: `n_outputs`, `inverse_link` or `curvature`, as for `train`.

    Attributes:
        intercept: The best constant margin, from which the other library should start. XGBoost
            drops its `base_score` if it has a `base_margin`, so the adapter then adds the
            intercept itself, in training and in `predict`.
    """

    def __init__(
        self,
        objective: Objective | RowFunction | str,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
        group: Any = None,
        base_margin: ArrayLike | None = None,
        **options: Any,
    ) -> None:
        self._data = data = Targets(
            y, sample_weight=sample_weight, extras=extras, group=group, base_margin=base_margin
        )
        self._objective = objective = resolve_objective(objective, options, data.y)
        self._dtype = precision_for(data)
        with self._precision():
            self._problem = problem = bind(objective, data, self._dtype)
            self._rule, self._first_state = params_rule(objective, data, problem.rows)
            link = link_of(objective, problem.rows)
            self._link = link and FrozenLink(
                link, objective.params, objective.n_outputs, self._dtype
            )
            intercept = start.choose_intercept(problem, data, objective.n_outputs, None)
        self.intercept: Any = intercept.item() if objective.n_outputs == 1 else intercept
        self._params, self._first_margins, self._last, self._round = (
            problem.params,
            np.zeros(0),
            np.zeros(0),
            0,
        )
        self._dropped_intercept: Any = 0.0  # what the other library's margins lack
        self._update = TrustRegion(None)
        self._memory: tuple[Any, ...] = ()

    def _precision(self) -> Any:
        return jax.enable_x64(self._dtype == np.float64)

    def __deepcopy__(self, memo: Any) -> "Adapter":
        # LightGBM copies its parameters, and the copy is the one that would learn `loss_params`.
        return self

    @property
    def loss_params(self) -> Any:
        """The loss's own parameters after the last round."""
        return unflatten(self._objective.params, np.array(self._params))

    def _by_output(self, margins: ArrayLike) -> Float[np.ndarray, "outputs rows"]:
        array = arrays.per_row("the margin", margins, len(np.atleast_1d(margins)))
        return arrays.by_output(array, self._objective.n_outputs, "the margin").astype(self._dtype)

    def __call__(
        self, margins: np.ndarray, training_set: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        n_rows, problem = len(self._data), self._problem
        if len(margins) != n_rows or isinstance(training_set, np.ndarray):
            raise ValueError(
                "an Adapter is for the `train` function of XGBoost or LightGBM, on its own "
                f"{n_rows} rows"
            )
        weight = None if training_set is None else training_set.get_weight()
        if self._data.sample_weight is None and weight is not None and len(weight):
            raise ValueError("the training set has weights, so give them to the Adapter too")
        if self._has_dropped_intercept(training_set):
            self._dropped_intercept = self.intercept
            margins = margins + self.intercept
        else:
            self._dropped_intercept = 0.0
        padded = arrays.for_device(self._by_output(margins).T, len(problem.rows.y), self._dtype).T
        with self._precision():
            if not self._first_margins.size or np.array_equal(padded, self._first_margins):
                self._begin(padded)
            static = (*problem[:2], self._update, self._rule)
            arguments = (problem.rows, self._params, self._memory, self._last, padded)
            *terms, self._params, self._memory = run_compiled(
                _next_round, static, *arguments, size=padded.size
            )
            g, h = (np.asarray(term).T[:n_rows].reshape(np.shape(margins)) for term in terms)
            if not (np.isfinite(g).all() and np.isfinite(h).all()):
                raise explain_failure(
                    problem._replace(params=self._params),
                    jnp.asarray(padded),
                    f"round {self._round}",
                    False,
                )
        self._last, self._round = padded, self._round + 1
        return g.copy(), h.copy()

    def _has_dropped_intercept(self, training_set: Any) -> bool:
        """Whether this is XGBoost's training set, and its `base_margin` is the offset alone."""
        offset = self._data.base_margin
        if offset is None or not hasattr(training_set, "get_base_margin"):
            return False
        return np.array_equal(training_set.get_base_margin(), offset.astype(np.float32).ravel())

    def _begin(self, margins: np.ndarray) -> None:
        memory = start.first_memory(TrustRegion(None), self._problem, margins)
        self._update, self._memory = (
            TrustRegion(None).specialised(memory),
            (memory, *self._first_state),
        )
        self._params, self._first_margins, self._last, self._round = (
            self._problem.params,
            margins,
            margins,
            0,
        )

    def predict(
        self, margins: ArrayLike, extras: Mapping[str, ArrayLike] | None = None
    ) -> np.ndarray:
        """Apply the inverse link to the other library's margins."""
        margins = np.asarray(margins) + self._dropped_intercept
        by_output = self._by_output(margins)
        if self._link is None:
            return margins
        with self._precision():
            return self._link(
                by_output, arrays.as_extras(extras, by_output.shape[1]), np.asarray(self._params)
            )
