"""One column of a user's table, as numbers, seconds or the codes of categories."""

import datetime
import decimal
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Real

from jaxboost.data import arrays
from jaxboost.data.schema import Category, as_floats, without_sentinel


class Column(NamedTuple):
    values: Real[np.ndarray, " rows"]  # or, with `categories`, places in them and -1 for missing
    categories: tuple[Category, ...] | None = None
    time: str | None = None  # "dates" or "durations"
    is_declared: bool = False  # whether the user has said that it is categorical


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _seconds(values: np.ndarray) -> Column:
    """One unit for all, so that the same moment is the same number however it was held."""
    spans = values.astype("M8[us]") - np.datetime64(0, "us") if values.dtype.kind == "M" else values
    return Column(
        spans / np.timedelta64(1, "s"), time="dates" if values.dtype.kind == "M" else "durations"
    )


def _moment(value: Any) -> Any:
    offset = value.utcoffset() if isinstance(value, datetime.datetime) else None
    return value if offset is None else (value - offset).replace(tzinfo=None)


def _plain(value: Any) -> Category:
    if isinstance(value, str):
        return str(value).strip()
    return int(value) if abs(value) < np.inf and value == int(value) else float(value)


def _from_codes(
    name: str,
    codes: Int[np.ndarray, " rows"],
    distinct: Sequence[Any],
    missing: float,
    is_declared: bool,
) -> Column:
    """From each row's place among some distinct Python objects, or -1."""
    kept = [at for at, own in enumerate(distinct) if not _is_blank(own) and own != missing]
    values, place = [distinct[at] for at in kept], np.full(len(distinct) + 1, -1)

    def all_are(*types: Any) -> bool:
        return all(isinstance(own, types) for own in values)

    is_numeric = all_are(numbers.Real, decimal.Decimal, np.bool_)
    if is_declared and not is_numeric and not all_are(datetime.date, datetime.timedelta):
        values = list(map(str, values))  # such as the intervals that `pandas.cut` makes
    if (is_numeric and is_declared) or (all_are(str) and values):
        numbered: dict[Category, int] = {}
        place[kept] = [numbered.setdefault(_plain(own), len(numbered)) for own in values]
        return Column(place[codes], tuple(numbered), is_declared=is_declared)
    if is_numeric:
        column = Column(as_floats(name, arrays.as_numbers(name, values)))
    elif all_are(datetime.date, np.datetime64):
        column = _seconds(np.array([_moment(own) for own in values], "M8[us]"))
    elif all_are(datetime.timedelta):
        column = _seconds(np.array(values, "m8[us]"))
    else:
        types = " and ".join(sorted({type(own).__name__ for own in values}))
        raise TypeError(f"{name} holds {types}; it must hold only numbers, only text or only dates")
    place[kept] = np.arange(len(kept))
    return column._replace(values=np.append(column.values, np.nan)[place[codes]])


def from_array(name: str, values: np.ndarray, missing: float, is_declared: bool) -> Column:
    if values.dtype.kind in "Mm":
        return _seconds(values)
    if values.dtype.kind in "biuf" and not is_declared:
        return Column(without_sentinel(name, arrays.as_numbers(name, values), missing))
    if values.dtype.kind in "biuf":
        distinct, codes = np.unique(values, return_inverse=True)
        return _from_codes(name, codes, distinct.tolist(), missing, True)
    numbered: dict[Any, int] = {}
    try:
        listed = [numbered.setdefault(own, len(numbered)) for own in values.tolist()]
    except TypeError as error:
        raise TypeError(
            f"{name}: each entry of the argument must be a string, a number or a date ({error})"
        ) from error
    return _from_codes(name, np.array(listed, int), list(numbered), missing, is_declared)


def _factorised(series: Any) -> tuple[np.ndarray, list[Any]]:
    import narwhals as nw

    if series.implementation.is_pandas_like():
        codes, distinct = series.to_native().factorize()  # several times faster than the others
        return np.asarray(codes), distinct.tolist()
    text = series.cast(nw.String) if series.implementation.is_polars() else series
    if series.implementation.is_pyarrow():
        encoded = text.to_native().dictionary_encode().combine_chunks()
        return encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary.to_pylist()
    distinct = text.drop_nulls().unique().to_list()
    codes = text.replace_strict(distinct, range(len(distinct)), default=-1, return_dtype=nw.Int32)
    return codes.to_numpy(), distinct


def from_series(name: str, series: Any, missing: float, is_declared: bool) -> Column:
    """From a narwhals series."""
    import narwhals as nw

    dtype = series.dtype
    if dtype.is_nested():
        raise TypeError(f"{name} holds {dtype}; it must hold single numbers, text or dates")
    if dtype in (nw.Categorical, nw.Enum, nw.String):
        return _from_codes(name, *_factorised(series), missing, is_declared or dtype != nw.String)
    if (dtype.is_integer() or dtype == nw.Boolean) and series.null_count():
        values = np.full(len(series), np.nan)
        values[~series.is_null().to_numpy()] = as_floats(name, series.drop_nulls().to_numpy())
        return from_array(name, values, missing, is_declared)
    return from_array(name, series.to_numpy(), missing, is_declared)
