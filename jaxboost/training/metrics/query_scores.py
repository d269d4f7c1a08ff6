"""The built-in metrics of the order of the rows within each group, in NumPy.

Each is a mean over groups, and a group weighs the mean of its rows' weights. Where rows tie, it is
the mean over all of their orders, so that the order of the data cannot flatter a model.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int64

from jaxboost.training.metrics.scores import Labels, Predictions, Weights

ByPlace = Float[np.ndarray, " places"]
GroupIds = Int[np.ndarray, " rows"]
ByGroup = Float[np.ndarray, " groups"]

_XGBOOST_CUTOFF = 32  # the rows of a group that XGBoost scores if the name has no "@"


class _Ranking(NamedTuple):
    """The rows in order of group, and then of falling prediction."""

    rows: Int64[np.ndarray, " places"]
    group: Int64[np.ndarray, " places"]  # numbered from 0
    rank: Int64[np.ndarray, " places"]  # within the group, from 0
    tie: Int64[np.ndarray, " places"]  # equal for rows of one group and prediction

    def sum_by_group(self, values: np.ndarray) -> ByGroup:
        return np.bincount(self.group, values)

    def sum_of_tie(self, values: np.ndarray) -> ByPlace:
        """Give each place the sum over the places that tie with it."""
        return np.bincount(self.tie, values)[self.tie]

    def mean_of_tie(self, values: np.ndarray) -> ByPlace:
        return self.sum_of_tie(values) / np.bincount(self.tie)[self.tie]

    def mean_of_groups(self, scores: ByGroup, sample_weight: Weights) -> float:
        if sample_weight is None:
            return float(scores.mean())
        weight = self.sum_by_group(sample_weight[self.rows]) / np.bincount(self.group)
        return float(np.average(scores, weights=weight))


def _ranking(name: str, pred: Predictions, group: GroupIds | None) -> _Ranking:
    """Rank the rows within their groups. `name` is the metric's, for errors."""
    if group is None:
        raise ValueError(f"{name} needs data with group=")
    if pred.ndim != 1:
        raise ValueError(f"{name} needs one prediction a row, not shape {pred.shape}")
    _, group, sizes = np.unique(group, return_inverse=True, return_counts=True)
    rows = np.lexsort((-pred, group))
    rank = np.arange(len(rows)) - (np.cumsum(sizes) - sizes)[group[rows]]
    starts_tie = (rank == 0) | (pred[rows] != np.roll(pred[rows], 1))
    return _Ranking(rows=rows, group=group[rows], rank=rank, tie=np.cumsum(starts_tie) - 1)


def _relevance(name: str, y: Labels) -> Float[np.ndarray, " rows"]:
    if y.ndim != 1 or not np.isin(y, (0, 1)).all():
        raise ValueError(f"{name} needs labels of 0 and 1; ndcg takes grades")
    return y.astype(np.float64)


def _shares(achieved: ByGroup, possible: ByGroup, if_irrelevant: float) -> ByGroup:
    """Divide each group's score by its best possible one, unless that is 0."""
    return np.divide(
        achieved, possible, out=np.full_like(achieved, if_irrelevant), where=possible > 0
    )


def ndcg(
    pred: Predictions,
    y: Labels,
    group: GroupIds | None = None,
    sample_weight: Weights = None,
    *,
    at: float = np.inf,
    if_irrelevant: float = 1,
) -> float:
    """Compute the normalised discounted cumulative gain, with gains 2**y - 1.

    A group with nothing relevant scores `if_irrelevant`.
    """
    ranking = _ranking("ndcg", pred, group)
    gain = 2.0 ** y[ranking.rows].astype(np.float64) - 1
    discount = np.where(ranking.rank < at, 1 / np.log2(ranking.rank + 2), 0)
    achieved = ranking.sum_by_group(gain * ranking.mean_of_tie(discount))
    ideal = ranking.sum_by_group(gain[np.lexsort((-gain, ranking.group))] * discount)
    return ranking.mean_of_groups(_shares(achieved, ideal, if_irrelevant), sample_weight)


def precision(
    pred: Predictions,
    y: Labels,
    group: GroupIds | None = None,
    sample_weight: Weights = None,
    *,
    at: float = _XGBOOST_CUTOFF,
) -> float:
    """Compute the share of a group's first `at` rows that are relevant."""
    ranking = _ranking("pre", pred, group)
    chance = ranking.mean_of_tie(_relevance("pre", y)[ranking.rows])
    is_shown = ranking.rank < at
    scores = ranking.sum_by_group(chance * is_shown) / ranking.sum_by_group(is_shown)
    return ranking.mean_of_groups(scores, sample_weight)


def mean_average_precision(
    pred: Predictions,
    y: Labels,
    group: GroupIds | None = None,
    sample_weight: Weights = None,
    *,
    at: float = _XGBOOST_CUTOFF,
    if_irrelevant: float = 1,
) -> float:
    """Compute the mean of the precision at each relevant row among a group's first `at`."""
    ranking = _ranking("map", pred, group)
    relevant = _relevance("map", y)[ranking.rows]
    places = np.arange(len(y))
    start_of_tie = np.searchsorted(ranking.tie, ranking.tie)
    hits_before = np.cumsum(relevant) - relevant
    hits_before_tie = hits_before[start_of_tie] - hits_before[places - ranking.rank]
    # Given that a place holds a relevant row, the tie's others are spread over its other places.
    other_hits = ranking.sum_of_tie(relevant) - 1
    other_places = np.maximum(np.bincount(ranking.tie)[ranking.tie] - 1, 1)
    hits = hits_before_tie + (places - start_of_tie) * other_hits / other_places + 1
    terms = ranking.mean_of_tie(relevant) * hits / (ranking.rank + 1)
    achieved = ranking.sum_by_group(terms * (ranking.rank < at))
    possible = np.minimum(ranking.sum_by_group(relevant), at)
    return ranking.mean_of_groups(_shares(achieved, possible, if_irrelevant), sample_weight)
