"""What XGBoost's scripts pass is accepted and means the same, or is refused."""

import numpy as np
import pytest
import xgboost as xgb
from scipy.stats import expectile

import jaxboost as jb
from tests.support import assert_same_trees, classification, regression, squared

X, Y = regression()
COARSE = np.round(2 * X)  # fewer values than bins, so that both libraries cut alike
NEWTON = {"update": "newton", "base_score": 0, "n_estimators": 3, "learning_rate": 0.3}


def xgboost_predictions(params, obj=None):
    params = params | {"base_score": 0, "eta": 0.3, "nthread": 1}
    return xgb.train(params, xgb.DMatrix(COARSE, Y), 3, obj=obj).inplace_predict(COARSE)


def test_xgboosts_spellings_of_the_defaults():
    spelt = {"verbosity": 0, "enable_categorical": True, "tree_method": "auto", "max_leaves": 0}
    model = jb.train(squared, X, Y, n_estimators=3, n_jobs=-1, max_bin=256, **spelt)
    assert_same_trees(model, jb.train(squared, X, Y, n_estimators=3, max_bin=256))


@pytest.mark.parametrize("limits", [{"max_depth": 6}, {"max_leaves": 0}])
def test_lossguide_with_no_limit_on_leaves(limits):
    params = {"grow_policy": "lossguide", **limits}
    model = jb.train(squared, COARSE, Y, **NEWTON, **params)
    assert (model.forest.trees(0, 1).left == 0).sum() > 31
    np.testing.assert_allclose(model.predict(COARSE), xgboost_predictions(params), atol=1e-5)


def test_expectile_error_has_xgboosts_derivatives():
    def derivatives(pred, _):
        weight = np.where(pred >= Y, 0.25, 0.75)
        return weight * (pred - Y), weight

    model = jb.train("reg:expectileerror", COARSE, Y, expectile_alpha=0.75, **NEWTON)
    np.testing.assert_allclose(
        model.predict(COARSE), xgboost_predictions({}, derivatives), atol=1e-5
    )


def test_several_expectiles():
    model = jb.train("reg:expectileerror", X, Y, expectile_alpha=[0.1, 0.9], n_estimators=0)
    expected = [expectile(Y.astype(float), alpha) for alpha in (0.1, 0.9)]
    np.testing.assert_allclose(model.predict(X[:1])[0], expected, atol=1e-4)


def test_an_iteration_range_that_ends_at_zero():
    model = jb.train(squared, X, Y, n_estimators=3)
    for method in (model.predict, model.leaves, model.contributions):
        for rounds in ((0, 0), (2, 0)):
            with pytest.raises(ValueError, match="XGBoost takes an end of 0 for the last"):
                method(X, iteration_range=rounds)


THREE_CLASSES = classification(n_classes=3)[1]
QUERIES = {"group": np.arange(len(Y)) // 10}


@pytest.mark.parametrize(
    ("objective", "y", "arguments", "message"),
    [
        ("multi:softprob", THREE_CLASSES, {"scale_pos_weight": 3}, "is for two classes"),
        ("multi:softmax", Y > 0, {"scale_pos_weight": 3}, "is for two classes"),
        (jb.objectives.ordinal(3), THREE_CLASSES, {"scale_pos_weight": 3}, "is for two classes"),
        ("rank:pairwise", Y > 0, {"metrics": "auc", **QUERIES}, "ambiguous for data with groups"),
        ("binary:logistic", Y > 0, {"metrics": ["ndcg", "aucpr"], **QUERIES}, "'aucpr' is ambig"),
        (squared, Y, {"grow_policy": "lossguide", "max_depth": 0}, "needs max_leaves"),
        (squared, Y, {"verbosity": 7}, "verbosity must be one of"),
        (squared, Y, {"n_jobs": 1.5}, "n_jobs must be an integer"),
        (squared, Y, {"nthread": 1}, "did you mean 'n_jobs'"),
        ("multi:softprob", THREE_CLASSES, {"n_outputs": 100_000}, "at most 10,000"),
        (lambda pred, y: pred.sum(), Y, {"n_outputs": 100_000}, "at most 10,000"),
        (jb.objectives.softmax(10**9), THREE_CLASSES, {}, "at most 10,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(objective, y, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.train(objective, X, y, **arguments)


def test_a_sweep_refuses_a_pooled_auc_for_a_ranking_loss():
    with pytest.raises(ValueError, match="ambiguous for data with groups"):
        jb.sweep("rank:pairwise", X, Y > 0, grid={"gamma": [0]}, metric="auc", cv=2, **QUERIES)
