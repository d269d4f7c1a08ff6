"""The same job in each library: from a raw table to a function that predicts.

Each imports its library only when called, so that no process holds two.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cases import Case, Split

Predictor = Callable[[Any], np.ndarray]

RATE, SAMPLED = 0.1, 0.5
PEERS = ("xgboost", "lightgbm", "sklearn", "catboost")


def can_do(library: str, case: Case) -> bool:
    """CatBoost grows other kinds of model for categories and for several classes."""
    kind = case.name.partition(", ")[2]
    if library == "sklearn":
        return kind not in ("one-hot", "scattered") and case.job not in ("sampling", "AUC")
    is_multiclass = case.name in ("optdigits", "satimage", "letter")
    return library != "catboost" or not (
        is_multiclass or kind in ("categories", "pandas", "Polars")
    )


def typed(X: Any, like: Any = None) -> Any:
    """The peers need text to be declared categorical, and LightGBM a pandas frame."""
    if not hasattr(X, "columns"):
        return X
    if not hasattr(X, "astype"):
        import polars as pl

        X = X.with_columns(pl.col(pl.String).cast(pl.Categorical)).to_pandas()
    texts = X.select_dtypes(exclude=["number"] if like is not None else ["number", "category"])
    if like is None:
        return X.astype(dict.fromkeys(texts, "category")) if texts.shape[1] else X
    return X.assign(
        **{
            own: X[own].astype("category").cat.set_categories(like[own].cat.categories)
            for own in texts
        }
    )


def objective_for(n_classes: int) -> Any:
    """Squared error or log loss as a user would write them, or the library's softmax."""
    import jax
    import jax.numpy as jnp

    import jaxboost as jb

    if n_classes > 2:
        return jb.objectives.softmax(n_classes)
    if n_classes == 0:
        return jb.Objective(lambda pred, y: (pred - y) ** 2 / 2)
    return jb.Objective(
        lambda pred, y: jnp.logaddexp(0, pred) - y * pred, inverse_link=jax.nn.sigmoid
    )


def edited(objective: Any, n_edits: int) -> Any:
    """The same loss, written so that it is a program never seen before."""

    def loss(pred: Any, y: Any) -> Any:
        value = objective.loss(pred, y)
        for _ in range(n_edits):
            value = 1.0 * value
        return value

    return dataclasses.replace(objective, loss=loss) if n_edits else objective


def _sampling(case: Case) -> dict[str, float]:
    return (
        dict.fromkeys(("subsample", "colsample_bytree"), SAMPLED) if case.job == "sampling" else {}
    )


def jaxboost(case: Case, data: Split, n_edits: int = 0, **more: Any) -> Predictor:
    import jaxboost as jb

    params = {"n_estimators": case.rounds, "learning_rate": RATE, "verbose": False}
    params |= _sampling(case) | (
        {} if more.get("booster") == "gblinear" else {"max_depth": case.depth}
    )
    objective = edited(objective_for(data.n_classes), n_edits)
    if case.job == "estimator":
        return (
            jb.JaxBoostClassifier(objective if n_edits else None, **params)
            .fit(data.X, data.y)
            .predict_proba
        )
    if case.job == "AUC":
        params |= {"eval_set": (data.X_test, data.y_test), "metrics": "auc"}
    return jb.train(objective, data.X, data.y, **params | more).predict


def xgboost(case: Case, data: Split, **more: Any) -> Predictor:
    import xgboost as xgb

    params = {"tree_method": "hist", "learning_rate": RATE, "max_depth": case.depth}
    if case.job == "estimator":
        return (
            xgb.XGBClassifier(n_estimators=case.rounds, **params).fit(data.X, data.y).predict_proba
        )
    params["objective"] = "binary:logistic" if data.n_classes else "reg:squarederror"
    if data.n_classes > 2:
        params |= {"objective": "multi:softprob", "num_class": data.n_classes}
    params |= _sampling(case) | more
    if params.get("booster") == "gblinear":
        del params["tree_method"], params["max_depth"]
        linear = xgb.train(params, xgb.DMatrix(data.X, data.y), case.rounds)
        return lambda X: linear.predict(xgb.DMatrix(X))
    matrix = xgb.QuantileDMatrix if params["tree_method"] == "hist" else xgb.DMatrix
    binned, watched = matrix(data.X, data.y, enable_categorical=True), []
    if case.job == "AUC":
        params["eval_metric"] = "auc"
        watched = [(matrix(data.X_test, data.y_test, ref=binned), "test")]
    return xgb.train(params, binned, case.rounds, evals=watched, verbose_eval=False).inplace_predict


def lightgbm(case: Case, data: Split, **more: Any) -> Predictor:
    import lightgbm as lgb

    params = {
        "learning_rate": RATE,
        "max_depth": case.depth,
        "num_leaves": 2**case.depth,
        "reg_lambda": 1,
        "min_child_samples": 1,
        "min_child_weight": 1,
        "verbose": -1,
    }
    if case.job == "estimator":
        return (
            lgb.LGBMClassifier(n_estimators=case.rounds, **params).fit(data.X, data.y).predict_proba
        )
    params["objective"] = "binary" if data.n_classes else "regression"
    if data.n_classes > 2:
        params |= {"objective": "multiclass", "num_class": data.n_classes}
    if case.job == "sampling":
        params |= _sampling(case) | {"subsample_freq": 1}
    binned, watched = lgb.Dataset(data.X, data.y), []
    if case.job == "AUC":
        params["metric"], watched = "auc", [binned.create_valid(data.X_test, data.y_test)]
    scoring = [lgb.record_evaluation({})] * len(watched)
    return lgb.train(params | more, binned, case.rounds, watched, callbacks=scoring).predict


def sklearn(case: Case, data: Split) -> Predictor:
    from sklearn import ensemble

    kind = "Classifier" if data.n_classes else "Regressor"
    model = getattr(ensemble, f"HistGradientBoosting{kind}")(
        learning_rate=RATE,
        max_iter=case.rounds,
        max_depth=case.depth,
        max_leaf_nodes=None,
        min_samples_leaf=1,
        l2_regularization=1,
        early_stopping=False,
    ).fit(data.X, data.y)
    return model.predict_proba if data.n_classes else model.predict


def catboost(case: Case, data: Split) -> Predictor:
    import catboost as cb

    params = {
        "iterations": case.rounds,
        "learning_rate": RATE,
        "depth": case.depth,
        "grow_policy": "Depthwise",
        "l2_leaf_reg": 1,
        "bootstrap_type": "No",
        "random_strength": 0,
        "leaf_estimation_iterations": 1,
        "verbose": False,
        "allow_writing_files": False,
    }
    if case.job == "sampling":
        params |= {"bootstrap_type": "Bernoulli", "subsample": SAMPLED, "rsm": SAMPLED}
    if case.job == "AUC":
        params |= {"eval_metric": "AUC", "use_best_model": False}
    model = (cb.CatBoostClassifier if data.n_classes else cb.CatBoostRegressor)(**params)
    model.fit(data.X, data.y, eval_set=(data.X_test, data.y_test) if case.job == "AUC" else None)
    return model.predict_proba if data.n_classes else model.predict


def log_loss(probabilities: np.ndarray, y: np.ndarray) -> float:
    if probabilities.ndim == 1:
        probabilities = np.column_stack([1 - probabilities, probabilities])
    return float(-np.log(np.maximum(probabilities[np.arange(len(y)), y.astype(int)], 1e-15)).mean())


def held_out_loss(predictions: np.ndarray, data: Split) -> float:
    if data.n_classes:
        return log_loss(predictions, data.y_test)
    return float(np.mean((predictions - data.y_test) ** 2))
