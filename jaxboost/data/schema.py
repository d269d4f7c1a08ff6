"""What a table's columns mean, and putting another table into the same terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Real

from jaxboost.data.sparse import SparseTable

Matrix = Real[np.ndarray, "rows features"] | SparseTable
Category = str | float

_EXACT_INTEGERS = 2**53


class Schema(NamedTuple):
    """It goes with a matrix of numbers, in which NaN is missing."""

    n_features: int
    names: tuple[str, ...] | None = None
    missing: float = np.nan  # a value of the user's that has become NaN
    absent_is_missing: bool = False  # in a sparse matrix
    categories: Mapping[int, tuple[Category, ...]] = {}  # such a column holds places in these
    times: Mapping[int, str] = {}  # columns of "dates" or "durations", which hold seconds
    narrow: tuple[int, ...] = ()  # columns that were float32, if others were not

    def name(self, index: int) -> str:
        return self.names[index] if self.names else f"f{index}"

    def place_of(self, column: Any, listed_in: str) -> int:
        """Of a column that a user gives by name or by number."""
        if isinstance(column, str) and column in (self.names or ()):
            return (self.names or ()).index(column)
        if (
            isinstance(column, int | np.integer)
            and type(column) is not bool
            and 0 <= column < self.n_features
        ):
            return int(column)
        raise ValueError(f"{listed_in} lists {column!r}, which is no column's name or number")


def as_floats(name: str, values: Real[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Numbers that can stand beside NaN."""
    if values.dtype.kind == "f":
        return values
    floats = values.astype(np.float64)
    is_large = values.itemsize == 8 and values.size and np.abs(floats).max() >= _EXACT_INTEGERS
    if is_large and len(np.unique(floats)) < len(np.unique(values)):
        raise ValueError(
            f"{name} holds integers beyond 2**53 that floats cannot tell apart; subtract a constant"
        )
    return floats


def without_sentinel(name: str, values: np.ndarray, missing: float) -> np.ndarray:
    if np.isnan(missing) or not (is_missing := values == missing).any():
        return values
    return values.__array_namespace__().where(is_missing, np.nan, as_floats(name, values))


def order_of(own: Schema, target: Schema) -> list[int] | None:
    """Where the target's columns are, if not in the same places. Names count if both have them."""
    names, expected = own.names, target.names
    if names is None or expected is None or names == expected:
        if own.n_features != target.n_features:
            raise ValueError(
                f"X has {own.n_features} features, but the training data had {target.n_features}"
            )
        return None
    if sorted(names) != sorted(expected):
        absent, unknown = sorted(set(expected) - set(names)), sorted(set(names) - set(expected))
        raise ValueError(
            f"X's columns differ from training: missing {absent}, unexpected {unknown}"
        )
    place = {name: index for index, name in enumerate(names)}
    return [place[name] for name in expected]


def _looked_up(codes: Float[np.ndarray, " rows"], table: Any) -> Float[np.ndarray, " rows"]:
    return np.append(np.array(table, float), np.nan)[np.nan_to_num(codes, nan=-1).astype(int)]


def kind_of(schema: Schema, index: int) -> str:
    if any(isinstance(own, str) for own in schema.categories.get(index, ())[:1]):
        return "text"
    return schema.times.get(index, "numbers")


def _at_top_of_rounding(values: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
    """So that a float32 reaches every float64 threshold that rounds to it: 0.7 must equal 0.7."""
    with np.errstate(over="ignore", invalid="ignore"):
        above = np.nextafter(values.astype(np.float32), np.float32(np.inf)).astype(np.float64)
        top = np.nextafter((values + above) / 2, -np.inf)
    return np.where(np.isfinite(above) & np.isfinite(values), top, values)


def _conformed_column(values: np.ndarray, own: Schema, at: int, target: Schema, index: int) -> Any:
    given, wanted = own.categories.get(at), target.categories.get(index)
    if np.isnan(values).all() or wanted == ():
        return np.nan
    if kind_of(own, at) != kind_of(target, index):
        raise TypeError(
            f"column {target.name(index)!r} holds {kind_of(own, at)}, but held "
            f"{kind_of(target, index)} in training"
        )
    if wanted is not None:
        if given is None:
            distinct, values = np.unique(values, return_inverse=True)
            given = tuple(distinct.tolist())
        code = {category: code for code, category in enumerate(wanted)}
        return _looked_up(values, [code.get(category, np.nan) for category in given])
    values = values if given is None else _looked_up(values, given)
    if index in target.narrow:
        with np.errstate(over="ignore"):
            return values.astype(np.float32)
    return _at_top_of_rounding(values) if at in own.narrow else values


def _with_sentinel(X: Matrix, own: Schema, target: Schema) -> Matrix:
    """A table that names no missing value of its own takes the target's."""
    if not np.isnan(own.missing) or own.absent_is_missing:
        return X
    if isinstance(X, SparseTable):
        return X.with_missing(target.missing, target.absent_is_missing)
    cleaned = without_sentinel("X", X, target.missing)
    if cleaned is not X and own.categories:
        cleaned[:, list(own.categories)] = X[:, list(own.categories)]
    return cleaned


def conform(X: Matrix, own: Schema, target: Schema, is_training: bool = False) -> Matrix:
    """The matrix with the target's columns and categories. Unknown categories are missing.

    If it `is_training`, it is a part of the table that the target describes.
    """
    own = own._replace(narrow=()) if is_training else own
    order, X = order_of(own, target), _with_sentinel(X, own, target)
    if isinstance(X, SparseTable):
        if target.categories or target.times:
            raise TypeError("X is a sparse matrix, but training had categories or dates")
        return X
    places = order or range(target.n_features)
    special = {*own.categories, *own.times, *own.narrow}
    indices = {*target.categories, *target.times, *target.narrow}
    indices.update(index for index, at in enumerate(places if special else ()) if at in special)
    if order is None and (not indices or own[4:] == target[4:]):
        return X
    conformed = np.asarray(X)[:, places]
    conformed = as_floats("X", conformed) if indices else conformed
    conformed = conformed.astype(np.float32) if conformed.dtype == np.float16 else conformed
    for index in indices:
        column = conformed[:, index]
        column[:] = _conformed_column(column, own, places[index], target, index)
    return conformed


def with_new_categories(known: Schema, own: Schema) -> Schema:
    """The known schema, in which the other's new categories follow the old."""
    places = order_of(own, known) or range(known.n_features)
    categories = {
        index: tuple(dict.fromkeys((*old, *own.categories.get(places[index], ()))))
        for index, old in known.categories.items()
    }
    sentinels = {schema.missing for schema in (known, own) if not np.isnan(schema.missing)}
    if len(sentinels) > 1:
        raise ValueError(f"missing is {own.missing}, but init_model had {known.missing}")
    return known._replace(
        categories=categories,
        names=known.names or own.names,
        missing=next(iter(sentinels), np.nan),
        absent_is_missing=known.absent_is_missing or own.absent_is_missing,
    )
