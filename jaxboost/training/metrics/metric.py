"""Metrics: what users may pass, and the names of the built-in ones."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from jaxboost.objectives.links import is_positive
from jaxboost.objectives.names import suggestion
from jaxboost.objectives.objective import Objective, keywords_taken
from jaxboost.training.metrics import conventions, loss_scores, query_scores, row_means, scores
from jaxboost.training.metrics.row_means import Deviance, ErrorAt, RowMean
from jaxboost.training.metrics.scores import Labels, Predictions

LOSS = "loss"


@dataclasses.dataclass(frozen=True)
class Metric:
    """A score of an evaluation set.

    Attributes:
        fn: `fn(pred, y)` takes NumPy arrays of all rows and returns a number. It also gets
            `sample_weight`, `group`, extras, `hyper` entries and `params`, if it names them.
            One of scikit-learn's functions gets the labels first, and so does any whose arguments
            are named in that order, as in `(y_true, y_pred)`.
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
        conventions.takes_labels_first(self.fn)  # refuses a scorer

    def names_taken(self, offered: Iterable[str]) -> set[str]:
        """Find those of the offered keywords that the function takes."""
        return keywords_taken(self.fn, offered, 2) - conventions.fixed_keywords(self.fn)

    def score(self, pred: Predictions, y: Labels, keywords: Mapping[str, object]) -> float:
        """Call the function, with those of the keywords that it takes."""
        taken = {name: keywords[name] for name in self.names_taken(keywords)}
        value = np.asarray(conventions.call_metric(self.fn, pred, y, taken))
        if value.size != 1:
            raise ValueError(
                f"the metric {self.name!r} must return one number, not shape {value.shape}"
            )
        return float(value.item())


MetricLike = str | Metric | Callable[..., Any]
Metrics = MetricLike | Sequence[MetricLike] | Mapping[str, MetricLike]

_BUILT_IN = {
    "rmse": Metric(RowMean(row_means.squared, is_root=True), maximize=False),
    "rmsle": Metric(RowMean(row_means.squared_logs, is_root=True), maximize=False),
    "mae": Metric(RowMean(row_means.absolute), maximize=False),
    "mape": Metric(RowMean(row_means.relative), maximize=False),
    "mphe": Metric(loss_scores.pseudo_huber, maximize=False),
    "quantile": Metric(loss_scores.quantile, maximize=False),
    "expectile": Metric(loss_scores.expectile, maximize=False),
    "poisson-nloglik": Metric(loss_scores.poisson, maximize=False),
    "gamma-nloglik": Metric(loss_scores.gamma, maximize=False),
    "tweedie-nloglik": Metric(loss_scores.tweedie, maximize=False),
    "cox-nloglik": Metric(loss_scores.cox, maximize=False, on="margin"),
    "aft-nloglik": Metric(loss_scores.aft, maximize=False, on="margin"),
    "poisson-deviance": Metric(Deviance(power=1), maximize=False),
    "gamma-deviance": Metric(Deviance(power=2), maximize=False),
    "tweedie-deviance": Metric(Deviance(power=1.5), maximize=False),
    **dict.fromkeys(("logloss", "mlogloss"), Metric(RowMean(row_means.log_loss), maximize=False)),
    **dict.fromkeys(("error", "merror"), Metric(RowMean(row_means.error), maximize=False)),
    "auc": Metric(scores.auc, maximize=True),
    "aucpr": Metric(scores.aucpr, maximize=True),
    "ndcg": Metric(query_scores.ndcg, maximize=True),
    "map": Metric(query_scores.mean_average_precision, maximize=True),
    "pre": Metric(query_scores.precision, maximize=True),
    "concordance": Metric(scores.concordance, maximize=True),
}
# What the number in a name such as "ndcg@10" sets.
_KEYWORD_OF_NUMBER = {
    **dict.fromkeys(("ndcg", "map", "pre"), "at"),
    **dict.fromkeys(("quantile", "expectile"), "alpha"),
    **dict.fromkeys(("tweedie-deviance", "tweedie-nloglik"), "power"),
    "error": "threshold",
    "mphe": "delta",
}
_ROW_MEANS_WITH_A_NUMBER: dict[str, Callable[..., RowMean]] = {
    "error": ErrorAt,
    "tweedie-deviance": Deviance,
}
_RANGES = {"at": (0, np.inf), "alpha": (0, 1), "delta": (0, np.inf)}
_AREAS = (scores.auc, scores.aucpr)
_RANK_METRICS = (
    *_AREAS,
    query_scores.ndcg,
    query_scores.mean_average_precision,
    query_scores.precision,
)


def _number_in(name: str, keyword: str, text: str) -> float:
    """Read the number after the "@" in a metric's name, and check its range."""
    low, high = _RANGES.get(keyword, (-np.inf, np.inf))
    try:
        number = float(text)
    except ValueError:
        number = np.nan
    if not low < number < high:
        raise ValueError(f"in the metric {name!r}, @ needs a number above {low} and below {high}")
    return number


def _built_in(name: str) -> Metric:
    """Make the metric for a name such as "rmse", "error@0.7" or "ndcg@10-"."""
    keywords: dict[str, float] = {}
    stem, has_number, number = name.removesuffix("-").partition("@")
    if name.endswith("-"):
        keywords["if_irrelevant"] = 0
    is_built_in = stem in (_KEYWORD_OF_NUMBER if has_number else _BUILT_IN)
    if not is_built_in or (keywords and stem not in ("ndcg", "map")):
        raise ValueError(f"unknown metric {name!r}; {suggestion(name, [LOSS, *_BUILT_IN])}")
    if has_number:
        keywords[_KEYWORD_OF_NUMBER[stem]] = _number_in(name, _KEYWORD_OF_NUMBER[stem], number)
    metric = _BUILT_IN[stem]
    if not keywords:
        return metric
    if stem in _ROW_MEANS_WITH_A_NUMBER:
        return dataclasses.replace(metric, fn=_ROW_MEANS_WITH_A_NUMBER[stem](**keywords))
    return dataclasses.replace(metric, fn=functools.partial(metric.fn, **keywords))


def _resolve(metric: MetricLike, name: str | None) -> Metric:
    """Turn a name or a function into a `Metric` that has a name."""
    if isinstance(metric, str):
        return dataclasses.replace(_built_in(metric), name=name or metric)
    if not isinstance(metric, Metric):
        metric = Metric(metric, maximize=conventions.is_maximized(metric))
    if conventions.takes_margins(metric.fn):
        metric = dataclasses.replace(metric, on="margin")
    return dataclasses.replace(
        metric, name=name or metric.name or getattr(metric.fn, "__name__", "metric")
    )


def refuse_pooled_queries(metrics: Mapping[str, Metric]) -> None:
    """Refuse the areas under curves, which XGBoost takes within groups under the same names."""
    for name, metric in metrics.items():
        if metric.fn in _AREAS:
            raise ValueError(
                f"{name!r} is ambiguous for data with groups, since XGBoost takes it within each. "
                "Within groups, use 'ndcg' or 'map'; over all rows, pass "
                "sklearn.metrics.roc_auc_score or average_precision_score"
            )


def suited_to(objective: Objective, metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    """Adapt those built-in metrics that depend on the objective, and keep the others."""
    if objective.coupling == "group":
        refuse_pooled_queries(metrics)

    def suited(metric: Metric) -> Metric:
        if metric.fn is loss_scores.aft:
            return dataclasses.replace(metric, fn=loss_scores.aft_under(objective))
        if (
            objective.inverse_link is is_positive
            and conventions.unwrapped(metric.fn) in _RANK_METRICS
        ):
            return dataclasses.replace(metric, on="margin")  # the classes would nearly all tie
        return metric

    return {name: suited(metric) for name, metric in metrics.items()}


def _with_names(metrics: Metrics | None) -> list[tuple[str | None, MetricLike]]:
    """Pair each metric with the name that the user gave it, if any."""
    if metrics is None:
        return []
    if isinstance(metrics, Mapping):
        return list(metrics.items())
    if isinstance(metrics, list | tuple):
        return [(None, metric) for metric in metrics]
    return [(None, cast(MetricLike, metrics))]


def resolve_metrics(
    metrics: Metrics | None, watched: MetricLike | None
) -> tuple[dict[str, Metric], str]:
    """Resolve the metrics, and the one that early stopping watches, which is added if need be.

    Returns:
        The metrics other than the loss, by name, and the name of the one that is watched.
    """
    resolved: dict[str, Metric] = {}

    def add(requested: MetricLike, name: str | None) -> str:
        metric = _resolve(requested, name)
        if metric.name in (LOSS, *resolved):
            raise ValueError(
                f"two metrics are called {metric.name!r}; pass a dict of them to name them"
            )
        resolved[str(metric.name)] = metric
        return str(metric.name)

    if watched is None:
        watched = LOSS
    watched_name = watched if isinstance(watched, str) else None
    for name, requested in _with_names(metrics):
        if requested != LOSS:
            added_name = add(requested, name)
            if requested is watched:
                watched_name = added_name
    if watched_name not in (LOSS, *resolved):
        watched_name = add(watched, None)
    if watched_name != LOSS and resolved[watched_name].maximize is None:
        raise ValueError(
            f"early stopping needs a direction for {watched_name!r}: use jb.Metric(fn, "
            "maximize=...)"
        )
    return resolved, str(watched_name)
