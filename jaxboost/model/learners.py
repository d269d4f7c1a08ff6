"""What a model does with its rounds, whether they added trees or the weights of gblinear."""

from collections.abc import Iterator
from typing import Protocol

import jax
import numpy as np
from jaxtyping import Float, Int32

from jaxboost.data.binning import host_columns
from jaxboost.data.bins import padded_size
from jaxboost.data.schema import Matrix, Schema
from jaxboost.data.sparse import SparseTable
from jaxboost.model import describe, in_jax
from jaxboost.model.contents import Contents
from jaxboost.native.host import require_memory
from jaxboost.native.xla import refuse_if_forked
from jaxboost.trees import predict as routing

HostMargins = Float[np.ndarray, "outputs rows"]
Contributions = Float[np.ndarray, "rows outputs features_and_bias"]
Importance = Float[np.ndarray, " features"]


class Learner(Protocol):
    """The sum of a model's rounds. X has been read already, and rounds run up to `stop`."""

    def add_rounds(self, X: Matrix, margins: HostMargins, first: int, stop: int) -> HostMargins:
        """Return the margins with some rounds added. This may overwrite `margins`."""

    def staged_margins(self, X: Matrix, start: HostMargins) -> Iterator[HostMargins]:
        """Yield new margins after each round."""

    def add_contributions(self, X: Matrix, terms: Contributions, first: int, stop: int) -> None:
        """Add each feature's part in some rounds to `terms`, in place."""

    def add_rounds_in_jax(self, stop: int) -> in_jax.AddRounds:
        """Return a JAX function that adds the first rounds to margins."""

    def importance(self, kind: str, stop: int) -> Importance:
        """Return how much each feature matters in the first rounds."""

    def dump(self, stop: int) -> str:
        """Describe the first rounds in text."""


class TreeLearner:
    """A `Learner` for trees."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        # The forest as it was last prepared for routing, by its number of rounds.
        self._binned: dict[int, routing.BinnedForest] = {}

    def add_rounds(self, X: Matrix, margins: HostMargins, first: int, stop: int) -> HostMargins:
        if first == stop:
            return margins
        if isinstance(X, jax.Array) and first == 0 and margins.dtype == np.float32:
            refuse_if_forked()
            # Only the margins leave the device. The features have been through `missing` already.
            plain = self.contents._replace(schema=Schema(n_features=X.shape[1]))
            return np.array(in_jax.tree_rounds(plain, stop, X.dtype)(X, margins))
        routing.add_trees(self._binned_after(stop), X, margins, self._trees_of(first, stop))
        return margins

    def staged_margins(self, X: Matrix, start: HostMargins) -> Iterator[HostMargins]:
        if len(self.contents.drops):
            # Under dart a round rescales earlier ones, so each stage is summed afresh.
            for stop in range(1, self.contents.n_rounds + 1):
                yield self.add_rounds(X, start.copy(), 0, stop)
            return
        # Otherwise each tree is visited once, in the recurrence that `round_weights` unrolls.
        binned = routing.bin_forest(self.contents.forest)
        columns = tuple(host_columns(X, binned.cuts, padded_size(len(X))))
        margins = start
        move = 0 * start
        for index, momentum in enumerate(self.contents.momentum):
            trees = self._trees_of(index, index + 1)
            starts = binned.starts[trees.start : trees.stop + 1]
            move *= momentum
            routing.add_leaves(starts, binned.splits, binned.values, 0, move, columns, 0, len(X))
            margins = margins + move
            yield margins.copy()

    def add_contributions(self, X: Matrix, terms: Contributions, first: int, stop: int) -> None:
        from jaxboost.trees import shapley  # its kernels take time to set up

        trees = self._trees_of(first, stop)
        forest = self.contents.forest_after(stop).trees(trees.start, trees.stop)
        shapley.add_contributions(forest, X, terms)

    def add_rounds_in_jax(self, stop: int) -> in_jax.AddRounds:
        return in_jax.tree_rounds(self.contents, stop)

    def importance(self, kind: str, stop: int) -> Importance:
        forest = self.contents.forest_after(stop)
        return describe.importance(forest, self.contents.schema.n_features, kind)

    def dump(self, stop: int) -> str:
        return describe.dump(self.contents.forest_after(stop), self.contents.schema)

    def leaves(self, X: Matrix, first: int, stop: int) -> Int32[np.ndarray, "rows trees"]:
        """Return the node that each row reaches in each tree of some rounds."""
        trees = self._trees_of(first, stop)
        require_memory(4 * len(X) * len(trees), "the array of leaves")
        return routing.find_leaves(self._binned_after(stop), X, trees).T

    def _trees_of(self, first: int, stop: int) -> range:
        """Return the numbers of some rounds' trees."""
        return range(first * self.contents.trees_per_round, stop * self.contents.trees_per_round)

    def _binned_after(self, stop: int) -> routing.BinnedForest:
        """Return a forest that is ready for routing, and begins with the model after `stop`."""
        # Unless later rounds rescale earlier ones, the whole forest serves for every `stop`.
        n_rounds = stop if self.contents.reweighs_rounds else self.contents.n_rounds
        binned = self._binned.get(n_rounds)
        if binned is None:
            binned = routing.bin_forest(self.contents.forest_after(n_rounds))
            self._binned = {n_rounds: binned}
        return binned


class LinearLearner:
    """A `Learner` for gblinear, whose margins are W·x + b. Missing values count as 0."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents

    def add_rounds(self, X: Matrix, margins: HostMargins, first: int, stop: int) -> HostMargins:
        coefficients = self.contents.coefficients(first, stop)
        weights = coefficients[:, :-1]
        bias = coefficients[:, -1:]
        return margins + (weights @ self._zero_filled(X).T + bias)

    def staged_margins(self, X: Matrix, start: HostMargins) -> Iterator[HostMargins]:
        for stop in range(1, self.contents.n_rounds + 1):
            yield self.add_rounds(X, start, 0, stop)

    def add_contributions(self, X: Matrix, terms: Contributions, first: int, stop: int) -> None:
        coefficients = self.contents.coefficients(first, stop)
        terms[..., :-1] += self._zero_filled(X)[:, None] * coefficients[:, :-1]
        terms[..., -1] += coefficients[:, -1]

    def add_rounds_in_jax(self, stop: int) -> in_jax.AddRounds:
        return in_jax.linear_rounds(self.contents, stop)

    def importance(self, kind: str, stop: int) -> Importance:
        """Return the sizes of the weights, whatever the kind."""
        weights = self.contents.coefficients(0, stop)[:, :-1]
        return np.abs(weights).sum(axis=0, dtype=float)

    def dump(self, stop: int) -> str:
        return describe.dump_coefficients(self.contents.coefficients(0, stop), self.contents.schema)

    def _zero_filled(self, X: Matrix) -> Float[np.ndarray, "rows features"]:
        """Return the features in the weights' type, with 0 for missing values."""
        if isinstance(X, SparseTable):
            raise TypeError("a linear model needs dense features")
        numbers = np.asarray(X, self.contents.weights.dtype)
        return np.where(np.isnan(numbers), 0, numbers)
