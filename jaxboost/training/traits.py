"""What `"auto"` finds out on the host: where a loss ends, and if it agrees with its gradient."""

import numpy as np
from jaxtyping import Float

from jaxboost.boosting.loss import BoundLoss
from jaxboost.boosting.trust_state import Traits
from jaxboost.objectives.bound import MODEST_MARGIN
from jaxboost.objectives.intercept.descent import Reading
from jaxboost.training.probe import HostMargins, Probe, choose_sample, probe_of

PerOutput = Float[np.ndarray, " outputs"]

_EDGE_RADII = 8.0  # an edge further away than this is left to the halving of harmful leaves
_MAX_OUTPUTS_IN_TURN = 6
_NEAR_SHARE = 0.9  # of a row's way to the edge
_RESOLVED = 1024  # times the rounding error
_MAX_BROKEN_SHARE = 0.25  # of the gradient


def _has_edge(probe: Probe, max_radius: PerOutput) -> bool:
    """Tell whether some row's loss stops being finite a few radii away, on either side."""
    # A loss that is nearly linear has a large radius, and would only overflow at the end of it.
    furthest = np.maximum(2 * np.abs(probe.offset).max(axis=1), MODEST_MARGIN)
    distance = np.minimum(_EDGE_RADII * max_radius, furthest)
    # Moves of several outputs can cancel, so a few are also tried one by one.
    shifts = [distance, *(np.diag(distance) if 1 < len(max_radius) <= _MAX_OUTPUTS_IN_TURN else ())]
    return not all(probe(side * shift).is_finite for shift in shifts for side in (1, -1))


def is_near_edge(loss: BoundLoss, first_margins: HostMargins, margins: HostMargins) -> bool:
    """Tell whether some row has gone most of the way from its start to the domain's edge."""
    with np.errstate(all="ignore"):
        probe = Probe(loss, first_margins, keeps_rows=False)
        return not np.isfinite(probe.moved((margins - first_margins) / _NEAR_SHARE).loss)


def has_moving_edge(loss: BoundLoss, first_margins: HostMargins, margins: HostMargins) -> bool:
    """Tell whether some row's label lies outside the domain under another row's prediction.

    That is so for a distribution whose support follows its parameters. Training keeps every label
    inside, but a new row's can fall outside, however far off the edge was at the start. An infinite
    loss may be only an overflow, so NaN alone counts.
    """
    counted = np.flatnonzero(np.asarray(loss.rows.weight))
    moves = np.zeros_like(margins)
    moves[:, counted] = (margins - first_margins)[:, np.roll(counted, len(counted) // 2)]
    with np.errstate(all="ignore"):
        return bool(np.isnan(Probe(loss, first_margins).moved(moves).row_losses).any())


def _breaks_promises(start: Reading, end: Reading, shift: HostMargins) -> bool:
    """Tell whether, over this shift downhill, many rows' losses fall by far less than they should.

    By the mean value theorem a fall lies between those that the slopes at its ends promise.
    """
    promised = np.array([-(at.row_gradients * shift).sum(axis=0) for at in (start, end)])
    least = promised.min(axis=0) - 0.75 * np.abs(promised).max(axis=0)
    is_broken = start.row_losses - end.row_losses < least
    return bool(promised[0][is_broken].sum() > _MAX_BROKEN_SHARE * np.nansum(promised[0]))


def _disagrees_at(probe: Probe, place: HostMargins, start: Reading, max_radius: float) -> bool:
    """Tell whether promises are broken over every distance that rounding can resolve.

    The `place` is a shift from the probe's margins, and `start` the loss there.
    """
    size = start.loss_size / start.gradient_size.sum() + np.abs(probe.offset + place).max()
    shortest = _RESOLVED * start.eps * (size or 1)
    if not shortest < max_radius:
        return False
    distances = np.minimum(shortest * np.array([1, 32, 1024]), max_radius)
    shifts = (-np.sign(start.row_gradients) * distance for distance in distances)
    return all(_breaks_promises(start, probe.moved(place + shift), shift) for shift in shifts)


def _has_own_gradient(probe: Probe, start: Reading, max_radius: PerOutput) -> bool:
    """Tell whether the value disagrees with the gradient, at the start or on the way down from it.

    It does under `stop_gradient` and straight-through rules, or if the value is only a placeholder.
    """
    if _disagrees_at(probe, np.zeros_like(probe.offset), start, max_radius.min()):
        return True
    # Each row takes most of its own Newton step, with the curvature from a difference.
    downhill = -np.sign(start.row_gradients)
    short = np.minimum(max_radius, np.abs(probe.offset).max() + 1)[:, None] / 16
    change = np.abs(probe.moved(downhill * short).row_gradients - start.row_gradients)
    newton = np.fmin(short * np.abs(start.row_gradients) / change, max_radius[:, None])
    lower = 0.75 * downhill * newton
    return _disagrees_at(probe, lower, probe.moved(lower), max_radius.min())


def find_traits(loss: BoundLoss, margins: HostMargins, max_radius: PerOutput) -> Traits:
    """Probe the loss around the first margins. Both traits need a loss for each row."""
    if not loss.is_separable:
        return Traits()
    probe = probe_of(loss, margins, choose_sample(loss, len(margins)))
    with np.errstate(all="ignore"):
        start = probe.moved(0)
        if not start.is_finite:
            return Traits()
        return Traits(
            has_edge=_has_edge(probe, max_radius),
            has_own_gradient=_has_own_gradient(probe, start, max_radius),
        )
