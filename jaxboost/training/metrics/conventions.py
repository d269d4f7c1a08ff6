"""Calling a metric that was written for scikit-learn, which puts the labels first."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxboost.training.metrics.row_means import as_probabilities
from jaxboost.training.metrics.scores import Labels, Predictions

MetricFunction = Callable[..., Any]

_NAMES_OF_LABELS = (
    *("y", "y_true", "y_test", "y_val", "y_valid", "y_obs", "ytrue", "labels_true", "t"),
    *("label", "labels", "target", "targets", "true", "truth", "actual", "observed"),
)
_PARTS_OF_NAMES_OF_PREDICTIONS = ("pred", "prob", "hat")
_CLASSIFICATION = "sklearn.metrics._classification"
_RANKING = "sklearn.metrics._ranking"


def unwrapped(function: MetricFunction) -> MetricFunction:
    """Find the function inside any `functools.partial`."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _name_of(function: MetricFunction) -> str:
    return getattr(unwrapped(function), "__name__", "metric")


def _module_of(function: MetricFunction) -> str:
    return getattr(unwrapped(function), "__module__", None) or ""


def _first_two_parameters(function: MetricFunction) -> tuple[str, str]:
    """Give the names of the first two parameters in lower case, or "" for one that is absent."""
    names = [*inspect.signature(function).parameters, "", ""]
    first, second = names[:2]
    return first.lower(), second.lower()


def is_scikit_learns(function: MetricFunction) -> bool:
    return _module_of(function).startswith("sklearn.metrics")


def _names_predictions(name: str) -> bool:
    return any(part in name for part in _PARTS_OF_NAMES_OF_PREDICTIONS)


def takes_labels_first(function: MetricFunction) -> bool:
    """Whether a function is one of scikit-learn's, or names its arguments in that order."""
    first, second = _first_two_parameters(function)
    if first == "estimator":
        raise TypeError(
            "a scikit-learn scorer needs an estimator; pass the metric function, such as "
            "sklearn.metrics.r2_score"
        )
    if is_scikit_learns(function):
        return True
    if _names_predictions(first) != _names_predictions(second):
        return _names_predictions(second)
    return first in _NAMES_OF_LABELS and second not in _NAMES_OF_LABELS


def takes_margins(function: MetricFunction) -> bool:
    """Whether a function wants what scikit-learn calls the decision function."""
    _, second = _first_two_parameters(function)
    return second == "pred_decision"


def is_maximized(function: MetricFunction) -> bool | None:
    """Whether higher is better, as scikit-learn's names show; None for other functions."""
    if not is_scikit_learns(function):
        return None
    if _name_of(function).endswith(("_score", "_corrcoef")):
        return True
    return False if _name_of(function).endswith(("_error", "_loss", "_deviance")) else None


def fixed_keywords(function: MetricFunction) -> set[str]:
    """List the keywords that `functools.partial` has set, which must not be overridden."""
    return set(function.keywords) if isinstance(function, functools.partial) else set()


def _as_expected(function: MetricFunction, pred: Predictions, y: Labels) -> np.ndarray:
    """Put probabilities in the form that one of scikit-learn's metrics for classes takes."""
    name = _name_of(function)
    if _module_of(function) not in (_CLASSIFICATION, _RANKING) or pred.dtype.kind != "f":
        return pred
    has_column_per_class = pred.ndim > y.ndim
    _, second = _first_two_parameters(function)
    if second in ("y_pred", "y2") and "log_loss" not in name:
        if has_column_per_class:
            return pred.argmax(axis=1)
        return (as_probabilities(np, name, pred) > 0.5).astype(int)
    if has_column_per_class and pred.shape[1] == 2:
        return pred[:, 1] - pred[:, 0] if takes_margins(function) else pred[:, 1]
    return pred


def call_metric(
    function: MetricFunction, pred: Predictions, y: Labels, keywords: Mapping[str, Any]
) -> Any:
    """Call a metric with its arguments in the order and form that it takes them."""
    if not takes_labels_first(function):
        return function(pred, y, **keywords)
    if is_scikit_learns(function):  # which refuses an array without axes, as a `hyper` entry can be
        keywords = {
            name: value.item() if getattr(value, "shape", None) == () else value
            for name, value in keywords.items()
        }
    return function(y, _as_expected(function, pred, y), **keywords)
