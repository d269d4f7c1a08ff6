"""Replaceable parts, schedules and momentum, against the built-in parts and plain references."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.tree import DecisionTreeRegressor

import jaxboost as jb
from tests.support import assert_same_trees, classification, log_loss, regression, squared

NEWTON = {"update": "newton", "n_estimators": 8, "max_depth": 3}


def coarse(n_rows=500):
    X, y = regression(n_rows)
    return np.round(8 * X), y


def test_parts_that_restate_the_built_in_ones_give_the_same_model():
    def score(side, reg_lambda):
        return (side.gradient**2 / (side.curvature + reg_lambda)).sum()

    def criterion(left, right, reg_lambda):
        parent = jax.tree.map(jnp.add, left, right)
        return score(left, reg_lambda) + score(right, reg_lambda) - score(parent, reg_lambda)

    own = {
        "update": lambda g, h: (g, jnp.ones_like(h), h),
        "split_criterion": criterion,
        "leaf_solver": lambda leaves, reg_lambda: (
            -leaves.gradient / (leaves.curvature + reg_lambda[None])
        ),
        "row_sampler": lambda key, g, h: jnp.ones(len(g)),
    }
    objective, (X, y) = jb.objectives.softmax(3), classification(n_classes=3)
    common = {"n_estimators": 4, "max_depth": 3, "multi_strategy": "multi_output_tree"}
    theirs = jb.train(objective, X, y, update="hybrid", **common)
    ours = jb.train(objective, X, y, **own, **common)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-5)
    np.testing.assert_allclose(ours.forest.gain, theirs.forest.gain, rtol=1e-3)


def test_a_criterion_and_a_solver_against_scikit_learn():
    def friedman(left, right):
        gap = left.gradient / left.count - right.gradient / right.count
        return left.count * right.count / (left.count + right.count) * gap**2

    def maximum(leaves, leaf, y, pred):
        return jax.ops.segment_max(y - pred, leaf, len(leaves.count))

    X, y = coarse()
    parts = {"split_criterion": friedman, "leaf_solver": maximum}
    model = jb.train(squared, X, y, **NEWTON | {"n_estimators": 1}, learning_rate=1, **parts)
    leaves = DecisionTreeRegressor(max_depth=3).fit(X, y).apply(X)
    np.testing.assert_allclose(
        model.predict(X), [y[leaves == own].max() for own in leaves], atol=1e-5
    )


def test_a_sampler_multiplies_rows():
    X, y = coarse()
    times = np.random.default_rng(0).integers(0, 3, 500)
    common = {**NEWTON, "base_score": 0}
    sampled = jb.train(
        squared, X, y, extras={"times": times}, row_sampler=lambda key, g, h, times: times, **common
    )
    repeated = jb.train(squared, X.repeat(times, 0), y.repeat(times), **common)
    np.testing.assert_allclose(
        sampled.predict(X[times > 0]), repeated.predict(X[times > 0]), atol=1e-5
    )


def test_parts_are_frozen_and_checked():
    X, y = regression()
    factor = 1.0

    def update(g, h):
        return factor * g, h

    first = jb.train(squared, X, y, update=update, n_estimators=1, max_depth=2)
    factor = 2.0
    second = jb.train(squared, X, y, update=update, n_estimators=1, max_depth=2)
    np.testing.assert_allclose(second.forest.value, 2 * first.forest.value, rtol=1e-6)
    for error, match, params in [
        (ValueError, "must return", {"update": lambda g, h: g}),
        (ValueError, "row_sampler must return shape", {"row_sampler": lambda key, g, h: g[:3]}),
        (ValueError, "subsample", {"row_sampler": lambda key, g, h: g, "subsample": 0.5}),
        (TypeError, "jax.numpy", {"split_criterion": lambda a, b: max(a.gradient, b.gradient)}),
        (TypeError, "must be a function", {"leaf_solver": "median"}),
        (ValueError, "round 3", {"learning_rate": lambda round: 2.5 - round}),
        (ValueError, "nesterov", {"momentum": "heavy"}),
        (ValueError, "replaces", {"min_child_weight": 2, "min_equivalent_samples": 2}),
    ]:
        with pytest.raises(error, match=match):
            jb.train(squared, X, y, **NEWTON | params)


def test_schedule_and_nesterov_against_a_plain_loop(tmp_path):
    (X, y), schedule = coarse(), optax.linear_schedule(0.3, 0.05, 10)
    params = {**NEWTON, "learning_rate": schedule, "momentum": "nesterov", "reg_lambda": 0}
    model = jb.train(squared, X, y, **params | {"n_estimators": 12}, eval_set=(X, y))
    model.save(tmp_path / "model")
    now = before = np.full(500, y.mean(dtype=float))
    for t in range(12):
        ahead = now + t / (t + 3) * (now - before)
        tree = DecisionTreeRegressor(max_depth=3, random_state=0).fit(X, y - ahead)
        now, before = ahead + float(schedule(t)) * tree.predict(X), now
        found = jb.load(tmp_path / "model").predict(X, iteration_range=(0, t + 1))
        np.testing.assert_allclose(found, now, atol=1e-4)
        loss = model.history["validation"]["loss"][t]
        assert loss == pytest.approx(np.mean(squared(now, y)), rel=1e-4)
    half = jb.train(squared, X, y, **params | {"n_estimators": 6}, eval_set=(X, y))
    resumed = jb.train(
        squared, X, y, **params | {"n_estimators": 6}, eval_set=(X, y), init_model=half
    )
    np.testing.assert_allclose(resumed.predict(X), now, atol=1e-4)


def test_sigrists_leaf_minimum():
    X, y = classification()
    model = jb.train(log_loss, X, y, **NEWTON, learning_rate=1, min_equivalent_samples=40)
    trees = [model.forest.trees(index, index + 1) for index in range(8)]
    smallest = [500 * tree.cover.min() / tree.cover[0] for tree in trees]
    assert 39.99 < min(smallest) < 42 and trees[-1].cover[0] < 0.6 * trees[0].cover[0]
    first_order = NEWTON | {"update": "gradient"}
    assert_same_trees(
        jb.train(log_loss, X, y, **first_order, min_equivalent_samples=40),
        jb.train(log_loss, X, y, **first_order, min_child_weight=40),
    )
