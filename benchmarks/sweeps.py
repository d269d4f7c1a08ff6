"""One grid, cross-validated by `jb.sweep` and by XGBoost on the same rows."""

import functools
import itertools
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.cases import Case
from experiments import datasets

GRID = {
    "learning_rate": [0.03, 0.1],
    "max_depth": [3, 4, 6, 8],
    "min_child_weight": [1, 10],
    "subsample": [0.7, 1.0],
}
SETTINGS = [dict(zip(GRID, own, strict=True)) for own in itertools.product(*GRID.values())]
ROUNDS, PATIENCE, FOLDS = 2000, 50, 5
XGBOOST_WAYS = ("loop", "processes", "threads")

_OBJECTIVES = {
    "spambase": ("binary:logistic", "logloss"),
    "california": ("reg:squarederror", "rmse"),
}


@functools.cache
def _problem(name: str) -> tuple[np.ndarray, np.ndarray, list[tuple[np.ndarray, ...]]]:
    X, y = datasets.labelled(name)
    order = np.random.default_rng(0).permutation(len(y))
    splits = []
    for test in np.array_split(order, FOLDS):
        others = order[~np.isin(order, test)]
        validation, train = np.split(others, [len(others) // 5])
        splits.append((np.sort(train), np.sort(validation), np.sort(test)))
    return X, y / 1e5 if name == "california" else y, splits


@functools.cache
def _matrices(name: str, fold: int) -> tuple[Any, Any]:
    import xgboost as xgb

    X, y, splits = _problem(name)
    train, validation, _ = splits[fold]
    binned = xgb.QuantileDMatrix(X[train], y[train])
    return binned, xgb.QuantileDMatrix(X[validation], y[validation], ref=binned)


def _xgboost_member(name: str, threads: int, member: tuple[int, dict]) -> tuple[float, int]:
    import xgboost as xgb

    from benchmarks.libraries import log_loss

    (X, y, splits), (fold, setting) = _problem(name), member
    (train, validation), test = _matrices(name, fold), splits[fold][2]
    params = {"objective": _OBJECTIVES[name][0], "nthread": threads, **setting}
    watching = {"evals": [(validation, "validation")], "early_stopping_rounds": PATIENCE}
    booster = xgb.train(params, train, ROUNDS, **watching, verbose_eval=False)
    found = booster.inplace_predict(X[test], iteration_range=(0, booster.best_iteration + 1))
    is_binary = _OBJECTIVES[name][1] == "logloss"
    score = log_loss(found, y[test]) if is_binary else np.sqrt(np.mean((found - y[test]) ** 2))
    return float(score), booster.num_boosted_rounds()


def _xgboost(name: str, way: str) -> tuple[float, int]:
    members, cores = list(itertools.product(range(FOLDS), SETTINGS)), os.cpu_count() or 1
    fit = functools.partial(_xgboost_member, name, cores if way == "loop" else 1)
    if way == "processes":
        pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"))
    else:
        pool = ThreadPoolExecutor(1 if way == "loop" else cores)
    with pool:
        scores, rounds = np.transpose(list(pool.map(fit, members)))
    return scores.reshape(FOLDS, -1).mean(axis=0).min(), rounds.sum()


def _jaxboost(name: str, update: str) -> tuple[float, int]:
    import jaxboost as jb

    (X, y, splits), (objective, metric) = _problem(name), _OBJECTIVES[name]
    stopping = {"n_estimators": ROUNDS, "early_stopping_rounds": PATIENCE, "update": update}
    found = jb.sweep(objective, X, y, grid=GRID, cv=splits, metric=metric, **stopping)
    return found.best_score, found.table["rounds_run"].sum()


def run(case: Case, way: str) -> dict[str, float]:
    """From arrays to the best mean test score, in a process that has compiled nothing."""
    is_peer = way in XGBOOST_WAYS
    _problem(case.name)
    __import__("xgboost" if is_peer else "jaxboost")
    began = time.perf_counter()
    score, rounds = (_xgboost if is_peer else _jaxboost)(case.name, way)
    return {"seconds": time.perf_counter() - began, "score": float(score), "rounds": int(rounds)}
