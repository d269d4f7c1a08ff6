"""Built-in losses, and the names that XGBoost gives them."""

import dataclasses
import difflib

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from jaxboost.objectives.objective import Objective

Scalar = Float[Array, ""]


def squared_error() -> Objective:
    """Half the squared difference, whose minimiser is the mean."""

    def loss(pred: Scalar, y: Real[Array, ""]) -> Scalar:
        return 0.5 * (pred - y) ** 2

    return Objective(loss)


def logistic() -> Objective:
    """Log loss on the logit, for labels from 0 to 1. Predictions are probabilities."""

    def loss(pred: Scalar, y: Real[Array, ""]) -> Scalar:
        # Mirrored so that the derivatives keep their digits when the probability is near 1.
        sign = jnp.where(pred > 0, -1.0, 1.0)
        return jnp.log1p(jnp.exp(sign * pred)) + jnp.where(pred > 0, 1 - y, -y) * pred

    def is_probability(y: np.ndarray) -> np.ndarray:
        """labels from 0 to 1"""
        return (y >= 0) & (y <= 1)

    return Objective(loss, inverse_link=jax.nn.sigmoid, check_labels=is_probability)


def softmax(n_classes: int) -> Objective:
    """Cross-entropy for labels 0 to `n_classes - 1`. Predictions are probabilities."""
    if n_classes < 2:
        raise ValueError(f"softmax needs at least 2 classes, not {n_classes}")

    def loss(pred: Float[Array, " classes"], y: Real[Array, ""]) -> Scalar:
        is_label = jnp.arange(n_classes) == y
        return jax.nn.logsumexp(pred) - jnp.where(is_label, pred, 0).sum()

    def is_class(y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y < n_classes) & (y == np.round(y))

    is_class.__doc__ = f"whole-number labels from 0 to {n_classes - 1}"
    return Objective(loss, n_outputs=n_classes, inverse_link=jax.nn.softmax, check_labels=is_class)


def _doubled_curvature(
    pred: Float[Array, " classes"], y: Real[Array, ""]
) -> Float[Array, " classes"]:
    probability = jnp.exp(pred - jax.nn.logsumexp(pred))
    return 2 * probability * (1 - probability)


_MAX_INFERRED_CLASSES = 10_000
_SINGLE_OUTPUT = {
    "reg:squarederror": squared_error,
    "reg:logistic": logistic,
    "binary:logistic": logistic,
    "binary:logitraw": lambda: dataclasses.replace(logistic(), inverse_link=None),
}
_MULTICLASS_LINKS = {"multi:softprob": jax.nn.softmax, "multi:softmax": jnp.argmax}


def by_name(name: str, n_outputs: int | None, y: np.ndarray) -> Objective:
    """The objective with one of XGBoost's names. The labels tell the classes if `n_outputs` does not."""
    if name in _SINGLE_OUTPUT:
        return _SINGLE_OUTPUT[name]()
    if name in _MULTICLASS_LINKS:
        if n_outputs is None and np.nanmax(y) >= _MAX_INFERRED_CLASSES:
            raise ValueError(f"{name} needs labels 0, 1, 2 and so on, but one is {np.nanmax(y)}")
        objective = softmax(n_outputs or max(int(np.nanmax(y)) + 1, 2))
        link = _MULTICLASS_LINKS[name]
        return dataclasses.replace(objective, curvature=_doubled_curvature, inverse_link=link)
    names = [*_SINGLE_OUTPUT, *_MULTICLASS_LINKS]
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.8)
    hint = (
        f"did you mean {close[0]!r}?" if close else f"pass a function or one of {', '.join(names)}"
    )
    raise ValueError(f"unknown objective {name!r}; {hint}")
