"""Mergeable summaries of columns, for tables that are never in one place at once."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Real

from jaxboost.data import cuts as paging
from jaxboost.data.categories import UNSEEN, Category, codes_of, joined_type
from jaxboost.data.cuts import Cuts, SubFeature, working_dtype
from jaxboost.data.midpoints import pack_midway
from jaxboost.data.quantiles import ChooseCuts, Weights, category_pages, column_cuts
from jaxboost.data.schema import DENSE, Schema, order_of
from jaxboost.data.shares import fair_cuts, share_of_a_bin

VALUES_PER_BIN = 32

# From the weights of distinct values and a number of buckets, to the most that a value counts for.
WeightCap = Callable[[Float[np.ndarray, " values"], int], float]


class Sketch(NamedTuple):
    """Buckets of values, in order of their least, each with its weight.

    Thinning to `size` buckets moves the weight below any value by at most the total over `size`.
    """

    values: Real[np.ndarray, " buckets"]  # the least in each; they are distinct
    tops: Real[np.ndarray, " buckets"]  # the greatest; after a merge, buckets may overlap
    weights: Float[np.ndarray, " buckets"]
    has_missing: bool
    is_exact: bool = True


class Tally(NamedTuple):
    """The weight of each category of a column."""

    weights: dict[Category, float]
    has_missing: bool


class Summary(NamedTuple):
    """Of a whole table."""

    schema: Schema
    dtype: np.dtype
    columns: Sequence[Sketch | Tally]


def _thinned(sketch: Sketch, size: int, cap: WeightCap) -> Sketch:
    """Join neighbouring buckets. A heavy value takes only one, and leaves the rest to others."""
    if len(sketch.values) <= size:
        return sketch
    capped = np.minimum(sketch.weights, cap(sketch.weights, size))
    running = np.cumsum(capped)
    buckets = (running - capped) * (size / running[-1]) // 1
    # A heavy value starts a bucket of its own, so that a split can still single it out.
    is_heavy = sketch.weights > running[-1] / size
    firsts = np.flatnonzero((np.diff(buckets, prepend=-1) > 0) | is_heavy)
    return Sketch(
        values=sketch.values[firsts],
        tops=np.maximum.reduceat(sketch.tops, firsts),
        weights=np.add.reduceat(sketch.weights, firsts),
        has_missing=sketch.has_missing,
        is_exact=False,
    )


def _exact_sketch(values: Real[np.ndarray, " rows"], weights: Weights) -> Sketch:
    is_present = ~np.isnan(values)
    if weights is None:
        distinct, totals = np.unique(values[is_present], return_counts=True)
    else:
        distinct, places = np.unique(values[is_present], return_inverse=True)
        totals = np.bincount(places, weights[is_present], len(distinct))
    return Sketch(distinct, distinct, totals.astype(float), has_missing=not is_present.all())


def _merged_sketch(first: Sketch, second: Sketch) -> Sketch:
    values, places = np.unique(np.concatenate([first.values, second.values]), return_inverse=True)
    tops = values.copy()
    np.maximum.at(tops, places, np.concatenate([first.tops, second.tops]))
    return Sketch(
        values=values,
        tops=tops,
        weights=np.bincount(places, np.concatenate([first.weights, second.weights])),
        has_missing=first.has_missing or second.has_missing,
        is_exact=first.is_exact and second.is_exact,
    )


def _at_bottom_of_rounding(page: SubFeature) -> Float[np.ndarray, " cuts"]:
    """Cuts across which float32 merges no values, though those just below them are not known."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = page.cuts.astype(np.float32)
        bottom = (np.nextafter(rounded, -np.inf).astype(float) + rounded) / 2
        is_inside = bottom.astype(np.float32) == rounded
        bottom = np.where(is_inside, bottom, np.nextafter(bottom, np.inf))
    return np.where(page.is_ambiguous_in_float32 | ~np.isfinite(bottom), page.cuts, bottom)


def pages_from(
    source: int, sketch: Sketch, max_bin: int, choose: ChooseCuts
) -> Iterable[SubFeature]:
    values, weights = sketch.values, sketch.weights
    if sketch.has_missing or not len(values):
        values, weights = np.append(values, np.float32(np.nan)), np.append(weights, 0)
    page = column_cuts(source, values, weights, max_bin, choose)
    if sketch.is_exact or not len(sketch.values):
        return paging.split_into_subfeatures(page)
    greatest_so_far = np.maximum.accumulate(sketch.tops)
    below = greatest_so_far[np.searchsorted(sketch.values, page.cuts) - 1]
    if values.dtype == np.int64:
        page = page._replace(is_ambiguous_in_float32=np.abs(page.cuts) > 2**24)
    elif values.dtype == np.float64:
        page = page._replace(cuts=_at_bottom_of_rounding(page))
    # Where an earlier bucket reaches past a cut, no gap is known, and the cut stays where it is.
    page = page._replace(
        below=np.minimum(below, page.cuts), holds_infinity=paging.is_infinite(greatest_so_far[-1])
    )
    return paging.split_into_subfeatures(page)


def summarise(
    X: Real[np.ndarray, "rows features"],
    schema: Schema,
    weight: Weights,
    max_bin: int,
    cap: WeightCap = share_of_a_bin,
) -> Summary:
    dtype = working_dtype(X.dtype)
    kept = slice(None) if weight is None else weight > 0
    weight = None if weight is None else weight[kept].astype(float)

    def summary(index: int) -> Sketch | Tally:
        sketch = _exact_sketch(X[:, index][kept].astype(dtype, copy=False), weight)
        if index not in schema.categories:
            return _thinned(sketch, VALUES_PER_BIN * max_bin, cap)
        names = (schema.categories[index][int(code)] for code in sketch.values)
        return Tally(dict(zip(names, sketch.weights.tolist(), strict=True)), sketch.has_missing)

    return Summary(schema, dtype, list(map(summary, range(schema.n_features))))


def _merged_tally(name: str, first: Tally, second: Tally, dtypes: tuple[str, str]) -> Tally:
    known, given = list(first.weights), list(second.weights)
    weights = collections.defaultdict(float, first.weights)
    codes = codes_of(name, given, dtypes[1], known, dtypes[0])
    for category, code in zip(given, codes, strict=True):
        weights[category if code == UNSEEN else known[code]] += second.weights[category]
    return Tally(dict(weights), first.has_missing or second.has_missing)


def _with_kind(schema: Schema, index: int, other: Schema, place: int) -> Schema:
    """The schema in which one column is of the kind that it is in another."""
    fields = {}
    for field in ("categories", "levels", "category_types", "times"):
        by_column, others = dict(getattr(schema, field)), getattr(other, field)
        by_column.pop(index, None)
        fields[field] = by_column | ({index: others[place]} if place in others else {})
    return schema._replace(**fields)  # type: ignore[arg-type]


def _check_same_kind(schema: Schema, index: int, other: Schema, place: int) -> None:
    name = schema.name(index)
    is_categorical = (index in schema.categories, place in other.categories)
    if schema.kind_of(index) != other.kind_of(place) or is_categorical[0] != is_categorical[1]:
        raise TypeError(f"column {name!r} is not of one kind in all parts of the table")
    if schema.levels.get(index) != other.levels.get(place):
        raise TypeError(
            f"column {name!r} has other ordered categories in some parts of the table; give all "
            "parts one type, or list it in categorical="
        )


def joined(first: Summary, second: Summary, max_bin: int, cap: WeightCap) -> Summary:
    """In the first's order of columns. A column that is blank in one takes the other's kind."""
    schema, other = first.schema, second.schema
    narrow = {*schema.narrow, *(range(schema.n_features) if first.dtype == np.float32 else ())}
    columns: list[Sketch | Tally] = []
    for index, place in enumerate(order_of(other, schema) or range(schema.n_features)):
        old, new = first.columns[index], second.columns[place]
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
        types = schema.type_of(index), other.type_of(place)
        if isinstance(old, Sketch) and isinstance(new, Sketch):
            columns.append(_thinned(_merged_sketch(old, new), VALUES_PER_BIN * max_bin, cap))
        elif isinstance(old, Tally) and isinstance(new, Tally):
            dtypes = types[0].dtype, types[1].dtype
            columns.append(_merged_tally(schema.name(index), old, new, dtypes))
        if index in schema.category_types:
            joined_types = {**schema.category_types, index: joined_type(*types)}
            schema = schema._replace(category_types=joined_types)
    dtype = np.result_type(first.dtype, second.dtype)
    schema = schema._replace(
        needs_integers=schema.needs_integers or other.needs_integers,
        narrow=() if dtype == np.float32 else tuple(sorted(narrow)),
        container=other.container if schema.container == DENSE else schema.container,
    )
    return Summary(schema, dtype, columns)


def combine(summaries: Iterable[Summary], max_bin: int, cap: WeightCap = share_of_a_bin) -> Summary:
    """Like is merged with like, so that errors add up only as the logarithm of their number."""
    join = functools.partial(joined, max_bin=max_bin, cap=cap)
    stack: list[tuple[int, Summary]] = []
    for summary in summaries:
        height = 0
        while stack and stack[-1][0] == height:
            summary, height = join(stack.pop()[1], summary), height + 1
        stack.append((height, summary))
    if not stack:
        raise ValueError("there are no rows")
    return functools.reduce(join, (summary for _, summary in stack))


def _by_weight(tally: Tally) -> list[Category]:
    return sorted(tally.weights, key=lambda category: (-tally.weights[category], category))


def find_pages(summary: Summary, max_bin: int, choose: ChooseCuts) -> list[SubFeature]:
    pages: list[SubFeature] = []
    for index, column in enumerate(summary.columns):
        if isinstance(column, Tally):
            counts = np.maximum([column.weights[category] for category in _by_weight(column)], 1)
            pages += category_pages(index, counts, column.has_missing)
            continue
        precision = np.float32 if index in summary.schema.narrow else summary.dtype
        column = column._replace(
            values=column.values.astype(precision).astype(summary.dtype),
            tops=column.tops.astype(precision).astype(summary.dtype),
        )
        pages += pages_from(index, column, max_bin, choose)
    return pages


def settle(summary: Summary, max_bin: int) -> tuple[Schema, Cuts]:
    """The schema and the cuts of the whole table."""
    categories = {
        index: tuple(_by_weight(column))
        for index, column in enumerate(summary.columns)
        if isinstance(column, Tally)
    }
    pages = find_pages(summary, max_bin, fair_cuts)
    cuts = pack_midway(pages, summary.dtype, summary.schema.narrow)
    return summary.schema._replace(categories=categories), cuts
