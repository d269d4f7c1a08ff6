"""Reading one column of a user's table, as numbers, seconds or the codes of categories.

Throughout, `name` describes the column in errors, `missing` is the number that the user has named
to mean missing, and a column `is_declared` if the user has listed it in `categorical=`. narwhals,
which reads pandas, Polars and Arrow alike, is imported only when a series arrives.
"""

import datetime
import decimal
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxboost.data.arrays import as_features, as_floats
from jaxboost.data.categories import (
    MAX_DECLARED,
    MIXED,
    OBJECTS,
    TEXT,
    Category,
    CategoryType,
    as_category,
)
from jaxboost.data.schema import DURATIONS, NAIVE_DATES, ZONED_DATES
from jaxboost.data.sentinels import is_sentinel, spellings, without_sentinel

if TYPE_CHECKING:
    import narwhals

Series: TypeAlias = "narwhals.Series[Any]"
Entry: TypeAlias = Any  # whatever Python object a user's column holds

_NUMBERS = (numbers.Real, decimal.Decimal, np.bool_)
_DATES = (datetime.date, np.datetime64)
_DURATIONS = (datetime.timedelta, np.timedelta64)

Codes = Int[np.ndarray, " rows"]  # -1 for missing


class Column(NamedTuple):
    """A column that has been read."""

    values: Shaped[np.ndarray, " rows"]  # or, with `categories`, places in them and -1 for missing
    categories: tuple[Category, ...] | None = None
    category_type: CategoryType = CategoryType()
    is_ordered: bool = False
    time: str | None = None  # as in `Schema.times`


class _CategoricalType(NamedTuple):
    """What a frame's categorical type says about its column."""

    categories: list[Entry]  # used or not
    dtype: np.dtype
    is_ordered: bool


def _is_blank(value: object) -> bool:
    """Return whether an entry is None, NaN, NaT, pandas' NA or only spaces."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _is_number(value: object) -> bool:
    # NumPy's durations pass for integers.
    return isinstance(value, _NUMBERS) and not isinstance(value, np.timedelta64)


def _seconds(values: np.ndarray) -> Column:
    """Read NumPy's dates or durations as seconds, so that a moment is one number in any unit."""
    if values.dtype.kind == "m":
        return Column(values / np.timedelta64(1, "s"), time=DURATIONS)
    since_epoch = values.astype("M8[us]") - np.datetime64(0, "us")
    return Column(since_epoch / np.timedelta64(1, "s"), time=NAIVE_DATES)


def _from_dates(name: str, dates: Sequence[Entry]) -> Column:
    """Read Python's dates as seconds since 1970, in UTC if they have time zones."""
    has_zone = [
        isinstance(date, datetime.datetime) and date.utcoffset() is not None for date in dates
    ]
    if not any(has_zone):
        return _seconds(np.array(dates, "M8[us]"))
    if not all(has_zone):
        raise TypeError(f"{name} holds both {ZONED_DATES} and {NAIVE_DATES}")
    in_utc = [date.astimezone(datetime.UTC).replace(tzinfo=None) for date in dates]
    return _seconds(np.array(in_utc, "M8[us]"))._replace(time=ZONED_DATES)


def _check_nameable(name: str, values: Sequence[Entry], is_declared: bool) -> None:
    """Refuse objects whose text would not make sense as a category."""
    types = set(map(type, values))
    # The text of a plain object is its address, which is new in each process.
    is_nameless = any(
        kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__ for kind in types
    )
    is_suspect = any(issubclass(kind, (complex, *_DATES, *_DURATIONS)) for kind in types)
    if is_nameless or (is_suspect and not is_declared):
        listed = " and ".join(sorted(kind.__name__ for kind in types))
        raise TypeError(
            f"{name} holds {listed}; it must hold only real numbers, only dates or only categories"
        )


def _as_categories(values: Sequence[str | float], dtype: str) -> Column:
    """Give each distinct value a code, in order of first appearance."""
    code_of: dict[Category, int] = {}
    codes = [code_of.setdefault(as_category(value), len(code_of)) for value in values]
    return Column(
        values=np.array(codes, int), categories=tuple(code_of), category_type=CategoryType(dtype)
    )


def _from_objects(name: str, values: Sequence[Entry], is_declared: bool) -> Column:
    """Read Python objects, none of which is missing."""
    if all(map(_is_number, values)):
        if is_declared:
            return _as_categories(values, OBJECTS)
        return Column(as_floats(name, as_features(name, values)))
    if all(isinstance(value, str) for value in values):
        return _as_categories(values, TEXT)
    if all(isinstance(value, _DATES) for value in values):
        return _from_dates(name, values)
    if all(isinstance(value, _DURATIONS) for value in values):
        return _seconds(np.array(values, "m8[us]"))
    # Bytes, periods, intervals and mixtures are known by their text.
    _check_nameable(name, values, is_declared)
    dtype = MIXED if any(map(_is_number, values)) else OBJECTS
    return _as_categories(list(map(str, values)), dtype)


def _take_or_missing(name: str, column: Column, places: Codes) -> Column:
    """Return the column's rows at these places, with a missing value wherever the place is -1."""
    if column.categories is not None:
        return column._replace(values=np.append(column.values, -1)[places])
    floats = as_floats(name, column.values)
    return column._replace(values=np.append(floats, floats.dtype.type(np.nan))[places])


def _places_among(is_present: Bool[np.ndarray, " rows"]) -> Codes:
    """Return each row's place among the rows that are present, or -1."""
    return np.where(is_present, np.cumsum(is_present) - 1, -1)


def _from_codes(
    name: str, codes: Codes, distinct: Sequence[Entry], missing: float, is_declared: bool
) -> Column:
    """Read a column from each row's place among some distinct Python objects."""
    sentinels = set() if np.isnan(missing) else spellings(missing)
    is_present = [
        not (_is_blank(value) or (sentinels and _is_number(value) and float(value) in sentinels))
        for value in distinct
    ]
    present = [value for value, is_kept in zip(distinct, is_present, strict=True) if is_kept]
    places = np.append(_places_among(np.array(is_present, bool)), -1)
    by_code = _take_or_missing(name, _from_objects(name, present, is_declared), places)
    return by_code._replace(values=by_code.values[codes])


def from_array(name: str, values: np.ndarray, missing: float, is_declared: bool) -> Column:
    """Read a NumPy array of any type, which may be masked."""
    if isinstance(values, np.ma.MaskedArray):
        column = from_array(name, values.compressed(), missing, is_declared)
        if not np.ma.is_masked(values):
            return column
        return _take_or_missing(name, column, _places_among(~np.ma.getmaskarray(values)))
    if values.dtype.kind in "Mm":
        return _seconds(values)
    if values.dtype.kind in "biuf" and not is_declared:
        return Column(without_sentinel(name, as_features(name, values), missing))
    if values.dtype.kind in "biuf":
        distinct, codes = np.unique(values, return_inverse=True)
        distinct_objects = distinct.astype(object)
        distinct_objects[is_sentinel(distinct, missing)] = None
        column = _from_codes(name, codes, distinct_objects.tolist(), np.nan, is_declared=True)
        return column._replace(category_type=CategoryType(values.dtype.name))
    code_of: dict[Entry, int] = {}
    try:
        row_codes = [code_of.setdefault(value, len(code_of)) for value in values.tolist()]
    except TypeError as error:
        raise TypeError(
            f"{name}: each entry of the argument must be a string, a number or a date ({error})"
        ) from error
    return _from_codes(name, np.array(row_codes, int), list(code_of), missing, is_declared)


def _factorised(series: Series) -> tuple[Codes, list[Entry]]:
    """Return each row's place among the distinct values of a series, and those values."""
    import narwhals as nw

    if series.implementation.is_pandas_like():
        codes, distinct = series.to_native().factorize()  # several times faster than the others
        return np.asarray(codes), distinct.tolist()
    text = series.cast(nw.String) if series.implementation.is_polars() else series
    if series.implementation.is_pyarrow():
        encoded = text.to_native().dictionary_encode().combine_chunks()
        return encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary.to_pylist()
    distinct = text.drop_nulls().unique().to_list()
    numbered = text.replace_strict(
        distinct, range(len(distinct)), default=-1, return_dtype=nw.Int32
    )
    return numbered.to_numpy(), distinct


def _categorical_type(series: Series, in_use: list[Entry]) -> _CategoricalType:
    """Describe the categorical type of a Polars, pandas or Arrow series."""
    import narwhals as nw

    if series.implementation.is_polars():
        # Only an Enum lists its categories. A Categorical shares them with other columns.
        dtype = series.dtype
        return _CategoricalType(
            categories=list(dtype.categories) if isinstance(dtype, nw.Enum) else in_use,
            dtype=np.dtype(object),
            is_ordered=isinstance(dtype, nw.Enum),
        )
    native = series.to_native()
    if hasattr(getattr(native, "dtype", None), "categories"):
        return _CategoricalType(
            categories=native.dtype.categories.tolist(),
            dtype=np.asarray(native.dtype.categories).dtype,
            is_ordered=bool(native.dtype.ordered),
        )
    encoded = series.to_arrow()
    encoded = encoded.combine_chunks() if hasattr(encoded, "chunks") else encoded
    return _CategoricalType(
        categories=encoded.dictionary.to_pylist(),
        dtype=encoded.dictionary.to_numpy(zero_copy_only=False).dtype,
        is_ordered=encoded.type.ordered,
    )


def _from_categorical(name: str, series: Series, missing: float, keeps_order: bool) -> Column:
    """Read a series of a categorical type, with all that the type declares."""
    codes, categories = _factorised(series)
    declared = _categorical_type(series, in_use=categories)
    is_ordered = declared.is_ordered and keeps_order
    if is_ordered:
        rank_of = {category: rank for rank, category in enumerate(declared.categories)}
        ranks = np.array([*(rank_of.get(category, -1) for category in categories), -1])
        codes = ranks[codes]
        categories = declared.categories
    column = _from_codes(name, codes, categories, missing, is_declared=True)

    # The export needs the type's own categories, and XGBoost reads only text and integers.
    kind = declared.dtype.kind
    is_text = kind != "f" and all(isinstance(category, str) for category in declared.categories)
    is_exportable = (is_text or kind in "iu") and len(declared.categories) <= MAX_DECLARED
    category_type = CategoryType(
        dtype=declared.dtype.name if kind in "biuf" else column.category_type.dtype,
        is_coded=True,
        declared=tuple(declared.categories) if is_exportable else None,
    )
    return column._replace(category_type=category_type, is_ordered=is_ordered)


def is_untyped(series: Series) -> bool:
    """Return whether a narwhals series holds decimals or Python objects."""
    import narwhals as nw

    return series.dtype in (nw.Object, nw.Decimal)


def from_series(
    name: str, series: Series, missing: float, is_declared: bool, is_training: bool
) -> Column:
    """Read a narwhals series. A column that `is_declared` categorical has no order."""
    import narwhals as nw

    dtype = series.dtype
    if dtype.is_nested():
        raise TypeError(f"{name} holds {dtype}; it must hold single numbers, text or dates")
    is_categorical = dtype in (nw.Categorical, nw.Enum)
    if is_categorical and is_training:
        return _from_categorical(name, series, missing, keeps_order=not is_declared)
    if is_categorical or dtype == nw.String:
        codes, distinct = _factorised(series)
        return _from_codes(name, codes, distinct, missing, is_declared or is_categorical)
    if (dtype.is_integer() or dtype == nw.Boolean) and series.null_count():
        # With its nulls it would reach NumPy as floats, which cannot hold 64-bit ids.
        column = from_array(name, series.drop_nulls().to_numpy(), missing, is_declared)
        return _take_or_missing(name, column, _places_among(~series.is_null().to_numpy()))
    column = from_array(name, series.to_numpy(), missing, is_declared)
    if column.time == NAIVE_DATES and getattr(dtype, "time_zone", None):
        return column._replace(time=ZONED_DATES)  # NumPy has been given them in UTC
    return column
