"""Following the best constant inside `jit`, by one descent from a start that the host has at_trial.

Exact line searches run along the diagonal Newton direction while that helps, and then along each
output in turn, which also settles outputs that are kinked or on very different scales.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

Point = Float[Array, " outputs"]
Scalar = Float[Array, ""]

_MAX_JOINT_SEARCHES = 30
_MAX_SWEEPS = 20
_MAX_EVALUATIONS = 200  # per line search
_RUNAWAY = 1e15
_FADED = 1e-3


class Totals(NamedTuple):
    """Sums over all rows at one constant; NaN where a row is not finite."""

    loss: Scalar
    loss_size: Scalar  # the sum of magnitudes, which sets the rounding error
    gradient: Point
    gradient_size: Point
    curvature: Point


Evaluate = Callable[[Point], Totals]


class Intercept(NamedTuple):
    """The constant at which the descent ended, and whether it can be used."""

    point: Point
    is_unbounded: Bool[Array, ""]
    is_stranded: Bool[Array, ""]  # whether the point is a guess, as the minimum was of no use
    is_finite: Bool[Array, ""]  # whether the loss and its gradient were, at any guess


class _Bracket(NamedTuple):
    """A minimum lies downhill of `near`, by less than `width` times the direction."""

    near: Point
    totals: Totals
    width: Scalar  # inf until a trial has gone too far
    far_slope: Scalar
    step: Scalar  # the next trial's distance from `near`
    evaluations: Int32[Array, ""]


class _Descent(NamedTuple):
    """The state between two line searches."""

    point: Point
    totals: Totals
    turn: Int32[Array, ""]
    settled_turns: Int32[Array, ""]  # outputs searched since one of them last moved the others


def _eps(point: Point) -> float:
    return float(jnp.finfo(point.dtype).eps)


def _negligible_loss(point: Point, totals: Totals) -> Scalar:
    """Give the change of the loss that is too small to search for."""
    return _eps(point) ** 1.5 * totals.loss_size


def _unsettled(point: Point, totals: Totals) -> Bool[Array, " outputs"]:
    """Whether the gradient is more than rounding error."""
    noise = totals.gradient_size + jnp.maximum(totals.curvature, 0) * jnp.abs(point)
    return jnp.abs(totals.gradient) > _eps(point) * noise


def _line_search(
    evaluate: Evaluate, point: Point, start: Totals, direction: Point, slack: Scalar
) -> _Bracket:
    """Move along a direction until the slope is within `slack` of its first value from zero."""
    eps = _eps(point)

    def slope(totals: Totals) -> Scalar:
        return jnp.sum(totals.gradient * direction)

    def is_level(point: Point, totals: Totals) -> Bool[Array, ""]:
        settled = ~jnp.any((direction != 0) & _unsettled(point, totals))
        return settled | (jnp.abs(slope(totals)) <= -slack * slope(start))

    def is_searching(bracket: _Bracket) -> Bool[Array, ""]:
        distance_left = jnp.where(bracket.width < jnp.inf, bracket.width, bracket.step)
        is_resolved = jnp.all(jnp.abs(bracket.width * direction) <= eps * jnp.abs(bracket.near))
        is_futile = -slope(bracket.totals) * distance_left <= _negligible_loss(point, start)
        has_converged = (bracket.evaluations > 0) & (is_resolved | is_futile)
        is_spent = has_converged | (bracket.evaluations == _MAX_EVALUATIONS)
        return ~is_spent & ~is_level(bracket.near, bracket.totals)

    def narrow(bracket: _Bracket) -> _Bracket:
        trial = bracket.near + bracket.step * direction
        at_trial = evaluate(trial)
        # A trial that is not finite fails these comparisons, and so counts as too far.
        no_higher = at_trial.loss <= bracket.totals.loss + 4 * eps * bracket.totals.loss_size
        is_accepted = (
            no_higher
            & jnp.isfinite(slope(at_trial))
            & ((slope(at_trial) < 0) | is_level(trial, at_trial))
        )
        # An accepted trial becomes the bracket's near end, and any other its far end.
        near = jnp.where(is_accepted, trial, bracket.near)
        totals = jax.tree.map(functools.partial(jnp.where, is_accepted), at_trial, bracket.totals)
        width = jnp.where(is_accepted, bracket.width - bracket.step, bracket.step)
        far_slope = jnp.where(is_accepted, bracket.far_slope, slope(at_trial))
        # Interpolating is fast on smooth losses; bisecting every third time bounds the worst case.
        interpolates = (far_slope > 0) & (bracket.evaluations % 3 != 2)
        fraction = jnp.where(interpolates, slope(totals) / (slope(totals) - far_slope), 0.5)
        step = jnp.where(width < jnp.inf, fraction * width, 2 * bracket.step)
        return _Bracket(
            near=near,
            totals=totals,
            width=width,
            far_slope=far_slope,
            step=step,
            evaluations=bracket.evaluations + 1,
        )

    one = jnp.ones((), point.dtype)
    first = _Bracket(
        near=point,
        totals=start,
        width=jnp.inf * one,
        far_slope=-one,
        step=one,
        evaluations=jnp.int32(0),
    )
    return lax.while_loop(is_searching, narrow, first)


def _direction(point: Point, totals: Totals, turn: Int32[Array, ""]) -> Point:
    """Choose Newton's step for all outputs in the first turns, and later for one output."""
    newton = jnp.abs(totals.gradient) / totals.curvature
    curved = (newton > 0) & jnp.isfinite(newton)
    size = jnp.where(curved, newton, jnp.where(point == 0, 1, jnp.abs(point) / 16))
    has_its_turn = jnp.arange(len(point)) == (turn - _MAX_JOINT_SEARCHES) % len(point)
    chosen = jnp.where(turn < _MAX_JOINT_SEARCHES, curved, has_its_turn) & _unsettled(point, totals)
    return jnp.where(chosen, -jnp.sign(totals.gradient) * size, 0)


def _is_stranded(start: _Descent, end: _Descent) -> Bool[Array, ""]:
    """Whether the descent ended where loss remains but no slope, as a bounded loss can far away."""
    signal = end.totals.gradient_size + jnp.abs(end.totals.curvature * (end.point - start.point))
    has_faded = jnp.all(signal < _FADED * start.totals.gradient_size)
    return has_faded & (end.totals.loss_size > _FADED * start.totals.loss_size)


def fit_intercept(evaluate: Evaluate, guesses: Float[Array, "guesses outputs"]) -> Intercept:
    """Descend from the best of some guesses."""
    n_outputs = guesses.shape[1]

    def is_descending(descent: _Descent) -> Bool[Array, ""]:
        in_time = descent.turn < _MAX_JOINT_SEARCHES + _MAX_SWEEPS * n_outputs
        return in_time & (descent.settled_turns < n_outputs)

    def descend(descent: _Descent) -> _Descent:
        point = descent.point
        totals = descent.totals
        is_joint = descent.turn < _MAX_JOINT_SEARCHES
        slack = jnp.where(is_joint, 0.1, 0).astype(point.dtype)
        direction = _direction(point, totals, descent.turn)
        end = _line_search(evaluate, point, totals, direction, slack)
        has_gained = totals.loss - end.totals.loss > _negligible_loss(point, totals)
        # Once a joint search gains nothing, the outputs take turns.
        turn = jnp.where(is_joint & ~has_gained, _MAX_JOINT_SEARCHES, descent.turn + 1)
        settled_turns = jnp.where(is_joint, 0, jnp.where(has_gained, 1, descent.settled_turns + 1))
        return _Descent(point=end.near, totals=end.totals, turn=turn, settled_turns=settled_turns)

    tried = lax.map(evaluate, guesses)
    usable = jnp.isfinite(tried.loss) & jnp.isfinite(tried.gradient).all(axis=1)
    # A later guess must win by more than rounding, or a shift-invariant loss would drift.
    handicap = 64 * _eps(guesses) * tried.loss_size * (jnp.arange(len(guesses)) > 0)
    best = jnp.argmin(jnp.where(usable, tried.loss + handicap, jnp.inf))
    first_turn = jnp.int32(_MAX_JOINT_SEARCHES if n_outputs == 1 else 0)
    start = _Descent(
        point=guesses[best],
        totals=jax.tree.map(lambda by_guess: by_guess[best], tried),
        turn=first_turn,
        settled_turns=jnp.int32(0),
    )
    end = lax.while_loop(is_descending, descend, start)
    far_away = jnp.abs(end.point).max() > _RUNAWAY * (1 + jnp.abs(guesses).max())
    unbounded = (end.totals.loss < 0) & (far_away | (end.totals.loss < -(_RUNAWAY**2)))
    stranded = _is_stranded(start, end)
    return Intercept(
        point=jnp.where(stranded, start.point, end.point),
        is_unbounded=unbounded,
        is_stranded=stranded,
        is_finite=usable.any(),
    )
