"""What a model does with the weights of `booster="gblinear"`. Missing values count as 0."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxboost.data.schema import Schema
from jaxboost.model.describe import quoted

Weights = Float[np.ndarray, "outputs features_and_bias"]


def _filled(X: Any, dtype: np.dtype) -> Float[np.ndarray, "rows features"]:
    if not hasattr(X, "__array__"):
        raise TypeError("a linear model needs dense features")
    numbers = np.asarray(X, dtype)
    return np.where(np.isnan(numbers), 0, numbers)


def shifts(weights: Weights, X: Any) -> Float[np.ndarray, "outputs rows"]:
    return weights[:, :-1] @ _filled(X, weights.dtype).T + weights[:, -1:]


def add_terms(weights: Weights, X: Any, found: Float[np.ndarray, "rows outputs terms"]) -> None:
    found[..., :-1] += _filled(X, weights.dtype)[:, None] * weights[:, :-1]
    found[..., -1] += weights[:, -1]


def dump(weights: Weights, schema: Schema) -> str:
    names = [*(f"[{quoted(schema.name(at))}]" for at in range(schema.n_features)), "bias"]
    return "\n".join(
        f"{name} {' '.join(map(str, own))}" for name, own in zip(names, weights.T, strict=True)
    )
