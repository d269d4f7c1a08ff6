"""Putting a table into the terms of the training table: its order, codes and precision."""

import numpy as np
from jaxtyping import Float, Real

from jaxboost.data.arrays import as_floats
from jaxboost.data.categories import UNSEEN, as_category, codes_of
from jaxboost.data.schema import Matrix, Schema, check_kind, order_of
from jaxboost.data.sentinels import without_sentinel
from jaxboost.data.sparse import SparseTable

FloatColumn = Float[np.ndarray, " rows"]


def _looked_up(codes: FloatColumn, table: Real[np.ndarray, " codes"]) -> FloatColumn:
    return np.append(table.astype(float), np.nan)[np.nan_to_num(codes, nan=-1).astype(int)]


def _at_top_of_rounding(values: FloatColumn) -> FloatColumn:
    """So that a float32 reaches every float64 threshold that rounds to it: 0.7 must equal 0.7."""
    with np.errstate(over="ignore", invalid="ignore"):
        above = np.nextafter(values.astype(np.float32), np.float32(np.inf)).astype(np.float64)
        top = np.nextafter((values + above) / 2, -np.inf)
    return np.where(np.isfinite(above) & np.isfinite(values), top, values)


def _as_codes(
    column: Real[np.ndarray, " rows"], given: Schema, place: int, target: Schema, index: int
) -> FloatColumn:
    """The target's codes for a column of the given table's codes, or of plain numbers."""
    values, dtype = given.values_of(place), given.type_of(place).dtype
    if values is None:
        dtype = "float32" if place in given.narrow else column.dtype.name
        distinct, column = np.unique(column, return_inverse=True)
        values = tuple(map(as_category, distinct[~np.isnan(distinct)].tolist()))
    known = target.values_of(index) or ()
    known_dtype = target.type_of(index).dtype
    codes = np.array(codes_of(target.name(index), values, dtype, known, known_dtype))
    return _looked_up(column, np.where(codes == UNSEEN, np.nan, codes))


def _conformed_column(
    column: Real[np.ndarray, " rows"], given: Schema, place: int, target: Schema, index: int
) -> Real[np.ndarray, " rows"] | float:
    if np.isnan(column).all() or target.values_of(index) == ():
        return np.nan
    check_kind(given, place, target, index)
    if target.values_of(index) is not None:
        return _as_codes(column, given, place, target, index)
    if (values := given.values_of(place)) is not None:
        column = _looked_up(column, np.array(values))
    if index in target.narrow:
        with np.errstate(over="ignore"):
            return column.astype(np.float32)
    return _at_top_of_rounding(column) if place in given.narrow else column


def _with_sentinel(X: Matrix, given: Schema, target: Schema) -> Matrix:
    """A table that names no missing value of its own takes the target's."""
    if not np.isnan(given.missing) or given.absent_is_missing:
        return X
    if isinstance(X, SparseTable):
        return X.with_missing(target.missing, target.absent_is_missing)
    cleaned = without_sentinel("X", X, target.missing)
    if cleaned is X:
        return X
    for place in given.times:
        cleaned[:, place] = X[:, place]
    for place, values in given.coded.items():
        codes = np.where([value == target.missing for value in values], np.nan, range(len(values)))
        cleaned[:, place] = _looked_up(X[:, place], codes)
    return cleaned


def _have_same_terms(first: Schema, second: Schema) -> bool:
    fields = ("categories", "levels", "times", "narrow")
    return all(getattr(first, field) == getattr(second, field) for field in fields)


def conform(X: Matrix, given: Schema, target: Schema, is_training: bool = False) -> Matrix:
    """The matrix with the target's columns and categories. Unknown categories are missing.

    If it `is_training`, it is a part of the table that the target describes.
    """
    given = given._replace(narrow=()) if is_training else given
    order = order_of(given, target)
    X = _with_sentinel(X, given, target)
    if target.needs_integers and X.dtype.kind == "f":
        raise TypeError(
            "training had integers beyond 2**53 that floats cannot tell apart, so X must hold only "
            "integers, with none missing; or subtract a constant from them, and train again"
        )
    if order is None and _have_same_terms(given, target):
        return X
    if isinstance(X, SparseTable):
        if not (target.coded or target.times):
            return X.rounded_to_float32(target.narrow)
        X = X.to_dense()

    places = order or range(target.n_features)
    special = {*given.coded, *given.times, *given.narrow}
    indices = {*target.coded, *target.times, *target.narrow}
    indices.update(index for index, place in enumerate(places) if place in special)
    table = np.asarray(X)
    if not indices:
        return table[:, places]
    conformed = table[:, places]
    # Codes are found from the table itself, whose 64-bit ids floats could not hold.
    conformed[:, list(target.coded)] = 0
    conformed = as_floats("X", conformed)
    conformed = conformed.astype(np.float32) if conformed.dtype == np.float16 else conformed
    for index in indices:
        place = places[index]
        conformed[:, index] = _conformed_column(table[:, place], given, place, target, index)
    return conformed
