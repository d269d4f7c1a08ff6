"""Fitted trees as a pytree, and what they predict."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from jaxboost.boosting.combiners import apply_momentum
from jaxboost.boosting.fitted import add_trees
from jaxboost.boosting.parts import HeldOut, Rescaling, Round, Trees
from jaxboost.boosting.records import pytree, static
from jaxboost.data.arrays import require_base_margin
from jaxboost.data.binning import bin_columns
from jaxboost.data.bins import Columns, padded_size
from jaxboost.data.dataset import Dataset
from jaxboost.data.on_device import DeviceCuts, bin_on_device
from jaxboost.data.tables import read_like
from jaxboost.data.unseen import WidenedColumns
from jaxboost.functional.task import as_margins
from jaxboost.model.contents import extended
from jaxboost.model.model import Model
from jaxboost.objectives.expansion import as_prediction
from jaxboost.training.algorithm import Layout
from jaxboost.training.inputs import TRAIN
from jaxboost.training.job import checked_params, make_job, objective_for
from jaxboost.training.metrics.metric import LOSS
from jaxboost.training.origin import addition, bare_contents
from jaxboost.training.prepare import bind
from jaxboost.trees.kernels.layout import Kernels
from jaxboost.trees.structure import Structure


@pytree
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
    kernels: Kernels = static()
    layout: Layout = static()
    needs_base_margin: bool = static()

    def __repr__(self) -> str:
        return f"Ensemble(values of shape {np.shape(self.values)})"

    def replace(self, **fields: Any) -> "Ensemble":
        return dataclasses.replace(self, **fields)


@pytree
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
    """Compute the margins of an array of numbers, or of a table that `binned` has read."""
    require_base_margin(base_margin, ensemble.needs_base_margin, who="the ensemble")
    return _margins(ensemble, _binned(ensemble, X), base_margin)


@jax.jit
def _margins(ensemble: Ensemble, X: Binned, base_margin: Any) -> Float[Array, "rows *outputs"]:
    intercept = ensemble.intercept
    zeros = jnp.zeros((len(intercept), X.columns.n_rows), intercept.dtype)
    margins = zeros + intercept[:, None]
    if base_margin is not None:
        offset = as_margins("base_margin", base_margin, (len(zeros), X.n_rows), zeros.shape[1])
        margins += offset.astype(zeros.dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_round(rows: HeldOut, added: PyTree) -> tuple[HeldOut, None]:
        momentum, values, splits = added
        if rows.velocity is not None:
            rows = apply_momentum(rows.margins, rows.velocity, momentum)
        return add_trees(ensemble.kernels, X.columns, splits, rows, values), None

    first = HeldOut(margins, None if ensemble.momentum is None else zeros)
    rounds = (ensemble.momentum, ensemble.values, ensemble.trees.splits)
    last, _ = lax.scan(add_round, first, rounds)
    return as_prediction(last.margins[:, : X.n_rows])


def to_model(ensemble: Ensemble, objective: Any, training: Dataset) -> Model:
    """Make an ordinary `Model`, given the objective and data that the task was prepared from."""
    on_host = jax.device_get(ensemble)
    if not (np.isfinite(on_host.values).all() and np.isfinite(on_host.intercept).all()):
        raise FloatingPointError("the fit diverged; train would say where and why")
    options = {"n_outputs": len(on_host.intercept)}
    job = make_job(objective_for(objective, options, training), checked_params({}), training)
    (loss,) = bind(job._replace(dtype=on_host.intercept.dtype), [training])
    first = bare_contents(job.objective, training, loss.rows, on_host.intercept, on_host.layout)
    momentum: PyTree = (
        np.zeros_like(on_host.losses) if on_host.momentum is None else on_host.momentum
    )
    rounds = Round(
        trees=Trees(on_host.trees, on_host.covers),
        values=on_host.values,
        rescaling=Rescaling(momentum),
        params=on_host.params[1:],
        loss=on_host.losses,
        info={},
    )
    history = {TRAIN: {LOSS: on_host.losses.astype(float)}}
    contents = extended(first, [addition(rounds, history, first, training.cuts, False, 0)])
    return Model(contents._replace(needs_base_margin=on_host.needs_base_margin))
