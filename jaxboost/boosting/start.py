"""Where a fit starts: an offset, an intercept and what the update knows of the loss."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.boosting.compilation import run_compiled
from jaxboost.boosting.diagnosis import explain_no_start
from jaxboost.boosting.probe import (
    HostMargins,
    Probe,
    RowNumbers,
    choose_sample,
    guesses_of,
    probe_of,
)
from jaxboost.boosting.problem import NEARLY_ZERO, Margins, Problem, diagonal
from jaxboost.boosting.updates import Memory, Update
from jaxboost.data import arrays
from jaxboost.data.targets import Targets
from jaxboost.objectives.bound import FrozenLoss, Params, Rows
from jaxboost.objectives.intercept import tracking
from jaxboost.objectives.intercept.descent import descend
from jaxboost.objectives.intercept.search import Intercept, search
from jaxboost.trees.kernels.layout import Kernels

_MOST_RESAMPLINGS = 3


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


class FoundIntercept(NamedTuple):
    margins: Float[np.ndarray, " outputs"]
    is_minimum: bool  # False if trees could learn nothing at the minimum, so this is not it


def _search_sample(problem: Problem, offset: HostMargins, sample: RowNumbers | None) -> Intercept:
    probe = probe_of(problem, offset, sample)
    found = search(probe, guesses_of(probe))
    if not found.reading.is_finite:
        raise explain_no_start(problem, offset, found.reading.point)
    return found


def _search_all_rows(problem: Problem, offset: HostMargins) -> Intercept:
    """On large data, search a sample and polish what that finds on all rows."""
    sample = choose_sample(problem, len(offset))
    found = _search_sample(problem, offset, sample)
    if sample is None:
        return found
    whole = Probe(problem, offset, keeps_rows=False)
    for _ in range(_MOST_RESAMPLINGS):
        if found.is_unbounded:
            break  # a few rows that the sample lacks can be all that bounds the loss
        start = whole(found.reading.point)
        if start.is_finite:
            end = descend(whole, start, has_one_scale=True) if found.is_minimum else start
            return found._replace(reading=end)
        # The point is outside the domain of some rows, which must have a say in the search.
        outside = np.flatnonzero(~Probe(problem, offset)(start.point).is_row_finite)
        outside = outside[: len(sample) // 2]
        sample = np.concatenate([outside, sample[: len(sample) - len(outside)]])
        found = _search_sample(problem, offset, sample)
    return _search_sample(problem, offset, None)


def find_intercept(problem: Problem, data: Targets, n_outputs: int) -> FoundIntercept:
    """The constant that minimises the loss, on top of any offset."""
    offset = constant_margins(np.zeros(n_outputs, problem.rows.dtype), data)
    with np.errstate(all="ignore"):
        found = _search_all_rows(problem, offset)
    if found.is_unbounded:
        raise UnboundedLoss(
            "the loss is unbounded below: it keeps falling as a constant prediction moves away. "
            "Is its sign wrong?"
        )
    # Margins of 0 are nudged before the loss sees them, which a search can faithfully undo.
    point = np.where(np.abs(found.reading.point) < 100 * NEARLY_ZERO, 0, found.reading.point)
    return FoundIntercept(point.astype(offset.dtype), found.is_minimum)


def track_intercept(
    problem: Problem, offset: Margins, guesses: Float[Array, "guesses outputs"]
) -> tracking.Intercept:
    """One descent from the best of the guesses, in JAX, where nothing can be left to the host."""

    def evaluate(constant: tracking.Point) -> tracking.Totals:
        terms = problem.expand(offset + constant[:, None])
        # The curvature only suggests a first step, so the search must not depend on having one.
        curvature = jnp.where(jnp.isfinite(terms.curvature), terms.curvature, 0)
        value, g, h = map(problem.weighted, (terms.value, terms.gradient, diagonal(curvature)))
        return tracking.Totals(
            *problem.total(value, jnp.abs(value)), *problem.total(g, jnp.abs(g)), *problem.total(h)
        )

    return tracking.fit_intercept(evaluate, guesses)


def choose_intercept(
    problem: Problem, data: Targets, n_outputs: int, base_score: Any
) -> Float[np.ndarray, " outputs"]:
    if base_score is None:
        return find_intercept(problem, data, n_outputs).margins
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
    update: Update, problem: Problem, margins: HostMargins
) -> Float[np.ndarray, "outputs fields"]:
    """What the update knows of the loss before the first round."""
    static = (update, _Static(problem.loss, problem.kernels))
    arguments = (problem.rows, problem.params, margins)
    memory = run_compiled(_init, static, *arguments, size=margins.size, is_brief=True)
    return update.explored(np.array(memory), problem, margins)
