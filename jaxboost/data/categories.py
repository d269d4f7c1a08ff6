"""Matching one column's categories to another's, by value.

A category's code is its place in the column's tuple of categories. The same category may come
back in another type (1 as 1.0 or "1", 0.1 as a float32), and must not then pass for a new one.
"""

import collections
import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Category = str | float

UNSEEN = -1  # the code of a category that training did not have
TEXT = "text"
MIXED = "mixed"
OBJECTS = "objects"
MAX_DECLARED = 1 << 17

_FLOATS = ("float16", "float32", "float64")  # the coarsest first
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
    """Normalise a value: text loses its outer spaces, and a whole number becomes an `int`."""
    if isinstance(value, str):
        return str(value).strip()
    return int(value) if abs(value) < np.inf and value == int(value) else float(value)


def is_text(categories: Sequence[Category]) -> bool:
    """Return whether a column's categories are text. They are all text or all numbers."""
    return len(categories) > 0 and isinstance(categories[0], str)


def _coarsest_float(*dtypes: str) -> str | None:
    return next((dtype for dtype in _FLOATS if dtype in dtypes), None)


def _rounded(numbers: Sequence[Category], dtype: str) -> list[float]:
    with np.errstate(over="ignore"):
        return list(np.array(numbers, np.float64).astype(dtype).tolist())


def _codes_by_rounded_value(categories: Sequence[Category], dtype: str) -> dict[float, list[int]]:
    """Group the codes of some numbers by what the numbers round to in that type."""
    codes = collections.defaultdict(list)
    for code, rounded in enumerate(_rounded(categories, dtype)):
        codes[rounded].append(code)
    return codes


def _match_numbers(
    name: str, numbers: Sequence[Category], trained: Sequence[Category], precision: str | None
) -> list[int]:
    """Return the codes of the trained categories that equal these numbers but for rounding.

    `precision` is the coarser of the two columns' types, if either held floats.
    """
    codes_in_precision = _codes_by_rounded_value(trained, precision) if precision else {}
    codes_in_float32 = _codes_by_rounded_value(trained, "float32")
    in_precision = _rounded(numbers, precision or "float64")
    in_float32 = _rounded(numbers, "float32")
    codes = []
    for number, rounded, narrow in zip(numbers, in_precision, in_float32, strict=True):
        matches = codes_in_precision.get(rounded, [])
        if not matches and isinstance(number, float):
            # A fraction that was float32 shows it even after it has been widened.
            candidates = codes_in_float32.get(narrow, [])
            matches = [code for code in candidates if narrow in (number, trained[code])]
        if len(matches) > 1:
            raise ValueError(
                f"column {name!r} holds {number}, which as a float could be the category "
                f"{trained[matches[0]]} or {trained[matches[1]]}; pass it in the type that "
                "training had, and list it in categorical= if you make a Dataset"
            )
        codes.append(matches[0] if matches else UNSEEN)
    return codes


def _other_spellings(category: Category) -> list[Category]:
    """List what a category could become in another type: 1, "1" and "1.0"; "a" and b"a"."""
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
    """Return the code of a category that training spelt differently, or UNSEEN if it had none.

    In a mixed column a number and its text are one category. Elsewhere that is a slip, and refused.
    """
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
    categories: Sequence[Category],
    dtype: str,
    trained: Sequence[Category],
    trained_dtype: str,
) -> list[int]:
    """Return each category's place among those of training, or UNSEEN.

    The two types are as in `CategoryType.dtype`, and `name` is the column's, for errors.
    """
    code_of = {category: code for code, category in enumerate(trained)}
    codes = [code_of.get(category, UNSEEN) for category in categories]
    if is_text(categories) or is_text(trained):
        is_mixed = MIXED in (dtype, trained_dtype)
        return [
            _match_spelling(name, category, code_of, is_mixed) if code == UNSEEN else code
            for category, code in zip(categories, codes, strict=True)
        ]

    precision = _coarsest_float(dtype, trained_dtype)
    exact_below = 2 ** (np.finfo(precision).nmant + 1) if precision else np.inf
    # A rounded number may equal one category though it came from another.
    was_rounded = dtype == precision and trained_dtype != precision
    doubtful = [
        place
        for place, number in enumerate(categories)
        if (was_rounded or codes[place] == UNSEEN)
        and not (isinstance(number, int) and abs(number) < exact_below)
    ]
    if doubtful:
        numbers = [categories[place] for place in doubtful]
        matches = _match_numbers(name, numbers, trained, precision)
        for place, code in zip(doubtful, matches, strict=True):
            codes[place] = code
    return codes


def joined_type(first: CategoryType, second: CategoryType) -> CategoryType:
    """Return the type of a column that has parts of both types."""
    is_coded = first.is_coded or second.is_coded
    if first.dtype != second.dtype:
        if MIXED in (first.dtype, second.dtype):
            return CategoryType(dtype=MIXED, is_coded=is_coded)
        dtype = _coarsest_float(first.dtype, second.dtype) or OBJECTS
        return CategoryType(dtype=dtype, is_coded=is_coded)
    if first.declared is None or second.declared is None:
        return CategoryType(dtype=first.dtype, is_coded=is_coded)
    declared = tuple(dict.fromkeys(first.declared + second.declared))
    return CategoryType(
        dtype=first.dtype,
        is_coded=is_coded,
        declared=declared if len(declared) <= MAX_DECLARED else None,
    )
