"""The public view of a loss's derivatives."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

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
    group: Any = None,
) -> tuple[Float[np.ndarray, "rows *outputs"], Float[np.ndarray, "rows *outputs"]]:
    """The raw gradient and curvature of the loss at each row's margins.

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
        expand = protected_jit(lambda *arguments: loss.expand(*arguments)[1:3])
        terms = expand(rows, padded, bound.first_params(objective, dtype))
    g, h = (np.moveaxis(np.asarray(term), -1, 0)[: len(data)] for term in terms)
    return g.reshape(np.shape(pred)), h if loss.has_matrices else h.reshape(np.shape(pred))
