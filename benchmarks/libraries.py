"""The same job in each library: from raw arrays to a function that predicts probabilities.

Each imports its library only when called, so that no process holds two.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cases import Case, Split

Predictor = Callable[[np.ndarray], np.ndarray]

RATE = 0.1


def objective_for(n_classes: int) -> Any:
    """Log loss as a user would write it, or the library's softmax."""
    import jax
    import jax.numpy as jnp

    import jaxboost as jb

    if n_classes > 2:
        return jb.objectives.softmax(n_classes)
    return jb.Objective(
        lambda pred, y: jnp.logaddexp(0, pred) - y * pred, inverse_link=jax.nn.sigmoid
    )


def jaxboost(case: Case, data: Split) -> Predictor:
    import jaxboost as jb

    objective = objective_for(data.n_classes)
    return jb.train(
        objective,
        data.X,
        data.y,
        n_estimators=case.rounds,
        max_depth=case.depth,
        learning_rate=RATE,
        verbose=False,
    ).predict


def xgboost(case: Case, data: Split) -> Predictor:
    import xgboost as xgb

    params = {
        "tree_method": "hist",
        "eta": RATE,
        "max_depth": case.depth,
        "objective": "binary:logistic",
    }
    if data.n_classes > 2:
        params |= {"objective": "multi:softprob", "num_class": data.n_classes}
    return xgb.train(
        params, xgb.QuantileDMatrix(data.X, data.y, enable_categorical=True), case.rounds
    ).inplace_predict


def lightgbm(case: Case, data: Split) -> Predictor:
    import lightgbm as lgb

    params = {
        "objective": "binary",
        "learning_rate": RATE,
        "max_depth": case.depth,
        "num_leaves": 2**case.depth,
        "lambda_l2": 1,
        "min_data_in_leaf": 1,
        "min_sum_hessian_in_leaf": 1,
        "verbose": -1,
    }
    if data.n_classes > 2:
        params |= {"objective": "multiclass", "num_class": data.n_classes}
    return lgb.train(params, lgb.Dataset(data.X, data.y), case.rounds).predict


def log_loss(probabilities: np.ndarray, y: np.ndarray) -> float:
    if probabilities.ndim == 1:
        probabilities = np.column_stack([1 - probabilities, probabilities])
    return float(-np.log(np.maximum(probabilities[np.arange(len(y)), y.astype(int)], 1e-15)).mean())
