"""Inverse links with names. A model file holds no code, so only these are restored on loading."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # which loads `scipy.special`, a slow import, only when that is first used
from jaxtyping import Array, Float, Int


def is_positive(margin: Float[Array, ""]) -> Int[Array, ""]:
    """Return class 1 for a positive margin, and else class 0."""
    return (margin > 0).astype(jnp.int32)


def half_logit_probability(margin: Float[Array, ""]) -> Float[Array, ""]:
    """Return the probability whose logit is twice the margin."""
    return jax.nn.sigmoid(2 * margin)


def location_and_scale(margin: Float[Array, " 2"]) -> Float[Array, " 2"]:
    """Turn a location and the logarithm of a scale into the location and the scale."""
    return jnp.stack([margin[0], jnp.exp(margin[1])])


def cut_points(params: dict[str, Array]) -> Float[Array, " cuts"]:
    """Return an ordinal model's ascending cut points, of which the first is 0."""
    return jnp.concatenate([jnp.zeros(1), jnp.cumsum(jnp.exp(params["log_gaps"]))])


def ordinal_probabilities(
    margin: Float[Array, ""], params: dict[str, Array]
) -> Float[Array, " classes"]:
    """Return each class's probability, from P(y ≤ k) = sigmoid(cut_k - margin)."""
    return jnp.diff(jax.nn.sigmoid(cut_points(params) - margin), prepend=0.0, append=1.0)


NAMED_LINKS: dict[str, Callable[..., Array]] = {
    "argmax": jnp.argmax,
    "exp": jnp.exp,
    "expm1": jnp.expm1,
    "half_logit_probability": half_logit_probability,
    "is_positive": is_positive,
    "location_and_scale": location_and_scale,
    "ordinal_probabilities": ordinal_probabilities,
    "sigmoid": jax.nn.sigmoid,
    "softmax": jax.nn.softmax,
    "softplus": jax.nn.softplus,
    "sort": jnp.sort,
}


def _ordinal_probabilities_in_numpy(
    margins: Float[np.ndarray, " rows"], params: dict[str, np.ndarray]
) -> Float[np.ndarray, "rows classes"]:
    cuts = np.insert(np.cumsum(np.exp(params["log_gaps"])), 0, 0)
    below = scipy.special.expit(cuts - margins[:, None])
    return np.diff(below, prepend=0, append=1).astype(margins.dtype)


# The same links for all rows at once, for a forked process, in which JAX cannot run.
LINKS_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "argmax": lambda margins: margins.argmax(axis=1).astype(f"i{margins.itemsize}"),
    "exp": lambda margins: np.exp(margins),
    "expm1": lambda margins: np.expm1(margins),
    "half_logit_probability": lambda margins: scipy.special.expit(2 * margins),
    "is_positive": lambda margins: (margins > 0).astype(np.int32),
    "location_and_scale": lambda margins: np.c_[margins[:, 0], np.exp(margins[:, 1])],
    "ordinal_probabilities": _ordinal_probabilities_in_numpy,
    "sigmoid": lambda margins: scipy.special.expit(margins),
    "softmax": lambda margins: scipy.special.softmax(margins, axis=1),
    "softplus": lambda margins: np.logaddexp(margins, 0),
    "sort": lambda margins: np.sort(margins, axis=1),
}


def name_of(link: object) -> str | None:
    """Return a function's key in `NAMED_LINKS`, or None if it is not one of them."""
    return next((name for name, function in NAMED_LINKS.items() if function is link), None)
