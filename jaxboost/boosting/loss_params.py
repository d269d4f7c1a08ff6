"""Training a loss's own parameters between rounds."""

import dataclasses
from typing import Protocol

from jaxtyping import Array, PyTree

from jaxboost.boosting.loss import BoundLoss
from jaxboost.objectives.bound import Margins, Rows
from jaxboost.objectives.objective import SAMPLE_WEIGHT
from jaxboost.objectives.tracing import Traced

OptimiserState = tuple[Array, ...]


class ParamsRule(Protocol):
    def __call__(
        self, loss: BoundLoss, margins: Margins, state: OptimiserState
    ) -> tuple[BoundLoss, OptimiserState]:
        """Give the loss its next parameters."""


@dataclasses.dataclass(frozen=True)
class NoParams:
    """For a loss that has none."""

    def __call__(
        self, loss: BoundLoss, margins: Margins, state: OptimiserState
    ) -> tuple[BoundLoss, OptimiserState]:
        return loss, state


@dataclasses.dataclass(frozen=True)
class ParamsOptimiser:
    """One step of an optax optimiser on the mean loss."""

    function: Traced  # of the parameters, their gradient and the state

    def __call__(
        self, loss: BoundLoss, margins: Margins, state: OptimiserState
    ) -> tuple[BoundLoss, OptimiserState]:
        gradient = loss.sum(loss.weighted(loss.expand(margins).params_gradient))
        params, state = self.function(loss.params, gradient / loss.rows.loss_divisor, state)
        return loss.with_params(params), state


@dataclasses.dataclass(frozen=True)
class ParamsFromFunction:
    """The user's `params_update(params, pred, y)`, which sees all rows and no padding."""

    function: Traced
    n_rows: int

    def __call__(
        self, loss: BoundLoss, margins: Margins, state: OptimiserState
    ) -> tuple[BoundLoss, OptimiserState]:
        params = self.function(loss.params, *without_padding(loss.rows, margins, self.n_rows))
        return loss.with_params(params), state


def without_padding(rows: Rows, margins: PyTree, n_rows: int) -> tuple[PyTree, ...]:
    """Take the margins, labels and keywords of the real rows."""
    columns = {SAMPLE_WEIGHT: rows.weight.astype(rows.dtype), **rows.extras}
    keywords = {**rows.hyper, **{name: column[:n_rows] for name, column in columns.items()}}
    return margins[:, :n_rows], rows.y[:n_rows], keywords
