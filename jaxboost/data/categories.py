"""Matching one column's categories to another's, by value."""

import collections
import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Category = str | float

UNSEEN = -1
TEXT, MIXED, OBJECTS = "text", "mixed", "objects"
MOST_DECLARED = 1 << 17

_FLOATS = ("float16", "float32", "float64")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,30})(\.0+)?")


class CategoryType(NamedTuple):
    """How a user's table held a column of categories.

    Attributes:
        dtype: The name of a NumPy type of numbers; or TEXT, MIXED for numbers among other things,
            or OBJECTS. Whatever is not all numbers has become text.
        is_coded: Whether the column had a categorical type.
        declared: That type's own categories, used or not, if they are few enough and XGBoost can
            read them. They are kept for the export.
    """

    dtype: str = OBJECTS
    is_coded: bool = False
    declared: tuple[Category, ...] | None = None


def as_category(value: str | float) -> Category:
    """Text without its outer spaces, or a number that is an `int` if it is whole."""
    if isinstance(value, str):
        return str(value).strip()
    return int(value) if abs(value) < np.inf and value == int(value) else float(value)


def is_text(categories: Sequence[Category]) -> bool:
    return len(categories) > 0 and isinstance(categories[0], str)


def _coarsest_float(*dtypes: str) -> str | None:
    return next((dtype for dtype in _FLOATS if dtype in dtypes), None)


def _rounded(numbers: Sequence[Category], dtype: str) -> list[float]:
    with np.errstate(over="ignore"):
        return list(np.array(numbers, np.float64).astype(dtype).tolist())


def _codes_by_rounding(known: Sequence[Category], dtype: str) -> dict[float, list[int]]:
    codes = collections.defaultdict(list)
    for code, rounded in enumerate(_rounded(known, dtype)):
        codes[rounded].append(code)
    return codes


def _match_numbers(
    name: str, given: Sequence[Category], known: Sequence[Category], precision: str | None
) -> list[int]:
    """Compare in the coarser of the two columns' precisions, if either held floats."""
    by_precision = _codes_by_rounding(known, precision) if precision else {}
    by_float32 = _codes_by_rounding(known, "float32")
    keys = zip(_rounded(given, precision or "float64"), _rounded(given, "float32"), strict=True)
    codes = []
    for number, (key, narrow) in zip(given, keys, strict=True):
        matches = by_precision.get(key, [])
        if not matches and isinstance(number, float):
            # A fraction that was float32 shows it even after it has been widened.
            alike = by_float32.get(narrow, [])
            matches = [code for code in alike if narrow in (number, known[code])]
        if len(matches) > 1:
            raise ValueError(
                f"column {name!r} holds {number}, which as a float could be the category "
                f"{known[matches[0]]} or {known[matches[1]]}; pass it in the type that training "
                "had, and list it in categorical= if you make a Dataset"
            )
        codes.append(matches[0] if matches else UNSEEN)
    return codes


def _other_spellings(category: Category) -> list[Category]:
    """What it would be, had it passed through another type: 1, "1" and "1.0"; "a" and b"a"."""
    text = str(category)
    if text.startswith("b'") and text.endswith("'"):
        text = text[2:-1]
    texts = [text]
    numbers: list[Category] = []
    if whole := _WHOLE_NUMBER.fullmatch(text):
        texts += [whole[1], f"{whole[1]}.0"]
        numbers.append(int(whole[1]))
    else:
        with contextlib.suppress(ValueError):
            numbers.append(float(text))
    if category in (0, 1):
        texts.append(str(bool(category)))
    return [*texts, *numbers, *(f"b'{text}'" for text in texts)]


def _match_spelling(
    name: str, category: Category, code_of: dict[Category, int], is_mixed: bool
) -> int:
    """In a mixed column a number and its text are one category. Elsewhere that is a slip."""
    for spelling in _other_spellings(category):
        if spelling not in code_of:
            continue
        if is_mixed:
            return code_of[spelling]
        raise TypeError(
            f"column {name!r} holds {category!r} where training had {spelling!r}; convert it to "
            "the type that training had, and in the same way"
        )
    return UNSEEN


def codes_of(
    name: str,
    given: Sequence[Category],
    given_dtype: str,
    known: Sequence[Category],
    known_dtype: str,
) -> list[int]:
    """Each given category's place among the known ones, or UNSEEN."""
    code_of = {category: code for code, category in enumerate(known)}
    codes = [code_of.get(category, UNSEEN) for category in given]
    if is_text(given) or is_text(known):
        is_mixed = MIXED in (given_dtype, known_dtype)
        return [
            _match_spelling(name, category, code_of, is_mixed) if code == UNSEEN else code
            for category, code in zip(given, codes, strict=True)
        ]

    precision = _coarsest_float(given_dtype, known_dtype)
    exact_below = 2 ** (np.finfo(precision).nmant + 1) if precision else np.inf
    # A rounded number may equal one category though it came from another.
    was_rounded = given_dtype == precision != known_dtype
    doubtful = [
        place
        for place, number in enumerate(given)
        if (was_rounded or codes[place] == UNSEEN)
        and not (isinstance(number, int) and abs(number) < exact_below)
    ]
    if doubtful:
        matches = _match_numbers(name, [given[place] for place in doubtful], known, precision)
        for place, code in zip(doubtful, matches, strict=True):
            codes[place] = code
    return codes


def joined_type(first: CategoryType, second: CategoryType) -> CategoryType:
    """The type of a column that has parts of both."""
    dtypes = (first.dtype, second.dtype)
    is_coded = first.is_coded or second.is_coded
    if first.dtype != second.dtype:
        dtype = MIXED if MIXED in dtypes else _coarsest_float(*dtypes) or OBJECTS
        return CategoryType(dtype, is_coded)
    if first.declared is None or second.declared is None:
        return CategoryType(first.dtype, is_coded)
    declared = tuple(dict.fromkeys(first.declared + second.declared))
    return CategoryType(first.dtype, is_coded, declared if len(declared) <= MOST_DECLARED else None)
