"""Solving for all leaves at once, when a loss couples rows too tightly for its diagonal to tell.

A penalty on a mean over many rows has almost no curvature in any one of them, and a great deal in
a leaf. Once the trees are fixed, a Hessian-vector product gives that curvature exactly.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.leaves import Proposal, Values, in_sample, moved
from jaxboost.boosting.problem import map_first_axis
from jaxboost.boosting.tangents import bounded_loop, quotient
from jaxboost.objectives import hessians

_TOLERATED_CURVATURE = 4.0  # beyond this multiple of the diagonal's, the leaves are solved jointly
_MAX_PRODUCTS = 8


class _Solve(NamedTuple):
    """The state of conjugate gradients, preconditioned by the diagonal."""

    steps: Values
    residual: Values
    direction: Values
    size: Float[Array, ""]
    enough: Float[Array, ""]
    products: Int32[Array, ""]
    goes_on: Bool[Array, ""]


def _dot(proposal: Proposal, first: Values, second: Values) -> Float[Array, ""]:
    return proposal.problem.total((first * second).ravel())[0]


def _product(proposal: Proposal, values: Values) -> Values:
    """The Hessian in the space of leaves, times some values."""
    problem, margins = proposal.problem, proposal.margins
    leaves = jnp.broadcast_to(proposal.leaves, margins.shape)
    shift = in_sample(proposal.sample != 0, moved(jnp.zeros_like(margins), values, leaves))
    if hessians.has_forward_mode(problem.gradient, margins):
        _, change = jax.jvp(problem.gradient, (margins,), (shift,))
    else:
        change = hessians.difference_product(problem.gradient, margins, shift)
    by_leaf = map_first_axis(
        lambda own: problem.sum_by_leaf(own[:1], own[1], values.shape[1])[0],
        (in_sample(proposal.sample, change), leaves),
    )
    return by_leaf + proposal.penalties.l2[:, None] * values


def _iterate(proposal: Proposal, last: _Solve) -> _Solve:
    proposed, is_first = proposal.steps, last.products == 0
    inverse_diagonal = quotient(jnp.abs(proposed), jnp.abs(proposal.gradients), 0)
    bent = _product(proposal, last.direction)
    curvature = _dot(proposal, last.direction, bent)
    usable = curvature > jnp.where(is_first, _TOLERATED_CURVATURE * last.size, 0)
    length = quotient(last.size, curvature, 0)
    steps = jnp.where(
        usable, last.steps + length * last.direction, jnp.where(is_first, proposed, last.steps)
    )
    residual = last.residual - length * bent
    size = _dot(proposal, residual, inverse_diagonal * residual)
    direction = inverse_diagonal * residual + quotient(size, last.size, 0) * last.direction
    goes_on = usable & (size > last.enough) & (last.products + 1 < _MAX_PRODUCTS)
    return _Solve(steps, residual, direction, size, last.enough, last.products + 1, goes_on)


def solve_jointly(proposal: Proposal, radius: Float[Array, " outputs"]) -> Values:
    """Newton's steps in the space of leaves, or the proposed ones if those will do."""
    proposed, gradients = proposal.steps, proposal.gradients
    size = -_dot(proposal, gradients, proposed)
    start = _Solve(
        jnp.zeros_like(proposed),
        -gradients,
        proposed,
        size,
        1e-6 * size,
        jnp.int32(0),
        jnp.bool_(1),
    )
    steps = bounded_loop(
        lambda solve: solve.goes_on, _iterate, proposal, start, _MAX_PRODUCTS
    ).steps
    limit = jnp.minimum(radius, proposal.penalties.max_step)[:, None]
    return steps / jnp.maximum(jnp.abs(steps) / limit, 1).max()
