"""Solving for all leaves at once, when a loss couples rows too tightly for its diagonal to tell.

A penalty on a mean over many rows has almost no curvature in any one of them, and a great deal in
a leaf. Once the trees are fixed, a Hessian-vector product gives that curvature exactly.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.leaves import Proposal, Values, moved
from jaxboost.boosting.problem import map_first_axis

_TOLERATED_CURVATURE = 4.0  # beyond this multiple of the diagonal's, the leaves are solved jointly
_MAX_PRODUCTS = 8


class _Solve(NamedTuple):
    """The state of conjugate gradients, preconditioned by the diagonal."""

    steps: Values
    residual: Values
    direction: Values
    size: Float[Array, ""]
    products: Int32[Array, ""]
    goes_on: Bool[Array, ""]


def solve_jointly(proposal: Proposal, radius: Float[Array, " outputs"]) -> Values:
    """Newton's steps in the space of leaves, or the proposed ones if those will do."""
    problem, proposed, sampled = proposal.problem, proposal.steps, proposal.sampled[None]
    leaves = jnp.broadcast_to(proposal.leaves, proposal.margins.shape)
    inverse_diagonal = jnp.where(proposed == 0, 0, -proposed / proposal.gradients)
    _, by_row = jax.linearize(lambda margins: problem.expand(margins).gradient, proposal.margins)

    def product(values: Values) -> Values:
        change = by_row(
            jnp.where(sampled, moved(jnp.zeros_like(proposal.margins), values, leaves), 0)
        )
        by_leaf = map_first_axis(
            lambda own: problem.sum_by_leaf(own[:1], own[1], values.shape[1])[0],
            (jnp.where(sampled, change, 0), leaves),
        )
        return by_leaf + proposal.penalties.l2[:, None] * values

    def dot(first: Values, second: Values) -> Float[Array, ""]:
        return problem.total((first * second).ravel())[0]

    def iterate(last: _Solve) -> _Solve:
        bent, is_first = product(last.direction), last.products == 0
        curvature = dot(last.direction, bent)
        usable = curvature > jnp.where(is_first, _TOLERATED_CURVATURE * last.size, 0)
        length = last.size / curvature
        steps = jnp.where(
            usable, last.steps + length * last.direction, jnp.where(is_first, proposed, last.steps)
        )
        residual = last.residual - length * bent
        size = dot(residual, inverse_diagonal * residual)
        direction = inverse_diagonal * residual + size / last.size * last.direction
        goes_on = usable & (size > 1e-6 * first_size) & (last.products + 1 < _MAX_PRODUCTS)
        return _Solve(steps, residual, direction, size, last.products + 1, goes_on)

    first_size = -dot(proposal.gradients, proposed)
    start = _Solve(
        jnp.zeros_like(proposed),
        -proposal.gradients,
        proposed,
        first_size,
        jnp.int32(0),
        jnp.bool_(True),
    )
    steps = lax.while_loop(lambda solve: solve.goes_on, iterate, start).steps
    limit = jnp.minimum(radius, proposal.penalties.max_step)[:, None]
    return steps / jnp.maximum(jnp.abs(steps) / limit, 1).max()
