"""The booster predicts the same from the table that was trained on, or the export is refused."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost as xgb
from scipy import sparse

import jaxboost as jb
from tests.eight_levels import LEVEL, OTHER, TABLE, Y, fit, frame

WORDS = np.array(["", " a", "a", "b", "c", "d", "e", "ab"])
GRADES = pd.Categorical.from_codes(LEVEL, list("HGFEDCBA"), ordered=True)
HOLED = np.where(TABLE == 3, np.nan, TABLE - 2)
MARKED = np.where(TABLE == 3, -999, TABLE)
EXTREMES = np.array([0, 1, np.inf, np.nan, -np.inf, np.finfo("f4").max, np.nan, 5])[LEVEL]


def assert_same(found, model, table):
    np.testing.assert_allclose(found, model.predict(table), atol=1e-5)


READABLE = {
    "sparse": (sparse.csr_matrix(TABLE - 2), {}),
    "sparse, absent is missing": (sparse.csr_matrix(HOLED), {"missing": "absent"}),
    "codes": (TABLE, {"categorical": [0]}),
    "postal codes": (frame(14_000 * LEVEL), {"categorical": ["a"]}),
    "codes with a sentinel": (frame(MARKED[:, 0]), {"categorical": [0, 1], "missing": -999}),
    "codes beside a type": (frame(GRADES), {"categorical": ["a", "b"]}),
    **{
        dtype: (frame(pd.Categorical((3 * LEVEL).astype(dtype))), {})
        for dtype in ("int8", "uint16", "int32", "int64")
    },
    "blank, padded and unused": (frame(pd.Categorical(WORDS[LEVEL], [*WORDS, "unused"])), {}),
    "ordered": (frame(GRADES), {}),
    "ordered, with gaps": (frame(GRADES.remove_categories("C")), {}),
    "arrow": (pa.table(frame(GRADES)), {}),
    "polars": (pl.DataFrame({"a": WORDS[LEVEL], "b": OTHER}).cast({"a": pl.Categorical}), {}),
    "multi-index": (
        pd.DataFrame(TABLE, columns=pd.MultiIndex.from_product([["a"], ["b", "c"]])),
        {},
    ),
}


@pytest.mark.parametrize("name", READABLE)
def test_xgboost_reads_the_training_table(name):
    table, params = READABLE[name]
    model = fit(table, **params)
    booster = model.to_xgboost()
    assert_same(booster.inplace_predict(table), model, table)
    kinds = {"feature_types": booster.feature_types} if isinstance(table, np.ndarray) else {}
    matrix = xgb.DMatrix(table, enable_categorical=True, **kinds)
    found = booster.predict(matrix, pred_contribs=True)
    np.testing.assert_allclose(found, model.contributions(table), atol=1e-4)


def test_infinite_values_beside_missing_ones():
    table = np.column_stack([EXTREMES, OTHER])
    model = fit(table, Y + 20 * np.isnan(EXTREMES))
    assert np.isnan(model.forest.threshold[0])
    assert_same(model.to_xgboost().inplace_predict(table), model, table)


def test_categories_too_rare_for_a_bin():
    ids = np.where(np.arange(1000) < 400, np.arange(1000) + 8, LEVEL)
    table = frame(pd.Categorical(ids))
    model = fit(table)
    assert len(model.contents.schema.categories[0]) == 254
    assert_same(model.to_xgboost().inplace_predict(table), model, table)


def test_names_that_xgboost_refuses():
    table = pd.DataFrame(TABLE, columns=["size[m]", "age<3"])
    model = fit(table)
    booster = model.to_xgboost()
    assert_same(booster.inplace_predict(table), model, table)
    assert_same(booster.predict(xgb.DMatrix(TABLE)), model, table)


NEEDS_CODES = {
    "means missing": (MARKED, {"missing": -999}),
    "0.0 means missing": (sparse.csr_matrix(TABLE - 2), {"missing": 0}),
    "mask": (np.ma.masked_equal(TABLE, 3), {}),
    "dates": (frame(pd.Timestamp("2024-01-01") + pd.to_timedelta(LEVEL, "D")), {}),
    "no categorical type": (frame(WORDS[LEVEL]), {}),
    "Python objects": (frame(LEVEL.astype(object)), {}),
    "for codes": (frame(LEVEL - 1), {"categorical": ["a"]}),
    "must be whole": (frame(LEVEL / 2), {"categorical": ["a"]}),
    "from 0 to 131071": (frame(2**60 + LEVEL), {"categorical": ["a"]}),
    "cannot match": (frame(pd.Categorical(LEVEL * 1.0)), {}),
    "ASCII": (frame(pd.cut(LEVEL, 8)), {}),
    "linear models": (frame(GRADES), {"booster": "gblinear"}),
}


@pytest.mark.parametrize("reason", NEEDS_CODES)
def test_a_refusal_says_what_to_ask_for(reason):
    table, params = NEEDS_CODES[reason]
    model = fit(table, **params)
    with pytest.raises(ValueError, match=f"{reason}.*by_code=True"):
        model.to_xgboost()
    booster = model.to_xgboost(by_code=True)
    assert_same(booster.predict(xgb.DMatrix(model.encode(table))), model, table)


def test_sparse_rows_with_missing_values(tmp_path):
    table = sparse.csr_matrix(HOLED)
    fit(table).save(tmp_path / "model")
    model = jb.load(tmp_path / "model")
    with pytest.raises(ValueError, match=r"absent entries of 'f\d'.*dense=True"):
        model.to_xgboost()
    assert_same(model.to_xgboost(dense=True).inplace_predict(HOLED), model, table)
