"""Solving for all leaves at once, when a loss couples rows too tightly for its diagonal to tell.

A penalty on a mean over many rows has almost no curvature in any one of them, and a great deal in
a leaf. Once the trees are fixed, a Hessian-vector product gives that curvature exactly. The
conjugate gradients are written here, and not taken from JAX, so that their sums are exact.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.autodiff import bounded_loop, safe_divide
from jaxboost.boosting.compiler_hints import map_first_axis
from jaxboost.boosting.fitted import FittedTrees, in_sample
from jaxboost.boosting.loss import BoundLoss, PerOutput, PerRow, Scalar
from jaxboost.boosting.parts import Values
from jaxboost.objectives.bound import Margins

_TOLERATED_CURVATURE = 4.0  # beyond this multiple of the diagonal's, the leaves are solved jointly
_TOLERANCE = 1e-6  # of the first residual's size


class _System(NamedTuple):
    """(H + λ)·w = -G, where H is the Hessian in the space of leaves."""

    loss: BoundLoss
    margins: Margins
    fitted: FittedTrees

    def dot(self, first: Values, second: Values) -> Scalar:
        return self.loss.sum((first * second).ravel())

    def times(self, values: Values) -> Values:
        loss, fitted = self.loss, self.fitted
        shift = fitted.add_to(jnp.zeros_like(self.margins), values)
        change = loss.hessian_product(self.margins, in_sample(fitted.row_counts != 0, shift))

        def sum_by_leaf(one_output: tuple[PerRow, Array]) -> Float[Array, " nodes"]:
            changes, leaves = one_output
            return loss.sums_by_leaf((changes,), leaves, values.shape[1])[0]

        leaves = jnp.broadcast_to(fitted.leaves, self.margins.shape)
        by_leaf = map_first_axis(sum_by_leaf, (in_sample(fitted.row_counts, change), leaves))
        return by_leaf + fitted.penalties.l2[:, None] * values


class _Iterate(NamedTuple):
    """The state of conjugate gradients, preconditioned by the diagonal."""

    values: Values
    residual: Values
    direction: Values
    size: Scalar  # of the residual, in the preconditioner's norm
    small_enough: Scalar
    n_products: Int32[Array, ""]
    goes_on: Bool[Array, ""]


def solve_jointly(
    loss: BoundLoss, margins: Margins, fitted: FittedTrees, radius: PerOutput, max_products: int
) -> Values:
    """Find Newton's step in the space of leaves, or keep the fitted values if those will do."""
    if not max_products:
        return fitted.values

    def iterate(system: _System, last: _Iterate) -> _Iterate:
        proposed = system.fitted.values
        inverse_diagonal = safe_divide(jnp.abs(proposed), jnp.abs(system.fitted.gradient_sums), 0)
        is_first = last.n_products == 0
        product = system.times(last.direction)
        curvature = system.dot(last.direction, product)
        is_usable = curvature > jnp.where(is_first, _TOLERATED_CURVATURE * last.size, 0)
        length = safe_divide(last.size, curvature, 0)
        fallback = jnp.where(is_first, proposed, last.values)
        values = jnp.where(is_usable, last.values + length * last.direction, fallback)

        residual = last.residual - length * product
        size = system.dot(residual, inverse_diagonal * residual)
        direction = inverse_diagonal * residual + safe_divide(size, last.size, 0) * last.direction
        n_products = last.n_products + 1
        goes_on = is_usable & (size > last.small_enough) & (n_products < max_products)
        return _Iterate(values, residual, direction, size, last.small_enough, n_products, goes_on)

    system = _System(loss, margins, fitted)
    size = -system.dot(fitted.gradient_sums, fitted.values)
    first = _Iterate(
        values=jnp.zeros_like(fitted.values),
        residual=-fitted.gradient_sums,
        direction=fitted.values,
        size=size,
        small_enough=_TOLERANCE * size,
        n_products=jnp.int32(0),
        goes_on=jnp.bool_(True),
    )
    values = bounded_loop(lambda last: last.goes_on, iterate, system, first, max_products).values
    limit = jnp.minimum(radius, fitted.penalties.max_step)[:, None]
    return values / jnp.maximum(jnp.abs(values) / limit, 1).max()
