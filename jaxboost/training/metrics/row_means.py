"""The metrics that are means over rows. They run in NumPy, or in JAX inside a chunk of rounds.

Each gives every row's term and its share of the divisor. In NumPy bad input is an error; in JAX,
where nothing can be raised, it gives NaN.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

Terms = tuple[Any, Any]


def _required(xp: Any, holds: Any, values: Any, problem: str) -> Any:
    if xp is np and not holds.all():
        raise ValueError(problem)
    return xp.where(holds, values, xp.nan)


def residuals(xp: Any, pred: Any, y: Any) -> Any:
    if pred.shape != y.shape:
        raise ValueError(
            f"predictions of shape {pred.shape} cannot be compared with labels of shape {y.shape}"
        )
    return np.subtract(pred, y, dtype=np.float64) if xp is np else pred - y


def where_known(xp: Any, values: Any, y: Any) -> Terms:
    """Among several labels per row, missing ones are left out."""
    if values.ndim == 1:
        return values, xp.ones_like(values)
    is_known = ~xp.isnan(y).reshape(len(y), -1)
    return xp.where(is_known, values.reshape(len(y), -1), 0).sum(axis=1), is_known.sum(axis=1)


def as_classes(xp: Any, name: str, pred: Any, y: Any) -> Any:
    problem = f"{name} needs labels from 0 to {pred.shape[1] - 1}"
    if y.ndim != 1:
        raise ValueError(problem)
    return _required(xp, (y >= 0) & (y < pred.shape[1]) & (y % 1 == 0), y, problem)


def as_shares(xp: Any, name: str, y: Any) -> Any:
    return _required(xp, ~((y < 0) | (y > 1)), y, f"{name} needs labels from 0 to 1")


def as_probabilities(xp: Any, name: str, pred: Any) -> Any:
    problem = (
        f"{name} needs probabilities; give the objective an inverse_link such as jax.nn.sigmoid"
    )
    return _required(xp, ~((pred < 0) | (pred > 1)), pred, problem)


def refuse_classes(name: str, pred: Any) -> None:
    if pred.dtype.kind != "f":
        raise ValueError(f"{name} needs probabilities, but the inverse link gives classes")


def squared(xp: Any, pred: Any, y: Any) -> Terms:
    return where_known(xp, residuals(xp, pred, y) ** 2, y)


def squared_logs(xp: Any, pred: Any, y: Any) -> Terms:
    return squared(xp, xp.log1p(pred), xp.log1p(1.0 * y))


def absolute(xp: Any, pred: Any, y: Any) -> Terms:
    return where_known(xp, xp.abs(residuals(xp, pred, y)), y)


def relative(xp: Any, pred: Any, y: Any) -> Terms:
    divisor = _required(xp, y != 0, y, "mape divides by the labels, and so none may be 0")
    return where_known(xp, xp.abs(residuals(xp, pred, y) / divisor), y)


def log_loss(xp: Any, pred: Any, y: Any) -> Terms:
    refuse_classes("logloss", pred)
    pred = as_probabilities(xp, "logloss", pred)
    if pred.ndim > y.ndim:
        classes = as_classes(xp, "logloss", pred, y)
        likelihood = xp.where(classes[:, None] == xp.arange(pred.shape[1])[None], pred, 0).sum(
            axis=1
        )
        return where_known(xp, 0 * classes - xp.log(xp.maximum(likelihood, 1e-16)), y)
    residuals(xp, pred, y)
    positive, negative = xp.log(xp.maximum(pred, 1e-16)), xp.log(xp.maximum(1 - pred, 1e-16))
    shares = as_shares(xp, "logloss", y)
    return where_known(xp, -(shares * positive + (1 - shares) * negative), y)


def error(xp: Any, pred: Any, y: Any) -> Terms:
    if pred.ndim > y.ndim:
        return where_known(
            xp, xp.sign(xp.abs(pred.argmax(axis=1) - as_classes(xp, "error", pred, y))), y
        )
    if pred.dtype.kind != "f":  # the link already gives classes
        return where_known(xp, 1.0 * (residuals(xp, pred, y) != 0), y)
    pred = as_probabilities(xp, "error", pred)
    return absolute(xp, 0 * pred + (pred > 0.5), as_shares(xp, "error", y))


def error_at(xp: Any, pred: Any, y: Any, threshold: float) -> Terms:
    return absolute(xp, 0.0 * pred + (pred > threshold), as_shares(xp, "error", y))


def deviance(xp: Any, pred: Any, y: Any, power: float) -> Terms:
    excess = residuals(xp, pred, y)
    mean, y = pred.astype(excess.dtype), y.astype(excess.dtype)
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
    return where_known(xp, 2 * half, y)


@dataclasses.dataclass(frozen=True)
class RowMean:
    of: Callable[..., Terms]
    is_root: bool = False

    def terms(self, xp: Any, pred: Any, y: Any, exposure: Any) -> Terms:
        return self.of(xp, pred, y)

    def finished(self, total: Any, divisor: Any) -> Any:
        return (total / divisor) ** (0.5 if self.is_root else 1)

    def score(self, pred: Any, y: Any, sample_weight: Any, exposure: Any) -> float:
        weight = 1.0 if sample_weight is None else sample_weight.astype(np.float64)
        terms = self.terms(np, pred, y, exposure)
        return float(self.finished(*(np.sum(weight * own, dtype=np.float64) for own in terms)))

    def __call__(self, pred: Any, y: Any, sample_weight: Any = None) -> float:
        return self.score(pred, y, sample_weight, None)


@dataclasses.dataclass(frozen=True)
class ErrorAt(RowMean):
    """The error rate if predictions above a threshold are taken for class 1."""

    of: Callable[..., Terms] = error_at
    threshold: float = 0.5

    def terms(self, xp: Any, pred: Any, y: Any, exposure: Any) -> Terms:
        return self.of(xp, pred, y, self.threshold)


@dataclasses.dataclass(frozen=True)
class Deviance(RowMean):
    """Per unit of exposure, if there is one."""

    of: Callable[..., Terms] = deviance
    power: float = 1.5

    def terms(self, xp: Any, pred: Any, y: Any, exposure: Any) -> Terms:
        scale = 1 if exposure is None else exposure
        values, shares = self.of(xp, pred, y / scale, self.power)
        return scale * values, scale * shares

    def __call__(self, pred: Any, y: Any, sample_weight: Any = None, exposure: Any = None) -> float:
        return self.score(pred, y, sample_weight, exposure)
