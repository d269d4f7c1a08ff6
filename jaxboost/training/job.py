"""Everything that a call of `train` asks for, checked."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.data.processes import SpreadDataset, gathered
from jaxboost.data.schema import with_new_categories
from jaxboost.model.link import Link
from jaxboost.model.model import Model
from jaxboost.objectives.bound import precision_for
from jaxboost.objectives.links import ordinal_probabilities
from jaxboost.objectives.names import OBJECTIVE_OPTIONS, is_from_library, resolve_objective
from jaxboost.objectives.objective import GROUP, PARAMS, Objective
from jaxboost.objectives.screening import check_keywords
from jaxboost.training import inputs
from jaxboost.training.inputs import DATASET_OPTIONS, ROW_DATA, TRAIN
from jaxboost.training.metrics.metric import Metric, refuse_pooled_queries, resolve_metrics
from jaxboost.training.params import Params
from jaxboost.training.validation import parse_params

_TRAIN_ARGUMENTS = (
    *ROW_DATA,
    "eval_set",
    "metrics",
    "callbacks",
    "verbose",
    "init_model",
    "checkpoint",
    "checkpoint_seconds",
    "mesh",
    "n_jobs",
)


class Job(NamedTuple):
    """The arguments of `train`, validated and read."""

    objective: Objective
    params: Params
    data: Dataset
    eval_sets: Mapping[str, Dataset]
    metrics: Mapping[str, Metric]
    watched: str  # the metric for early stopping
    init_model: Model | None
    dtype: np.dtype
    is_released: bool = False  # whether it is to go on from a file that version 0.1.0 wrote


def checked_params(
    keywords: Mapping[str, Any], others: Collection[str] = _TRAIN_ARGUMENTS
) -> Params:
    """Validate keyword arguments, among which the `others` may be too."""
    return parse_params(keywords, (*OBJECTIVE_OPTIONS, *DATASET_OPTIONS, *others))


def objective_for(objective: Any, keywords: Mapping[str, Any], data: Dataset) -> Objective:
    """Resolve an objective, and apply the options for it that are among the keywords."""
    options = {name: keywords.get(name) for name in OBJECTIVE_OPTIONS}
    resolved = resolve_objective(objective, options, data.y)
    return inputs.suited_to_update(resolved, keywords.get("update"), keywords.get("curvature"))


def names_taken_by(metrics: Collection[Metric], objective: Objective, data: Dataset) -> set[str]:
    """Find the extras and other keywords that some metric takes."""
    offered = [*data.extras, *(objective.hyper or {}), PARAMS, GROUP]
    return {name for metric in metrics for name in metric.names_taken(offered)}


def inherited_link(objective: Objective, init_model: Model | None) -> Link | None:
    """Take the earlier model's link, if the objective says nothing about one.

    A loss from the library that has no link does say something: its margins are its predictions.
    """
    if init_model is None or objective.inverse_link is not None or is_from_library(objective):
        return None
    return init_model.contents.link


def _check_scale_pos_weight(objective: Objective, params: Params, data: Dataset) -> None:
    has_classes = objective.n_outputs > 1 and data.y.ndim == 1
    if objective.inverse_link is ordinal_probabilities:
        has_classes = bool((data.y[data.counted] > 1).any())
    if has_classes and params.scale_pos_weight != 1:
        raise ValueError(
            "scale_pos_weight is for two classes and one output; with more, none is the positive "
            "one. Use sample_weight, or the classifier's class_weight"
        )


def make_job(
    objective: Objective,
    params: Params,
    data: Dataset,
    eval_set: Any = None,
    metrics: Any = None,
    init_model: Model | None = None,
    taken_elsewhere: Collection[str] = (),
) -> Job:
    """Read the evaluation sets and metrics, and check that all arguments fit together."""
    _check_scale_pos_weight(objective, params, data)
    dtype = precision_for(data)
    if init_model is not None:
        if not isinstance(init_model, Model):
            raise TypeError(
                f"init_model must be a Model, such as jb.load(path) gives, not {init_model!r}"
            )
        dtype = np.result_type(dtype, init_model.intercept)
        data = data.like(with_new_categories(init_model.contents.schema, data.schema))
    read = functools.partial(inputs.evaluation_sets, eval_set, data)
    eval_sets = gathered(read) if isinstance(data, SpreadDataset) else read()
    metrics = objective.metrics if metrics is None and eval_sets else metrics
    named, watched = resolve_metrics(metrics, params.early_stopping_metric)
    taken = names_taken_by(named.values(), objective, data) | params.names_taken(data.extras)
    if link := inherited_link(objective, init_model):
        taken |= {*link.extras, *link.hyper}
    if GROUP not in taken_elsewhere and data.group is not None:
        refuse_pooled_queries(named)
    check_keywords(objective, data, {*taken, *taken_elsewhere})
    if params.early_stopping_rounds is not None and not eval_sets:
        raise ValueError("early_stopping_rounds needs an eval_set")
    if named and not eval_sets:
        if isinstance(data, SpreadDataset):
            raise ValueError("across processes, metrics need an eval_set")
        eval_sets = {TRAIN: data}
    return Job(objective, params, data, eval_sets, named, watched, init_model, dtype)
