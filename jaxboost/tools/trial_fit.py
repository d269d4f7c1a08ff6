"""A short fit with the labels for features, which shows what `train` will do with a loss."""

from collections.abc import Iterator

import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.data.targets import Targets
from jaxboost.objectives.objective import Objective
from jaxboost.tools.report import ERROR, NOTE, WARNING, Finding
from jaxboost.training.fit import Fit
from jaxboost.training.job import checked_params, make_job
from jaxboost.training.prepare import prepare
from jaxboost.training.stalls import StalledFit

_PARAMS = {"n_estimators": 30, "max_depth": 4}
_MAX_FEATURES = 8
_MIN_NEWTON_SHARE = 0.1  # of what "auto" gains


def _with_labels_as_features(data: Targets) -> Dataset:
    """Add the best features that there could be, so that only the loss can be at fault."""
    columns = [column.reshape(len(data), -1) for column in (data.y, *data.extras.values())]
    features = np.hstack(columns)[:, :_MAX_FEATURES].astype(np.float64)
    return Dataset(np.where(np.isfinite(features), features, np.nan), **data.columns())


def _finished_fit(objective: Objective, data: Dataset, update: str) -> Fit:
    params = checked_params(_PARAMS | {"update": update})
    fit = Fit(prepare(make_job(objective, params, data)), params)
    while not fit.is_over:
        fit.advance()
    return fit


def _fall_of_loss(fit: Fit) -> float:
    """Measure how far the training loss fell, from the first round to the last."""
    losses = fit.model().history["train"]["loss"]
    return float(losses[0] - losses[-1])


def _what_newton_does(objective: Objective, data: Dataset, auto: Fit) -> str:
    """Repeat the fit with `update="newton"`, and say how that compares with the default."""
    try:
        fall = _fall_of_loss(_finished_fit(objective, data, "newton"))
    except FloatingPointError:
        return "diverged"
    return "stalled" if fall < _MIN_NEWTON_SHARE * _fall_of_loss(auto) else "trained too"


def trial_findings(objective: Objective, targets: Targets, is_nonsmooth: bool) -> Iterator[Finding]:
    """Run the trial fit and report on it. For float64, call this inside `jax.enable_x64`."""
    data = _with_labels_as_features(targets)
    try:
        fit = _finished_fit(objective, data, "auto")
    except StalledFit as error:
        yield Finding(ERROR, error.kind, str(error))
        return
    except FloatingPointError as error:
        yield Finding(ERROR, "not finite", str(error))
        return
    yield from (Finding(WARNING, "stalls", caution) for caution in fit.cautions)
    if np.any(fit.model().history["update"].get("unchecked", 0)):
        message = (
            "the loss does not fall where its gradient says that it will. update='auto' follows "
            "the gradient, without checking its steps against the loss."
        )
        yield Finding(NOTE, "unchecked", message)
    if is_nonsmooth:
        message = (
            "most of the gradient lies where the curvature says little about a useful step. "
            "update='auto' does not rely on it. In a trial fit, 'newton' "
            f"{_what_newton_does(objective, data, fit)}."
        )
        yield Finding(NOTE, "rough", message)
