"""Single measurements. `in_own_process` runs one in a new interpreter."""

import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import libraries
from benchmarks.cases import Case, load

Figures = dict[str, float]

_PREDICTIONS = 5


def in_own_process(
    measure: Callable[..., Figures],
    case: Case,
    *arguments: Any,
    env: Mapping[str, str] | None = None,
) -> Figures:
    call = [sys.modules[measure.__module__].__spec__.name, measure.__name__, case, *arguments]
    command = [sys.executable, "-m", __name__, json.dumps(call)]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, check=True, env={**os.environ, **(env or {})}
    )
    return json.loads(done.stdout.splitlines()[-1])


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def fit_and_predict(case: Case, library: str) -> Figures:
    """Warm times, after a first fit that also compiles. Prediction is of the training rows."""
    data, fit = load(case), getattr(libraries, library)
    importlib.import_module(library)
    first, predict = timed(lambda: fit(case, data))
    seconds = median(timed(lambda: fit(case, data))[0] for _ in range(case.repeats))
    loss = libraries.log_loss(predict(data.X_test), data.y_test)
    predict(data.X)
    predicting = median(timed(lambda: predict(data.X))[0] for _ in range(_PREDICTIONS))
    return {"first": first, "fit": seconds, "loss": loss, "predict": predicting}


def first_model(case: Case) -> Figures:
    data = load(case)
    importing, _ = timed(lambda: importlib.import_module("jaxboost"))
    return {"import": importing, "first": timed(lambda: libraries.jaxboost(case, data))[0]}


def resident_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_memory(case: Case, library: str) -> Figures:
    """How far a first fit, compilation included, raises the resident size. Linux only."""
    data = load(case)
    importlib.import_module(library)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of making the data
    before = resident_bytes("VmRSS")
    seconds, _ = timed(lambda: getattr(libraries, library)(case, data))
    return {
        "input": data.X.nbytes + data.y.nbytes,
        "extra": resident_bytes("VmHWM") - before,
        "first": seconds,
    }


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
