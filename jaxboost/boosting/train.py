"""`train`: from a loss and arrays to a model."""

import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxboost.boosting import inputs
from jaxboost.boosting.fit import Batch, Fit
from jaxboost.boosting.inputs import DATASET_OPTIONS, TRAIN
from jaxboost.boosting.metrics import LOSS, resolve_metrics
from jaxboost.boosting.monitor import (
    Callback,
    EarlyStopping,
    Progress,
    ProgressBar,
    as_callbacks,
    should_stop,
)
from jaxboost.boosting.params import Params, parse_params
from jaxboost.data.dataset import Dataset
from jaxboost.model.model import Model
from jaxboost.objectives.bound import precision_for
from jaxboost.objectives.names import OBJECTIVE_OPTIONS, resolve_objective
from jaxboost.objectives.objective import GROUP, PARAMS, Objective, RowFunction
from jaxboost.objectives.screening import check_keywords

_NAMED_ARGUMENTS = (
    "sample_weight",
    "extras",
    "group",
    "base_margin",
    "eval_set",
    "metrics",
    "callbacks",
    "verbose",
    "init_model",
)
_SECONDS_PER_CHUNK = 0.3  # Ctrl-C and the progress bar wait for the end of a chunk
_FIRST_CHUNK_WORK = 3e8  # rows x features x outputs x levels; about that long on a CPU


def train(
    objective: Objective | RowFunction | str,
    X: ArrayLike | Dataset,
    y: ArrayLike | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    extras: Mapping[str, ArrayLike] | None = None,
    group: Any = None,
    base_margin: ArrayLike | None = None,
    eval_set: Any = None,
    metrics: Any = None,
    callbacks: Callback | Sequence[Callback] | None = None,
    verbose: bool | None = None,
    init_model: Model | None = None,
    **params: Any,
) -> Model:
    """Fit boosted trees that minimise a loss.

    Ctrl-C ends the fit early, with a warning, and returns the rounds that are done.

    Args:
        objective: `loss(pred, y)` for one row, an `Objective`, or a name such as "binary:logistic".
        X: Features, or a `Dataset`.
        y: Labels. This and the next four arguments are as for `Dataset`.
        sample_weight: A weight per row.
        extras: Further arrays with one entry per row, for the loss's keyword arguments.
        group: An id per row, for a loss or metric that takes groups.
        base_margin: An offset per row and output.
        eval_set: A pair `(X, y)`, a `Dataset`, or a dict or list of them. Early stopping watches
            the last.
        metrics: Scores to keep besides the loss: a name, a function or a `Metric`, or a list or
            dict of them. With no `eval_set` they are taken on the training data.
        callbacks: Functions that get a `Progress` after each round, and return True to stop.
        verbose: Whether to show a progress bar. By default a terminal or notebook gets one.
        init_model: A model to add `n_estimators` more rounds to. It is left unchanged.
        **params: `n_estimators`, `learning_rate`, `max_depth`, `update` and the others in
            `docs/training.md`.

    Raises:
        FloatingPointError: If a loss or a derivative is not finite.
    """
    parsed = parse_params(params, (*OBJECTIVE_OPTIONS, *DATASET_OPTIONS, *_NAMED_ARGUMENTS))
    row_data = {
        "sample_weight": sample_weight,
        "extras": extras,
        "group": group,
        "base_margin": base_margin,
    }
    data = inputs.training_set(
        X, y, row_data | {name: params.get(name) for name in DATASET_OPTIONS}
    )
    if init_model is not None:
        if not isinstance(init_model, Model):
            raise TypeError(
                f"init_model must be a Model, such as jb.load(path) gives, not {init_model!r}"
            )
        known = init_model.contents
        data = data.like(known.n_features, known.feature_names, known.missing)
    objective = resolve_objective(
        objective, {name: params.get(name) for name in OBJECTIVE_OPTIONS}, data.y
    )
    eval_sets = inputs.evaluation_sets(eval_set, data)
    objective = inputs.suited_to_update(objective, parsed, params.get("curvature"))
    metrics = objective.metrics if metrics is None and eval_sets else metrics
    named_metrics, watched = resolve_metrics(metrics, parsed.early_stopping_metric)
    offered = [*data.extras, *(objective.hyper or {}), PARAMS, GROUP]
    check_keywords(
        objective,
        data,
        [name for metric in named_metrics.values() for name in metric.names_taken(offered)],
    )
    listed_callbacks, stopping = as_callbacks(callbacks), None
    if parsed.early_stopping_rounds is not None:
        if not eval_sets:
            raise ValueError("early_stopping_rounds needs an eval_set")
        maximize = watched != LOSS and bool(named_metrics[watched].maximize)
        stopping = EarlyStopping(
            list(eval_sets)[-1], watched, maximize, parsed.early_stopping_rounds
        )
    if named_metrics and not eval_sets:
        eval_sets = {TRAIN: data}

    dtype = precision_for(data)
    if init_model is not None:
        dtype = np.result_type(dtype, init_model.intercept)
    with jax.enable_x64(dtype == np.float64):
        fit = Fit(objective, parsed, data, eval_sets, named_metrics, init_model, dtype)
        return _run(
            fit, parsed, stopping, listed_callbacks, ProgressBar(parsed.n_estimators, verbose)
        )


def _run(
    fit: Fit,
    params: Params,
    stopping: EarlyStopping | None,
    callbacks: list[Callback],
    bar: ProgressBar,
) -> Model:
    batches: list[Batch] = []
    first_round = fit.first.n_rounds
    done, reason = 0, "completed"
    affordable = _FIRST_CHUNK_WORK / (fit.data.X.size * len(fit.first.intercept) * params.max_depth)
    try:
        while done < params.n_estimators and reason == "completed":
            # No round is run that early stopping or a callback could have prevented.
            certain = 1 if callbacks else stopping.rounds_left if stopping else params.n_estimators
            began = time.perf_counter()
            batches.append(
                fit.run(min(params.n_estimators - done, certain, max(int(affordable), 1)))
            )
            scores = batches[-1].scores()
            affordable = _SECONDS_PER_CHUNK * len(scores) / (time.perf_counter() - began)
            for own in scores:
                progress, done = Progress(first_round + done, own), done + 1
                if stopping:
                    stopping.observe(progress)
                    reason = reason if stopping.rounds_left else "early_stopping"
                if should_stop(callbacks, progress):
                    reason = "callback"
            bar.advance(len(scores), scores[-1])
    except KeyboardInterrupt:
        if not batches:
            raise
        reason = "interrupted"
    finally:
        bar.close()
    model = fit.model(batches, stopping.best_round if stopping else None, reason)
    if reason == "interrupted":
        warnings.warn(
            f"training was interrupted; returning the {model.n_rounds} rounds that are done",
            stacklevel=3,
        )
    return model
