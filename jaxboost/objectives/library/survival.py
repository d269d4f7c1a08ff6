"""Losses for times that may be censored."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from jaxboost.data.arrays import HostOrDevice
from jaxboost.objectives.library.checks import between, labels
from jaxboost.objectives.objective import Objective

Scalar = Float[Array, ""]
PerRow = Real[Array, " rows"]


def times_and_events(
    y: HostOrDevice, event: HostOrDevice | None
) -> tuple[HostOrDevice, HostOrDevice]:
    """Split labels in any form that `cox` takes, whether the arrays are NumPy's or JAX's.

    The times may still have signs, and the events are above 0 where there was one.
    """
    if y.ndim == 1:
        return y, y if event is None else event
    if event is not None:
        raise ValueError("the labels have a column of events, so there can be no extra `event` too")
    return cast(HostOrDevice, y[:, 0]), cast(HostOrDevice, y[:, 1])


def _are_cox_labels(y: np.ndarray) -> np.ndarray:
    """times, or a time of at least 0 and then an event of 0 or 1 in each row"""
    if y.shape[1:] != (2,):
        return np.full(len(y), y.ndim == 1)
    return np.isfinite(y[:, 0]) & (y[:, 0] >= 0) & np.isin(y[:, 1], (0, 1))


def cox() -> Objective:
    """Cox's partial likelihood, with Breslow's rule for ties. Predictions are hazard ratios.

    The loss is the sum over events i of log Σ exp(f_j) - f_i, where j runs over the rows still at
    risk, whose times are at least that of i (Cox 1972; Breslow 1974).

    Labels are two columns: the time, and 1 for an event or 0 for censoring. They may also be times
    alone. A negative one is then censored, as in XGBoost, unless an extra called `event` says which
    rows had the event. A row of weight 2 counts twice in the likelihood, in the risk sets too.
    """

    def loss(
        pred: PerRow,
        y: Real[Array, "rows *label"],
        sample_weight: PerRow,
        event: PerRow | None = None,
    ) -> Scalar:
        y, event = times_and_events(y, event)
        # With the latest time first, the rows at risk are those so far.
        order = jnp.argsort(-jnp.abs(y))
        time = jnp.abs(y)[order]
        # A shift of all margins changes nothing, and this one keeps `exp` from overflowing.
        pred = (pred - jax.lax.stop_gradient(pred.max()))[order]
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
    """Return log(1 - exp(-exp(z))), which tends to z far to the left."""
    return jnp.where(z < -15, z, jnp.log(-jnp.expm1(-jnp.exp(jnp.clip(z, -15, 5)))))


class _Noise(NamedTuple):
    """A standard distribution, by the logarithms of three of its functions."""

    log_density: Callable[[Scalar], Scalar]
    log_cdf: Callable[[Scalar], Scalar]
    log_survival: Callable[[Scalar], Scalar]


# The lambdas put off importing `jax.scipy.stats`, which is slow, until it is used.
_NOISE = {
    "normal": _Noise(
        log_density=lambda z: jax.scipy.stats.norm.logpdf(z),
        log_cdf=lambda z: jax.scipy.stats.norm.logcdf(z),
        log_survival=lambda z: jax.scipy.stats.norm.logcdf(-z),
    ),
    "logistic": _Noise(
        log_density=lambda z: jax.scipy.stats.logistic.logpdf(z),
        log_cdf=jax.nn.log_sigmoid,
        log_survival=lambda z: jax.nn.log_sigmoid(-z),
    ),
    "extreme": _Noise(
        log_density=lambda z: z - jnp.exp(z),
        log_cdf=_extreme_log_cdf,
        log_survival=lambda z: -jnp.exp(z),
    ),
}


def aft(distribution: str = "normal", scale: float = 1.0) -> Objective:
    """Accelerated failure time: log time is the margin plus `scale` times noise.

    The noise is "normal", "logistic" or "extreme". Each label is a pair of bounds on the time:
    equal if it is known, and 0 or inf on an open side. Predictions are times.

    The loss is minus the logarithm of the time's density if it is known, and else of the
    probability between its bounds (Barnwal, Cho and Hocking 2022).
    """
    if distribution not in _NOISE:
        raise ValueError(f"distribution must be one of {', '.join(_NOISE)}, not {distribution!r}")
    noise = _NOISE[distribution]

    def loss(pred: Scalar, y: Real[Array, " 2"], scale: Scalar) -> Scalar:
        is_open = (y == 0) | (y == jnp.inf)
        is_exact = y[0] == y[1]
        log_time = jnp.log(jnp.where(is_open, 1, y))
        lower, upper = jnp.where(is_open, 0, (log_time - pred) / scale)
        # The probability between the bounds is the difference of two tails, an outer and an inner.
        # Subtract on whichever side they are thin, where the logarithms have digits to spare.
        from_above = is_open[1] | (lower > 0)
        above_lower = jnp.where(is_open[0], 0, noise.log_survival(lower))
        outer = jnp.where(from_above, above_lower, noise.log_cdf(upper))
        inner = jnp.where(from_above, noise.log_survival(upper), noise.log_cdf(lower))
        is_interval = ~is_open.any() & ~is_exact
        remainder = jnp.log(-jnp.expm1(jnp.where(is_interval, inner - outer, -1)))
        log_probability = outer + jnp.where(is_interval, remainder, 0)
        log_density = noise.log_density(lower) - jnp.log(scale) - log_time[0]
        return -jnp.where(is_exact, log_density, log_probability)

    def is_valid(y: np.ndarray) -> np.ndarray:
        if y.shape[1:] != (2,):
            return np.zeros(len(y), bool)
        lower, upper = y.T
        return (lower >= 0) & (lower < np.inf) & (lower <= upper) & (upper > 0)

    valid = labels("a lower and an upper bound on a positive time in each row", is_valid)
    return Objective(
        loss, inverse_link=jnp.exp, hyper=between("scale", scale, 0), check_labels=valid
    )
