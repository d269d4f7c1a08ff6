"""Everything that a model knows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxboost.model.link import Link
from jaxboost.trees.forest import Forest, concatenate

History = dict[str, dict[str, Float[np.ndarray, "rounds *outputs"]]]


class Contents(NamedTuple):
    forest: Forest
    intercept: Float[np.ndarray, " outputs"]
    link: Link | None
    params: Float[np.ndarray, "rounds_and_start params"]  # the loss's own, flattened
    params_template: Any  # a pytree of their shapes, or None
    history: History
    memory: tuple[np.ndarray, ...]  # what the update and the optimiser carry to the next round
    memory_key: str  # the loss and rules to which `memory` belongs
    n_features: int
    feature_names: tuple[str, ...] | None
    missing: float
    needs_base_margin: bool
    best_iteration: int | None
    stop_reason: str

    @property
    def trees_per_round(self) -> int:
        return len(self.intercept) // self.forest.value.shape[1]

    @property
    def n_rounds(self) -> int:
        return len(self.params) - 1


def extended(
    contents: Contents, additions: Sequence[tuple[Forest, History, np.ndarray]]
) -> Contents:
    """Append rounds, given as their trees, history and parameters. Scores not kept are NaN."""
    histories = [
        (contents.history, contents.n_rounds),
        *((history, len(params)) for _, history, params in additions),
    ]
    shapes = {
        (name, key): curve.shape[1:]
        for own, _ in histories
        for name in own
        for key, curve in own[name].items()
    }
    joined: History = {}
    for (name, key), shape in shapes.items():
        parts = [
            own[name][key] if key in own.get(name, ()) else np.full((n, *shape), np.nan)
            for own, n in histories
        ]
        joined.setdefault(name, {})[key] = np.concatenate(parts)
    forests = [contents.forest, *(forest for forest, _, _ in additions)]
    params = np.concatenate([contents.params, *(params for _, _, params in additions)])
    return contents._replace(forest=concatenate(forests), history=joined, params=params)
