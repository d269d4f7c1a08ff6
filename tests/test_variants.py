"""The rest of the family, against XGBoost, LightGBM and scikit-learn."""

import jax
import jax.numpy as jnp
import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.metrics import log_loss as cross_entropy
from sklearn.model_selection import KFold, cross_val_score
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import jaxboost as jb
from experiments import datasets
from jaxboost import functional as F
from jaxboost.boosting.samplers import SAMPLERS
from tests.reference_auto import grow_tree
from tests.support import assert_same_trees, classification, log_loss, regression, squared, table

BASE = {"n_estimators": 6, "learning_rate": 0.4, "base_score": 0.0}
CONSTRAINED = {"monotone_constraints": "(1,-1,0,0)", "interaction_constraints": "[[0,1],[1,2]]"}


def coarse(n_rows=500, missing=0.1):
    X, y = regression(n_rows, missing=missing)
    return np.round(8 * X), y


@pytest.mark.parametrize(
    ("data", "params"),
    [
        (regression(missing=0.1), {"tree_method": "exact", "max_depth": 4}),
        (
            regression(missing=0.1),
            {"tree_method": "exact", "max_depth": 4, "gamma": 4, "reg_alpha": 1},
        ),
        (regression(70_000), {"tree_method": "exact", "max_depth": 3, **CONSTRAINED}),
        (coarse(), {"grow_policy": "lossguide", "max_leaves": 13, "max_depth": 0}),
        (coarse(), {"grow_policy": "lossguide", "max_leaves": 13, "max_depth": 4, **CONSTRAINED}),
        (coarse(), {"max_leaves": 11}),
        (coarse(), CONSTRAINED),
        (regression(missing=0.1), {"booster": "gblinear", "reg_lambda": 0.1, "reg_alpha": 0.05}),
    ],
    ids=lambda own: " ".join(own) if isinstance(own, dict) else "",
)
def test_predictions_match_xgboost(data, params):
    (X, y), is_linear = data, "booster" in params
    weight = np.random.default_rng(0).uniform(0.5, 2, len(y))
    ours = jb.train(squared, X, y, sample_weight=weight, update="newton", **BASE, **params)
    peer = xgb.XGBRegressor(**BASE, **params, **{"updater": "coord_descent"} if is_linear else {})
    peer.fit(X, y, sample_weight=weight)
    np.testing.assert_allclose(ours.predict(X), peer.predict(X), atol=1e-4)
    if params.get("tree_method") == "exact":
        # Rows that training did not see show where in its gap each threshold lies.
        between = X[:500] + np.float32(0.01)
        np.testing.assert_allclose(ours.predict(between), peer.predict(between), atol=1e-4)


def test_dart_that_drops_everything_matches_xgboost():
    X, y = coarse()
    for kind in ("tree", "forest"):
        params = {
            "booster": "dart",
            "rate_drop": 1.0,
            "normalize_type": kind,
            "max_depth": 3,
            **BASE,
        }
        ours, theirs = (
            jb.train(squared, X, y, update="newton", **params),
            xgb.XGBRegressor(**params),
        )
        np.testing.assert_allclose(ours.predict(X), theirs.fit(X, y).predict(X), atol=1e-4)


@pytest.mark.parametrize("normalize_type", ["tree", "forest"])
def test_dart_at_a_partial_rate_against_a_plain_loop(normalize_type):
    X, y = coarse(missing=0)
    n_rounds = 16
    rate = 0.4
    model = jb.train(
        squared,
        X,
        y,
        update="newton",
        booster="dart",
        rate_drop=0.3,
        normalize_type=normalize_type,
        n_estimators=n_rounds,
        learning_rate=rate,
        max_depth=3,
        base_score=0.5,
    )
    dropping_round, dropped_round = model.contents.drops.T
    assert (dropped_round < dropping_round).all()
    assert len(dropped_round) / sum(range(n_rounds)) == pytest.approx(0.3, abs=0.1)
    # Some later rounds drop nothing, some one round, and some several.
    assert {0, 1, 2} <= set(np.bincount(dropping_round)[1:])

    outputs = np.zeros((n_rounds, len(y)))  # what each round's tree now adds to each row
    expected = []
    for round_number in range(n_rounds):
        dropped = dropped_round[dropping_round == round_number]
        g = 0.5 + outputs.sum(axis=0) - outputs[dropped].sum(axis=0) - y
        h = np.ones(len(y))
        for rows in grow_tree(X, g, h, np.arange(len(y)), depth=3, l2=1, min_curvature=1):
            outputs[round_number, rows] = -rate * g[rows].sum() / (h[rows].sum() + 1)
        if len(dropped):
            k = len(dropped) if normalize_type == "tree" else 1
            outputs[dropped] *= k / (k + rate)
            outputs[round_number] /= k + rate
        expected.append(0.5 + outputs.sum(axis=0))
    np.testing.assert_allclose(list(model.staged_predict(X)), expected, atol=1e-5)
    np.testing.assert_allclose(model.predict(X), expected[-1], atol=1e-5)


def test_hybrid_with_exact_search_is_scikit_learns_classifier():
    X, y = classification()
    common = {"n_estimators": 10, "max_depth": 2, "learning_rate": 0.3}
    ours = jb.train(log_loss, X, y, update="hybrid", tree_method="exact", reg_lambda=0, **common)
    theirs = GradientBoostingClassifier(**common).fit(X, y)
    np.testing.assert_allclose(ours.predict(X), theirs.decision_function(X), atol=1e-4)


FOREST = {"n_estimators": 1, "learning_rate": 1, "num_parallel_tree": 50, "subsample": 0.6}
RANDOM = {
    "approx": ({"tree_method": "approx"}, {"tree_method": "approx", "max_bin": 33}),
    "approx by node": ({"tree_method": "approx", "proposal": "node"}, {"tree_method": "approx"}),
    "dart": ({"booster": "dart", "rate_drop": 0.1, "learning_rate": 0.3},) * 2,
    "forest": ({**FOREST, "colsample_bynode": 0.3},) * 2,
    "goss": ({"sampling_method": "goss"}, None),
}


@pytest.mark.real_data
@pytest.mark.parametrize("name", RANDOM)
def test_losses_match_the_peers_on_real_data(name):
    (X, y), (own, peers), gaps = datasets.classes("spambase"), RANDOM[name], []
    common = {"n_estimators": 60, "learning_rate": 0.1, "max_depth": 5}
    data = jb.Dataset(X, y)
    for seed, (train, test) in enumerate(KFold(8, shuffle=True, random_state=0).split(X)):
        common["random_state"] = seed
        model = jb.train("binary:logistic", data.subset(train), update="newton", **common | own)
        peer = (
            xgb.XGBClassifier(**common | peers)
            if peers
            else lgb.LGBMClassifier(
                **common,
                data_sample_strategy="goss",
                reg_lambda=1,
                min_child_weight=1,
                min_child_samples=1,
                verbose=-1,
            )
        )
        theirs = peer.fit(X[train], y[train])
        found = theirs.predict_proba(X[test])[:, 1] if peers else theirs.booster_.predict(X[test])
        gaps.append(
            cross_entropy(y[test], model.predict(X[test])) / cross_entropy(y[test], found) - 1
        )
    assert abs(np.mean(gaps)) < 0.03


def test_proposals_are_few_quantiles_of_the_curvature():
    X, _ = regression(4000)
    params = {"tree_method": "approx", "sketch_eps": 0.125, "n_estimators": 1, "max_bin": 600}
    heavy = jb.Objective(squared, curvature=lambda pred, y: jnp.where(y > 0, 9.0, 1.0))
    by_tree = jb.train(heavy, X[:, :1], X[:, 0], update="newton", **params).forest
    weight, thresholds = np.where(X[:, 0] > 0, 9, 1), np.unique(by_tree.threshold[by_tree.left > 0])
    shares = [weight[X[:, 0] < own].sum() / weight.sum() for own in thresholds]
    np.testing.assert_allclose(shares, np.arange(1, 8) / 8, atol=0.005)
    by_node = jb.train(heavy, X[:, :1], X[:, 0], update="newton", proposal="node", **params).forest
    assert len(np.unique(by_node.threshold)) > 20


@pytest.mark.parametrize(
    ("name", "share"), [("bootstrap", 1 - np.exp(-0.4)), ("goss", 0.3), ("gradient_based", 0.4)]
)
def test_samplers_take_their_share_and_are_unbiased(name, share):
    task = F.prepare(squared, np.zeros((100_000, 1)), np.zeros(100_000), update="gradient")
    g = jnp.asarray(np.random.default_rng(0).standard_t(3, (1, len(task.loss.rows.y))), jnp.float32)
    hyper = task.replace(subsample=0.4).hyperparams
    quadratic = jb.Quadratic(g, jnp.ones_like(g))
    draw = jax.jit(SAMPLERS[name].draw)
    times = np.asarray(draw(jnp.uint32(1), task.loss, 0 * g, quadratic, hyper))[:100_000]
    size = np.abs(g[0, :100_000])
    assert np.mean(times > 0) == pytest.approx(share, abs=0.006)
    assert (times @ size) / size.sum() == pytest.approx(0.4 if name == "bootstrap" else 1, rel=0.02)
    assert name == "bootstrap" or (times[size > np.quantile(size, 0.95)] == 1).all()


MONOTONE = [
    (jb.objectives.cauchy(0.3), {"subsample": 0.6}),
    (jb.objectives.pseudo_huber(0.2), {"update": "hybrid", "momentum": 0.5}),
    (
        jb.objectives.absolute_error(),
        {"update": "gradient", "line_search": "leaf", "tree_method": "exact"},
    ),
    (jb.objectives.normal(), {"update": "natural", "grow_policy": "lossguide", "max_leaves": 9}),
    (squared, {"update": "newton", "leaf_solver": lambda leaves: jnp.sin(99 * leaves.gradient)}),
]


@pytest.mark.parametrize(("objective", "params"), MONOTONE)
@given(seed=st.integers(0, 2**32 - 1))
@settings(max_examples=10)
def test_monotone_whatever_the_update(objective, params, seed):
    rng, (X, _) = np.random.default_rng(seed), regression()
    y = np.sin(3 * X @ rng.normal(size=4)) + X[:, 0] - X[:, 1] + 0.3 * rng.standard_t(2, 500)
    X = np.where(rng.random(X.shape) < 0.1, np.nan, X)
    model = jb.train(objective, X, y, n_estimators=8, monotone_constraints={0: 1, 1: -1}, **params)
    for column, direction in ((0, 1), (1, -1)):
        grid = np.repeat(X[:60, None], 80, axis=1)
        grid[..., column] = np.linspace(-3, 3, 80)
        margins = model.predict(grid.reshape(-1, 4), output_margin=True).reshape(60, 80, -1)
        rises = direction * np.diff(margins, axis=1)
        assert rises.min() >= 0 and rises.max() > 0


def test_refitted_leaves_can_be_made_monotone():
    X, y = regression()
    task = F.prepare(
        squared, X, y, update="newton", n_estimators=3, monotone_constraints=[1, 0, 0, 0]
    )
    ensemble, grid = F.fit(task), np.repeat(X[:1], 80, axis=0)
    np.testing.assert_array_equal(F.constrain(task, ensemble).values, ensemble.values)
    shaken, grid[:, 0] = (
        ensemble.replace(values=jnp.sin(99 * ensemble.values)),
        np.linspace(-3, 3, 80),
    )
    assert (
        np.diff(F.predict(shaken, grid)).min()
        < 0
        <= np.diff(F.predict(F.constrain(task, shaken), grid)).min()
    )


VARIANTS = {
    "exact": {"tree_method": "exact", "subsample": 0.8, "colsample_bynode": 0.8},
    "approx, goss": {"tree_method": "approx", "sampling_method": "goss"},
    "lossguide, constraints": {
        "grow_policy": "lossguide",
        "sampling_method": "gradient_based",
        "subsample": 0.5,
        **CONSTRAINED,
    },
    "forest": {"num_parallel_tree": 3, "sampling_method": "bootstrap"},
    "dart": {"booster": "dart", "rate_drop": 0.2, "one_drop": True, "skip_drop": 0.2},
    "gblinear": {"booster": "gblinear", "reg_alpha": 0.01},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_works_with_everything(name, tmp_path):
    def cauchy(pred, y):
        return jnp.log1p((pred - y) ** 2)

    (X, y), params = (
        regression(missing=0.05),
        {"n_estimators": 60, "learning_rate": 0.5, **VARIANTS[name]},
    )
    found, data = jb.sweep(cauchy, X, y, cv=2, early_stopping_rounds=4, **params), jb.Dataset(X, y)
    train, held, test = found.splits[0]
    params |= {"eval_set": data.subset(held), "early_stopping_rounds": 4}
    jb.train(cauchy, data.subset(train), checkpoint=tmp_path / "saved", **params).save(
        tmp_path / "model"
    )
    model = jb.load(tmp_path / "model")
    assert_same_trees(
        model, jb.train(cauchy, data.subset(train), checkpoint=tmp_path / "saved", **params)
    )
    predictions, close = model.predict(X), {"atol": 2e-5}
    np.testing.assert_allclose(found.out_of_fold()[test], predictions[test], atol=1e-6)
    share = 0.9 if "constraints" in name else 0.75  # they forbid some of the signal
    assert np.mean(cauchy(predictions, y)[test]) < share * np.mean(cauchy(np.median(y), y))
    staged = np.array([cauchy(own, y) for own in model.staged_predict(X)])
    np.testing.assert_allclose(
        staged[:, held].mean(axis=1), model.history["validation"]["loss"], **close
    )
    np.testing.assert_allclose(
        staged[:, train].mean(axis=1), model.history["train"]["loss"], **close
    )
    np.testing.assert_allclose(model.contributions(X).sum(axis=1), predictions, **close)
    np.testing.assert_allclose(model.to_xgboost().predict(xgb.DMatrix(X)), predictions, **close)
    np.testing.assert_allclose(model.as_jax()(X), predictions, **close)
    assert model.importance()[:2].all() and "[f0" in model.dump()


@pytest.mark.parametrize(
    ("match", "params"),
    [
        ("rate_drop has no effect with booster='gbtree'", {"rate_drop": 0.1}),
        (
            "max_depth has no effect with booster='gblinear'",
            {"booster": "gblinear", "max_depth": 3},
        ),
        ("subsample has no effect", {"sampling_method": "goss", "subsample": 0.5}),
        ("momentum cannot be used with booster='dart'", {"booster": "dart", "momentum": 0.5}),
        ("needs max_leaves", {"max_depth": 0}),
        ("exact' needs dense numbers", {"tree_method": "exact"}),
        ("gblinear' needs dense numbers", {"booster": "gblinear"}),
        ("'shop', which is categorical", {"monotone_constraints": {"shop": 1}}),
        ("each of 6 columns", {"monotone_constraints": [1, 0]}),
        ("'prize', which is no column", {"interaction_constraints": [["shop", "prize"]]}),
    ],
)
def test_nonsense_is_refused_by_name(match, params):
    with pytest.raises(ValueError, match=match):
        jb.train(squared, *table(), **params)


@pytest.mark.parametrize("criterion", ["squared_error", "gini"])
def test_cart_is_scikit_learns(criterion):
    X, y = regression() if criterion == "squared_error" else classification(n_classes=3)
    y, weight = 1000.0 * y + 5000, np.random.default_rng(0).uniform(0.5, 2, 500)
    make = DecisionTreeRegressor if criterion == "squared_error" else DecisionTreeClassifier
    ours, peer = (
        jb.cart(X, y, criterion=criterion, sample_weight=weight, cv=None),
        make(random_state=0),
    )
    path = peer.cost_complexity_pruning_path(X, y, sample_weight=weight)
    # Among nearly pure nodes, Gini's ties are broken at random.
    last = slice(None if criterion == "squared_error" else -12, None)
    np.testing.assert_allclose(ours.alphas[last], path.ccp_alphas[last], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(ours.impurities[last], path.impurities[last], rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(ours.predict(X), y, rtol=1e-6)
    alpha = ours.alphas[-9:-7].mean()
    peer.set_params(ccp_alpha=alpha).fit(X, y, sample_weight=weight)
    theirs = peer.predict(X) if criterion == "squared_error" else peer.predict_proba(X)
    np.testing.assert_allclose(ours.pruned(alpha).predict(X), theirs, rtol=1e-6, atol=1e-9)
    assert ours.n_leaves[-9] == peer.get_n_leaves()


def test_carts_penalty_is_cross_validated(tmp_path):
    (X, y), folds = regression(), KFold(4)
    ours = jb.cart(X, y, cv=folds)
    for index in (-3, -10):
        peer = DecisionTreeRegressor(ccp_alpha=np.sqrt(ours.alphas[index] * ours.alphas[index + 1]))
        error = -cross_val_score(peer, X, y, cv=folds, scoring="neg_mean_squared_error").mean()
        assert ours.cv_errors[index] == pytest.approx(error, rel=1e-5)
    assert ours.alpha == ours.alphas[ours.cv_errors == ours.cv_errors.min()].max() > 0
    ours.pruned().save(tmp_path / "tree")
    np.testing.assert_array_equal(jb.load(tmp_path / "tree").predict(X), ours.predict(X))
