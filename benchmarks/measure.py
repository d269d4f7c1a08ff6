"""Single measurements. `in_own_process` runs one in a new interpreter."""

import ctypes
import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from benchmarks import libraries
from benchmarks.cases import Case, load

Figures = dict[str, float]

_LONG_FIT = 8  # seconds, after which a peer, which compiles nothing, gains nothing by warming up


def in_own_process(
    measure: Callable[..., Figures],
    case: Case,
    *arguments: Any,
    env: Mapping[str, str] | None = None,
) -> Figures:
    call = [sys.modules[measure.__module__].__spec__.name, measure.__name__, case, *arguments]
    command = [sys.executable, "-m", __name__, json.dumps(call)]
    # No measurement may find programs that an earlier one compiled.
    with tempfile.TemporaryDirectory() as cache:
        variables = {**os.environ, "JAXBOOST_CACHE_DIR": cache, **(env or {})}
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=variables)
    return json.loads(done.stdout.splitlines()[-1])


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def warm_seconds(job: Callable[[], Any], budget: float = 1.0) -> float:
    """The median of as many runs as begin within the budget."""
    seconds = [timed(job)[0]]
    while sum(seconds) < budget and len(seconds) < 1000:
        seconds.append(timed(job)[0])
    return median(seconds)


def resident_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def with_peak(job: Callable[[], Any]) -> tuple[int, Any]:
    """How far a job raises the resident size, and its result. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, result = resident_bytes("VmRSS"), job()
    return resident_bytes("VmHWM") - before, result


def fit_and_predict(case: Case, library: str) -> Figures:
    """The first fit compiles, and sets the peak. Prediction is of the training rows."""
    data, is_ours = load(case), library == "jaxboost"
    importlib.import_module("sklearn.ensemble" if library == "sklearn" else library)
    if case.job == "estimator":
        importlib.import_module("sklearn.base")
    typed = (lambda X, like=None: X) if is_ours else libraries.typed

    def fit(**more: Any) -> libraries.Predictor:
        return getattr(libraries, library)(case, data._replace(X=typed(data.X)), **more)

    peak, (first, predict) = with_peak(lambda: timed(fit))
    found = {"first": first, "fit": first, "peak": peak}
    if is_ours:
        n_edits = 1 if first > _LONG_FIT else 3
        edits = [functools.partial(fit, n_edits=count + 1) for count in range(n_edits)]
        found["new loss"] = median(timed(edited)[0] for edited in edits)
    if is_ours or first < _LONG_FIT:
        found["fit"] = warm_seconds(fit)
    if is_ours:
        with mock.patch.dict(os.environ, JAXBOOST_COMPILE="whole"):
            fit()
            found["linked"] = warm_seconds(fit)
    X = typed(data.X)
    found["loss"] = libraries.held_out_loss(predict(typed(data.X_test, X)), data)
    if library in ("jaxboost", "xgboost"):
        predict(X)
        found["predict"] = warm_seconds(lambda: predict(X), 0.3)
    return found


def warm_peak(case: Case) -> Figures:
    data = load(case)
    libraries.jaxboost(case, data)
    peak = with_peak(lambda: libraries.jaxboost(case, data))[0]
    return {"peak": peak, "fit": warm_seconds(lambda: libraries.jaxboost(case, data))}


def edit_and_run(case: Case, n_losses: int) -> Figures:
    """The waits of a user who fits one loss after another, and then on more rows."""
    data = load(case)
    importing, jb = timed(lambda: importlib.import_module("jaxboost"))
    jnp, seconds, resident = importlib.import_module("jax.numpy"), [], []

    def fit(index: int, n_rows: int = len(data.y)) -> None:
        def loss(pred: Any, y: Any) -> Any:
            # A power is part of the program, where a factor would be only a number in it.
            return jnp.logaddexp(0, pred) - y * pred + 1e-5 * jnp.tanh(pred) ** (2 + index)

        jb.train(loss, data.X[:n_rows], data.y[:n_rows], verbose=False)

    for index in range(1 + n_losses):
        seconds.append(timed(functools.partial(fit, index))[0])
        resident.append(resident_bytes("VmRSS"))
    return {
        "import": importing,
        "first": seconds[0],
        "edited": median(seconds[1:]),
        "tenth fewer": timed(lambda: fit(n_losses, len(data.y) * 9 // 10))[0],
        "half": timed(lambda: fit(n_losses, len(data.y) // 2))[0],
    } | {f"resident {own}": resident[own] for own in range(0, 1 + n_losses, 50)}


def time_to_loss(case: Case, params: dict[str, Any], goal: float) -> Figures:
    """The warm time of the fewest rounds whose test loss is at most `goal`, or else of the best."""
    import jaxboost as jb

    data = load(case)
    objective, params = (
        libraries.objective_for(data.n_classes),
        {"max_depth": case.depth, "verbose": False, **params},
    )

    def has_arrived(progress: jb.Progress) -> bool:
        return progress.scores["validation"]["loss"] <= goal

    watching = {
        "eval_set": (data.X_test, data.y_test),
        "callbacks": has_arrived,
        "early_stopping_rounds": 50,
    }
    curve = jb.train(
        objective, data.X, data.y, n_estimators=case.rounds, **watching, **params
    ).history["validation"]["loss"]
    rounds = int(curve.argmin()) + 1
    jb.train(objective, data.X, data.y, n_estimators=1, **params)
    seconds, _ = timed(lambda: jb.train(objective, data.X, data.y, n_estimators=rounds, **params))
    return {"rounds": rounds, "loss": curve.min(), "fit": seconds}


if __name__ == "__main__":
    module, name, fields, *rest = json.loads(sys.argv[1])
    print(json.dumps(getattr(importlib.import_module(module), name)(Case(*fields), *rest)))
