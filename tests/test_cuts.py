"""Where cuts fall on every path that finds them, and where a first missing value goes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import jaxboost as jb
from jaxboost import functional as F
from jaxboost.data import released
from jaxboost.data.on_device import cuts_on_device
from jaxboost.training.fingerprint import fingerprint
from tests.models.write import frame
from tests.support import classification, log_loss, regression, squared

N_ROWS = 100_000
NEWTON = {"update": "newton", "n_estimators": 10, "learning_rate": 0.5}


def in_batches(X, weight):
    parts = zip(np.split(X, 10), np.split(weight, 10), strict=True)
    return jb.Dataset.from_batches({"X": X, "y": w, "sample_weight": w} for X, w in parts)


PATHS = {
    "dense": lambda X, weight: jb.Dataset(X, weight, sample_weight=weight).cuts,
    "sparse": lambda X, weight: jb.Dataset(sparse.csr_array(X), weight, sample_weight=weight).cuts,
    "batches": lambda X, weight: in_batches(X, weight).cuts,
    "device": lambda X, weight: cuts_on_device(jnp.asarray(X), weight, 256),
}


def cuts_of(path, column, weight):
    cuts = PATHS[path](column.astype(np.float32)[:, None], weight)
    return cuts.values[: cuts.counts[0]]


@pytest.mark.parametrize("heavy", [[0], [1], [0.5], [0.1, 0.9, 1]], ids=str)
@pytest.mark.parametrize("path", PATHS)
def test_heavy_values_take_one_bin_each_and_the_rest_are_even(path, heavy):
    rng = np.random.default_rng(0)
    is_heavy = rng.random(N_ROWS) < 0.9
    column = np.where(is_heavy, rng.choice(heavy, N_ROWS), rng.random(N_ROWS)).astype(np.float32)
    weight = rng.uniform(0.5, 1.5, N_ROWS)
    bins = np.searchsorted(cuts_of(path, column, weight), column, side="right")
    light = np.bincount(bins[~is_heavy], weight[~is_heavy], minlength=256)
    assert (light[np.unique(bins[is_heavy])] == 0).all()
    shares = light[light > 0] / light.sum() * (256 - len(heavy))
    assert len(shares) == 256 - len(heavy)
    np.testing.assert_allclose(shares, 1, atol=0.15)


def test_more_heavy_values_than_there_is_room_between():
    heavy = np.repeat(np.arange(200.0), 100)
    column = np.concatenate([heavy, np.arange(0.25, 200, 0.5)])
    cuts = cuts_of("dense", column, np.ones(len(column)))
    assert len(cuts) == 255 and len(np.unique(np.searchsorted(cuts, heavy, "right"))) == 200


def test_a_column_at_its_cap_is_learnt_as_well_as_its_negative():
    rng = np.random.default_rng(1)
    share = np.where(rng.random(50_000) < 0.99, 1, rng.random(50_000))
    new = rng.random(500)
    for sign in (1, -1):
        model = jb.train(squared, sign * share[:, None], np.sin(20 * share), **NEWTON)
        error = model.predict(sign * new[:, None]) - np.sin(20 * new)
        assert np.sqrt(np.mean(error**2)) < 0.06


@pytest.mark.parametrize("path", PATHS)
def test_cuts_fall_in_the_middle_of_gaps(path):
    weight = np.ones(N_ROWS)
    for values, middles in [([0, 10, 20, 50], [5, 15, 35]), ([0, 3], [1.5]), ([-3, 0], [-1.5])]:
        assert cuts_of(path, np.resize(values, N_ROWS), weight).tolist() == middles
    # Among too many values for a sketch to keep, a heavy one stands apart.
    rng = np.random.default_rng(0)
    column = np.where(np.arange(N_ROWS) % 2, 50, rng.uniform(10, 20, N_ROWS))
    assert cuts_of(path, column, weight)[-1] == pytest.approx((column[column < 50].max() + 50) / 2)


@pytest.mark.parametrize(
    ("values", "cut"),
    [
        (np.array([0, 1]), 0.5),
        (np.array([0.1, 0.2]), 0.15),
        (np.array([-np.inf, 1]), 1),
        (np.array([1, np.inf]), np.inf),
        (np.array([1, np.nextafter(1, 2)]), np.nextafter(1, 2)),
        (np.float32([2**24, 2**24 + 2]), 2**24 + 2),
        (np.float32([2.0**127, 1.5 * 2.0**127]), 1.25 * 2.0**127),
        (np.array([2**60, 2**60 + 2**37]), 2**60 + 2**37),  # neighbours in float32
        (np.array([2**63 - 5, 2**63 - 1]), 2**63 - 3),
        (np.array([-(2**63), 2**63 - 1]), 0),
    ],
    ids=str,
)
def test_midpoints_at_the_limits_of_a_type(values, cut):
    assert jb.Dataset(values[:, None], [0, 1]).cuts.values[0].item() == cut


def new_rows():
    """Between the training values, and with missing ones in every column."""
    return regression(seed=1, missing=0.3)


def coarse():
    X, y = classification()
    return np.round(8 * X) / 8, y


@pytest.mark.parametrize("loss", [squared, log_loss])
def test_new_values_go_where_scikit_learn_sends_them(loss):
    (X, y), (X_new, _) = coarse(), new_rows()
    y = y if loss is log_loss else regression()[1]
    ours = jb.train(loss, X, y, max_depth=2, min_child_weight=1e-3, **NEWTON)
    make = HistGradientBoostingClassifier if loss is log_loss else HistGradientBoostingRegressor
    peer = make(
        max_iter=10, learning_rate=0.5, max_depth=2, l2_regularization=1, min_samples_leaf=1
    )
    peer.fit(X, y)
    theirs = peer.decision_function(X_new) if loss is log_loss else peer.predict(X_new)
    np.testing.assert_allclose(ours.predict(X_new), theirs, atol=1e-4)


def assert_larger_children(model, X, weight):
    """Count the training rows at each node, and see where a row of missing values ends."""
    leaves, ends = model.leaves(X), model.leaves(np.full((1, X.shape[1]), np.nan))[0]
    for number, tree in enumerate(model.forest.each_tree()):
        at_node = np.bincount(leaves[:, number], weight, len(tree.left))
        for node in np.flatnonzero(tree.left)[::-1]:
            at_node[node] = at_node[tree.left[node]] + at_node[tree.left[node] + 1]
        np.testing.assert_array_equal(tree.row_weight, at_node)
        node = 0
        while left := tree.left[node]:
            node = left if at_node[left] > at_node[left + 1] else left + 1
        assert ends[number] == node


VARIANTS = {
    "plain": {},
    "sparse": {},
    "exact": {"tree_method": "exact"},
    "categories": {"categorical": [0, 1]},
    "dart": {"booster": "dart", "rate_drop": 0.5, "subsample": 0.7},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_first_missing_value_goes_with_the_larger_child(name):
    (X, y), (X_new, y_new) = regression(), new_rows()
    # The last of 255 cuts sets one value apart. Rows that do not count may be missing.
    X[:5, 2], y[:5] = 9, 30
    weight = np.where(np.arange(500) < 490, 1 + (X[:, 0] > 0), 0)
    X[490:, 1:] = np.nan
    X_new[:9, 2], X_new[:, 3] = 9, np.nan_to_num(X_new[:, 3], nan=9)
    if name == "categories":
        X[:, :2], X_new[:, :2] = np.round(2 * X[:, :2]), np.round(2 * X_new[:, :2])
    if name == "sparse":
        X, X_new = sparse.csr_array(X), sparse.csr_array(X_new)
    watched = {"new": (X_new, y_new), "unweighted": (X, y)}
    model = jb.train(
        squared, X, y, sample_weight=weight, eval_set=watched, **NEWTON, **VARIANTS[name]
    )
    assert_larger_children(model, X, weight)
    for key, (rows, labels) in watched.items():
        loss = np.mean(squared(model.predict(rows), labels))
        assert model.history[key]["loss"][-1] == pytest.approx(loss, rel=1e-5)


def test_a_subset_has_not_seen_the_missing_values_of_other_rows():
    X, y = regression(1000)
    X[500::2] = np.nan
    whole = jb.Dataset(X, y)
    halves = whole.subset(range(500)), whole.subset(range(500, 1000))
    model = jb.train(squared, halves[0], eval_set=halves[1], **NEWTON)
    assert_larger_children(model, X[:500], np.ones(500))
    loss = np.mean(squared(model.predict(X[500:]), y[500:]))
    assert model.history["validation"]["loss"][-1] == pytest.approx(loss, rel=1e-5)


def test_jax_sends_new_values_the_same_way():
    (X, y), (X_new, _) = regression(), new_rows()
    X[:5, 2], y[:5], X_new[:9, 2] = 9, 30, 9
    data = jb.Dataset(X, y)
    model = jb.train(squared, data, **NEWTON)
    ensemble = F.fit(F.prepare(squared, data, **NEWTON))
    for found in (
        jax.jit(model.as_jax())(X_new),
        jax.jit(F.predict)(ensemble, X_new),
        F.predict(ensemble, F.binned(data, X_new)),
        F.to_model(ensemble, squared, data).predict(X_new),
        model.to_xgboost().inplace_predict(X_new),
    ):
        np.testing.assert_allclose(found, model.predict(X_new), atol=1e-4)


def tables_of_every_path():
    """Made without rounding that could differ between platforms."""
    rng = np.random.default_rng(0)
    X = np.minimum(rng.integers(-40_000, 400_000, (30_000, 2)), [0, 400_000]) / 64
    weight = rng.integers(0, 3, len(X))
    whole = jb.Dataset(X, weight, sample_weight=weight)
    batches = ((part, part[:, 0]) for part in np.split(X, 3))
    return {
        "dense": whole,
        "subset": whole.subset(range(999)),
        "sparse": jb.Dataset(sparse.csr_array(X), weight),
        "batches": jb.Dataset.from_batches(batches, max_bin=16),
        "frame": jb.Dataset(*frame(0), categorical=["code"]),
    }


def test_released_bins_have_the_digests_that_they_had():
    """These were printed by the last version that wrote files of format 2."""
    expected = {
        "dense": "ed0827acd1ad",
        "subset": "5ac001f1eecd",
        "sparse": "55b2939b5434",
        "batches": "042fc2a94ddd",
        "frame": "ab70f5381de2",
    }
    for name, data in tables_of_every_path().items():
        old = released.dataset(data)
        fields = released.cuts_fields(old.cuts), released.schema_fields(old.schema)
        assert fingerprint(*fields, old.bins.columns)[:12] == expected[name], name
