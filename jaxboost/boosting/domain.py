"""Keeping the training rows inside a loss's domain, such as pred > 0 for log(pred).

The domain is wherever the loss is finite. Nothing else is known of it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.autodiff import at_same_fractions, with_derivative
from jaxboost.boosting.backtracking import MAX_HALVINGS
from jaxboost.boosting.compiler_hints import map_first_axis
from jaxboost.boosting.fitted import FittedTrees
from jaxboost.boosting.loss import BoundLoss, PerOutput, PerRow, shifted
from jaxboost.boosting.parts import Values
from jaxboost.objectives.bound import Margins

_BISECTIONS = 4  # of the octave in which the edge lies
_ROOM = 2.0  # a round's step must stay inside even if it is so many times as long


def radius_inside(
    loss: BoundLoss, margins: Margins, gradient: Margins, radius: PerOutput
) -> Margins:
    """Find each row's own radius, which goes no further downhill than the edge of the domain.

    The curvature |g| / radius then acts as a barrier, as in an interior-point method. Trees learn
    to split the rows near the edge from the others, which stay free to move.
    """
    loss, margins, gradient, fixed_radius = lax.stop_gradient((loss, margins, gradient, radius))
    n_octaves = 2**_BISECTIONS

    def in_one_output(arguments: tuple[Array, PerRow, Array]) -> Int32[Array, " rows"]:
        output, slope, longest = arguments

        def bisect(turn: Array, octave: Int32[Array, " rows"]) -> Int32[Array, " rows"]:
            tried = octave + (n_octaves >> (turn + 1)).astype(octave.dtype)
            shift = -jnp.sign(slope) * jnp.ldexp(longest, tried)
            is_inside = jnp.isfinite(loss.row_losses(shifted(margins, output, shift)))
            return jnp.where(is_inside, tried, octave)

        nearest = jnp.full(slope.shape, 1 - n_octaves, jnp.int32)
        return lax.fori_loop(0, _BISECTIONS, bisect, nearest)

    octaves = map_first_axis(in_one_output, (jnp.arange(len(margins)), gradient, fixed_radius))
    return radius[:, None] * jnp.ldexp(jnp.ones_like(margins), octaves)


def keep_inside(loss: BoundLoss, margins: Margins, fitted: FittedTrees, values: Values) -> Values:
    """Halve the leaves that would take a row out of the domain, or most of the way out.

    Such a row is blamed on its leaf in every tree. All other leaves keep their values.
    """

    def with_fixed_halvings(kept: Values, values: Values, *_: object) -> Values:
        return at_same_fractions(kept, values)

    return with_derivative(_keep_inside, with_fixed_halvings, values, loss, margins, fitted)


class _Shortened(NamedTuple):
    values: Values
    n_passes: Int32[Array, ""]
    has_changed: Bool[Array, ""]


def _keep_inside(values: Values, loss: BoundLoss, margins: Margins, fitted: FittedTrees) -> Values:
    n_nodes = values.shape[1]

    def shorten(last: _Shortened) -> _Shortened:
        losses = loss.row_losses(fitted.add_to(margins, _ROOM * last.values))
        is_outside = (~jnp.isfinite(losses)).astype(values.dtype)

        def count_outside(leaves: Int32[Array, " rows"]) -> Float[Array, " nodes"]:
            return loss.sums_by_leaf((is_outside,), leaves, n_nodes)[0]

        is_blamed = (map_first_axis(count_outside, fitted.leaves) > 0) & (last.values != 0)
        factor = jnp.where(last.n_passes < MAX_HALVINGS, 0.5, 0).astype(values.dtype)
        shortened = jnp.where(is_blamed, factor * last.values, last.values)
        return _Shortened(shortened, last.n_passes + 1, is_blamed.any())

    def goes_on(last: _Shortened) -> Bool[Array, ""]:
        return last.has_changed & (last.n_passes < 2 * MAX_HALVINGS)

    first = _Shortened(values, jnp.int32(0), jnp.bool_(True))
    return lax.while_loop(goes_on, shorten, first).values
