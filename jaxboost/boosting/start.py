"""Where a fit starts: an offset, an intercept and what the update knows of the loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.boosting.compilation import run_compiled
from jaxboost.boosting.diagnosis import explain_failure
from jaxboost.boosting.problem import Margins, Problem, diagonal
from jaxboost.boosting.tangents import with_derivative
from jaxboost.boosting.updates import Memory, Update
from jaxboost.data import arrays
from jaxboost.data.targets import Targets
from jaxboost.objectives.bound import FrozenLoss, Params, Rows
from jaxboost.objectives.intercept import Intercept, Point, Totals, fit_intercept
from jaxboost.trees import linalg
from jaxboost.trees.kernels.layout import Kernels

_GUESS_ROWS = 4096


class UnboundedLoss(ValueError, ArithmeticError):
    """A sweep takes this, like a `FloatingPointError`, for a fault of one setting."""


class _Static(NamedTuple):
    loss: FrozenLoss
    kernels: Kernels


def constant_margins(
    intercept: Float[np.ndarray, " outputs"], data: Targets
) -> Float[np.ndarray, "outputs rows"]:
    """The intercept on top of any offset, for the padded rows."""
    margins = np.empty((len(intercept), data.n_padded), intercept.dtype)
    margins[:] = intercept[:, None]
    if data.base_margin is not None:
        offset = arrays.by_output(data.base_margin, len(margins))
        margins[:, : len(data)] += offset.astype(margins.dtype)
    return margins


def guesses_for(
    problem: Problem, data: Targets, n_outputs: int
) -> Float[np.ndarray, "guesses outputs"]:
    """Places to start the search: 0, 1 for losses that need a positive margin, and a typical label.

    A bounded loss has no slope far from the labels, so the search must start among them. A loss
    that couples rows often ignores the intercept, and only rounding would favour such a start.
    """
    y = data.y[data.counted]
    sample = y[:: 1 + len(y) // _GUESS_ROWS].astype(np.float64)
    columns = (
        sample.T if sample.shape[1:] == (n_outputs,) else sample.reshape(len(sample), -1).T[:1]
    )
    finite = [np.sort(column[np.isfinite(column)]) for column in columns]
    typical = [own[len(own) // 2] if len(own) and problem.is_separable else 0 for own in finite]
    guesses = [np.zeros(n_outputs), np.ones(n_outputs), np.broadcast_to(typical, n_outputs)]
    with np.errstate(over="ignore"):
        return np.array(guesses, problem.rows.dtype)


def _search(problem: Problem, offset: Margins, guesses: Array) -> Intercept:
    def evaluate(constant: Point) -> Totals:
        terms = problem.expand(offset + constant[:, None])
        # The curvature only suggests a first step, so the search must not depend on having one.
        curvature = jnp.where(jnp.isfinite(terms.curvature), terms.curvature, 0)
        value, g, h = map(problem.weighted, (terms.value, terms.gradient, diagonal(curvature)))
        return Totals(
            *problem.total(value, jnp.abs(value)), *problem.total(g, jnp.abs(g)), *problem.total(h)
        )

    return fit_intercept(evaluate, guesses)


def _newton_step(found: Intercept, problem: Problem, offset: Margins, _: Array) -> Intercept:
    """At a minimum, one more Newton step has the minimum's derivative."""

    def gradient(constant: Point) -> Point:
        terms = problem.expand(offset + constant[:, None])
        return problem.total(problem.weighted(terms.gradient))[0]

    hessian = jax.lax.stop_gradient(jax.jacfwd(gradient)(found.point))
    slope = gradient(found.point)
    step = linalg.least_norm_solve(hessian[..., None], slope[:, None])[:, 0]
    return found._replace(point=found.point - jnp.where(found.is_stranded, 0, step))


def best_constant(
    problem: Problem, offset: Margins, guesses: Float[Array, "guesses outputs"]
) -> Intercept:
    return with_derivative(_search, _newton_step, problem, offset, guesses)


def _best_constant(static: _Static, rows: Rows, params: Params, *arguments: Array) -> Intercept:
    return best_constant(Problem(*static, rows, params), *arguments)


def _fitted(problem: Problem, data: Targets, n_outputs: int) -> Float[np.ndarray, " outputs"]:
    offset = constant_margins(np.zeros(n_outputs, problem.rows.dtype), data)
    arguments = (*problem[2:], offset, guesses_for(problem, data, n_outputs))
    found = run_compiled(
        _best_constant, _Static(*problem[:2]), *arguments, size=offset.size, is_brief=True
    )
    if not found.is_finite:
        raise explain_failure(problem, offset, "round 0", False)
    if found.is_unbounded:
        raise UnboundedLoss(
            "the loss is unbounded below: it keeps falling as a constant prediction moves away. "
            "Is its sign wrong?"
        )
    return np.array(found.point)


def choose_intercept(
    problem: Problem, data: Targets, n_outputs: int, base_score: Any
) -> Float[np.ndarray, " outputs"]:
    if base_score is None:
        return _fitted(problem, data, n_outputs)
    score = arrays.as_numbers("base_score", base_score)
    if score.shape not in ((), (n_outputs,)) or not np.isfinite(score).all():
        raise ValueError(
            f"base_score must be a finite margin, or one for each of {n_outputs} outputs, not "
            f"{base_score!r}"
        )
    return np.broadcast_to(score, n_outputs).astype(problem.rows.dtype)


def _init(static: tuple[Update, _Static], rows: Rows, params: Params, margins: Margins) -> Memory:
    return static[0].init(Problem(*static[1], rows, params), margins)


def first_memory(
    update: Update, problem: Problem, margins: Any
) -> Float[np.ndarray, "outputs fields"]:
    static = (update, _Static(*problem[:2]))
    return np.array(
        run_compiled(_init, static, *problem[2:], margins, size=margins.size, is_brief=True)
    )
