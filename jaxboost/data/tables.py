"""Reading features, however they are held, into one matrix of numbers and its schema."""

import collections
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from jaxtyping import Shaped

from jaxboost.data import arrays
from jaxboost.data.arrays import Table, as_features, as_floats
from jaxboost.data.categories import Category
from jaxboost.data.columns import Column, Series, from_array, from_series, is_untyped
from jaxboost.data.conform import conform
from jaxboost.data.on_device import stays_on_device
from jaxboost.data.schema import MASKED, SPARSE, UNTYPED, Matrix, Schema, order_of
from jaxboost.data.sentinels import without_sentinel
from jaxboost.data.sparse import SparseTable, as_sparse_table
from jaxboost.native.host import require_memory

ABSENT = "absent"

_MIN_SUSPECT_CATEGORIES = 20  # with fewer, text that reads as numbers may well be meant as labels

RawColumn: TypeAlias = "np.ndarray | Series"


def _as_array(X: Table, has_categories: bool) -> np.ndarray:
    """Convert to an array, perhaps masked, without altering a list's entries to suit each other.

    NumPy would turn numbers beside text into text, and round 64-bit ids beside floats.
    """
    is_list = isinstance(X, list | tuple)
    try:
        if is_list and len(X) and isinstance(X[0], np.ma.MaskedArray):
            return np.ma.stack(X)
        array = X if isinstance(X, np.ma.MaskedArray) else np.asarray(X)
    except ValueError as error:
        raise TypeError(f"X must be a rectangular array: {error}") from error
    kind = array.dtype.kind
    may_hold_ids = has_categories and array.dtype == np.float64
    if is_list and (kind in "SUT" or (may_hold_ids and (np.abs(array) >= 2.0**53).any())):
        return np.asarray(X, object)
    return array if kind in "biufOSUTMm" else as_features("X", array)


def _as_column(column: Table, has_categories: bool) -> RawColumn:
    """Wrap a series for narwhals, since its type says more than NumPy's; or make an array."""
    if not isinstance(column, np.ndarray | list | tuple):
        import narwhals as nw

        series = nw.from_native(column, pass_through=True, allow_series=True)
        if isinstance(series, nw.Series):
            return series
    return _as_array(column, has_categories)


def _names_and_columns(
    X: Table, has_categories: bool
) -> tuple[tuple[str, ...] | None, np.ndarray | list[RawColumn]]:
    """Return the columns' names, if any, and either a two-dimensional array or a list of them."""
    if isinstance(X, Mapping):
        columns = [_as_column(column, has_categories) for column in X.values()]
        shapes = {column.shape for column in columns}
        if len(shapes) != 1 or len(columns[0].shape) != 1:
            raise ValueError("the columns in X must be lists of one length")
        return tuple(map(str, X)), columns
    if not isinstance(X, np.ndarray | list | tuple):
        import narwhals as nw  # slow to import, and arrays never need it

        frame: object = nw.from_native(X, pass_through=True)
        if isinstance(frame, nw.LazyFrame):
            raise TypeError("X is a lazy frame; collect it first")
        if isinstance(frame, nw.DataFrame):
            arrays.check_shape(frame.shape)
            return tuple(map(str, frame.columns)), list(frame.iter_columns())
    array = _as_array(X, has_categories)
    arrays.check_shape(array.shape)
    return None, array


def _common_dtype(columns: Sequence[Column], has_float32: bool) -> np.dtype:
    """Return the narrowest of float32, int64 and float64 that holds all of these columns."""
    number_dtypes = {column.values.dtype for column in columns if column.categories is None}
    most_codes = max(len(column.categories or ()) for column in columns)
    fits_float32 = np.result_type(*number_dtypes, np.float32) == np.float32 and most_codes < 2**24
    if has_float32 and fits_float32:
        return np.dtype(np.float32)
    has_codes = any(column.categories is not None for column in columns)
    if not has_codes and all(dtype.kind in "biu" for dtype in number_dtypes):
        return np.dtype(np.int64)
    return np.dtype(np.float64)


def _join_columns(
    columns: Sequence[Column], labels: Sequence[str]
) -> tuple[Shaped[np.ndarray, "rows columns"], tuple[int, ...]]:
    """Return the columns as one matrix, and `Schema.narrow`: which were float32, if it is wider."""
    narrow = tuple(
        index
        for index, column in enumerate(columns)
        if column.values.dtype.kind == "f" and column.values.itemsize <= 4
    )
    dtype = _common_dtype(columns, has_float32=bool(narrow))
    n_rows = len(columns[0].values)
    require_memory(n_rows * len(columns) * dtype.itemsize, "X as one matrix")
    matrix = np.empty((n_rows, len(columns)), dtype, order="F")
    for index, column in enumerate(columns):
        values = column.values
        if column.categories is not None:
            values = np.where(values < 0, np.nan, values)
        matrix[:, index] = values if dtype == np.int64 else as_floats(labels[index], values)
    return matrix, () if dtype == np.float32 else narrow


def _is_number(text: Category) -> bool:
    try:
        return bool(np.isfinite(float(text)))
    except ValueError:
        return False


def _refuse_numbers_as_text(label: str, column: Column) -> None:
    """Refuse text that is nearly all numbers: one stray "?" makes a CSV reader give that."""
    sample = (column.categories or ())[:1000]
    if column.category_type.is_coded or len(sample) < _MIN_SUSPECT_CATEGORIES:
        return
    others = [category for category in sample if not _is_number(category)]
    if len(others) < 0.1 * len(sample):
        example = f", apart from {others[0]!r}" if others else ""
        raise ValueError(
            f"{label} holds numbers as text{example}; convert it to numbers, or list it in "
            "categorical="
        )


def _parse_missing(missing: float | str) -> tuple[float, bool]:
    """Return the number that means missing, and whether absent entries do."""
    if isinstance(missing, numbers.Real):
        return float(missing), False
    if not isinstance(missing, str) or missing != ABSENT:
        raise TypeError(f"missing must be a number or {ABSENT!r}, not {missing!r}")
    return np.nan, True


def _read_columns(
    parts: Iterable[RawColumn], schema: Schema, declared: Collection[int], is_training: bool
) -> tuple[np.ndarray, Schema]:
    """Read arrays or narwhals series one by one, and join them."""
    labels = [f"column {name!r} of X" for name in schema.names or range(schema.n_features)]
    columns = []
    for index, (label, part) in enumerate(zip(labels, parts, strict=True)):
        is_declared = index in declared
        if isinstance(part, np.ndarray):
            column = from_array(label, part, schema.missing, is_declared)
        else:
            column = from_series(label, part, schema.missing, is_declared, is_training)
            if is_training and is_untyped(part):
                schema = schema._replace(container=UNTYPED)
        if is_training and not is_declared:
            _refuse_numbers_as_text(label, column)
        columns.append(column)

    categories = {}
    levels = {}
    category_types = {}
    times = {}
    for index, column in enumerate(columns):
        if column.time:
            times[index] = column.time
        if column.categories is None:
            continue
        category_types[index] = column.category_type
        if column.is_ordered:
            levels[index] = column.categories
        else:
            categories[index] = column.categories
    matrix, narrow = _join_columns(columns, labels)
    return matrix, schema._replace(
        categories=categories,
        levels=levels,
        category_types=category_types,
        times=times,
        narrow=narrow,
    )


def _read(
    X: Table, missing: float | str, categorical: Sequence[str | int], training: Schema | None
) -> tuple[Matrix, Schema]:
    """Read a table of any kind.

    Columns are read as categories if they are listed, or if `training` says that they were.
    """
    sentinel, absent_is_missing = _parse_missing(missing)

    def plain_schema(n_columns: int) -> Schema:
        return Schema(n_features=n_columns, missing=sentinel, absent_is_missing=absent_is_missing)

    if hasattr(X, "tocsr"):
        if len(categorical):
            raise ValueError("a sparse matrix cannot have categorical columns")
        table = as_sparse_table(X).with_missing(sentinel, absent_is_missing)
        return table, plain_schema(table.shape[1])._replace(container=SPARSE)
    if stays_on_device(X) and not len(categorical):
        arrays.check_shape(X.shape)
        return without_sentinel("X", X, sentinel), plain_schema(X.shape[1])

    were_coded = training.coded if training else {}
    names, parts = _names_and_columns(X, has_categories=bool(len(categorical) or were_coded))
    if names and len(set(names)) < len(names):
        repeated, _ = collections.Counter(names).most_common(1)[0]
        raise ValueError(f"X has two columns called {repeated!r}")
    array = parts if isinstance(parts, np.ndarray) else None
    schema = plain_schema(len(parts) if array is None else array.shape[1])._replace(names=names)
    if array is not None and np.ma.is_masked(array):
        schema = schema._replace(container=MASKED)

    declared = {schema.place_of(column, "categorical") for column in categorical}
    # Floats lose nothing by being read whole, which is faster; `conform` then finds their codes.
    is_float_array = array is not None and array.dtype.kind == "f"
    if training and were_coded and not is_float_array:
        places = order_of(schema, training) or range(schema.n_features)
        declared = {places[index] for index in were_coded}
    if array is not None and array.dtype.kind in "biuf" and not declared:
        return without_sentinel("X", as_features("X", array), sentinel), schema
    columns = parts if array is None else array.T
    return _read_columns(columns, schema, declared, is_training=training is None)


def read(
    X: Table, missing: float | str, categorical: Sequence[str | int] | int | None = ()
) -> tuple[Matrix, Schema]:
    """Read a table for training. The arguments are those of `Dataset`."""
    if categorical is None:
        categorical = ()
    listed = [categorical] if isinstance(categorical, str | int) else categorical
    matrix, schema = _read(X, missing, listed, training=None)
    if isinstance(matrix, SparseTable) and matrix.fill == 0:
        incomplete = np.flatnonzero(matrix.columns_with_missing())
        schema = schema._replace(incomplete=tuple(incomplete.tolist()))
    values = matrix.matrix.data if isinstance(matrix, SparseTable) else matrix
    return matrix, schema._replace(needs_integers=arrays.floats_would_merge(values))


def read_like(X: Table, target: Schema) -> Matrix:
    """Read a table as the training table was read, and put it into that one's terms."""
    missing = ABSENT if target.absent_is_missing else target.missing
    matrix, schema = _read(X, missing, categorical=(), training=target)
    return conform(matrix, schema, target)


def by_frequency(X: Matrix, schema: Schema, weight: Shaped[np.ndarray, " rows"] | None) -> Schema:
    """Renumber the categories of a matrix from `read`, in place: the heaviest first, then by value.

    A model then depends neither on the order of the rows nor on a frame's own codes.
    """
    renumbered = {}
    for index, categories in schema.categories.items():
        assert isinstance(X, np.ndarray)  # no other matrix has categories
        n_categories = len(categories)
        codes = np.nan_to_num(X[:, index], nan=n_categories).astype(np.intp)
        totals = np.bincount(codes, weight, minlength=n_categories + 1).tolist()
        sort_keys = [(-totals[code], category) for code, category in enumerate(categories)]
        order = sorted(range(n_categories), key=sort_keys.__getitem__)
        new_codes = np.append(np.argsort(order), np.nan)
        X[:, index] = new_codes[codes]
        renumbered[index] = tuple(categories[code] for code in order)
    return schema._replace(categories=renumbered)
