"""With `update="newton"` and the same bins, jaxboost computes what XGBoost does.

That holds on values seen in training. XGBoost puts its cuts on them, and not between them.
"""

import numpy as np
import pytest
import xgboost as xgb

import jaxboost as jb
from experiments import datasets
from tests.support import classification, column, regression, squared

OBJECTIVES = ["reg:squarederror", "binary:logistic", "multi:softprob"]
SETTINGS = [
    {},
    {"reg_lambda": 0.0, "min_child_weight": 3.0},
    {"reg_lambda": 20.0, "learning_rate": 1.0},
    {"reg_alpha": 1.5},
    {"gamma": 2.0},
    {"min_child_weight": 15.0},
    {"max_delta_step": 0.4},
    {"max_delta_step": 0.7, "reg_alpha": 0.8, "gamma": 0.3},
]


def binned(X, n_bins):
    """At most `n_bins` distinct values per feature, so that both libraries bin alike."""
    edges = np.nanquantile(X, np.linspace(0, 1, n_bins + 1)[1:-1], axis=0)
    codes = [
        np.searchsorted(np.unique(own), values) for own, values in zip(edges.T, X.T, strict=True)
    ]
    return np.where(np.isnan(X), np.nan, np.column_stack(codes)).astype(np.float32)


def assert_agreement(objective, X, y, weight=None, rounds=8, X_new=None, **settings):
    settings = {"learning_rate": 0.3, "max_depth": 4} | settings
    n_outputs = int(y.max()) + 1 if objective.startswith("multi") else int(np.prod(y.shape[1:]))

    def start(rows):
        return np.full((len(rows), n_outputs), 0.25).squeeze()

    ours = jb.train(
        objective,
        X,
        y,
        sample_weight=weight,
        n_estimators=rounds,
        update="newton",
        base_score=0.25,
        hessian_floor=1e-16,
        **settings,
    )
    params = settings | {"objective": objective, "tree_method": "hist", "nthread": 1}
    params |= {"num_class": n_outputs} if objective.startswith("multi") else {}
    theirs = xgb.train(params, xgb.DMatrix(X, y, weight=weight, base_margin=start(X)), rounds)
    assert (ours.forest.left > 0).sum() >= rounds
    for rows in [X] if X_new is None else [X, X_new]:
        for output_margin in (True, False):
            expected = theirs.predict(
                xgb.DMatrix(rows, base_margin=start(rows)), output_margin=output_margin
            )
            found = ours.predict(rows, output_margin=output_margin)
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def generated(objective, seed, missing):
    if objective.startswith("reg"):
        X, y = regression(1000, seed, missing)
    else:
        X, y = classification(1000, seed, 2 if objective.startswith("binary") else 3, missing)
    return binned(X, 64), y


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("missing", [0, 0.15])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_generated(objective, missing, settings):
    seed = SETTINGS.index(settings)
    X, y = generated(objective, seed, missing)
    # Uneven weights leave no exact ties between different partitions.
    assert_agreement(
        objective, X, y, np.random.default_rng(seed).uniform(0.2, 3, len(y)), **settings
    )


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_without_weights(objective):
    assert_agreement(objective, *generated(objective, 11, 0.15), min_child_weight=4.0)


@pytest.mark.parametrize("missing", [0, 0.15])
def test_thresholds_and_missing_directions_on_new_rows(missing):
    X, y = generated("reg:squarederror", 0, missing)
    X_new = np.random.default_rng(1).permuted(X, axis=0)  # seen values, in new combinations
    assert_agreement("reg:squarederror", X, y, np.ones(len(y)), X_new=X_new, min_child_weight=30.0)


def test_scale_pos_weight():
    X, y = generated("binary:logistic", 3, 0)
    assert_agreement("binary:logistic", X, y, np.linspace(1, 2, len(y)), scale_pos_weight=3.0)


def test_vector_leaves():
    X, y = generated("reg:squarederror", 0, 0)
    assert_agreement(
        "reg:squarederror",
        X,
        np.column_stack([y, X[:, 3] / 20 - y]),
        multi_strategy="multi_output_tree",
    )


@pytest.mark.real_data
@pytest.mark.parametrize(
    "settings", [{}, {"reg_alpha": 0.5, "gamma": 0.5, "min_child_weight": 5.0}], ids=str
)
@pytest.mark.parametrize(
    ("name", "objective"),
    [
        ("california", "reg:squarederror"),
        ("adult", "binary:logistic"),
        ("spambase", "binary:logistic"),
        ("satimage", "multi:softprob"),
    ],
)
def test_real(name, objective, settings):
    X, y = datasets.labelled(name) if objective.startswith("reg") else datasets.classes(name)
    y = y / 1e5 if name == "california" else y
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y))
    assert_agreement(objective, binned(X, 200), y, weight, rounds=10, max_depth=6, **settings)


def test_worked_example():
    X = column(1, 2, 3, 4)
    stump = {"update": "newton", "max_depth": 1}
    model = jb.train(squared, X, [1.0, 1, 5, 5], n_estimators=1, learning_rate=0.5, **stump)
    np.testing.assert_allclose(model.forest.value[1:, 0] / 0.5, [-4 / 3, 4 / 3], rtol=1e-6)
    np.testing.assert_allclose(model.forest.gain[0], 32 / 3, rtol=1e-6)
    np.testing.assert_allclose(model.predict(X), [7 / 3, 7 / 3, 11 / 3, 11 / 3], rtol=1e-6)

    model = jb.train(
        "binary:logistic",
        X,
        [0, 0, 1, 1],
        n_estimators=30,
        learning_rate=0.3,
        min_child_weight=0.01,
        **stump,
    )
    np.testing.assert_array_equal(model.predict(X).round(), [0, 0, 1, 1])
