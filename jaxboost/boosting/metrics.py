"""Metrics: what users may pass, and the names of the built-in ones."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxboost.boosting import row_means, scores
from jaxboost.boosting.row_means import Deviance, RowMean
from jaxboost.boosting.scores import Labels, Predictions
from jaxboost.objectives.names import suggestion
from jaxboost.objectives.objective import call_with, keywords_taken

LOSS = "loss"


@dataclasses.dataclass(frozen=True)
class Metric:
    """A score of an evaluation set.

    Attributes:
        fn: `fn(pred, y)` takes NumPy arrays of all rows and returns a number. It also gets
            `sample_weight`, `group`, extras, `hyper` entries and `params`, if it names them.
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


_BUILT_IN = {
    "rmse": Metric(RowMean(row_means.squared, is_root=True), maximize=False),
    "rmsle": Metric(RowMean(row_means.squared_logs, is_root=True), maximize=False),
    "mae": Metric(RowMean(row_means.absolute), maximize=False),
    "poisson-deviance": Metric(Deviance(power=1), maximize=False),
    "gamma-deviance": Metric(Deviance(power=2), maximize=False),
    "tweedie-deviance": Metric(Deviance(power=1.5), maximize=False),
    **dict.fromkeys(("logloss", "mlogloss"), Metric(RowMean(row_means.log_loss), maximize=False)),
    **dict.fromkeys(("error", "merror"), Metric(RowMean(row_means.error), maximize=False)),
    "auc": Metric(scores.auc, maximize=True),
    "aucpr": Metric(scores.aucpr, maximize=True),
    "ndcg": Metric(scores.ndcg, maximize=True),
    "concordance": Metric(scores.concordance, maximize=True),
}
_TAKE_A_NUMBER: dict[str, Callable[[float], Any]] = {  # as in "ndcg@10"
    "ndcg": lambda at: functools.partial(scores.ndcg, at=at),
    "tweedie-deviance": lambda power: Deviance(power=power),
}


def _built_in(name: str) -> Metric:
    stem, _, number = name.partition("@")
    if number and stem in _TAKE_A_NUMBER:
        return dataclasses.replace(_BUILT_IN[stem], fn=_TAKE_A_NUMBER[stem](float(number)))
    if name not in _BUILT_IN:
        raise ValueError(f"unknown metric {name!r}; {suggestion(name, [LOSS, *_BUILT_IN])}")
    return _BUILT_IN[name]


def _resolve(metric: Any, name: str | None) -> Metric:
    if isinstance(metric, str):
        return dataclasses.replace(_built_in(metric), name=name or metric)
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
            f"early stopping needs a direction for {watched_name!r}: use jb.Metric(fn, "
            "maximize=...)"
        )
    return resolved, str(watched_name)
