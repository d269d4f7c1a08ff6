"""Reading faults off a loss's slices."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int64, Real

from jaxboost.tools.report import NOTE, WARNING, Finding
from jaxboost.tools.slices import Grid, Slices
from jaxboost.training.diagnosis import USE_A_LINK, WHERE_TRAP

Places = Bool[np.ndarray, "outputs rows points"]


class Place(NamedTuple):
    """Where a fault was seen."""

    grid_index: tuple[int, int, int]  # the output, row and point
    description: str


class Evidence(NamedTuple):
    """What was measured of a loss, in float64 unless it says otherwise.

    Attributes:
        rows: The numbers, in the user's data, of the rows that were followed.
        labels: Their labels.
        points: The margins that were tried, with those nearest to the intercept first.
        step: Each point's step for finite differences.
        at: The loss and its derivatives at the points.
        below: The same, a step below each point.
        above: The same, a step above.
        in_training_precision: The same at the points, in the precision that `train` would use.
        far: The loss at six points ever further below the intercept, and then at six above.
    """

    rows: Int64[np.ndarray, " rows"]
    labels: Real[np.ndarray, "rows *label"]
    points: Grid
    step: Grid
    at: Slices
    below: Slices
    above: Slices
    in_training_precision: Slices
    far: Float[np.ndarray, "outputs rows 12"]

    def first(self, places: Places) -> Place:
        """Pick, from the places that are marked, the one whose point comes first."""
        point, row, output = map(int, np.argwhere(places.T)[0])
        margin = "margin" if len(places) == 1 else f"margin {output}"
        where = f"at {margin} = {self.points[output, row, point]:.4g} in row {self.rows[row]}"
        return Place((output, row, point), f"{where} (y = {self.labels[row]})")


class _Comparison(NamedTuple):
    """A derivative, by autodiff and by finite differences."""

    is_wrong: Places
    claimed: Grid
    measured: Grid


def _compare_derivative(evidence: Evidence, order: int) -> _Comparison:
    """Compare the gradient (order 1) or the curvature (2) with differences of the term before.

    It is wrong only outside both one-sided differences, since at a kink anything between is fair.
    """

    def differentiated(slices: Slices) -> Grid:
        return slices.value if order == 1 else slices.gradient

    claimed = evidence.at.gradient if order == 1 else evidence.at.curvature
    below = differentiated(evidence.below)
    at = differentiated(evidence.at)
    above = differentiated(evidence.above)
    left = (at - below) / evidence.step
    right = (above - at) / evidence.step

    typical = np.nanmedian(np.where(np.isfinite(left), np.abs(left), 0), axis=(1, 2), keepdims=True)
    rounding = 1e-13 * (np.abs(at) + np.abs(left * evidence.points)) / evidence.step
    slack = (
        1e-2 * (np.abs(left) + np.abs(right))
        + np.abs(left - right) * (order - 1)
        + 1e-4 * typical
        + rounding
    )
    is_too_low = claimed < np.minimum(left, right) - slack
    is_too_high = claimed > np.maximum(left, right) + slack
    is_wrong = (is_too_low | is_too_high) & (np.abs(left) > 1e-6 * typical)
    if order == 2:  # at a kink there is no Hessian to be right or wrong
        is_wrong &= np.abs(above - below) < 1e-2 * np.abs(at)
    return _Comparison(is_wrong=is_wrong, claimed=claimed, measured=(left + right) / 2)


def wrong_derivatives(evidence: Evidence, has_true_hessian: bool) -> Iterator[Finding]:
    """Warn of the first derivative that disagrees with finite differences."""
    names = ("gradient", "Hessian") if has_true_hessian else ("gradient",)
    for order, name in enumerate(names, start=1):
        comparison = _compare_derivative(evidence, order)
        if comparison.is_wrong.any():
            place = evidence.first(comparison.is_wrong)
            claimed = comparison.claimed[place.grid_index]
            measured = comparison.measured[place.grid_index]
            yield Finding(
                WARNING,
                "wrong derivative",
                f"{place.description}, autodiff gives a {name} of {claimed:.4g} and finite "
                f"differences {measured:.4g}. Kinks that cancel, such as of maximum and abs, do "
                "this, as do stop_gradient and custom rules. Prefer smooth forms such as "
                "jax.nn.softplus.",
            )
            return


def non_finite(evidence: Evidence) -> Iterator[Finding]:
    """Warn of the first of three ways in which a loss or its gradient fails to be finite."""
    exact = evidence.at
    working = evidence.in_training_precision
    is_moderate = (np.abs(exact.value) < 1e15) & (np.abs(exact.gradient) < 1e15)
    cases = [
        (
            np.isfinite(exact.value) & np.isnan(exact.gradient),
            f"the loss is finite but its gradient is NaN. {WHERE_TRAP}",
        ),
        (
            np.isnan(exact.value),
            "the loss is NaN. update='auto' keeps the training rows inside its domain, but new "
            f"rows can leave it. {USE_A_LINK}",
        ),
        (
            is_moderate & ~(np.isfinite(working.value) & np.isfinite(working.gradient)),
            "the loss or its gradient is finite in float64 but not in float32. Use forms such as "
            "jax.nn.log_sigmoid and logsumexp.",
        ),
    ]
    for places, message in cases:
        if places.any():
            yield Finding(WARNING, "not finite", f"{evidence.first(places).description}, {message}")
            return


def flat_regions(evidence: Evidence) -> Iterator[Finding]:
    """Warn of a plateau: a place with no slope, from which the loss could still fall."""
    value = evidence.at.value
    lowest = np.where(np.isfinite(value), value, np.inf).min(axis=2, keepdims=True)
    could_be_lower = value > lowest + 1e-6 * (np.abs(lowest) + np.abs(value)) + 1e-9
    is_flat = (
        (evidence.at.gradient == 0)
        & (evidence.below.gradient == 0)
        & (evidence.above.gradient == 0)
    )
    is_dead = is_flat & np.isfinite(value) & could_be_lower
    if is_dead.any():
        yield Finding(
            WARNING,
            "dead gradient",
            f"{evidence.first(is_dead).description}, the gradient is 0 although the loss could be "
            "lower, so a row that gets there is given up. That suits outliers; if it comes from "
            "clipping, remove the clip.",
        )


def curvature_notes(evidence: Evidence) -> Iterator[Finding]:
    """Note a curvature that is negative by more than rounding."""
    h = np.where(np.isfinite(evidence.at.curvature), evidence.at.curvature, 0)
    largest_at_first_point = np.abs(h[..., :1]).max(axis=1, keepdims=True)
    largest_of_row = np.abs(h).max(axis=2, keepdims=True)
    is_concave = h < -1e-6 * largest_at_first_point - 1e-9 * largest_of_row
    if is_concave.any():
        place = evidence.first(is_concave)
        yield Finding(
            NOTE,
            "not convex",
            f"{place.description}, the curvature is {h[place.grid_index]:.3g}. update='auto' "
            "copes; 'newton' needs its safeguard.",
        )


def unbounded_rows(evidence: Evidence) -> Iterator[Finding]:
    """Warn of a row whose loss falls without levelling off, far from the intercept."""
    n_outputs, n_rows, _ = evidence.far.shape
    by_side = evidence.far.reshape(n_outputs, n_rows, 2, 6)
    inner, outer = np.split(by_side, 2, axis=3)
    # The outer three points decide, unless overflow has made them NaN.
    deciding = np.where(np.isnan(outer).any(axis=3, keepdims=True), inner, outer)
    near, middle, far = np.moveaxis(deciding, 3, 0)
    first_fall = near - middle
    second_fall = middle - far
    keeps_falling = (first_fall > 1e-3 * np.abs(near)) & (second_fall > 0.9 * first_fall)
    is_unbounded = (keeps_falling | (far == -np.inf)).any(axis=(0, 2))
    if is_unbounded.any():
        row = int(np.argmax(is_unbounded))
        yield Finding(
            WARNING,
            "unbounded",
            f"the loss of row {evidence.rows[row]} (y = {evidence.labels[row]}) falls for ever as "
            "its margin moves away, so a leaf of such rows has no best value.",
        )
