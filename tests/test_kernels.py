"""The CPU kernels against the portable ones, and both against exact arithmetic."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

import jaxboost as jb
from jaxboost.objectives.wide_log1p import log1p
from jaxboost.trees import kernels, sums
from jaxboost.trees.kernels import cpu, portable
from tests.support import (
    assert_same_trees,
    classification,
    log_loss,
    regression,
    sparse_table,
    squared,
    table,
)

BOTH = pytest.mark.parametrize("implementation", [cpu, portable], ids=["cpu", "portable"])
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


@pytest.mark.parametrize(
    ("objective", "data", "params"),
    [
        (log_loss, classification(30_000, missing=0.1), SAMPLING),
        (squared, regression(3000), {"max_depth": 14, "update": "hybrid", "min_child_samples": 3}),
        (lambda pred, y: jnp.abs(pred - y), wide_and_coarse(), {}),
        (squared, table(3000, n_shops=300), {"colsample_bynode": 0.7}),
        (squared, (csr_array(sparse_table()[0]), sparse_table()[1]), {"update": "newton"}),
        (
            jb.objectives.softmax(3),
            (table()[0], np.digitize(table()[1], [1, 2])),
            {"curvature": "full"},
        ),
        (jb.objectives.softmax(3), classification(n_classes=3), {"update": "newton"}),
    ],
    ids=["sampled", "deep", "wide", "categories", "sparse", "full", "softmax"],
)
def test_same_trees(objective, data, params, monkeypatch):
    monkeypatch.delenv("JAXBOOST_KERNELS", raising=False)
    assert kernels.choose_kernels() is cpu
    fast = jb.train(objective, *data, n_estimators=6, **params)
    monkeypatch.setenv("JAXBOOST_KERNELS", "portable")
    assert kernels.choose_kernels() is portable
    assert_same_trees(fast, jb.train(objective, *data, n_estimators=6, **params))
    assert fast.forest.sizes.min() > 15


@BOTH
@given(seed=st.integers(0, 2**32 - 1), exponent=st.integers(-15, 25))
@settings(max_examples=15)
def test_sums_are_exact_beside_a_huge_value(implementation, seed, exponent):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=(3, 20_480)) * 10.0**exponent).astype(np.float32)
    leaves = rng.integers(1, 7, 20_480).astype(np.int32)
    values[0, 0], leaves[0] = 1e9 * 10.0**exponent, 0
    found = np.asarray(sums.sum_by_leaf(implementation, values, leaves, 7))
    exact = [[math.fsum(channel[leaves == leaf]) for leaf in range(7)] for channel in values]
    np.testing.assert_allclose(found, exact, rtol=1e-7, atol=1e-6 * 10.0**exponent)
    order = rng.permutation(20_480)
    np.testing.assert_array_equal(
        found, sums.sum_by_leaf(implementation, values[:, order], leaves[order], 7)
    )


@BOTH
def test_float64_sums_keep_their_digits(implementation):
    values = np.random.default_rng(0).uniform(size=(1, 1001))
    with jax.enable_x64(True):
        found = sums.sum_by_leaf(implementation, jnp.asarray(values), None, 1).item()
    assert found == pytest.approx(math.fsum(values[0]), rel=1e-13)


@BOTH
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_value_spoils_only_its_channel(implementation, bad):
    values = np.ones((2, 512), np.float32)
    values[0, 77] = bad
    np.testing.assert_array_equal(
        sums.sum_by_leaf(implementation, values, None, 1), [[np.nan], [512]]
    )


def test_falls_back_if_xla_rejects_the_handlers(monkeypatch):
    monkeypatch.setattr("jaxboost.native.dispatch._dispatch", "no_such_handler")
    with pytest.warns(RuntimeWarning, match="portable"):
        assert kernels._cpu_kernels.__wrapped__() is portable


def test_unknown_choice_of_kernels(monkeypatch):
    monkeypatch.setenv("JAXBOOST_KERNELS", "fast")
    with pytest.raises(ValueError, match="JAXBOOST_KERNELS"):
        jb.train(squared, *regression())


def test_log1p_stand_in():
    sizes = np.geomspace(1e-30, 1e30, 5000)
    x = np.concatenate([sizes, -sizes[sizes < 1], [0, -1, -2, np.inf, np.nan]]).astype(np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(log1p(x), np.log1p(x.astype(np.float64)), rtol=3e-7)
