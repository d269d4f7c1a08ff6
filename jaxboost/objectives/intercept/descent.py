"""Descending from one constant to the nearest minimum of the loss, with SciPy's optimisers.

Nothing is assumed of the loss's scale, smoothness or domain, and only its gradient is used. L-BFGS
moves all outputs together. A line search along each output then settles those that are kinked, or
on a scale of their own.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

Point = Float[np.ndarray, " outputs"]

RUNAWAY = 1e30  # no search goes further

_MAX_CYCLES = 8
_MAX_JOINT_EVALUATIONS = 100
_MAX_TRIALS = 100  # in a line search
_GROWTH = 4.0
_LENGTH_TRIALS = 6
_LENGTH_CHANGE = 0.1  # the share by which the rows' gradients change over a length


@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
    """The loss at one constant. Its sums are over all rows, and NaN if any row's term is."""

    point: Point
    loss: float
    loss_size: float  # the sum of magnitudes, which sets the rounding error
    gradient: Point
    gradient_size: Point
    eps: float  # the relative rounding error of one term
    row_losses: Float[np.ndarray, " rows"]
    row_gradients: Float[np.ndarray, "outputs rows"]

    @functools.cached_property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.loss) and np.isfinite(self.gradient).all())

    @property
    def is_row_finite(self) -> Bool[np.ndarray, " rows"]:
        return np.isfinite(self.row_losses) & np.isfinite(self.row_gradients).all(axis=0)

    @functools.cached_property
    def rounding(self) -> float:
        """About how far rounding, of the terms and of the margins, can move the loss."""
        return self.eps * (self.loss_size + float(self.gradient_size @ np.abs(self.point)))

    def is_settled(self, slack: float = 2) -> Bool[np.ndarray, " outputs"]:
        """Whether each output's gradient is 0, to so many times its rounding error."""
        return np.abs(self.gradient) <= slack * self.eps * self.gradient_size


Evaluate = Callable[[Point], Reading]


def rise_by_slopes(start: Reading, end: Reading) -> float:
    """Estimate the change of the loss from its gradients, by the trapezoid rule."""
    return float((start.gradient + end.gradient) @ (end.point - start.point)) / 2


def rise(start: Reading, end: Reading) -> float:
    """Compute the change of the loss, which is infinite if it ends outside the domain.

    Near a minimum, rounding hides the change in the values long before it does in the slopes.
    """
    if not end.is_finite:
        return np.inf
    measured, estimated = end.loss - start.loss, rise_by_slopes(start, end)
    return estimated if abs(measured - estimated) <= 4 * start.rounding else measured


def _along(reading: Reading, output: int, shift: float) -> Point:
    """Move one output of a reading's point."""
    point = reading.point.copy()
    point[output] += shift
    return point


def _zero_of_slope(evaluate: Evaluate, near: Reading, far: Reading, output: int) -> Reading:
    """Run Brent's method between two points of opposite slope, and give the lowest it tries."""
    from scipy import optimize  # slow to import, and often not needed

    readings = {reading.point[output]: reading for reading in (near, far)}
    best = near
    negligible = near.eps**0.5 * near.rounding

    def slope(position: float) -> float:
        nonlocal best
        if position in readings:
            return readings[position].gradient[output]
        trial = evaluate(_along(near, output, position - near.point[output]))
        if not trial.is_finite:
            return far.gradient[output]
        best = trial if rise(best, trial) <= 0 else best
        readings[position] = trial
        side = np.sign(trial.gradient[output])
        opposite = [
            place for place, other in readings.items() if np.sign(other.gradient[output]) != side
        ]
        width = np.abs(np.subtract(opposite, position)).min()
        is_futile = abs(trial.gradient[output]) * width <= negligible
        # A slope of 0 ends SciPy's search.
        return 0 if is_futile or trial.is_settled()[output] else trial.gradient[output]

    ends = list(readings)
    optimize.brentq(slope, *ends, xtol=1 / RUNAWAY, rtol=near.eps, maxiter=_MAX_TRIALS, disp=False)
    return far if rise(best, far) < 0 else best


def _line_search(evaluate: Evaluate, start: Reading, output: int) -> Reading:
    """Move one output downhill, in ever longer steps, until a minimum is passed; then find it."""
    downhill = -np.sign(start.gradient[output])
    near = start
    step = abs(start.point[output]) / 16 or 1.0
    room = np.inf  # the distance to a point that has proved too far
    for _ in range(_MAX_TRIALS):
        trial = evaluate(_along(near, output, downhill * step))
        if np.array_equal(trial.point, near.point) or abs(trial.point[output]) > RUNAWAY:
            break
        is_lower = rise(near, trial) <= 0
        if is_lower and trial.is_settled()[output]:
            return trial
        if trial.is_finite and trial.gradient[output] * near.gradient[output] < 0:
            bottom = _zero_of_slope(evaluate, near, trial, output)
            if bottom is not near:
                return bottom
        if is_lower:
            near = trial
            room -= step
            step = min(_GROWTH * step, room / 2)
        else:
            room = step
            step /= _GROWTH
        slope = abs(near.gradient[output])
        has_flattened = room < np.inf or slope < abs(start.gradient[output]) / _GROWTH
        if has_flattened and slope * _GROWTH * step <= near.eps**0.5 * near.rounding:
            break
    return near


def lengths_at(evaluate: Evaluate, reading: Reading) -> Point:
    """Estimate how far each output must move to change the rows' gradients by a tenth."""
    has_no_scale = (reading.point == 0) | (reading.gradient_size == 0)
    lengths = np.where(has_no_scale, _LENGTH_CHANGE, np.abs(reading.point) / 64)
    for output, size in enumerate(reading.gradient_size):
        before = reading.row_gradients[output]
        for _ in range(_LENGTH_TRIALS if size > 0 else 0):
            moved = evaluate(_along(reading, output, lengths[output]))
            change = np.abs(moved.row_gradients[output] - before).sum(dtype=float)
            correction = np.clip(_LENGTH_CHANGE * size / change, 1 / 64, 64)
            lengths[output] *= correction if moved.is_finite else 1 / 16
            if 1 / 4 < correction < 4:
                break
    return lengths


def _descend_jointly(evaluate: Evaluate, start: Reading, lengths: Point) -> Reading:
    """Run L-BFGS, in units in which every output has about the same curvature."""
    from scipy import optimize

    # About how much of the loss is at stake in each output.
    stakes = start.gradient_size * lengths
    loss_unit = stakes.mean()
    if not 0 < loss_unit < np.inf:
        return start
    # An output with next to nothing at stake is not given a unit long enough to lose itself in.
    units = lengths * np.sqrt(loss_unit / np.maximum(stakes, loss_unit / 100))
    best = start
    best_value = 0.0

    def value_and_gradient(shift: Point) -> tuple[float, Point]:
        nonlocal best, best_value
        trial = evaluate(start.point + shift * units) if shift.any() else start
        value = best_value + rise(best, trial) / loss_unit
        if value > 1e6 or np.abs(trial.point).max() > RUNAWAY:
            # SciPy cannot step back from NaN. This wall makes it shorten the step.
            return 1 + abs(best_value), -best.gradient * units / loss_unit
        if value <= best_value:
            best = trial
            best_value = value
        # A gradient of 0 ends SciPy's search.
        is_done = best is trial and trial.is_settled(8).all()
        return value, trial.gradient * units / loss_unit * (not is_done)

    options = {"maxfun": _MAX_JOINT_EVALUATIONS, "ftol": start.eps**2, "gtol": 0, "maxls": 10}
    zero = np.zeros_like(start.point)
    optimize.minimize(value_and_gradient, zero, jac=True, method="L-BFGS-B", options=options)
    return best


def descend(evaluate: Evaluate, start: Reading, has_one_scale: bool = False) -> Reading:
    """Find the local minimum below a start that is finite.

    If the outputs probably have one scale, measuring their own is put off until that proves wrong.
    """
    n_outputs = len(start.point)
    best = start
    if n_outputs == 1:
        return start if start.is_settled().all() else _line_search(evaluate, start, 0)
    for cycle in range(_MAX_CYCLES):
        before = best
        if best.is_settled(8).all():
            break
        if has_one_scale and cycle == 0:
            lengths = np.full(n_outputs, np.abs(best.point).max() / 16 or 1.0)
        else:
            lengths = lengths_at(evaluate, best)
        best = _descend_jointly(evaluate, best, lengths)
        if best.is_settled(64).all():
            break
        for output in range(n_outputs):
            if not best.is_settled(64)[output]:
                best = _line_search(evaluate, best, output)
        if -rise(before, best) <= 4 * best.rounding:
            break
    return best
