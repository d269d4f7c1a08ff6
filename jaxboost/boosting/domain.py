"""Keeping the training rows inside a loss's domain, such as pred > 0 for log(pred).

The domain is wherever the loss is finite. Nothing else is known of it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.leaves import MAX_HALVINGS, Proposal, Values, at_same_fractions
from jaxboost.boosting.problem import Margins, PerRow, Problem, map_first_axis, shifted
from jaxboost.boosting.tangents import held_fixed, with_derivative

_EDGE_SHARE = 0.5  # of a row's way to the edge, which is the most that its radius may be
_BISECTIONS = 4  # of the octave in which the edge lies
_ROOM = 2.0  # a round's step must stay inside even if it is so many times as long


def radius_inside(
    problem: Problem, margins: Margins, gradient: Margins, radius: Float[Array, " outputs"]
) -> Margins:
    """Each row's own radius, which is less than the others' if the edge is near, downhill.

    The curvature |g| / radius then acts as a barrier, as in an interior-point method. Trees learn
    to split the rows near the edge from the others, which stay free to move.
    """
    problem, margins, gradient, fixed_radius = held_fixed((problem, margins, gradient, radius))
    n_octaves = 2**_BISECTIONS

    def one_output(arguments: tuple[Array, PerRow, Array]) -> Int32[Array, " rows"]:
        output, slope, longest = arguments

        def bisect(turn: Array, octave: Int32[Array, " rows"]) -> Int32[Array, " rows"]:
            tried = octave + (n_octaves >> (turn + 1)).astype(octave.dtype)
            shift = -jnp.sign(slope) * jnp.ldexp(longest / _EDGE_SHARE, tried)
            is_inside = jnp.isfinite(problem.losses(shifted(margins, output, shift)))
            return jnp.where(is_inside, tried, octave)

        nearest = jnp.full(slope.shape, 1 - n_octaves, jnp.int32)
        return lax.fori_loop(0, _BISECTIONS, bisect, nearest)

    octaves = map_first_axis(one_output, (jnp.arange(len(margins)), gradient, fixed_radius))
    return radius[:, None] * jnp.ldexp(jnp.ones_like(margins), octaves)


class _Shortened(NamedTuple):
    values: Values
    n_passes: Int32[Array, ""]
    has_changed: Bool[Array, ""]


def _keep_inside(proposal: Proposal, values: Values) -> Values:
    problem, n_nodes = proposal.problem, values.shape[1]

    def shorten(last: _Shortened) -> _Shortened:
        is_outside = ~jnp.isfinite(proposal.losses_after(_ROOM * last.values))

        def count_outside(leaves: Int32[Array, " rows"]) -> Float[Array, " nodes"]:
            return problem.sum_by_leaf((is_outside.astype(values.dtype),), leaves, n_nodes)[0]

        is_blamed = (map_first_axis(count_outside, proposal.leaves) > 0) & (last.values != 0)
        factor = jnp.where(last.n_passes < MAX_HALVINGS, 0.5, 0).astype(values.dtype)
        shortened = jnp.where(is_blamed, factor * last.values, last.values)
        return _Shortened(shortened, last.n_passes + 1, is_blamed.any())

    def goes_on(last: _Shortened) -> Bool[Array, ""]:
        return last.has_changed & (last.n_passes < 2 * MAX_HALVINGS)

    return lax.while_loop(goes_on, shorten, _Shortened(values, jnp.int32(0), jnp.bool_(1))).values


def keep_inside(proposal: Proposal, values: Values) -> Values:
    """Halve the leaves that would take a row out of the domain, or most of the way out.

    Such a row is blamed on its leaf in every tree. All other leaves keep their values.
    """
    return with_derivative(
        _keep_inside, lambda kept, _, values: at_same_fractions(kept, values), proposal, values
    )
