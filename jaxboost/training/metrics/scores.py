"""The built-in metrics that rank a whole set, in NumPy."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int64, Real

from jaxboost.objectives.library.survival import times_and_events
from jaxboost.training.metrics.row_means import as_classes, as_shares, refuse_classes

Predictions = Float[np.ndarray, "rows *entry"]
Labels = Real[np.ndarray, "rows *label"]
Weights = Float[np.ndarray, " rows"] | None


def _area(
    name: str,
    area: Callable[[np.ndarray, np.ndarray], float],
    pred: Predictions,
    y: Labels,
    sample_weight: Weights,
) -> float:
    """Apply `area` to the weights of positives and of negatives at or above each distinct score.

    Several classes or labels are each scored against the rest, and averaged.
    """
    refuse_classes(name, pred)
    if pred.ndim > 1:
        columns = (
            y.T
            if y.ndim > 1
            else as_classes(np, name, pred, y) == np.arange(pred.shape[1])[:, None]
        )
        present = [
            (own, labels) for own, labels in zip(pred.T, columns, strict=True) if (labels > 0).any()
        ]
        return float(
            np.mean([_area(name, area, own, labels, sample_weight) for own, labels in present])
        )
    as_shares(np, name, y)
    order = np.flatnonzero(~np.isnan(y))
    order = order[np.argsort(-pred[order])]
    ranked, weight = pred[order], 1.0 if sample_weight is None else sample_weight[order]
    ends = np.append(np.flatnonzero(ranked[1:] != ranked[:-1]), len(order) - 1)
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
        return float(np.trapezoid(positives / positives[-1], negatives / negatives[-1]))

    return _area("auc", area, pred, y, sample_weight)


def aucpr(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    def area(positives: np.ndarray, negatives: np.ndarray) -> float:
        precision = positives[1:] / (positives + negatives)[1:]
        return float(np.sum(precision * np.diff(positives)) / positives[-1])

    return _area("aucpr", area, pred, y, sample_weight)


def _earlier_weight(
    keys: Int64[np.ndarray, " rows"], weight: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, " rows"]:
    """For each row, the weight of the rows before it that have the same key."""
    order = np.argsort(keys, kind="stable")
    running = np.cumsum(weight[order]) - weight[order]
    earlier = np.empty_like(running)
    earlier[order] = running - running[np.searchsorted(keys[order], keys[order])]
    return earlier


def concordance(
    pred: Predictions, y: Labels, sample_weight: Weights = None, event: np.ndarray | None = None
) -> float:
    """Harrell's C for risks, with labels as for `objectives.cox`."""
    times, events = times_and_events(y, event)
    happened = events > 0
    # In this order, an event is comparable with exactly the rows whose moment comes before its own.
    latest_first = np.unique(-np.abs(times.astype(np.float64)), return_inverse=True)[1]
    moment = np.unique(2 * latest_first + happened, return_inverse=True)[1]
    risk = np.unique(pred, return_inverse=True)[1]
    order = np.lexsort((-risk, moment))
    moment, risk = moment[order], risk[order]
    weight = np.ones(len(y)) if sample_weight is None else sample_weight[order].astype(np.float64)
    lower = np.zeros(len(y))
    for bit in range(int(risk.max()).bit_length()):
        is_high = risk >> bit & 1
        lower += is_high * _earlier_weight(risk >> (bit + 1), weight * (1 - is_high))
    tied = _earlier_weight(risk, weight) - _earlier_weight(moment * len(y) + risk, weight)
    comparable = np.cumsum(weight) - weight - _earlier_weight(moment, weight)
    event_weight = weight * happened[order]
    pairs = np.sum(event_weight * comparable)
    return float(np.sum(event_weight * (lower + tied / 2)) / pairs) if pairs else np.nan
