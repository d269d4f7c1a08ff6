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


def jaxboost(case: Case, data: Split, **more: Any) -> Predictor:
    import jaxboost as jb

    params = {"n_estimators": case.rounds, "learning_rate": RATE, "verbose": False}
    params |= {} if more.get("booster") == "gblinear" else {"max_depth": case.depth}
    return jb.train(objective_for(data.n_classes), data.X, data.y, **params | more).predict


def xgboost(case: Case, data: Split, **more: Any) -> Predictor:
    import xgboost as xgb

    params = {
        "tree_method": "hist",
        "learning_rate": RATE,
        "max_depth": case.depth,
        "objective": "binary:logistic",
    }
    if data.n_classes > 2:
        params |= {"objective": "multi:softprob", "num_class": data.n_classes}
    params |= more
    if params.get("booster") == "gblinear":
        del params["tree_method"], params["max_depth"]
        linear = xgb.train(params, xgb.DMatrix(data.X, data.y), case.rounds)
        return lambda X: linear.predict(xgb.DMatrix(X))
    matrix = xgb.QuantileDMatrix if params["tree_method"] == "hist" else xgb.DMatrix
    return xgb.train(
        params, matrix(data.X, data.y, enable_categorical=True), case.rounds
    ).inplace_predict


def lightgbm(case: Case, data: Split, **more: Any) -> Predictor:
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
    return lgb.train(params | more, lgb.Dataset(data.X, data.y), case.rounds).predict


def log_loss(probabilities: np.ndarray, y: np.ndarray) -> float:
    if probabilities.ndim == 1:
        probabilities = np.column_stack([1 - probabilities, probabilities])
    return float(-np.log(np.maximum(probabilities[np.arange(len(y)), y.astype(int)], 1e-15)).mean())
