"""A loss along lines on which one margin of one row moves."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int64

from jaxboost.boosting.loss import diagonal
from jaxboost.data.targets import Targets
from jaxboost.native.xla import protected_jit
from jaxboost.objectives.objective import Objective
from jaxboost.tools.binding import bind
from jaxboost.training.compilation.stages import frozen_loss

Grid = Float[np.ndarray, "outputs rows points"]

_ROWS = 32


class Slices(NamedTuple):
    value: Grid
    gradient: Grid
    curvature: Grid


def choose_rows(data: Targets, coupling: str) -> Int64[np.ndarray, " rows"]:
    """A few rows with a wide range of labels; from the most varied group, if rows are grouped."""
    rows = np.arange(len(data))[data.counted]
    first_label = data.y[rows].reshape(len(rows), -1)[:, 0].astype(np.float64)
    if coupling == "group" and data.group is not None:
        kinds = np.unique(np.column_stack([data.group[rows], first_label]), axis=0)[:, 0]
        own = data.group[rows] == np.bincount(kinds.astype(int)).argmax()
        rows, first_label = rows[own], first_label[own]
    spread = np.unique(np.linspace(0, len(rows) - 1, _ROWS).round().astype(int))
    return rows[np.argsort(first_label, kind="stable")[spread]]


def take_slices(
    objective: Objective,
    data: Targets,
    margins: Float[np.ndarray, "outputs rows"],
    points: Grid,
    dtype: np.dtype,
) -> Slices:
    """The loss and its raw derivatives with each margin, in turn, set to each of its points."""
    with jax.enable_x64(dtype == np.float64):
        problem = bind(objective, data, dtype)
        n_outputs, n_rows = margins.shape
        padding = ((0, 0), (0, len(problem.rows.y) - n_rows))
        base = np.pad(margins, padding, "edge").astype(dtype)

        def evaluate(output: Array, moving: Array, at: Array) -> tuple[Array, ...]:
            is_moved = (jnp.arange(n_outputs) == output)[:, None] & moving[None]
            terms = frozen_loss(problem).expand(
                problem.rows, jnp.where(is_moved, at[None], base), problem.params
            )
            value = (
                terms.value
                if problem.is_separable
                else jnp.full_like(terms.value, terms.value.sum())
            )
            return (
                value[:n_rows],
                terms.gradient[output, :n_rows],
                diagonal(terms.curvature)[output, :n_rows],
            )

        def at_point(output: Array, at: Array) -> tuple[Array, ...]:
            if problem.is_separable:
                return evaluate(output, jnp.ones(len(at), bool), at)
            alone = jax.lax.map(
                lambda moving: evaluate(output, moving, at), jnp.eye(n_rows, len(at), dtype=bool)
            )
            return tuple(map(jnp.diagonal, alone))

        def one_output(own: tuple[Array, Array]) -> tuple[Array, ...]:
            return jax.lax.map(lambda at: at_point(own[0], at), own[1].T)

        with np.errstate(over="ignore"):
            padded = np.pad(points, (*padding, (0, 0)), "edge").astype(dtype)
        every_output = protected_jit(functools.partial(jax.lax.map, one_output))
        terms = every_output((jnp.arange(n_outputs), padded))
        return Slices(*(np.asarray(term, np.float64).swapaxes(1, 2) for term in terms))
