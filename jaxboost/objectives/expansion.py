"""A loss's value, gradient and curvature for one unit: a row, or a group of coupled rows."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.objectives.objective import Objective, call_with
from jaxboost.objectives.parameters import with_params
from jaxboost.objectives.tracing import Traced

Keywords = Mapping[str, Any]
Prediction = Float[Array, "*unit"]

MAX_EXACT_PRODUCTS = 256
_PROBES = 16
_FISHER_DRAWS = 256
_DRAWS_AT_ONCE = 16  # each takes as much memory as the gradients


class Expansion(NamedTuple):
    """The terms of a loss's Taylor expansion, for one unit or for many rows."""

    value: Float[Array, "*rows"]
    gradient: Float[Array, "outputs *rows"]
    curvature: Float[Array, "outputs *outputs_and_rows"]  # a diagonal, or a matrix
    params_gradient: Float[Array, "params *rows"]


def as_prediction(margins: Float[Array, "outputs *rows"]) -> Prediction:
    """Margins as users' functions see them: outputs last, or no such axis if there is one."""
    return margins[0] if len(margins) == 1 else margins.T


def _hessian_diagonal(
    product: Callable[[Prediction], Prediction], pred: Prediction, is_row: bool
) -> Prediction:
    """The diagonal from Hessian-vector products, taken one at a time to bound memory.

    With a product per entry it is exact. A large group's entries share a few products instead,
    under fixed random signs, which is Hutchinson's unbiased estimate.
    """
    if is_row:
        outputs = jnp.arange(pred.size)
        return jax.lax.map(lambda k: product((outputs == k).astype(pred.dtype))[k], outputs)
    count = pred.size if pred.size <= MAX_EXACT_PRODUCTS else _PROBES
    shuffled = np.random.default_rng(0).permutation(2 * pred.size)[: pred.size]
    turns = (np.arange(pred.size) % count).reshape(pred.shape)
    signs = np.where(shuffled % 2, 1, -1).reshape(pred.shape).astype(pred.dtype)

    def add_turn(turn: Array, found: Prediction) -> Prediction:
        return jnp.where(turns == turn, signs * product(jnp.where(turns == turn, signs, 0)), found)

    return jax.lax.fori_loop(0, count, add_turn, jnp.zeros_like(pred))


def _fisher(
    objective: Objective, loss: Callable[..., Array], pred: Prediction, keywords: Keywords
) -> Float[Array, "outputs outputs"]:
    """The mean outer product of the gradient over drawn labels. Every row uses the same keys."""
    draw: Any = objective.sample

    def gradient(key: Array) -> Float[Array, " outputs"]:
        return jax.grad(loss)(pred, y=call_with(draw, (key, pred), keywords)).reshape(-1)

    def add_batch(total: Array, keys: Array) -> tuple[Array, None]:
        gradients = jax.vmap(gradient, out_axes=1)(keys)
        return total + (gradients[:, None] * gradients[None]).sum(axis=2), None

    keys = jax.random.split(jax.random.key(0), _FISHER_DRAWS).reshape(-1, _DRAWS_AT_ONCE)
    return (
        jax.lax.scan(add_batch, jnp.zeros((pred.size, pred.size), pred.dtype), keys)[0]
        / _FISHER_DRAWS
    )


def expand_unit(
    objective: Objective,
    margins: Float[Array, "outputs *rows"],
    y: Array,
    keywords: Keywords,
    params: Float[Array, " params"],
) -> Expansion:
    def loss(pred: Prediction, params: Array = params, y: Array = y) -> Float[Array, ""]:
        offered = with_params(keywords, objective.params, params)
        value = jnp.asarray(call_with(objective.loss, (pred, y), offered))
        if value.size != 1:
            raise ValueError(f"it must return one number, but returned shape {value.shape}; sum it")
        return value.reshape(()).astype(margins.dtype)

    pred, with_gradient, is_row = (
        as_prediction(margins),
        jax.value_and_grad(loss),
        margins.ndim == 1,
    )
    if callable(objective.curvature):
        value, gradient = with_gradient(pred)
        curvature = call_with(
            objective.curvature, (pred, y), with_params(keywords, objective.params, params)
        )
        is_matrix = is_row and np.ndim(curvature) == 2
        shape = (len(margins),) * 2 if is_matrix else pred.shape
        curvature = jnp.broadcast_to(jnp.asarray(curvature, margins.dtype), shape)
    elif objective.curvature == "fisher":
        (value, gradient), is_matrix = with_gradient(pred), True
        curvature = _fisher(objective, loss, pred, with_params(keywords, objective.params, params))
    elif pred.ndim == 0:
        (value, gradient), (_, curvature) = jax.jvp(with_gradient, (pred,), (jnp.ones_like(pred),))
        is_matrix = False
    elif is_matrix := objective.curvature == "full":
        (value, gradient), curvature = with_gradient(pred), jax.hessian(loss)(pred)
    else:
        (value, gradient), product = jax.linearize(with_gradient, pred)
        curvature = _hessian_diagonal(lambda vector: product(vector)[1], pred, is_row)
    if not is_matrix or len(margins) == 1:
        curvature = curvature.T.reshape(margins.shape)
    params_gradient = jax.grad(loss, 1)(pred, params) if params.size else params
    return Expansion(value, gradient.T.reshape(margins.shape), curvature, params_gradient)


def _as_written(
    objective: Objective, margins: Array, y: Array, keywords: Keywords, params: Array
) -> Any:
    offered = with_params(keywords, objective.params, params)
    functions = filter(callable, (objective.loss, objective.curvature))
    return [call_with(own, (as_prediction(margins), y), offered) for own in functions]


@functools.lru_cache(maxsize=64)
def _known_expansion(written: Traced, rules: tuple[int, ...], curvature: Any) -> list[Traced]:
    return []


def _traced(objective: Objective, *unit: Any) -> Traced:
    """Differentiating takes milliseconds, which for a loss that is unchanged can be saved."""
    known: list[Traced] = []
    if objective.curvature != "fisher":
        written = Traced(functools.partial(_as_written, objective), *unit)
        known = _known_expansion(
            written, written.rules, callable(objective.curvature) or objective.curvature
        )
    if not known:
        known.append(Traced(functools.partial(expand_unit, objective), *unit))
    return known[0]


def trace_expansion(
    objective: Objective, margins: Any, y: Any, keywords: Keywords, params: Any
) -> Traced:
    """Freeze `expand_unit` for units like this one, explaining the usual mistakes in a loss."""
    try:
        traced = _traced(objective, margins, y, keywords, params)
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError("the loss calls NumPy on its arguments; use jax.numpy instead") from error
    except jax.errors.ConcretizationTypeError as error:
        raise TypeError(
            "the loss uses Python's `if`, `max`, `float` or `math` on its arguments; "
            "use jax.numpy instead, such as jnp.where(condition, a, b)"
        ) from error
    except (IndexError, TypeError, ValueError) as error:
        hint = "; if pred should be a vector, set n_outputs" if len(margins) == 1 else ""
        raise ValueError(
            f"the loss failed: {error}\nIt was called with pred of shape "
            f"{as_prediction(margins).shape}, y of shape {y.shape} and type {y.dtype}, and the "
            f"keywords {sorted(keywords)} on offer{hint}"
        ) from error
    if not traced.uses_argument(0):
        raise ValueError("the loss does not depend on its first argument, the prediction")
    return traced
