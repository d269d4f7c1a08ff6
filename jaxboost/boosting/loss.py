"""A loss bound to its rows, with exact sums over them."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int32

from jaxboost.boosting.records import pytree, static
from jaxboost.objectives.bound import (
    ALL_TERMS,
    VALUE_ONLY,
    WITH_GRADIENT,
    LossParams,
    Margins,
    Rows,
)
from jaxboost.objectives.expansion import Expansion
from jaxboost.trees import linalg, sums
from jaxboost.trees.kernels.layout import Kernels
from jaxboost.trees.kernels.portable import on_one_device

Scalar = Float[Array, ""]
PerRow = Float[Array, " rows"]
PerOutput = Float[Array, " outputs"]
Curvature = Float[Array, "outputs rows"] | Float[Array, "outputs outputs rows"]
RowIndex = slice | Int[Array | np.ndarray, " chosen"]


class LossFunction(Protocol):
    """The user's loss and its derivatives. These two methods are all that a round sees of it."""

    @property
    def has_matrices(self) -> bool:
        """Whether each row's curvature is a matrix."""

    @property
    def has_open_loop(self) -> bool:
        """Whether the time that the loss takes can depend on the margins, as a solver's does."""

    def expand_off_zero(
        self, rows: Rows, margins: Margins, params: LossParams, n_terms: int
    ) -> Expansion:
        """Compute the first terms of each row's Taylor expansion."""

    def hessian_product(
        self, rows: Rows, margins: Margins, params: LossParams, direction: Margins
    ) -> Margins:
        """Multiply the Hessian of the total loss, over all rows, by a direction."""


@pytree
class BoundLoss:
    """A loss with its labels, weights and parameters, as a function of the margins alone.

    Margins have shape `(outputs, rows)`. Rows are padded, and padding has weight 0.

    Attributes:
        function: The loss and its derivatives.
        rows: The labels, weights and extras.
        params: The loss's own parameters, flattened.
        kernels: What takes the sums.
        shares_hyper: Whether a part of the round, other than the loss, reads `rows.hyper`.
    """

    function: LossFunction
    rows: Rows
    params: LossParams
    kernels: Kernels = static()
    shares_hyper: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def is_separable(self) -> bool:
        """Whether each row has a loss of its own."""
        return self.rows.groups is None

    def with_params(self, params: LossParams) -> "BoundLoss":
        return dataclasses.replace(self, params=params)

    def with_rows(self, rows: Rows) -> "BoundLoss":
        return dataclasses.replace(self, rows=rows)

    def expand(self, margins: Margins, n_terms: int = ALL_TERMS) -> Expansion:
        """Compute each row's `value`, `gradient` and `curvature`, before weighting."""
        return self.function.expand_off_zero(self.rows, margins, self.params, n_terms)

    def gradient(self, margins: Margins) -> Margins:
        """Compute each row's gradient, before weighting."""
        return self.expand(margins, WITH_GRADIENT).gradient

    def hessian_product(self, margins: Margins, direction: Margins) -> Margins:
        """Compute how the gradients change along a direction, with any coupling between rows."""
        return self.function.hessian_product(self.rows, margins, self.params, direction)

    def row_losses(self, margins: Margins) -> PerRow:
        """Compute each row's loss, times its weight."""
        return self.weighted(self.expand(margins, VALUE_ONLY).value)

    def total(self, margins: Margins) -> Scalar:
        """Compute the weighted sum of all rows' losses."""
        return self.sum(self.row_losses(margins))

    def weighted(self, terms: Float[Array, "*axes rows"]) -> Float[Array, "*axes rows"]:
        """Multiply by the rows' weights. A row of weight 0 gives 0, even if its term is NaN."""
        weight = jnp.broadcast_to(self.rows.weight, terms.shape)
        return jnp.where(weight > 0, terms * weight.astype(terms.dtype), 0)

    def sum(self, terms: Float[Array, "*axes rows"]) -> Float[Array, "*axes"]:
        """Sum over the rows exactly, so that neither threads nor devices change the result."""
        return self.sums(terms)[0]

    def sums(self, *terms: Float[Array, "*axes rows"]) -> Float[Array, "terms *axes"]:
        """Sum several arrays of one shape over the rows. Two cost the same as one."""
        return self.sums_by_leaf(terms, None, 1)[..., 0]

    def sums_by_leaf(
        self,
        terms: Sequence[Float[Array, "*axes rows"]],
        leaves: Int32[Array, " rows"] | None,
        n_nodes: int,
    ) -> Float[Array, "terms *axes nodes"]:
        """Sum each array over the rows of each leaf. With no `leaves`, all rows are in node 0."""
        *axes, n_rows = terms[0].shape
        channels = jnp.concatenate([term.reshape(-1, n_rows) for term in terms])
        by_leaf = sums.sum_by_leaf(self.kernels, channels, leaves, n_nodes)
        return by_leaf.reshape(len(terms), *axes, n_nodes)

    def sums_of_nodes(self, *terms: Float[Array, "*axes nodes"]) -> Float[Array, "terms *axes"]:
        """Sum over nodes, of which every device has all, where it has only some of the rows."""
        return dataclasses.replace(self, kernels=on_one_device(self.kernels)).sums(*terms)

    def minimum(self, terms: Float[Array, "*axes rows"]) -> Float[Array, "*axes 1"]:
        """Find the least term among the rows whose weight is not 0."""
        is_counted = jnp.broadcast_to(self.rows.weight > 0, terms.shape)
        least = jnp.where(is_counted, terms, jnp.inf).min(axis=-1, keepdims=True)
        return least if self.rows.shard is None else jax.lax.pmin(least, self.rows.shard.axes)

    def on_rows(self, index: RowIndex) -> "BoundLoss":
        """Take some rows of a separable loss."""
        rows = self.rows
        extras = {name: column[index] for name, column in rows.extras.items()}
        return self.with_rows(
            rows._replace(y=rows.y[index], weight=rows.weight[index], extras=extras)
        )

    def on_every(self, stride: int) -> tuple["BoundLoss", slice]:
        """Take every `stride`th row of a separable loss. The slice does that to other arrays."""
        rows = self.rows
        if rows.shard is None:
            kept = slice(None, None, stride)
            return self.on_rows(kept), kept
        weight = jnp.where(rows.shard.numbers % stride == 0, rows.weight, 0)
        return self.with_rows(rows._replace(weight=weight)), slice(None)

    def held_out_mean(self, margins: Margins) -> tuple[Scalar, Int32[Array, ""]]:
        """Compute the mean loss of rows that may have left its domain, and count those that have.

        Each that left counts as the worst that did not, so the mean is infinite only if all did.
        """
        losses = self.expand(margins, VALUE_ONLY).value
        is_counted = self.rows.weight > 0
        is_inside = jnp.isfinite(losses)
        worst = jnp.where(is_inside & is_counted, losses, -jnp.inf).max()
        total = self.sum(self.weighted(jnp.where(is_inside, losses, worst)))
        n_outside = jnp.sum(~is_inside, dtype=jnp.int32)
        # A group's loss is entered under one of its rows. The others' zeros are no stand-in.
        has_stand_in = (is_inside & is_counted & (self.is_separable | (losses != 0))).any()
        total = jnp.where(has_stand_in | (n_outside == 0), total, jnp.inf)
        return total / self.rows.loss_divisor, n_outside


def diagonal(curvature: Curvature) -> Margins:
    """Take each row's curvature in each output, whether or not it has a whole matrix."""
    return curvature if curvature.ndim == 2 else linalg.diagonal(curvature)


def with_diagonal(curvature: Curvature, safe: Margins) -> Curvature:
    """Put in a safeguarded diagonal, and cut back any other entry that is too large for it."""
    if curvature.ndim == 2:
        return safe
    root = jnp.where(safe > 0, jnp.sqrt(jnp.where(safe > 0, safe, 1)), 0)
    bound = root[None] * root[:, None]
    return linalg.with_diagonal(jnp.clip(curvature, -bound, bound), safe)


def shifted(margins: Margins, output: Int[Array, ""], shift: Scalar | PerRow) -> Margins:
    """Move one output's margins."""
    is_output = (jnp.arange(len(margins)) == output)[:, None]
    return margins + jnp.where(is_output, jnp.broadcast_to(shift, margins.shape), 0)
