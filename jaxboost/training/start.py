"""Where a fit starts: an offset, an intercept and what the update knows of the loss."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxboost.boosting.loss import BoundLoss, diagonal
from jaxboost.boosting.parts import UpdateRule
from jaxboost.boosting.survey import first_state
from jaxboost.boosting.trust_state import Auto, Traits, TrustState
from jaxboost.data import arrays
from jaxboost.data.targets import Targets
from jaxboost.objectives.bound import NEARLY_ZERO, Margins
from jaxboost.objectives.intercept import tracking
from jaxboost.objectives.intercept.descent import descend
from jaxboost.objectives.intercept.search import Intercept, search
from jaxboost.training.compilation import run_briefly
from jaxboost.training.diagnosis import explain_no_start
from jaxboost.training.probe import (
    HostMargins,
    Probe,
    RowNumbers,
    choose_sample,
    guesses_of,
    probe_of,
)
from jaxboost.training.traits import find_traits

_MAX_RESAMPLINGS = 3


class UnboundedLoss(ValueError, ArithmeticError):
    """A sweep takes this, like a `FloatingPointError`, for a fault of one setting."""


def constant_margins(
    intercept: Float[np.ndarray, " outputs"], data: Targets
) -> Float[np.ndarray, "outputs rows"]:
    """Put the intercept on top of any offset, for the padded rows."""
    margins = np.empty((len(intercept), data.n_padded), intercept.dtype)
    margins[:] = intercept[:, None]
    if data.base_margin is not None:
        offset = arrays.by_output(data.base_margin, len(margins))
        margins[:, : len(data)] += offset.astype(margins.dtype)
    return margins


class FoundIntercept(NamedTuple):
    margins: Float[np.ndarray, " outputs"]
    is_minimum: bool  # False if trees could learn nothing at the minimum, so this is not it


def _search_sample(loss: BoundLoss, offset: HostMargins, sample: RowNumbers | None) -> Intercept:
    probe = probe_of(loss, offset, sample)
    best = search(probe, guesses_of(probe))
    if not best.reading.is_finite:
        raise explain_no_start(loss, offset, best.reading.point)
    return best


def _search_all_rows(loss: BoundLoss, offset: HostMargins) -> Intercept:
    """On large data, search a sample and polish what that finds on all rows."""
    sample = choose_sample(loss, len(offset))
    best = _search_sample(loss, offset, sample)
    if sample is None:
        return best
    whole = Probe(loss, offset, keeps_rows=False)
    for _ in range(_MAX_RESAMPLINGS):
        if best.is_unbounded:
            break  # a few rows that the sample lacks can be all that bounds the loss
        start = whole(best.reading.point)
        if start.is_finite:
            end = descend(whole, start, has_one_scale=True) if best.is_minimum else start
            return best._replace(reading=end)
        # The point is outside the domain of some rows, which must have a say in the search.
        outside = np.flatnonzero(~Probe(loss, offset)(start.point).is_row_finite)
        outside = outside[: len(sample) // 2]
        sample = np.concatenate([outside, sample[: len(sample) - len(outside)]])
        best = _search_sample(loss, offset, sample)
    return _search_sample(loss, offset, None)


def find_intercept(loss: BoundLoss, data: Targets, n_outputs: int) -> FoundIntercept:
    """Find the constant that minimises the loss, on top of any offset."""
    offset = constant_margins(np.zeros(n_outputs, loss.rows.dtype), data)
    with np.errstate(all="ignore"):
        best = _search_all_rows(loss, offset)
    if best.is_unbounded:
        raise UnboundedLoss(
            "the loss is unbounded below: it keeps falling as a constant prediction moves away. "
            "Is its sign wrong?"
        )
    # Margins of 0 are nudged before the loss sees them, which a search can faithfully undo.
    point = np.where(np.abs(best.reading.point) < 100 * NEARLY_ZERO, 0, best.reading.point)
    return FoundIntercept(point.astype(offset.dtype), best.is_minimum)


def track_intercept(
    loss: BoundLoss, offset: Margins, guesses: Float[Array, "guesses outputs"]
) -> tracking.Intercept:
    """Descend once from the best of the guesses, in JAX, where nothing can be left to the host."""

    def evaluate(constant: tracking.Point) -> tracking.Totals:
        terms = loss.expand(offset + constant[:, None])
        # The curvature only suggests a first step, so the search must not depend on having one.
        curvature = jnp.where(jnp.isfinite(terms.curvature), terms.curvature, 0)
        value, g, h = map(loss.weighted, (terms.value, terms.gradient, diagonal(curvature)))
        total, size = loss.sums(value, jnp.abs(value))
        gradient, steepness = loss.sums(g, jnp.abs(g))
        return tracking.Totals(total, size, gradient, steepness, loss.sum(h))

    return tracking.fit_intercept(evaluate, guesses)


def choose_intercept(
    loss: BoundLoss, data: Targets, n_outputs: int, base_score: PyTree
) -> Float[np.ndarray, " outputs"]:
    """Check the user's `base_score`, or fit an intercept if there is none."""
    if base_score is None:
        return find_intercept(loss, data, n_outputs).margins
    score = arrays.as_numbers("base_score", base_score)
    if score.shape not in ((), (n_outputs,)) or not np.isfinite(score).all():
        raise ValueError(
            f"base_score must be a finite margin, or one for each of {n_outputs} outputs, not "
            f"{base_score!r}"
        )
    return np.broadcast_to(score, n_outputs).astype(loss.rows.dtype)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: PyTree


def _survey(
    loss: BoundLoss, margins: Margins, is_nonsmooth: _Static
) -> tuple[TrustState, Bool[Array, ""]]:
    return first_state(loss, margins, is_nonsmooth.value)


def survey(auto: Auto, loss: BoundLoss, margins: HostMargins) -> tuple[Traits, TrustState]:
    """Find out what `"auto"` must know of a loss before the first round."""
    verdict = _Static(None if auto.is_smooth is None else not auto.is_smooth)
    state, is_nonsmooth = run_briefly(_survey, loss, margins, verdict, size=margins.size)
    state = jax.tree.map(np.array, state)
    traits = find_traits(loss, margins, state.max_radius)
    return traits._replace(is_nonsmooth=bool(is_nonsmooth)), state


def _init(loss: BoundLoss, margins: Margins, update: _Static) -> PyTree:
    return jax.tree.leaves(update.value.init(loss, margins))


def first_update_state(update: UpdateRule, loss: BoundLoss, margins: HostMargins) -> PyTree:
    """Make an update rule's state before the first round, in NumPy arrays."""
    leaves = run_briefly(_init, loss, margins, _Static(update), size=margins.size)
    # A user's classes may have been defined again since that was compiled.
    structure = jax.tree.structure(jax.eval_shape(lambda *both: update.init(*both), loss, margins))
    return jax.tree.unflatten(structure, map(np.array, leaves))
