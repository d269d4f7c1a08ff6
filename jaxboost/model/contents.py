"""Everything that a model knows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int32

from jaxboost.data.schema import Schema
from jaxboost.model.link import Link
from jaxboost.trees.forest import Forest, concatenate

History = dict[str, dict[str, Float[np.ndarray, "rounds *outputs"]]]


class Contents(NamedTuple):
    forest: Forest
    intercept: Float[np.ndarray, " outputs"]
    link: Link | None
    params: Float[np.ndarray, "rounds_and_start params"]  # the loss's own, flattened
    momentum: Float[np.ndarray, " rounds"]  # the share of its last move that each round repeated
    drops: Int32[np.ndarray, "drops 2"]  # under dart: a round, and an earlier one that it dropped
    kept_shares: Float[np.ndarray, " rounds"]  # what each multiplied the dropped rounds by
    weights: Float[np.ndarray, "rounds outputs features_and_bias"]  # gblinear's changes; else none
    n_parallel: int  # trees per round and output; 0 for gblinear
    params_template: Any  # a pytree of their shapes, or None
    history: History
    memory: tuple[np.ndarray, ...]  # what the update and the optimiser carry to the next round
    memory_key: str  # the loss and rules to which `memory` belongs
    schema: Schema
    needs_base_margin: bool
    best_iteration: int | None
    stop_reason: str

    @property
    def trees_per_round(self) -> int:
        return self.n_parallel * len(self.intercept) // self.forest.value.shape[1]

    @property
    def n_rounds(self) -> int:
        return len(self.params) - 1

    @property
    def reweighs_rounds(self) -> bool:
        return bool(len(self.drops) or self.momentum.any())

    def forest_after(self, n_rounds: int) -> Forest:
        """The first rounds' trees, whose sum is the model as it was then."""
        forest = self.forest.trees(0, n_rounds * self.trees_per_round)
        if not self.reweighs_rounds:
            return forest
        # Every later round repeats a share of a tree's move.
        weights = np.ones(n_rounds)
        for index in range(n_rounds - 2, -1, -1):
            weights[index] += self.momentum[index + 1] * weights[index + 1]
        later, dropped = self.drops[self.drops[:, 0] < n_rounds].T
        np.multiply.at(weights, dropped, self.kept_shares[later])
        by_node = np.repeat(np.repeat(weights, self.trees_per_round), forest.sizes)
        return forest._replace(value=(forest.value * by_node[:, None]).astype(forest.value.dtype))


class Addition(NamedTuple):
    """Some finished rounds."""

    forest: Forest
    history: History
    params: Float[np.ndarray, "rounds params"]
    momentum: Float[np.ndarray, " rounds"]
    drops: Int32[np.ndarray, "drops 2"]
    kept_shares: Float[np.ndarray, " rounds"]
    weights: Float[np.ndarray, "rounds outputs features_and_bias"]


ROUND_ARRAYS = Addition._fields[2:]


def extended(contents: Contents, additions: Sequence[Addition]) -> Contents:
    """Append rounds. Scores that were not kept for some of them are NaN there."""
    parts: list[Any] = [contents, *additions]
    histories = [(own.history, len(own.momentum)) for own in parts]
    shapes = {
        (name, key): curve.shape[1:]
        for own, _ in histories
        for name in own
        for key, curve in own[name].items()
    }
    joined: History = {}
    for (name, key), shape in shapes.items():
        curves = [
            own[name][key] if key in own.get(name, ()) else np.full((n, *shape), np.nan)
            for own, n in histories
        ]
        joined.setdefault(name, {})[key] = np.concatenate(curves)
    arrays: Any = {
        name: np.concatenate([getattr(own, name) for own in parts]) for name in ROUND_ARRAYS
    }
    return contents._replace(
        forest=concatenate([own.forest for own in parts]), history=joined, **arrays
    )
