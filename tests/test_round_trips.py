"""Tables of every type and container: what was trained is what is predicted, saved and exported."""

import datetime
import decimal
import pickle
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import sparse

import jaxboost as jb
from tests.support import squared

# Every table has these sizes, so that few programs are compiled.
N_ROWS, N_VALUES = 500, 6
START = pd.Timestamp("2024-03-09")


class Kind(NamedTuple):
    """A type of column."""

    values: Callable[[np.random.Generator], list]  # distinct ones
    dtype: object  # pandas'
    is_listed: bool = False  # in categorical=
    has_arrow_type: bool = True


def steps(rng):
    return (rng.permutation(40)[:N_VALUES] - 1).tolist()


def with_ends(rng):
    return [-np.inf, np.inf, 0.0, *(rng.normal(size=N_VALUES - 3) * 1e30)]


def words(rng):
    return [f"word {step}" for step in steps(rng)]


def hours(rng, start=START):
    return [start + pd.Timedelta(hours=step) for step in steps(rng)]


NUMBERS = {
    "float64": Kind(lambda rng: [step / 10 for step in steps(rng)], "float64"),
    "float32": Kind(lambda rng: np.float32(np.divide(steps(rng), 7)).tolist(), "float32"),
    "extreme": Kind(with_ends, "float64"),
    "int8": Kind(steps, "Int8"),
    "int64": Kind(lambda rng: [step * 10**12 for step in steps(rng)], "Int64"),
    "uint64": Kind(lambda rng: [2**63 + 2**50 * step for step in steps(rng)], "UInt64"),
    "bool": Kind(lambda rng: [False, True] * (N_VALUES // 2), "boolean"),
}
SCALARS = NUMBERS | {
    "decimal": Kind(lambda rng: [decimal.Decimal(step) / 4 for step in steps(rng)], object),
    "date": Kind(lambda rng: [datetime.date(2024, 1, 9 + at) for at in range(N_VALUES)], object),
    "timestamp": Kind(hours, "datetime64[ns]"),
    "zoned": Kind(
        lambda rng: hours(rng, START.tz_localize("America/New_York")),
        "datetime64[us, America/New_York]",
    ),
    "duration": Kind(lambda rng: [moment - START for moment in hours(rng)], "timedelta64[us]"),
    "ordered": Kind(words, "ordered"),
}
NUMERIC_CATEGORIES = {
    "codes": Kind(lambda rng: [step + 1 for step in steps(rng)], "Int32", is_listed=True),
    "fractions": Kind(lambda rng: [step / 7 for step in steps(rng)], "float64", is_listed=True),
}
CATEGORIES = NUMERIC_CATEGORIES | {
    "text": Kind(words, "string"),
    "category": Kind(words, "category"),
    "category of integers": Kind(steps, "category", is_listed=True),
    "signed ids": Kind(lambda rng: [step - 2**62 for step in steps(rng)], "Int64", is_listed=True),
    "unsigned ids": Kind(lambda rng: [2**63 + at for at in steps(rng)], "UInt64", is_listed=True),
    "bytes": Kind(lambda rng: [word.encode() for word in words(rng)], object),
    "period": Kind(
        lambda rng: [pd.Period("2024-01") + step for step in steps(rng)],
        "period[M]",
        has_arrow_type=False,
    ),
    "mixed": Kind(lambda rng: steps(rng)[:3] + words(rng)[:3], object, has_arrow_type=False),
}
KINDS = SCALARS | CATEGORIES


def draw_table(kinds, rng):
    """Columns as lists with None for missing, the same as a typed frame, and labels."""
    columns, series, y = {}, {}, np.zeros(N_ROWS)
    for number, kind in enumerate(kinds):
        # The first column always has missing values, and each of the others perhaps.
        values = kind.values(rng) + [None] * (number == 0 or bool(rng.integers(2)))
        places = rng.integers(0, len(values), N_ROWS)
        name = f"column {number}"
        columns[name] = [values[place] for place in places]
        is_ordered = kind.dtype == "ordered"
        dtype = pd.CategoricalDtype(values[:N_VALUES], ordered=True) if is_ordered else kind.dtype
        series[name] = pd.Series(columns[name], dtype=dtype)
        y += rng.normal(size=len(values))[places]
    return columns, pd.DataFrame(series), y


def containers(kinds, columns, frame):
    """The same values, held in every way that can hold them."""
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    held = {
        "pandas": frame,
        "reversed": frame.iloc[:, ::-1],
        "objects": pd.DataFrame(columns, dtype=object),
        "dict": columns,
        "dict of series": dict(frame.items()),
        "rows": rows,
        "array of objects": np.array(rows, object),
    }
    if all(kind.has_arrow_type for kind in kinds):
        held |= {"arrow": pa.table(frame), "polars": pl.from_arrow(pa.table(frame))}
    if all(kind in (NUMBERS | NUMERIC_CATEGORIES).values() for kind in kinds):
        array = np.array(rows, float)
        held |= {
            "array": array,
            "masked": np.ma.masked_array(
                np.nan_to_num(array, posinf=np.inf, neginf=-np.inf), np.isnan(array)
            ),
            "sparse": sparse.csr_matrix(array),
        }
    return held


def exported_predictions(model, table):
    """From the booster, after doing what a refusal says."""
    try:
        booster = model.to_xgboost()
    except ValueError as error:
        if "dense=True" in str(error):
            return model.to_xgboost(dense=True).inplace_predict(table.toarray())
        assert "by_code=True" in str(error)
        return model.to_xgboost(by_code=True).inplace_predict(model.encode(table))
    return booster.inplace_predict(table)


def some(kinds, count):
    return st.lists(st.sampled_from(sorted(kinds)), min_size=count, max_size=count)


@pytest.mark.parametrize(
    "names",
    [
        some(NUMBERS, 4),
        st.builds(list.__add__, some(NUMBERS, 2), some(NUMERIC_CATEGORIES, 2)),
        st.builds(list.__add__, some(SCALARS, 2), some(CATEGORIES, 2)),
    ],
    ids=["numbers", "numbers and codes", "anything"],
)
@given(data=st.data(), seed=st.integers(0, 2**32 - 1))
@settings(max_examples=60, phases=[Phase.generate])
def test_what_was_trained_is_what_is_predicted(names, tmp_path_factory, data, seed):
    kinds = [KINDS[name] for name in data.draw(names)]
    columns, frame, y = draw_table(kinds, np.random.default_rng(seed))
    held = containers(kinds, columns, frame)
    listed = [place for place, kind in enumerate(kinds) if kind.is_listed]
    choices = set(held) - {"reversed"} - ({"sparse"} if listed else set())
    table = held[data.draw(st.sampled_from(sorted(choices)))]
    params = {"update": "newton", "n_estimators": 8, "learning_rate": 0.6, "categorical": listed}
    model = jb.train(squared, table, y, **params)

    expected = model.predict(table)
    assert np.mean(squared(expected, y)) == pytest.approx(model.history["train"]["loss"][-1], 1e-4)
    path = tmp_path_factory.getbasetemp() / "round trip"
    model.save(path)
    for copy in (model, jb.load(path), pickle.loads(pickle.dumps(model))):
        for name, other in held.items():
            if name != "reversed" or model.contents.schema.names:
                np.testing.assert_array_equal(copy.predict(other), expected, err_msg=name)
    if isinstance(table, dict | list) or getattr(table, "dtype", None) == np.dtype(object):
        # XGBoost has no such containers, whatever the model.
        exported = jb.load(path).to_xgboost(by_code=True).inplace_predict(model.encode(table))
    elif isinstance(table, pa.Table) and any(map(pa.types.is_dictionary, table.schema.types)):
        # XGBoost asserts that such dictionaries have no mask, and these have an unused one.
        exported = exported_predictions(jb.load(path), frame)
    else:
        exported = exported_predictions(jb.load(path), table)
    np.testing.assert_allclose(exported, expected, atol=1e-5)
