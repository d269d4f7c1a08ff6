"""The built-in metrics that are themselves losses, as XGBoost defines them, in NumPy.

Those that have a constant take it from the objective's `hyper` entry of the same name.
"""

from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Real

from jaxboost.native.xla import protected_jit
from jaxboost.objectives.library.survival import times_and_events
from jaxboost.objectives.names import is_from_library
from jaxboost.objectives.objective import Objective
from jaxboost.training.metrics.row_means import residuals, terms_of_present_labels
from jaxboost.training.metrics.scores import Labels, Predictions, Weights, dense_ranks

Exposure = Real[np.ndarray, " rows"] | None
Levels = float | Float[np.ndarray, " levels"] | None


def _mean(losses: Float[np.ndarray, "rows *entry"], y: Labels, sample_weight: Weights) -> float:
    """Take the weighted mean over rows and their labels, leaving out missing labels."""
    terms = terms_of_present_labels(np, losses, y)
    weight = 1.0 if sample_weight is None else sample_weight.astype(np.float64)
    return float(np.sum(weight * terms.total) / np.sum(weight * terms.divisor))


def pseudo_huber(
    pred: Predictions, y: Labels, sample_weight: Weights = None, delta: float = 1.0
) -> float:
    """Compute the mean of δ²(√(1 + (r/δ)²) - 1), in a form in which nothing cancels."""
    errors = residuals(np, pred, y)
    return _mean(errors**2 / (1 + np.sqrt(1 + (errors / delta) ** 2)), y, sample_weight)


def _asymmetric(
    name: str, power: int, pred: Predictions, y: Labels, sample_weight: Weights, alpha: Levels
) -> float:
    """Compute the mean of |y - pred|^power, times alpha if y is higher, or else 1 - alpha."""
    if alpha is None:
        raise ValueError(f"the objective has no alpha, so give the level, as in '{name}@0.9'")
    by_level = pred.reshape(len(pred), -1)
    if y.ndim != 1 or by_level.shape[1] != np.size(alpha):
        raise ValueError(f"{name} needs one label a row, and one prediction for each of {alpha}")
    levels = np.ravel(alpha)
    excess = y[:, None].astype(np.float64) - by_level
    losses = np.where(excess > 0, levels, 1 - levels) * np.abs(excess) ** power
    return _mean(losses.mean(axis=1), y, sample_weight)


def quantile(
    pred: Predictions, y: Labels, sample_weight: Weights = None, alpha: Levels = None
) -> float:
    """Compute the pinball loss, averaged over the levels."""
    return _asymmetric("quantile", 1, pred, y, sample_weight, alpha)


def expectile(
    pred: Predictions, y: Labels, sample_weight: Weights = None, alpha: Levels = None
) -> float:
    """Compute the asymmetric squared error, averaged over the levels."""
    return _asymmetric("expectile", 2, pred, y, sample_weight, alpha)


def _positive_means(name: str, pred: Predictions, y: Labels) -> Predictions:
    """Refuse negative predictions, and raise those of 0 so that they have a logarithm."""
    residuals(np, pred, y)  # checks the shapes
    if (pred < 0).any():
        raise ValueError(f"{name} needs positive means; use an inverse_link such as jnp.exp")
    return np.maximum(pred.astype(np.float64), 1e-16)


def poisson(
    pred: Predictions, y: Labels, sample_weight: Weights = None, exposure: Exposure = None
) -> float:
    """Compute the mean negative log-likelihood of Poisson counts."""
    from scipy import special  # slow to import, and most scripts never need it

    mean = _positive_means("poisson-nloglik", pred, y) * (1 if exposure is None else exposure)
    return _mean(mean - special.xlogy(y, mean) + special.gammaln(y + 1.0), y, sample_weight)


def gamma(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    """Compute the mean negative log-likelihood of a gamma distribution of shape 1."""
    mean = _positive_means("gamma-nloglik", pred, y)
    return _mean(y / mean + np.log(mean), y, sample_weight)


def tweedie(
    pred: Predictions,
    y: Labels,
    sample_weight: Weights = None,
    exposure: Exposure = None,
    power: float = 1.5,
) -> float:
    """Compute the mean negative Tweedie log-likelihood, less the terms without `pred`."""
    if not 1 < power < 2:
        raise ValueError(f"tweedie-nloglik needs a power between 1 and 2, not {power}")
    rate = _positive_means("tweedie-nloglik", pred, y)
    scale = 1 if exposure is None else exposure
    losses = scale * rate ** (2 - power) / (2 - power) + y * rate ** (1 - power) / (power - 1)
    return _mean(losses, y, sample_weight)


def cox(
    margin: Predictions, y: Labels, sample_weight: Weights = None, event: np.ndarray | None = None
) -> float:
    """Compute Breslow's negative partial log-likelihood per event.

    The labels are as for `objectives.cox`.
    """
    times, events = times_and_events(y, event)
    weight = np.ones(len(y)) if sample_weight is None else sample_weight.astype(np.float64)
    log_risk = margin.astype(np.float64) - margin.max()
    latest_first = dense_ranks(-np.abs(times.astype(np.float64)))
    at_risk = np.cumsum(np.bincount(latest_first, weight * np.exp(log_risk)))[latest_first]
    happened = events > 0
    if not happened.any():
        raise ValueError("cox-nloglik needs at least one event")
    losses = np.log(at_risk[happened]) - log_risk[happened]
    return float(np.average(losses, weights=weight[happened]))


def aft(margin: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    """Raise an error. This holds the place of `aft_under(objective)` until there is one."""
    raise ValueError("aft-nloglik needs the objective survival:aft, which has its distribution")


def aft_under(objective: Objective) -> Callable[..., float]:
    """Make the metric that is the mean of an accelerated failure time objective's own loss."""
    if not (is_from_library(objective) and objective.loss.__qualname__.startswith("aft.")):
        return aft
    losses = protected_jit(jax.vmap(objective.loss, (0, 0, None)))

    def score(
        margin: Predictions, y: Labels, scale: ArrayLike, sample_weight: Weights = None
    ) -> float:
        return _mean(np.asarray(losses(margin, y, scale), np.float64), y, sample_weight)

    return score
