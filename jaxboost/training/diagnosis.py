"""Finding out why a loss is not finite: a label, the loss's domain, or too long a step."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool

from jaxboost.boosting.loss import BoundLoss, diagonal
from jaxboost.native.xla import protected_jit
from jaxboost.objectives.bound import Margins
from jaxboost.objectives.intercept.descent import Point
from jaxboost.training.probe import HostMargins, Probe, guesses_of, probe_of

WHERE_TRAP = (
    "jnp.where hides a NaN from the loss but not from its gradient. Mask the input, as in "
    "jnp.where(jnp.isnan(y), 0, pred - y) ** 2, and not the result."
)
USE_A_LINK = (
    "Let the margin range freely, and map it into the domain with a link, such as jnp.exp or "
    "jax.nn.sigmoid."
)
OUTSIDE_DOMAIN = (
    "a held-out row's margin left the loss's domain. Such a row is scored as the worst one inside "
    f"it. Predictions for new rows can leave it too. {USE_A_LINK}"
)
NEAR_EDGE = (
    "some training rows have come close to the edge of the loss's domain, so predictions for new "
    f"rows can leave it. {USE_A_LINK}"
)
MOVING_EDGE = (
    "the labels that lie in the loss's domain depend on the margins, as when a distribution's "
    "support follows its parameters. A new row's label can fall outside, and its loss is then NaN. "
    "If that matters, limit the parameter that sets the edge, or choose a family with no edge."
)
_BAD_LABEL = "No margin that was tried makes it finite. Check that row's label and extras."


class _Fault(NamedTuple):
    term: str  # the first that is not finite, of those from the margin to the Hessian
    rows: np.ndarray
    description: str  # of the first of them


def _first_fault(
    loss: BoundLoss, margins: HostMargins, among: np.ndarray | None = None
) -> _Fault | None:
    with jax.debug_nans(False):
        expansion = jax.device_get(protected_jit(BoundLoss.expand)(loss, margins))
        hessian = np.asarray(diagonal(expansion.curvature))
    terms = {
        "margin": margins,
        "loss": expansion.value[None],
        "gradient": expansion.gradient,
        "Hessian": hessian,
        "gradient for params": expansion.params_gradient,
    }
    is_counted = np.asarray(loss.rows.weight) > 0
    for name, term in terms.items():
        rows = np.flatnonzero(~np.isfinite(term).all(axis=0) & is_counted)
        rows = rows if among is None else np.intersect1d(rows, among)
        if not len(rows):
            continue
        row = rows[0]
        is_shared = name == "loss" and not loss.is_separable
        owner = f"the rows coupled with row {row}" if is_shared else f"row {row}"
        description = (
            f"the {name} of {owner} is {term[:, row].squeeze()} (y = "
            f"{np.asarray(loss.rows.y)[row]}, margin = {margins[:, row].squeeze()}; "
            f"{len(rows)} in all)"
        )
        return _Fault(name, rows, description)
    return None


def _is_finite_somewhere(
    loss: BoundLoss, rows: np.ndarray, constants: list[Point]
) -> Bool[np.ndarray, " rows"]:
    """Tell whether each of these rows has a finite loss at one of the constants or usual guesses.

    If it has, its label is not at fault.
    """
    zeros = np.zeros((len(constants[0]), len(loss.rows.y)), loss.rows.dtype)
    probe = probe_of(loss, zeros, rows if loss.is_separable else None)
    with np.errstate(all="ignore"):
        points = [*constants, *guesses_of(Probe(loss, zeros)), *guesses_of(probe)]
        is_finite = np.any([np.isfinite(probe(point).row_losses) for point in points], axis=0)
    return is_finite if loss.is_separable else is_finite[rows]


def _typical(loss: BoundLoss, margins: HostMargins) -> Point:
    return np.median(margins[:, np.asarray(loss.rows.weight) > 0], axis=1)


def _advice_for_loss(loss: BoundLoss, margins: HostMargins, fault: _Fault, otherwise: str) -> str:
    """Blame the labels only if no margin would do for them, and `otherwise` the margins."""
    if _is_finite_somewhere(loss, fault.rows[:1], [_typical(loss, margins)]).all():
        return otherwise
    if not loss.is_separable:
        return (
            "No constant margin makes it finite. Check these rows' labels and extras, and that the "
            "loss does not divide by the spread of the predictions, which is 0 at the start."
        )
    if len(fault.rows) == np.count_nonzero(loss.rows.weight):
        return (
            "No margin that was tried makes it finite, in any row. Check the loss's formula; if "
            "its domain is narrow, pass a point inside as base_score."
        )
    return _BAD_LABEL


def _advice(loss: BoundLoss, margins: HostMargins, fault: _Fault, outside: str) -> str:
    if fault.term == "loss":
        return _advice_for_loss(loss, margins, fault, outside)
    if fault.term == "gradient":
        return f"The loss may have a cusp there, as a square root has at 0. Or: {WHERE_TRAP}"
    if fault.term == "Hessian":
        return "The loss and its gradient are finite there, which is all that update='auto' needs."
    return "Check how the loss uses its params, and any params_update of your own."


def explain_no_start(loss: BoundLoss, offset: HostMargins, nearest: Point) -> FloatingPointError:
    """Make the error for a loss that is finite at no constant, and most nearly so at this one."""
    margins = (offset + nearest[:, None]).astype(offset.dtype)
    outside = (
        "That row's loss is finite elsewhere, but no constant was found that suits all rows. Pass "
        f"one as base_score, or a base_margin for each row. Or: {USE_A_LINK}"
    )
    return _explain(loss, margins, "round 0", outside, has_stepped=False)


def explain_failure(
    loss: BoundLoss, margins: Margins | HostMargins, when: str, has_stepped: bool
) -> FloatingPointError:
    """Make an error that names the first row whose margin, loss or derivatives are not finite."""
    outside = f"That margin is outside the loss's domain. {USE_A_LINK}"
    return _explain(loss, np.asarray(margins), when, outside, has_stepped)


def refuse_bad_labels(loss: BoundLoss, margins: HostMargins, start: Point, when: str) -> None:
    """Raise an error if a held-out row's loss is not finite, here or at any other margin."""
    with np.errstate(all="ignore"):
        rows = np.flatnonzero(~np.isfinite(Probe(loss, margins).moved(0).row_losses))
    if not len(rows):
        return
    hopeless = rows[~_is_finite_somewhere(loss, rows, [start])]
    if len(hopeless):
        fault = _first_fault(loss, margins, among=hopeless)
        assert fault is not None
        raise FloatingPointError(f"in {when}, {fault.description}. {_BAD_LABEL}")


def _explain(
    loss: BoundLoss, margins: HostMargins, when: str, outside: str, has_stepped: bool
) -> FloatingPointError:
    fault = _first_fault(loss, margins)
    if fault is not None:
        advice = "The step may have been too long: try update='auto' or max_delta_step."
        if not has_stepped:
            advice = _advice(loss, margins, fault, outside)
        return FloatingPointError(f"in {when}, {fault.description}. {advice}")
    gradients = Probe(loss, margins).moved(0).row_gradients
    row = int(np.argmax(np.abs(gradients).max(axis=0)))
    return FloatingPointError(
        f"in {when}, a sum over rows is not finite; the steepest is row {row}, with gradient "
        f"{gradients[:, row].squeeze()}. Rescale the loss, labels or weights, and check "
        "any safeguard or params_update of your own."
    )
