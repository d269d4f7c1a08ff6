"""Measuring a loss before the first round: how far it is quadratic, and whether it is smooth."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxboost.boosting.autodiff import safe_divide
from jaxboost.boosting.compiler_hints import map_first_axis
from jaxboost.boosting.loss import BoundLoss, PerRow, Scalar, diagonal, shifted
from jaxboost.boosting.trust_state import TrustState
from jaxboost.objectives.bound import MODEST_MARGIN, Margins

Output = Int[Array, ""]

_LOG2_LIMIT = 60  # the largest radius is sought between 2**-60 and 2**60
_BISECTIONS = 12
_MAX_BEND = 0.2  # of the gradient's size: how far from straight it may become within that radius
_CURVED_SHARE = 0.25  # of the gradient, for a loss to count as smooth
_MOSTLY_CURVED = 0.9
_FAR_STEPS = 6.0  # Newton steps of the typical row
_ENDLESS_STEPS = 1024  # Polyak steps
_DOUBLINGS = 40
_MIN_ROWS = 1024
_MAX_PROBES = 1 << 19  # rows x outputs x outputs, since each output is probed alone


def first_state(
    loss: BoundLoss, margins: Margins, is_nonsmooth: bool | None
) -> tuple[TrustState, Bool[Array, ""]]:
    """Find each output's first and largest radius; and, unless told, if the loss is nonsmooth.

    It is smooth if, for every output, a fair share of the gradient lies in rows whose own Newton
    step is within the largest radius.
    """
    loss, margins = _thinned(loss, margins)
    terms = loss.expand(margins)
    steepness = jnp.abs(terms.gradient)
    curvature = diagonal(terms.curvature)
    downhill = -jnp.sign(terms.gradient)
    outputs = jnp.arange(len(margins))
    max_radius = map_first_axis(
        lambda each: _straight_distance(loss, margins, *each), (outputs, downhill)
    )

    is_curved = curvature * max_radius[:, None] >= steepness
    total_steepness, curved_steepness = loss.sums(
        loss.weighted(steepness), loss.weighted(jnp.where(is_curved, steepness, 0))
    )
    seems_nonsmooth = jnp.any(curved_steepness < _CURVED_SHARE * total_steepness)
    verdict = seems_nonsmooth if is_nonsmooth is None else jnp.bool_(is_nonsmooth)

    # Rows whose loss is linear stay straight for ever, and a leaf of them would step as far.
    total_curvature = loss.sum(loss.weighted(jnp.abs(curvature)))
    newton_step = safe_divide(total_steepness, total_curvature, jnp.inf)
    has_linear_rows = ~verdict & (curved_steepness < _MOSTLY_CURVED * total_steepness)
    has_linear_rows &= max_radius > _FAR_STEPS * newton_step
    if loss.is_separable:  # the diagonal says too little about the curvature of coupled rows
        max_radius = jnp.where(has_linear_rows, lax.stop_gradient(newton_step), max_radius)

    # Most rows may go on downhill for ever, if they start beyond a kink. A nonsmooth loss's radius
    # is then found from Polyak's step instead, over which the loss would fall to 0.
    polyak_step = safe_divide(loss.sum(loss.weighted(jnp.abs(terms.value))), total_steepness, 0)
    is_endless = verdict & (max_radius > _ENDLESS_STEPS * polyak_step) & (polyak_step > 0)
    radius = jnp.where(is_endless, lax.stop_gradient(polyak_step), max_radius)
    if loss.is_separable:
        shortest = jnp.fmin(radius, newton_step) / 4
        useful_step = map_first_axis(
            lambda each: _useful_step(loss, margins, verdict, *each), (outputs, downhill, shortest)
        )
        radius = jnp.where(verdict & (useful_step > 0), useful_step, radius)

    zero = jnp.zeros((), margins.dtype)
    state = TrustState(
        radius=radius,
        max_radius=max_radius,
        penalty_unit=jnp.zeros_like(radius),
        emphasis=jnp.zeros_like(radius),
        age=zero + jnp.inf,
        last_loss=zero - jnp.inf,
        has_stalled=jnp.bool_(False),
        lowest_loss=zero,
        rounds_since_lowest=zero,
    )
    return state, verdict


def _furthest(loss: BoundLoss, margins: PerRow) -> Scalar | float:
    """Limit how far rows are moved, since a solver in the loss could take for ever far away."""
    if not loss.function.has_open_loop:
        return jnp.inf
    return jnp.maximum(jnp.abs(margins).max(), MODEST_MARGIN)


class _Bisection(NamedTuple):
    log2_distance: Scalar
    stride: Scalar


def _straight_distance(
    loss: BoundLoss, margins: Margins, output: Output, downhill: PerRow
) -> Scalar:
    """Find how far rows can descend along one output while their gradients change linearly."""
    loss, margins, downhill = lax.stop_gradient((loss, margins, downhill))
    # A row that sits on a kink is first nudged off it.
    nudge = 8 * jnp.finfo(margins.dtype).eps * jnp.abs(margins[output])
    furthest = _furthest(loss, margins[output])

    def gradient_at(distance: Scalar) -> PerRow:
        moved = shifted(margins, output, downhill * (nudge + jnp.minimum(distance, furthest)))
        return loss.weighted(loss.gradient(moved)[output])

    start = gradient_at(jnp.full((), 2.0**-100, margins.dtype))

    def bisect(_: Array, search: _Bisection) -> _Bisection:
        distance = 2**search.log2_distance
        middle = gradient_at(distance / 2)
        end = gradient_at(distance)
        bend, size = loss.sums(
            jnp.abs(end - 2 * middle + start), jnp.abs(start) + jnp.abs(end - start)
        )
        is_straight = (bend <= _MAX_BEND * size) & (distance <= furthest)
        move = jnp.where(is_straight, search.stride, -search.stride)
        return _Bisection(search.log2_distance + move, search.stride / 2)

    zero = jnp.zeros((), margins.dtype)
    last = lax.fori_loop(0, _BISECTIONS, bisect, _Bisection(zero, zero + _LOG2_LIMIT / 2))
    return 2**last.log2_distance


def _useful_step(
    loss: BoundLoss,
    margins: Margins,
    is_needed: Bool[Array, ""],
    output: Output,
    downhill: PerRow,
    shortest: Scalar,
) -> Scalar:
    """Find the shortest step with which rows, moving freely, would gain half of what they can."""
    loss, margins, downhill, unit = lax.stop_gradient((loss, margins, downhill, shortest))
    before = loss.row_losses(margins)

    def try_length(n_doublings: Array, gains: Float[Array, " lengths"]) -> Float[Array, " lengths"]:
        length = jnp.minimum(jnp.ldexp(unit, n_doublings), _furthest(loss, margins[output]))
        gain = before - loss.row_losses(shifted(margins, output, downhill * length))
        return gains.at[n_doublings].set(loss.sum(jnp.where(gain > 0, gain, 0)))

    n_lengths = jnp.where(is_needed, _DOUBLINGS, 0)
    gains = lax.fori_loop(0, n_lengths, try_length, jnp.zeros(_DOUBLINGS, margins.dtype))
    gains = jnp.where(jnp.isfinite(gains), gains, 0)
    return shortest * jnp.ldexp(jnp.ones_like(unit), jnp.argmax(gains >= gains.max() / 2))


def _thinned(loss: BoundLoss, margins: Margins) -> tuple[BoundLoss, Margins]:
    """Take evenly spaced rows, if there are many and several outputs. Padding changes none."""
    n_outputs, n_rows = margins.shape
    affordable = max(_MAX_PROBES // n_outputs**2, 1)
    n_kept = max(_MIN_ROWS, 1 << (affordable.bit_length() - 1))
    if n_outputs < 3 or n_rows <= n_kept or not loss.is_separable:
        return loss, margins
    n_used = n_rows - jnp.argmax(loss.rows.weight[::-1] > 0)
    spacing = jnp.maximum(n_used / n_kept, 1).astype(jnp.float32)
    index = (jnp.arange(n_kept, dtype=jnp.float32) * spacing).astype(jnp.int32)
    return loss.on_rows(index), margins[:, index]
