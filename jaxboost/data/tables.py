"""Reading features, however they are held, into one matrix of numbers and its schema."""

import collections
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxboost.data import arrays
from jaxboost.data.arrays import as_features, as_floats
from jaxboost.data.columns import Column, from_array, from_series, is_untyped
from jaxboost.data.conform import conform
from jaxboost.data.on_device import stays_on_device
from jaxboost.data.schema import MASKED, SPARSE, UNTYPED, Matrix, Schema, order_of
from jaxboost.data.sentinels import without_sentinel
from jaxboost.data.sparse import SparseTable, as_sparse_table
from jaxboost.native.host import require_memory

ABSENT = "absent"

_FEWEST_SUSPECT_NUMBERS = 20


def _as_array(X: Any, has_categories: bool) -> np.ndarray:
    """An array, perhaps masked, in which no entry of a list has been altered to suit the others.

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


def _as_column(column: Any, has_categories: bool) -> Any:
    """A narwhals series if it is a series, whose type says more than NumPy's would; or an array."""
    if not isinstance(column, np.ndarray | list | tuple):
        import narwhals as nw

        series = nw.from_native(column, pass_through=True, allow_series=True)
        if isinstance(series, nw.Series):
            return series
    return _as_array(column, has_categories)


def _split(X: Any, has_categories: bool) -> tuple[tuple[str, ...] | None, Any]:
    """The names, and either a two-dimensional array or a list of columns."""
    if isinstance(X, Mapping):
        columns = [_as_column(column, has_categories) for column in X.values()]
        shapes = {column.shape for column in columns}
        if len(shapes) != 1 or len(columns[0].shape) != 1:
            raise ValueError("the columns in X must be lists of one length")
        return tuple(map(str, X)), columns
    if not isinstance(X, np.ndarray | list | tuple):
        import narwhals as nw

        frame: Any = nw.from_native(X, pass_through=True)
        if isinstance(frame, nw.LazyFrame):
            raise TypeError("X is a lazy frame; collect it first")
        if isinstance(frame, nw.DataFrame):
            arrays.check_shape(frame.shape)
            return tuple(map(str, frame.columns)), list(frame.iter_columns())
    array = _as_array(X, has_categories)
    arrays.check_shape(array.shape)
    return None, array


def _joined(columns: Sequence[Column], labels: Sequence[str]) -> tuple[np.ndarray, tuple[int, ...]]:
    """The narrowest matrix that holds them all, and which are float32 if it is wider."""
    dtypes = [own.values.dtype if own.categories is None else np.dtype("i2") for own in columns]
    narrow = tuple(at for at, own in enumerate(dtypes) if own.kind == "f" and own.itemsize <= 4)
    most_codes, n_rows = max(len(own.categories or ()) for own in columns), len(columns[0].values)
    dtype: Any = np.float64
    if narrow and np.result_type(*set(dtypes), np.float32) == np.float32 and most_codes < 2**24:
        dtype = np.float32
    elif all(own.values.dtype.kind in "biu" and own.categories is None for own in columns):
        dtype = np.int64
    require_memory(n_rows * len(columns) * np.dtype(dtype).itemsize, "X as one matrix")
    matrix = np.empty((n_rows, len(columns)), dtype, order="F")
    for index, column in enumerate(columns):
        values = column.values
        if column.categories is not None:
            values = np.where(values < 0, np.nan, values)
        matrix[:, index] = values if dtype == np.int64 else as_floats(labels[index], values)
    return matrix, () if dtype == np.float32 else narrow


def _is_number(text: Any) -> bool:
    try:
        return bool(np.isfinite(float(text)))
    except ValueError:
        return False


def _refuse_numbers_as_text(label: str, column: Column) -> None:
    """One stray "?" makes a reader take a column of numbers for text."""
    some = (column.categories or ())[:1000]
    if column.category_type.is_coded or len(some) < _FEWEST_SUSPECT_NUMBERS:
        return
    others = [own for own in some if not _is_number(own)]
    if len(others) < 0.1 * len(some):
        example = f", apart from {others[0]!r}" if others else ""
        raise ValueError(
            f"{label} holds numbers as text{example}; convert it to numbers, or list it in "
            "categorical="
        )


def _sentinel(missing: Any) -> tuple[float, bool]:
    if isinstance(missing, numbers.Real):
        return float(missing), False
    if not isinstance(missing, str) or missing != ABSENT:
        raise TypeError(f"missing must be a number or {ABSENT!r}, not {missing!r}")
    return np.nan, True


def _read_columns(
    parts: Sequence[Any], schema: Schema, declared: Collection[int], is_training: bool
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

    categories, levels, category_types, times = {}, {}, {}, {}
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
    matrix, narrow = _joined(columns, labels)
    return matrix, schema._replace(
        categories=categories,
        levels=levels,
        category_types=category_types,
        times=times,
        narrow=narrow,
    )


def _read(
    X: Any, missing: Any, categorical: Sequence[Any], training: Schema | None
) -> tuple[Matrix, Schema]:
    """Columns are read as categories if they are listed, or if `training` says that they were."""
    sentinel, is_absent = _sentinel(missing)
    if hasattr(X, "tocsr"):
        if len(categorical):
            raise ValueError("a sparse matrix cannot have categorical columns")
        table = as_sparse_table(X).with_missing(sentinel, is_absent)
        return table, Schema(table.shape[1], None, sentinel, is_absent, container=SPARSE)
    if stays_on_device(X) and not len(categorical):
        arrays.check_shape(X.shape)
        return without_sentinel("X", X, sentinel), Schema(X.shape[1], None, sentinel, is_absent)

    were_coded = training.coded if training else {}
    names, parts = _split(X, has_categories=bool(len(categorical) or were_coded))
    is_array = isinstance(parts, np.ndarray)
    schema = Schema(parts.shape[1] if is_array else len(parts), names, sentinel, is_absent)
    if is_array and np.ma.is_masked(parts):
        schema = schema._replace(container=MASKED)
    if names and len(set(names)) < len(names):
        raise ValueError(
            f"X has two columns called {collections.Counter(names).most_common(1)[0][0]!r}"
        )
    declared = {schema.place_of(column, "categorical") for column in categorical}
    # Floats lose nothing by being read whole, which is faster; `conform` then finds their codes.
    if training and were_coded and not (is_array and parts.dtype.kind == "f"):
        places = order_of(schema, training) or range(schema.n_features)
        declared = {places[index] for index in were_coded}
    if is_array and parts.dtype.kind in "biuf" and not declared:
        return without_sentinel("X", as_features("X", parts), sentinel), schema
    return _read_columns(parts.T if is_array else parts, schema, declared, training is None)


def read(X: Any, missing: Any, categorical: Any = ()) -> tuple[Matrix, Schema]:
    """Read a table for training."""
    if categorical is None:
        categorical = ()
    listed = [categorical] if isinstance(categorical, str | int) else categorical
    matrix, schema = _read(X, missing, listed, training=None)
    if isinstance(matrix, SparseTable) and matrix.fill == 0:
        incomplete = np.flatnonzero(matrix.columns_with_missing())
        schema = schema._replace(incomplete=tuple(incomplete.tolist()))
    values = matrix.matrix.data if isinstance(matrix, SparseTable) else matrix
    return matrix, schema._replace(needs_integers=arrays.floats_would_merge(values))


def read_like(X: Any, target: Schema) -> Matrix:
    """Read a table as the training table was read, and put it into that one's terms."""
    missing = ABSENT if target.absent_is_missing else target.missing
    matrix, schema = _read(X, missing, categorical=(), training=target)
    return conform(matrix, schema, target)


def by_frequency(X: Any, schema: Schema, weight: Float[np.ndarray, " rows"] | None) -> Schema:
    """Renumber the categories of a matrix from `read`, in place: the heaviest first, then by value.

    A model then depends neither on the order of the rows nor on a frame's own codes.
    """
    categories = {}
    for index, own in schema.categories.items():
        codes = np.nan_to_num(X[:, index], nan=len(own)).astype(np.intp)
        mass = np.bincount(codes, weight, len(own) + 1).tolist()
        order = sorted(
            range(len(own)), key=[(-mass[at], own[at]) for at in range(len(own))].__getitem__
        )
        X[:, index] = np.append(np.argsort(order), np.nan)[codes]
        categories[index] = tuple(own[code] for code in order)
    return schema._replace(categories=categories)
