"""Turning the arguments of `train` into checked data sets and a method."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.loss_params import ParamsRule
from jaxboost.boosting.params import Params
from jaxboost.boosting.step import Method
from jaxboost.boosting.trust_region import TrustRegion
from jaxboost.boosting.updates import Classical, Update
from jaxboost.data.dataset import Dataset
from jaxboost.objectives.bound import FrozenLoss
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.tracing import Traced
from jaxboost.trees.kernels import choose_kernels

TRAIN, UPDATE = "train", "update"  # keys of the history
DATASET_OPTIONS = ("max_bin", "missing")


def training_set(X: Any, y: Any, options: Mapping[str, Any]) -> Dataset:
    given = {name: value for name, value in options.items() if value is not None}
    if not isinstance(X, Dataset):
        return Dataset(X, y, **given)
    if given or y is not None:
        raise ValueError(
            f"X is a Dataset, so {next(iter(given), 'y')} must be given to the Dataset and not to "
            "train"
        )
    return X


def evaluation_sets(eval_set: Any, data: Dataset) -> dict[str, Dataset]:
    """The sets by name, with their columns in the order of the training set's."""
    if eval_set is None:
        return {}
    if isinstance(eval_set, list) and all(isinstance(item, tuple | Dataset) for item in eval_set):
        eval_set = {f"validation_{index}": item for index, item in enumerate(eval_set)}
    named = eval_set if isinstance(eval_set, Mapping) else {"validation": eval_set}
    sets = {}
    for name, given in named.items():
        try:
            own = sets[str(name)] = _evaluation_set(given, data)
            if name == UPDATE or (
                name == TRAIN and not np.array_equal(own.y, data.y, equal_nan=True)
            ):
                raise ValueError("the history keeps that name for something else")
        except (TypeError, ValueError) as error:
            raise type(error)(f"in eval_set {name!r}: {error}") from error
    return sets


def _evaluation_set(given: Any, data: Dataset) -> Dataset:
    if not isinstance(given, Dataset):
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise TypeError("expected a pair (X, y) or a Dataset")
        given = Dataset(given[0], given[1], missing=data.missing)
    for name in ("base_margin", "group"):
        if getattr(data, name) is not None and getattr(given, name) is None:
            raise ValueError(f"training has a {name}, so pass a Dataset with one")
    for name, column in data.extras.items():
        if name not in given.extras or given.extras[name].shape[1:] != column.shape[1:]:
            raise ValueError(f"training has extras[{name!r}], so pass a Dataset with the same")
    if given.y.shape[1:] != data.y.shape[1:]:
        raise ValueError(f"y has shape {given.y.shape}, but {data.y.shape} in training")
    return given.like(data.X.shape[1], data.feature_names, data.missing)


def loss_weights(data: Dataset, scale_pos_weight: float) -> np.ndarray | None:
    if scale_pos_weight == 1:
        return data.sample_weight
    if data.y.ndim > 1:
        raise ValueError("scale_pos_weight needs one label per row")
    return np.where(data.y == 1, float(scale_pos_weight), 1.0) * (
        1 if data.sample_weight is None else data.sample_weight
    )


def suited_to_update(objective: Objective, params: Params, curvature: Any) -> Objective:
    """The natural gradient takes the Fisher information, unless the user supplies their own.

    `curvature` is what was passed to `train`.
    """
    if params.update != "natural" or callable(curvature):
        return objective
    if curvature not in (None, "fisher"):
        raise ValueError(
            f"update='natural' uses the Fisher information, not curvature={curvature!r}"
        )
    if objective.sample is None and callable(objective.curvature):
        return objective
    return dataclasses.replace(objective, curvature="fisher")


def _shares_trees(objective: Objective, params: Params, loss: FrozenLoss) -> bool:
    """A matrix needs leaves that hold all outputs; Fisher's can make do with its diagonal."""
    uses_matrices = loss.has_matrices and params.update not in ("natural", "gradient")
    needs_sharing = uses_matrices and objective.curvature != "fisher"
    if needs_sharing and params.multi_strategy == "one_output_per_tree":
        raise ValueError("a full curvature needs multi_strategy='multi_output_tree'")
    shares = objective.n_outputs > 1 and (
        needs_sharing or params.multi_strategy == "multi_output_tree"
    )
    if shares and uses_matrices and params.reg_alpha > 0:
        raise ValueError("reg_alpha cannot be used with a full curvature")
    return shares


def _update(params: Params, dtype: np.dtype) -> Update:
    if params.update == "auto":
        return TrustRegion(params.line_search)
    guard, zero = params.safeguard, np.zeros((), dtype)
    frozen = (
        Traced(lambda g, h: jnp.asarray(guard(g, h), dtype).reshape(()), zero, zero)
        if callable(guard)
        else guard
    )
    return Classical(
        params.update,
        frozen,
        params.line_search or ("tree" if params.update == "natural" else None),
    )


def method_for(
    objective: Objective, params: Params, loss: FrozenLoss, rule: ParamsRule | None, dtype: np.dtype
) -> Method:
    if params.line_search == "leaf" and objective.coupling != "row":
        raise ValueError(
            "line_search='leaf' needs a loss for each row; use 'tree' with one that couples them"
        )
    shares = _shares_trees(objective, params, loss)
    update, counts_rows = _update(params, dtype), bool(params.min_child_samples > 1)
    return Method(loss, update, rule, choose_kernels(), int(params.max_depth), counts_rows, shares)
