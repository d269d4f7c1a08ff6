"""`booster="gblinear"`: a round is one sweep of elastic-net coordinate descent."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxboost.boosting.autodiff import bounded_loop, safe_divide
from jaxboost.boosting.compiler_hints import map_first_axis
from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.loss import BoundLoss, PerRow, Scalar, diagonal
from jaxboost.boosting.parts import Key, ManyMargins, Quadratic, RowCounts, Step, Trees
from jaxboost.boosting.trust_region import TrustRegion
from jaxboost.boosting.updates import Classical
from jaxboost.objectives.bound import Margins
from jaxboost.trees.kernels.layout import Kernels

Coefficients = Float[Array, "outputs features_and_bias"]
NumberColumns = Float[Array, "features rows"]

_MAX_HALVINGS = 20


class Numbers(NamedTuple):
    """The features of a linear model. Missing values are 0."""

    columns: NumberColumns


def linear_margins(columns: NumberColumns, coefficients: Coefficients) -> Margins:
    """Compute what a linear model adds to each row."""
    return jnp.matmul(coefficients[:, :-1], columns, precision="highest") + coefficients[:, -1:]


class FittedLinear(NamedTuple):
    """The changes that one sweep would make to the coefficients, with shrinkage applied."""

    values: Coefficients
    coefficients: Coefficients  # before those changes
    columns: NumberColumns
    is_finite: Bool[Array, ""]
    trees: None = None

    def add_to(self, margins: ManyMargins, values: Coefficients) -> ManyMargins:
        return jax.tree.map(lambda array: array + linear_margins(self.columns, values), margins)


@dataclasses.dataclass(frozen=True)
class Linear:
    """Coordinate descent with soft thresholding (Friedman, Hastie and Tibshirani 2010).

    The state is the coefficients so far, since the penalties are on those and not on the changes.

    Attributes:
        min_curvature: A feature with no more than this is skipped.
    """

    min_curvature: float

    def init(self, features: Numbers, margins: Margins) -> Coefficients:
        return jnp.zeros((len(margins), len(features.columns) + 1), margins.dtype)

    def record(self, state: Coefficients, values: Coefficients) -> Coefficients:
        return state + values

    def add_to(
        self,
        kernels: Kernels,
        columns: NumberColumns,
        trees: Trees | None,
        margins: ManyMargins,
        values: Coefficients,
    ) -> ManyMargins:
        return jax.tree.map(lambda array: array + linear_margins(columns, values), margins)

    def fit(
        self,
        key: Key,
        features: Numbers,
        loss: BoundLoss,
        margins: Margins,
        quadratic: Quadratic,
        row_counts: RowCounts,
        state: Coefficients,
        hyper: Hyperparams,
    ) -> FittedLinear:
        """Change the bias, and then each feature's coefficient in turn."""
        rate = hyper.learning_rate
        l1 = hyper.reg_alpha * loss.rows.total_weight
        l2 = hyper.reg_lambda * loss.rows.total_weight

        def sweep(one_output: tuple[PerRow, PerRow, Array]) -> Array:
            g, h, coefficients = one_output
            G, H = loss.sums(g, h)
            bias_change = -rate * safe_divide(G, H, 0)

            def descend(g: PerRow, feature: tuple[PerRow, Scalar]) -> tuple[PerRow, Scalar]:
                x, coefficient = feature
                G, H = loss.sums(g * x, h * x * x)
                pull = H * coefficient - G
                best = safe_divide(jnp.sign(pull) * jnp.maximum(jnp.abs(pull) - l1, 0), H + l2, 0)
                change = jnp.where(self.min_curvature >= H, 0, rate * (best - coefficient))
                return g + h * x * change, change

            by_feature = (features.columns, coefficients[:-1])
            _, changes = lax.scan(descend, g + h * bias_change, by_feature)
            return jnp.append(changes, bias_change)

        curvature = quadratic.leaf_curvature
        if curvature is None:
            curvature = quadratic.curvature
        g = loss.weighted(quadratic.gradient)
        h = loss.weighted(diagonal(curvature))
        changes = map_first_axis(sweep, (g, h, state))
        is_finite = jnp.isfinite(changes).all()
        return FittedLinear(jnp.where(is_finite, changes, 0), state, features.columns, is_finite)


@dataclasses.dataclass(frozen=True)
class LinearUpdate:
    """An update rule for a linear model, which has no leaves to search or to halve one by one."""

    rule: Classical | TrustRegion

    def init(self, loss: BoundLoss, margins: Margins) -> PyTree:
        return self.rule.init(loss, margins)

    def approximate(
        self, loss: BoundLoss, margins: Margins, state: PyTree, hyper: Hyperparams
    ) -> tuple[Quadratic, PyTree]:
        return self.rule.approximate(loss, margins, state, hyper)

    def choose_step(
        self,
        loss: BoundLoss,
        margins: Margins,
        fitted: FittedLinear,
        state: PyTree,
        hyper: Hyperparams,
    ) -> tuple[Step, PyTree]:
        info = self.rule.info(state)
        if not isinstance(self.rule, TrustRegion):
            return Step(fitted.values, info), state
        step_size = _backtrack(loss, margins, fitted, hyper)
        return Step(step_size * fitted.values, info), self.rule.adapt(state, step_size, hyper)


class _Trial(NamedTuple):
    step_size: Scalar
    cost: Scalar
    ceiling: Scalar


def _backtrack(
    loss: BoundLoss, margins: Margins, fitted: FittedLinear, hyper: Hyperparams
) -> Scalar:
    """Find the first of 1, ½, ¼, ... with which a round does not raise the penalised loss."""

    def cost(context: PyTree, step_size: Scalar) -> Scalar:
        loss, margins, shift, fitted, hyper = context
        slopes = (fitted.coefficients + step_size * fitted.values)[:, :-1]
        penalty = (hyper.reg_alpha * jnp.abs(slopes) + 0.5 * hyper.reg_lambda * slopes**2).sum()
        return loss.total(margins + step_size * shift) + loss.rows.total_weight * penalty

    def is_harmful(trial: _Trial) -> Bool[Array, ""]:
        return ~(trial.cost <= trial.ceiling) & (trial.step_size > 0)

    def halve(context: PyTree, trial: _Trial) -> _Trial:
        step_size = jnp.where(trial.step_size > 2.0**-_MAX_HALVINGS, trial.step_size / 2, 0)
        return _Trial(step_size, cost(context, step_size), trial.ceiling)

    context = (loss, margins, linear_margins(fitted.columns, fitted.values), fitted, hyper)
    one = jnp.ones((), margins.dtype)
    before = cost(context, 0 * one)
    rounding = 4 * jnp.finfo(margins.dtype).eps * jnp.abs(before)
    first = _Trial(one, cost(context, one), before + rounding)
    return bounded_loop(is_harmful, halve, context, first, _MAX_HALVINGS + 1).step_size
