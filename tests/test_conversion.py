"""A table means the same in training and in prediction, or is refused."""

import datetime
import uuid

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import jaxboost as jb
from tests.eight_levels import LEVEL, OTHER, TABLE, Y, assert_fits, fit, frame

HASHES = np.random.default_rng(1).integers(2**60, 2**62, 8)
IDS = {
    "hashed": HASHES,
    "negative": -HASHES,
    "unsigned": HASHES.astype(np.uint64) + np.uint64(2**63),
    "consecutive": 2**62 + np.arange(8),
}
HOURS = pd.Timestamp("2024-03-10") + pd.to_timedelta(LEVEL, "h")  # New York's clocks change
ZONED = HOURS.tz_localize("UTC").tz_convert("America/New_York")
GRADES = pd.Categorical.from_codes(LEVEL, list("HGFEDCBA"), ordered=True)


@pytest.mark.parametrize("name", IDS)
def test_64_bit_ids(name):
    ids = IDS[name][LEVEL]
    model = fit(frame(ids), categorical=["a"], eval_set=(frame(ids), Y))
    assert model.history["validation"]["loss"][-1] < 1e-4
    array = np.column_stack([ids, OTHER.astype(ids.dtype)])
    rows = [list(row) for row in zip(ids.tolist(), OTHER, strict=True)]
    for table in (frame(ids), pl.from_pandas(frame(ids)), array, sparse.csr_array(array), rows):
        assert_fits(model.predict(table))
    with_gap = frame(pd.array(ids)).mask(frame(LEVEL).eq(3).assign(b=False))
    assert_fits(fit(with_gap, categorical=["a"]).predict(pa.table(with_gap)))


def test_ids_that_have_become_floats():
    hashed = fit(frame(HASHES[LEVEL]), categorical=["a"])
    assert_fits(hashed.predict(frame(HASHES[LEVEL].astype(float))))
    assert_fits(fit(frame(HASHES[LEVEL] * 1.0), categorical=["a"]).predict(frame(HASHES[LEVEL])))
    unseen, blank = (hashed.predict(frame(column)) for column in (HASHES[LEVEL] + 1, np.nan))
    np.testing.assert_array_equal(unseen, blank)
    for ids, dtype in [(2**62 + LEVEL, np.float64), (2**24 + LEVEL, np.float32)]:
        with pytest.raises(ValueError, match="as a float could be the category"):
            fit(frame(ids), categorical=["a"]).predict(frame(ids.astype(dtype)))


def test_huge_integers_are_not_rounded_to_suit_another_column():
    table = frame(2**62 + LEVEL).astype(np.int64)
    model = fit(table)
    assert_fits(model.predict(table))
    with pytest.raises(TypeError, match="must hold only integers"):
        model.predict(table[:1].astype({"b": float}))


def test_unsigned_ids_as_numbers():
    table = frame(IDS["unsigned"][LEVEL])
    assert_fits(fit(table).predict(table))
    with pytest.raises(ValueError, match="list ids in categorical="):
        fit(frame(np.uint64(2**63) + LEVEL.astype(np.uint64)))


WIDTHS = {
    "float64": lambda values: values,
    "float32": np.float32,
    "widened": lambda values: np.float32(values).astype(float),
}


@pytest.mark.parametrize("trained", WIDTHS)
def test_float_categories_in_any_width(trained):
    model = fit(frame(WIDTHS[trained](LEVEL / 7)), categorical=["a"])
    for held in WIDTHS.values():
        assert_fits(model.predict(frame(held(LEVEL / 7))))
        assert_fits(model.predict(frame(pd.Categorical(held(LEVEL / 7)))))
        assert_fits(model.predict(held(TABLE / [7, 1])))


def test_float_categories_are_merged_across_batches_and_fits():
    wide, narrow = frame(LEVEL / 7), frame(np.float32(LEVEL / 7))
    data = jb.Dataset.from_batches(
        [(wide[:500], Y[:500]), (narrow[500:], Y[500:])], categorical=[0]
    )
    longer = fit(narrow, categorical=[0], init_model=fit(data, None))
    assert len(longer.contents.schema.categories[0]) == 8
    assert_fits(longer.predict(wide))


@pytest.mark.parametrize("missing", [-999.9, np.float32(-999.9), -3.4028235e38])
def test_a_sentinel_in_any_width(missing):
    marked = np.where(TABLE == 3, float(str(missing)), TABLE)
    expected = np.where(TABLE == 3, np.nan, TABLE)
    for categorical in ([], [0]):
        model = fit(marked, missing=missing, categorical=categorical)
        for held in WIDTHS.values():
            for table in (
                held(marked),
                sparse.csr_array(held(marked)),
                held(marked).astype(object),
            ):
                np.testing.assert_array_equal(np.isnan(_dense(model.encode(table))), TABLE == 3)
        np.testing.assert_array_equal(model.predict(marked), model.predict(expected))


def _dense(table):
    return table.toarray() if sparse.issparse(table) else table


def test_a_whole_sentinel_spares_its_neighbours():
    data = jb.Dataset([[99_999_999.0], [100_000_000.0]], [0, 1], missing=99_999_999)
    assert np.isnan(data.X).ravel().tolist() == [True, False]


def test_codes_are_not_taken_for_the_sentinel():
    table = frame(GRADES).assign(b=OTHER + 10)
    model = fit(table, missing=2, categorical=["a"])
    assert_fits(jax.jit(model.as_jax())(model.encode(table)))


MASKABLE = {
    "floats": lambda: (LEVEL * 1.0, {}),
    "ids": lambda: (IDS["consecutive"][LEVEL], {"categorical": ["a"]}),
    "text": lambda: (np.array(list("abcdefgh"))[LEVEL], {}),
    "dates": lambda: (HOURS.to_numpy(), {}),
}


@pytest.mark.parametrize("name", MASKABLE)
def test_what_lies_under_a_mask_is_missing(name):
    values, params = MASKABLE[name]()
    hidden = LEVEL == 3
    table = {"a": np.ma.masked_array(np.where(hidden, values[::-1], values), hidden), "b": OTHER}
    model = fit(table, **params)
    assert_fits(model.predict(table))
    np.testing.assert_array_equal(np.isnan(model.encode(table)[:, 0]), hidden)


def test_masked_tables_and_their_rows():
    hidden = np.column_stack([LEVEL == 3, np.zeros(len(Y), bool)])
    table = np.ma.masked_array(np.where(hidden, OTHER[::-1, None], TABLE).astype(int), hidden)
    for categorical in ([], [0]):
        model = fit(table, categorical=categorical)
        for held in (table, list(table), table.astype(float), table.astype(object)):
            assert_fits(model.predict(held))


def test_a_sparse_matrix_after_a_frame():
    tenths = np.column_stack([LEVEL / 10, OTHER])
    model = fit(frame(np.float32(LEVEL / 10)))
    between = tenths + np.array([0.05, 0])  # on the cuts, where rounding decides
    for table in (tenths, between):
        expected = model.predict(frame(np.float32(table[:, 0])))
        np.testing.assert_array_equal(model.predict(sparse.csr_array(table)), expected)
    assert_fits(fit(frame(pd.Categorical(LEVEL))).predict(sparse.csr_array(TABLE)))
    with pytest.raises(TypeError, match="'a' holds numbers, but held text"):
        fit(frame(GRADES)).predict(sparse.csr_array(TABLE))


def test_zones_may_change_but_not_come_or_go():
    model = fit(frame(ZONED))
    objects = pd.Series(list(ZONED), dtype=object)
    for table in (
        frame(ZONED.tz_convert("Asia/Tokyo")),
        frame(objects),
        {"a": ZONED.to_pydatetime().tolist(), "b": OTHER},
        {"a": pd.Series(ZONED), "b": OTHER},
        pl.from_pandas(frame(ZONED)),
        pa.table(frame(ZONED)),
    ):
        assert_fits(model.predict(table))
    with pytest.raises(TypeError, match="'a' holds dates without a time zone, but held dates with"):
        model.predict(frame(HOURS))
    with pytest.raises(TypeError, match="'a' holds dates with a time zone, but held dates without"):
        fit(frame(HOURS), eval_set=(frame(ZONED), Y))
    with pytest.raises(TypeError, match="holds both"):
        fit(frame(objects.mask(LEVEL == 0, datetime.datetime(2024, 1, 1))))
    with pytest.raises(TypeError, match="not of one kind"):
        jb.Dataset.from_batches([(frame(ZONED), Y), (frame(HOURS), Y)])


SPELLINGS = {
    "integers": LEVEL,
    "text": LEVEL.astype(str),
    "text of floats": LEVEL.astype(float).astype(str),
    "bytes": LEVEL.astype("S1"),
}


@pytest.mark.parametrize("trained", SPELLINGS)
def test_categories_of_another_type_are_refused(trained):
    model = fit({"a": SPELLINGS[trained], "b": OTHER}, categorical=["a"])
    for name, column in SPELLINGS.items():
        if name == trained:
            assert_fits(model.predict(frame(column.tolist())))
            continue
        with pytest.raises(TypeError, match=r"column 'a' holds .* training"):
            model.predict({"a": column[:1], "b": OTHER[:1]})


def test_an_unseen_category_is_missing():
    model = fit(frame(np.char.add("1.", (LEVEL + 1).astype(str))))
    found = model.predict({"a": ["1.10", "8", "new", None], "b": [0] * 4})
    assert len(set(found)) == 1


OBJECTS = {
    "mixed": [1, "one", 2.5, "two", 3, b"3x", 4.0, "4x"],
    "bytes": [bytes([255, level]) for level in range(8)],
    "periods": list(pd.period_range("2024-01", periods=8, freq="M")),
    "uuids": [uuid.UUID(int=level) for level in range(8)],
}


@pytest.mark.parametrize("categorical", [[], ["a"]])
@pytest.mark.parametrize("name", OBJECTS)
def test_other_objects_are_categories(name, categorical):
    column = [OBJECTS[name][level] for level in LEVEL]
    model = fit(frame(column), categorical=categorical)
    assert_fits(model.predict(frame(column)))
    assert_fits(model.predict(frame(pd.Categorical(column))))
    for row in np.unique(LEVEL, return_index=True)[1]:  # alone, its type is no longer mixed
        alone = pd.DataFrame({"a": [column[row]], "b": [OTHER[row]]})
        assert model.predict(alone)[0] == pytest.approx(Y[row], abs=0.05)


def test_objects_that_are_no_categories():
    for column, message in [
        ([object()] * len(Y), "holds object"),
        ([datetime.date(2024, 1, 1), "unknown"] * (len(Y) // 2), "holds date and str"),
        (["?", *range(len(Y) - 1)], r"numbers as text, apart from '\?'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jb.Dataset(frame(column), Y)


ORDERED = {
    "pandas": frame(GRADES),
    "arrow": pa.table(frame(GRADES)),
    "pandas on arrow": pa.table(frame(GRADES)).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas(frame(GRADES)).cast({"a": pl.Enum(list("HGFEDCBA"))}),
    "falling numbers": frame(GRADES.rename_categories(range(80, 0, -10))),
}


@pytest.mark.parametrize("name", ORDERED)
def test_ordered_categories_are_split_as_their_ranks(name):
    constrained = {"monotone_constraints": {"a": 1}}
    model, by_rank = fit(ORDERED[name], **constrained), fit(frame(LEVEL), **constrained)
    np.testing.assert_array_equal(model.predict(ORDERED[name]), by_rank.predict(frame(LEVEL)))
    labels = range(80, 0, -10) if name == "falling numbers" else "HGFEDCBA"
    rising = model.predict({"a": list(labels), "b": [0] * 8})
    assert (np.diff(rising) >= 0).all() and rising[-1] > rising[0] + 1


def test_an_order_is_that_of_training():
    is_kept = LEVEL != 1
    model = fit(frame(GRADES)[is_kept], LEVEL[is_kept])
    backwards = frame(GRADES.reorder_categories(list("ABCDEFGH")))
    found = model.predict(backwards)
    np.testing.assert_allclose(found[is_kept], LEVEL[is_kept], atol=0.01)
    np.testing.assert_allclose(found[~is_kept], 2, atol=0.01)  # unused, but it has a place
    assert model.nodes()["categories"][0] in (list("HGFE"), list("HGFED"))
    assert 0 in jb.Dataset(frame(GRADES), Y, categorical=["a"]).schema.categories
    with pytest.raises(TypeError, match="other ordered categories"):
        jb.Dataset.from_batches([(frame(GRADES), Y), (backwards, Y)])
    with pytest.raises(ValueError, match="no place in its order for 'Z'"):
        fit(frame(GRADES.rename_categories({"A": "Z"})), init_model=model)
