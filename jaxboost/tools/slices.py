"""A loss along lines on which one margin of one row moves."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Int64

from jaxboost.boosting.loss import diagonal
from jaxboost.data.targets import Targets
from jaxboost.native.xla import protected_jit
from jaxboost.objectives.objective import Objective
from jaxboost.tools.binding import bind
from jaxboost.training.compilation.stages import frozen_loss

Grid = Float[np.ndarray, "outputs rows points"]

_MAX_ROWS = 32


class Slices(NamedTuple):
    """The loss and its derivatives in the moving margin, at each point."""

    value: Grid
    gradient: Grid
    curvature: Grid

    def take(self, points: slice) -> "Slices":
        """Keep only some of the points."""
        return Slices(
            value=self.value[..., points],
            gradient=self.gradient[..., points],
            curvature=self.curvature[..., points],
        )


_Output = Int[Array, ""]
_Positions = Float[Array, " padded_rows"]  # a value of one output's margin for each row
_Terms = tuple[Array, ...]  # the value, gradient and curvature, with rows on the last axis


def choose_rows(data: Targets, coupling: str) -> Int64[np.ndarray, " rows"]:
    """Choose a few rows with a wide range of labels; if grouped, from the most varied group."""
    rows = np.arange(len(data))[data.counted]
    first_label = data.y[rows].reshape(len(rows), -1)[:, 0].astype(np.float64)
    if coupling == "group" and data.group is not None:
        # The most varied group is the one in the most distinct pairs of a group and a label.
        group_of_pair = np.unique(np.column_stack([data.group[rows], first_label]), axis=0)[:, 0]
        is_in_group = data.group[rows] == np.bincount(group_of_pair.astype(int)).argmax()
        rows = rows[is_in_group]
        first_label = first_label[is_in_group]
    spread = np.unique(np.linspace(0, len(rows) - 1, _MAX_ROWS).round().astype(int))
    return rows[np.argsort(first_label, kind="stable")[spread]]


def take_slices(
    objective: Objective,
    data: Targets,
    margins: Float[np.ndarray, "outputs rows"],
    points: Grid,
    dtype: np.dtype,
) -> Slices:
    """Compute the loss and its raw derivatives with each margin, in turn, at each of its points."""
    with jax.enable_x64(dtype == np.float64):
        loss = bind(objective, data, dtype)
        n_outputs, n_rows = margins.shape
        padding = ((0, 0), (0, len(loss.rows.y) - n_rows))
        base = np.pad(margins, padding, "edge").astype(dtype)

        def evaluate(
            output: _Output, is_moving: Bool[Array, " padded_rows"], positions: _Positions
        ) -> _Terms:
            """Move one output of some rows, and leave all other margins at the base."""
            is_moved = (jnp.arange(n_outputs) == output)[:, None] & is_moving[None]
            moved = jnp.where(is_moved, positions[None], base)
            terms = frozen_loss(loss).expand(loss.rows, moved, loss.params)
            value = terms.value
            if not loss.is_separable:  # a row's margin changes the loss of all
                value = jnp.full_like(value, value.sum())
            return (
                value[:n_rows],
                terms.gradient[output, :n_rows],
                diagonal(terms.curvature)[output, :n_rows],
            )

        def at_point(output: _Output, positions: _Positions) -> _Terms:
            if loss.is_separable:
                return evaluate(output, jnp.ones(len(positions), bool), positions)
            # Coupled rows must move one at a time, and each keeps the terms of its own move.
            each_alone = jnp.eye(n_rows, len(positions), dtype=bool)
            by_move = jax.lax.map(
                lambda is_moving: evaluate(output, is_moving, positions), each_alone
            )
            return tuple(map(jnp.diagonal, by_move))

        def along_output(pair: tuple[_Output, Float[Array, "padded_rows points"]]) -> _Terms:
            output, output_points = pair
            return jax.lax.map(functools.partial(at_point, output), output_points.T)

        with np.errstate(over="ignore"):
            padded = np.pad(points, (*padding, (0, 0)), "edge").astype(dtype)
        along_every_output = protected_jit(functools.partial(jax.lax.map, along_output))
        value, gradient, curvature = along_every_output((jnp.arange(n_outputs), padded))
        return Slices(
            value=_as_grid(value), gradient=_as_grid(gradient), curvature=_as_grid(curvature)
        )


def _as_grid(term: Float[Array, "outputs points rows"]) -> Grid:
    return np.asarray(term, np.float64).swapaxes(1, 2)
