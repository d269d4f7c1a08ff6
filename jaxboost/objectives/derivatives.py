"""The public view of a loss's derivatives."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxboost.data import arrays
from jaxboost.data.targets import Targets
from jaxboost.native.xla import protected_jit
from jaxboost.objectives import bound
from jaxboost.objectives.names import resolve_objective
from jaxboost.objectives.objective import Objective, RowFunction
from jaxboost.objectives.screening import check_keywords, screen


def derivatives(
    objective: Objective | RowFunction | str,
    pred: ArrayLike,
    y: ArrayLike,
    extras: Mapping[str, ArrayLike] | None = None,
    *,
    group: ArrayLike | None = None,
) -> tuple[Float[np.ndarray, "rows *outputs"], Float[np.ndarray, "rows *outputs"]]:
    """Compute the gradient and curvature of a loss at each row's margins, with no safeguard.

    Both are shaped like `pred`, except that a full curvature has a matrix per row.

    Args:
        objective: A loss function, an `Objective` or one of XGBoost's names.
        pred: Margins, of shape `(rows,)` or `(rows, n_outputs)`.
        y: Labels, one per row.
        extras: Further arrays with one entry per row, for the loss's keyword arguments.
        group: An id per row, for a loss that couples the rows of a group.
    """
    data = Targets(y, extras=extras, group=group)
    margins = arrays.per_row("pred", pred, len(data))
    n_outputs = 1 if margins.ndim == 1 else margins.shape[1]
    objective = resolve_objective(objective, {"n_outputs": n_outputs}, data.y)
    check_keywords(objective, data)
    dtype = bound.precision_for(data)
    with jax.enable_x64(dtype == np.float64):
        rows = bound.make_rows(objective, data, None, [data], dtype)
        loss = bound.freeze(objective, rows)
        screen(objective, loss, data, rows)
        padded = arrays.for_device(margins.reshape(len(data), n_outputs), len(rows.y), dtype).T

        def differentiate(
            rows: bound.Rows, margins: bound.Margins, params: bound.LossParams
        ) -> tuple[Array, Array]:
            expansion = loss.expand(rows, margins, params)
            return expansion.gradient, expansion.curvature

        params = bound.first_params(objective, dtype)
        gradient, curvature = protected_jit(differentiate)(rows, padded, params)
    g = _rows_first(gradient, len(data))
    h = _rows_first(curvature, len(data))
    return g.reshape(np.shape(pred)), h if loss.has_matrices else h.reshape(np.shape(pred))


def _rows_first(
    term: Float[Array, "*outputs padded_rows"], n_rows: int
) -> Float[np.ndarray, "rows *outputs"]:
    """Move the axis of rows to the front, where users have it, and drop the padding."""
    return np.moveaxis(np.asarray(term), -1, 0)[:n_rows]
