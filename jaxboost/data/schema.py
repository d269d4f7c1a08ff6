"""What a table's columns mean."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Real

from jaxboost.data.categories import (
    MIXED,
    UNSEEN,
    Category,
    CategoryType,
    codes_of,
    is_text,
    joined_type,
)
from jaxboost.data.sentinels import spellings
from jaxboost.data.sparse import SparseTable

Matrix = Real[np.ndarray, "rows features"] | SparseTable

# What a column of times holds. Files of format 2 have DATES, and do not say which.
NAIVE_DATES, ZONED_DATES = "dates without a time zone", "dates with a time zone"
DATES, DURATIONS = "dates", "durations"

# How a table was held. UNTYPED is a frame with a column of decimals or of Python objects.
CONTAINERS = DENSE, MASKED, SPARSE, UNTYPED = "dense", "masked", "sparse", "untyped"


class Schema(NamedTuple):
    """It goes with a matrix of numbers, in which NaN is missing.

    A column in `categories` or `levels` holds places in its tuple. Trees split the first kind into
    sets, and the second, which is ordered, as they do numbers.
    """

    n_features: int
    names: tuple[str, ...] | None = None
    missing: float = np.nan  # a value of the user's that has become NaN
    absent_is_missing: bool = False  # in a sparse matrix
    categories: Mapping[int, tuple[Category, ...]] = {}
    times: Mapping[int, str] = {}  # columns of dates or durations, which hold seconds
    narrow: tuple[int, ...] = ()  # columns that were float32, if others were not
    levels: Mapping[int, tuple[Category, ...]] = {}
    category_types: Mapping[int, CategoryType] = {}  # of the columns in `categories` and `levels`
    container: str = DENSE
    incomplete: tuple[int, ...] = ()  # the columns of a sparse matrix that store a missing value
    needs_integers: bool = False  # whether floats would have merged some of its 64-bit integers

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

    @property
    def coded(self) -> dict[int, tuple[Category, ...]]:
        """What the codes stand for in each column that holds codes, ordered or not."""
        return {**self.categories, **self.levels}

    def values_of(self, index: int) -> tuple[Category, ...] | None:
        """What a column's codes stand for, if it holds codes."""
        return self.categories.get(index, self.levels.get(index))

    def type_of(self, index: int) -> CategoryType:
        return self.category_types.get(index, CategoryType())

    def kind_of(self, index: int) -> str:
        return "text" if is_text(self.values_of(index) or ()) else self.times.get(index, "numbers")


def order_of(given: Schema, target: Schema) -> list[int] | None:
    """Where the target's columns are, if not in the same places. Names count if both have them."""
    names, expected = given.names, target.names
    if names is None or expected is None or names == expected:
        if given.n_features != target.n_features:
            raise ValueError(
                f"X has {given.n_features} features, but the training data had {target.n_features}"
            )
        return None
    if sorted(names) != sorted(expected):
        absent, unknown = sorted(set(expected) - set(names)), sorted(set(names) - set(expected))
        raise ValueError(
            f"X's columns differ from training: missing {absent}, unexpected {unknown}"
        )
    place = {name: index for index, name in enumerate(names)}
    return [place[name] for name in expected]


def check_kind(given: Schema, place: int, target: Schema, index: int) -> None:
    """Refuse a column that holds another kind of thing than it did in training."""
    kind, expected = given.kind_of(place), target.kind_of(index)
    if kind == expected or (expected == DATES and kind in (NAIVE_DATES, ZONED_DATES)):
        return
    is_mixed = MIXED in (given.type_of(place).dtype, target.type_of(index).dtype)
    if is_mixed and target.values_of(index) is not None and place not in given.times:
        return
    advice = ""
    if {kind, expected} == {NAIVE_DATES, ZONED_DATES}:
        advice = "; say which moments they are, with tz_localize or tz_convert"
    raise TypeError(
        f"column {target.name(index)!r} holds {kind}, but held {expected} in training{advice}"
    )


def _new_categories(known: Schema, index: int, given: Schema, place: int) -> tuple[Category, ...]:
    """Those of a given column that the known one lacks."""
    old, values = known.values_of(index) or (), given.values_of(place) or ()
    if not (old and values):
        return values
    check_kind(given, place, known, index)
    dtypes = given.type_of(place).dtype, known.type_of(index).dtype
    codes = codes_of(known.name(index), values, dtypes[0], old, dtypes[1])
    new = tuple(value for value, code in zip(values, codes, strict=True) if code == UNSEEN)
    if is_text(new) and not is_text(old):
        raise TypeError(f"column {known.name(index)!r} holds text, but held numbers in training")
    return tuple(map(str, new)) if is_text(old) else new


def with_new_categories(known: Schema, given: Schema) -> Schema:
    """The known schema, in which the other's new categories follow the old."""
    places = order_of(given, known) or range(known.n_features)
    categories, category_types = dict(known.categories), dict(known.category_types)
    for index, old in known.coded.items():
        place = places[index]
        new = _new_categories(known, index, given, place)
        if index in categories:
            categories[index] = old + new
        elif new:
            raise ValueError(
                f"column {known.name(index)!r} is ordered, and init_model has no place in its "
                f"order for {new[0]!r}"
            )
        if place in given.category_types:
            new_type = given.category_types[place]
            category_types[index] = joined_type(category_types.get(index, new_type), new_type)
    if np.isnan(known.missing):
        missing = given.missing
    elif np.isnan(given.missing) or given.missing in spellings(known.missing):
        missing = known.missing
    else:
        raise ValueError(f"missing is {given.missing}, but init_model had {known.missing}")
    return known._replace(
        categories=categories,
        category_types=category_types,
        names=known.names or given.names,
        missing=missing,
        absent_is_missing=known.absent_is_missing or given.absent_is_missing,
        container=given.container,
        incomplete=given.incomplete,
        needs_integers=known.needs_integers or given.needs_integers,
    )
