"""The estimators inside scikit-learn."""

import pickle

import jax
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.metrics import log_loss as cross_entropy
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxboost as jb
from tests.support import classification, regression, table

QUICK = {"n_estimators": 10, "learning_rate": 0.5, "max_depth": 3}


@parametrize_with_checks([jb.JaxBoostRegressor(**QUICK), jb.JaxBoostClassifier(**QUICK)])
def test_scikit_learns_checks(estimator, check):
    # This one expects a class of weight 1e-7 never to be learnt, and so gives scikit-learn's trees
    # a least leaf weight. Ours have one under "newton"; "auto" scales it to the curvature.
    if check.func.__name__ == "check_class_weight_classifiers":
        estimator = clone(estimator).set_params(update="newton")
    # This one asks for seven digits, which float32 does not have.
    with jax.enable_x64("sample_weight_equivalence" in check.func.__name__):
        check(estimator)


def test_search_in_a_pipeline_on_two_processes():
    X, y = classification()
    labels = np.array(["no", "yes"])[y]
    pipeline = make_pipeline(
        StandardScaler(), jb.JaxBoostClassifier(jb.objectives.logistic(), update="newton", **QUICK)
    )
    grid = {"jaxboostclassifier__learning_rate": [1e-4, 0.5]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2, n_jobs=2).fit(X, labels)
    assert search.best_index_ == 1 and (search.predict(X) == labels).mean() > 0.9
    copy = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(copy.predict_proba(X), search.predict_proba(X))


def test_inspection_of_a_frame():
    frame, y = table()
    frame["noise"] = np.random.default_rng(0).normal(size=len(y))
    estimator = jb.JaxBoostRegressor(n_estimators=300, early_stopping_rounds=5).fit(frame, y)
    assert estimator.model_.best_iteration < 299 and list(estimator.feature_names_in_) == list(
        frame
    )
    drops = permutation_importance(estimator, frame, y, random_state=0).importances_mean
    assert (drops.argmax(), drops.argmin()) == (
        0,
        6,
    ) and estimator.feature_importances_.argmin() == 6
    found = partial_dependence(estimator, frame, ["size"], categorical_features=["size"])
    by_size = dict(zip(found["grid_values"][0], found["average"][0], strict=True))
    assert by_size["medium"] - by_size["small"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
def test_calibration(method):
    (X, y), (X_new, y_new) = classification(1000), classification(1000, seed=1)
    timid = jb.JaxBoostClassifier(jb.objectives.focal(5.0), **QUICK)
    calibrated = CalibratedClassifierCV(timid, method=method, cv=3).fit(X, y)
    before, after = (own.predict_proba(X_new) for own in (timid.fit(X, y), calibrated))
    assert cross_entropy(y_new, after) < cross_entropy(y_new, before) - 0.05


@pytest.mark.parametrize(
    ("objective", "n_classes"),
    [
        (lambda pred, y: -jax.nn.log_softmax(pred)[y], 3),
        (jb.objectives.ordinal(3), 3),
        (jb.objectives.exponential(), 2),
        ("binary:hinge", 2),
    ],
)
def test_any_objective_and_labels(objective, n_classes):
    X, y = classification(n_classes=n_classes)
    labels = np.array([-7, 20, 300])[y]
    estimator = jb.JaxBoostClassifier(objective, **QUICK).fit(X, labels, eval_set=[(X, labels)])
    assert estimator.score(X, labels) > 0.8
    losses = estimator.model_.history
    assert losses["validation_0"]["loss"][-1] == pytest.approx(
        losses["train"]["loss"][-1], rel=1e-5
    )
    scores = estimator.decision_function(X)
    codes = scores.argmax(axis=1) if n_classes > 2 else 1 * (scores > 0)
    np.testing.assert_array_equal(estimator.classes_[codes], estimator.predict(X))
    assert hasattr(estimator, "predict_proba") == (objective != "binary:hinge")
    with pytest.raises(ValueError, match="no such class"):
        estimator.fit(X, labels, eval_set=(X, labels + 1))


def test_an_interrupted_fit_is_not_taken_for_a_whole_one():
    def interrupt(progress):
        raise KeyboardInterrupt

    estimator = jb.JaxBoostRegressor(callbacks=interrupt, **QUICK)
    with pytest.warns(UserWarning, match="interrupted"), pytest.raises(KeyboardInterrupt):
        estimator.fit(*regression())
    assert not hasattr(estimator, "model_")
