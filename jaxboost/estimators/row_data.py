"""Extras and offsets, in forms that scikit-learn can split into folds."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike

# These two have no narrower type, as the libraries of frames are optional.
Table = Any  # an array, a sparse matrix, a frame, or a list of rows
Extras = Any  # a dict of arrays, a frame or a structured array

Column = str | int  # a name in a frame, or a place in an array
ExtraColumns = Sequence[str] | Mapping[str, Column]


class RowData(NamedTuple):
    """The features of some rows, with their extras and offsets."""

    X: Table
    extras: Extras | None
    base_margin: ArrayLike | None


def _as_frame(table: Table) -> nw.DataFrame[Any] | None:
    frame = nw.from_native(table, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def _as_mapping(extras: Extras | None) -> Mapping[str, ArrayLike] | None:
    """Turn a frame or structured array of extras into a dict.

    Those forms are accepted because scikit-learn can split their rows into folds, unlike a dict's.
    """
    if isinstance(extras, np.ndarray) and extras.dtype.names:
        return {name: extras[name] for name in extras.dtype.names}
    frame = None if extras is None else _as_frame(extras)
    if frame is None:
        return extras
    return {column.name: column.to_numpy() for column in frame.iter_columns()}


class RowColumns(NamedTuple):
    """The columns of X that are not features."""

    extras: Mapping[str, Column]
    base_margin: Sequence[Column]  # one for each output, or none

    def places(self, names: Sequence[Hashable]) -> dict[Column, int]:
        """Find the position of each among columns with these names."""
        places = {}
        for column in (*self.extras.values(), *self.base_margin):
            if column in names:
                places[column] = names.index(column)
            elif column in range(len(names)):
                places[column] = int(column)
            else:
                raise ValueError(f"X has no column {column!r} for an extra or the base_margin")
        return places

    def places_of_features(self, names: Sequence[Hashable]) -> list[int]:
        """List the positions of all the other columns."""
        taken = self.places(names).values()
        return [place for place in range(len(names)) if place not in taken]


def row_columns(
    extra_columns: ExtraColumns | None, base_margin_column: Column | Sequence[Column] | None
) -> RowColumns:
    """Read the estimators' two parameters of these names."""
    if not isinstance(extra_columns, Mapping):
        listed = [extra_columns] if isinstance(extra_columns, str) else extra_columns or []
        extra_columns = {name: name for name in listed}
    if not all(isinstance(name, str) for name in extra_columns):
        raise TypeError("extra_columns must give each extra a name, as in {'exposure': 0}")
    offsets = [] if base_margin_column is None else np.ravel(base_margin_column).tolist()
    return RowColumns(extra_columns, offsets)


def _taken_out(X: Table, columns: RowColumns) -> tuple[Table, dict[Column, np.ndarray]]:
    """Split X into its features and the values of its other columns."""
    if isinstance(X, list | tuple):
        X = np.array(X, object)
    if isinstance(X, np.ndarray):
        numbers = range(X.shape[1])
        values = {column: X[:, place] for column, place in columns.places(numbers).items()}
        return X[:, columns.places_of_features(numbers)], values
    frame = _as_frame(X)
    if frame is None:
        raise TypeError(
            "extra_columns and base_margin_column need X to be a frame or a dense array, not a "
            f"{type(X).__name__}"
        )
    series = list(frame.iter_columns())
    places = columns.places(frame.columns)
    values = {column: series[place].to_numpy() for column, place in places.items()}
    return frame[:, columns.places_of_features(frame.columns)].to_native(), values


def separated(rows: RowData, columns: RowColumns) -> RowData:
    """Move the columns of X that hold extras or the offset out of the features."""
    extras = _as_mapping(rows.extras)
    if not columns.extras and not columns.base_margin:
        return rows._replace(extras=extras)
    if repeated := set(columns.extras) & set(extras or ()):
        raise ValueError(f"{min(repeated)!r} is both in extras and in extra_columns")
    if columns.base_margin and rows.base_margin is not None:
        raise ValueError("there is a base_margin_column, so there can be no base_margin too")
    features, values = _taken_out(rows.X, columns)
    extras = {**(extras or {}), **{name: values[column] for name, column in columns.extras.items()}}
    base_margin = rows.base_margin
    if columns.base_margin:
        base_margin = np.ma.column_stack([values[column] for column in columns.base_margin])
    return RowData(features, extras or None, base_margin)
