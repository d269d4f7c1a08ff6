"""One CART tree, its cost-complexity pruning path, and the penalty chosen by cross-validation."""

import dataclasses
import heapq
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int64, Real

from jaxboost.data import arrays
from jaxboost.data.dataset import Dataset
from jaxboost.model.model import Model
from jaxboost.objectives.library.regression import squared_error
from jaxboost.studies.folds import CrossValidation, Split, make_splits
from jaxboost.training.freezing import Sums
from jaxboost.training.keywords import TrainParams
from jaxboost.training.train import train
from jaxboost.trees.forest import Forest
from jaxboost.trees.structure import MAX_DEPTH

PerNode = Float[np.ndarray, " nodes"]
PerAlpha = Float[np.ndarray, " alphas"]  # for each of some penalties per leaf

_GAIN_SCALE = 1e6  # so that the least gain is 1e-12 of the labels' variance
_SPLIT_FIELDS = ("feature", "threshold", "missing_left", "gain", "is_blurred", "categories")


def _fall_in_squared_error(left: Sums, right: Sums) -> Float[Array, ""]:
    """Compute a split's gain from the gap between its means, so that nothing large cancels."""
    left_mean = left.gradient / left.curvature
    right_mean = right.gradient / right.curvature
    gaps = left_mean - right_mean
    gaps = jnp.where(jnp.abs(gaps) > 1e-6 * jnp.abs(left_mean), gaps, 0)  # less is only rounding
    return _GAIN_SCALE * jnp.sum(gaps**2 / (1 / left.curvature + 1 / right.curvature))


class _NodeSums(NamedTuple):
    """Weighted sums over the rows that pass each node."""

    weight: PerNode
    y: Float[np.ndarray, "nodes outputs"]
    y_squared: PerNode  # also summed over the outputs


def _node_sums(model: Model, data: Dataset) -> _NodeSums:
    """Send the rows down the tree, and sum them in its leaves and then in its splits."""
    leaves = model.leaves(data.X)[:, 0]
    y = data.y.reshape(len(data), -1)
    weight = np.ones(len(y)) if data.sample_weight is None else data.sample_weight
    terms = np.column_stack([np.ones(len(y)), y, (y * y).sum(axis=1)])[data.counted]
    sums = np.zeros((len(model.forest.left), terms.shape[1]))
    np.add.at(sums, leaves[data.counted], weight[data.counted, None] * terms)
    for parents, left in reversed(list(model.forest.levels())):
        sums[parents] = sums[left] + sums[left + 1]
    return _NodeSums(weight=sums[:, 0], y=sums[:, 1:-1], y_squared=sums[:, -1])


class _Branch(NamedTuple):
    """Splits that are pruned together. A heap of these has the greatest penalty on top."""

    negative_penalty: float
    gain: float
    n_splits: int


def _collapse_penalties(forest: Forest, gains: PerNode) -> PerNode:
    """Find the least penalty per leaf at which each node is no longer a split.

    This is Breiman's weakest-link pruning, in one pass from the leaves up. A split takes with it
    the branches below whose own penalty is greater than the mean gain of them all.
    """
    penalties = np.zeros(len(gains))
    branches_under: dict[int, list[_Branch]] = {}
    for node in np.flatnonzero(forest.left)[::-1].tolist():
        heaps = [branches_under.pop(forest.left[node] + side, []) for side in (0, 1)]
        # Merging the smaller heap into the larger moves each branch only log(n) times.
        smaller, heap = sorted(heaps, key=len)
        for branch in smaller:
            heapq.heappush(heap, branch)
        gain = float(gains[node])
        n_splits = 1
        while heap and -heap[0].negative_penalty > gain / n_splits:
            absorbed = heapq.heappop(heap)
            gain += absorbed.gain
            n_splits += absorbed.n_splits
        heapq.heappush(heap, _Branch(-gain / n_splits, gain, n_splits))
        penalties[node] = gain / n_splits
        branches_under[node] = heap
    # No split outlasts its parent.
    for parents, left in forest.levels():
        for child in (left, left + 1):
            penalties[child] = np.minimum(penalties[child], penalties[parents])
    return penalties


@dataclasses.dataclass(frozen=True)
class _Tree:
    """An unpruned tree, with a mean in every node, and the penalty that prunes each split."""

    model: Model
    penalties: PerNode

    def sum_over_splits(
        self, values: Real[np.ndarray, " nodes"], alphas: PerAlpha
    ) -> Real[np.ndarray, " alphas"]:
        """Sum the values of the splits that each penalty leaves."""
        order = np.argsort(self.penalties)
        sums_from = np.append(np.cumsum(values[order][::-1])[::-1], 0)
        return sums_from[np.searchsorted(self.penalties[order], alphas, side="right")]

    def errors(self, data: Dataset, alphas: PerAlpha) -> PerAlpha:
        """Compute the mean squared error of each pruned tree on some rows."""
        sums = _node_sums(self.model, data)
        forest = self.model.forest
        means = forest.value
        # Σ(y - mean)², expanded, if the node were a leaf.
        as_leaf = sums.y_squared - (means * (2 * sums.y - sums.weight[:, None] * means)).sum(axis=1)
        right = np.minimum(forest.left + 1, len(as_leaf) - 1)
        changes = np.where(forest.left > 0, as_leaf[forest.left] + as_leaf[right] - as_leaf, 0)
        return np.maximum(as_leaf[0] + self.sum_over_splits(changes, alphas), 0) / sums.weight[0]


def _grow(data: Dataset, limits: TrainParams) -> _Tree:
    """Grow a tree as one round of boosting, and then compute its values and gains in float64."""
    n_outputs = data.y[0].size
    params: TrainParams = {
        "n_estimators": 1,
        "update": "gradient",
        "min_child_weight": 0,
        "base_score": 0,
        "split_criterion": _fall_in_squared_error,
        **limits,
    }
    if n_outputs > 1:
        params["multi_strategy"] = "multi_output_tree"
    model = train(squared_error(n_outputs), data, **params)

    sums = _node_sums(model, data)
    means = sums.y / sums.weight[:, None]
    splits = np.flatnonzero(model.forest.left)
    left = model.forest.left[splits]
    squared_gaps = ((means[left] - means[left + 1]) ** 2).sum(axis=1)
    gains = np.zeros(len(means))
    gains[splits] = squared_gaps / (1 / sums.weight[left] + 1 / sums.weight[left + 1])
    forest = model.forest._replace(value=means, gain=gains.astype(np.float32))

    # A model's arrays all have one precision.
    in_float64 = {
        name: getattr(model.contents, name).astype(float)
        for name in ("params", "momentum", "kept_shares", "weights")
    }
    contents = model.contents._replace(
        forest=forest, intercept=np.zeros(n_outputs), history={}, memory=(), **in_float64
    )
    return _Tree(Model(contents), _collapse_penalties(forest, gains / sums.weight[0]))


def _cross_validated_errors(
    data: Dataset, splits: list[Split], limits: TrainParams, alphas: PerAlpha
) -> PerAlpha:
    """Grow a tree on each split's training rows, and test it at each level of pruning."""
    # Each pruned tree stands for a range of penalties, and is tried at their geometric middle.
    middles = np.append(np.sqrt(alphas[:-1] * alphas[1:]), np.inf)
    errors = [
        _grow(data.subset(split.train), limits).errors(data.subset(split.test), middles)
        for split in splits
    ]
    return np.average(errors, axis=0, weights=[len(split.test) for split in splits])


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

    alphas: PerAlpha
    impurities: PerAlpha
    n_leaves: Int64[np.ndarray, " alphas"]
    cv_errors: PerAlpha | None
    alpha: float
    classes: np.ndarray | None
    _tree: _Tree  # of the labels less `_centre`, divided by `_scale`
    _centre: Float[np.ndarray, " outputs"]
    _scale: float

    def pruned(self, alpha: float | None = None) -> Model:
        """Make the model that is pruned with a penalty, by default the chosen one."""
        alpha = self.alpha if alpha is None else alpha
        whole = self._tree.model.forest
        survives = (whole.left > 0) & (self._tree.penalties * self._scale**2 > alpha)
        # What is left is the root, and the two children of each split that survives.
        nodes = np.append(0, whole.left[survives, None] + np.arange(2))
        is_split = survives[nodes]
        per_node = {
            name: array[nodes] for name, array in whole._asdict().items() if name != "sizes"
        }
        for name in _SPLIT_FIELDS:
            per_node[name][~is_split] = 0
        forest = Forest(sizes=np.array([len(nodes)], np.int32), **per_node)
        forest = forest._replace(
            left=np.where(is_split, 2 * np.cumsum(is_split) - 1, 0).astype(np.int32),
            value=np.where(is_split[:, None], 0, forest.value * self._scale),
            gain=forest.gain * np.float32(self._scale**2),
        )
        return Model(self._tree.model.contents._replace(forest=forest, intercept=self._centre))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict with the chosen tree: its leaves' means, or their commonest classes."""
        means = self.pruned().predict(X)
        if self.classes is None:
            return means
        return self.classes[means.reshape(len(means), -1).argmax(axis=1)]

    def __repr__(self) -> str:
        n_leaves = self.n_leaves[np.searchsorted(self.alphas, self.alpha, side="right") - 1]
        return f"Cart(alpha={self.alpha:.4g}, with {n_leaves} of {self.n_leaves[0]} leaves)"


def cart(
    X: ArrayLike,
    y: ArrayLike,
    *,
    criterion: str = "squared_error",
    cv: CrossValidation | None = 5,
    sample_weight: ArrayLike | None = None,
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
    classes = None
    if criterion == "gini":
        labels = np.ravel(y)
        classes, y = np.unique(labels, return_inverse=True)
        is_nan = classes != classes  # which, unlike `isnan`, works for labels of any type
        arrays.refuse_rows("y", labels, is_nan[y], "every row needs a class")
    data = Dataset(X, y, sample_weight=sample_weight)
    splits = []
    if cv is not None:
        splits = make_splits(
            data, cv, repeats=1, stratify=None, validation_fraction=None, split_seed=0
        )

    if classes is None:
        # Trees are grown in float32, which needs the labels to be centred and of a modest size.
        targets = data.y.astype(float)
        centre = targets[data.counted].mean(axis=0)
        scale = float((targets[data.counted] - centre).std()) or 1.0
    else:
        targets = (data.y[:, None] == np.arange(len(classes))).astype(float)
        centre = np.zeros(len(classes))
        scale = 1.0
    data.y = arrays.per_row("y", (targets - centre) / scale, len(data))

    limits: TrainParams = {
        "max_depth": max_depth,
        "min_child_samples": min_child_samples,
        "tree_method": tree_method,
    }
    tree = _grow(data, limits)
    is_split = tree.model.forest.left > 0
    alphas = np.unique(np.append(0, tree.penalties[is_split]))
    cv_errors = None
    best = 0
    if splits:
        cv_errors = _cross_validated_errors(data, splits, limits, alphas) * scale**2
        best = len(alphas) - 1 - int(np.argmin(cv_errors[::-1]))  # a tie goes to the smaller tree
    return Cart(
        alphas=alphas * scale**2,
        impurities=tree.errors(data, alphas) * scale**2,
        n_leaves=1 + tree.sum_over_splits(is_split.astype(int), alphas),
        cv_errors=cv_errors,
        alpha=float(alphas[best] * scale**2),
        classes=classes,
        _tree=tree,
        _centre=np.atleast_1d(centre),
        _scale=scale,
    )
