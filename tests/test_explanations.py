"""Explanations and exports, against XGBoost, shap, Treelite and Shapley's definition."""

import itertools
import math

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import treelite
import xgboost as xgb
from scipy import sparse

import jaxboost as jb
from tests.support import classification, regression, sparse_table, squared, table

SMALL = {"n_estimators": 6, "learning_rate": 0.4, "update": "newton"}


def with_shop_numbers():
    frame, y = table(6000, n_shops=600)
    return frame.assign(count=frame["count"].astype("category")), y + 1000


CASES = {
    "deep": (squared, lambda: regression(3000, missing=0.1), {"max_depth": 14, "momentum": 0.5}),
    "binary": ("binary:logistic", lambda: classification(missing=0.1), {}),
    "classes": (jb.objectives.softmax(3), lambda: classification(n_classes=3), {}),
    "vector leaves": (
        jb.objectives.softmax(3),
        lambda: classification(n_classes=3),
        {"multi_strategy": "multi_output_tree"},
    ),
    "two outputs": ("reg:squarederror", lambda: (regression()[0], regression()[0][:, :2]), {}),
    "counts": ("count:poisson", lambda: classification(n_classes=5), {}),
    "categories": (squared, with_shop_numbers, {}),
    "no rounds": ("binary:logistic", classification, {"n_estimators": 0}),
}


@pytest.mark.parametrize("name", CASES)
def test_export_and_contributions(name):
    objective, data, params = CASES[name]
    X, y = data()
    model = jb.train(objective, X, y, **SMALL | params)
    booster, plain = model.to_xgboost(by_code=name == "categories"), model.encode(X)
    if name == "binary":
        X = plain = np.vstack([X, np.repeat(model.forest.threshold[:, None], 4, 1)])
    expected, margins = model.predict(X), model.predict(X, output_margin=True)
    close = {"atol": 1e-5 * np.abs(margins).max(), "rtol": 0}
    np.testing.assert_allclose(booster.inplace_predict(plain), expected, **close)
    for row in range(0, len(X), 37):
        np.testing.assert_allclose(
            booster.inplace_predict(plain[row : row + 1])[0], expected[row], **close
        )
    served = treelite.gtil.predict(
        treelite.frontend.from_xgboost(model.to_xgboost(by_code=True)), plain.astype("f4")
    )
    np.testing.assert_allclose(served.reshape(expected.shape), expected, **close)
    np.testing.assert_allclose(jax.jit(model.as_jax())(plain), expected, **close)

    types = booster.feature_types
    matrix = xgb.DMatrix(plain, feature_names=booster.feature_names, feature_types=types)
    contributions = model.contributions(X)
    np.testing.assert_allclose(contributions, booster.predict(matrix, pred_contribs=True), **close)
    np.testing.assert_allclose(contributions.sum(axis=-1), margins, **close)
    if name not in ("categories", "vector leaves", "no rounds"):
        np.testing.assert_array_equal(model.leaves(X), booster.predict(matrix, pred_leaf=True))
        # The export's covers are the rows' weights, as squared error's are anyway.
        covers = ("cover", "total_cover") if name in ("deep", "two outputs") else ()
        for kind in ("weight", "gain", "total_gain", *covers):
            theirs = booster.get_score(importance_type=kind)
            ours = model.importance(kind)
            np.testing.assert_allclose(
                ours, [theirs.get(f"f{at}", 0) for at in range(4)], rtol=1e-4
            )
    for stop, staged in enumerate(model.staged_predict(X), 1):
        np.testing.assert_allclose(staged, model.predict(X, iteration_range=(0, stop)), **close)


def test_contributions_are_shapley_values():
    X, y = classification()
    model = jb.train("binary:logistic", X, y, **SMALL | {"n_estimators": 2})
    forest, leaves = model.forest.trees(1, 2), model.leaves(X)[:, 1]

    def n_rows(node):
        left = forest.left[node]
        return n_rows(left) + n_rows(left + 1) if left else np.sum(leaves == node)

    def expectation(row, known, node=0):
        left, feature = forest.left[node], forest.feature[node]
        if not left:
            return float(forest.value[node, 0])
        if feature in known:
            return expectation(row, known, left + (row[feature] >= forest.threshold[node]))
        parts = (n_rows(child) * expectation(row, known, child) for child in (left, left + 1))
        return sum(parts) / n_rows(node)

    for row, found in zip(X[:3], model.contributions(X[:3], iteration_range=(1, 2)), strict=True):
        values = np.zeros(4)
        for order in itertools.permutations(range(4)):
            values[list(order)] += np.diff([expectation(row, order[:n]) for n in range(5)])
        np.testing.assert_allclose(found[:-1], values / math.factorial(4), atol=1e-6)


BASE_VALUES = {
    "quantile": (jb.objectives.quantile(0.9), {}),
    "sampled": ("binary:logistic", {"subsample": 0.5, "momentum": 0.5}),
    "weighted classes": (jb.objectives.softmax(3), {"sample_weight": np.arange(500) % 4}),
    "coupled": (jb.objectives.cox(), {"sample_weight": np.arange(500) % 4}),
}


@pytest.mark.parametrize("name", BASE_VALUES)
def test_the_base_value_is_the_mean_prediction(name):
    objective, params = BASE_VALUES[name]
    X, y = classification(n_classes=3 if name == "weighted classes" else 2)
    if name in ("quantile", "coupled"):
        y = np.exp(regression()[1])
    model = jb.train(objective, X, y, n_estimators=20, **params)
    margins = model.predict(X, output_margin=True)
    mean = np.average(margins, axis=0, weights=params.get("sample_weight"))
    np.testing.assert_allclose(model.contributions(X[:1])[0, ..., -1], mean, atol=1e-5)


@pytest.mark.filterwarnings("ignore:::shap")
def test_shap_reads_the_export():
    import shap

    X, y = regression(missing=0.1)
    model = jb.train(jb.objectives.cauchy(), X, y, n_estimators=6, base_margin=y / 2)
    found = shap.TreeExplainer(model.to_xgboost()).shap_values(X)
    np.testing.assert_allclose(found, model.contributions(X, base_margin=y / 2)[:, :-1], atol=1e-5)
    theirs = model.to_xgboost().inplace_predict(X, base_margin=y / 2)
    np.testing.assert_allclose(theirs, model.predict(X, base_margin=y / 2), atol=1e-5)


def test_sparse_rows_are_explained_as_dense_ones():
    X, y = sparse_table(700)
    model = jb.train(squared, X, y, **SMALL)
    np.testing.assert_array_equal(model.contributions(sparse.csr_array(X)), model.contributions(X))


def test_what_cannot_be_exported():
    days = 20240100 + np.arange(500)[:, None] % 8
    model = jb.train(squared, days, days[:, 0] % 2, **SMALL)
    with pytest.raises(ValueError, match="merges training values of 'f0'"):
        model.to_xgboost()
    with pytest.raises(ValueError, match="x64"):
        model.as_jax()
    X, y = regression()
    model = jb.train(squared, X, y, inverse_link=jnp.tanh, **SMALL)
    with pytest.raises(ValueError, match="output_margin"):
        model.to_xgboost()
    margins = model.to_xgboost(output_margin=True).inplace_predict(X)
    np.testing.assert_allclose(np.tanh(margins), model.predict(X), atol=1e-6)
    towns = pd.DataFrame({"town": pd.Categorical(np.where(y > 0, "Zürich", "Genève"))})
    model = jb.train(squared, towns, y, **SMALL)
    with pytest.raises(ValueError, match="by_code"):
        model.to_xgboost()
    theirs = model.to_xgboost(by_code=True).inplace_predict(model.encode(towns))
    np.testing.assert_allclose(theirs, model.predict(towns), atol=1e-6)


def test_crowded_float64_values_can_be_exported():
    rng = np.random.default_rng(0)
    X = 100 + rng.normal(size=(50_000, 2))
    assert len(np.unique(X[:, 0].astype("f4"))) < 48_000
    model = jb.train(squared, X, X.sum(axis=1), **SMALL)
    np.testing.assert_allclose(model.to_xgboost().inplace_predict(X), model.predict(X), rtol=1e-6)


def test_dump_table_and_figures():
    name, odd = "a]\n$b^$", "x, y}"
    frame = pd.DataFrame({name: ["p", odd, "q", None] * 2, "n": [1.5] * 4 + [2.5, np.nan] * 2})
    y = 8 * (frame[name] == odd) + 2 * (frame["n"] != 1.5)
    params = {
        "n_estimators": 1,
        "max_depth": 2,
        "learning_rate": 1,
        "reg_lambda": 0,
        "base_score": 0,
    }
    model = jb.train(
        squared, frame, y, update="newton", eval_set={"_$held^$": (frame, y)}, **params
    )
    assert model.dump().splitlines()[:3] == [
        "tree 0",
        '  0: ["a]\\n$b^$" in {"x, y}"}] yes=1 no=2 missing=2 gain=96 cover=8',
        "    1: [n < 2.0] yes=3 no=4 missing=4 gain=2 cover=2",
    ]
    nodes = model.nodes()
    assert nodes["categories"][0] == [odd] and nodes["feature"][0] == name
    np.testing.assert_array_equal(nodes["value"][model.leaves(frame)[:, 0]], y)
    assert repr(model).startswith(
        "Model(n_rounds=1, n_features=2, n_categorical=1, n_outputs=1, n_leaves=4"
    )
    for figure in (model.plot_history(), model.plot_importance(), model.plot_tree()):
        figure.canvas.draw()  # which fails if a name is read as mathematics
    assert len(model.plot_history().axes[0].get_legend().get_texts()) == 2
    plt.close("all")
