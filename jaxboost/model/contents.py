"""Everything that a model knows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float64, Int32

from jaxboost.data.schema import Schema
from jaxboost.model.link import Link
from jaxboost.objectives.objective import ParamsTree
from jaxboost.trees.forest import Forest, concatenate

History = dict[str, dict[str, Float[np.ndarray, "rounds *outputs"]]]


class Contents(NamedTuple):
    """A model's arrays, as training leaves them and as its file holds them.

    Attributes:
        forest: The trees, with the values that they had when they were added. `round_weights`
            says how later rounds have rescaled them.
        intercept: The margins before the first round.
        link: The inverse link, if there is one.
        params: The loss's own parameters, flattened: at the start, and after each round.
        momentum: The share of the previous round's move that each round repeated.
        drops: Under dart, pairs of a round and an earlier round that it dropped.
        kept_shares: What each round multiplied the rounds that it dropped by.
        weights: Each round's change to the coefficients of gblinear. For trees it is empty.
        n_parallel: The number of trees per round and output; 0 for gblinear.
        params_template: A pytree with the shapes of the loss's parameters, or None.
        history: The scores after each round, by data set and then metric.
        memory: The state that the update rule and the optimiser carry to the next round.
        memory_key: Identifies the loss and rules to which `memory` belongs.
        schema: What the columns of the training table meant.
        needs_base_margin: Whether training had an offset.
        best_iteration: The best round, counted from 0, if early stopping was on.
        stop_reason: Why training ended.
    """

    forest: Forest
    intercept: Float[np.ndarray, " outputs"]
    link: Link | None
    params: Float[np.ndarray, "rounds_and_start params"]
    momentum: Float[np.ndarray, " rounds"]
    drops: Int32[np.ndarray, "drops 2"]
    kept_shares: Float[np.ndarray, " rounds"]
    weights: Float[np.ndarray, "rounds outputs features_and_bias"]
    n_parallel: int
    params_template: ParamsTree
    history: History
    memory: tuple[np.ndarray, ...]
    memory_key: str
    schema: Schema
    needs_base_margin: bool
    best_iteration: int | None
    stop_reason: str

    @property
    def is_linear(self) -> bool:
        """Whether the rounds added `weights`, as gblinear does, and no trees."""
        return self.n_parallel == 0

    @property
    def n_outputs(self) -> int:
        return len(self.intercept)

    @property
    def trees_per_round(self) -> int:
        outputs_per_tree = self.forest.value.shape[1]
        return self.n_parallel * self.n_outputs // outputs_per_tree

    @property
    def n_rounds(self) -> int:
        return len(self.params) - 1

    @property
    def n_rounds_in_use(self) -> int:
        """The number of rounds up to the best after early stopping, and otherwise all."""
        return self.n_rounds if self.best_iteration is None else self.best_iteration + 1

    @property
    def reweighs_rounds(self) -> bool:
        """Whether any of `round_weights` can differ from 1."""
        return bool(len(self.drops) or self.momentum.any())

    def round_weights(self, n_rounds: int) -> Float64[np.ndarray, " rounds"]:
        """Return the factor on each round's trees in the model as it was after `n_rounds`.

        With momentum, round t moves the margins by v_t = β_t·v_(t-1) + f_t, so each later round
        repeats a share of the tree f_t, whose weight is w_t = 1 + β_(t+1)·w_(t+1). Under dart
        (Rashmi and Gilad-Bachrach 2015), a round's weight is multiplied by the kept share of
        every later round that dropped it.
        """
        weights = np.ones(n_rounds)
        for index in range(n_rounds - 2, -1, -1):
            weights[index] += self.momentum[index + 1] * weights[index + 1]
        dropping_round, dropped_round = self.drops.T
        has_happened = dropping_round < n_rounds
        kept_shares = self.kept_shares[dropping_round[has_happened]]
        np.multiply.at(weights, dropped_round[has_happened], kept_shares)
        return weights

    def forest_after(self, n_rounds: int) -> Forest:
        """Return the first rounds' trees, weighted so that they sum to the model of that time."""
        forest = self.forest.trees(0, n_rounds * self.trees_per_round)
        if not self.reweighs_rounds:
            return forest
        tree_weights = np.repeat(self.round_weights(n_rounds), self.trees_per_round)
        node_weights = np.repeat(tree_weights, forest.sizes)
        weighted = forest.value * node_weights[:, None]
        return forest._replace(value=weighted.astype(forest.value.dtype))

    def coefficients(self, first: int, stop: int) -> Float[np.ndarray, "outputs features_and_bias"]:
        """Return what the rounds from `first` up to `stop` added to a linear model."""
        return self.weights[first:stop].sum(axis=0)


class Addition(NamedTuple):
    """Some finished rounds, to be appended to the fields of `Contents` that have these names."""

    forest: Forest
    history: History
    params: Float[np.ndarray, "rounds params"]
    momentum: Float[np.ndarray, " rounds"]
    drops: Int32[np.ndarray, "drops 2"]
    kept_shares: Float[np.ndarray, " rounds"]
    weights: Float[np.ndarray, "rounds outputs features_and_bias"]


def _joined_history(parts: Sequence[Contents | Addition]) -> History:
    """Join the parts' scores end to end, with NaN for the rounds of a part that lacks some."""
    score_shapes = {
        (data_set, metric): curve.shape[1:]
        for part in parts
        for data_set, curves in part.history.items()
        for metric, curve in curves.items()
    }
    joined: History = {}
    for (data_set, metric), shape in score_shapes.items():
        pieces = []
        for part in parts:
            curve = part.history.get(data_set, {}).get(metric)
            n_rounds = len(part.momentum)
            pieces.append(np.full((n_rounds, *shape), np.nan) if curve is None else curve)
        joined.setdefault(data_set, {})[metric] = np.concatenate(pieces)
    return joined


def extended(contents: Contents, additions: Sequence[Addition]) -> Contents:
    """Return the contents with more rounds appended."""
    parts: list[Contents | Addition] = [contents, *additions]
    return contents._replace(
        forest=concatenate([part.forest for part in parts]),
        history=_joined_history(parts),
        params=np.concatenate([part.params for part in parts]),
        momentum=np.concatenate([part.momentum for part in parts]),
        drops=np.concatenate([part.drops for part in parts]),
        kept_shares=np.concatenate([part.kept_shares for part in parts]),
        weights=np.concatenate([part.weights for part in parts]),
    )
