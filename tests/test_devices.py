"""Each formulation, on whichever device JAX finds, against the Numba kernels on the CPU.

`python -m benchmarks.accelerator` runs this file with only pytest and the core dependencies.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import csr_array

import jaxboost as jb
from jaxboost import functional as F
from jaxboost.trees import kernels, sums
from jaxboost.trees.kernels.portable import Portable
from tests.support import (
    assert_same_trees,
    classification,
    log_loss,
    regression,
    sparse_table,
    squared,
)

PLATFORM = jax.default_backend()
SAMPLING = {
    "subsample": 0.7,
    "colsample_bytree": 0.9,
    "colsample_bylevel": 0.9,
    "colsample_bynode": 0.7,
}


def wide_and_coarse():
    rng = np.random.default_rng(0)
    X = rng.integers(0, rng.integers(1, 12, 71), (3000, 71)).astype(np.float32)
    X[:, 40] = np.where(X[:, 3] > 1, np.nan, X[:, 40])
    return X, X[:, ::7].sum(1) + rng.normal(size=3000)


def categories(n_classes=None):
    X, y = regression(2000, missing=0.1)
    X[:, :2] = np.round(X[:, :2] * [90, 2])
    return X, y if n_classes is None else np.digitize(y, [-0.5, 0.5])


def sparse():
    X, y = sparse_table(2000)
    return csr_array(X), y


CASES = {
    "sampled": (log_loss, lambda: classification(30_000, missing=0.1), SAMPLING),
    "deep": (
        squared,
        lambda: regression(2000),
        {"max_depth": 14, "update": "hybrid", "min_child_samples": 3},
    ),
    "wide": (lambda pred, y: jnp.abs(pred - y), wide_and_coarse, {}),
    "categories": (squared, categories, {"categorical": [0, 1], "update": "newton", **SAMPLING}),
    "sparse": (squared, sparse, {"update": "newton"}),
    "softmax": (
        jb.objectives.softmax(3),
        lambda: classification(n_classes=3),
        {"update": "newton"},
    ),
    "full": (
        jb.objectives.softmax(3),
        lambda: categories(3),
        {"curvature": "full", "categorical": [1]},
    ),
}
# On a CPU, where each compiles for seconds, the formulations share the cases out.
PAIRS = (
    [
        *(("portable", name) for name in ("sampled", "wide", "full")),
        *(("gpu", name) for name in ("sampled", "deep", "sparse")),
        *(("tpu", name) for name in ("categories", "softmax")),
    ]
    if PLATFORM == "cpu"
    else [(kernels.formulation_for(PLATFORM), name) for name in CASES]
)


@pytest.mark.parametrize(("formulation", "name"), PAIRS)
def test_same_trees(formulation, name, monkeypatch):
    objective, data, params = CASES[name]
    monkeypatch.delenv("JAXBOOST_KERNELS", raising=False)
    with jax.default_device(jax.devices("cpu")[0]):
        assert not isinstance(kernels.choose_kernels(), Portable)
        expected = jb.train(objective, *data(), n_estimators=5, **params)
    monkeypatch.setenv("JAXBOOST_KERNELS", formulation)
    assert kernels.choose_kernels() == Portable(formulation)
    found = jb.train(objective, *data(), n_estimators=5, **params)
    assert expected.forest.sizes.min() > 15
    if PLATFORM == "cpu":
        assert_same_trees(found, expected)
    else:  # another device rounds the loss differently, which can turn a tie
        losses = (own.history["train"]["loss"] for own in (found, expected))
        np.testing.assert_allclose(*losses, rtol=5e-3)


@pytest.mark.parametrize("formulation", ["gpu", "tpu"])
def test_sums_are_exact(formulation):
    rng = np.random.default_rng(0)
    values, leaves = rng.normal(size=(3, 8192)).astype("f4"), rng.integers(1, 600, 8192, "i4")
    values[0, 0], leaves[0] = 1e9, 0
    found = jax.jit(sums.sum_by_leaf, static_argnums=(0, 3))(
        Portable(formulation), values, leaves, 600
    )
    exact = [[math.fsum(channel[leaves == leaf]) for leaf in range(600)] for channel in values]
    np.testing.assert_allclose(found, exact, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(("platform", "formulation"), [("cuda", "gpu"), ("tpu", "tpu")])
def test_a_step_and_prediction_lower_without_the_host(platform, formulation, monkeypatch):
    monkeypatch.setenv("JAXBOOST_KERNELS", formulation)
    X, y = categories()
    data, params = jb.Dataset(X, y > 0, categorical=[1]), {"n_estimators": 1, **SAMPLING}
    task, model = (
        F.prepare("binary:logistic", data, **params),
        jb.train("binary:logistic", data, **params),
    )
    leaves, structure = jax.tree.flatten(task)

    def step(*leaves):
        task = jax.tree.unflatten(structure, leaves)
        return jax.tree.leaves(F.step(task, F.init(task)))

    for function, arguments in ((step, leaves), (model.as_jax(), [model.encode(X)])):
        text = jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()
        assert "stablehlo.while" in text and "custom_call" not in text and "xf64>" not in text
        assert ("dot_general" in text) == (platform == "tpu" and function is step)


def test_device_arrays_stay_there(monkeypatch):
    monkeypatch.setenv("JAXBOOST_KERNELS", "tpu" if PLATFORM == "tpu" else "gpu")
    (X, y), weight = regression(2000, missing=0.1), np.arange(2000) % 3
    X[:, 0] = np.where(X[:, 0] > 1, -999, np.maximum(X[:, 0], 0))
    params = {"update": "newton", "n_estimators": 5, "missing": -999, "sample_weight": weight}
    expected = jb.train(squared, X, y, eval_set=(X[:99], y[:99]), metrics="mae", **params)
    monkeypatch.setattr("jaxboost.data.binning._bin", None)
    monkeypatch.setattr("jaxboost.training.evaluation.Scorer.__call__", None)
    on_device = jnp.asarray(X)
    found = jb.train(
        squared, on_device, y, eval_set=(on_device[:99], y[:99]), metrics="mae", **params
    )
    predictions = found.predict(on_device)
    monkeypatch.undo()
    assert_same_trees(found, expected)
    np.testing.assert_array_equal(predictions, expected.predict(X))
    assert found.history["validation"]["mae"][-1] == pytest.approx(
        np.abs(predictions - y)[:99].mean()
    )
