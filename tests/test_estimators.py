"""The estimators inside scikit-learn."""

import dataclasses
import inspect
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.metrics import get_scorer, r2_score
from sklearn.metrics import log_loss as cross_entropy
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxboost as jb
from jaxboost.training.reference import entries
from tests.support import assert_same_trees, classification, regression, squared, table

QUICK = {"n_estimators": 10, "learning_rate": 0.5, "max_depth": 3}


@parametrize_with_checks([jb.JaxBoostRegressor(**QUICK), jb.JaxBoostClassifier(**QUICK)])
def test_scikit_learns_checks(estimator, check):
    # This one expects a class of weight 1e-7 never to be learnt, and so gives scikit-learn's trees
    # a least leaf weight. Ours have one under "newton"; "auto" scales it to the curvature.
    if check.func.__name__ == "check_class_weight_classifiers":
        estimator = clone(estimator).set_params(update="newton")
        warnings.filterwarnings("ignore", "the fit has stalled")  # as the check intends
    # This one asks for seven digits, which float32 does not have.
    with jax.enable_x64("sample_weight_equivalence" in check.func.__name__):
        check(estimator)


@pytest.mark.parametrize("estimator", [jb.JaxBoostRegressor, jb.JaxBoostClassifier])
def test_every_parameter_of_train_is_declared_with_its_type(estimator):
    declared = dict(inspect.signature(estimator).parameters)
    for entry in entries():
        parameter = declared.pop(entry.name)
        types = set(parameter.annotation.split(" | ")) - {"np.random.RandomState"}
        assert types == {*entry.type.split(" | "), "None"}, entry.name
        assert parameter.default is None
        assert f"{entry.name} ({entry.type}): " in " ".join(estimator.__doc__.split())
    assert set(declared) - {"class_weight"} == {
        *("objective", "metrics", "callbacks", "verbose", "n_jobs"),
        *("eval_metric", "importance_type", "extra_columns", "base_margin_column"),
        "validation_fraction",
    }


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
    with pytest.raises(KeyboardInterrupt) as caught:
        estimator.fit(*regression())
    assert not hasattr(estimator, "model_") and caught.value.model.n_rounds == 1


def test_masks_are_missing_values():
    X, y = regression()
    hidden = np.random.default_rng(0).random(X.shape) < 0.2
    masked, missing = np.ma.masked_array(X, hidden), np.where(hidden, np.nan, X)
    for estimator, labels in ((jb.JaxBoostRegressor, y), (jb.JaxBoostClassifier, y > 0)):
        found = estimator(**QUICK).fit(masked, labels)
        expected = estimator(**QUICK).fit(missing, labels)
        assert_same_trees(found.model_, expected.model_)
        np.testing.assert_array_equal(found.predict(masked), expected.predict(missing))
        with pytest.raises(ValueError, match=f"y is .* in row {hidden[:, 0].argmax()}"):
            found.fit(X, np.ma.masked_array(labels, hidden[:, 0]))


def test_a_list_of_rows_keeps_its_long_ids_and_its_text():
    level = np.arange(500) % 4
    for cell in (lambda level: 2**60 + level, "abcd".__getitem__):
        rows = [[cell(number), 0.5] for number in level.tolist()]
        estimator = jb.JaxBoostRegressor(categorical=[0], **QUICK).fit(rows, level % 3)
        np.testing.assert_allclose(estimator.predict(rows), level % 3, atol=0.01)


GRADES = ["low", "medium", "high"]


@pytest.mark.parametrize(
    "container",
    [
        lambda grades: grades,
        pd.Series,
        lambda grades: pl.Series(list(grades), dtype=pl.Enum(GRADES)),
        lambda grades: pa.chunked_array([pa.array(grades)]),
    ],
    ids=["categorical", "pandas", "polars", "arrow"],
)
def test_ordered_labels_keep_their_order(container):
    X, codes = classification(n_classes=3)
    y = container(pd.Categorical.from_codes(codes, GRADES, ordered=True))
    by_code = jb.JaxBoostClassifier(jb.objectives.ordinal(3), **QUICK)
    by_name = clone(by_code).fit(X, y, eval_set=[(X, y)])
    by_code.fit(X, codes, eval_set=[(X, codes)])
    assert_same_trees(by_name.model_, by_code.model_)
    np.testing.assert_equal(by_name.model_.history, by_code.model_.history)
    names = np.array(GRADES)
    np.testing.assert_array_equal(by_name.predict(X), names[by_code.predict(X)])
    # This scorer takes the columns of the probabilities to be in sorted order.
    scorer = get_scorer("neg_log_loss")
    assert scorer(by_name, X, names[codes]) == pytest.approx(scorer(by_code, X, codes))


def test_the_higher_of_two_ordered_labels_is_the_positive_class():
    X, codes = classification()
    y = pd.Categorical.from_codes(codes, ["low", "high"], ordered=True)
    by_name, by_code = (jb.JaxBoostClassifier(**QUICK).fit(X, labels) for labels in (y, codes))
    assert list(by_name.classes_) == ["high", "low"] and list(by_name.class_codes_) == [1, 0]
    assert_same_trees(by_name.model_, by_code.model_)
    np.testing.assert_array_equal(by_name.decision_function(X), -by_code.decision_function(X))
    np.testing.assert_array_equal(by_name.predict_proba(X), by_code.predict_proba(X)[:, ::-1])


@pytest.mark.parametrize("class_weight", [None, {0: 1, 1: 20}, "balanced"])
def test_weights_reach_evaluation_sets(class_weight):
    (X, y), (X_val, y_val) = classification(), classification(seed=1)
    y = y * (X[:, 1] > 0)  # so that the two sets are balanced differently
    weight = np.exp(X_val[:, 1])
    dataset = jb.Dataset(X_val, y_val, sample_weight=weight)
    estimator = jb.JaxBoostClassifier(class_weight=class_weight, **QUICK)
    by_class = compute_class_weight(class_weight, classes=np.arange(2), y=y)
    for arguments in (
        {"eval_set": [(X_val, y_val, weight)]},
        {"eval_set": [(X_val, y_val)], "sample_weight_eval_set": [weight]},
        {"eval_set": [dataset]},
    ):
        history = estimator.fit(X, y, **arguments).model_.history["validation_0"]
        probabilities, both = estimator.predict_proba(X_val), weight * by_class[y_val]
        expected = cross_entropy(y_val, probabilities, sample_weight=both)
        assert history["loss"][-1] == pytest.approx(expected, rel=1e-4)
        errors = estimator.predict(X_val) != y_val
        assert history["error"][-1] == pytest.approx(np.average(errors, weights=both), rel=1e-4)
    assert dataset.sample_weight is weight


@pytest.mark.parametrize(
    "objective",
    ["reg:squarederror", squared, "reg:absoluteerror", jb.objectives.normal()],
    ids=["name", "function", "absolute", "distribution"],
)
def test_the_classifier_refuses_a_loss_for_regression(objective):
    with pytest.raises(ValueError, match=r"one for regression|use JaxBoostRegressor"):
        jb.JaxBoostClassifier(objective).fit(*classification())


def test_squared_error_classifies_with_the_link_that_the_refusal_suggests():
    X, y = classification()
    estimator = jb.JaxBoostClassifier(squared, inverse_link=lambda pred: pred, **QUICK).fit(X, y)
    predictions = estimator.model_.predict(X)
    assert predictions.min() < 0 and estimator.score(X, y) > 0.9
    np.testing.assert_allclose(estimator.predict_proba(X)[:, 1], predictions.clip(0, 1), atol=1e-6)


def test_an_xgboost_script(capsys):
    (X, y), (X_val, y_val) = classification(), classification(seed=1)

    def miss(a, b):
        return np.mean(a * (1 - b))

    estimator = jb.JaxBoostClassifier(
        n_estimators=200,
        n_jobs=1,
        verbosity=0,
        enable_categorical=True,
        tree_method="auto",
        max_leaves=0,
        importance_type="weight",
        eval_metric=[miss, "error"],
        early_stopping_rounds=4,
    )
    model = estimator.fit(X, y, eval_set=[(X_val, y_val)], verbose=False).model_
    history = model.history["validation_0"]
    assert model.best_iteration == history["error"].argmin() != history["loss"].argmin()
    probabilities = estimator.predict_proba(X_val, iteration_range=(0, 2))[:, 1]
    assert history["miss"][1] == pytest.approx(miss(y_val, probabilities), rel=1e-5)
    splits = model.to_xgboost().get_score(importance_type="weight")
    counts = np.array([splits[f"f{index}"] for index in range(4)])
    np.testing.assert_allclose(estimator.feature_importances_, counts / counts.sum())
    assert "round" not in capsys.readouterr().err
    estimator.fit(X, y, eval_set=[(X_val, y_val)], verbose=10)
    assert "round" in capsys.readouterr().err
    with pytest.raises(ValueError, match="did you mean 'total_gain'"):
        estimator.set_params(importance_type="totalgain").fit(X, y)


def test_lost_feature_names_are_warned_of():
    X, y = regression()
    frame = pd.DataFrame(X, columns=list("abcd"))
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        jb.JaxBoostRegressor(**QUICK).fit(frame, y).predict(X)
    with pytest.warns(UserWarning, match="was fitted without feature names"):
        jb.JaxBoostClassifier(**QUICK).fit(X, y > 0).predict(frame)


def test_continuing_from_an_estimator_or_a_model():
    X, y = regression()
    first = jb.JaxBoostRegressor(**QUICK).fit(X, y)
    whole = clone(first).set_params(n_estimators=20).fit(X, y)
    for earlier in (first, first.model_):
        assert_same_trees(clone(first).fit(X, y, init_model=earlier).model_, whole.model_)


def test_a_continued_classifier_keeps_classes_that_the_new_rows_lack():
    X, codes = classification(n_classes=3)
    y = np.array(["a", "b", "c"])[codes]
    first = jb.JaxBoostClassifier(**QUICK).fit(X, y)
    only_b_and_c = np.where(y == "a", "b", y)
    second = clone(first).set_params(n_estimators=1).fit(X, only_b_and_c, init_model=first)
    assert list(second.classes_) == ["a", "b", "c"]
    assert (second.predict(X)[y == "c"] == "c").mean() > 0.8
    with pytest.raises(ValueError, match="no such class"):
        second.fit(X, np.where(y == "a", "d", y), init_model=first)


def test_extras_and_offsets_pass_through_cross_validation():
    X, _ = regression()
    rng = np.random.default_rng(0)
    exposure, offset = rng.uniform(0.5, 3, len(X)), rng.normal(size=len(X)) / 2
    y = rng.poisson(exposure * np.exp(offset + X[:, 0] / 2))
    objective = dataclasses.replace(
        jb.objectives.poisson(), inverse_link=lambda pred, exposure: exposure * jnp.exp(pred)
    )
    folds, expected = KFold(2), np.zeros(len(y))
    for train, test in folds.split(X):
        row_data = {"extras": {"exposure": exposure[train]}, "base_margin": offset[train]}
        model = jb.train(objective, X[train], y[train], **row_data, **QUICK)
        row_data = {"extras": {"exposure": exposure[test]}, "base_margin": offset[test]}
        expected[test] = model.predict(X[test], **row_data)

    estimator = jb.JaxBoostRegressor(objective, **QUICK)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(exposure=exposure, offset=offset)
    for columns, extra_columns, offset_column in (
        (frame, ["exposure"], "offset"),
        (pl.from_pandas(frame), ["exposure"], "offset"),
        (frame.to_numpy()[:, [4, 0, 1, 5, 2, 3]], {"exposure": 0}, 3),
    ):
        by_column = clone(estimator)
        by_column.set_params(extra_columns=extra_columns, base_margin_column=offset_column)
        found = cross_val_predict(by_column, columns, y, cv=folds)
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    history = by_column.fit(columns, y, eval_set=(columns, y)).model_.history
    np.testing.assert_allclose(history["validation"]["loss"], history["train"]["loss"], rtol=1e-5)
    assert list(by_column.feature_importances_ > 0) == [False, True, True, False, True, True]

    with sklearn.config_context(enable_metadata_routing=True):
        estimator.set_fit_request(extras=True, base_margin=True)
        estimator.set_score_request(extras=True, base_margin=True)
        routed = {"extras": frame[["exposure"]], "base_margin": offset}
        scores = cross_val_score(estimator, X, y, cv=folds, params=routed)
    by_hand = [r2_score(y[test], expected[test]) for _, test in folds.split(X)]
    np.testing.assert_allclose(scores, by_hand, rtol=1e-4)
