"""A bound loss, with exact sums over its rows."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxboost.objectives.bound import (
    ALL_TERMS,
    VALUE_ONLY,
    WITH_GRADIENT,
    FrozenLoss,
    Margins,
    Params,
    Rows,
)
from jaxboost.objectives.expansion import Expansion
from jaxboost.trees import linalg, sums
from jaxboost.trees.kernels.layout import Kernels
from jaxboost.trees.kernels.portable import on_one_device

PerRow = Float[Array, " rows"]
Curvature = Float[Array, "outputs *outputs_and_rows"]  # diagonals or matrices

Value = TypeVar("Value")

NEARLY_ZERO = 1e-30


class Problem(NamedTuple):
    loss: FrozenLoss
    kernels: Kernels
    rows: Rows
    params: Params

    @property
    def is_separable(self) -> bool:
        """Whether each row has a loss of its own."""
        return self.rows.groups is None

    def expand(self, margins: Margins, n_terms: int = ALL_TERMS) -> Expansion:
        # Fits often start at 0, where a smooth loss that is written with `maximum` and `abs` has
        # kinks that cancel, and automatic derivatives that do not.
        nudged = margins + jnp.where(margins == 0, NEARLY_ZERO, 0).astype(margins.dtype)
        return self.loss.expand(self.rows, nudged, self.params, n_terms)

    def weighted(self, terms: Float[Array, "*axes rows"]) -> Float[Array, "*axes rows"]:
        weight = jnp.broadcast_to(self.rows.weight, terms.shape)
        return jnp.where(weight > 0, terms * weight.astype(terms.dtype), 0)

    def losses(self, margins: Margins) -> PerRow:
        return self.weighted(self.expand(margins, VALUE_ONLY).value)

    def gradient(self, margins: Margins) -> Margins:
        """Each row's gradient, before weighting."""
        return self.expand(margins, WITH_GRADIENT).gradient

    def total(self, *terms: Float[Array, "*axes rows"]) -> Float[Array, "terms *axes"]:
        """Exact sums over the last axis, of terms that have one shape. Two cost the same as one."""
        return self.sum_by_leaf(terms, None, 1)[..., 0]

    def sum_by_leaf(
        self, terms: Any, leaves: Int32[Array, " rows"] | None, n_nodes: int
    ) -> Float[Array, "terms *axes nodes"]:
        *axes, n_rows = terms[0].shape
        channels = jnp.concatenate([term.reshape(-1, n_rows) for term in terms])
        return sums.sum_by_leaf(self.kernels, channels, leaves, n_nodes).reshape(
            len(terms), *axes, n_nodes
        )

    def total_of_nodes(self, *terms: Float[Array, "*axes nodes"]) -> Float[Array, "terms *axes"]:
        """The same for terms that every shard has whole."""
        return self._replace(kernels=on_one_device(self.kernels)).total(*terms)

    def least(self, terms: Float[Array, "*axes rows"]) -> Float[Array, "*axes 1"]:
        """Over the rows whose weight is not 0."""
        is_counted = jnp.broadcast_to(self.rows.weight > 0, terms.shape)
        least = jnp.where(is_counted, terms, jnp.inf).min(axis=-1, keepdims=True)
        return least if self.rows.shard is None else jax.lax.pmin(least, self.rows.shard.axes)

    def every(self, stride: int) -> tuple["Problem", slice]:
        """Every `stride`th row of a separable problem, and how to take the same of other arrays."""
        rows = self.rows
        if rows.shard is None:
            return self.on_rows(slice(None, None, stride)), slice(None, None, stride)
        weight = jnp.where(rows.shard.numbers % stride == 0, rows.weight, 0)
        return self._replace(rows=rows._replace(weight=weight)), slice(None)

    def mean_loss(self, margins: Margins) -> Float[Array, ""]:
        return self.total(self.losses(margins))[0] / self.rows.loss_divisor

    def held_out_loss(self, margins: Margins) -> tuple[Float[Array, ""], Int32[Array, ""]]:
        """The mean loss of rows that training cannot keep inside its domain; and how many left.

        Each that left counts as the worst that did not, so the mean is infinite only if all did.
        """
        losses = self.expand(margins, VALUE_ONLY).value
        is_counted = self.rows.weight > 0
        is_inside = jnp.isfinite(losses)
        worst = jnp.where(is_inside & is_counted, losses, -jnp.inf).max()
        total = self.total(self.weighted(jnp.where(is_inside, losses, worst)))[0]
        n_outside = jnp.sum(~is_inside, dtype=jnp.int32)
        # A group's loss is entered under one of its rows. The others' zeros are no stand-in.
        has_stand_in = (is_inside & is_counted & (self.is_separable | (losses != 0))).any()
        total = jnp.where(has_stand_in | (n_outside == 0), total, jnp.inf)
        return total / self.rows.loss_divisor, n_outside

    def on_rows(self, index: Any) -> "Problem":
        """Some rows of a separable problem."""
        y, weight, extras = jax.tree.map(lambda array: array[index], self.rows[:3])
        return self._replace(rows=self.rows._replace(y=y, weight=weight, extras=extras))


def diagonal(curvature: Curvature) -> Margins:
    return curvature if curvature.ndim == 2 else linalg.diagonal(curvature)


def with_diagonal(curvature: Curvature, safe: Margins) -> Curvature:
    """Put in a safeguarded diagonal, and cut back any other entry that is too large for it."""
    if curvature.ndim == 2:
        return safe
    root = jnp.where(safe > 0, jnp.sqrt(jnp.where(safe > 0, safe, 1)), 0)
    bound = root[None] * root[:, None]
    return linalg.with_diagonal(jnp.clip(curvature, -bound, bound), safe)


def shifted(margins: Margins, output: Int32[Array, ""], shift: Array) -> Margins:
    """The margins with one output moved."""
    is_output = (jnp.arange(len(margins)) == output)[:, None]
    return margins + jnp.where(is_output, jnp.broadcast_to(shift, margins.shape), 0)


def not_before(event: Array, value: Value) -> Value:
    """The same value, but XLA will not share its work or hoist it out of a loop over `event`."""
    return jax.lax.optimization_barrier((value, event))[0]


def map_first_axis(function: Any, arguments: Any) -> Any:
    """`lax.map`, without the loop and its copies when the axis has length 1."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.lax.map(function, arguments)
    return jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: x[0], arguments)))
