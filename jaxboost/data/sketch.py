"""Mergeable summaries of columns, for tables that are never in one place at once.

Each part of the table is summarised, the summaries are combined, and cuts are chosen from the
result. Merging and then thinning is the scheme of the weighted quantile sketch (Chen and Guestrin
2016, section 3.3), here with plain buckets in place of bounds on ranks.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float, Real, Shaped

from jaxboost.data.categories import UNSEEN, Category, codes_of, joined_type
from jaxboost.data.cuts import (
    Cuts,
    SubFeature,
    is_infinite_in_float32,
    split_into_subfeatures,
    working_dtype,
)
from jaxboost.data.midpoints import pack_midway
from jaxboost.data.quantiles import ChooseCuts, Weights, categorical_features, column_cuts
from jaxboost.data.schema import DENSE, Schema, order_of
from jaxboost.data.shares import fair_cuts, share_of_a_bin

VALUES_PER_BIN = 32  # a sketch keeps so many buckets for each bin that is wanted

# From the weights of distinct values and a number of buckets, to the most that a value counts for.
WeightCap = Callable[[Float[np.ndarray, " values"], int], float]
Value = TypeVar("Value")


class Sketch(NamedTuple):
    """A numeric column as buckets of values, in order of their least, each with its weight.

    Thinning to `size` buckets moves the weight below any value by at most the total over `size`.
    """

    least: Real[np.ndarray, " buckets"]  # these are distinct
    greatest: Real[np.ndarray, " buckets"]  # after a merge, buckets may overlap
    weights: Float[np.ndarray, " buckets"]
    has_missing: bool
    is_exact: bool = True  # whether every distinct value still has a bucket to itself


class Tally(NamedTuple):
    """A categorical column as the weight of each category."""

    weights: dict[Category, float]
    has_missing: bool


class Summary(NamedTuple):
    """A sketch or a tally of every column of a table."""

    schema: Schema
    dtype: np.dtype
    columns: Sequence[Sketch | Tally]


def _thin(sketch: Sketch, size: int, cap: WeightCap) -> Sketch:
    """Join neighbouring buckets into about `size`. A heavy value takes only one of them."""
    if len(sketch.least) <= size:
        return sketch
    capped = np.minimum(sketch.weights, cap(sketch.weights, size))
    running = np.cumsum(capped)
    new_bucket = (running - capped) * (size / running[-1]) // 1
    # A heavy value starts a bucket of its own, so that a split can still single it out.
    is_heavy = sketch.weights > running[-1] / size
    firsts = np.flatnonzero((np.diff(new_bucket, prepend=-1) > 0) | is_heavy)
    return Sketch(
        least=sketch.least[firsts],
        greatest=np.maximum.reduceat(sketch.greatest, firsts),
        weights=np.add.reduceat(sketch.weights, firsts),
        has_missing=sketch.has_missing,
        is_exact=False,
    )


def _exact_sketch(values: Real[np.ndarray, " rows"], weights: Weights) -> Sketch:
    """Return a sketch with a bucket for each distinct value."""
    is_present = ~np.isnan(values)
    if weights is None:
        distinct, totals = np.unique(values[is_present], return_counts=True)
    else:
        distinct, places = np.unique(values[is_present], return_inverse=True)
        totals = np.bincount(places, weights[is_present], len(distinct))
    return Sketch(
        least=distinct,
        greatest=distinct,
        weights=totals.astype(float),
        has_missing=not is_present.all(),
    )


def _merge_sketches(first: Sketch, second: Sketch) -> Sketch:
    """Pool the buckets of two sketches, joining those that start at the same value."""
    least, places = np.unique(np.concatenate([first.least, second.least]), return_inverse=True)
    greatest = least.copy()
    np.maximum.at(greatest, places, np.concatenate([first.greatest, second.greatest]))
    return Sketch(
        least=least,
        greatest=greatest,
        weights=np.bincount(places, np.concatenate([first.weights, second.weights])),
        has_missing=first.has_missing or second.has_missing,
        is_exact=first.is_exact and second.is_exact,
    )


def _at_bottom_of_rounding(feature: SubFeature) -> Float[np.ndarray, " cuts"]:
    """Lower each cut to the least float64 that rounds to the same float32.

    float32 then merges no values across it, though a sketch does not know those just below it.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = feature.cuts.astype(np.float32)
        bottom = (np.nextafter(rounded, -np.inf).astype(float) + rounded) / 2
        is_inside = bottom.astype(np.float32) == rounded
        bottom = np.where(is_inside, bottom, np.nextafter(bottom, np.inf))
    return np.where(feature.is_ambiguous_in_float32 | ~np.isfinite(bottom), feature.cuts, bottom)


def features_of_sketch(
    column: int, sketch: Sketch, max_bin: int, choose: ChooseCuts
) -> Iterable[SubFeature]:
    """Choose a column's cuts from its sketch, taking each bucket for its least value."""
    values = sketch.least
    weights = sketch.weights
    if sketch.has_missing or not len(values):
        values = np.append(values, np.float32(np.nan))
        weights = np.append(weights, 0)
    whole = column_cuts(column, values, weights, max_bin, choose)
    if sketch.is_exact or not len(sketch.least):
        return split_into_subfeatures(whole)

    # The values just below each cut are hidden in buckets, so allow for any of them.
    greatest_so_far = np.maximum.accumulate(sketch.greatest)
    below = greatest_so_far[np.searchsorted(sketch.least, whole.cuts) - 1]
    if values.dtype == np.int64:
        whole = whole._replace(is_ambiguous_in_float32=np.abs(whole.cuts) > 2**24)
    elif values.dtype == np.float64:
        whole = whole._replace(cuts=_at_bottom_of_rounding(whole))
    # Where an earlier bucket reaches past a cut, no gap is known, and the cut stays where it is.
    whole = whole._replace(
        below=np.minimum(below, whole.cuts),
        holds_infinity=is_infinite_in_float32(greatest_so_far[-1]),
    )
    return split_into_subfeatures(whole)


def summarise(
    X: Shaped[np.ndarray, "rows columns"],
    schema: Schema,
    weight: Weights,
    max_bin: int,
    cap: WeightCap = share_of_a_bin,
) -> Summary:
    """Summarise one part of a table. Rows of weight 0 are left out."""
    dtype = working_dtype(X.dtype)
    counted_rows = slice(None) if weight is None else weight > 0
    weight = None if weight is None else weight[counted_rows].astype(float)

    def summarise_column(column: int) -> Sketch | Tally:
        sketch = _exact_sketch(X[:, column][counted_rows].astype(dtype, copy=False), weight)
        if column not in schema.categories:
            return _thin(sketch, VALUES_PER_BIN * max_bin, cap)
        categories = [schema.categories[column][int(code)] for code in sketch.least]
        weights = dict(zip(categories, sketch.weights.tolist(), strict=True))
        return Tally(weights=weights, has_missing=sketch.has_missing)

    columns = [summarise_column(column) for column in range(schema.n_features)]
    return Summary(schema=schema, dtype=dtype, columns=columns)


def _merge_tallies(
    name: str, first: Tally, first_dtype: str, second: Tally, second_dtype: str
) -> Tally:
    """Add up two tallies. A category that both have keeps the first's spelling."""
    first_categories = list(first.weights)
    codes = codes_of(name, list(second.weights), second_dtype, first_categories, first_dtype)
    weights = collections.defaultdict(float, first.weights)
    for (category, weight), code in zip(second.weights.items(), codes, strict=True):
        weights[category if code == UNSEEN else first_categories[code]] += weight
    return Tally(weights=dict(weights), has_missing=first.has_missing or second.has_missing)


def _with_kind(schema: Schema, index: int, other: Schema, place: int) -> Schema:
    """Return the schema with its column `index` of the kind of the other's column `place`."""

    def adopt(ours: Mapping[int, Value], theirs: Mapping[int, Value]) -> dict[int, Value]:
        by_column = {column: value for column, value in ours.items() if column != index}
        if place in theirs:
            by_column[index] = theirs[place]
        return by_column

    return schema._replace(
        categories=adopt(schema.categories, other.categories),
        levels=adopt(schema.levels, other.levels),
        category_types=adopt(schema.category_types, other.category_types),
        times=adopt(schema.times, other.times),
    )


def _check_same_kind(schema: Schema, index: int, other: Schema, place: int) -> None:
    """Refuse a column that holds different kinds of thing in two parts of a table."""
    name = schema.name(index)
    is_categorical_in_one = (index in schema.categories) != (place in other.categories)
    if schema.kind_of(index) != other.kind_of(place) or is_categorical_in_one:
        raise TypeError(f"column {name!r} is not of one kind in all parts of the table")
    if schema.levels.get(index) != other.levels.get(place):
        raise TypeError(
            f"column {name!r} has other ordered categories in some parts of the table; give all "
            "parts one type, or list it in categorical="
        )


def _merge_summaries(first: Summary, second: Summary, max_bin: int, cap: WeightCap) -> Summary:
    """Merge two summaries, in the first's order of columns.

    A column that is blank in one takes the other's kind.
    """
    schema = first.schema
    other = second.schema
    narrow = set(range(schema.n_features) if first.dtype == np.float32 else ()) | set(schema.narrow)
    columns: list[Sketch | Tally] = []
    for index, place in enumerate(order_of(other, schema) or range(schema.n_features)):
        old = first.columns[index]
        new = second.columns[place]
        if place in other.narrow or second.dtype == np.float32:
            narrow.add(index)
        if not len(new.weights):
            columns.append(old._replace(has_missing=old.has_missing or new.has_missing))
            continue
        if not len(old.weights):
            schema = _with_kind(schema, index, other, place)
            columns.append(new._replace(has_missing=old.has_missing or new.has_missing))
            continue
        _check_same_kind(schema, index, other, place)
        old_type = schema.type_of(index)
        new_type = other.type_of(place)
        if isinstance(old, Sketch) and isinstance(new, Sketch):
            columns.append(_thin(_merge_sketches(old, new), VALUES_PER_BIN * max_bin, cap))
        elif isinstance(old, Tally) and isinstance(new, Tally):
            name = schema.name(index)
            columns.append(_merge_tallies(name, old, old_type.dtype, new, new_type.dtype))
        if index in schema.category_types:
            category_types = {**schema.category_types, index: joined_type(old_type, new_type)}
            schema = schema._replace(category_types=category_types)
    dtype = np.result_type(first.dtype, second.dtype)
    schema = schema._replace(
        needs_integers=schema.needs_integers or other.needs_integers,
        narrow=() if dtype == np.float32 else tuple(sorted(narrow)),
        container=other.container if schema.container == DENSE else schema.container,
    )
    return Summary(schema=schema, dtype=dtype, columns=columns)


def combine(summaries: Iterable[Summary], max_bin: int, cap: WeightCap = share_of_a_bin) -> Summary:
    """Merge the summaries of all parts of a table, as they arrive.

    They are merged in a balanced tree, so errors add up only as the logarithm of their number.
    """
    merge = functools.partial(_merge_summaries, max_bin=max_bin, cap=cap)
    waiting: list[Summary] = []
    heights: list[int] = []  # a summary of height h covers 2**h parts
    for summary in summaries:
        height = 0
        while heights and heights[-1] == height:
            summary = merge(waiting.pop(), summary)
            height = heights.pop() + 1
        waiting.append(summary)
        heights.append(height)
    if not waiting:
        raise ValueError("there are no rows")
    return functools.reduce(merge, waiting)


def _heaviest_first(tally: Tally) -> list[Category]:
    """Return the categories in the order of their codes, as `tables.by_frequency` has it."""
    return sorted(tally.weights, key=lambda category: (-tally.weights[category], category))


def find_features(summary: Summary, max_bin: int, choose: ChooseCuts) -> list[SubFeature]:
    """Find the features as `quantiles.find_features` does, from a summary of the table."""
    features: list[SubFeature] = []
    for index, column in enumerate(summary.columns):
        if isinstance(column, Tally):
            weights = [column.weights[category] for category in _heaviest_first(column)]
            features += categorical_features(index, np.maximum(weights, 1), column.has_missing)
            continue
        precision = np.float32 if index in summary.schema.narrow else summary.dtype
        column = column._replace(
            least=column.least.astype(precision).astype(summary.dtype),
            greatest=column.greatest.astype(precision).astype(summary.dtype),
        )
        features += features_of_sketch(index, column, max_bin, choose)
    return features


def schema_and_cuts(summary: Summary, max_bin: int) -> tuple[Schema, Cuts]:
    """Return the schema and the cuts of the whole table."""
    categories = {
        index: tuple(_heaviest_first(column))
        for index, column in enumerate(summary.columns)
        if isinstance(column, Tally)
    }
    features = find_features(summary, max_bin, fair_cuts)
    cuts = pack_midway(features, summary.dtype, summary.schema.narrow)
    return summary.schema._replace(categories=categories), cuts
