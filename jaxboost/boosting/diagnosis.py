"""Finding out why a fit stopped being finite."""

import jax
import numpy as np

from jaxboost.boosting.problem import Margins, Problem, diagonal

WHERE_TRAP = (
    "jnp.where hides a NaN from the loss but not from its gradient. Mask the input, as in "
    "jnp.where(jnp.isnan(y), 0, pred - y) ** 2, and not the result."
)


def explain_failure(
    problem: Problem, margins: Margins | np.ndarray, when: str, has_stepped: bool
) -> FloatingPointError:
    """An error that names the first row whose margin, loss or derivatives are not finite."""
    weight, found, y = (
        np.asarray(problem.rows.weight),
        np.asarray(margins),
        np.asarray(problem.rows.y),
    )
    expansion = jax.jit(problem.expand)(margins)
    terms = {
        "margin": found,
        "loss": np.asarray(expansion.value)[None],
        "gradient": np.asarray(expansion.gradient),
        "Hessian": np.asarray(diagonal(expansion.curvature)),
        "gradient for params": np.asarray(expansion.params_gradient),
    }
    for name, term in terms.items():
        bad = ~np.isfinite(term).all(axis=0) & (weight > 0)
        if not bad.any():
            continue
        row = int(np.argmax(bad))
        if has_stepped:
            advice = "The step may have been too long: try update='auto' or max_delta_step."
        elif name == "gradient" and np.isnan(term[:, row]).any():
            advice = WHERE_TRAP
        else:
            advice = "Check that row's label and extras."
        owner = (
            f"row {row}"
            if problem.is_separable or name != "loss"
            else f"the rows coupled with row {row}"
        )
        return FloatingPointError(
            f"in {when}, the {name} of {owner} is {term[:, row].squeeze()} (y = {y[row]}, "
            f"margin = {found[:, row].squeeze()}; {bad.sum()} in all). {advice}"
        )
    row = int(np.argmax(np.abs(terms["gradient"]).max(axis=0) * weight))
    return FloatingPointError(
        f"in {when}, a sum over rows is not finite; the steepest is row {row}, with gradient "
        f"{terms['gradient'][:, row].squeeze()}. Rescale the loss, labels or weights, and check "
        "any safeguard or params_update of your own."
    )
