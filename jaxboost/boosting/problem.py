"""A loss bound to its rows on the device."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, Real

from jaxboost.objectives.derivatives import Expansion
from jaxboost.objectives.tracing import Traced
from jaxboost.trees import sums
from jaxboost.trees.kernels.layout import Kernels

Margins = Float[Array, "outputs rows"]
PerRow = Float[Array, " rows"]


class Rows(NamedTuple):
    """What the loss sees of a data set. Padding has weight 0."""

    y: Real[Array, "rows *label"]
    weight: PerRow
    extras: Mapping[str, Array]
    hyper: Mapping[str, Array]
    total_weight: Float[Array, ""]
    row_weight: Float[Array, ""]  # what counts as one row: 1, or the mean weight if that is less


class Problem(NamedTuple):
    loss: Traced
    kernels: Kernels
    rows: Rows

    def expand(self, margins: Margins) -> Expansion:
        """Each row's loss and derivatives, before weighting; 0 for rows of weight 0."""

        def row(margin: Array, y: Array, extras: Mapping[str, Array]) -> Expansion:
            return self.loss(margin, y, {**self.rows.hyper, **extras})

        terms = jax.vmap(row, (1, 0, 0), Expansion(0, 1, 1))(margins, self.rows.y, self.rows.extras)
        counts = self.rows.weight > 0
        return Expansion(*(jnp.where(counts, term, 0) for term in terms))

    def losses(self, margins: Margins) -> PerRow:
        """Each row's weighted loss."""
        return self.expand(margins).value * self.rows.weight

    def total(self, *channels: PerRow) -> Float[Array, " channels"]:
        return sums.total(self.kernels, channels)

    def sum_by_leaf(
        self, channels: Sequence[PerRow], leaves: Int32[Array, " rows"], n_nodes: int
    ) -> Float[Array, "channels nodes"]:
        return sums.sum_by_leaf(self.kernels, channels, leaves, n_nodes)

    def mean_loss(self, margins: Margins) -> Float[Array, ""]:
        return self.total(self.losses(margins))[0] / self.rows.total_weight

    def thinned(self, stride: int) -> "Problem":
        """Every `stride`th row."""
        y, weight, extras = jax.tree.map(lambda array: array[::stride], self.rows[:3])
        return self._replace(rows=self.rows._replace(y=y, weight=weight, extras=extras))
