"""Negative log-likelihoods of counts, amounts and whole distributions.

`jax.scipy.stats` is written out where it is used, so that JAX imports it only then.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Real

from jaxboost.objectives.library.checks import NOT_NEGATIVE, POSITIVE, between
from jaxboost.objectives.links import location_and_scale
from jaxboost.objectives.objective import Objective

Scalar = Float[Array, ""]
Amount = Real[Array, ""]
LocationAndLogScale = Float[Array, " 2"]


def poisson() -> Objective:
    """The Poisson loss for counts, exposure·exp(f) - y·f.

    `exposure` is an optional extra. Predictions are rates per unit of it.
    """

    def loss(pred: Scalar, y: Amount, exposure: Amount | float = 1.0) -> Scalar:
        return exposure * jnp.exp(pred) - y * pred

    return Objective(
        loss, inverse_link=jnp.exp, metrics="poisson-deviance", check_labels=NOT_NEGATIVE
    )


def gamma() -> Objective:
    """The gamma loss for positive amounts, f + y·exp(-f). Predictions are means."""

    def loss(pred: Scalar, y: Amount) -> Scalar:
        return pred + y * jnp.exp(-pred)

    return Objective(loss, inverse_link=jnp.exp, metrics="gamma-deviance", check_labels=POSITIVE)


def tweedie(power: float = 1.5) -> Objective:
    """The Tweedie loss for amounts that may be 0, whose variance grows as mean**power.

    With p the power, it is exposure·exp((2 - p)·f) / (2 - p) + y·exp((1 - p)·f) / (p - 1).
    `exposure` is an optional extra, and predictions are per unit of it.
    """

    def loss(pred: Scalar, y: Amount, power: Scalar, exposure: Amount | float = 1.0) -> Scalar:
        mean_term = exposure * jnp.exp((2 - power) * pred) / (2 - power)
        label_term = y * jnp.exp((1 - power) * pred) / (power - 1)
        return mean_term + label_term

    hyper = between("power", power, 1, 2)
    return Objective(
        loss,
        inverse_link=jnp.exp,
        hyper=hyper,
        metrics=f"tweedie-deviance@{power}",
        check_labels=NOT_NEGATIVE,
    )


def negative_binomial() -> Objective:
    """The negative binomial loss, for counts of variance mean + dispersion·mean².

    The dispersion is trained. `exposure` and predictions are as for `poisson`.
    """

    def loss(
        pred: Scalar, y: Amount, params: dict[str, Array], exposure: Amount | float = 1.0
    ) -> Scalar:
        size = jnp.exp(-params["log_dispersion"])
        logit = pred + jnp.log(exposure) + params["log_dispersion"]
        gammaln = jax.scipy.special.gammaln
        log_binomial = gammaln(y + size) - gammaln(size) - gammaln(y + 1.0)
        return y * jax.nn.softplus(-logit) + size * jax.nn.softplus(logit) - log_binomial

    params = {"log_dispersion": 0.0}
    return Objective(
        loss,
        inverse_link=jnp.exp,
        params=params,
        metrics="poisson-deviance",
        check_labels=NOT_NEGATIVE,
    )


def _normal_loss(pred: LocationAndLogScale, y: Amount) -> Scalar:
    """Return log s - log φ((y - m) / s), for margins m and log s."""
    return pred[1] - jax.scipy.stats.norm.logpdf((y - pred[0]) * jnp.exp(-pred[1]))


def _draw_normal(key: PRNGKeyArray, pred: LocationAndLogScale) -> Scalar:
    """Draw a label from the Normal distribution that the margins describe."""
    return pred[0] + jnp.exp(pred[1]) * jax.random.normal(key, dtype=pred.dtype)


def normal() -> Objective:
    """A Normal distribution per row. Predictions are its mean and standard deviation."""
    return Objective(
        _normal_loss, n_outputs=2, inverse_link=location_and_scale, sample=_draw_normal
    )


def lognormal() -> Objective:
    """A log-normal per row. Predictions are the mean and standard deviation of log y."""

    def loss(pred: LocationAndLogScale, y: Amount) -> Scalar:
        return _normal_loss(pred, jnp.log(y)) + jnp.log(y)

    def sample(key: PRNGKeyArray, pred: LocationAndLogScale) -> Scalar:
        return jnp.exp(_draw_normal(key, pred))

    return Objective(
        loss, n_outputs=2, inverse_link=location_and_scale, sample=sample, check_labels=POSITIVE
    )


def student_t(df: float = 4.0) -> Objective:
    """A Student's t distribution per row. Predictions are its location and scale."""

    def loss(pred: LocationAndLogScale, y: Amount, df: Scalar) -> Scalar:
        return pred[1] - jax.scipy.stats.t.logpdf((y - pred[0]) * jnp.exp(-pred[1]), df)

    def sample(key: PRNGKeyArray, pred: LocationAndLogScale, df: Scalar) -> Scalar:
        return pred[0] + jnp.exp(pred[1]) * jax.random.t(key, df, dtype=pred.dtype)

    return Objective(
        loss,
        n_outputs=2,
        inverse_link=location_and_scale,
        sample=sample,
        hyper=between("df", df, 0),
    )
