"""`train`: from a loss and arrays to a model."""

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxboost.data.dataset import Dataset
from jaxboost.data.processes import SpreadDataset, from_every_process
from jaxboost.model.model import Model
from jaxboost.native.thread_pool import limit_threads
from jaxboost.objectives.objective import Objective, RowFunction
from jaxboost.training import interrupts
from jaxboost.training.checkpoints import Checkpoints
from jaxboost.training.fit import Fit
from jaxboost.training.inputs import ROW_DATA, training_set
from jaxboost.training.job import Job, checked_params, make_job, objective_for
from jaxboost.training.keywords import TrainParams
from jaxboost.training.monitor import Callback, ProgressBar, as_callbacks
from jaxboost.training.prepare import prepare
from jaxboost.training.reference import add_parameters_to_help
from jaxboost.training.sharding import spans_processes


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
    n_jobs: int | None = None,
    **params: Unpack[TrainParams],
) -> Model:
    """Fit boosted trees that minimise a loss.

    Args:
        objective: `loss(pred, y)` for one row, an `Objective`, or a name such as "binary:logistic".
        X: Features, or a `Dataset`.
        y: Labels. This and the next four arguments are as for `Dataset`.
        sample_weight: A weight per row.
        extras: Further arrays with one entry per row, for the loss's keyword arguments.
        group: An id per row, for a loss or metric that takes groups.
        base_margin: An offset per row and output.
        eval_set: A pair `(X, y)`, a triple `(X, y, sample_weight)`, a `Dataset`, or a dict or list
            of them. Early stopping watches the last.
        metrics: Scores to keep besides the loss: a name, a function or a `Metric`, or a list or
            dict of them. With no `eval_set` they are taken on the training data.
        callbacks: Functions that get a `Progress` after each round, and return True to stop.
        verbose: Whether to show a progress bar. By default a terminal or notebook gets one.
        init_model: A model to add `n_estimators` more rounds to, after its best round if it was
            stopped early. It is left unchanged.
        checkpoint: A file to save to as the fit goes, and to resume from if it is there.
        checkpoint_seconds: The least time between saves.
        mesh: Devices to spread the rows over. If they belong to several processes, each passes
            its own rows.
        n_jobs: The most threads to use; by default `OMP_NUM_THREADS`, or one for each core.
        **params: `n_estimators`, `learning_rate`, `max_depth`, `update` and the others
            below. None stands for the default.

    Raises:
        FloatingPointError: If a loss or a derivative is not finite.
        ValueError: If the default update cannot move the loss; it says why.
        KeyboardInterrupt: On Ctrl-C, after saving any checkpoint. Its attribute `model` holds the
            rounds that are done, or None if the fit had not begun.
    """
    parsed = checked_params(params)
    listed_callbacks = as_callbacks(callbacks)
    row_data = dict(zip(ROW_DATA, (sample_weight, extras, group, base_margin), strict=True))
    if not checkpoint_seconds >= 0:
        raise ValueError(f"checkpoint_seconds must be at least 0, not {checkpoint_seconds}")
    if verbose is None and params.get("verbosity") == 0:
        verbose = False
    is_spread = spans_processes(mesh)
    with limit_threads(n_jobs), interrupts.with_model_attribute():
        read = functools.partial(training_set, X, y, {**params, **row_data})
        data = SpreadDataset(read) if is_spread else read()
        resolved = objective_for(objective, params, data)

        def job_on(data: Dataset) -> Job:
            return make_job(resolved, parsed, data, eval_set, metrics, init_model)

        saver = None
        if checkpoint is not None:
            saver = Checkpoints(checkpoint, checkpoint_seconds, is_spread)
        job = saver.job_for(job_on, data) if saver else job_on(data)
        with jax.enable_x64(job.dtype == np.float64):
            fit = Fit(prepare(job, mesh), parsed, listed_callbacks)
            if saver:
                saver.attach(fit)
            _run(fit, saver, ProgressBar(parsed.n_estimators, verbose), is_spread)
    for caution in fit.cautions:
        warnings.warn(caution, RuntimeWarning, stacklevel=2)
    return fit.model()


add_parameters_to_help(train)


def _run(fit: Fit, saver: Checkpoints | None, bar: ProgressBar, is_spread: bool) -> None:
    """Run chunks of rounds to the end. Ctrl-C takes effect between two of them."""
    is_agreed = False  # saving a fit that is spread takes every process
    try:
        with interrupts.deferred() as ctrl_c:
            while not fit.is_over and not is_agreed:
                fit.advance()
                if saver:
                    saver.save_if_due()
                name, scores = list(fit.latest_scores().items())[-1]
                bar.show(fit.n_rounds, {f"{name} {key}": score for key, score in scores.items()})
                is_agreed = any(from_every_process(ctrl_c.is_set)) if is_spread else ctrl_c.is_set()
        if is_agreed or ctrl_c.is_set():
            raise KeyboardInterrupt
    except KeyboardInterrupt as interrupt:
        model = fit.model()
        if not fit.is_over:
            model.contents = model.contents._replace(stop_reason="interrupted")
        interrupts.attach(model, interrupt)
        if saver and (is_agreed or (not is_spread and _is_between_chunks(fit))):
            saver.save()
        raise
    finally:
        bar.close()


def _is_between_chunks(fit: Fit) -> bool:
    """Tell whether the state on the device is that after the rounds which the fit has taken in."""
    state = fit.carry.state
    if state.round.is_deleted():  # the chunk that is running has consumed it
        return False
    return int(state.round) == fit.next_round
