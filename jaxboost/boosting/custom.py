"""Users' plain functions as parts of a round. `training/freezing.py` makes these from them.

Each sees the real rows, without padding.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, PyTree

from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.loss import BoundLoss, diagonal
from jaxboost.boosting.parts import Key, Quadratic, RowCounts, Values
from jaxboost.objectives.bound import Margins, Rows
from jaxboost.objectives.expansion import as_prediction
from jaxboost.objectives.tracing import Traced


def row_keywords(rows: Rows, margins: PyTree, round_: PyTree, n_rows: int) -> dict[str, Array]:
    """Gather what a function that sees the rows may name in its signature."""
    columns = {
        **rows.extras,
        "pred": as_prediction(margins),
        "y": rows.y,
        "weight": rows.weight.astype(rows.dtype),
    }
    real = {name: column[:n_rows] for name, column in columns.items()}
    return {**rows.hyper, **real, "round": round_}


@dataclasses.dataclass(frozen=True)
class RowFunction:
    """A function of every row's gradient and curvature, whose results have rows last."""

    function: Traced
    n_rows: int

    def __call__(
        self,
        rows: Rows,
        margins: Margins,
        round_: Int32[Array, ""],
        g: Margins,
        h: Margins,
        *others: Array,
    ) -> PyTree:
        def padded(result: Array) -> Array:
            widths = [(0, 0)] * (result.ndim - 1) + [(0, margins.shape[1] - self.n_rows)]
            return jnp.pad(result, widths)

        keywords = row_keywords(rows, margins, round_, self.n_rows)
        results = self.function(g[:, : self.n_rows], h[:, : self.n_rows], keywords, *others)
        return jax.tree.map(padded, results)


@dataclasses.dataclass(frozen=True)
class SamplerFromFunction:
    """The user's `row_sampler(key, g, h)`."""

    function: RowFunction

    def draw(
        self, key: Key, loss: BoundLoss, margins: Margins, quadratic: Quadratic, hyper: Hyperparams
    ) -> RowCounts:
        g, h = quadratic.gradient, diagonal(quadratic.curvature)
        counts = self.function(loss.rows, margins, hyper.round, g, h, key, hyper.subsample)
        return jnp.where(counts >= 0, counts, jnp.nan)  # a negative count is to end the fit


@dataclasses.dataclass(frozen=True)
class LeafSolver:
    """The user's `leaf_solver`: a function of every node's `(G, H, count)`, λ and the rows."""

    function: Traced
    n_rows: int

    def __call__(
        self,
        sums: tuple[Array, Array, Array],
        l2: Array,
        keywords: Mapping[str, Array],
        leaves: Int32[Array, " rows"],
    ) -> Values:
        return self.function(sums, l2, {**keywords, "leaf": leaves[: self.n_rows]})
