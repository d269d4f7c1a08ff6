"""The margins from which a fit starts: an offset, an intercept and any earlier trees."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxboost.boosting.chunks import programs
from jaxboost.boosting.problem import Margins, Rows
from jaxboost.boosting.step import Method
from jaxboost.data import arrays
from jaxboost.data.bins import padded_size
from jaxboost.data.dataset import Dataset
from jaxboost.model.model import Model

_GUESS_ROWS = 4096


class Start(NamedTuple):
    intercept: Float[np.ndarray, " outputs"]
    init_model: Model | None

    def margins(self, data: Dataset) -> Margins:
        margins = np.empty((len(self.intercept), padded_size(len(data))), self.intercept.dtype)
        margins[:] = self.intercept[:, None]
        if self.init_model is not None:
            margins[:, : len(data)] = self.init_model.margins(
                data.X, data.base_margin, 0, self.init_model.n_rounds
            )
        elif data.base_margin is not None:
            margins[:, : len(data)] += arrays.by_output(data.base_margin, len(margins)).astype(
                margins.dtype
            )
        return jax.numpy.array(margins)


def _guesses(data: Dataset, n_outputs: int) -> Float[np.ndarray, "guesses outputs"]:
    """Places to start the search: 0, 1 for losses that need a positive margin, and a typical label.

    A bounded loss has no slope far from the labels, so the search must start among them.
    """
    y = data.y if data.sample_weight is None else data.y[data.sample_weight > 0]
    sample = y[:: 1 + len(y) // _GUESS_ROWS].astype(np.float64)
    columns = (
        sample.T if sample.shape[1:] == (n_outputs,) else sample.reshape(len(sample), -1).T[:1]
    )
    finite = [np.sort(column[np.isfinite(column)]) for column in columns]
    typical = [column[len(column) // 2] if len(column) else 0 for column in finite]
    return np.array([np.zeros(n_outputs), np.ones(n_outputs), np.broadcast_to(typical, n_outputs)])


def _given_intercept(base_score: Any, n_outputs: int) -> Float[np.ndarray, " outputs"]:
    score = arrays.as_numbers("base_score", base_score)
    if score.shape not in ((), (n_outputs,)) or not np.isfinite(score).all():
        raise ValueError(
            f"base_score must be a finite margin, or one for each of {n_outputs} outputs, not {base_score!r}"
        )
    return np.broadcast_to(score, n_outputs)


def find_start(
    method: Method,
    rows: Rows,
    data: Dataset,
    base_score: Any,
    init_model: Model | None,
    n_outputs: int,
) -> Start:
    dtype = rows.weight.dtype
    if init_model is not None:
        if base_score is not None:
            raise ValueError(
                "base_score has no effect with init_model, which has its own intercept"
            )
        if init_model.n_outputs != n_outputs:
            raise ValueError(
                f"init_model has {init_model.n_outputs} outputs, and the objective {n_outputs}"
            )
        return Start(init_model.intercept.astype(dtype), init_model)
    if base_score is not None:
        return Start(_given_intercept(base_score, n_outputs).astype(dtype), None)
    offset = Start(np.zeros(n_outputs, dtype), None).margins(data)
    guesses = _guesses(data, n_outputs).astype(dtype)
    intercept, unbounded = programs(method).find_intercept(method, rows, offset, guesses)
    if unbounded:
        raise ValueError(
            "the loss is unbounded below: it keeps falling as a constant prediction moves away. Is its sign wrong?"
        )
    return Start(np.array(intercept), None)
