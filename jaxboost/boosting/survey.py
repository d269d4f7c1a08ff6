"""Measuring a loss before the first round: how far it is quadratic, and whether it is smooth."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.problem import Margins, Problem, diagonal, map_first_axis, shifted
from jaxboost.boosting.tangents import held_fixed, quotient
from jaxboost.objectives.bound import MODEST_MARGIN

Scalar = Float[Array, ""]
Output = Int32[Array, ""]

_LOG2_LIMIT = 60
_BISECTIONS = 12
_BEND = 0.2  # of the gradient's size: how far from straight it may become within the reach
_CURVED_SHARE = 0.25
_MOSTLY_CURVED = 0.9
_FAR_STEPS = 6.0  # Newton steps of the typical row
_ENDLESS = 1024  # Polyak steps
_DOUBLINGS = 40
_LEAST_ROWS = 1024
_MOST_PROBES = 1 << 19  # rows x outputs x outputs, since each output is probed alone


def _furthest(problem: Problem, margins: Float[Array, " rows"]) -> Scalar | float:
    """How far the survey may move rows. A solver in the loss could take for ever far away."""
    if not problem.loss.has_open_loop:
        return jnp.inf
    return jnp.maximum(jnp.abs(margins).max(), MODEST_MARGIN)


def _reach(problem: Problem, margins: Margins, output: Output, downhill: Array) -> Scalar:
    """How far rows can descend along one output before their gradients stop changing linearly."""
    problem, margins, downhill = held_fixed((problem, margins, downhill))
    # A row that sits on a kink is first nudged off it.
    nudge = 8 * jnp.finfo(margins.dtype).eps * jnp.abs(margins[output])
    furthest = _furthest(problem, margins[output])

    def gradient(distance: Array) -> Array:
        moved = shifted(margins, output, downhill * (nudge + jnp.minimum(distance, furthest)))
        return problem.weighted(problem.gradient(moved)[output])

    start = gradient(jnp.full((), 2.0**-100, margins.dtype))

    def bisect(_: Array, search: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        log2, stride = search
        middle, end = gradient(2**log2 / 2), gradient(2**log2)
        bend, size = problem.total(
            jnp.abs(end - 2 * middle + start), jnp.abs(start) + jnp.abs(end - start)
        )
        is_straight = (bend <= _BEND * size) & (2**log2 <= furthest)
        return log2 + jnp.where(is_straight, stride, -stride), stride / 2

    zero = jnp.zeros((), margins.dtype)
    return 2 ** lax.fori_loop(0, _BISECTIONS, bisect, (zero, zero + _LOG2_LIMIT / 2))[0]


def _useful_step(
    problem: Problem,
    margins: Margins,
    output: Output,
    downhill: Array,
    shortest: Scalar,
    needed: Bool[Array, ""],
) -> Scalar:
    """The shortest step with which rows, moving freely, would gain half of what they can."""
    problem, margins, downhill, unit = held_fixed((problem, margins, downhill, shortest))
    before = problem.losses(margins)

    def try_length(doublings: Array, gains: Array) -> Array:
        length = jnp.minimum(jnp.ldexp(unit, doublings), _furthest(problem, margins[output]))
        gain = before - problem.losses(shifted(margins, output, downhill * length))
        return gains.at[doublings].set(problem.total(jnp.where(gain > 0, gain, 0))[0])

    gains = lax.fori_loop(
        0, jnp.where(needed, _DOUBLINGS, 0), try_length, jnp.zeros(_DOUBLINGS, margins.dtype)
    )
    gains = jnp.where(jnp.isfinite(gains), gains, 0)
    return shortest * jnp.ldexp(jnp.ones_like(unit), jnp.argmax(gains >= gains.max() / 2))


def _thinned(problem: Problem, margins: Margins) -> tuple[Problem, Margins]:
    """Evenly spaced rows, if there are many and several outputs. Padding does not change which."""
    n_outputs, n_rows = margins.shape
    size = max(_LEAST_ROWS, 1 << max(_MOST_PROBES // n_outputs**2, 1).bit_length() - 1)
    if n_outputs < 3 or n_rows <= size or not problem.is_separable:
        return problem, margins
    used = n_rows - jnp.argmax(problem.rows.weight[::-1] > 0)
    spacing = jnp.maximum(used / size, 1).astype(jnp.float32)
    index = (jnp.arange(size, dtype=jnp.float32) * spacing).astype(jnp.int32)
    return problem.on_rows(index), margins[:, index]


def survey(
    problem: Problem, margins: Margins
) -> tuple[Float[Array, " outputs"], Float[Array, " outputs"], Bool[Array, ""]]:
    """Each output's first radius and reach, and whether the loss is rough.

    It is smooth if, for every output, a fair share of the gradient lies in rows whose own Newton
    step is within the reach.
    """
    problem, margins = _thinned(problem, margins)
    terms, outputs = problem.expand(margins), jnp.arange(len(margins))
    size, h, downhill = (
        jnp.abs(terms.gradient),
        diagonal(terms.curvature),
        -jnp.sign(terms.gradient),
    )
    reach = map_first_axis(lambda own: _reach(problem, margins, *own), (outputs, downhill))

    mass, curved = problem.total(
        problem.weighted(size), problem.weighted(jnp.where(h * reach[:, None] >= size, size, 0))
    )
    is_rough = jnp.any(curved < _CURVED_SHARE * mass)
    # Rows whose loss is linear stay straight for ever, and a leaf of them would step as far.
    bend = problem.total(problem.weighted(jnp.abs(h)))[0]
    newton = quotient(mass, bend, jnp.inf)
    has_linear_rows = ~is_rough & (curved < _MOSTLY_CURVED * mass) & (reach > _FAR_STEPS * newton)
    if problem.is_separable:  # the diagonal says too little about the curvature of coupled rows
        reach = jnp.where(has_linear_rows, lax.stop_gradient(newton), reach)

    # Most rows may go on downhill for ever, if they start beyond a kink. A rough loss's radius is
    # then found from Polyak's step instead, over which the loss would fall to 0.
    polyak = quotient(problem.total(problem.weighted(jnp.abs(terms.value)))[0], mass, 0)
    is_endless = is_rough & (reach > _ENDLESS * polyak) & (polyak > 0)
    radius = jnp.where(is_endless, lax.stop_gradient(polyak), reach)
    if not problem.is_separable:
        return radius, reach, is_rough
    shortest = jnp.fmin(radius, newton) / 4
    useful = map_first_axis(
        lambda own: _useful_step(problem, margins, own[0], own[1], own[2], is_rough),
        (outputs, downhill, shortest),
    )
    return jnp.where(is_rough & (useful > 0), useful, radius), reach, is_rough
