"""A loss's value, gradient and curvature, by automatic differentiation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxboost.objectives.library import by_name
from jaxboost.objectives.objective import Objective, RowFunction, call_with
from jaxboost.objectives.tracing import Traced

Keywords = Mapping[str, Any]


class Expansion(NamedTuple):
    """The terms of a loss's Taylor expansion, for one row or for many."""

    value: Float[Array, "*rows"]
    gradient: Float[Array, "outputs *rows"]
    curvature: Float[Array, "outputs *rows"]  # the Hessian's diagonal, or the user's stand-in


def as_prediction(margin: Float[Array, " outputs"]) -> Float[Array, "*outputs"]:
    """One row's margins as users' functions see them: a scalar if there is one."""
    return margin[0] if len(margin) == 1 else margin


def expand_row(
    objective: Objective, margin: Float[Array, " outputs"], y: Array, keywords: Keywords
) -> Expansion:
    def loss(pred: Float[Array, "*outputs"]) -> Float[Array, ""]:
        value = jnp.asarray(call_with(objective.loss, (pred, y), keywords))
        if value.size != 1:
            raise ValueError(
                f"the loss must return one number for a row, but returned shape {value.shape}; "
                "sum it, and set n_outputs if pred should be a vector"
            )
        return value.reshape(()).astype(margin.dtype)

    pred, with_gradient = as_prediction(margin), jax.value_and_grad(loss)
    if callable(objective.curvature):
        value, gradient = with_gradient(pred)
        curvature = jnp.asarray(call_with(objective.curvature, (pred, y), keywords), margin.dtype)
        curvature = jnp.broadcast_to(curvature, pred.shape)
    elif pred.ndim == 0:
        (value, gradient), (_, curvature) = jax.jvp(with_gradient, (pred,), (jnp.ones_like(pred),))
    else:
        (value, gradient), product = jax.linearize(with_gradient, pred)
        outputs = jnp.arange(len(pred))
        # One product at a time, so that memory does not grow with the square of the outputs.
        curvature = jax.lax.map(lambda k: product((outputs == k).astype(pred.dtype))[1][k], outputs)
    return Expansion(value, gradient.reshape(margin.shape), curvature.reshape(margin.shape))


def trace_expansion(objective: Objective, margin: Any, y: Any, keywords: Keywords) -> Traced:
    """Freeze `expand_row` for rows like this one, explaining the usual mistakes in a loss."""
    try:
        traced = Traced(lambda *row: expand_row(objective, *row), margin, y, keywords)
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError("the loss calls NumPy on its arguments; use jax.numpy instead") from error
    except jax.errors.ConcretizationTypeError as error:
        raise TypeError(
            "the loss uses Python's `if`, `max`, `float` or `math` on its arguments; "
            "use jax.numpy instead, such as jnp.where(condition, a, b)"
        ) from error
    except (IndexError, TypeError, ValueError) as error:
        error.add_note(
            f"jaxboost called loss(pred, y) for one row, with y of shape {y.shape}, keywords "
            f"{sorted(keywords)} from extras and hyper, and n_outputs={objective.n_outputs}"
            + (
                ", so pred is a scalar; set n_outputs if it should be a vector"
                if margin.shape == (1,)
                else ""
            )
        )
        raise
    if not traced.uses_first_argument():
        raise ValueError("the loss does not depend on its first argument, the prediction")
    return traced


def derivatives(
    objective: Objective | RowFunction | str,
    pred: ArrayLike,
    y: ArrayLike,
    extras: Mapping[str, ArrayLike] | None = None,
) -> tuple[Float[Array, "rows *outputs"], Float[Array, "rows *outputs"]]:
    """The raw gradient and curvature of each row's loss, both shaped like `pred`.

    Args:
        objective: A loss function, an `Objective` or one of XGBoost's names.
        pred: Margins, of shape `(rows,)` or `(rows, n_outputs)`.
        y: Labels, one per row.
        extras: Further arrays with one entry per row, for the loss's keyword arguments.
    """
    margins, labels = jnp.asarray(pred) * 1.0, jnp.asarray(y)
    if margins.ndim not in (1, 2) or labels.shape[:1] != margins.shape[:1]:
        raise ValueError(
            f"pred and y need one entry per row, not shapes {margins.shape} and {labels.shape}"
        )
    shape, margins = margins.shape, margins.reshape(len(margins), -1)
    if isinstance(objective, str):
        objective = by_name(objective, margins.shape[1], np.asarray(labels))
    elif not isinstance(objective, Objective):
        objective = Objective(objective, n_outputs=margins.shape[1])
    if objective.n_outputs != margins.shape[1]:
        raise ValueError(
            f"pred has {margins.shape[1]} outputs, and the objective {objective.n_outputs}"
        )

    def row(margin: Array, label: Array, own: Keywords) -> Expansion:
        return expand_row(objective, margin, label, {**(objective.hyper or {}), **own})

    columns = {name: jnp.asarray(column) for name, column in (extras or {}).items()}
    terms = jax.vmap(row)(margins, labels[:, 0] if labels.shape[1:] == (1,) else labels, columns)
    return terms.gradient.reshape(shape), terms.curvature.reshape(shape)
