"""Scores of a whole evaluation set, computed in NumPy."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Real

from jaxboost.boosting.params import suggestion
from jaxboost.objectives.objective import call_with, keywords_taken

Predictions = Float[np.ndarray, "rows *entry"]
Labels = Real[np.ndarray, "rows *label"]
Weights = Float[np.ndarray, " rows"] | None

LOSS = "loss"


@dataclasses.dataclass(frozen=True)
class Metric:
    """A score of an evaluation set.

    Attributes:
        fn: `fn(pred, y)` takes NumPy arrays of all rows and returns a number. It also gets
            `sample_weight`, extras and `hyper` entries if its signature names them.
        maximize: Whether higher is better. Early stopping needs to know.
        on: Whether `pred` is the `"prediction"`, after the inverse link, or the `"margin"`.
        name: Its key in the history; the function's name by default.
    """

    fn: Callable[..., Any]
    _: dataclasses.KW_ONLY
    maximize: bool | None
    on: str = "prediction"
    name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"a metric must be a name or a function of (pred, y), not {self.fn!r}")
        if self.on not in ("prediction", "margin"):
            raise ValueError(f"on must be 'prediction' or 'margin', not {self.on!r}")

    def names_taken(self, offered: Iterable[str]) -> set[str]:
        return keywords_taken(self.fn, offered, 2)

    def score(self, pred: Predictions, y: Labels, keywords: Mapping[str, Any]) -> float:
        value = np.asarray(call_with(self.fn, (pred, y), keywords))
        if value.size != 1:
            raise ValueError(
                f"the metric {self.name!r} must return one number, not shape {value.shape}"
            )
        return float(value.item())


def _mean(values: Predictions, sample_weight: Weights) -> float:
    per_row = values if values.ndim == 1 else values.reshape(len(values), -1).mean(axis=1)
    if sample_weight is None:
        return float(per_row.mean(dtype=np.float64))
    return float(
        (per_row * sample_weight).sum(dtype=np.float64) / sample_weight.sum(dtype=np.float64)
    )


def _residuals(pred: Predictions, y: Labels) -> Predictions:
    if pred.shape != y.shape:
        raise ValueError(
            f"predictions of shape {pred.shape} cannot be compared with labels of shape {y.shape}"
        )
    return np.subtract(pred, y, dtype=np.float64)


def _classes(name: str, pred: Predictions, y: Labels) -> np.ndarray:
    if y.ndim != 1 or ((y < 0) | (y >= pred.shape[1]) | (y % 1 != 0)).any():
        raise ValueError(f"{name} needs labels from 0 to {pred.shape[1] - 1}")
    return y.astype(np.intp)


def _require_unit_range(name: str, what: str, values: np.ndarray) -> None:
    if values.min() < 0 or values.max() > 1:
        hint = (
            "; give the objective an inverse_link such as jax.nn.sigmoid"
            if what == "predictions"
            else ""
        )
        raise ValueError(f"{name} needs {what} from 0 to 1{hint}")


def rmse(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    return float(np.sqrt(_mean(_residuals(pred, y) ** 2, sample_weight)))


def mae(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    return _mean(np.abs(_residuals(pred, y)), sample_weight)


def logloss(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    _require_unit_range("logloss", "predictions", pred)
    if pred.ndim > y.ndim:
        likelihood = pred[np.arange(len(y)), _classes("logloss", pred, y)]
        return _mean(-np.log(np.maximum(likelihood, 1e-16)), sample_weight)
    _require_unit_range("logloss", "labels", y)
    positive, negative = np.log(np.maximum(pred, 1e-16)), np.log(np.maximum(1 - pred, 1e-16))
    return _mean(-(y * positive + (1 - y.astype(pred.dtype)) * negative), sample_weight)


def error(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    if pred.ndim > y.ndim:
        return _mean(pred.argmax(axis=1) != _classes("error", pred, y), sample_weight)
    if pred.dtype.kind != "f":  # the link already gives classes
        return _mean(_residuals(pred, y) != 0, sample_weight)
    _require_unit_range("error", "predictions", pred)
    _require_unit_range("error", "labels", y)
    return _mean(np.abs(_residuals(pred > 0.5, y)), sample_weight)


def _ranking_score(
    name: str,
    area: Callable[[np.ndarray, np.ndarray], float],
    pred: Predictions,
    y: Labels,
    sample_weight: Weights,
) -> float:
    """Apply `area` to the weights of positives and of negatives at or above each distinct score.

    Several classes or labels are each scored against the rest, and averaged.
    """
    if pred.ndim > 1:
        columns = (
            y.T if y.ndim > 1 else _classes(name, pred, y) == np.arange(pred.shape[1])[:, None]
        )
        present = [pair for pair in zip(pred.T, columns, strict=True) if pair[1].any()]
        return float(
            np.mean([_ranking_score(name, area, *pair, sample_weight) for pair in present])
        )
    _require_unit_range(name, "labels", y)
    order = np.argsort(-pred)
    ranked, weight = pred[order], 1.0 if sample_weight is None else sample_weight[order]
    ends = np.append(np.flatnonzero(ranked[1:] != ranked[:-1]), len(y) - 1)
    positive = y[order].astype(np.float64)
    positives, negatives = (
        np.cumsum(positive * weight)[ends],
        np.cumsum((1 - positive) * weight)[ends],
    )
    if positives[-1] == 0 or negatives[-1] == 0:
        raise ValueError(f"{name} needs both positive and negative labels")
    return float(area(np.append(0, positives), np.append(0, negatives)))


def auc(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    def area(positives: np.ndarray, negatives: np.ndarray) -> float:
        return np.trapezoid(positives / positives[-1], negatives / negatives[-1])

    return _ranking_score("auc", area, pred, y, sample_weight)


def aucpr(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    def area(positives: np.ndarray, negatives: np.ndarray) -> float:
        precision = positives[1:] / (positives + negatives)[1:]
        return np.sum(precision * np.diff(positives)) / positives[-1]

    return _ranking_score("aucpr", area, pred, y, sample_weight)


_BUILT_IN = {
    "rmse": Metric(rmse, maximize=False),
    "mae": Metric(mae, maximize=False),
    "logloss": Metric(logloss, maximize=False),
    "mlogloss": Metric(logloss, maximize=False),
    "error": Metric(error, maximize=False),
    "merror": Metric(error, maximize=False),
    "auc": Metric(auc, maximize=True),
    "aucpr": Metric(aucpr, maximize=True),
}


def _resolve(metric: Any, name: str | None) -> Metric:
    if isinstance(metric, str):
        if metric not in _BUILT_IN:
            raise ValueError(f"unknown metric {metric!r}; {suggestion(metric, [LOSS, *_BUILT_IN])}")
        return dataclasses.replace(_BUILT_IN[metric], name=name or metric)
    metric = metric if isinstance(metric, Metric) else Metric(metric, maximize=None)
    return dataclasses.replace(
        metric, name=name or metric.name or getattr(metric.fn, "__name__", "metric")
    )


def resolve_metrics(metrics: Any, watched: Any) -> tuple[dict[str, Metric], str]:
    """The metrics other than the loss by name, and the name of the one for early stopping."""
    if isinstance(metrics, Mapping):
        named = list(metrics.items())
    else:
        listed = (
            [] if metrics is None else metrics if isinstance(metrics, list | tuple) else [metrics]
        )
        named = [(None, metric) for metric in listed]
    resolved: dict[str, Metric] = {}
    watched_name = LOSS if watched is None else watched if isinstance(watched, str) else None

    def add(given: Any, name: str | None) -> str:
        metric = _resolve(given, name)
        if metric.name in (LOSS, *resolved):
            raise ValueError(
                f"two metrics are called {metric.name!r}; pass a dict of them to name them"
            )
        resolved[str(metric.name)] = metric
        return str(metric.name)

    for name, given in named:
        if given != LOSS:
            added = add(given, name)
            watched_name = added if given is watched else watched_name
    if watched_name not in (LOSS, *resolved):
        watched_name = add(watched, None)
    if watched_name != LOSS and resolved[watched_name].maximize is None:
        raise ValueError(
            f"early stopping needs a direction for {watched_name!r}: use jb.Metric(fn, maximize=...)"
        )
    return resolved, str(watched_name)
