"""The built-in metrics, in NumPy. Each takes the predictions and labels of a whole set."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int64, Real

Predictions = Float[np.ndarray, "rows *entry"]
Labels = Real[np.ndarray, "rows *label"]
Weights = Float[np.ndarray, " rows"] | None


def _mean(values: Predictions, sample_weight: Weights, y: Labels) -> float:
    """The weighted mean over the labels that are not missing."""
    if values.ndim == 1 and sample_weight is None:
        return float(values.mean(dtype=np.float64))
    weight = np.ones(len(y)) if sample_weight is None else sample_weight.astype(np.float64)
    if values.ndim > 1:
        known = ~np.isnan(y)
        values, weight = values[known], weight[np.nonzero(known)[0]]
    return float((values * weight).sum() / weight.sum())


def _residuals(pred: Predictions, y: Labels) -> Predictions:
    if pred.shape != y.shape:
        raise ValueError(
            f"predictions of shape {pred.shape} cannot be compared with labels of shape {y.shape}"
        )
    return np.subtract(pred, y, dtype=np.float64)


def _classes(name: str, pred: Predictions, y: Labels) -> Int64[np.ndarray, " rows"]:
    if y.ndim != 1 or ((y < 0) | (y >= pred.shape[1]) | (y % 1 != 0)).any():
        raise ValueError(f"{name} needs labels from 0 to {pred.shape[1] - 1}")
    return y.astype(np.int64)


def _require_unit_range(
    name: str, *, pred: Predictions | None = None, y: Labels | None = None
) -> None:
    if pred is not None and (pred.min() < 0 or pred.max() > 1):
        raise ValueError(
            f"{name} needs probabilities; give the objective an inverse_link such as jax.nn.sigmoid"
        )
    if y is not None and ((y < 0) | (y > 1)).any():
        raise ValueError(f"{name} needs labels from 0 to 1")


def rmse(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    return float(np.sqrt(_mean(_residuals(pred, y) ** 2, sample_weight, y)))


def rmsle(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    return rmse(np.log1p(pred), np.log1p(y, dtype=np.float64), sample_weight)


def mae(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    return _mean(np.abs(_residuals(pred, y)), sample_weight, y)


def tweedie_deviance(
    pred: Predictions,
    y: Labels,
    sample_weight: Weights = None,
    exposure: Weights = None,
    *,
    at: float,
) -> float:
    """The mean deviance at power `at`, per unit of exposure if there is one."""
    if exposure is not None:
        y, sample_weight = (
            y / exposure,
            exposure if sample_weight is None else sample_weight * exposure,
        )
    excess, mean, y = _residuals(pred, y), pred.astype(np.float64), y.astype(np.float64)
    if at == 1:
        half = y * np.log(np.where(y > 0, y, 1) / mean) + excess
    elif at == 2:
        half = np.log(mean / y) - excess / mean
    else:
        half = (
            y ** (2 - at) / ((1 - at) * (2 - at))
            - y * mean ** (1 - at) / (1 - at)
            + mean ** (2 - at) / (2 - at)
        )
    return 2 * _mean(half, sample_weight, y)


def logloss(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    _require_unit_range("logloss", pred=pred)
    if pred.ndim > y.ndim:
        likelihood = pred[np.arange(len(y)), _classes("logloss", pred, y)]
        return _mean(-np.log(np.maximum(likelihood, 1e-16)), sample_weight, y)
    _require_unit_range("logloss", y=y)
    positive, negative = np.log(np.maximum(pred, 1e-16)), np.log(np.maximum(1 - pred, 1e-16))
    return _mean(-(y * positive + (1 - y.astype(positive.dtype)) * negative), sample_weight, y)


def error(pred: Predictions, y: Labels, sample_weight: Weights = None) -> float:
    if pred.ndim > y.ndim:
        return _mean(pred.argmax(axis=1) != _classes("error", pred, y), sample_weight, y)
    if pred.dtype.kind != "f":  # the link already gives classes
        return _mean(_residuals(pred, y) != 0, sample_weight, y)
    _require_unit_range("error", pred=pred, y=y)
    return mae(pred > 0.5, y, sample_weight)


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
    if pred.ndim > 1:
        columns = (
            y.T if y.ndim > 1 else _classes(name, pred, y) == np.arange(pred.shape[1])[:, None]
        )
        present = [
            (own, labels) for own, labels in zip(pred.T, columns, strict=True) if (labels > 0).any()
        ]
        return float(
            np.mean([_area(name, area, own, labels, sample_weight) for own, labels in present])
        )
    _require_unit_range(name, y=y)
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


def ndcg(
    pred: Predictions,
    y: Labels,
    group: np.ndarray | None = None,
    sample_weight: Weights = None,
    *,
    at: float = np.inf,
) -> float:
    """The mean over groups, each weighing the mean of its rows, with gains 2**y - 1.

    Tied rows share their discounts, and a group with nothing relevant scores 1.
    """
    if group is None:
        raise ValueError("ndcg needs data with group=")
    _, group, sizes = np.unique(group, return_inverse=True, return_counts=True)
    gain, owner = 2.0 ** y.astype(np.float64) - 1, np.repeat(np.arange(len(sizes)), sizes)
    rank = np.arange(len(y)) - (np.cumsum(sizes) - sizes)[owner]
    discount = np.where(rank < at, 1 / np.log2(rank + 2), 0)
    order = np.lexsort((-pred, group))
    tie = np.cumsum((rank == 0) | (pred[order] != np.roll(pred[order], 1))) - 1
    shared = (np.bincount(tie, discount) / np.bincount(tie))[tie]
    found, ideal = (
        np.bincount(owner, gain[order] * shared),
        np.bincount(owner, gain[np.lexsort((-gain, group))] * discount),
    )
    weight = None if sample_weight is None else np.bincount(group, sample_weight) / sizes
    return float(
        np.average(
            np.divide(found, ideal, out=np.ones_like(ideal), where=ideal > 0), weights=weight
        )
    )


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
    happened = y > 0 if event is None else event > 0
    # In this order, an event is comparable with exactly the rows whose moment comes before its own.
    moment = np.unique(
        2 * np.unique(-np.abs(y.astype(np.float64)), return_inverse=True)[1] + happened,
        return_inverse=True,
    )[1]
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
    events = weight * happened[order]
    pairs = np.sum(events * comparable)
    return float(np.sum(events * (lower + tied / 2)) / pairs) if pairs else np.nan
