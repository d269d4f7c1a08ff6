"""Losses for times that may be censored."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jaxtyping import Array, Float, Real

from jaxboost.objectives.library.checks import between, labels
from jaxboost.objectives.objective import Objective

Scalar = Float[Array, ""]
PerRow = Real[Array, " rows"]


def times_and_events(y: Any, event: Any) -> tuple[Any, Any]:
    """Split labels in any form that `cox` takes, whether the arrays are NumPy's or JAX's.

    The times may still have signs, and the events are above 0 where there was one.
    """
    if y.ndim == 1:
        return y, y if event is None else event
    if event is not None:
        raise ValueError("the labels have a column of events, so there can be no extra `event` too")
    return y[:, 0], y[:, 1]


def _are_cox_labels(y: np.ndarray) -> np.ndarray:
    """times, or a time of at least 0 and then an event of 0 or 1 in each row"""
    if y.shape[1:] != (2,):
        return np.full(len(y), y.ndim == 1)
    return np.isfinite(y[:, 0]) & (y[:, 0] >= 0) & np.isin(y[:, 1], (0, 1))


def cox() -> Objective:
    """Cox's partial likelihood, with Breslow's rule for ties. Predictions are hazard ratios.

    Labels are two columns: the time, and 1 for an event or 0 for censoring. They may also be times
    alone. A negative one is then censored, as in XGBoost, unless an extra called `event` says which
    rows had the event. A row of weight 2 counts twice in the likelihood, in the risk sets too.
    """

    def loss(
        pred: PerRow, y: Real[Array, "rows *label"], sample_weight: PerRow, event: Any = None
    ) -> Scalar:
        y, event = times_and_events(y, event)
        order = jnp.argsort(-jnp.abs(y))
        time, pred = jnp.abs(y)[order], (pred - jax.lax.stop_gradient(pred.max()))[order]
        events = (sample_weight * (event > 0))[order]
        last_of_tie = jnp.searchsorted(-time, -time, side="right") - 1
        at_risk = jnp.cumsum(sample_weight[order] * jnp.exp(pred))[last_of_tie]
        return jnp.sum(events * (jnp.log(jnp.maximum(at_risk, 1e-18)) - pred))

    return Objective(
        loss,
        inverse_link=jnp.exp,
        coupling="all",
        metrics="concordance",
        check_labels=_are_cox_labels,
    )


def _extreme_log_cdf(z: Scalar) -> Scalar:
    return jnp.where(z < -15, z, jnp.log(-jnp.expm1(-jnp.exp(jnp.clip(z, -15, 5)))))


# The logarithms of the density, of the distribution function and of the survival function.
_NOISE: dict[str, tuple[Callable[[Scalar], Scalar], ...]] = {
    "normal": (stats.norm.logpdf, stats.norm.logcdf, lambda z: stats.norm.logcdf(-z)),
    "logistic": (stats.logistic.logpdf, jax.nn.log_sigmoid, lambda z: jax.nn.log_sigmoid(-z)),
    "extreme": (lambda z: z - jnp.exp(z), _extreme_log_cdf, lambda z: -jnp.exp(z)),
}


def aft(distribution: str = "normal", scale: float = 1.0) -> Objective:
    """Accelerated failure time: log time is the margin plus `scale` times noise.

    The noise is "normal", "logistic" or "extreme". Each label is a pair of bounds on the time:
    equal if it is known, and 0 or inf on an open side. Predictions are times.
    """
    if distribution not in _NOISE:
        raise ValueError(f"distribution must be one of {', '.join(_NOISE)}, not {distribution!r}")
    log_density, log_below, log_above = _NOISE[distribution]

    def loss(pred: Scalar, y: Real[Array, " 2"], scale: Scalar) -> Scalar:
        is_open, is_exact = (y == 0) | (y == jnp.inf), y[0] == y[1]
        log_time = jnp.log(jnp.where(is_open, 1, y))
        lower, upper = jnp.where(is_open, 0, (log_time - pred) / scale)
        # Subtract in whichever tail is thin, where the logarithms have digits to spare.
        from_above = is_open[1] | (lower > 0)
        outer = jnp.where(from_above, jnp.where(is_open[0], 0, log_above(lower)), log_below(upper))
        inner = jnp.where(from_above, log_above(upper), log_below(lower))
        is_interval = ~is_open.any() & ~is_exact
        remainder = jnp.log(-jnp.expm1(jnp.where(is_interval, inner - outer, -1)))
        censored = outer + jnp.where(is_interval, remainder, 0)
        return -jnp.where(is_exact, log_density(lower) - jnp.log(scale) - log_time[0], censored)

    def is_valid(y: np.ndarray) -> np.ndarray:
        if y.shape[1:] != (2,):
            return np.zeros(len(y), bool)
        return (y[:, 0] >= 0) & (y[:, 0] < np.inf) & (y[:, 0] <= y[:, 1]) & (y[:, 1] > 0)

    valid = labels("a lower and an upper bound on a positive time in each row", is_valid)
    return Objective(
        loss, inverse_link=jnp.exp, hyper=between("scale", scale, 0), check_labels=valid
    )
