"""Fitted trees as a pytree, and what they predict."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxboost.boosting.inputs import TRAIN
from jaxboost.boosting.job import checked_params, make_job, objective_for
from jaxboost.boosting.method import Method
from jaxboost.boosting.metrics import LOSS
from jaxboost.boosting.origin import addition, bare_contents
from jaxboost.boosting.position import Position
from jaxboost.boosting.setup import bind
from jaxboost.boosting.step import Round
from jaxboost.data.binning import bin_columns
from jaxboost.data.bins import Columns, padded_size
from jaxboost.data.dataset import Dataset
from jaxboost.data.on_device import DeviceCuts, bin_on_device
from jaxboost.data.tables import read_like
from jaxboost.data.unseen import WidenedColumns
from jaxboost.functional.task import as_margins, static
from jaxboost.model.contents import extended
from jaxboost.model.model import Model
from jaxboost.objectives.expansion import as_prediction
from jaxboost.trees.structure import Structure


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Ensemble:
    """What `fit` makes. Predictions are linear in `intercept` and `values`."""

    intercept: Float[Array, " outputs"]
    trees: Structure  # with leading axes of rounds and trees
    covers: Float[Array, "rounds trees nodes"]
    values: Float[Array, "rounds outputs nodes"]  # after shrinkage; 0 at nodes that are no leaves
    momentum: Float[Array, " rounds"] | None
    params: Float[Array, "rounds_and_start params"]
    losses: Float[Array, " rounds"]  # the mean over the training rows, after each round
    cuts: DeviceCuts | None
    method: Method = static()
    needs_base_margin: bool = static()

    def __repr__(self) -> str:
        return f"Ensemble(values of shape {np.shape(self.values)})"

    def replace(self, **fields: Any) -> "Ensemble":
        return dataclasses.replace(self, **fields)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Binned:
    """Features that `binned` has made ready for `predict`."""

    columns: Columns | WidenedColumns
    n_rows: int = static()


def binned(training: Dataset, X: Any) -> Binned:
    """Bin any table as the training data was. Call this outside `jit`."""
    table = read_like(X, training.schema)
    return Binned(bin_columns(table, training.cuts, padded_size(len(table))), len(table))


def _binned(ensemble: Ensemble, X: Any) -> Binned:
    if isinstance(X, Binned):
        return X
    if ensemble.cuts is None or not isinstance(X, jax.Array | np.ndarray):
        raise TypeError(
            "these features cannot be compared inside JAX; pass functional.binned(dataset, X)"
        )
    return Binned(bin_on_device(X, ensemble.cuts), len(X))


def predict(
    ensemble: Ensemble, X: ArrayLike | Binned, *, base_margin: ArrayLike | None = None
) -> Float[Array, "rows *outputs"]:
    """The margins of an array of numbers, or of any table that has been through `binned`."""
    if ensemble.needs_base_margin and base_margin is None:
        raise ValueError("the ensemble was fitted with a base_margin, so it needs one here too")
    return _margins(ensemble, _binned(ensemble, X), base_margin)


@jax.jit
def _margins(ensemble: Ensemble, X: Binned, base_margin: Any) -> Float[Array, "rows *outputs"]:
    intercept, kernels = ensemble.intercept, ensemble.method.kernels
    zeros = jnp.zeros((len(intercept), X.columns.n_rows), intercept.dtype)
    margins = zeros + intercept[:, None]
    if base_margin is not None:
        offset = as_margins("base_margin", base_margin, (len(zeros), X.n_rows), zeros.shape[1])
        margins += offset.astype(zeros.dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_round(position: Position, own: Any) -> tuple[Position, None]:
        momentum, values, routes = own
        return position.coasted(momentum).through(kernels, X.columns, routes, values), None

    start = Position(margins, None if ensemble.momentum is None else zeros)
    rounds = (ensemble.momentum, ensemble.values, ensemble.trees.splits)
    return as_prediction(lax.scan(add_round, start, rounds)[0].margins[:, : X.n_rows])


def to_model(ensemble: Ensemble, objective: Any, training: Dataset) -> Model:
    """An ordinary `Model`, given the objective and the data that the task was prepared from."""
    found = jax.device_get(ensemble)
    if not (np.isfinite(found.values).all() and np.isfinite(found.intercept).all()):
        raise FloatingPointError("the fit diverged; train would say where and why")
    options = {"n_outputs": len(found.intercept)}
    job = make_job(objective_for(objective, options, training), checked_params({}), training)
    rows = bind(job._replace(dtype=found.intercept.dtype), [training])[1][0]
    first = bare_contents(job.objective, training, rows, found.intercept, found.method)
    momentum = np.zeros_like(found.losses) if found.momentum is None else found.momentum
    made = Round(
        found.trees, found.covers, found.values, momentum, None, found.params[1:], found.losses, {}
    )
    history = {TRAIN: {LOSS: found.losses.astype(float)}}
    contents = extended(first, [addition(made, history, first, training.cuts, False, 0)])
    return Model(contents._replace(needs_base_margin=found.needs_base_margin))
