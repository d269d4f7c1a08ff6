"""Faults that users of other boosters report, with answers worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from tests.support import (
    assert_same_trees,
    classification,
    column,
    constant,
    log_loss,
    regression,
    run_python,
    squared,
)

FULL_STEP = {
    "update": "newton",
    "learning_rate": 1,
    "base_score": 0,
    "min_child_weight": 0,
    "reg_lambda": 0,
    "n_estimators": 1,
}


def intercept(objective, y, **options):
    return jb.train(objective, constant(len(y)), y, n_estimators=0, **options).intercept.squeeze()


def absolute(pred, y):
    return jnp.abs(pred - y)


def kinked_log_loss(pred, y):
    return jnp.maximum(pred, 0) - pred * y + jnp.log1p(jnp.exp(-jnp.abs(pred)))


def test_intercepts():
    assert intercept(squared, [990.0, 1010]) == pytest.approx(1000)
    assert intercept(log_loss, [1] * 2 + [0] * 98) == pytest.approx(-3.892, abs=1e-3)
    two = intercept(lambda pred, y: squared(pred, y).sum(), [[1.0, 100], [3, 300]], n_outputs=2)
    np.testing.assert_allclose(two, [2, 200], rtol=1e-6)


def test_a_users_function_gives_the_librarys_trees():
    X, y = regression()
    assert_same_trees(jb.train(squared, X, y), jb.train(jb.objectives.squared_error(), X, y))


def test_weights_are_repeated_rows():
    assert intercept(squared, [0.0, 10], sample_weight=[1, 3]) == pytest.approx(7.5)
    X, y = classification(200)
    counts = np.random.default_rng(0).integers(0, 4, 200)
    weighted, repeated = (
        jb.train(
            log_loss,
            data,
            inverse_link=jax.nn.sigmoid,
            metrics=["auc", "logloss"],
            n_estimators=10,
            max_depth=3,
        )
        for data in (
            jb.Dataset(X, y, sample_weight=counts, max_bin=32),
            jb.Dataset(X.repeat(counts, 0), y.repeat(counts), max_bin=32),
        )
    )
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-5)
    for name, curve in repeated.history["train"].items():
        np.testing.assert_allclose(weighted.history["train"][name], curve, rtol=1e-5)


def test_pseudo_huber_far_from_zero():
    assert intercept(
        lambda pred, y: jnp.sqrt(1 + (pred - y) ** 2), [200.0, 500, 5000]
    ) == pytest.approx(500, abs=0.01)


def test_absolute_error_finds_medians():
    model = jb.train(absolute, column(0, 0, 0, 1, 1, 1), [1.0, 2, 9, 20, 30, 100], n_estimators=300)
    np.testing.assert_allclose(model.predict(column(0, 1)), [2, 30], atol=0.01)


def test_pinball_with_distant_groups():
    X = column(*[0, 1] * 250)
    y = 1e6 * X[:, 0] + np.random.default_rng(0).normal(size=500)
    fit, scaled = (
        jb.train(jb.objectives.quantile(0.9), X, own, n_estimators=800).predict(X)
        for own in (y, 1000 * y)
    )
    for group in (0, 1):
        assert np.mean((y <= fit)[group::2]) == pytest.approx(0.9, abs=0.02)
    np.testing.assert_allclose(scaled / 1000, fit, rtol=0, atol=0.05)


def test_focal_loss_descends_where_it_is_concave():
    objective = jb.objectives.focal(2)
    assert jb.derivatives(objective, [-4.0], [1])[1] < 0
    losses = jb.train(objective, constant(4), [1] * 4, base_score=-4).history["train"]["loss"]
    assert losses[0] < 0.5 * jax.nn.sigmoid(4.0) ** 2 * jax.nn.softplus(4.0)
    assert (np.diff(losses) < 0).all()


def test_poisson_does_not_overflow():
    model = jb.train(
        lambda pred, y: jnp.exp(pred) - y * pred,
        constant(1),
        [1000],
        base_score=0,
        n_estimators=300,
    )
    assert model.predict(constant(1))[0] == pytest.approx(6.908, abs=5e-3)


@pytest.mark.parametrize(
    ("objective", "curvature", "gap"),
    [
        (jb.objectives.softmax(2), "full", 1),
        ("multi:softprob", None, 1),
        (jb.objectives.softmax(2), "diagonal", 2),
    ],
)
def test_one_softmax_step(objective, curvature, gap):
    margins = jb.train(
        objective, constant(4), [0, 0, 0, 1], curvature=curvature, **FULL_STEP
    ).predict(constant(1), output_margin=True)
    np.testing.assert_allclose(margins[0], [gap / 2, -gap / 2], rtol=1e-5)


@pytest.mark.parametrize(("curvature", "size"), [("full", 1), ("diagonal", 0.1)])
def test_one_step_on_correlated_outputs(curvature, size):
    def loss(pred, y):
        return (pred - y) @ jnp.array([[1, 0.9], [0.9, 1]]) @ (pred - y) / 2

    model = jb.train(
        loss, constant(1), [[1.0, -1.0]], n_outputs=2, curvature=curvature, **FULL_STEP
    )
    np.testing.assert_allclose(model.predict(constant(1))[0], [size, -size], rtol=1e-4)


@pytest.mark.parametrize("update", ["auto", "newton"])
def test_separable_classes_with_the_full_hessian(update):
    y = np.arange(90) % 3
    model = jb.train(
        jb.objectives.softmax(3), column(*y), y, curvature="full", update=update, n_estimators=500
    )
    assert np.isfinite(model.predict(column(*y), output_margin=True)).all()
    assert model.predict(column(0, 1, 2)).diagonal().min() > 0.9


@pytest.mark.parametrize("update", ["auto", "newton"])
def test_a_row_that_weighs_1e10(update):
    X, weight = column(*[0] * 100, *[1] * 100), np.array([1e10] + [1.0] * 199)
    model = jb.train(
        squared, X, 3 + 4 * X[:, 0], sample_weight=weight, update=update, n_estimators=200
    )
    np.testing.assert_allclose(model.predict(column(0, 1)), [3, 7], atol=1e-3)


def test_tiny_labels():
    X = column(*[-1, 1] * 10)
    np.testing.assert_allclose(
        jb.train(squared, X, 1e-5 * X[:, 0]).predict(X), 1e-5 * X[:, 0], rtol=1e-3
    )


def test_a_label_outside_the_support_is_named():
    def beta(pred, y):
        return -jax.scipy.stats.beta.logpdf(y, *jnp.exp(pred))

    with pytest.raises(FloatingPointError, match="round 0, the loss of row 2"):
        jb.train(beta, constant(3), [0.2, 0.7, 35], n_outputs=2)


def test_missing_labels():
    def trapped(pred, y):
        return jnp.where(jnp.isnan(y), 0, (pred - y) ** 2).sum()

    y = [[1, np.nan], [3, 4]]
    with pytest.raises(FloatingPointError, match=r"row 0.*jnp\.where hides a NaN"):
        jb.train(trapped, constant(2), y, n_outputs=2)
    np.testing.assert_allclose(
        jb.train(jb.objectives.squared_error(2), constant(2), y).predict(constant(1)),
        [[2, 4]],
        rtol=1e-6,
    )


@pytest.mark.parametrize("update", ["auto", "newton"])
def test_nan_in_a_zero_weight_row_never_leaks(update):
    X, y = regression()
    weight = (np.arange(500) % 5 > 0) * 1.0
    spoilt = jb.train(
        squared,
        np.where(weight[:, None] > 0, X, 1e9),
        np.where(weight > 0, y, np.nan),
        sample_weight=weight,
        update=update,
        metrics="rmse",
    )
    clean = jb.train(squared, X[weight > 0], y[weight > 0], update=update, metrics="rmse")
    assert_same_trees(spoilt, clean)
    np.testing.assert_allclose(spoilt.history["train"]["rmse"], clean.history["train"]["rmse"])


@pytest.mark.parametrize("update", ["auto", "newton"])
def test_log_loss_with_a_kink_at_the_start(update):
    X, y = regression()
    y = (y > np.median(y)) * 1
    kinked, smooth = (
        jb.train(loss, X, y, update=update, n_estimators=20).history["train"]["loss"]
        for loss in (kinked_log_loss, log_loss)
    )
    np.testing.assert_allclose(kinked, smooth, rtol=0.02)


def test_check_points_out_the_kink_and_the_clip():
    def clipped(pred, y):
        p = jnp.clip(jax.nn.sigmoid(pred), 1e-7, 1 - 1e-7)
        return -(y * jnp.log(p) + (1 - y) * jnp.log(1 - p))

    assert [finding.kind for finding in jb.check(kinked_log_loss, [0, 1] * 5).findings] == [
        "wrong derivative"
    ]
    assert "dead gradient" in [finding.kind for finding in jb.check(clipped, [0, 1] * 5).findings]


def test_cox():
    g, h = jb.derivatives(jb.objectives.cox(), np.zeros(3), [1.0, 2, 3])
    np.testing.assert_allclose(g, [-2 / 3, -1 / 6, 5 / 6], rtol=1e-6)
    np.testing.assert_allclose(h, [2 / 9, 17 / 36, 17 / 36], rtol=1e-6)
    assert intercept(jb.objectives.cox(), [1.0, 2, 3]) == pytest.approx(0, abs=1e-6)


def test_exposure_stays_aligned():
    model = jb.train(jb.objectives.poisson(), constant(2), [2, 20], extras={"exposure": [1, 10]})
    assert model.predict(constant(1))[0] == pytest.approx(2, rel=1e-5)

    X, exposure = regression()[0], np.random.default_rng(0).integers(1, 50, 500)
    train, held_out = (
        jb.Dataset(X[rows], 2 * exposure[rows], extras={"exposure": exposure[rows]})
        for rows in (slice(300), slice(300, None))
    )
    model = jb.train(jb.objectives.poisson(), train, eval_set=held_out, subsample=0.5)
    np.testing.assert_allclose(model.predict(X), 2, rtol=1e-4)
    assert model.history["validation"]["poisson-deviance"].max() < 1e-6


def test_labels_in_a_column():
    X, y = regression()
    assert_same_trees(jb.train(squared, X, y[:, None]), jb.train(squared, X, y))


@pytest.mark.parametrize(
    ("loss", "advice"),
    [
        (lambda pred, y: jnp.stack([pred - y, pred]) ** 2, "one number.*sum it"),
        (lambda pred, y: np.square(pred - y), "jax.numpy"),
        (lambda pred, y: pred - y if pred > y else y - pred, "jnp.where"),
        (lambda pred, y: y**2, "does not depend on .* the prediction"),
        (lambda pred, y: -((pred - y) ** 2), "unbounded below"),
        (lambda pred, y: pred + y, "unbounded below"),
        (jb.objectives.huber, r"call it: huber\(\)"),
    ],
)
def test_mistaken_losses_say_what_to_change(loss, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        jb.train(loss, *regression())


@pytest.mark.parametrize(
    ("curve", "maximize", "best"),
    [
        ([0.5, 0.3, 0.2, 0.25, 0.4], False, 2),
        ([0.5, 0.6, 0.2, 0.25], True, 1),
        ([np.nan, 0.3, np.nan, 0.4], False, 1),
    ],
)
def test_early_stopping(curve, maximize, best):
    X, y = regression()
    scores = iter(curve)

    def auc(pred, y):  # the name suggests a direction, and must not be heeded
        return next(scores)

    model = jb.train(
        squared,
        X,
        y,
        eval_set=(X, y),
        early_stopping_rounds=2,
        early_stopping_metric=jb.Metric(auc, maximize=maximize),
    )
    assert (model.best_iteration, model.n_rounds, model.stop_reason) == (
        best,
        len(curve),
        "early_stopping",
    )
    with pytest.raises(ValueError, match="direction"):
        jb.train(squared, X, y, eval_set=(X, y), early_stopping_rounds=2, early_stopping_metric=auc)


@pytest.mark.parametrize(
    "softmax",
    [
        lambda pred, y: -jax.nn.log_softmax(pred)[y],
        lambda pred, y: -jnp.sum(jax.nn.one_hot(y, 3) * jax.nn.log_softmax(pred)),
    ],
    ids=["indexed", "one-hot"],
)
def test_bare_softmax(softmax):
    X, y = classification(n_classes=3)
    with pytest.raises(ValueError, match="set n_outputs"):
        jb.train(softmax, X, y)
    with pytest.raises(ValueError, match="numbered from 0 to n_outputs - 1"):
        jb.train(softmax, X, y + 1, n_outputs=3)


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_an_edited_global_is_used(n_outputs):
    offset, table, entry = 1.0, np.array([0.0, 0.0]), np.array(0.0)

    def loss(pred, y):
        return squared(pred, y + offset + jnp.sum(table) + entry).sum()

    def found():
        return intercept(loss, [0.0], n_outputs=n_outputs)

    assert found() == pytest.approx(1)
    offset = 2.0
    assert found() == pytest.approx(2)
    table[1] = 5
    assert found() == pytest.approx(7)
    entry[()] = 3
    assert found() == pytest.approx(10)


def test_a_lambda_model_loads_in_a_new_process(tmp_path):
    X, y = regression()
    model = jb.train(lambda pred, y: squared(pred, y), X, y, inverse_link=lambda margin: 2 * margin)
    model.save(tmp_path / "model")
    code = """
        import sys, numpy as np, pytest, jaxboost as jb
        from tests.support import regression, squared
        X, path = regression()[0], sys.argv[1] + "/model"
        with pytest.raises(ValueError, match="jb.load.path, objective="):
            jb.load(path).predict(X)
        whole = jb.load(path, jb.Objective(squared, inverse_link=lambda margin: 2 * margin))
        margins = jb.load(path).predict(X, output_margin=True)
        np.save(sys.argv[1] + "/found", [margins, whole.predict(X)])
    """
    run_python(code, tmp_path)
    np.testing.assert_array_equal(
        np.load(tmp_path / "found.npy"), [model.predict(X, output_margin=True), model.predict(X)]
    )
