"""What a table's columns mean."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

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

# A table that has been read. Where `on_device.stays_on_device`, a JAX array stands in for NumPy's.
Matrix = Shaped[np.ndarray, "rows columns"] | SparseTable

# What a column of times holds. Files of format 2 have DATES, and do not say which.
NAIVE_DATES = "dates without a time zone"
ZONED_DATES = "dates with a time zone"
DATES = "dates"
DURATIONS = "durations"

# How a table was held, which decides whether XGBoost can read it.
DENSE = "dense"
MASKED = "masked"
SPARSE = "sparse"
UNTYPED = "untyped"  # a frame with a column of decimals or of Python objects
CONTAINERS = (DENSE, MASKED, SPARSE, UNTYPED)


class Schema(NamedTuple):
    """What the columns of a `Matrix` mean. The matrix holds only numbers, and NaN for missing.

    Attributes:
        n_features: The number of columns.
        names: Their names, if the table had any.
        missing: A value of the user's that has become NaN.
        absent_is_missing: Whether a sparse matrix's absent entries are missing, and not 0.
        categories: For each unordered categorical column, the categories that its codes index.
            Trees split these into sets.
        times: For each column of dates or durations, which of those it is. It holds seconds.
        narrow: The columns that were float32, if others were not.
        levels: As `categories`, for ordered columns. Trees split these as they do numbers.
        category_types: How the user held each column in `categories` and `levels`.
        container: One of CONTAINERS.
        incomplete: The columns of a sparse matrix that store a missing value.
        needs_integers: Whether floats would have merged some of its 64-bit integers.
    """

    n_features: int
    names: tuple[str, ...] | None = None
    missing: float = np.nan
    absent_is_missing: bool = False
    categories: Mapping[int, tuple[Category, ...]] = {}
    times: Mapping[int, str] = {}
    narrow: tuple[int, ...] = ()
    levels: Mapping[int, tuple[Category, ...]] = {}
    category_types: Mapping[int, CategoryType] = {}
    container: str = DENSE
    incomplete: tuple[int, ...] = ()
    needs_integers: bool = False

    def name(self, index: int) -> str:
        """Return a column's name, which is f0, f1 and so on if it has none."""
        return self.names[index] if self.names else f"f{index}"

    def place_of(self, column: object, listed_in: str) -> int:
        """Return the index of a column that a user gives by name or number, in some parameter."""
        if isinstance(column, str) and self.names and column in self.names:
            return self.names.index(column)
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
        """Return what a column's codes stand for, or None if it holds no codes."""
        return self.categories.get(index, self.levels.get(index))

    def type_of(self, index: int) -> CategoryType:
        """Return how the user held a column of categories."""
        return self.category_types.get(index, CategoryType())

    def kind_of(self, index: int) -> str:
        """Return what a column holds, in the words of an error: text, numbers or some times."""
        return "text" if is_text(self.values_of(index) or ()) else self.times.get(index, "numbers")


def order_of(schema: Schema, target: Schema) -> list[int] | None:
    """Return where each of the target's columns is in a table, or None if in the same place.

    Columns are matched by name if both have names.
    """
    names = schema.names
    expected = target.names
    if names is None or expected is None or names == expected:
        if schema.n_features != target.n_features:
            raise ValueError(
                f"X has {schema.n_features} features, but the training data had {target.n_features}"
            )
        return None
    if sorted(names) != sorted(expected):
        absent = sorted(set(expected) - set(names))
        unknown = sorted(set(names) - set(expected))
        raise ValueError(
            f"X's columns differ from training: missing {absent}, unexpected {unknown}"
        )
    place = {name: index for index, name in enumerate(names)}
    return [place[name] for name in expected]


def check_kind(schema: Schema, place: int, target: Schema, index: int) -> None:
    """Refuse a column that holds another kind of thing than it did in training."""
    kind = schema.kind_of(place)
    expected = target.kind_of(index)
    if kind == expected or (expected == DATES and kind in (NAIVE_DATES, ZONED_DATES)):
        return
    is_mixed = MIXED in (schema.type_of(place).dtype, target.type_of(index).dtype)
    if is_mixed and target.values_of(index) is not None and place not in schema.times:
        return
    advice = ""
    if {kind, expected} == {NAIVE_DATES, ZONED_DATES}:
        advice = "; say which moments they are, with tz_localize or tz_convert"
    raise TypeError(
        f"column {target.name(index)!r} holds {kind}, but held {expected} in training{advice}"
    )


def _new_categories(
    trained: Schema, index: int, schema: Schema, place: int
) -> tuple[Category, ...]:
    """Return the categories of column `place` that the trained column `index` lacks."""
    old = trained.values_of(index) or ()
    categories = schema.values_of(place) or ()
    if not (old and categories):
        return categories
    check_kind(schema, place, trained, index)
    name = trained.name(index)
    codes = codes_of(
        name, categories, schema.type_of(place).dtype, old, trained.type_of(index).dtype
    )
    new = tuple(value for value, code in zip(categories, codes, strict=True) if code == UNSEEN)
    if is_text(new) and not is_text(old):
        raise TypeError(f"column {name!r} holds text, but held numbers in training")
    return tuple(map(str, new)) if is_text(old) else new


def with_new_categories(trained: Schema, schema: Schema) -> Schema:
    """Extend a model's schema for more training on a table that has another.

    New categories follow the old, so that the codes in the model's trees keep their meaning.
    """
    places = order_of(schema, trained) or range(trained.n_features)
    categories = dict(trained.categories)
    category_types = dict(trained.category_types)
    for index, old in trained.coded.items():
        place = places[index]
        new = _new_categories(trained, index, schema, place)
        if index in categories:
            categories[index] = old + new
        elif new:
            raise ValueError(
                f"column {trained.name(index)!r} is ordered, and init_model has no place in its "
                f"order for {new[0]!r}"
            )
        if place in schema.category_types:
            new_type = schema.category_types[place]
            category_types[index] = joined_type(category_types.get(index, new_type), new_type)
    if np.isnan(trained.missing):
        missing = schema.missing
    elif np.isnan(schema.missing) or schema.missing in spellings(trained.missing):
        missing = trained.missing
    else:
        raise ValueError(f"missing is {schema.missing}, but init_model had {trained.missing}")
    return trained._replace(
        categories=categories,
        category_types=category_types,
        names=trained.names or schema.names,
        missing=missing,
        absent_is_missing=trained.absent_is_missing or schema.absent_is_missing,
        container=schema.container,
        incomplete=schema.incomplete,
        needs_integers=trained.needs_integers or schema.needs_integers,
    )
