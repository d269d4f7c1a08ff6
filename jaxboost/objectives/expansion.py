"""A loss's value, gradient and curvature for one unit: a row, or a group of coupled rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.objectives import hessians
from jaxboost.objectives.literals import Lifted, lift_literals
from jaxboost.objectives.objective import Objective, call_with
from jaxboost.objectives.parameters import with_params
from jaxboost.objectives.tracing import Traced, primitives_in

Keywords = Mapping[str, Any]
Prediction = Float[Array, "*unit"]
Mode = Literal["unrolled", "forward", "reverse", "differences", "none"]  # of second derivatives

MAX_EXACT_PRODUCTS = 256
_MAX_UNROLLED_OUTPUTS = 2
_PROBES = 16
_FISHER_DRAWS = 256
_DRAWS_AT_ONCE = 16  # each takes as much memory as the gradients
_MOST_SUGGESTED_OUTPUTS = 12
_LOSS, _CURVATURE = range(2)  # the user's functions, in the order of `_as_written`
_MISTAKES = (IndexError, TypeError, ValueError)  # what a wrong shape or type raises


class Expansion(NamedTuple):
    """The terms of a loss's Taylor expansion, for one unit or for many rows."""

    value: Float[Array, "*rows"]
    gradient: Float[Array, "outputs *rows"]
    curvature: Float[Array, "outputs *outputs_and_rows"]  # a diagonal, or a matrix
    params_gradient: Float[Array, "params *rows"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FrozenUnit:
    """A unit's expansion, as a traced function and the numbers that were lifted out of it."""

    traced: Traced = dataclasses.field(metadata={"static": True})
    literals: Float[Array | np.ndarray, " literals"] | None

    def __call__(
        self, n_terms: int, margins: Any, y: Any, keywords: Keywords, params: Any
    ) -> Expansion:
        """Compute the first terms. The others are None."""
        return self.traced.first_results(n_terms, margins, y, keywords, params, self.literals)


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

    def add_turn(turn: Array, so_far: Prediction) -> Prediction:
        return jnp.where(turns == turn, signs * product(jnp.where(turns == turn, signs, 0)), so_far)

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


def _true_hessian(
    loss: Callable[[Prediction], Array], pred: Prediction, is_row: bool, is_full: bool, mode: Mode
) -> tuple[Array, Prediction, Array]:
    """The loss's value and gradient, and its Hessian or that matrix's diagonal."""
    with_gradient = jax.value_and_grad(loss)
    if mode == "forward" and pred.ndim == 0:
        (value, gradient), (_, hessian) = jax.jvp(with_gradient, (pred,), (jnp.ones_like(pred),))
        return value, gradient, hessian
    if mode == "unrolled":
        (value, gradient), linear = jax.linearize(with_gradient, pred)
        axes = np.eye(pred.size, dtype=pred.dtype)
        return value, gradient, jnp.stack([linear(axis)[1][k] for k, axis in enumerate(axes)])
    if mode == "forward" and is_full:
        return *with_gradient(pred), jax.hessian(loss)(pred)
    if mode == "forward":
        (value, gradient), linear = jax.linearize(with_gradient, pred)
        return value, gradient, _hessian_diagonal(lambda vector: linear(vector)[1], pred, is_row)

    multiply = hessians.reverse_product if mode == "reverse" else hessians.difference_product
    product = functools.partial(multiply, jax.grad(loss), pred)
    if pred.ndim == 0:
        hessian = product(jnp.ones_like(pred))
    elif is_full:
        hessian = jax.lax.map(product, jnp.eye(pred.size, dtype=pred.dtype))
    else:
        hessian = _hessian_diagonal(product, pred, is_row)
    return *with_gradient(pred), hessian


def _as_written(
    objective: Objective, pred: Prediction, y: Array, keywords: Keywords, params: Array
) -> list[Array]:
    """Call the user's loss, and any curvature function, with no derivative taken."""
    offered = with_params(keywords, objective.params, params)
    functions = filter(callable, (objective.loss, objective.curvature))
    results = [jnp.asarray(call_with(function, (pred, y), offered)) for function in functions]
    if (value := results[_LOSS]).size != 1:
        raise ValueError(f"it must return one number, but returned shape {value.shape}; sum it")
    return results


def expand_unit(
    objective: Objective,
    lifted: Lifted | None,
    mode: Mode,
    margins: Float[Array, "outputs *rows"],
    y: Array,
    keywords: Keywords,
    params: Float[Array, " params"],
    literals: Float[Array, " literals"] | None = None,
) -> Expansion:
    """Compute the loss of one unit and its derivatives, with second ones taken in the given mode.

    If the user's functions have been `lifted`, that is called in their place.
    """

    def call(index: int, pred: Prediction, y: Array, params: Array) -> Array:
        if lifted is not None:
            return lifted(index, literals, pred, y, keywords, params)
        function: Any = (objective.loss, objective.curvature)[index]
        return call_with(function, (pred, y), with_params(keywords, objective.params, params))

    def loss(pred: Prediction, params: Array = params, y: Array = y) -> Float[Array, ""]:
        return jnp.asarray(call(_LOSS, pred, y, params)).reshape(()).astype(margins.dtype)

    pred = as_prediction(margins)
    is_row = margins.ndim == 1
    if mode == "none":
        value, gradient = jax.value_and_grad(loss)(pred)
        curvature = jnp.zeros_like(pred)
        is_matrix = False
    elif callable(objective.curvature):
        value, gradient = jax.value_and_grad(loss)(pred)
        curvature = call(_CURVATURE, pred, y, params)
        is_matrix = is_row and np.ndim(curvature) == 2
        shape = (len(margins),) * 2 if is_matrix else pred.shape
        curvature = jnp.broadcast_to(jnp.asarray(curvature, margins.dtype), shape)
    elif objective.curvature == "fisher":
        value, gradient = jax.value_and_grad(loss)(pred)
        offered = with_params(keywords, objective.params, params)
        curvature = _fisher(objective, loss, pred, offered)
        is_matrix = True
    else:
        is_matrix = objective.curvature == "full"
        value, gradient, curvature = _true_hessian(loss, pred, is_row, is_matrix, mode)
    if not is_matrix or len(margins) == 1:
        curvature = curvature.T.reshape(margins.shape)
    params_gradient = jax.grad(loss, 1)(pred, params) if params.size else params
    return Expansion(value, gradient.T.reshape(margins.shape), curvature, params_gradient)


def _takes_a_vector(objective: Objective, margins: Array, *others: Any) -> bool:
    """Whether a loss that fails with one margin a row would work with several."""
    written = functools.partial(_as_written, objective)
    label_width = others[0].shape[-1] if others[0].ndim else 2
    for n_outputs in dict.fromkeys([label_width, *range(2, _MOST_SUGGESTED_OUTPUTS + 1)]):
        wider = jax.ShapeDtypeStruct((*margins.shape[1:], n_outputs), margins.dtype)
        with contextlib.suppress(*_MISTAKES):
            jax.eval_shape(written, wider, *others)
            return True
    return False


def _trace_as_written(
    objective: Objective, margins: Array, y: Array, keywords: Keywords, params: Array
) -> Traced:
    """Freeze the user's functions, explaining the usual mistakes in them."""
    try:
        written = functools.partial(_as_written, objective)
        return Traced(written, as_prediction(margins), y, keywords, params)
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            "the loss calls NumPy on its arguments; use jax.numpy instead, or jax.pure_callback "
            "with a custom derivative"
        ) from error
    except jax.errors.ConcretizationTypeError as error:
        raise TypeError(
            "the loss uses Python's `if`, `max`, `float` or `math` on its arguments; "
            "use jax.numpy instead, such as jnp.where(condition, a, b)"
        ) from error
    except _MISTAKES as error:
        lacks_outputs = len(margins) == 1 and _takes_a_vector(
            objective, margins, y, keywords, params
        )
        hint = "; it works when pred is a vector, so set n_outputs" if lacks_outputs else ""
        raise ValueError(
            f"the loss failed: {error}\nIt was called with pred of shape "
            f"{as_prediction(margins).shape}, y of shape {y.shape} and type {y.dtype}, and the "
            f"keywords {sorted(keywords)} on offer{hint}"
        ) from error


def _modes(objective: Objective, needs_curvature: bool) -> tuple[Mode, ...]:
    """The ways to take second derivatives, in the order in which they are tried."""
    if not needs_curvature:
        return ("none",)
    if objective.curvature == "differences":
        return ("differences",)
    return ("forward", "reverse", "differences")


def _differentiate(
    objective: Objective, lifted: Lifted | None, modes: tuple[Mode, ...], *unit: Any
) -> Traced:
    """Freeze `expand_unit` in the first of the modes that JAX can follow."""
    failure: Exception | None = None
    for mode in modes:
        try:
            traced = Traced(functools.partial(expand_unit, objective, lifted, mode), *unit)
        except hessians.NO_DERIVATIVE as error:
            failure = error
            continue
        if hessians.REVERSE_ONLY not in primitives_in(traced.jaxpr.jaxpr):
            return traced
    what = "the loss"
    if objective.curvature == "fisher":
        what = "the loss at the labels from `sample`"
    raise ValueError(f"jax.grad cannot differentiate {what}: {failure}") from failure


@functools.lru_cache(maxsize=64)
def _cached_expansion(*details: Hashable) -> list[Traced]:
    """Give a place for the expansion of a loss, which is empty at first."""
    return []


def trace_expansion(
    objective: Objective, example: tuple[Any, ...], needs_curvature: bool, lifts_literals: bool
) -> FrozenUnit:
    """Freeze `expand_unit` for margins, labels, keywords and parameters like the example's.

    A curvature that is not needed is 0.
    """
    written = _trace_as_written(objective, *example)
    if not written.uses_argument(0):
        raise ValueError("the loss does not depend on its first argument, the prediction")
    modes = _modes(objective, needs_curvature)
    # The Fisher information calls the loss on drawn labels, for whose type it was not traced.
    if objective.curvature == "fisher" or not lifts_literals:
        return FrozenUnit(_differentiate(objective, None, modes, *example), None)

    lifted, literals = lift_literals(written, example[0].dtype)
    n_outputs, *coupled = example[0].shape
    is_few = 1 < n_outputs <= _MAX_UNROLLED_OUTPUTS and not coupled
    if is_few and modes[0] == "forward" and objective.curvature in (None, "diagonal"):
        modes = ("unrolled", *modes[1:])  # a loop over so few takes longer to compile
    # Differentiating takes milliseconds, which are saved if only the loss's numbers have changed.
    kind = callable(objective.curvature) or objective.curvature
    cached = _cached_expansion(lifted.digest, written.rules, kind, modes, example[0].shape)
    if not cached:
        cached.append(_differentiate(objective, lifted, modes, *example, literals))
    return FrozenUnit(cached[0], literals)
