"""The training loop: evaluation, stopping, continuing, sampling and errors."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.metrics

import jaxboost as jb
from jaxboost.boosting import draws
from jaxboost.training.compilation import whole
from tests.support import (
    assert_same_trees,
    classification,
    constant,
    log_loss,
    recorded_compilations,
    regression,
    squared,
)


@pytest.mark.parametrize("update", ["auto", "newton"])
def test_numbers_never_recompile(update):
    def fit(n_rows=500, power=2.0, literal=0.123, **params):
        objective = jb.Objective(
            lambda pred, y, power: literal * power * (pred - y) ** 2, hyper={"power": power}
        )
        return jb.train(objective, *regression(n_rows), update=update, **params)

    whole.loss_programs.clear()
    with recorded_compilations() as first:
        fit(n_estimators=2)
    assert first
    changes = {
        "n_estimators": 300,
        "learning_rate": 1,
        "reg_lambda": 0,
        "reg_alpha": 0.5,
        "gamma": 1,
        "min_child_weight": 4,
        "max_delta_step": 0.5,
        "subsample": 0.5,
        "colsample_bytree": 0.5,
        "colsample_bylevel": 0.5,
        "colsample_bynode": 0.5,
        "random_state": 7,
        "power": 3,
        "literal": 7,
        "max_depth": 8,
        "n_rows": 490,
        "base_score": 1,
    }
    with recorded_compilations() as later:
        for name, value in changes.items():
            fit(**{"n_estimators": 2, name: value})
    assert not later


def test_an_edited_custom_derivative_is_used():
    factor = 1.0
    loss = jax.custom_jvp(lambda pred, y: squared(pred, y))
    loss.defjvp(
        lambda inputs, tangents: (squared(*inputs), factor * (inputs[0] - inputs[1]) * tangents[0])
    )
    options = {"update": "gradient", "base_score": 0, "n_estimators": 1, "reg_lambda": 0}
    assert jb.train(loss, constant(1), [1.0], **options).predict(constant(1))[0] == pytest.approx(
        0.1
    )
    factor = 3.0
    assert jb.train(loss, constant(1), [1.0], **options).predict(constant(1))[0] == pytest.approx(
        0.3
    )


def test_losses_with_equal_values_keep_their_own_derivatives():
    def step(hold):
        loss = lambda pred, y: (pred - y) * hold(pred - y)  # noqa: E731
        options = {"update": "gradient", "base_score": 0, "n_estimators": 1, "reg_lambda": 0}
        return jb.train(loss, constant(1), [1.0], **options).predict(constant(1))[0]

    holds = (lambda miss: miss, jax.lax.stop_gradient, lambda miss: miss)
    assert list(map(step, holds)) == pytest.approx([0.2, 0.1, 0.2])


def test_history_matches_predictions_of_each_round():
    (X, y), (X_val, y_val) = regression(missing=0.1), regression(300, seed=1, missing=0.2)
    seen = []
    capture = jb.Metric(lambda pred, y: seen.append(pred.copy()) or 0, maximize=False, on="margin")
    model = jb.train(
        squared,
        X,
        y,
        eval_set={"held out": jb.Dataset(X_val, y_val, max_bin=2)},
        metrics=capture,
        n_estimators=150,
    )
    for rounds in (1, 70, 150):
        pred = model.predict(X_val, iteration_range=(0, rounds))
        np.testing.assert_array_equal(pred, seen[rounds - 1])
        assert model.history["held out"]["loss"][rounds - 1] == pytest.approx(
            squared(pred, y_val).mean(), rel=1e-5
        )
    assert model.history["train"]["loss"][-1] == pytest.approx(
        squared(model.predict(X), y).mean(), rel=1e-5
    )


def test_early_stopping_watches_the_loss_on_the_last_set():
    (X, y), held_out = regression(), regression(seed=1)
    model = jb.train(
        squared,
        X,
        y,
        eval_set=[(X, y), held_out],
        early_stopping_rounds=5,
        learning_rate=0.5,
        n_estimators=1000,
    )
    best = model.history["validation_1"]["loss"].argmin()
    assert (model.best_iteration, model.n_rounds) == (best, best + 6)
    np.testing.assert_array_equal(model.predict(X), model.predict(X, iteration_range=(0, best + 1)))


def test_callbacks_see_every_round_and_can_stop():
    seen = []
    model = jb.train(
        squared,
        *regression(),
        callbacks=[lambda progress: np.int32(progress.round) == 6, seen.append, str],
    )
    assert (model.n_rounds, model.stop_reason) == (7, "callback")
    assert [progress.scores["train"]["loss"] for progress in seen] == list(
        model.history["train"]["loss"]
    )
    assert_same_trees(model, jb.train(squared, *regression(), n_estimators=7))


@pytest.mark.parametrize("objective", [squared, jb.objectives.cauchy()], ids=["smooth", "rough"])
def test_continuing_equals_not_stopping(objective, tmp_path):
    X, y = regression()
    options = {"subsample": 0.8, "colsample_bynode": 0.5, "random_state": 3}
    jb.train(objective, X, y, n_estimators=12, **options).save(tmp_path / "model")
    first = jb.load(tmp_path / "model")
    continued = jb.train(objective, X, y, n_estimators=18, init_model=first, **options)
    whole = jb.train(objective, X, y, n_estimators=30, **options)
    assert_same_trees(continued, whole)
    np.testing.assert_array_equal(
        continued.history["train"]["loss"], whole.history["train"]["loss"]
    )
    assert first.n_rounds == 12


def noisy(seed):
    X, y = regression(seed=seed)
    return X, y + 2 * np.random.default_rng(seed).normal(size=len(y)).astype(np.float32)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.5}, {"booster": "dart"}], ids=["plain", "momentum", "dart"]
)
def test_continuing_starts_from_the_best_round(options):
    (X, y), held_out = noisy(0), noisy(1)
    options = options | {"eval_set": held_out, "n_estimators": 60}
    stopped = jb.train(squared, X, y, early_stopping_rounds=10, **options)
    n_used = stopped.best_iteration + 1
    assert n_used < stopped.n_rounds
    continued = jb.train(squared, X, y, init_model=stopped, **options)
    assert continued.n_rounds == len(continued.history["validation"]["loss"]) == n_used + 60
    kept = continued.predict(X, iteration_range=(0, n_used))
    np.testing.assert_array_equal(kept, stopped.predict(X))
    loss = squared(continued.predict(X), y).mean()
    assert continued.history["train"]["loss"][-1] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("watched", ["loss", sklearn.metrics.r2_score], ids=["loss", "metric"])
def test_continuing_never_stops_on_a_worse_model(watched):
    (X, y), (X_val, y_val) = noisy(0), noisy(1)
    options = {"eval_set": (X_val, y_val), "early_stopping_rounds": 5}
    options["early_stopping_metric"] = watched
    first = jb.train(squared, X, y, **options)
    harmed = jb.train(squared, X, -y, init_model=first, **options)
    assert harmed.best_iteration == first.best_iteration == harmed.n_rounds - 6
    np.testing.assert_array_equal(harmed.predict(X_val), first.predict(X_val))
    helped = jb.train(squared, X_val, y_val, init_model=first, n_estimators=9, **options)
    assert helped.best_iteration == first.best_iteration + 9


def test_continuing_on_other_data():
    model = None
    for seed in range(3):
        X, y = regression(seed=seed)
        model = jb.train(
            squared, X, y, init_model=model, n_estimators=150, eval_set=(X, y) if seed else None
        )
    assert len(np.unique(model.forest.threshold[model.forest.feature == 1])) > 256
    assert model.history["train"]["loss"][-1] == pytest.approx(
        squared(model.predict(X), y).mean(), rel=1e-4
    )
    assert np.isnan(model.history["validation"]["loss"]).sum() == 150


def test_base_margin_is_an_offset_under_the_intercept():
    X, y = regression()
    offset = X[:, 0] * 3
    model, shifted = (
        jb.train(squared, X, y + offset, base_margin=offset, n_estimators=5),
        jb.train(squared, X, y, n_estimators=5),
    )
    np.testing.assert_allclose(
        model.predict(X, base_margin=offset), shifted.predict(X) + offset, atol=1e-4
    )
    with pytest.raises(ValueError, match="base_margin"):
        model.predict(X)


def test_labels_that_float32_would_blur():
    X, y = regression()
    y = y.astype(np.float64)
    found = jb.train(squared, X, 1.7e9 + y, n_estimators=10).predict(X)
    np.testing.assert_allclose(
        found - 1.7e9, jb.train(squared, X, y, n_estimators=10).predict(X), atol=1e-4
    )
    assert jnp.ones(1).dtype == jnp.float32


def test_a_share_just_short_of_one():
    y = np.array([0.2, 0.5, 1 - 1e-10])
    model = jb.train(lambda pred, y: squared(pred, jnp.log1p(-y)), constant(3), y, n_estimators=1)
    assert model.intercept == pytest.approx(np.log1p(-y).mean())


def test_subsample_and_seed():
    X, y = regression()
    first, again, other = (
        jb.train(squared, X, y, subsample=0.3, random_state=seed) for seed in (1, 1, 2)
    )
    assert_same_trees(first, again)
    assert not np.array_equal(first.predict(X), other.predict(X))
    sizes = first.forest.cover[first.forest.starts[:-1]]
    assert sizes.mean() == pytest.approx(150, abs=4)
    assert sizes.std() == pytest.approx(np.sqrt(500 * 0.3 * 0.7), rel=0.25)


def test_every_row_is_as_likely_to_be_sampled():
    draw = jax.vmap(lambda key: draws.sample_rows(key, jnp.float32(0.3), jnp.arange(64)))
    kept = np.asarray(draw(jnp.arange(20_000, dtype=jnp.uint32)))
    np.testing.assert_allclose(kept.mean(axis=0), 0.3, atol=0.015)
    np.testing.assert_allclose(np.corrcoef(kept.T), np.eye(64), atol=0.04)


def test_column_samples_are_nested_and_fair():
    bins = jb.Dataset(np.eye(20), np.ones(20)).bins

    def draw(seed):
        allowed = draws.sample_features(seed, jnp.array([0.5, 0.6, 0.34]), bins, bins.all_sources)
        return jnp.stack([allowed(jnp.arange(64, 128), depth) for depth in range(12)])

    masks = np.asarray(jax.jit(jax.vmap(draw))(jnp.arange(200, dtype=jnp.uint32)))
    assert (masks.sum(3) == 2).all() and (masks.any(2).sum(2) == 6).all()
    assert np.median(masks.any((1, 2)).sum(1)) == masks.any((1, 2)).sum(1).max() == 10
    np.testing.assert_allclose(masks.mean((0, 1, 2)), 0.1, atol=0.025)


def test_trees_keep_to_their_column_sample():
    forest = jb.train(squared, *regression(), colsample_bytree=0.5).forest
    used = [
        set(tree.feature[tree.left > 0]) for tree in (forest.trees(i, i + 1) for i in range(100))
    ]
    assert max(map(len, used)) == 2 and len(set(map(frozenset, used))) >= 6


def test_a_deep_tree_fits_every_row():
    X, y = regression(5000)
    model = jb.train(
        squared, X, y, max_depth=30, update="newton", n_estimators=1, learning_rate=1, reg_lambda=0
    )
    assert model.forest.sizes[0] > 9000
    assert np.quantile(np.abs(model.predict(X) - y), 0.99) < 0.01


@pytest.mark.parametrize(
    "X",
    [constant(1), constant(9), constant(9) * np.nan],
    ids=["one row", "constant", "all missing"],
)
def test_nothing_to_split_on(X):
    y = np.arange(len(X)) + 1.0
    np.testing.assert_allclose(jb.train(squared, X, y).predict(X), y.mean(), rtol=1e-6)


def test_a_single_class_gives_a_finite_model():
    X = regression()[0]
    assert (jb.train("binary:logistic", X, np.zeros(500, int)).predict(X) < 1e-6).all()


def test_a_bounded_loss_does_not_start_where_its_slope_has_faded():
    X, y = regression()
    y = (y > 0.5) * 1
    model = jb.train(lambda pred, y: jax.nn.sigmoid((1 - 2 * y) * pred), X, y)
    assert np.mean((model.predict(X) > 0) == y) > 0.9


def test_divergence_names_the_round_and_row():
    y = np.array([1.0] * 6 + [1e4])
    with pytest.raises(FloatingPointError, match=r"round 0, the loss of row 6 is inf.*too long"):
        jb.train(
            lambda pred, y: jnp.exp(pred) - y * pred, y[:, None], y, update="newton", base_score=0
        )


def test_a_bad_evaluation_row_is_named():
    X, y = regression()
    with pytest.raises(
        FloatingPointError, match="eval_set 'validation' after round 0, the loss of row 3"
    ):
        jb.train(
            lambda pred, y: squared(pred, jnp.log(y)),
            X,
            np.exp(y),
            eval_set=(X[:5], [1.0, 1, 1, -1, 1]),
        )


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize("verbose", [None, True, False])
def test_progress_bar(verbose, is_terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr("jaxboost.training.monitor._QUIET_SECONDS", 0)
    jb.train(squared, *regression(), verbose=verbose)
    assert ("100/100" in screen.getvalue()) == (is_terminal if verbose is None else verbose)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_dept": 3}, "did you mean 'max_depth'"),
        ({"eta": 0.3}, "did you mean 'learning_rate'"),
        ({"update": "newtom"}, "did you mean 'newton'"),
        ({"metrics": "rsme"}, "did you mean 'rmse'"),
        ({"max_depth": 0}, "max_depth=0, for no limit, needs max_leaves"),
        ({"max_depth": 2.5}, "max_depth must be an integer"),
        ({"subsample": 0}, "subsample must be a number above 0"),
        ({"learning_rate": np.nan}, "learning_rate must be"),
        ({"max_bin": 100_000}, "max_bin"),
        ({"safeguard": "abs"}, "no effect with update='auto'"),
        (
            {"update": "newton", "safeguard": "none", "hessian_floor": 1},
            "hessian_floor has no effect",
        ),
        ({"update": "gradient", "curvature": "full"}, "curvature has no effect"),
        ({"update": "natural"}, "sample="),
        ({"huber_slope": 2}, "huber_slope has no effect"),
        ({"early_stopping_rounds": 3}, "needs an eval_set"),
        ({"extras": {"exposur": np.ones(500)}}, "nothing takes 'exposur'"),
        ({"group": np.ones(500)}, "nothing takes 'group'"),
        ({"base_score": [1, 2]}, "base_score"),
        ({"eval_set": (np.ones((3, 5)), np.ones(3))}, "eval_set 'validation': X has 5 features"),
        ({"eval_set": classification(), "base_margin": np.ones(500)}, "pass a Dataset"),
        ({"eval_set": {"train": classification(seed=1)}}, "keeps that name"),
        ({"metrics": "logloss"}, "inverse_link"),
        ({"metrics": lambda pred, y: 0, "sample_weight": np.ones(500)}, "must take sample_weight"),
        ({"init_model": "model.npz"}, "jb.load"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.train(log_loss, *classification(), **arguments)
