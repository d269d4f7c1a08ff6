"""How XGBoost reads the kind of table that a model was trained on, and when it cannot.

XGBoost has no sentinel, mask or dates; takes absent sparse entries for missing; and knows a
category by its place in a categorical type or else by the number itself.
"""

import collections
import itertools
import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxboost.data.categories import Category, CategoryType, as_category, is_text
from jaxboost.data.schema import MASKED, SPARSE, UNTYPED, Schema
from jaxboost.trees.forest import Forest

JsonObject = dict[str, object]

# A split keeps a bit for every code up to its greatest. This is enough for postal codes.
_MAX_PLAIN_CODES = 1 << 17
# XGBoost refuses these marks, garbles control characters, and spells a MultiIndex in its own way.
_UNUSABLE_NAME = re.compile(r"[\[\]<\x00-\x1f]|^\(.*,.*\)$")
_INTEGER_TYPES = {  # as XGBoost numbers them
    "int8": 9,
    "uint8": 10,
    "int16": 11,
    "uint16": 12,
    "int32": 13,
    "uint32": 14,
    "int64": 15,
    "uint64": 16,
}


class Vocabulary(NamedTuple):
    """What XGBoost's codes stand for in one column."""

    categories: tuple[Category, ...]  # as the user's table has them; none if they are the codes
    dtype: str
    codes: dict[int, list[int]]  # for each of the model's codes, those of XGBoost


def _needs_codes(reason: str) -> ValueError:
    """Return the error for a table that XGBoost can read only after `Model.encode`."""
    return ValueError(f"{reason}; export with by_code=True, and give XGBoost model.encode(X)")


def _plain_vocabulary(name: str, categories: tuple[Category, ...]) -> Vocabulary:
    """Describe a column with no categorical type, whose numbers XGBoost takes for the codes."""
    if is_text(categories):
        raise _needs_codes(f"XGBoost cannot read {name!r}, which has no categorical type")
    if not all(isinstance(value, int) and 0 <= value < _MAX_PLAIN_CODES for value in categories):
        raise _needs_codes(
            f"XGBoost takes the numbers in {name!r} for codes, which must be whole and from 0 to "
            f"{_MAX_PLAIN_CODES - 1}"
        )
    codes = {code: [int(value)] for code, value in enumerate(categories)}
    return Vocabulary(categories=(), dtype="int64", codes=codes)


def _vocabulary(schema: Schema, index: int) -> Vocabulary:
    """Describe a column of categories, or refuse it if XGBoost could not match them."""
    name = schema.name(index)
    categories = schema.values_of(index) or ()
    # A file of format 2 does not say how its categories were category_type.
    assumed_type = CategoryType(dtype="int64", is_coded=True, declared=categories)
    category_type = schema.category_types.get(index, assumed_type)
    if not category_type.is_coded:
        return _plain_vocabulary(name, categories)
    if category_type.declared is None or not all(
        value.isascii() if isinstance(value, str) else isinstance(value, int)
        for value in category_type.declared
    ):
        raise _needs_codes(
            f"XGBoost cannot match the categories of {name!r}, which are too many or are not all "
            "integers of one type or ASCII text"
        )
    code_of = {category: code for code, category in enumerate(categories)}
    codes = collections.defaultdict(list)
    for place, value in enumerate(category_type.declared):
        if (code := code_of.get(as_category(value))) is not None:
            codes[code].append(place)
    return Vocabulary(
        categories=category_type.declared, dtype=category_type.dtype, codes=dict(codes)
    )


def vocabularies(schema: Schema) -> dict[int, Vocabulary]:
    """Return the vocabulary of each column that holds categories, ordered or not."""
    return {index: _vocabulary(schema, index) for index in schema.coded}


def _encoded(vocabulary: Vocabulary) -> JsonObject:
    """Write one column's categories as XGBoost does: integers, or text end to end."""
    categories = vocabulary.categories
    if categories and not is_text(categories):
        return {"type": _INTEGER_TYPES[vocabulary.dtype], "values": list(categories)}
    texts = list(map(str, categories))
    ends = list(itertools.accumulate(map(len, texts), initial=0))
    return {"offsets": ends if texts else [], "values": list("".join(texts).encode())}


def encoder(by_column: dict[int, Vocabulary], n_features: int) -> JsonObject:
    """Return the JSON block with which XGBoost matches a frame's categories by value."""
    numeric = Vocabulary(categories=(), dtype="", codes={})
    columns = [by_column.get(index, numeric) for index in range(n_features)]
    sizes = [len(column.categories) for column in columns]
    orders = [
        sorted(range(size), key=column.categories.__getitem__)
        for column, size in zip(columns, sizes, strict=True)
    ]
    return {
        "enc": list(map(_encoded, columns)),
        "feature_segments": list(itertools.accumulate(sizes, initial=0)),
        "sorted_idx": list(itertools.chain.from_iterable(orders)),
    }


def feature_names(schema: Schema) -> list[str]:
    """Return the columns' names, or none if XGBoost cannot use them all and must go by place."""
    names = list(schema.names or ())
    return [] if any(map(_UNUSABLE_NAME.search, names)) else names


def _goes_left(forest: Forest, value: float) -> Bool[np.ndarray, " nodes"]:
    """Return whether XGBoost, which compares in float32, sends a value left at each node."""
    with np.errstate(over="ignore"):
        return ~(np.float32(value) >= forest.threshold.astype(np.float32))


def check_readable(schema: Schema, forest: Forest | None) -> None:
    """Refuse a table whose values XGBoost would take for others. A linear model has no forest."""
    if schema.times:
        name = schema.name(next(iter(schema.times)))
        raise _needs_codes(f"XGBoost cannot read the dates or durations in {name!r}")
    if schema.container == MASKED:
        raise _needs_codes("XGBoost ignores the mask of a masked array")
    if schema.container == UNTYPED:
        raise _needs_codes("XGBoost cannot read a column of decimals or of Python objects")
    if forest is None and schema.levels:
        raise _needs_codes("XGBoost's linear models cannot read ordered categories")
    if np.isnan(schema.missing):
        return
    if forest is None:
        is_misread = schema.missing != 0
    else:
        is_numeric = (forest.left > 0) & ~np.isin(forest.feature, list(schema.coded))
        differs = _goes_left(forest, schema.missing) != forest.missing_left
        is_misread = bool((is_numeric & differs).any())
    if is_misread:
        raise _needs_codes(f"an XGBoost model cannot record that {schema.missing} means missing")


def for_sparse_rows(forest: Forest, schema: Schema) -> Forest:
    """If training had absent entries that were 0, send XGBoost's missing values the way of 0."""
    if schema.container != SPARSE or schema.absent_is_missing or schema.missing == 0:
        return forest
    zero_left = (forest.left > 0) & _goes_left(forest, 0)
    had_missing = np.isin(forest.feature, schema.incomplete) | ~np.isnan(schema.missing)
    clashes = had_missing & (zero_left != forest.missing_left)
    if clashes.any():
        name = schema.name(int(forest.feature[np.argmax(clashes)]))
        raise ValueError(
            f"XGBoost cannot tell the absent entries of {name!r}, which are 0, from its missing "
            "values; export with dense=True, and give XGBoost dense rows"
        )
    return forest._replace(missing_left=zero_left)
