"""The metrics that are means over rows. They run in NumPy, or in JAX inside a chunk of rounds.

Each gives every row's term and its share of the divisor. `xp` is `numpy` or `jax.numpy`. In NumPy
bad input is an error; in JAX, where nothing can be raised, it gives NaN.
"""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

# An array of NumPy's or of JAX's, with rows first. A union of the two would allow mixing them.
XpArray = Any


class Terms(NamedTuple):
    """Each row's part of a mean, which is Σ weight·total / Σ weight·divisor."""

    total: XpArray  # over the row's labels
    divisor: XpArray  # how many labels it has, or its exposure


def _required(xp: ModuleType, holds: XpArray, values: XpArray, message: str) -> XpArray:
    """Pass on the values. Where the condition fails, raise in NumPy, and give NaN in JAX."""
    if xp is np and not holds.all():
        raise ValueError(message)
    return xp.where(holds, values, xp.nan)


def residuals(xp: ModuleType, pred: XpArray, y: XpArray) -> XpArray:
    """Compute pred - y, and refuse shapes that would broadcast."""
    if pred.shape != y.shape:
        raise ValueError(
            f"predictions of shape {pred.shape} cannot be compared with labels of shape {y.shape}"
        )
    return np.subtract(pred, y, dtype=np.float64) if xp is np else pred - y


def terms_of_present_labels(xp: ModuleType, values: XpArray, y: XpArray) -> Terms:
    """Sum each row's values. Among several labels per row, missing ones are left out."""
    if values.ndim == 1:
        return Terms(total=values, divisor=xp.ones_like(values))
    is_present = ~xp.isnan(y).reshape(len(y), -1)
    total = xp.where(is_present, values.reshape(len(y), -1), 0).sum(axis=1)
    return Terms(total=total, divisor=is_present.sum(axis=1))


def as_classes(xp: ModuleType, name: str, pred: XpArray, y: XpArray) -> XpArray:
    """Check that each label is the number of a column of `pred`."""
    message = f"{name} needs labels from 0 to {pred.shape[1] - 1}"
    if y.ndim != 1:
        raise ValueError(message)
    return _required(xp, (y >= 0) & (y < pred.shape[1]) & (y % 1 == 0), y, message)


def as_shares(xp: ModuleType, name: str, y: XpArray) -> XpArray:
    """Check that the labels lie from 0 to 1."""
    return _required(xp, ~((y < 0) | (y > 1)), y, f"{name} needs labels from 0 to 1")


def as_probabilities(xp: ModuleType, name: str, pred: XpArray) -> XpArray:
    """Check that the predictions lie from 0 to 1."""
    message = (
        f"{name} needs probabilities; give the objective an inverse_link such as jax.nn.sigmoid"
    )
    return _required(xp, ~((pred < 0) | (pred > 1)), pred, message)


def refuse_classes(name: str, pred: XpArray) -> None:
    if pred.dtype.kind != "f":
        raise ValueError(f"{name} needs probabilities, but the inverse link gives classes")


def squared(xp: ModuleType, pred: XpArray, y: XpArray) -> Terms:
    return terms_of_present_labels(xp, residuals(xp, pred, y) ** 2, y)


def squared_logs(xp: ModuleType, pred: XpArray, y: XpArray) -> Terms:
    return squared(xp, xp.log1p(pred), xp.log1p(1.0 * y))


def absolute(xp: ModuleType, pred: XpArray, y: XpArray) -> Terms:
    return terms_of_present_labels(xp, xp.abs(residuals(xp, pred, y)), y)


def relative(xp: ModuleType, pred: XpArray, y: XpArray) -> Terms:
    divisor = _required(xp, y != 0, y, "mape divides by the labels, and so none may be 0")
    return terms_of_present_labels(xp, xp.abs(residuals(xp, pred, y) / divisor), y)


def log_loss(xp: ModuleType, pred: XpArray, y: XpArray) -> Terms:
    """Compute the cross-entropy, for two classes or for a column per class."""
    refuse_classes("logloss", pred)
    pred = as_probabilities(xp, "logloss", pred)
    if pred.ndim > y.ndim:
        classes = as_classes(xp, "logloss", pred, y)
        is_true_class = classes[:, None] == xp.arange(pred.shape[1])[None]
        likelihood = xp.where(is_true_class, pred, 0).sum(axis=1)
        # Multiplying by 0 passes on the NaN that marks a bad label.
        return terms_of_present_labels(xp, 0 * classes - xp.log(xp.maximum(likelihood, 1e-16)), y)
    residuals(xp, pred, y)  # checks the shapes
    log_positive = xp.log(xp.maximum(pred, 1e-16))
    log_negative = xp.log(xp.maximum(1 - pred, 1e-16))
    shares = as_shares(xp, "logloss", y)
    return terms_of_present_labels(xp, -(shares * log_positive + (1 - shares) * log_negative), y)


def error(xp: ModuleType, pred: XpArray, y: XpArray) -> Terms:
    """Mark the rows whose likeliest class is wrong."""
    if pred.ndim > y.ndim:
        # Unlike a comparison, the sign passes on the NaN that marks a bad label.
        is_wrong = xp.sign(xp.abs(pred.argmax(axis=1) - as_classes(xp, "error", pred, y)))
        return terms_of_present_labels(xp, is_wrong, y)
    if pred.dtype.kind != "f":  # the link already gives classes
        return terms_of_present_labels(xp, 1.0 * (residuals(xp, pred, y) != 0), y)
    pred = as_probabilities(xp, "error", pred)
    return absolute(xp, 0 * pred + (pred > 0.5), as_shares(xp, "error", y))


def error_at(xp: ModuleType, pred: XpArray, y: XpArray, threshold: float) -> Terms:
    return absolute(xp, 0.0 * pred + (pred > threshold), as_shares(xp, "error", y))


def deviance(xp: ModuleType, pred: XpArray, y: XpArray, power: float) -> Terms:
    """Compute the Tweedie deviance, which is Poisson's at power 1 and the gamma's at power 2."""
    excess = residuals(xp, pred, y)
    mean = pred.astype(excess.dtype)
    y = y.astype(excess.dtype)
    if power == 1:
        half = y * xp.log(xp.where(y > 0, y, 1) / mean) + excess
    elif power == 2:
        half = xp.log(mean / y) - excess / mean
    else:
        half = (
            y ** (2 - power) / ((1 - power) * (2 - power))
            - y * mean ** (1 - power) / (1 - power)
            + mean ** (2 - power) / (2 - power)
        )
    return terms_of_present_labels(xp, 2 * half, y)


@dataclasses.dataclass(frozen=True)
class RowMean:
    """A metric that is the weighted mean of `of(xp, pred, y)`, or the root of that."""

    of: Callable[..., Terms]
    is_root: bool = False

    def terms(self, xp: ModuleType, pred: XpArray, y: XpArray, exposure: XpArray | None) -> Terms:
        return self.of(xp, pred, y)

    def finished(self, total: XpArray, divisor: XpArray) -> XpArray:
        """Turn the weighted sums of the terms into the score."""
        return (total / divisor) ** (0.5 if self.is_root else 1)

    def score(
        self,
        pred: XpArray,
        y: XpArray,
        sample_weight: np.ndarray | None,
        exposure: np.ndarray | None,
    ) -> float:
        """Compute the score in NumPy."""
        weight = 1.0 if sample_weight is None else sample_weight.astype(np.float64)
        terms = self.terms(np, pred, y, exposure)
        total = np.sum(weight * terms.total, dtype=np.float64)
        divisor = np.sum(weight * terms.divisor, dtype=np.float64)
        return float(self.finished(total, divisor))

    def __call__(self, pred: XpArray, y: XpArray, sample_weight: np.ndarray | None = None) -> float:
        return self.score(pred, y, sample_weight, None)


@dataclasses.dataclass(frozen=True)
class ErrorAt(RowMean):
    """The error rate if predictions above a threshold are taken for class 1."""

    of: Callable[..., Terms] = error_at
    threshold: float = 0.5

    def terms(self, xp: ModuleType, pred: XpArray, y: XpArray, exposure: XpArray | None) -> Terms:
        return self.of(xp, pred, y, self.threshold)


@dataclasses.dataclass(frozen=True)
class Deviance(RowMean):
    """The mean Tweedie deviance, per unit of exposure if there is one."""

    of: Callable[..., Terms] = deviance
    power: float = 1.5

    def terms(self, xp: ModuleType, pred: XpArray, y: XpArray, exposure: XpArray | None) -> Terms:
        scale = 1 if exposure is None else exposure
        of_rate = self.of(xp, pred, y / scale, self.power)
        return Terms(total=scale * of_rate.total, divisor=scale * of_rate.divisor)

    def __call__(
        self,
        pred: XpArray,
        y: XpArray,
        sample_weight: np.ndarray | None = None,
        exposure: np.ndarray | None = None,
    ) -> float:
        return self.score(pred, y, sample_weight, exposure)
