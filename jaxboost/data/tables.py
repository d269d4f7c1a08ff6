"""Reading features, however they are held, into one matrix of numbers and its schema."""

import collections
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxboost.data import arrays
from jaxboost.data.columns import Column, from_array, from_series
from jaxboost.data.on_device import stays_on_device
from jaxboost.data.schema import Matrix, Schema, as_floats, conform, without_sentinel
from jaxboost.data.sparse import as_sparse_table
from jaxboost.native.host import require_memory

ABSENT = "absent"

_FEWEST_SUSPECT_NUMBERS = 20


def _as_array(X: Any) -> np.ndarray:
    """Text among a list's numbers must not turn them all into text."""
    try:
        array = X if isinstance(X, np.ndarray) else np.asarray(X)
    except ValueError as error:
        raise TypeError(f"X must be a rectangular array: {error}") from error
    if array.dtype.kind in "OUTMm":
        return np.asarray(X, object) if isinstance(X, list | tuple) else array
    return arrays.as_numbers("X", array)


def _split(X: Any) -> tuple[tuple[str, ...] | None, Any]:
    """The names, and either a two-dimensional array or a list of columns."""
    if isinstance(X, Mapping):
        columns = [_as_array(own) for own in X.values()]
        if len({own.shape for own in columns}) != 1 or columns[0].ndim != 1:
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
    array = _as_array(X)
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
    for index, (values, categories, *_) in enumerate(columns):
        if categories is not None:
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
    if column.is_declared or len(some) < _FEWEST_SUSPECT_NUMBERS:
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


def read(X: Any, missing: Any, categorical: Any = None) -> tuple[Matrix, Schema]:
    """`categorical` is None when reading for prediction, where the model says what is."""
    sentinel, is_absent = _sentinel(missing)
    listed = (
        [categorical]
        if isinstance(categorical, str | int)
        else ()
        if categorical is None
        else categorical
    )
    if hasattr(X, "tocsr"):
        if len(listed):
            raise ValueError("a sparse matrix cannot have categorical columns")
        table = as_sparse_table(X).with_missing(sentinel, is_absent)
        return table, Schema(table.shape[1], None, sentinel, is_absent)
    if stays_on_device(X) and not len(listed):
        arrays.check_shape(X.shape)
        return without_sentinel("X", X, sentinel), Schema(X.shape[1], None, sentinel, is_absent)
    names, parts = _split(X)
    is_array = isinstance(parts, np.ndarray)
    schema = Schema(parts.shape[1] if is_array else len(parts), names, sentinel, is_absent)
    if names and len(set(names)) < len(names):
        raise ValueError(
            f"X has two columns called {collections.Counter(names).most_common(1)[0][0]!r}"
        )
    declared = {schema.place_of(column, "categorical") for column in listed}
    if is_array and parts.dtype.kind in "biuf" and not declared:
        return without_sentinel("X", parts, sentinel), schema

    labels = [f"column {names[at] if names else at!r} of X" for at in range(schema.n_features)]
    columns = []
    for index, (label, part) in enumerate(zip(labels, parts.T if is_array else parts, strict=True)):
        convert = from_array if isinstance(part, np.ndarray) else from_series
        columns.append(convert(label, part, sentinel, index in declared))
        if categorical is not None:
            _refuse_numbers_as_text(label, columns[-1])
    matrix, narrow = _joined(columns, labels)
    return matrix, schema._replace(
        categories={
            at: own.categories for at, own in enumerate(columns) if own.categories is not None
        },
        times={at: own.time for at, own in enumerate(columns) if own.time},
        narrow=narrow,
    )


def read_like(X: Any, target: Schema) -> Matrix:
    matrix, own = read(X, ABSENT if target.absent_is_missing else target.missing)
    return conform(matrix, own, target)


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
