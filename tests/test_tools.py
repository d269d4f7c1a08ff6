"""`check` and `Adapter`."""

import jax
import jax.numpy as jnp
import lightgbm as lgb
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xgboost as xgb

import jaxboost as jb
from tests.support import classification, log_loss, regression, squared

X, REAL = regression(2000)
BINARY = (REAL > 0) * 1


@pytest.mark.parametrize(
    ("loss", "y", "kinds"),
    [
        (squared, 1e6 * REAL, set()),
        (log_loss, BINARY, set()),
        ("count:poisson", np.exp(REAL).round(), set()),
        ("multi:softprob", classification(2000, n_classes=3)[1], set()),
        ("survival:cox", np.exp(REAL[:100]), set()),
        ("binary:hinge", BINARY, {"rough"}),
        (jb.objectives.cauchy(0.1), REAL, {"not convex", "rough"}),
    ],
    ids=["squared", "log", "poisson", "softmax", "cox", "hinge", "cauchy"],
)
def test_sound_losses_pass(loss, y, kinds):
    report = jb.check(loss, y)
    assert report.ok and "should train" in str(report)
    assert {finding.kind for finding in report.findings} == kinds


@pytest.mark.parametrize(
    ("loss", "y", "severity", "kind"),
    [
        (
            lambda pred, y: (pred - y) * jax.lax.stop_gradient(pred - y),
            REAL,
            "warning",
            "wrong derivative",
        ),
        (lambda pred, y: 1.0 * ((pred > 0) != y), BINARY, "error", "dead gradient"),
        (lambda pred, y: pred - y * jnp.log(pred), np.exp(REAL), "warning", "not finite"),
        (
            lambda pred, y: -jnp.log(jnp.where(y, jax.nn.sigmoid(pred), 1 - jax.nn.sigmoid(pred))),
            BINARY,
            "warning",
            "not finite",
        ),
        (
            lambda pred, y: squared(pred, y) + jnp.where(pred > -3, jnp.sqrt(pred + 3), 0),
            REAL,
            "warning",
            "not finite",
        ),
        (lambda pred, y: squared(pred, jnp.log(y)), REAL, "error", "not finite"),
        (lambda pred, y: pred + y * jnp.exp(-pred), BINARY, "warning", "unbounded"),
        (lambda pred, y: -squared(pred, y), REAL, "error", "refused"),
        (lambda pred, y: max(pred, y), REAL, "error", "refused"),
    ],
    ids=[
        "stop_gradient",
        "0-1",
        "domain",
        "naive",
        "where",
        "label",
        "gamma at 0",
        "sign",
        "python",
    ],
)
def test_faults_are_found(loss, y, severity, kind):
    report = jb.check(loss, y)
    assert not report.ok and (severity, kind) in [finding[:2] for finding in report.findings]


def test_the_plot_shows_the_loss_and_its_derivatives():
    figure = jb.check(log_loss, BINARY).plot()
    (x, loss), (_, g), (_, h) = (panel.lines[1].get_data() for panel in figure.axes)
    plt.close(figure)
    p = 1 / (1 + np.exp(-x))
    np.testing.assert_allclose([loss, g, h], [-np.log(1 - p), p, p * (1 - p)], rtol=1e-6)


def with_xgboost(adapter, y, n_outputs=1):
    start = np.tile(adapter.intercept, (len(y), 1)).squeeze()
    data = xgb.DMatrix(X, np.zeros((len(y), n_outputs)), base_margin=start)
    return xgb.train({"eta": 0.1, "max_depth": 4, "nthread": 1}, data, 100, obj=adapter).predict(
        data, output_margin=True
    )


def with_lightgbm(adapter, y, n_outputs=1):
    start = np.tile(adapter.intercept, (len(y), 1)).squeeze()
    params = {
        "objective": adapter,
        "max_depth": 4,
        "num_class": n_outputs,
        "verbose": -1,
        "num_threads": 1,
    }
    return start + lgb.train(
        params, lgb.Dataset(X, np.zeros(len(y)), init_score=start), 100
    ).predict(X)


@pytest.mark.parametrize("library", [with_xgboost, with_lightgbm])
@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (lambda pred, y: jnp.abs(pred - y), 1000 * REAL),
        (lambda pred, y: jnp.log1p((pred - y) ** 2), 10 * REAL),
        (lambda pred, y: jnp.maximum(1 - (2 * y - 1) * pred, 0), BINARY),
        (lambda pred, y: 1e-6 * log_loss(pred, y), BINARY),
    ],
    ids=["absolute", "cauchy", "hinge", "tiny log loss"],
)
def test_other_libraries_learn_as_jaxboost_does(library, loss, y):
    adapter = jb.Adapter(loss, y)
    margins = library(adapter, y)
    ours = jb.train(loss, X, y, max_depth=4).predict(X)
    constant, found, expected = (
        np.mean(loss(own, y)) for own in (adapter.intercept, margins, ours)
    )
    assert constant - found > 0.9 * (constant - expected)
    np.testing.assert_array_equal(library(adapter, y), margins)


@pytest.mark.parametrize("library", [with_xgboost, with_lightgbm])
def test_adapter_with_several_outputs_or_params(library):
    y = classification(2000, n_classes=3)[1]
    for objective in (jb.objectives.softmax(3), jb.objectives.ordinal(3)):
        adapter = jb.Adapter(objective, y)
        assert (
            np.mean(adapter.predict(library(adapter, y, objective.n_outputs)).argmax(1) == y) > 0.8
        )
    assert adapter.loss_params["log_gaps"] > 0.5


def test_adapter_keeps_its_intercept_beside_a_base_margin():
    offset = X[:, 1]
    counts = np.random.default_rng(0).poisson(np.exp(5 + offset + X[:, 0] / 4))
    adapter = jb.Adapter("count:poisson", counts, base_margin=offset)
    found = []
    for start in (offset, offset + adapter.intercept):
        data = xgb.DMatrix(X, base_margin=start)
        booster = xgb.train({"base_score": adapter.intercept, "nthread": 1}, data, 3, obj=adapter)
        found.append(adapter.predict(booster.predict(data, output_margin=True)))
    np.testing.assert_allclose(*found, rtol=1e-3)
    assert found[0].sum() == pytest.approx(counts.sum(), rel=0.02)


def test_adapter_refuses_weights_that_it_was_not_given():
    with pytest.raises(ValueError, match="weights"):
        xgb.train({}, xgb.DMatrix(X, REAL, weight=1 + BINARY), 1, obj=jb.Adapter(squared, REAL))
