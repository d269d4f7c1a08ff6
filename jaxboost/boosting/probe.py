"""Trying a loss from the host, through one small compiled function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxboost.boosting.compilation import run_compiled
from jaxboost.boosting.problem import Margins, Problem
from jaxboost.objectives.bound import MODEST_MARGIN, WITH_GRADIENT, FrozenLoss, Params, Rows
from jaxboost.objectives.intercept.descent import Point, Reading
from jaxboost.objectives.intercept.guesses import guesses_for
from jaxboost.trees.kernels.layout import Kernels

HostMargins = Float[np.ndarray, "outputs rows"]
RowNumbers = Int[np.ndarray, " sampled"]

_SAMPLE_ROWS = 4096
_MOST_UNSAMPLED_MARGINS = 1 << 15  # a sample costs a second compilation, so it must save more
_LEAST_EPS = 1e-13  # sums keep fewer digits than float64 has


class _Static(NamedTuple):
    loss: FrozenLoss
    kernels: Kernels
    keeps_rows: bool


def _first_order(
    static: _Static, rows: Rows, params: Params, offset: Margins, constant: Float[Array, " outputs"]
) -> tuple[Float[Array, "2 terms"], Float[Array, "terms rows"]]:
    """Each row's loss and gradient, stacked; before them, their sums and sums of magnitudes."""
    problem = Problem(static.loss, static.kernels, rows, params)
    expansion = problem.expand(offset + constant[:, None], WITH_GRADIENT)
    terms = problem.weighted(jnp.concatenate([expansion.value[None], expansion.gradient]))
    return problem.total(terms, jnp.abs(terms)), terms if static.keeps_rows else terms[:, :0]


class Probe:
    """A loss on some rows, as a function of a constant that is added to their offsets."""

    def __init__(self, problem: Problem, offset: HostMargins, keeps_rows: bool = True) -> None:
        self.problem, self.offset = problem, offset
        self._static = _Static(problem.loss, problem.kernels, keeps_rows)
        # Placing an array takes longer than passing a small one a few dozen times.
        is_small = offset.size <= _SAMPLE_ROWS
        self._placed_offset = offset if is_small else jax.device_put(offset)
        self._eps = max(float(np.finfo(offset.dtype).eps), _LEAST_EPS)

    def __call__(self, constant: Point) -> Reading:
        return self._read(self._placed_offset, constant)

    def moved(self, shift: HostMargins | float) -> Reading:
        """The loss with each row moved by a shift of its own."""
        margins = (self.offset + shift).astype(self.offset.dtype)
        return self._read(margins, np.zeros(len(margins)))

    def _read(self, offset: Margins | HostMargins, constant: Point) -> Reading:
        rounded = constant.astype(offset.dtype)
        arguments = (self.problem.rows, self.problem.params, offset, rounded)
        # Points outside the loss's domain are tried on purpose.
        with jax.debug_nans(False):
            found = run_compiled(
                _first_order, self._static, *arguments, size=offset.size, is_brief=True
            )
        sums, sizes = np.asarray(found[0], np.float64)
        terms = np.asarray(found[1])
        return Reading(
            point=rounded.astype(np.float64),
            loss=float(sums[0]),
            loss_size=float(sizes[0]),
            gradient=sums[1:],
            gradient_size=sizes[1:],
            eps=self._eps,
            row_losses=terms[0],
            row_gradients=terms[1:],
        )


def _counted_rows(problem: Problem) -> range | RowNumbers:
    weight = np.asarray(problem.rows.weight)
    n_counted = np.count_nonzero(weight)
    return range(n_counted) if weight[:n_counted].all() else np.flatnonzero(weight)


def choose_sample(problem: Problem, n_outputs: int) -> RowNumbers | None:
    """The rows on which to explore a large problem; None if it is to be explored whole."""
    counted = _counted_rows(problem)
    most_rows = max(_SAMPLE_ROWS, _MOST_UNSAMPLED_MARGINS // n_outputs)
    if len(counted) <= most_rows or not problem.is_separable:
        return None
    places = np.sort(np.random.default_rng(0).choice(len(counted), _SAMPLE_ROWS, replace=False))
    return places if isinstance(counted, range) else counted[places]


def probe_of(problem: Problem, offset: HostMargins, sample: RowNumbers | None) -> Probe:
    """A probe of the sampled rows, or of all."""
    if sample is None:
        return Probe(problem, offset)
    rows = problem.rows
    by_row = jax.tree.map(
        lambda column: np.asarray(column)[sample], (rows.y, rows.weight, rows.extras)
    )
    y, weight, extras = jax.device_put(by_row)
    sampled = problem._replace(rows=rows._replace(y=y, weight=weight, extras=extras))
    return Probe(sampled, offset[:, sample])


def guesses_of(probe: Probe) -> Float[np.ndarray, "guesses outputs"]:
    """Constants to try for these rows' labels."""
    rows = probe.problem.rows
    guesses = guesses_for(np.asarray(rows.y)[np.asarray(rows.weight) > 0], len(probe.offset))
    if probe.problem.loss.has_open_loop:
        # An ODE solver can take all but for ever at a rate like exp(20).
        return np.clip(guesses, -MODEST_MARGIN, MODEST_MARGIN)
    return guesses
