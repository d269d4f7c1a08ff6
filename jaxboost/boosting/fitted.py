"""A round's fitted trees, and what their leaf values do to the rows and to the loss."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.compiler_hints import map_first_axis
from jaxboost.boosting.loss import BoundLoss, PerRow
from jaxboost.boosting.parts import (
    FeatureColumns,
    ManyMargins,
    RowCounts,
    SplitTable,
    Trees,
    Values,
)
from jaxboost.boosting.records import pytree, static
from jaxboost.objectives.bound import Margins
from jaxboost.trees.constraints import made_monotone
from jaxboost.trees.kernels.layout import Kernels
from jaxboost.trees.missing import find_leaves
from jaxboost.trees.penalties import Penalties

Leaves = Int32[Array, "trees rows"]  # there is a tree for each output, or one for all


def add_leaf_values(margins: Margins, values: Values, leaves: Leaves) -> Margins:
    """Add to each row the value of its leaf."""
    # One flat look-up, which XLA fuses; for a batched one it first writes out pairs of indices.
    offsets = values.shape[1] * jnp.arange(len(values), dtype=leaves.dtype)[:, None]
    places = values.ravel().at[leaves + offsets]
    return margins + places.get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_trees(
    kernels: Kernels,
    columns: FeatureColumns,
    splits: SplitTable,
    margins: ManyMargins,
    values: Values,
) -> ManyMargins:
    """Send rows down a round's trees, of which each output may have several, and add the values."""
    n_outputs = len(jax.tree.leaves(margins)[0])
    n_fits = len(values) // n_outputs

    def add_fit(margins: ManyMargins, fit: tuple[SplitTable, Values]) -> tuple[ManyMargins, None]:
        splits, values = fit
        leaves = map_first_axis(functools.partial(find_leaves, kernels, columns), splits)
        return jax.tree.map(lambda array: add_leaf_values(array, values, leaves), margins), None

    if n_fits == 1:
        margins, _ = add_fit(margins, (splits, values))
        return margins
    by_fit = jax.tree.map(
        lambda array: array.reshape(n_fits, -1, *array.shape[1:]), (splits, values)
    )
    margins, _ = lax.scan(add_fit, margins, by_fit)
    return margins


def in_sample(counts: RowCounts, terms: Float[Array, "*axes rows"]) -> Float[Array, "*axes rows"]:
    """Count each row's term as often as the row was sampled."""
    counts = jnp.broadcast_to(counts, terms.shape)
    return jnp.where(counts != 0, terms if counts.dtype == bool else counts * terms, 0)


@pytree
class MonotoneProjection:
    """Makes any values of a round's leaves obey the monotone constraints."""

    splits: SplitTable
    covers: Float[Array, "trees nodes"]
    directions: Int32[Array, "trees nodes"]
    max_depth: int = static()
    is_obeyed: bool = static()  # by the values that growth has found

    def __call__(self, values: Values) -> Values:
        project_tree = functools.partial(made_monotone, depth=self.max_depth)
        return jax.vmap(project_tree)(values, self.splits, self.covers, self.directions)


@pytree
class FittedTrees:
    """A round's trees, with the leaf values that minimise the quadratic model of the loss.

    Attributes:
        trees: Their splits.
        values: w = -G / (H + λ) for each output and node; 0 at a node that is no leaf.
        gradient_sums: G, of the same shape.
        leaves: The leaf that each row is in, in each tree.
        row_counts: How many times each row was sampled.
        penalties: Those under which the trees were grown.
        projection: What enforces monotone constraints, if there are any.
        is_finite: Whether all sums were.
    """

    trees: Trees
    values: Values
    gradient_sums: Values
    leaves: Leaves
    row_counts: RowCounts
    penalties: Penalties
    projection: MonotoneProjection | None
    is_finite: Bool[Array, ""]

    def with_values(self, values: Values) -> "FittedTrees":
        return dataclasses.replace(self, values=values)

    def add_to(self, margins: ManyMargins, values: Values) -> ManyMargins:
        """Move the training rows by these leaf values."""
        return jax.tree.map(lambda array: add_leaf_values(array, values, self.leaves), margins)

    def constrained(self, values: Values) -> Values:
        """Make leaf values obey any monotone constraints."""
        if self.projection is None or (self.projection.is_obeyed and values is self.values):
            return values
        return self.projection(values)

    def counted_changes(self, loss: BoundLoss, before: PerRow, after: PerRow) -> PerRow:
        """Find the changes in the rows' losses by which a step is judged.

        Rows outside the sample have no say, unless the loss couples them to those inside.
        """
        changes = after - before
        return in_sample(self.row_counts, changes) if loss.is_separable else changes
