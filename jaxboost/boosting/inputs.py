"""Turning the arguments of `train` into checked data sets, an objective and a method."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxboost.boosting.metrics import Metric
from jaxboost.boosting.params import Params
from jaxboost.boosting.problem import Rows
from jaxboost.boosting.step import Method
from jaxboost.boosting.trust_region import TrustRegion
from jaxboost.boosting.updates import Classical, Update
from jaxboost.data import arrays
from jaxboost.data.bins import padded_size
from jaxboost.data.dataset import Dataset
from jaxboost.model.link import Link
from jaxboost.objectives.derivatives import trace_expansion
from jaxboost.objectives.library import by_name
from jaxboost.objectives.objective import Objective, keywords_taken
from jaxboost.objectives.tracing import Traced
from jaxboost.trees.kernels import choose_kernels

TRAIN = "train"
OBJECTIVE_OPTIONS = ("n_outputs", "inverse_link", "curvature")
DATASET_OPTIONS = ("max_bin", "missing")


def training_set(X: Any, y: Any, options: Mapping[str, Any]) -> Dataset:
    given = {name: value for name, value in options.items() if value is not None}
    if not isinstance(X, Dataset):
        return Dataset(X, y, **given)
    if given or y is not None:
        raise ValueError(
            f"X is a Dataset, so {next(iter(given), 'y')} must be given to the Dataset and not to train"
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
            sets[str(name)] = _evaluation_set(given, data)
            if name == TRAIN and not np.array_equal(sets[name].y, data.y, equal_nan=True):
                raise ValueError(f"the name {TRAIN!r} is kept for the training data")
        except (TypeError, ValueError) as error:
            raise type(error)(f"in eval_set {name!r}: {error}") from error
    return sets


def _evaluation_set(given: Any, data: Dataset) -> Dataset:
    if not isinstance(given, Dataset):
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise TypeError("expected a pair (X, y) or a Dataset")
        given = Dataset(*given, missing=data.missing)
    if data.base_margin is not None and given.base_margin is None:
        raise ValueError("training has a base_margin, so pass a Dataset with one")
    for name, column in data.extras.items():
        if name not in given.extras or given.extras[name].shape[1:] != column.shape[1:]:
            raise ValueError(f"training has extras[{name!r}], so pass a Dataset with the same")
    if given.y.shape[1:] != data.y.shape[1:]:
        raise ValueError(f"y has shape {given.y.shape}, but {data.y.shape} in training")
    return given.like(data.X.shape[1], data.feature_names, data.missing)


def resolve_objective(objective: Any, options: Mapping[str, Any], y: np.ndarray) -> Objective:
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(objective, str):
        objective = by_name(objective, given.get("n_outputs"), y)
    if not isinstance(objective, Objective):
        return Objective(objective, **given)
    if given.get("n_outputs", objective.n_outputs) != objective.n_outputs:
        raise ValueError(
            f"n_outputs is {given['n_outputs']}, but the objective has {objective.n_outputs}"
        )
    return dataclasses.replace(objective, **given)


def check_keywords(objective: Objective, metrics: Collection[Metric], data: Dataset) -> None:
    hyper = objective.hyper or {}
    if shared := set(hyper) & set(data.extras):
        raise ValueError(f"{min(shared)!r} is both an extra and a hyper entry")
    offered = {*hyper, *data.extras}
    unused = offered.difference(
        objective.names_taken(offered), *(metric.names_taken(offered) for metric in metrics)
    )
    if unused:
        raise ValueError(
            f"nothing takes {min(unused)!r}: name it in the signature of the loss, the link or a metric"
        )


def precision_for(data: Dataset) -> np.dtype:
    columns = [
        data.y,
        *data.extras.values(),
        *([] if data.base_margin is None else [data.base_margin]),
    ]
    if data.sample_weight is not None and not data.sample_weight.all():
        columns = [column[data.sample_weight > 0] for column in columns]
    wide = jax.config.jax_enable_x64 or any(map(arrays.float32_would_blur, columns))
    return np.dtype(np.float64 if wide else np.float32)


def _weights(data: Dataset, scale_pos_weight: float) -> np.ndarray:
    weight = (
        np.broadcast_to(np.float32(1), len(data))
        if data.sample_weight is None
        else data.sample_weight
    )
    if scale_pos_weight == 1:
        return weight
    if data.y.ndim > 1:
        raise ValueError("scale_pos_weight needs one label per row")
    return np.where(data.y == 1, weight * float(scale_pos_weight), weight)


def host_rows(
    data: Dataset, peers: Collection[Dataset], objective: Objective, params: Params, dtype: np.dtype
) -> Rows:
    """Padded arrays for the loss. All of `peers` give it the same types."""
    if objective.check_labels is not None:
        data.check_labels(
            objective.check_labels(data.y),
            f"the objective needs {objective.check_labels.__doc__ or 'other labels'}",
        )
    n_rows = padded_size(len(data))

    def padded(values: np.ndarray, others: list[np.ndarray]) -> np.ndarray:
        return arrays.for_device(
            values, n_rows, arrays.device_dtype(np.result_type(*others), dtype), values[0]
        )

    weight = arrays.for_device(_weights(data, params.scale_pos_weight), n_rows, dtype)
    total = weight.sum(dtype=np.float64)
    if not 0 < total < np.finfo(np.float32).max:
        raise ValueError("sample_weight is too large or too small for float32; rescale it")
    names = objective.names_taken(next(iter(peers)).extras)
    hyper = {name: np.asarray(value) for name, value in (objective.hyper or {}).items()}
    fields: tuple[Any, ...] = (
        padded(data.y, [peer.y for peer in peers]),
        weight,
        {name: padded(data.extras[name], [peer.extras[name] for peer in peers]) for name in names},
        {name: value.astype(dtype) for name, value in hyper.items()},
        dtype.type(total),
        dtype.type(min(1, total / np.count_nonzero(weight))),
    )
    return Rows(*fields)


def _update(params: Params, dtype: np.dtype) -> Update:
    if params.update == "auto":
        return TrustRegion()
    guard, zero = params.safeguard, np.zeros((), dtype)
    frozen = (
        Traced(lambda g, h: jax.numpy.asarray(guard(g, h), dtype).reshape(()), zero, zero)
        if callable(guard)
        else guard
    )
    return Classical(params.update == "newton", params.update != "gradient", frozen)


def method_for(objective: Objective, params: Params, rows: Rows) -> Method:
    dtype = rows.weight.dtype
    y, extras = jax.tree.map(
        lambda column: np.zeros(column.shape[1:], column.dtype), (rows.y, rows.extras)
    )
    loss = trace_expansion(
        objective, np.zeros(objective.n_outputs, dtype), y, {**rows.hyper, **extras}
    )
    return Method(
        loss,
        _update(params, dtype),
        choose_kernels(),
        int(params.max_depth),
        bool(params.min_child_samples > 1),
    )


def link_of(objective: Objective, rows: Rows) -> Link | None:
    link = objective.inverse_link
    if link is None:
        return None
    hyper = {
        name: np.asarray(rows.hyper[name]) for name in sorted(keywords_taken(link, rows.hyper, 1))
    }
    taken = sorted(keywords_taken(link, rows.extras, 1))
    return Link(
        link,
        hyper,
        {name: np.zeros((0, *rows.extras[name].shape[1:]), rows.weight.dtype) for name in taken},
    )
