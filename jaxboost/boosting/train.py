"""`train`: from a loss and arrays to a model."""

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxboost.boosting.checkpoints import Checkpoints
from jaxboost.boosting.fit import Fit
from jaxboost.boosting.inputs import ROW_DATA, training_set
from jaxboost.boosting.job import checked_params, make_job, objective_for
from jaxboost.boosting.monitor import Callback, ProgressBar, as_callbacks
from jaxboost.boosting.setup import set_up
from jaxboost.boosting.sharding import spans_processes
from jaxboost.data.dataset import Dataset
from jaxboost.data.processes import SpreadDataset
from jaxboost.model.model import Model
from jaxboost.objectives.objective import Objective, RowFunction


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
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60,
    mesh: jax.sharding.Mesh | None = None,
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
        checkpoint: A file to save to as the fit goes, and to resume from if it is there.
        checkpoint_seconds: The least time between saves.
        mesh: Devices to spread the rows over. If they belong to several processes, each passes
            its own rows.
        **params: `n_estimators`, `learning_rate`, `max_depth`, `update` and the others in
            `docs/training.md`.

    Raises:
        FloatingPointError: If a loss or a derivative is not finite.
    """
    parsed, listed_callbacks = checked_params(params), as_callbacks(callbacks)
    row_data = dict(zip(ROW_DATA, (sample_weight, extras, group, base_margin), strict=True))
    if not checkpoint_seconds >= 0:
        raise ValueError(f"checkpoint_seconds must be at least 0, not {checkpoint_seconds}")
    read, is_spread = (
        functools.partial(training_set, X, y, params | row_data),
        spans_processes(mesh),
    )
    data = SpreadDataset(read) if is_spread else read()
    job = make_job(
        objective_for(objective, params, data), parsed, data, eval_set, metrics, init_model
    )
    with jax.enable_x64(job.dtype == np.float64):
        fit = Fit(set_up(job, mesh), parsed, listed_callbacks)
        saver = (
            None
            if checkpoint is None
            else Checkpoints(fit, checkpoint, checkpoint_seconds, is_spread)
        )
        _run(fit, saver, ProgressBar(parsed.n_estimators, verbose))
    model = fit.model()
    if model.stop_reason == "interrupted":
        message = f"training was interrupted; returning the {model.n_rounds} rounds that are done"
        warnings.warn(message, stacklevel=2)
    return model


def _run(fit: Fit, saver: Checkpoints | None, bar: ProgressBar) -> None:
    try:
        while not fit.is_over:
            fit.advance()
            if saver:
                saver.save_if_due()
            name, scores = list(fit.latest_scores().items())[-1]
            bar.show(fit.n_rounds, {f"{name} {key}": score for key, score in scores.items()})
    except KeyboardInterrupt:
        if not fit.n_rounds:
            raise
        fit.stop_reason = "interrupted"
    finally:
        bar.close()
