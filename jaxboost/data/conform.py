"""Putting a table into the terms of the training table: its order, codes and precision.

Throughout, `schema` describes the table at hand and `target` the training table. A column is at
`place` in the first, and at `index` in the second.
"""

import numpy as np
from jaxtyping import Float, Shaped

from jaxboost.data.arrays import as_floats
from jaxboost.data.categories import UNSEEN, as_category, codes_of
from jaxboost.data.schema import Matrix, Schema, check_kind, order_of
from jaxboost.data.sentinels import without_sentinel
from jaxboost.data.sparse import SparseTable

NumberColumn = Shaped[np.ndarray, " rows"]
FloatColumn = Float[np.ndarray, " rows"]


def _look_up(codes: NumberColumn, table: Shaped[np.ndarray, " codes"]) -> FloatColumn:
    """Return `table[codes]`, with NaN where the code is NaN."""
    return np.append(table.astype(float), np.nan)[np.nan_to_num(codes, nan=-1).astype(int)]


def _at_top_of_rounding(values: FloatColumn) -> FloatColumn:
    """Replace values that were float32 with the greatest float64 that rounds to each.

    A value then reaches every float64 threshold that rounds to it: float32(0.7) must equal 0.7.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        above = np.nextafter(values.astype(np.float32), np.float32(np.inf)).astype(np.float64)
        top = np.nextafter((values + above) / 2, -np.inf)
    return np.where(np.isfinite(above) & np.isfinite(values), top, values)


def _as_target_codes(
    column: NumberColumn, schema: Schema, place: int, target: Schema, index: int
) -> FloatColumn:
    """Translate a column of codes, or of plain numbers, into the target's codes."""
    categories = schema.values_of(place)
    dtype = schema.type_of(place).dtype
    if categories is None:
        dtype = "float32" if place in schema.narrow else column.dtype.name
        distinct, column = np.unique(column, return_inverse=True)
        categories = tuple(map(as_category, distinct[~np.isnan(distinct)].tolist()))
    trained = target.values_of(index) or ()
    trained_dtype = target.type_of(index).dtype
    codes = np.array(codes_of(target.name(index), categories, dtype, trained, trained_dtype))
    return _look_up(column, np.where(codes == UNSEEN, np.nan, codes))


def _conform_column(
    column: NumberColumn, schema: Schema, place: int, target: Schema, index: int
) -> NumberColumn | float:
    """Return a column in the target's terms, or NaN if it is blank in either table."""
    if np.isnan(column).all() or target.values_of(index) == ():
        return np.nan
    check_kind(schema, place, target, index)
    if target.values_of(index) is not None:
        return _as_target_codes(column, schema, place, target, index)
    categories = schema.values_of(place)
    if categories is not None:  # numbers that are categories here, and were not in training
        column = _look_up(column, np.array(categories))
    if index in target.narrow:
        with np.errstate(over="ignore"):
            return column.astype(np.float32)
    return _at_top_of_rounding(column) if place in schema.narrow else column


def _apply_target_sentinel(X: Matrix, schema: Schema, target: Schema) -> Matrix:
    """Turn the target's value for missing into NaN, unless the table names one of its own."""
    if not np.isnan(schema.missing) or schema.absent_is_missing:
        return X
    if isinstance(X, SparseTable):
        return X.with_missing(target.missing, target.absent_is_missing)
    cleaned = without_sentinel("X", X, target.missing)
    if cleaned is X:
        return X
    # Seconds and codes can equal the sentinel only by chance. A code's category can really be it.
    for place in schema.times:
        cleaned[:, place] = X[:, place]
    for place, categories in schema.coded.items():
        is_sentinel = [category == target.missing for category in categories]
        codes = np.where(is_sentinel, np.nan, range(len(categories)))
        cleaned[:, place] = _look_up(X[:, place], codes)
    return cleaned


def _have_same_terms(first: Schema, second: Schema) -> bool:
    return (
        first.categories == second.categories
        and first.levels == second.levels
        and first.times == second.times
        and first.narrow == second.narrow
    )


def conform(X: Matrix, schema: Schema, target: Schema, is_training: bool = False) -> Matrix:
    """Return the matrix with the target's columns and categories. Unknown categories are missing.

    If nothing has to change, this is X itself. If it `is_training`, X is a part of the table that
    the target describes, so its float32 values are among those on which the cuts were chosen.
    """
    if is_training:
        schema = schema._replace(narrow=())
    order = order_of(schema, target)
    X = _apply_target_sentinel(X, schema, target)
    if target.needs_integers and X.dtype.kind == "f":
        raise TypeError(
            "training had integers beyond 2**53 that floats cannot tell apart, so X must hold only "
            "integers, with none missing; or subtract a constant from them, and train again"
        )
    if order is None and _have_same_terms(schema, target):
        return X
    if isinstance(X, SparseTable):
        if not (target.coded or target.times):
            return X.rounded_to_float32(target.narrow)
        X = X.to_dense()

    # A column needs more than moving if either table holds anything in it but plain numbers.
    places = order or range(target.n_features)
    special_places = {*schema.coded, *schema.times, *schema.narrow}
    to_convert = {*target.coded, *target.times, *target.narrow}
    to_convert.update(index for index, place in enumerate(places) if place in special_places)
    table = np.asarray(X)
    conformed = table[:, places]
    if not to_convert:
        return conformed
    # Codes are found from the table itself, whose 64-bit ids floats could not hold.
    conformed[:, list(target.coded)] = 0
    conformed = as_floats("X", conformed)
    if conformed.dtype == np.float16:
        conformed = conformed.astype(np.float32)
    for index in to_convert:
        place = places[index]
        conformed[:, index] = _conform_column(table[:, place], schema, place, target, index)
    return conformed
