"""Any loss as a safeguarded custom objective for XGBoost or LightGBM."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, PyTree

from jaxboost.boosting.loss import BoundLoss, diagonal
from jaxboost.boosting.loss_params import OptimiserState, ParamsRule
from jaxboost.boosting.parts import Quadratic
from jaxboost.boosting.penalty_unit import measure_scales
from jaxboost.boosting.trust_region import TrustRegion, trust_region
from jaxboost.boosting.trust_state import Auto, TrustState
from jaxboost.data import arrays
from jaxboost.data.targets import Targets
from jaxboost.model.link import FrozenLink, link_of
from jaxboost.objectives.bound import LossParams, Margins, precision_for
from jaxboost.objectives.names import resolve_objective
from jaxboost.objectives.objective import Objective, RowFunction
from jaxboost.objectives.parameters import unflatten
from jaxboost.tools.binding import bind
from jaxboost.training import start
from jaxboost.training.compilation import run_briefly
from jaxboost.training.diagnosis import explain_failure
from jaxboost.training.freezing import freeze_params_rule

TrainingSet = Any  # an `xgboost.DMatrix` or a `lightgbm.Dataset`; neither library is required


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Rules:
    """The parts of a round that the adapter runs. Compiled code depends on them."""

    update: TrustRegion
    params_rule: ParamsRule


class _State(NamedTuple):
    """What the adapter carries from one call to the next."""

    margins: Margins  # those of the last call
    params: LossParams
    optimiser: OptimiserState
    update: TrustState


def _next_round(
    loss: BoundLoss, margins: Margins, last: _State, rules: _Rules
) -> tuple[Margins, Margins, _State]:
    """Compute a round's g and h, and the next state.

    The other library chooses the leaves, so no step can be checked against the loss as in `train`.
    Instead the radius follows how well the last round's curvature predicted the change of slopes.
    """
    update = rules.update
    loss, optimiser = rules.params_rule(loss.with_params(last.params), margins, last.optimiser)
    before = update.safe_quadratic(loss, last.margins, last.update)
    now = update.safe_quadratic(loss, margins, last.update)
    g = now.gradient
    h = diagonal(now.curvature)

    step = margins - last.margins
    true_curvature, modelled_curvature = loss.sums(
        loss.weighted((g - before.gradient) * step),
        loss.weighted(diagonal(before.curvature) * step**2),
    )
    ratio = modelled_curvature / jnp.maximum(true_curvature, 0)
    trust = update.adapt_to_curvature(last.update, jnp.where(modelled_curvature > 0, ratio, 1))

    scales = measure_scales(update.auto, update.traits, loss, Quadratic(g, h), trust.max_radius)
    unit = jnp.where(scales.penalty_unit == 0, 1, scales.penalty_unit)[:, None]
    state = _State(margins=margins, params=loss.params, optimiser=optimiser, update=trust)
    return loss.weighted(g / unit), loss.weighted(h / unit), state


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
        group: ArrayLike | None = None,
        base_margin: ArrayLike | None = None,
        **options: Any,
    ) -> None:
        data = Targets(
            y, sample_weight=sample_weight, extras=extras, group=group, base_margin=base_margin
        )
        objective = resolve_objective(objective, options, data.y)
        self._data = data
        self._objective = objective
        self._dtype = precision_for(data)
        with self._precision():
            loss = bind(objective, data, self._dtype)
            self._loss = loss
            self._params_rule, self._first_optimiser_state = freeze_params_rule(
                objective, data, loss.rows
            )
            link = link_of(objective, loss.rows)
            self._link = link and FrozenLink(
                link, objective.params, objective.n_outputs, self._dtype
            )
            intercept = start.choose_intercept(loss, data, objective.n_outputs, None)
        self.intercept: Any = intercept.item() if objective.n_outputs == 1 else intercept
        self._dropped_intercept: Any = 0.0  # what the other library's margins lack
        self._first_margins = np.zeros(0)
        self._state: _State | None = None
        self._round = 0

    @property
    def _params(self) -> LossParams:
        return self._loss.params if self._state is None else self._state.params

    def _precision(self) -> contextlib.AbstractContextManager[object]:
        return jax.enable_x64(self._dtype == np.float64)

    def __deepcopy__(self, memo: dict[int, object]) -> "Adapter":
        # LightGBM copies its parameters, and the copy is the one that would learn `loss_params`.
        return self

    @property
    def loss_params(self) -> PyTree:
        """The loss's own parameters after the last round."""
        return unflatten(self._objective.params, np.array(self._params))

    def _by_output(self, margins: ArrayLike) -> Float[np.ndarray, "outputs rows"]:
        array = arrays.per_row("the margin", margins, len(np.atleast_1d(margins)))
        return arrays.by_output(array, self._objective.n_outputs, "the margin").astype(self._dtype)

    def __call__(
        self, margins: np.ndarray, training_set: TrainingSet = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute a round's g and h, in the shape of the other library's margins."""
        n_rows = len(self._data)
        loss = self._loss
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
        padded = arrays.for_device(self._by_output(margins).T, len(loss.rows.y), self._dtype).T
        with self._precision():
            # A return to the first margins means that the adapter is being used for a new fit.
            if not self._first_margins.size or np.array_equal(padded, self._first_margins):
                self._begin(padded)
            arguments = (loss, padded, self._state, self._rules)
            gradient, curvature, self._state = run_briefly(
                _next_round, *arguments, size=padded.size
            )
            g = np.asarray(gradient).T[:n_rows].reshape(np.shape(margins))
            h = np.asarray(curvature).T[:n_rows].reshape(np.shape(margins))
            if not (np.isfinite(g).all() and np.isfinite(h).all()):
                trained = loss.with_params(self._params)
                raise explain_failure(trained, jnp.asarray(padded), f"round {self._round}", False)
        self._round += 1
        return g.copy(), h.copy()

    def _has_dropped_intercept(self, training_set: TrainingSet) -> bool:
        """Whether this is XGBoost's training set, and its `base_margin` is the offset alone."""
        offset = self._data.base_margin
        if offset is None or not hasattr(training_set, "get_base_margin"):
            return False
        return np.array_equal(training_set.get_base_margin(), offset.astype(np.float32).ravel())

    def _begin(self, margins: Any) -> None:
        """Probe the loss at a fit's first margins, and forget any earlier fit."""
        traits, trust = start.survey(Auto(), self._loss, margins)
        self._rules = _Rules(update=trust_region(Auto(), traits), params_rule=self._params_rule)
        self._state = _State(
            margins=margins,
            params=self._loss.params,
            optimiser=self._first_optimiser_state,
            update=trust,
        )
        self._first_margins = margins
        self._round = 0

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
