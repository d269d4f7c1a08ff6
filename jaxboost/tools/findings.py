"""Reading faults off a loss's slices."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int64

from jaxboost.tools.report import NOTE, WARNING, Finding
from jaxboost.tools.slices import Grid, Slices
from jaxboost.training.diagnosis import USE_A_LINK, WHERE_TRAP

Places = Bool[np.ndarray, "outputs rows points"]


class Evidence(NamedTuple):
    """Slices in float64, unless the name says otherwise."""

    rows: Int64[np.ndarray, " rows"]  # their numbers in the user's data
    labels: np.ndarray
    points: Grid  # nearest to the intercept first
    step: Grid
    at: Slices
    below: Slices  # a step below each point
    above: Slices
    in_training_precision: Slices
    far: Grid  # the loss ever further below the intercept, and then above; six points each

    def first(self, places: Places) -> tuple[tuple[int, ...], str]:
        """The index of the first place, and words for it."""
        point, row, output = map(int, np.argwhere(places.T)[0])
        margin = "margin" if len(places) == 1 else f"margin {output}"
        words = f"at {margin} = {self.points[output, row, point]:.4g} in row {self.rows[row]}"
        return (output, row, point), f"{words} (y = {self.labels[row]})"


def _disagrees(evidence: Evidence, order: int) -> tuple[Places, Grid, Grid]:
    """Where a derivative lies outside both one-sided differences; at a kink, between is fair."""
    below, at, above = (
        slices[order - 1] for slices in (evidence.below, evidence.at, evidence.above)
    )
    left, right, claimed = (
        (at - below) / evidence.step,
        (above - at) / evidence.step,
        evidence.at[order],
    )
    typical = np.nanmedian(np.where(np.isfinite(left), np.abs(left), 0), axis=(1, 2), keepdims=True)
    rounding = 1e-13 * (np.abs(at) + np.abs(left * evidence.points)) / evidence.step
    slack = (
        1e-2 * (np.abs(left) + np.abs(right))
        + np.abs(left - right) * (order - 1)
        + 1e-4 * typical
        + rounding
    )
    outside = (claimed < np.minimum(left, right) - slack) | (
        claimed > np.maximum(left, right) + slack
    )
    if order == 2:  # at a kink there is no Hessian to be right or wrong
        outside &= np.abs(evidence.above.gradient - evidence.below.gradient) < 1e-2 * np.abs(at)
    return outside & (np.abs(left) > 1e-6 * typical), claimed, (left + right) / 2


def wrong_derivatives(evidence: Evidence, has_true_hessian: bool) -> Iterator[Finding]:
    for order, name in [(1, "gradient"), (2, "Hessian")][: 1 + has_true_hessian]:
        wrong, claimed, measured = _disagrees(evidence, order)
        if wrong.any():
            index, where = evidence.first(wrong)
            yield Finding(
                WARNING,
                "wrong derivative",
                f"{where}, autodiff gives a {name} of {claimed[index]:.4g} and finite differences "
                f"{measured[index]:.4g}. Kinks that cancel, such as of maximum and abs, do this, "
                "as do stop_gradient and custom rules. Prefer smooth forms such as "
                "jax.nn.softplus.",
            )
            return


def non_finite(evidence: Evidence) -> Iterator[Finding]:
    exact, working = evidence.at, evidence.in_training_precision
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
    for places, problem in cases:
        if places.any():
            yield Finding(WARNING, "not finite", f"{evidence.first(places)[1]}, {problem}")
            return


def flat_regions(evidence: Evidence) -> Iterator[Finding]:
    value, gradient, _ = evidence.at
    finite = np.where(np.isfinite(value), value, np.inf)
    lowest = finite.min(axis=2, keepdims=True)
    dead = (gradient == 0) & (evidence.below.gradient == 0) & (evidence.above.gradient == 0)
    dead &= np.isfinite(value) & (value > lowest + 1e-6 * (np.abs(lowest) + np.abs(value)) + 1e-9)
    if dead.any():
        yield Finding(
            WARNING,
            "dead gradient",
            f"{evidence.first(dead)[1]}, the gradient is 0 although the loss could be lower, so a "
            "row that gets there is given up. That suits outliers; if it comes from clipping, "
            "remove the clip.",
        )


def curvature_notes(evidence: Evidence) -> Iterator[Finding]:
    h = np.where(np.isfinite(evidence.at.curvature), evidence.at.curvature, 0)
    concave = h < -1e-6 * np.abs(h[..., :1]).max(axis=1, keepdims=True) - 1e-9 * np.abs(h).max(
        axis=2, keepdims=True
    )
    if concave.any():
        index, where = evidence.first(concave)
        yield Finding(
            NOTE,
            "not convex",
            f"{where}, the curvature is {h[index]:.3g}. update='auto' copes; 'newton' needs its "
            "safeguard.",
        )


def unbounded_rows(evidence: Evidence) -> Iterator[Finding]:
    # The outer three points decide, unless overflow has made them NaN.
    inner, outer = np.split(evidence.far.reshape(*evidence.far.shape[:2], 2, 6), 2, axis=3)
    far = np.where(np.isnan(outer).any(axis=3, keepdims=True), inner, outer)
    falls = -np.diff(far, axis=3)
    keeps_falling = (falls[..., 0] > 1e-3 * np.abs(far[..., 0])) & (
        falls[..., 1] > 0.9 * falls[..., 0]
    )
    if (rows := (keeps_falling | (far[..., 2] == -np.inf)).any(axis=(0, 2))).any():
        row = int(np.argmax(rows))
        yield Finding(
            WARNING,
            "unbounded",
            f"the loss of row {evidence.rows[row]} (y = {evidence.labels[row]}) falls for ever as "
            "its margin moves away, so a leaf of such rows has no best value.",
        )
