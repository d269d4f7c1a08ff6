"""Slopes and curvatures across an interval, for losses whose derivatives are too local."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxboost.boosting.compiler_hints import map_first_axis
from jaxboost.boosting.loss import BoundLoss, PerOutput, PerRow, shifted
from jaxboost.objectives.bound import VALUE_ONLY, Margins
from jaxboost.objectives.expansion import Expansion

_KINK_SHARE = 0.25  # of the slope of a kink's gentler side


def slopes_across(
    loss: BoundLoss,
    margins: Margins,
    terms: Expansion,
    width: PerOutput,
    has_stalled: Bool[Array, ""],
) -> tuple[Margins, Margins]:
    """Compute each row's mean slope over an interval, which sees past dips; and its steepness.

    The steepness is the size of that slope, until the fit has stalled. That happens when many rows
    sit on a kink: across a lopsided one the mean slope points uphill, and across an even one it
    leaves the rows no curvature with which to form a leaf. From then on such rows have no slope,
    and take their steepness from the kink's sides.
    """
    rounding = 16 * jnp.finfo(margins.dtype).eps

    def in_one_output(arguments: tuple[Array, PerRow, Array]) -> tuple[PerRow, PerRow]:
        output, slope, half_width = arguments
        above = loss.expand(shifted(margins, output, half_width), VALUE_ONLY).value
        below = loss.expand(shifted(margins, output, -half_width), VALUE_ONLY).value
        secant = (above - below) / (2 * half_width)
        is_usable = jnp.isfinite(secant) & jnp.isfinite(slope)
        is_usable &= half_width > rounding * jnp.abs(margins[output])
        is_resolved = jnp.abs(above - below) >= rounding * jnp.abs(above)
        slope = jnp.where(is_usable & is_resolved, secant, slope)

        lesser_rise = jnp.minimum(above, below) - terms.value
        is_on_kink = has_stalled & is_usable & (lesser_rise > rounding * jnp.abs(terms.value))
        sides = jnp.where(is_on_kink, _KINK_SHARE * lesser_rise / half_width, 0)
        return jnp.where(is_on_kink, 0, slope), jnp.maximum(jnp.abs(slope), sides)

    return map_first_axis(in_one_output, (jnp.arange(len(margins)), terms.gradient, width / 2))


def curvatures_across(
    loss: BoundLoss, margins: Margins, gradient: Margins, width: PerOutput
) -> Margins:
    """Compute each row's mean curvature over a step downhill, which `stop_gradient` cannot hide."""

    def in_one_output(arguments: tuple[Array, PerRow, Array]) -> PerRow:
        output, slope, length = arguments
        moved = shifted(margins, output, jnp.where(slope > 0, -length, length))
        curvature = jnp.abs(loss.gradient(moved)[output] - slope) / length
        return jnp.where(jnp.isfinite(curvature), curvature, 0)

    return map_first_axis(in_one_output, (jnp.arange(len(margins)), gradient, width))
