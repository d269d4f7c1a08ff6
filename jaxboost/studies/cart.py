"""One CART tree, its cost-complexity pruning path, and the penalty chosen by cross-validation."""

import dataclasses
import heapq
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxboost.data import arrays
from jaxboost.data.dataset import Dataset
from jaxboost.model.model import Model
from jaxboost.objectives.library.regression import squared_error
from jaxboost.studies.folds import make_splits
from jaxboost.training.freezing import Sums
from jaxboost.training.train import train
from jaxboost.trees.forest import Forest
from jaxboost.trees.structure import MAX_DEPTH

PerNode = Float[np.ndarray, " nodes"]

_GAIN_SCALE = 1e6  # so that the least gain is 1e-12 of the labels' variance


def _improvement(left: Sums, right: Sums) -> Any:
    """The fall in squared error, in a form in which nothing large cancels."""
    first, second = left.gradient / left.curvature, right.gradient / right.curvature
    gaps = jnp.where(jnp.abs(first - second) > 1e-6 * jnp.abs(first), first - second, 0)
    return _GAIN_SCALE * jnp.sum(gaps**2 / (1 / left.curvature + 1 / right.curvature))


def _node_sums(model: Model, data: Dataset) -> tuple[PerNode, np.ndarray, PerNode]:
    """For the rows that pass each node: their weight, and the weighted sums of y and of y²."""
    leaves, y = model.leaves(data.X)[:, 0], data.y.reshape(len(data), -1)
    weight = np.ones(len(y)) if data.sample_weight is None else data.sample_weight
    terms = np.column_stack([np.ones(len(y)), y, (y * y).sum(axis=1)])[data.counted]
    sums = np.zeros((len(model.forest.left), terms.shape[1]))
    np.add.at(sums, leaves[data.counted], weight[data.counted, None] * terms)
    for parents, left in reversed(list(model.forest.levels())):
        sums[parents] = sums[left] + sums[left + 1]
    return sums[:, 0], sums[:, 1:-1], sums[:, -1]


def _collapse_penalties(forest: Forest, gains: PerNode) -> PerNode:
    """The least penalty per leaf at which each node is no longer a split: Breiman's weakest link.

    A split takes with it those below whose own penalty is greater than the average of them all.
    """
    penalties = np.zeros(len(gains))
    below: dict[int, list[tuple[float, float, int]]] = {}
    for node in np.flatnonzero(forest.left)[::-1].tolist():
        few, groups = sorted((below.pop(forest.left[node] + side, []) for side in (0, 1)), key=len)
        for group in few:
            heapq.heappush(groups, group)
        total, count = float(gains[node]), 1
        while groups and -groups[0][0] > total / count:
            _, more, number = heapq.heappop(groups)
            total, count = total + more, count + number
        heapq.heappush(groups, (-total / count, total, count))
        penalties[node], below[node] = total / count, groups
    for parents, left in forest.levels():
        for child in (left, left + 1):
            penalties[child] = np.minimum(penalties[child], penalties[parents])
    return penalties


@dataclasses.dataclass(frozen=True)
class _Tree:
    """Unpruned, with every node's mean and every split's fall in squared error."""

    model: Model
    penalties: PerNode

    def by_penalty(self, changes: PerNode, alphas: np.ndarray) -> np.ndarray:
        """For each penalty, the sum of some changes over the splits that are left."""
        order = np.argsort(self.penalties)
        rest = np.append(np.cumsum(changes[order][::-1])[::-1], 0)
        return rest[np.searchsorted(self.penalties[order], alphas, side="right")]

    def errors(self, data: Dataset, alphas: np.ndarray) -> np.ndarray:
        """The mean squared error of each pruned tree."""
        (weight, total, squares), forest = _node_sums(self.model, data), self.model.forest
        own = squares - (forest.value * (2 * total - weight[:, None] * forest.value)).sum(axis=1)
        changes = np.where(
            forest.left > 0,
            own[forest.left] + own[np.minimum(forest.left + 1, len(own) - 1)] - own,
            0,
        )
        return np.maximum(own[0] + self.by_penalty(changes, alphas), 0) / weight[0]


def _grow(data: Dataset, params: dict[str, Any]) -> _Tree:
    n_outputs = data.y[0].size
    shared: Any = {"multi_strategy": "multi_output_tree"} if n_outputs > 1 else {}
    plain: Any = {"n_estimators": 1, "update": "gradient", "min_child_weight": 0, "base_score": 0}
    model = train(
        squared_error(n_outputs), data, split_criterion=_improvement, **plain, **shared, **params
    )
    (weight, total, _), forest = _node_sums(model, data), model.forest
    means, gains = total / weight[:, None], np.zeros(len(weight))
    splits, left = np.flatnonzero(forest.left), forest.left[forest.left > 0]
    gaps = ((means[left] - means[left + 1]) ** 2).sum(axis=1)
    gains[splits] = gaps / (1 / weight[left] + 1 / weight[left + 1])
    forest = forest._replace(value=means, gain=gains.astype(np.float32))
    learnt: Any = {"forest": forest, "intercept": np.zeros(n_outputs), "history": {}, "memory": ()}
    wide = {
        name: getattr(model.contents, name).astype(float)
        for name in ("params", "momentum", "kept_shares", "weights")
    }
    return _Tree(
        Model(model.contents._replace(**learnt, **wide)),
        _collapse_penalties(forest, gains / weight[0]),
    )


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Cart:
    """What `cart` found. Each array has an entry per pruned tree, from the largest to the root.

    Attributes:
        alphas: The least penalty per leaf that gives the tree.
        impurities: Its mean squared error or Gini index on the training rows.
        n_leaves: Its size.
        cv_errors: Its cross-validated mean squared error or Brier score, if there were folds.
        alpha: The penalty with the least of those, or else 0.
        classes: For the Gini index, the labels, whose shares the models predict.
    """

    alphas: np.ndarray
    impurities: np.ndarray
    n_leaves: np.ndarray
    cv_errors: np.ndarray | None
    alpha: float
    classes: np.ndarray | None
    _tree: _Tree
    _centre: np.ndarray
    _scale: float

    def pruned(self, alpha: float | None = None) -> Model:
        """The tree for a penalty, by default the chosen one."""
        forest, penalties = self._tree.model.forest, self._tree.penalties * self._scale**2
        is_split = (forest.left > 0) & (penalties > (self.alpha if alpha is None else alpha))
        nodes = np.append(0, forest.left[is_split, None] + np.arange(2))
        forest, is_split = (
            Forest(np.array([len(nodes)], np.int32), *(own[nodes] for own in forest[1:])),
            is_split[nodes],
        )
        of_splits = ("feature", "threshold", "missing_left", "gain", "is_blurred", "categories")
        for name in of_splits:
            getattr(forest, name)[~is_split] = 0
        forest = forest._replace(
            left=np.where(is_split, 2 * np.cumsum(is_split) - 1, 0).astype(np.int32),
            value=np.where(is_split[:, None], 0, forest.value * self._scale),
            gain=forest.gain * np.float32(self._scale**2),
        )
        return Model(self._tree.model.contents._replace(forest=forest, intercept=self._centre))

    def predict(self, X: Any) -> np.ndarray:
        """The chosen tree's means, or its commonest classes."""
        found = self.pruned().predict(X)
        return (
            found
            if self.classes is None
            else self.classes[found.reshape(len(found), -1).argmax(axis=1)]
        )

    def __repr__(self) -> str:
        n_leaves = self.n_leaves[np.searchsorted(self.alphas, self.alpha, side="right") - 1]
        return f"Cart(alpha={self.alpha:.4g}, with {n_leaves} of {self.n_leaves[0]} leaves)"


def cart(
    X: Any,
    y: Any,
    *,
    criterion: str = "squared_error",
    cv: Any = 5,
    sample_weight: Any = None,
    max_depth: int = MAX_DEPTH,
    min_child_samples: int = 1,
    tree_method: str = "exact",
) -> Cart:
    """Grow one tree until its leaves are pure, and find the best way to prune it.

    Args:
        X: Features.
        y: Numbers, or for `"gini"` any class labels.
        criterion: `"squared_error"` or `"gini"`, which is the squared error of one-hot labels.
        cv: As for `sweep`, or None to leave the tree unpruned.
        sample_weight: A weight per row.
        max_depth: At most 30.
        min_child_samples: The fewest rows in a leaf.
        tree_method: `"hist"` takes categories and sparse matrices too.
    """
    if criterion not in ("squared_error", "gini"):
        raise ValueError(f"criterion must be 'squared_error' or 'gini', not {criterion!r}")
    classes, labels = (
        np.unique(np.ravel(y), return_inverse=True) if criterion == "gini" else (None, y)
    )
    if classes is not None:
        arrays.refuse_rows(
            "y", np.ravel(y), (classes != classes)[labels], "every row needs a class"
        )
    data = Dataset(X, labels, sample_weight=sample_weight)
    options: Any = {"repeats": 1, "stratify": None, "validation_fraction": None, "split_seed": 0}
    splits = [] if cv is None else make_splits(data, cv, **options)
    targets = (
        data.y.astype(float)
        if classes is None
        else (data.y[:, None] == np.arange(len(classes))).astype(float)
    )
    centre = targets[data.counted].mean(axis=0) if classes is None else np.zeros(len(classes))
    scale = float((targets[data.counted] - centre).std()) or 1.0 if classes is None else 1.0
    data.y = arrays.per_row("y", (targets - centre) / scale, len(data))

    params = {
        "max_depth": max_depth,
        "min_child_samples": min_child_samples,
        "tree_method": tree_method,
    }
    tree = _grow(data, params)
    is_split = tree.model.forest.left > 0
    alphas, cv_errors, best = np.unique(np.append(0, tree.penalties[is_split])), None, 0
    if splits:
        # Each pruned tree stands for a range of penalties, and is tried at their geometric middle.
        middles = np.append(np.sqrt(alphas[:-1] * alphas[1:]), np.inf)
        errors = [
            _grow(data.subset(own.train), params).errors(data.subset(own.test), middles)
            for own in splits
        ]
        cv_errors = np.average(errors, 0, [len(own.test) for own in splits]) * scale**2
        best = len(alphas) - 1 - int(np.argmin(cv_errors[::-1]))
    impurities, n_leaves = (
        tree.errors(data, alphas) * scale**2,
        1 + tree.by_penalty(1 * is_split, alphas),
    )
    alphas = alphas * scale**2
    return Cart(
        alphas,
        impurities,
        n_leaves,
        cv_errors,
        float(alphas[best]),
        classes,
        tree,
        np.atleast_1d(centre),
        scale,
    )
