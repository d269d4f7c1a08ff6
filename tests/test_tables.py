"""Frames, categories and sparse matrices."""

import datetime
import itertools
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost as xgb
from scipy import sparse
from sklearn.metrics import roc_auc_score

import jaxboost as jb
from experiments import datasets
from jaxboost.data.bins import COLUMN, OFFSET
from tests.support import assert_same_trees, regression, sparse_table, squared, table

NEWTON = {"update": "newton", "n_estimators": 10, "learning_rate": 0.5}
STUMP = {"update": "newton", "n_estimators": 1, "learning_rate": 1, "max_depth": 1, "reg_lambda": 0}


@pytest.fixture(scope="module")
def fitted():
    frame, y = table()
    return frame, y, jb.train(squared, frame, y, **NEWTON)


def objects(frame):
    return frame.astype(object).where(frame.notna(), None)


def sloppy(frame):
    shop = (" " + frame["shop"] + "  ").fillna("")
    size = frame["size"].cat.set_categories(["huge", "large", "small", "medium"])
    day = frame["day"].dt.as_unit("s")
    count = objects(frame)["count"].fillna(" ")
    return frame.assign(shop=shop, size=size, day=day, count=count, open=1 * frame["open"])


HOLDINGS = {
    "polars": pl.from_pandas,
    "polars, other types": lambda own: pl.from_pandas(own).cast(
        {"shop": pl.Categorical, "size": pl.String, "day": pl.Date}
    ),
    "arrow": lambda own: pa.concat_tables(pa.table(part) for part in (own[:300], own[300:])),
    "nullable": lambda own: own.convert_dtypes(),
    "pandas on arrow": lambda own: own.convert_dtypes(dtype_backend="pyarrow"),
    "objects": objects,
    "sloppy": sloppy,
    "dates": lambda own: own.assign(day=own["day"].dt.date),
    "rows": lambda own: objects(own).to_numpy().tolist(),
    "columns": lambda own: objects(own).to_dict("list"),
}


@pytest.mark.parametrize("name", HOLDINGS)
def test_however_it_is_held(name, fitted):
    frame, y, model = fitted
    held = HOLDINGS[name](frame)
    assert_same_trees(jb.train(squared, held, y, **NEWTON), model)
    np.testing.assert_array_equal(model.predict(held), model.predict(frame))


def test_columns_and_categories_are_matched_by_value(fitted, tmp_path):
    frame, y, model = fitted
    model.save(tmp_path / "model")
    expected, model = model.predict(frame), jb.load(tmp_path / "model")
    assert np.mean(squared(expected, y)) == pytest.approx(model.history["train"]["loss"][-1])
    assert np.std(expected - y) < 0.2 * y.std() and model.importance().all()
    np.testing.assert_array_equal(model.predict(sloppy(frame).iloc[:, ::-1]), expected)
    for row in (0, int(frame["shop"].isna().argmax())):
        assert model.predict(objects(frame)[row : row + 1].infer_objects()) == expected[row]
    unseen, blank = (model.predict(frame.assign(shop=own)) for own in ("new shop", np.nan))
    np.testing.assert_array_equal(unseen, blank)
    assert model.predict(frame[:0]).shape == (0,)
    watched = {
        "pair": (sloppy(frame)[:200], y[:200]),
        "set": jb.Dataset(frame.iloc[:200, ::-1], y[:200]),
    }
    history = jb.train(squared, frame, y, eval_set=watched, **NEWTON).history
    for name in watched:
        assert history[name]["loss"][-1] == pytest.approx(np.mean(squared(expected, y)[:200]))


def test_ambiguous_columns(fitted):
    frame, y, model = fitted
    for error, match, changes in [
        (TypeError, "'shop' holds numbers, but held text", {"shop": 1}),
        (TypeError, "'price' holds text, but held numbers", {"price": "1.5"}),
        (TypeError, "'day' holds numbers, but held dates", {"day": 20240103}),
        (TypeError, "'price' holds text, but held numbers", {"price": [1, "a"] * 500}),
        (TypeError, "'shop' of X: each entry", {"shop": [[1]] * 1000}),
        (ValueError, r"unexpected \['target'\]", {"target": y}),
    ]:
        with pytest.raises(error, match=match):
            model.predict(frame.assign(**changes))
    as_text = frame.assign(price=frame["price"].map(str).where(frame["price"].notna(), "?"))
    with pytest.raises(ValueError, match=r"'price' of X holds numbers as text, apart from '\?'"):
        jb.Dataset(as_text, y)
    assert 3 in jb.Dataset(as_text, y, categorical=["price"]).schema.categories
    with pytest.raises(ValueError, match=r"2\*\*53"):
        jb.Dataset(frame.assign(id=2**60 + np.arange(1000)), y)
    with pytest.raises(TypeError, match="lazy"):
        model.predict(pl.from_pandas(frame).lazy())


@pytest.mark.parametrize("types", list(itertools.product(["f4", "f8"], repeat=2)))
def test_float32_columns_beside_wider_ones(types):
    tenths = np.arange(1000) % 10 / 10
    first, second = (pd.DataFrame({"x": tenths.astype(own), "id": 2**40}) for own in types)
    model = jb.train(squared, first, tenths, **STUMP | {"max_depth": 6})
    np.testing.assert_allclose(model.predict(second), tenths, atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_a_split_is_the_best_of_all_partitions(seed):
    rng = np.random.default_rng(seed)
    codes = rng.choice(9, 1000, p=rng.dirichlet([3] * 9))
    y = rng.normal(size=9)[codes] + rng.normal(size=1000)
    X = np.where(codes == 8, np.nan, codes)[:, None]
    found = jb.train(squared, X, y, categorical=[0], **STUMP).predict(X)
    sides = [(subset >> codes & 1).astype(bool) for subset in range(1, 256)]
    least = min(y[own].var() * own.sum() + y[~own].var() * (~own).sum() for own in sides)
    assert ((found - y) ** 2).sum() == pytest.approx(least, rel=1e-5)


def test_categorical_splits_match_xgboost():
    frame, y = table(2000)
    frame = frame[["shop", "price"]].fillna({"shop": "none"}).astype({"shop": "category"})
    params = {"n_estimators": 5, "max_depth": 3, "learning_rate": 0.5, "base_score": 0}
    ours = jb.train(squared, frame, y, update="newton", **params)
    theirs = xgb.XGBRegressor(enable_categorical=True, **params).fit(frame, y)
    np.testing.assert_allclose(ours.predict(frame), theirs.predict(frame), atol=1e-4)


def test_thousands_of_categories_and_new_ones():
    (frame, y), (new, y_new) = (table(30_000, seed, n_shops=2000) for seed in (0, 1))
    model = jb.train(squared, frame, y, n_estimators=150, learning_rate=0.3, eval_set=(new, y_new))
    error = np.mean(squared(model.predict(new), y_new))
    assert error == pytest.approx(model.history["validation"]["loss"][-1], rel=1e-5)
    assert error < 0.03  # without the shops, 0.5
    moved = frame.assign(shop=frame["shop"].where(frame.index % 2 == 0, "a new shop"))
    labels = model.predict(moved) + 5 * (frame.index % 2)
    longer = jb.train(squared, moved, labels, init_model=model, **NEWTON)
    np.testing.assert_allclose(longer.predict(moved), labels, atol=0.05)
    np.testing.assert_array_equal(longer.predict(new, iteration_range=(0, 150)), model.predict(new))


def test_more_than_256_bins():
    X = np.append(np.arange(700.0), np.full(20, np.nan))[:, None]
    y = np.nan_to_num(X[:, 0], nan=333)
    model = jb.train(squared, X, y, max_bin=1000, **STUMP | {"max_depth": 14})
    np.testing.assert_allclose(model.predict(X), y, atol=1e-3)


@pytest.mark.real_data
def test_adult_is_as_good_as_xgboost():
    frame = datasets.frame("adult")
    y, is_test = datasets.as_codes(frame.pop("target")), frame.pop("split") == "test"
    typed = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
    peer = xgb.XGBClassifier(learning_rate=0.1, enable_categorical=True)
    theirs = peer.fit(typed[~is_test], y[~is_test]).predict_proba(typed[is_test])[:, 1]
    for update in ("auto", "newton"):
        model = jb.train("binary:logistic", frame[~is_test], y[~is_test], update=update)
        ours = model.predict(frame[is_test])
        assert roc_auc_score(y[is_test], ours) > roc_auc_score(y[is_test], theirs) - 5e-4


@pytest.mark.parametrize("missing", [np.nan, 0, 1])
def test_sparse_equals_dense(missing):
    (X, y), (X_new, y_new) = sparse_table(), sparse_table(700, 1)
    weight = np.random.default_rng(0).integers(0, 4, len(y)) / 10
    params = {**NEWTON, "max_depth": 9, "colsample_bynode": 0.8, "min_child_weight": 0.1}
    data = jb.Dataset(sparse.csr_matrix(X), y, sample_weight=weight, missing=missing)
    column, offset = np.asarray(data.bins.columns.places)[:, [COLUMN, OFFSET]].T
    assert (
        (column < 0).any() and (offset[column >= 0] > 0).any() and (offset[column >= 0] == 0).any()
    )
    ours = jb.train(squared, data, eval_set=(sparse.coo_array(X_new), y_new), **params)
    dense = jb.train(squared, X, y, sample_weight=weight, missing=missing, **params)
    assert_same_trees(ours, dense)
    expected = dense.predict(X_new)
    assert ours.history["validation"]["loss"][-1] == pytest.approx(
        np.mean(squared(expected, y_new))
    )
    for rows in (slice(None), slice(3)):
        np.testing.assert_array_equal(dense.predict(sparse.csc_array(X_new[rows])), expected[rows])


def test_absent_entries_as_missing_match_xgboost():
    X, y = sparse_table()
    matrix = sparse.csr_matrix(np.nan_to_num(X[:, :190]))
    matrix.data = matrix.data.round()  # some stored entries are now 0, and are not missing
    params = {"n_estimators": 4, "max_depth": 4, "learning_rate": 0.5, "base_score": 0}
    ours = jb.train(squared, matrix, y, missing="absent", update="newton", **params)
    theirs = xgb.XGBRegressor(**params).fit(matrix, y)
    np.testing.assert_allclose(ours.predict(matrix), theirs.predict(matrix), atol=1e-4)


def test_sparse_is_never_dense_and_never_altered():
    rng = np.random.default_rng(0)
    rows, columns = np.repeat(np.arange(20_000), 5), rng.integers(0, 3000, 100_000) * 300
    matrix = sparse.csr_matrix(
        (np.ones(100_000), columns, np.arange(0, 100_001, 5)), (20_000, 10**6)
    )
    y = np.bincount(rows, columns < 1500)
    jb.train(squared, matrix, y, **NEWTON).predict(matrix)
    tracemalloc.start()
    found = jb.train(squared, matrix, y, **NEWTON).predict(matrix)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # a byte for each row of each column in use would be 60 MB
    np.testing.assert_allclose(found, y, atol=0.2)
    np.testing.assert_array_equal(matrix.indices, columns)
    matrix.indices[0] = 10**6
    with pytest.raises(ValueError, match="indices"):
        jb.Dataset(matrix, y)


def test_sweeps_take_frames_and_sparse_matrices():
    X, y = sparse_table()
    params = {**NEWTON, "cv": 2, "max_depth": 3}
    dense, ours = (jb.sweep(squared, own, y, **params) for own in (X, sparse.csr_array(X)))
    np.testing.assert_array_equal(ours.out_of_fold(), dense.out_of_fold())
    frame, y = table()
    assert np.std(jb.sweep(squared, frame, y, **params).out_of_fold() - y) < 0.5 * y.std()


def test_jobs_too_large_for_memory(monkeypatch):
    X, y = regression()
    model = jb.train(squared, X, y, **NEWTON)
    monkeypatch.setattr("jaxboost.native.host.memory_limit", lambda: 5000)
    with pytest.raises(MemoryError, match="contributions"):
        model.contributions(X)
    with pytest.raises(MemoryError, match="500 rows and 1 outputs"):
        jb.train(squared, X, y, **NEWTON)


def test_intervals_are_categories():
    bands = pd.DataFrame({"band": pd.cut(np.arange(9.0), 3).as_unordered()})
    model = jb.train(squared, bands, np.arange(9) // 3 == 1, **STUMP)
    np.testing.assert_allclose(model.predict(bands[::-3]), [0, 1, 0], atol=1e-6)


def test_durations():
    spans = [[datetime.timedelta(hours=own)] for own in range(8)]
    model = jb.train(squared, spans, np.arange(8) > 2, **STUMP)
    assert model.forest.threshold[0] == 2.5 * 3600
    assert model.predict(np.array([[149], [150]], "m8[m]")).tolist() == [0, 1]
