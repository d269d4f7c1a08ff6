"""The built-in metrics that rank a whole set, in NumPy."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int64, Real

from jaxboost.objectives.library.survival import times_and_events
from jaxboost.training.metrics.row_means import as_classes, as_shares, refuse_classes

Predictions = Float[np.ndarray, "rows *entry"]
Labels = Real[np.ndarray, "rows *label"]
Weights = Float[np.ndarray, " rows"] | None

# The total weight of the rows of one class that score at least each threshold, from the highest.
Cumulative = Float[np.ndarray, " thresholds"]


def dense_ranks(values: Real[np.ndarray, " rows"]) -> Int64[np.ndarray, " rows"]:
    """Number the distinct values 0, 1, 2 and so on from the least, and give each row's number."""
    _, ranks = np.unique(values, return_inverse=True)
    return ranks


def _area(
    name: str,
    area: Callable[[Cumulative, Cumulative], float],
    pred: Predictions,
    y: Labels,
    sample_weight: Weights,
) -> float:
    """Apply `area` to the weights of positives and of negatives at or above each distinct score.

    Several classes or labels are each scored against the rest, and averaged.
    """
    refuse_classes(name, pred)
    if pred.ndim > 1:
        if y.ndim > 1:
            label_columns = y.T
        else:
            label_columns = as_classes(np, name, pred, y) == np.arange(pred.shape[1])[:, None]
        areas = [
            _area(name, area, scores, labels, sample_weight)
            for scores, labels in zip(pred.T, label_columns, strict=True)
            if (labels > 0).any()
        ]
        return float(np.mean(areas))
    as_shares(np, name, y)  # checks their range
    labelled = np.flatnonzero(~np.isnan(y))
    order = labelled[np.argsort(-pred[labelled])]
    ranked = pred[order]
    weight = 1.0 if sample_weight is None else sample_weight[order]
    # No threshold can part rows of equal score, so the curve has a point only after the last.
    ends_of_ties = np.append(np.flatnonzero(ranked[1:] != ranked[:-1]), len(order) - 1)
    positive = y[order].astype(np.float64)
    positives = np.cumsum(positive * weight)[ends_of_ties]
    negatives = np.cumsum((1 - positive) * weight)[ends_of_ties]
    if positives[-1] == 0 or negatives[-1] == 0:
        raise ValueError(f"{name} needs both positive and negative labels")
    return float(area(np.append(0, positives), np.append(0, negatives)))


def auc(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    """Compute the area under the ROC curve."""

    def area(positives: Cumulative, negatives: Cumulative) -> float:
        return float(np.trapezoid(positives / positives[-1], negatives / negatives[-1]))

    return _area("auc", area, pred, y, sample_weight)


def aucpr(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    """Compute the area under the curve of precision against recall, as average precision."""

    def area(positives: Cumulative, negatives: Cumulative) -> float:
        precision = positives[1:] / (positives + negatives)[1:]
        return float(np.sum(precision * np.diff(positives)) / positives[-1])

    return _area("aucpr", area, pred, y, sample_weight)


def _earlier_weight(
    keys: Int64[np.ndarray, " rows"], weight: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, " rows"]:
    """Sum, for each row, the weights of the rows before it that have the same key."""
    order = np.argsort(keys, kind="stable")
    running = np.cumsum(weight[order]) - weight[order]
    earlier = np.empty_like(running)
    earlier[order] = running - running[np.searchsorted(keys[order], keys[order])]
    return earlier


def concordance(
    pred: Predictions, y: Labels, sample_weight: Weights = None, event: np.ndarray | None = None
) -> float:
    """Compute Harrell's C: the share of comparable pairs in which the riskier row fails first.

    The labels are as for `objectives.cox`. A tie in risk counts as a half.
    """
    times, events = times_and_events(y, event)
    happened = events > 0
    # In this order, an event is comparable with exactly the rows whose moment comes before its own.
    latest_first = dense_ranks(-np.abs(times.astype(np.float64)))
    moment = dense_ranks(2 * latest_first + happened)
    risk = dense_ranks(pred)
    order = np.lexsort((-risk, moment))
    moment = moment[order]
    risk = risk[order]
    weight = np.ones(len(y)) if sample_weight is None else sample_weight[order].astype(np.float64)
    # An earlier row has a lower risk if, at the first bit in which they differ, it has the 0.
    # Counting those bit by bit avoids looking at every pair.
    lower = np.zeros(len(y))
    for bit in range(int(risk.max()).bit_length()):
        is_high = risk >> bit & 1
        lower += is_high * _earlier_weight(risk >> (bit + 1), weight * (1 - is_high))
    tied = _earlier_weight(risk, weight) - _earlier_weight(moment * len(y) + risk, weight)
    comparable = np.cumsum(weight) - weight - _earlier_weight(moment, weight)
    event_weight = weight * happened[order]
    pairs = np.sum(event_weight * comparable)
    return float(np.sum(event_weight * (lower + tied / 2)) / pairs) if pairs else np.nan
