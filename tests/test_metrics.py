"""Metrics against scikit-learn, XGBoost and brute force."""

import functools
import itertools

import jax
import numpy as np
import pytest
import xgboost as xgb
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

import jaxboost as jb
from jaxboost.training.metrics.metric import resolve_metrics
from tests.support import classification, regression, squared


def score(name, pred, y, **keywords):
    return resolve_metrics(name, None)[0][name].score(pred, y, keywords)


def brute_concordance(risk, time, event, weight):
    outlived = (time[None] > time[:, None]) | (time[None] == time[:, None]) & ~event[None]
    pairs = outlived * (event * weight)[:, None] * weight[None]
    return np.sum(pairs * (1 + np.sign(risk[:, None] - risk[None])) / 2) / pairs.sum()


@given(seed=st.integers(0, 2**32 - 1), weighted=st.booleans())
@settings(max_examples=20)
def test_against_references(seed, weighted):
    rng = np.random.default_rng(seed)
    weight = rng.uniform(0.1, 2, 120) if weighted else None
    p, binary = rng.integers(1, 20, 120) / 20, rng.integers(0, 2, 120)
    many, classes, amount = (
        rng.dirichlet(np.ones(3), 120),
        rng.integers(0, 3, 120),
        rng.gamma(2, size=120),
    )
    cases = [
        ("rmse", p, amount, sk.root_mean_squared_error),
        ("rmsle", p, amount, sk.root_mean_squared_log_error),
        ("mae", p, amount, sk.mean_absolute_error),
        ("poisson-deviance", p, classes, sk.mean_poisson_deviance),
        ("gamma-deviance", p, amount, sk.mean_gamma_deviance),
        (
            "tweedie-deviance@1.2",
            p,
            classes,
            lambda *both, **w: sk.mean_tweedie_deviance(*both, power=1.2, **w),
        ),
        ("logloss", p, binary, sk.log_loss),
        ("mlogloss", many, classes, sk.log_loss),
        ("error", p, binary, lambda y, p, **w: sk.zero_one_loss(y, p > 0.5, **w)),
        ("merror", many, classes, lambda y, p, **w: sk.zero_one_loss(y, p.argmax(1), **w)),
        ("auc", p, binary, sk.roc_auc_score),
        ("auc", many, classes, lambda *both, **w: sk.roc_auc_score(*both, multi_class="ovr", **w)),
        ("aucpr", p, binary, sk.average_precision_score),
    ]
    for name, pred, y, reference in cases:
        assert score(name, pred, y, sample_weight=weight) == pytest.approx(
            reference(y, pred, sample_weight=weight)
        ), name

    time = rng.integers(1, 9, 120)
    expected = brute_concordance(p, time, binary > 0, np.ones(120) if weight is None else weight)
    assert score("concordance", p, time * (2 * binary - 1), sample_weight=weight) == pytest.approx(
        expected
    )
    expected = sk.ndcg_score(2.0 ** classes.reshape(20, 6).T - 1, p.reshape(20, 6).T, k=5)
    assert score("ndcg@5", p, classes, group=np.arange(120) % 6) == pytest.approx(expected)


def test_missing_labels_are_left_out():
    assert (
        score(
            "mae", np.zeros((2, 2)), np.array([[1, np.nan], [2, 6]]), sample_weight=np.array([2, 1])
        )
        == 2.5
    )


def xgboost_score(name, objective, margins, data, **params):
    """XGBoost's own metric for a booster that has no trees, and so predicts its base margin."""
    data.set_base_margin(margins)
    booster = xgb.Booster({"objective": objective, "eval_metric": name, **params}, [data])
    return float(booster.eval(data).rpartition(":")[2])


@pytest.mark.parametrize("weighted", [False, True])
def test_against_xgboost(weighted):
    rng = np.random.default_rng(0)
    weight = rng.uniform(0.1, 2, 200) if weighted else None
    margin, amount, count = rng.normal(size=200), rng.gamma(2, size=200), rng.poisson(2, 200)
    two, levels = np.sort(rng.normal(size=(200, 2))), np.array([0.2, 0.7])
    cases = [
        ("mape", "reg:squarederror", margin, amount - 2, {}, {}),
        ("mphe", "reg:pseudohubererror", margin, amount, {"huber_slope": 2}, {"delta": 2}),
        ("error@0.7", "reg:squarederror", margin, 1 * (count > 1), {}, {}),
        (
            "quantile",
            "reg:quantileerror",
            two,
            amount,
            {"quantile_alpha": levels},
            {"alpha": levels},
        ),
        ("poisson-nloglik", "reg:squarederror", np.exp(margin), count, {}, {}),
        ("gamma-nloglik", "reg:squarederror", np.exp(margin), amount, {}, {}),
        ("tweedie-nloglik@1.3", "reg:squarederror", np.exp(margin), count, {}, {"power": 1.9}),
    ]
    if not weighted:  # XGBoost's ignores weights
        cases.append(("cox-nloglik", "survival:cox", margin, count * np.sign(amount - 1), {}, {}))
    for name, objective, pred, y, params, hyper in cases:
        data = xgb.DMatrix(np.zeros((200, 1)), y, weight=weight)
        expected = xgboost_score(name, objective, pred, data, **params)
        found = score(name, pred, y, sample_weight=weight, **hyper)
        assert found == pytest.approx(expected, rel=1e-5), name


@pytest.mark.parametrize(
    "name", ["map", "map@3", "map-", "map@3-", "pre", "pre@3", "ndcg@3", "ndcg@3-"]
)
def test_ranking_metrics_against_xgboost(name):
    rng = np.random.default_rng(0)
    query = np.repeat(np.arange(30), [1, 2, 5, 9, 70] * 6)
    pred, y = rng.normal(size=len(query)), 1 * (rng.random(len(query)) < 0.3)
    # XGBoost's NDCG forgets the weight of a query that has nothing relevant and scores 1.
    weight = np.ones(30) if name == "ndcg@3" else rng.uniform(0.1, 2, 30)
    data = xgb.DMatrix(np.zeros((len(y), 1)), y, qid=query, weight=weight)
    rows = rng.permutation(len(y))
    found = score(name, pred[rows], y[rows], group=query[rows], sample_weight=weight[query[rows]])
    assert found == pytest.approx(xgboost_score(name, "rank:pairwise", pred, data), rel=1e-5)


@pytest.mark.parametrize("name", ["map", "map@3", "pre@3"])
def test_tied_rows_score_the_mean_of_their_orders(name):
    pred, y, group = np.array([3.0, 2, 2, 2, 2, 1]), np.array([1, 1, 1, 0, 0, 1]), np.zeros(6)
    nudges = np.array(list(itertools.permutations(range(6)))) / 10
    expected = np.mean([score(name, pred + nudge, y, group=group) for nudge in nudges])
    assert score(name, pred, y, group=group) == pytest.approx(expected)


def test_aft_nloglik_against_xgboost():
    X, y = regression()
    lower = np.exp(y)
    upper = np.select([X[:, 1] > 1, X[:, 1] < -1], [np.inf, 2 * lower], lower)
    params = {"aft_loss_distribution": "logistic", "aft_loss_distribution_scale": 1.5}
    bounds = np.c_[lower, upper]
    model = jb.train("survival:aft", X, bounds, metrics="aft-nloglik", n_estimators=2, **params)
    data = xgb.DMatrix(X, label_lower_bound=lower, label_upper_bound=upper)
    margins = model.predict(X, output_margin=True)
    expected = xgboost_score("aft-nloglik", "survival:aft", margins, data, **params)
    assert model.history["train"]["aft-nloglik"][-1] == pytest.approx(expected, rel=1e-4)


def test_scikit_learns_functions_get_their_arguments_in_their_order():
    (X, y), (X_val, y_val) = regression(), regression(seed=1)
    weight = np.exp(X_val[:, 0])
    metrics = {
        "r2": sk.r2_score,
        "wrapped": jb.Metric(sk.explained_variance_score, maximize=True),
        "partial": functools.partial(sk.mean_pinball_loss, alpha=0.9),
        "named": lambda y_true, y_pred, sample_weight: np.average(
            y_true - y_pred, 0, sample_weight
        ),
    }
    model = jb.train(
        squared,
        X,
        y,
        eval_set=(X_val, y_val, weight),
        metrics=metrics,
        early_stopping_rounds=3,
        early_stopping_metric="r2",
    )
    history = model.history["validation"]
    assert model.best_iteration == history["r2"].argmax() > 5
    for name, metric in metrics.items():
        expected = getattr(metric, "fn", metric)(y_val, model.predict(X_val), sample_weight=weight)
        assert history[name][model.best_iteration] == pytest.approx(expected, abs=1e-5), name


@pytest.mark.parametrize(
    "excess",
    [
        lambda pred, y: pred - y,
        lambda a, b: a - b,
        lambda y, t: y - t,
        lambda y_pred, y_true: y_pred - y_true,
        lambda y_true, y_pred: y_pred - y_true,
        lambda y, p: p - y,
        lambda obs, predicted: predicted - obs,
    ],
)
def test_the_names_of_a_functions_arguments_decide_their_order(excess):
    assert jb.Metric(excess, maximize=None).score(np.array([5.0]), np.array([3.0]), {}) == 2


def test_the_objectives_level_reaches_scikit_learns_function_unless_that_has_one():
    pred, y, hyper = np.array([1.0, 2]), np.array([4.0, 1]), jb.objectives.quantile(0.9).hyper
    fixed = functools.partial(sk.mean_pinball_loss, alpha=0.2)
    for function, alpha in ((sk.mean_pinball_loss, 0.9), (fixed, 0.2)):
        found = jb.Metric(function, maximize=False).score(pred, y, hyper)
        assert found == sk.mean_pinball_loss(y, pred, alpha=alpha)


def test_scikit_learns_functions_get_classes_where_they_take_those():
    rng = np.random.default_rng(0)
    three, two = rng.dirichlet(np.ones(3), 60), rng.dirichlet(np.ones(2), 60)
    classes, binary = rng.integers(0, 3, 60), rng.integers(0, 2, 60)
    cases = [
        (sk.f1_score, two[:, 1], binary, two[:, 1] > 0.5),
        (sk.cohen_kappa_score, three, classes, three.argmax(axis=1)),
        (functools.partial(sk.recall_score, average="macro"), three, classes, three.argmax(axis=1)),
        (sk.log_loss, three, classes, three),
        (sk.brier_score_loss, two[:, 1], binary, two[:, 1]),
        (sk.roc_auc_score, two, binary, two[:, 1]),
    ]
    for function, pred, y, taken in cases:
        assert jb.Metric(function, maximize=None).score(pred, y, {}) == function(y, taken)
    with pytest.raises(TypeError, match="scorer needs an estimator"):
        resolve_metrics(sk.get_scorer("r2"), None)


def test_metrics_see_probabilities_under_multi_softmax():
    X, y = classification(n_classes=3)
    metrics = ["auc", "mlogloss", "merror", sk.accuracy_score]
    model = jb.train("multi:softmax", X, y, metrics=metrics, n_estimators=3)
    probabilities = np.asarray(jax.nn.softmax(model.predict(X, output_margin=True)))
    expected = {
        "auc": sk.roc_auc_score(y, probabilities, multi_class="ovr"),
        "mlogloss": sk.log_loss(y, probabilities),
        "merror": np.mean(model.predict(X) != y),
        "accuracy_score": np.mean(model.predict(X) == y),
    }
    found = {name: model.history["train"][name][-1] for name in expected}
    assert found == pytest.approx(expected, abs=1e-4)


def test_auc_sees_the_margins_under_the_hinge():
    X, y = classification()
    model = jb.train("binary:hinge", X, y, metrics="auc", n_estimators=3)
    expected = sk.roc_auc_score(y, model.predict(X, output_margin=True))
    assert model.history["train"]["auc"][-1] == pytest.approx(expected)


def test_mape_and_a_threshold_of_error_run_on_the_device():
    X, y = classification()
    model = jb.train(squared, X, y + 0.5, metrics="mape", n_estimators=3)
    expected = sk.mean_absolute_percentage_error(y + 0.5, model.predict(X))
    assert model.history["train"]["mape"][-1] == pytest.approx(expected, rel=1e-5)
    model = jb.train("binary:logistic", X, y, metrics="error@0.6", n_estimators=3)
    expected = np.mean((model.predict(X) > 0.6) != y)
    assert model.history["train"]["error@0.6"][-1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "pred", "y", "message"),
    [
        ("auc", [0, 1], [0, 1], "the inverse link gives classes"),
        ("logloss", [0, 1], [0, 1], "the inverse link gives classes"),
        ("mape", [1.0, 1], [0, 1], "none may be 0"),
        ("map", [1.0, 2], [0, 2], "labels of 0 and 1"),
        ("quantile", [1.0, 2], [0, 2], "give the level"),
        ("poisson-nloglik", [-1.0, 2], [0, 2], "positive means"),
        ("aft-nloglik", [1.0, 2], [1, 2], "needs the objective survival:aft"),
        ("quantile@90", [1.0], [1], "above 0 and below 1"),
        ("ndcg@ten", [1.0], [1], "needs a number"),
        ("rmse@2", [1.0], [1], "did you mean 'rmse'"),
        ("rmse-", [1.0], [1], "did you mean 'rmse'"),
    ],
)
def test_refusals(name, pred, y, message):
    with pytest.raises(ValueError, match=message):
        score(name, np.array(pred), np.array(y), group=np.zeros(len(y)))


def test_two_metrics_cannot_share_a_name():
    with pytest.raises(ValueError, match="two metrics are called"):
        resolve_metrics([lambda pred, y: 0, lambda pred, y: 1], None)
