"""Losses for classes. Binary labels are 0 and 1."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from jaxboost.objectives import links
from jaxboost.objectives.library.checks import PROBABILITIES, between, classes, labels
from jaxboost.objectives.objective import Objective

Scalar = Float[Array, ""]
Label = Real[Array, ""]
Logits = Float[Array, " classes"]


def _log_loss(pred: Float[Array, "*labels"], y: Real[Array, "*labels"]) -> Float[Array, "*labels"]:
    """Return log(1 + exp(f)) - y·f."""
    # Mirrored so that the derivatives keep their digits when the probability is near 1.
    is_likely = pred > 0
    return (
        jnp.log1p(jnp.exp(jnp.where(is_likely, -pred, pred)))
        + jnp.where(is_likely, 1 - y, -y) * pred
    )


def logistic() -> Objective:
    """Log loss, log(1 + exp(f)) - y·f, for labels from 0 to 1. Predictions are probabilities."""
    return Objective(
        _log_loss, inverse_link=jax.nn.sigmoid, metrics="error", check_labels=PROBABILITIES
    )


def multilabel(n_labels: int) -> Objective:
    """The summed log loss of several binary labels, of which any may be NaN for missing."""

    def loss(pred: Float[Array, " labels"], y: Real[Array, " labels"]) -> Scalar:
        is_present = ~jnp.isnan(y)
        return jnp.sum(jnp.where(is_present, _log_loss(pred, jnp.where(is_present, y, 0)), 0))

    valid = labels(
        f"{n_labels} labels from 0 to 1 in a row",
        lambda y: (y.shape[1:] == (n_labels,)) & ~((y < 0) | (y > 1)),
    )
    return Objective(
        loss, n_outputs=n_labels, inverse_link=jax.nn.sigmoid, metrics="error", check_labels=valid
    )


def focal(gamma: float = 2.0, alpha: float = 0.5) -> Objective:
    """The focal loss, -(1 - p)**gamma · log p, with p the label's probability (Lin et al. 2017).

    Positives weigh `alpha`, and negatives `1 - alpha`. Predictions are probabilities.
    """

    def loss(pred: Scalar, y: Label, gamma: Scalar, alpha: Scalar) -> Scalar:
        margin = (2 * y - 1) * pred
        weight = jnp.where(y > 0, alpha, 1 - alpha) * jnp.exp(-gamma * jax.nn.softplus(margin))
        return weight * jax.nn.softplus(-margin)

    hyper = between("gamma", gamma, -1) | between("alpha", alpha, 0, 1)
    return Objective(
        loss, inverse_link=jax.nn.sigmoid, hyper=hyper, metrics="error", check_labels=classes(2)
    )


def hinge() -> Objective:
    """The support vector machine's loss, max(1 - (2y - 1)·f, 0). Predictions are 0 or 1."""

    def loss(pred: Scalar, y: Label) -> Scalar:
        return jnp.maximum(1 - (2 * y - 1) * pred, 0)

    return Objective(loss, inverse_link=links.is_positive, metrics="error", check_labels=classes(2))


def exponential() -> Objective:
    """AdaBoost's loss, exp(-(2y - 1)·f) (Friedman, Hastie and Tibshirani 2000).

    The margin is half the logit, and predictions are probabilities.
    """

    def loss(pred: Scalar, y: Label) -> Scalar:
        return jnp.exp((1 - 2 * y) * pred)

    return Objective(
        loss, inverse_link=links.half_logit_probability, metrics="error", check_labels=classes(2)
    )


def softmax_variance(pred: Logits, y: Label) -> Logits:
    """Return p(1 - p), the diagonal of the softmax Hessian. Autodiff would take a pass a class."""
    probability = jnp.exp(pred - jax.nn.logsumexp(pred))
    return probability * (1 - probability)


def softmax(n_classes: int) -> Objective:
    """Cross-entropy, log Σ exp(f_k) - f_y, for labels 0 to `n_classes - 1`.

    Predictions are probabilities.
    """

    def loss(pred: Logits, y: Label) -> Scalar:
        return jax.nn.logsumexp(pred) - jnp.where(jnp.arange(n_classes) == y, pred, 0).sum()

    return Objective(
        loss,
        n_outputs=n_classes,
        inverse_link=jax.nn.softmax,
        curvature=softmax_variance,
        sample=jax.random.categorical,
        metrics="error",
        check_labels=classes(n_classes),
    )


def ordinal(n_classes: int) -> Objective:
    """Proportional odds, P(y ≤ k) = sigmoid(cut_k - f), with trained cuts (McCullagh 1980).

    Predictions are the classes' probabilities.
    """
    valid = classes(n_classes)

    def loss(pred: Scalar, y: Label, params: dict[str, Array]) -> Scalar:
        # For the cuts a < b around the label, sigmoid(b - f) - sigmoid(a - f) is the product of
        # sigmoid(f - a), sigmoid(b - f) and 1 - exp(a - b), whose logarithms lose no digits.
        cuts = links.cut_points(params)
        cut_number = jnp.arange(n_classes - 1)
        below = jnp.where(cut_number == y - 1, jax.nn.softplus(cuts - pred), 0).sum()
        above = jnp.where(cut_number == y, jax.nn.softplus(pred - cuts), 0).sum()
        is_labels_gap = cut_number[1:] == y
        gaps = jnp.exp(params["log_gaps"])
        width = jnp.where(is_labels_gap, jnp.log(-jnp.expm1(-gaps)), 0).sum()
        return below + above - width

    params = {"log_gaps": np.zeros(n_classes - 2)}
    return Objective(
        loss,
        inverse_link=links.ordinal_probabilities,
        params=params,
        metrics="error",
        check_labels=valid,
    )
