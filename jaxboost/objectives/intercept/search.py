"""Searching for the best constant from many starts, whatever the loss's shape or domain.

A loss that looks convex at the guesses needs one descent. Any other can have plateaus, saddles and
several minima, so it gets several descents, and the best end from which trees can learn is kept.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxboost.objectives.intercept.descent import (
    Evaluate,
    Point,
    Reading,
    descend,
    lengths_at,
    rise,
    rise_by_slopes,
)
from jaxboost.objectives.intercept.guesses import N_PLAIN

Guesses = Float[np.ndarray, "guesses outputs"]

# What counts as a difference.
_TIE = 64  # times the rounding error. A later point must win by more, or equal ones would drift
_LEVEL = 1e-3  # a gradient of this share of the rows' own counts as 0
_CONCAVE = 0.01  # of the greatest curvature; less is the error of differences
_REVIVAL = 30.0  # how many times a gradient must grow to show that it was missing
_STRANDED = 3.0  # how many times more rows could gain elsewhere than their slopes show
_FAR = 1e15  # times the guesses; a descent that gets so far is unbounded

# How many starts are tried.
_MIXED_FOR_CONVEXITY = 4
_MIXED_PER_OUTPUT = 32
_MAX_MIXED = 128
_MAX_OUTPUTS_IN_TURN = 32  # searching output by output costs an evaluation per output and guess
_N_DESCENTS = 3
_SPARE_STARTS = 3  # more are shortlisted, as some will prove to be rounding
_MAX_RIVALS = 16  # with which a start is compared, to see whether it is stranded
_MAX_SPARE_DESCENTS = 8  # if none has found a true minimum

# A hop is a descent from some way off an earlier end.
_HOP = 8.0  # in lengths over which the gradients change by a tenth
_HOPS_FROM_SYMMETRY = 6
_MAX_HOPS = 4
_MAX_SADDLES = 3


class Intercept(NamedTuple):
    """The constant that a search has settled on."""

    reading: Reading  # it is not finite if no constant was
    is_minimum: bool = True  # False if trees could learn nothing at the minimum, so this is not it
    is_unbounded: bool = False


def _is_better(challenger: Reading, holder: Reading) -> bool:
    """Whether a point is lower by more than rounding; or, outside the domain, less far outside."""
    if not challenger.is_finite:
        return not holder.is_finite and challenger.is_row_finite.sum() > holder.is_row_finite.sum()
    tie = _TIE * min(challenger.rounding, holder.rounding)
    return not holder.is_finite or challenger.loss < holder.loss - tie - challenger.rounding


def _best(readings: Sequence[Reading]) -> Reading:
    """Pick the best reading. Of those that tie, it is the earliest."""
    best = readings[0]
    for reading in readings[1:]:
        best = reading if _is_better(reading, best) else best
    return best


def _looks_convex(readings: Sequence[Reading]) -> bool:
    """Whether the loss lies above its tangent at each of these points, at all of the others."""
    points = np.array([reading.point for reading in readings])
    losses = np.array([reading.loss for reading in readings])
    roundings = np.array([reading.rounding for reading in readings])
    gradients = np.array([reading.gradient for reading in readings])
    sizes = np.array([reading.eps * reading.gradient_size for reading in readings])
    # Each of these has a row for each tangent, and a column for each point.
    shifts = points[None] - points[:, None]
    tangents = losses[:, None] + (shifts * gradients[:, None]).sum(axis=2)
    rounding = roundings + roundings[:, None] + (abs(shifts) * sizes[:, None]).sum(axis=2)
    return not (losses < tangents - _TIE * rounding).any()


def _is_stranded(reading: Reading, others: Sequence[Reading]) -> bool:
    """Whether some rows would be far better off at another point, yet have no slope towards it.

    That never holds for a convex loss. It does on a plateau, where a bounded loss has given rows
    up, and at the centre of a product.
    """
    for other in others:
        most_by_slope = reading.gradient_size @ np.abs(other.point - reading.point)
        regret = np.maximum(reading.row_losses - other.row_losses, 0).sum(dtype=float)
        if regret > _STRANDED * most_by_slope + _TIE * (reading.rounding + other.rounding):
            return True
    return False


def _is_symmetric(reading: Reading) -> bool:
    """Whether an output has no gradient, or two have the same in every row and would never part."""
    if len(reading.point) == 1 or not reading.gradient_size.all():
        return not reading.gradient_size.all()
    gradients = reading.row_gradients
    # Twins have the same sum under any weights, and so are neighbours in its order.
    order = np.argsort(gradients @ np.linspace(1, 2, gradients.shape[1], dtype=gradients.dtype))
    differences = np.abs(np.diff(gradients[order], axis=0)).sum(axis=1)
    return bool((differences < 1e-3 * reading.gradient_size[order[1:]]).any())


def _credible_loss(evaluate: Evaluate, reading: Reading) -> float:
    """Add to the loss ten times its erratic part, as two nudges show it; infinite if not finite.

    Where huge terms cancel, or a formula is singular, a low value is only rounding.
    """
    if not reading.is_finite:
        return np.inf
    nudge = _TIE * reading.eps * np.where(reading.point == 0, 1, reading.point)
    nudged = [evaluate(reading.point + side * nudge) for side in (1, -1)]
    errors = [abs(near.loss - reading.loss - rise_by_slopes(reading, near)) for near in nudged]
    # One nudge can cross an edge of the domain. If both do, none of the value is vouched for.
    erratic = max(filter(np.isfinite, errors), default=reading.loss_size)
    return reading.loss + 10 * erratic


def _improve_by_output(evaluate: Evaluate, start: Reading, guesses: Guesses) -> Reading:
    """Give each output in turn the best of its guesses, as when one is a mean and one a scale."""
    best = start
    best_loss = _credible_loss(evaluate, start)
    for output in range(len(start.point)):
        points = np.tile(best.point, (len(guesses), 1))
        points[:, output] = guesses[:, output]
        for trial in map(evaluate, points):
            if not best.is_finite and _is_better(trial, best):
                best = trial
                best_loss = _credible_loss(evaluate, trial)
            elif trial.loss < best_loss and (loss := _credible_loss(evaluate, trial)) < best_loss:
                best = trial
                best_loss = loss
    return best


def _mixed_guesses(guesses: Guesses, count: int) -> Guesses:
    """Draw points of which each output comes from a different guess."""
    n_guesses, n_outputs = guesses.shape
    drawn = np.random.default_rng(0).integers(n_guesses, size=(count, n_outputs))
    return guesses[drawn, np.arange(n_outputs)]


def _promising(evaluate: Evaluate, readings: Sequence[Reading], count: int) -> list[Reading]:
    """Pick the lowest few of the readings that are finite, credible and have a slope."""
    finite = (reading for reading in readings if reading.is_finite)
    usable = sorted(finite, key=lambda reading: reading.loss)
    # Of the rivals, the lowest are the likeliest to show that a point is stranded.
    sloped = (reading for reading in usable if not _is_stranded(reading, usable[:_MAX_RIVALS]))
    shortlist = itertools.islice(sloped, count + _SPARE_STARTS)
    return sorted(shortlist, key=functools.partial(_credible_loss, evaluate))[:count]


def _starts(evaluate: Evaluate, tried: list[Reading], guesses: Guesses) -> list[Reading]:
    """Choose the finite points from which to descend, of which there may be none."""
    n_outputs = guesses.shape[1]
    if not 1 < n_outputs <= _MAX_OUTPUTS_IN_TURN:
        return _promising(evaluate, tried, _N_DESCENTS)
    alike = _promising(evaluate, tried[: len(guesses)], 1)
    n_mixed = min(_MIXED_PER_OUTPUT * (n_outputs - 1), _MAX_MIXED)
    mixed = [evaluate(guess) for guess in _mixed_guesses(guesses, n_mixed)]
    seeds = [*alike, *_promising(evaluate, mixed, _N_DESCENTS - 1)] or [_best(tried + mixed)]
    improved = [_improve_by_output(evaluate, seed, guesses) for seed in seeds]
    distinct = {tuple(start.point): start for start in improved}
    return [*alike, *(start for start in distinct.values() if start.is_finite)]


def _is_stationary(evaluate: Evaluate, reading: Reading) -> bool:
    """Whether each output's gradient is 0, or changes sign here, as it does at a kink."""
    for output in np.flatnonzero(np.abs(reading.gradient) > _LEVEL * reading.gradient_size):
        uphill = np.sign(reading.gradient[output])
        point = reading.point.copy()
        point[output] -= uphill * reading.eps**0.5 * (abs(point[output]) + reading.eps**0.25)
        if not uphill * evaluate(point).gradient[output] <= 0:
            return False
    return True


def _hop(evaluate: Evaluate, end: Reading, direction: Point) -> Reading:
    """Descend from some way off in a direction. If that is outside the domain, keep the end."""
    points = (end.point + _HOP / 4**cut * direction for cut in range(4))
    start = next((near for near in map(evaluate, points) if near.is_finite), None)
    return end if start is None else descend(evaluate, start)


def _past_saddles(evaluate: Evaluate, end: Reading) -> Reading:
    """Check the curvature, by differences. Wherever it is negative, go on down that way."""
    for _ in range(_MAX_SADDLES if len(end.point) <= _MAX_OUTPUTS_IN_TURN else 0):
        lengths = lengths_at(evaluate, end)
        changes = [evaluate(end.point + step).gradient - end.gradient for step in np.diag(lengths)]
        hessian = np.array(changes) * lengths
        if not np.isfinite(hessian).all():
            break
        curvatures, directions = np.linalg.eigh(hessian + hessian.T)
        if curvatures[0] >= -_CONCAVE * curvatures[-1]:
            break
        below = _hop(evaluate, end, directions[:, 0] * lengths)
        if not _is_better(below, end):
            break
        end = below
    return end


def _off_any_valley(evaluate: Evaluate, minimum: Reading) -> Intercept:
    """Keep the minimum, or move off it if an output has next to no gradient until another moves.

    In a product whose best constant is 0, one factor is 0 and leaves the others nothing to learn.
    """
    if 1 < len(minimum.point) <= _MAX_OUTPUTS_IN_TURN and minimum.gradient_size.any():
        for step in np.diag(lengths_at(evaluate, minimum)):
            near = evaluate(minimum.point + step)
            is_revived = (near.gradient_size > _REVIVAL * minimum.gradient_size) & (step == 0)
            if near.is_finite and is_revived.any():
                return Intercept(near, is_minimum=False)
    return Intercept(minimum)


class _Merit(NamedTuple):
    """How good the end of a descent is. It is compared field by field, and less is better."""

    is_unfinished: bool  # the descent ended at an edge, a pole or a flat, or was still sliding
    loss: float


class _Ends:
    """The ends of the descents so far, and the best of them."""

    def __init__(self, evaluate: Evaluate, tried: list[Reading]) -> None:
        self.evaluate = evaluate
        self.usable = [reading for reading in tried if reading.is_finite]
        self.farthest_guess = max(np.abs(reading.point).max() for reading in tried)
        self.best: Reading | None = None
        self.symmetric: Reading | None = None  # the first such end, which is likely a saddle
        self.unbounded: Reading | None = None
        self._merit = _Merit(is_unfinished=True, loss=np.inf)

    @property
    def has_minimum(self) -> bool:
        return not self._merit.is_unfinished

    def runs_away(self, end: Reading) -> bool:
        """Whether a descent has gone so far, or so low, that the loss must be unbounded."""
        is_far = np.abs(end.point).max() > _FAR * (1 + self.farthest_guess)
        return bool(end.loss < 0 and (is_far or end.loss < -(_FAR**2)))

    def _ties_with_best(self, end: Reading) -> bool:
        """Whether it only ties with a sound minimum, as most descents of an easy loss do."""
        if self.best is None or not self.has_minimum or _is_symmetric(self.best):
            return False
        return abs(end.loss - self.best.loss) <= _TIE * self.best.rounding

    def add(self, end: Reading) -> bool:
        """Consider an end, and return whether it is the new best. In a tie, symmetric ends lose."""
        if self._ties_with_best(end):
            return False
        if self.symmetric is None and _is_symmetric(end):
            self.symmetric = end
        if not self.runs_away(end) and not _is_stranded(end, self.usable):
            end = _past_saddles(self.evaluate, end)
        if self.runs_away(end):
            self.unbounded = end
            return False
        if _is_stranded(end, self.usable):
            return False
        handicap = _TIE * end.rounding
        if self.best is not None and _is_symmetric(self.best) and not _is_symmetric(end):
            handicap = -handicap
        # Where large terms cancel exactly, a loss looks perfect, and has no slope in any row.
        is_minimum = end.gradient_size.all() and _is_stationary(self.evaluate, end)
        merit = _Merit(is_unfinished=not is_minimum, loss=_credible_loss(self.evaluate, end))
        is_best = merit._replace(loss=merit.loss + handicap) < self._merit
        if is_best:
            self.best = end
            self._merit = merit
        return is_best

    def hop_from(self, end: Reading, n_hops: int, rng: np.random.Generator) -> bool:
        """Descend from random points around an end. Returns whether that found a new best."""
        directions = rng.normal(size=(n_hops, len(end.point))) * lengths_at(self.evaluate, end)
        is_new_best = [self.add(_hop(self.evaluate, end, direction)) for direction in directions]
        return any(is_new_best)

    def hop(self) -> None:
        """Part the outputs that started alike, and then look around the best end."""
        rng = np.random.default_rng(0)
        if self.symmetric is not None:
            self.hop_from(self.symmetric, _HOPS_FROM_SYMMETRY, rng)
        for _ in range(_MAX_HOPS):
            if self.best is None or not self.hop_from(self.best, 1, rng):
                return


def _guess_with_a_slope(tried: list[Reading]) -> Reading:
    """Choose a start for a bounded loss that is least at infinity, where it has no slope."""
    usable = [reading for reading in tried if reading.is_finite]
    for guesses in (tried[:N_PLAIN], tried):
        sloped = [guess for guess in guesses if guess.is_finite and not _is_stranded(guess, usable)]
        if sloped:
            return _best(sloped)
    return _best(tried)


def search(evaluate: Evaluate, guesses: Guesses) -> Intercept:
    """Find the best constant by descents from the guesses, whose first two must be 0 and 1."""
    tried = [evaluate(guess) for guess in guesses[:2]]
    at_zero, at_one = tried
    if all(guess.is_finite and guess.is_settled(_TIE).all() for guess in tried):
        is_level = abs(rise(at_zero, at_one)) <= _TIE * at_one.rounding
        if is_level and not _is_symmetric(at_zero):
            return Intercept(at_zero)  # the loss ignores a constant, as those for ranking do

    tried += map(evaluate, guesses[2:])
    if guesses.shape[1] > 1:
        tried += map(evaluate, _mixed_guesses(guesses, _MIXED_FOR_CONVEXITY))
    ends = _Ends(evaluate, tried)
    best_guess = _best(tried)
    is_convex = len(ends.usable) > 2 and _looks_convex(ends.usable)
    # From a point with no slope, a descent would follow rounding errors.
    if is_convex and not _is_stranded(best_guess, ends.usable):
        end = descend(evaluate, best_guess, has_one_scale=True)
        has_slope = end is best_guess or not _is_stranded(end, ends.usable)
        is_sound = has_slope and _is_stationary(evaluate, end)
        if is_sound and not _is_symmetric(end):
            return Intercept(end)
        ends.add(end)

    # Otherwise, descend from several starts, and then from around where those descents end.
    for start in _starts(evaluate, tried, guesses):
        ends.add(descend(evaluate, start))
    # The lowest starts can all lie on one slope that leads nowhere, so then any other will do.
    for start in ends.usable[:_MAX_SPARE_DESCENTS]:
        if not ends.has_minimum and not _is_stranded(start, ends.usable):
            ends.add(descend(evaluate, start))
    if guesses.shape[1] > 1:
        ends.hop()
    if ends.best is not None:
        return _off_any_valley(evaluate, ends.best)
    if ends.unbounded is not None:
        return Intercept(ends.unbounded, is_unbounded=True)
    return Intercept(_guess_with_a_slope(tried), is_minimum=False)
