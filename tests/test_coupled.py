"""Losses that couple rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xgboost as xgb

import jaxboost as jb
from jaxboost.objectives.groups import lay_out
from tests.support import classification, regression, squared


def listwise(pred, y, mask):
    scores = jnp.where(mask, pred, -1e9)
    return -jnp.sum(jnp.where(mask, y * jax.nn.log_softmax(scores), 0))


def uneven_groups(n_rows=500):
    return np.random.default_rng(0).zipf(1.3, n_rows) % 60


def test_groups_of_any_size_and_order_get_the_true_diagonal():
    rng, group = np.random.default_rng(1), uneven_groups()
    pred, y = rng.normal(size=500), rng.integers(0, 3, 500)
    g, h = jb.derivatives(
        jb.Objective(listwise, coupling="group"), pred, y, group=[f"query {own}" for own in group]
    )
    p, total = np.exp(pred) / np.bincount(group, np.exp(pred))[group], np.bincount(group, y)[group]
    np.testing.assert_allclose(g, total * p - y, atol=1e-4)
    np.testing.assert_allclose(h, total * p * (1 - p), atol=1e-4)


def test_one_large_group_does_not_pad_the_others():
    ids = np.concatenate([np.zeros(5000, int), 1 + np.arange(5000) // 5])
    assert (
        sum(bucket.mask.size for bucket in lay_out(np.arange(10_000), ids, 10_000).buckets)
        == 10_000
    )


def breslow(pred, time, event):
    share = np.exp(pred) * (time[None] >= time[event, None])
    share /= share.sum(axis=1, keepdims=True)
    return share.sum(0) - event, (share * (1 - share)).sum(0)


@pytest.mark.parametrize(
    ("n_rows", "tolerance"), [(200, 1e-5), (3000, 0.02)], ids=["exact", "probed"]
)
def test_cox_with_ties_and_censoring(n_rows, tolerance):
    rng = np.random.default_rng(0)
    pred, time, event = (
        rng.normal(size=n_rows) / 2,
        rng.integers(1, 40, n_rows),
        rng.random(n_rows) < 0.6,
    )
    expected_g, expected_h = breslow(pred, time, event)
    for y, extras in [(np.where(event, time, -time), None), (time, {"event": event})]:
        g, h = jb.derivatives(jb.objectives.cox(), pred, y, extras)
        np.testing.assert_allclose(g, expected_g, atol=1e-4)
        assert np.linalg.norm(h - expected_h) < tolerance * np.linalg.norm(expected_h)


def test_cox_matches_xgboost():
    X, y = regression(250)
    X, time = (4 * X).round(), np.exp(-y) * np.where(np.arange(250) % 4, 1, -1)
    ours = jb.train(
        "survival:cox", X, time, update="newton", n_estimators=5, max_depth=2, base_score=0
    )
    theirs = xgb.train(
        {"objective": "survival:cox", "eta": 0.1, "max_depth": 2, "base_score": 1},
        xgb.DMatrix(X, time),
        5,
    )
    np.testing.assert_allclose(ours.predict(X), theirs.predict(xgb.DMatrix(X)), rtol=1e-3)


@pytest.mark.parametrize("name", ["rank:pairwise", "rank:ndcg"])
def test_ranking_learns(name):
    train, held_out = (
        jb.Dataset(*classification(seed=seed, n_classes=4), group=np.arange(500) % 40)
        for seed in (0, 1)
    )
    model = jb.train(name, train, eval_set=held_out, metrics="ndcg@3", max_depth=3)
    curve = model.history["validation"]["ndcg@3"]
    assert curve[-1] > max(0.93, curve[0] + 0.03)
    assert model.intercept == pytest.approx(0, abs=1e-5)


def test_sampling_keeps_groups_whole():
    objective = jb.Objective(lambda pred, y: squared(pred, y).sum(), coupling="group")
    forest = jb.train(
        objective, *regression(), group=np.arange(500) % 10, subsample=0.6, update="newton"
    ).forest
    sizes = forest.cover[forest.starts[:-1]]
    assert (sizes % 50 == 0).all() and len(set(sizes)) > 3


def test_weights_reach_the_loss():
    X, y = regression()
    weight = np.arange(500) % 3
    coupled = jb.Objective(
        lambda pred, y, sample_weight: sample_weight @ squared(pred, y), coupling="all"
    )
    found, expected = (
        jb.train(own, X, y, sample_weight=weight, update="newton", n_estimators=5).predict(X)
        for own in (coupled, squared)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("strength", [1, 300])
def test_a_fairness_penalty(strength):
    X, y = regression()
    side = X[:, 0] > 0

    def loss(pred, y, side, strength):
        gap = jnp.average(pred, weights=side) - jnp.average(pred, weights=1 - side)
        return jnp.mean((pred - y) ** 2) + strength * gap**2

    objective = jb.Objective(loss, coupling="all", hyper={"strength": strength})
    pred = jb.train(objective, X, y, extras={"side": side}, n_estimators=300).predict(X)
    # The optimum moves each side by a constant, and keeps this share of the labels' gap.
    kept = 1 / (1 + strength / (side.mean() * (1 - side.mean())))
    gap = y[side].mean() - y[~side].mean()
    ideal = y - (1 - kept) * gap * (side - side.mean())
    assert pred[side].mean() - pred[~side].mean() == pytest.approx(kept * gap, abs=0.02)
    assert np.std(pred - ideal) < 0.2


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda pred, y: squared(pred, y).sum(), {}, "must take `mask`"),
        (lambda pred, y, mask: squared(pred, y).sum(), {}, "must ignore the rows"),
        (lambda pred, y, mask: jnp.mean(mask * squared(pred, y)), {}, "must ignore the rows"),
        (listwise, {"sample_weight": np.ones(500)}, "needs a `sample_weight` argument"),
        (listwise, {"group": None}, "needs group="),
        (listwise, {"curvature": "full"}, "needs coupling='row'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(loss, options, message):
    with pytest.raises(ValueError, match=message):
        jb.train(
            jb.Objective(loss, coupling="group"),
            *classification(),
            **{"group": uneven_groups()} | options,
        )
