"""Losses of the residual, r = f - y."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.objectives.library.checks import between, labels
from jaxboost.objectives.objective import Objective, RowFunction

Scalar = Float[Array, ""]
Outputs = Float[Array, "*outputs"]


def _residuals(pred: Outputs, y: Outputs) -> Outputs:
    """Return f - y, with 0 where one of several labels is missing."""
    if pred.shape != y.shape:
        raise ValueError("it needs as many outputs as labels in a row")
    # Masking before any other operation keeps a missing label out of the gradient too.
    return jnp.where(jnp.isnan(y), 0, pred - y) if y.ndim else pred - y


def squared_error(n_outputs: int = 1) -> Objective:
    """Half the squared residual, for the mean. Among several labels, NaN is missing."""

    def loss(pred: Outputs, y: Outputs) -> Scalar:
        return 0.5 * jnp.sum(_residuals(pred, y) ** 2)

    return Objective(loss, n_outputs=n_outputs, metrics="rmse")


def absolute_error(n_outputs: int = 1) -> Objective:
    """The absolute residual, for the median. Among several labels, NaN is missing."""

    def loss(pred: Outputs, y: Outputs) -> Scalar:
        return jnp.sum(jnp.abs(_residuals(pred, y)))

    return Objective(loss, n_outputs=n_outputs, metrics="mae")


def huber(delta: float = 1.0) -> Objective:
    """Huber's loss (1964): r² / 2 within `delta`, and delta·(|r| - delta / 2) beyond."""

    def loss(pred: Scalar, y: Scalar, delta: Scalar) -> Scalar:
        size = jnp.abs(pred - y)
        return jnp.where(size <= delta, 0.5 * size**2, delta * (size - 0.5 * delta))

    return Objective(loss, hyper=between("delta", delta, 0), metrics="mae")


def pseudo_huber(delta: float = 1.0) -> Objective:
    """A smooth Huber loss: delta² (sqrt(1 + (residual / delta)²) - 1)."""

    def loss(pred: Scalar, y: Scalar, delta: Scalar) -> Scalar:
        return (pred - y) ** 2 / (1 + jnp.sqrt(1 + ((pred - y) / delta) ** 2))

    return Objective(loss, hyper=between("delta", delta, 0), metrics="mae")


def log_cosh() -> Objective:
    """The logarithm of the hyperbolic cosine of the residual."""

    def loss(pred: Scalar, y: Scalar) -> Scalar:
        # The first form keeps its digits for small residuals, and the second cannot overflow.
        size = jnp.abs(pred - y)
        near = jnp.log1p(2 * jnp.sinh(jnp.minimum(size, 2) / 2) ** 2)
        return jnp.where(size < 1, near, size + jnp.log1p(jnp.exp(-2 * size)) - jnp.log(2.0))

    return Objective(loss, metrics="mae")


def squared_log_error() -> Objective:
    """Half the squared difference of log(1 + prediction), which is the margin, and log(1 + y)."""

    def loss(pred: Scalar, y: Scalar) -> Scalar:
        return 0.5 * (pred - jnp.log1p(y)) ** 2

    valid = labels("labels above -1", lambda y: y > -1)
    return Objective(loss, inverse_link=jnp.expm1, metrics="rmsle", check_labels=valid)


def _at_levels(loss: RowFunction, alpha: float | Sequence[float]) -> Objective:
    """Make an objective with an output per level, sorted so that no two predictions cross."""
    levels = np.squeeze(alpha)
    if levels.ndim > 1 or (np.diff(levels.ravel()) <= 0).any():
        raise ValueError(f"alpha must be a number or ascending numbers, not {alpha!r}")
    link = jnp.sort if levels.ndim else None
    return Objective(
        loss, n_outputs=levels.size, inverse_link=link, hyper=between("alpha", levels, 0, 1)
    )


def quantile(alpha: float | Sequence[float] = 0.5) -> Objective:
    """The pinball loss, max(alpha·(y - f), (alpha - 1)·(y - f)) (Koenker and Bassett 1978).

    Several ascending levels give an output each, sorted so that none cross.
    """

    def loss(pred: Outputs, y: Scalar, alpha: Outputs) -> Scalar:
        return jnp.mean(jnp.where(y > pred, alpha, alpha - 1) * (y - pred))

    return _at_levels(loss, alpha)


def expectile(alpha: float | Sequence[float] = 0.5) -> Objective:
    """The squared residual, weighted by `alpha` where the label is above and `1 - alpha` below.

    This is the asymmetric least squares of Newey and Powell (1987). Several ascending levels give
    an output each, sorted so that none cross.
    """

    def loss(pred: Outputs, y: Scalar, alpha: Outputs) -> Scalar:
        by_level = jnp.where(y > pred, alpha, 1 - alpha) * (pred - y) ** 2
        return by_level.sum() if by_level.ndim else by_level

    return _at_levels(loss, alpha)


def cauchy(scale: float = 1.0) -> Objective:
    """The Cauchy loss, log(1 + (residual / scale)²): not convex, and nearly blind to outliers."""

    def loss(pred: Scalar, y: Scalar, scale: Scalar) -> Scalar:
        return jnp.log1p(((pred - y) / scale) ** 2)

    return Objective(loss, hyper=between("scale", scale, 0), metrics="mae")


def tukey(cutoff: float = 4.685) -> Objective:
    """Tukey's biweight: cutoff² / 6 · (1 - (1 - (r / cutoff)²)³), and constant beyond `cutoff`."""

    def loss(pred: Scalar, y: Scalar, cutoff: Scalar) -> Scalar:
        square = jnp.minimum(((pred - y) / cutoff) ** 2, 1)
        # The cube is multiplied out, so that small residuals keep their digits.
        return cutoff**2 / 6 * square * (3 - 3 * square + square**2)

    return Objective(loss, hyper=between("cutoff", cutoff, 0), metrics="mae")
