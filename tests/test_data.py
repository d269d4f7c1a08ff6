"""Validation, cuts and bins."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxboost as jb
from tests.support import assert_same_trees, regression, squared


def assert_validation_is_training(model):
    curves = [model.history[name]["loss"] for name in ("validation", "train")]
    np.testing.assert_allclose(*curves, rtol=1e-6)


@given(
    seed=st.integers(0, 2**32 - 1),
    n_rows=st.integers(1, 1500),
    max_bin=st.sampled_from([2, 7, 41, 42, 255, 256]),
    dtype=st.sampled_from([np.float32, np.float64, np.int64, np.int16]),
    weighted=st.booleans(),
)
@settings(max_examples=80)
def test_bins_follow_the_cuts(seed, n_rows, max_bin, dtype, weighted):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(n_rows, 5)) * [1, 5, 30, 1000, 1000]).round().astype(dtype)
    if X.dtype.kind == "f":
        X[:, 3:] = np.where(
            rng.random((n_rows, 2)) < 0.1,
            rng.choice([np.nan, np.inf, -np.inf], (n_rows, 2)),
            X[:, 3:],
        )
    data = jb.Dataset(
        X,
        np.zeros(n_rows),
        max_bin=max_bin,
        sample_weight=rng.uniform(0.1, 2, n_rows) if weighted else None,
    )
    for index, values in enumerate(X.T):
        cuts = data.cuts.values[data.cuts.starts[index] :][: data.cuts.counts[index]]
        is_missing = np.isnan(values)
        distinct = np.unique(values[~is_missing])
        room = min(max_bin, 256 - is_missing.any())
        above = np.searchsorted(distinct, cuts)
        assert (above > 0).all() and (np.diff(above) > 0).all()
        lower, upper = distinct[above - 1].astype(float), distinct[above].astype(float)
        is_finite = np.isfinite(lower)
        np.testing.assert_array_equal(cuts[is_finite], (lower[is_finite] + upper[is_finite]) / 2)
        assert (
            len(cuts) == len(distinct[1:])
            if len(distinct) <= room
            else room / 2 <= len(cuts) + 1 <= room
        )
        expected = np.where(is_missing, len(cuts) + 1, np.searchsorted(cuts, values, side="right"))
        np.testing.assert_array_equal(np.asarray(data.bins.columns.dense)[index, :n_rows], expected)
        np.testing.assert_array_equal(np.asarray(data.bins.by_row.dense)[:n_rows, index], expected)


def test_bins_share_out_the_weight_and_a_heavy_value_takes_one():
    rng = np.random.default_rng(0)
    values, weight = np.maximum(rng.normal(size=50_000), 0), rng.exponential(size=50_000)
    data = jb.Dataset(values[:, None], values, sample_weight=weight, max_bin=21)
    shares = np.bincount(np.asarray(data.bins.columns.dense)[0, :50_000], weight) / weight.sum()
    np.testing.assert_allclose(shares, [0.5] + [0.025] * 20, rtol=0.03)


@pytest.mark.parametrize(
    ("low", "dtype"),
    [(20240103, np.int32), (20240103, np.float64), (2**62, np.int64), (2**62, np.uint64)],
)
def test_close_large_values_stay_apart(low, dtype):
    X = np.array([[low], [low + 2]] * 10, dtype)
    np.testing.assert_allclose(
        jb.train(squared, X, [0.0, 1.0] * 10).predict(X[:2]), [0, 1], atol=1e-3
    )


@pytest.mark.parametrize(
    "held",
    [
        np.asfortranarray,
        jnp.asarray,
        lambda X: X.tolist(),
        lambda X: X.astype(">f4"),
        lambda X: X.astype(np.float16),
        lambda X: jnp.asarray(X, jnp.bfloat16),
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
        lambda X: np.ma.masked_invalid(X),
        lambda X: np.where(np.isnan(X), None, X),
        pd.DataFrame,
    ],
)
def test_the_container_makes_no_difference(held):
    X, y = regression(missing=0.1)
    X = (8 * X).round()
    plain, other = (
        jb.train(squared, X, y, n_estimators=5),
        jb.train(squared, held(X), jnp.asarray(y), n_estimators=5),
    )
    assert_same_trees(plain, other)
    np.testing.assert_array_equal(plain.predict(held(X)), plain.predict(X))


@pytest.mark.parametrize(("trained", "given"), [(np.float32, np.float64), (np.float64, np.float32)])
def test_values_on_a_threshold_go_the_same_way_in_either_precision(trained, given):
    X, y = regression()
    X = X.astype(np.float64).round(1)
    model = jb.train(squared, X.astype(trained), y, eval_set=(X.astype(given), y))
    np.testing.assert_array_equal(model.predict(X.astype(given)), model.predict(X.astype(trained)))
    assert_validation_is_training(model)


def test_named_columns_are_matched_by_name():
    X, y = regression()
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = jb.train(squared, frame, y, eval_set=(frame[list("dcab")], y))
    np.testing.assert_array_equal(model.predict(frame[list("cbda")]), model.predict(X))
    assert_validation_is_training(model)
    with pytest.raises(ValueError, match=r"missing \['d'\], unexpected \['e'\]"):
        model.predict(frame.rename(columns={"d": "e"}))


def test_a_sentinel_for_missing():
    X, y = regression(missing=0.1)
    marked = np.nan_to_num(X, nan=-999)
    model = jb.train(squared, marked, y, missing=-999, eval_set=jb.Dataset(marked, y))
    np.testing.assert_array_equal(model.predict(marked), jb.train(squared, X, y).predict(X))
    assert_validation_is_training(model)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float64])
def test_label_types(dtype):
    y = np.array([0, 0, 0, 1], dtype)
    g, _ = jb.derivatives(lambda pred, y: (2 * y - 1) * pred, np.zeros(4), y)
    np.testing.assert_array_equal(g, [-1, -1, -1, 1])


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"X": np.ones((0, 2)), "y": []}, "no rows"),
        ({"X": np.ones(3)}, r"shape \(rows, features\)"),
        ({"X": np.ones((3, 0))}, "from 1 to"),
        ({"X": np.broadcast_to(1.0, (3, 10**9))}, "from 1 to"),
        ({"X": [[1j], [2j], [3j]]}, "real numbers"),
        ({"X": [[1], [2, 3], [4]]}, "rectangular"),
        ({"X": scipy.sparse.eye(3), "categorical": [0]}, "sparse"),
        ({"categorical": ["a"]}, "no column"),
        ({"missing": "?"}, "missing must be"),
        ({"y": None}, "y is required"),
        ({"y": [1, 2]}, "there are 3 rows"),
        ({"y": [1, np.nan, 2]}, "y is nan in row 1"),
        ({"y": [1, 2, np.inf]}, "y is inf in row 2"),
        ({"sample_weight": [1, -1, 1]}, "sample_weight is -1 in row 1"),
        ({"sample_weight": [0, 0, 0]}, "zero in every row"),
        ({"base_margin": [0, 0, np.nan]}, "base_margin is nan in row 2"),
        ({"extras": {"a": [1, 2]}}, r"extras\['a'\] has shape"),
        ({"group": [2, 1]}, "not group sizes"),
        ({"group": [2, np.nan, 1]}, "every row needs a group"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data(changed, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.Dataset(**{"X": np.ones((3, 2)), "y": [1, 2, 3]} | changed)
