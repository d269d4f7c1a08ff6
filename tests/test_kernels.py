"""The kernels against exact arithmetic. `test_devices.py` compares their trees."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxboost as jb
from jaxboost.objectives.wide_log1p import log1p
from jaxboost.training.compilation import whole
from jaxboost.trees import kernels, sums
from jaxboost.trees.kernels import cpu
from jaxboost.trees.kernels.layout import LEFT
from jaxboost.trees.kernels.portable import Portable
from tests.support import (
    regression,
    run_python,
    squared,
)

portable = Portable()
BOTH = pytest.mark.parametrize("implementation", [cpu, portable], ids=["cpu", "portable"])


@BOTH
@given(seed=st.integers(0, 2**32 - 1), exponent=st.integers(-15, 25))
@settings(max_examples=15)
def test_sums_are_exact_beside_a_huge_value(implementation, seed, exponent):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=(3, 20_480)) * 10.0**exponent).astype(np.float32)
    leaves = rng.integers(1, 7, 20_480).astype(np.int32)
    values[0, 0], leaves[0] = 1e9 * 10.0**exponent, 0
    computed = np.asarray(sums.sum_by_leaf(implementation, values, leaves, 7))
    exact = [[math.fsum(channel[leaves == leaf]) for leaf in range(7)] for channel in values]
    np.testing.assert_allclose(computed, exact, rtol=1e-7, atol=1e-6 * 10.0**exponent)
    order = rng.permutation(20_480)
    np.testing.assert_array_equal(
        computed, sums.sum_by_leaf(implementation, values[:, order], leaves[order], 7)
    )


@BOTH
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_nodes_are_weighed_by_their_rows(implementation, dtype):
    rng = np.random.default_rng(0)
    splits = np.zeros((8, 5), np.int32)
    splits[[0, 2], LEFT] = 1, 3
    leaves = rng.choice(np.int32([1, 3, 4]), 200 * 512)
    weight = rng.uniform(0, 2, len(leaves)).astype(dtype)
    below = [[1, 3, 4], [1], [3, 4], [3], [4], [], [], []]
    expected = [math.fsum(weight[np.isin(leaves, nodes)]) for nodes in below]
    computed = implementation.weigh_nodes(jnp.asarray(splits), leaves, weight)
    np.testing.assert_allclose(computed, expected, rtol=2e-7)


@BOTH
def test_float64_sums_keep_their_digits(implementation):
    values = np.random.default_rng(0).uniform(size=(1, 1001))
    with jax.enable_x64(True):
        computed = sums.sum_by_leaf(implementation, jnp.asarray(values), None, 1).item()
    assert computed == pytest.approx(math.fsum(values[0]), rel=1e-13)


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
        assert kernels._cpu_kernels.__wrapped__() == portable


def test_unknown_choice_of_kernels(monkeypatch):
    monkeypatch.setenv("JAXBOOST_KERNELS", "fast")
    with pytest.raises(ValueError, match="JAXBOOST_KERNELS"):
        jb.train(squared, *regression())


def test_log1p_stand_in():
    sizes = np.geomspace(1e-30, 1e30, 5000)
    x = np.concatenate([sizes, -sizes[sizes < 1], [0, -1, -2, np.inf, np.nan]]).astype(np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(log1p(x), np.log1p(x.astype(np.float64)), rtol=3e-7)


def test_a_cpu_without_wide_vectors_bins_and_predicts_alike(tmp_path):
    code = """
        import sys, numpy as np, jaxboost as jb
        from tests.support import regression

        X, y = regression(3000, missing=0.1)
        margins = [jb.load(f"{sys.argv[1]}/{depth}").predict(X) for depth in (2, 5, 9)]
        np.savez(f"{sys.argv[1]}/margins", *margins, jb.Dataset(X, y).bins.columns.dense)
    """
    X, y = regression(3000, missing=0.1)
    data = jb.Dataset(X, y)
    models = {
        depth: jb.train(squared, data, n_estimators=5, max_depth=depth) for depth in (2, 5, 9)
    }
    for depth, model in models.items():
        model.save(tmp_path / str(depth))
    run_python(code, tmp_path, NUMBA_CPU_NAME="generic")
    expected = [*(model.predict(X) for model in models.values()), data.bins.columns.dense]
    with np.load(tmp_path / "margins.npz") as saved:
        for ours, theirs in zip(expected, saved.values(), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_two_sums_that_share_a_factor_are_compiled_correctly():
    def both(factor, first, second):
        return (factor[:, None, None, None] * first).sum(0) + (
            factor[:, None, None, None] * second
        ).sum(0)

    arguments = np.float32([2, 3]), *np.random.default_rng(0).random((2, 2, 4, 1, 1024), np.float32)
    found = whole.run(both, arguments, size=1 << 16)
    np.testing.assert_allclose(found, both(*arguments), rtol=1e-5)
