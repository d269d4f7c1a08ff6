"""The labels and settings that the library's losses accept."""

import math
from collections.abc import Callable

import numpy as np
from jax.typing import ArrayLike

LabelCheck = Callable[[np.ndarray], np.ndarray]


def labels(description: str, is_valid: LabelCheck) -> LabelCheck:
    """Give a test of labels its description, as `Objective.check_labels` wants."""
    is_valid.__doc__ = description
    return is_valid


def classes(n_classes: int) -> LabelCheck:
    """Return a test for labels that number so many classes from 0."""
    if n_classes < 2:
        raise ValueError(f"there must be at least 2 classes, not {n_classes}")
    return labels(
        f"whole-number labels from 0 to {n_classes - 1}",
        lambda y: (y.ndim == 1) & (y >= 0) & (y < n_classes) & (y % 1 == 0),
    )


PROBABILITIES = labels("labels from 0 to 1", lambda y: (y >= 0) & (y <= 1))
POSITIVE = labels("labels above 0", lambda y: y > 0)
NOT_NEGATIVE = labels("labels of at least 0", lambda y: y >= 0)


def between(
    name: str, value: ArrayLike, low: float, high: float = math.inf
) -> dict[str, ArrayLike]:
    """Return a `hyper` entry, after checking that it lies strictly between two bounds."""
    if not np.all((np.asarray(value) > low) & (np.asarray(value) < high)):
        raise ValueError(f"{name} must lie above {low} and below {high}, not at {value!r}")
    return {name: value}
