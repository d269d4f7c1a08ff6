"""Turning the arguments of `train` into checked data sets."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data import tables
from jaxboost.data.dataset import Dataset
from jaxboost.data.targets import Targets
from jaxboost.objectives.objective import Objective

TRAIN, UPDATE = "train", "update"  # keys of the history
ROW_DATA = ("sample_weight", "extras", "group", "base_margin")
DATASET_OPTIONS = ("max_bin", "missing", "categorical")


def training_set(X: Any, y: Any, options: Mapping[str, Any]) -> Dataset:
    """Make a `Dataset`, unless X is one. `options` may hold more than it takes."""
    names = (*ROW_DATA, *DATASET_OPTIONS)
    chosen = {name: options[name] for name in names if options.get(name) is not None}
    if not isinstance(X, Dataset):
        return Dataset(X, y, **chosen)
    if chosen or y is not None:
        raise ValueError(
            f"X is a Dataset, so {next(iter(chosen), 'y')} must be given to the Dataset"
        )
    return X


class EvaluationRows(NamedTuple):
    """An evaluation set that is still to be read like the training set."""

    X: Any
    y: Any
    sample_weight: Any = None
    extras: Any = None
    base_margin: Any = None


def by_name(eval_set: Any) -> dict[str, Any]:
    """Give one evaluation set, or a list or dict of them, their names in the history."""
    if eval_set is None:
        return {}
    if isinstance(eval_set, list) and all(isinstance(item, tuple | Dataset) for item in eval_set):
        return {f"validation_{index}": item for index, item in enumerate(eval_set)}
    return dict(eval_set) if isinstance(eval_set, Mapping) else {"validation": eval_set}


def as_evaluation_rows(eval_data: Any) -> EvaluationRows:
    if isinstance(eval_data, EvaluationRows):
        return eval_data
    if not isinstance(eval_data, tuple | list) or len(eval_data) not in (2, 3):
        raise TypeError("expected a pair (X, y), a triple (X, y, sample_weight) or a Dataset")
    return EvaluationRows(*eval_data)


def evaluation_sets(eval_set: Any, data: Dataset) -> dict[str, Dataset]:
    """Read the sets, with their columns in the order of the training set's."""
    sets = {}
    for name, eval_data in by_name(eval_set).items():
        try:
            held_out = sets[str(name)] = _evaluation_set(eval_data, data)
            if name == UPDATE or (
                name == TRAIN and not np.array_equal(held_out.y, data.y, equal_nan=True)
            ):
                raise ValueError("the history keeps that name for something else")
        except (TypeError, ValueError) as error:
            raise type(error)(f"in eval_set {name!r}: {error}") from error
    return sets


def _evaluation_set(eval_data: Any, data: Dataset) -> Dataset:
    if not isinstance(eval_data, Dataset):
        rows = as_evaluation_rows(eval_data)
        features = tables.read_like(rows.X, data.schema)
        targets = Targets(
            rows.y,
            len(features),
            sample_weight=rows.sample_weight,
            extras=rows.extras,
            base_margin=rows.base_margin,
        )
        eval_data = Dataset.of_parts(features, data.schema, targets, data.max_bin)
    for name in ("base_margin", "group"):
        if getattr(data, name) is not None and getattr(eval_data, name) is None:
            raise ValueError(f"training has a {name}, so pass a Dataset with one")
    for name, column in data.extras.items():
        if name not in eval_data.extras or eval_data.extras[name].shape[1:] != column.shape[1:]:
            raise ValueError(f"training has extras[{name!r}], so pass a Dataset with the same")
    if eval_data.y.shape[1:] != data.y.shape[1:]:
        raise ValueError(f"y has shape {eval_data.y.shape}, but {data.y.shape} in training")
    return eval_data.like(data.schema)


def loss_weights(data: Dataset, scale_pos_weight: float) -> np.ndarray | None:
    if scale_pos_weight == 1:
        return data.sample_weight
    if data.y.ndim > 1:
        raise ValueError("scale_pos_weight needs one label per row")
    return np.where(data.y == 1, float(scale_pos_weight), 1.0) * (
        1 if data.sample_weight is None else data.sample_weight
    )


def suited_to_update(objective: Objective, update: Any, curvature: Any) -> Objective:
    """Give the natural gradient the Fisher information, unless the user supplies their own.

    `curvature` is what was passed to `train`.
    """
    if update != "natural" or callable(curvature):
        return objective
    if curvature not in (None, "fisher"):
        raise ValueError(
            f"update='natural' uses the Fisher information, not curvature={curvature!r}"
        )
    if objective.sample is None and callable(objective.curvature):
        return objective
    return dataclasses.replace(objective, curvature="fisher")
