"""Finding out why a fit stopped being finite."""

import numpy as np

from jaxboost.boosting.problem import Margins, Rows
from jaxboost.boosting.step import Method


def explain_failure(
    method: Method, rows: Rows, margins: Margins, when: str, has_stepped: bool
) -> FloatingPointError:
    """An error that names the first row whose margin, loss or derivatives are not finite."""
    weight, found = np.asarray(rows.weight), np.asarray(margins)
    value, gradient, curvature = map(np.asarray, method.problem(rows).expand(margins))
    terms = {"margin": found, "loss": value[None], "gradient": gradient, "Hessian": curvature}
    advice = (
        "The step may have been too long: try update='auto', a lower learning_rate or max_delta_step."
        if has_stepped
        else "Check that row's label and extras, and that every branch of the loss is finite there."
    )
    for name, term in terms.items():
        bad = ~np.isfinite(term).all(axis=0) & (weight > 0)
        if bad.any():
            row = int(np.argmax(bad))
            return FloatingPointError(
                f"in {when}, the {name} of row {row} is {term[:, row].squeeze()} (y = {np.asarray(rows.y)[row]}, "
                f"margin = {found[:, row].squeeze()}; {bad.sum()} such rows). {advice}"
            )
    row = int(np.argmax(np.abs(gradient).max(axis=0) * weight))
    return FloatingPointError(
        f"in {when}, a sum over rows is not finite; the steepest is row {row}, with gradient "
        f"{gradient[:, row].squeeze()}. Rescale the loss, labels or weights, and check any safeguard of your own."
    )
