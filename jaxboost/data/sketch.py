"""Mergeable summaries of columns, for tables that are never in one place at once."""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Real

from jaxboost.data import cuts as paging
from jaxboost.data.cuts import Cuts, Page, working_dtype
from jaxboost.data.quantiles import Weights, category_pages, column_cuts
from jaxboost.data.schema import Category, Schema, kind_of, order_of

VALUES_PER_BIN = 32


class Sketch(NamedTuple):
    """Distinct values in order, each with the weight from it up to the next.

    Thinning to `size` values moves the weight below any value by at most the total over `size`.
    """

    values: Real[np.ndarray, " values"]
    weights: Float[np.ndarray, " values"]
    has_missing: bool
    is_exact: bool = True


def sketch_of(values: np.ndarray, weights: Weights, size: int) -> Sketch:
    is_present = ~np.isnan(values)
    if weights is None:
        distinct, totals = np.unique(values[is_present], return_counts=True)
    else:
        distinct, places = np.unique(values[is_present], return_inverse=True)
        totals = np.bincount(places, weights[is_present], len(distinct))
    if len(distinct) <= size:
        return Sketch(distinct, totals.astype(float), not is_present.all())
    below = np.cumsum(totals, dtype=float)
    buckets = (below - totals) * (size / below[-1]) // 1
    # A heavy value starts a bucket of its own, so that a split can still single it out.
    firsts = np.flatnonzero((np.diff(buckets, prepend=-1) > 0) | (totals > below[-1] / size))
    thinned = np.add.reduceat(totals, firsts).astype(float)
    return Sketch(distinct[firsts], thinned, not is_present.all(), False)


def merged(first: Sketch, second: Sketch, size: int) -> Sketch:
    values, weights = (np.concatenate(own) for own in zip(first[:2], second[:2], strict=True))
    both = sketch_of(values, weights, size)
    is_exact = both.is_exact and first.is_exact and second.is_exact
    return both._replace(has_missing=first.has_missing or second.has_missing, is_exact=is_exact)


def pages_from(source: int, sketch: Sketch, max_bin: int) -> Iterable[Page]:
    values, weights = sketch[:2]
    if sketch.has_missing or not len(values):
        values, weights = np.append(values, np.float32(np.nan)), np.append(weights, 0)
    page = column_cuts(source, values, weights, max_bin)
    if not sketch.is_exact and values.dtype == np.int64:
        page = page._replace(is_blurred=np.abs(page.cuts) > 2**24)
    elif not sketch.is_exact and values.dtype == np.float64:
        # The values just below a cut are not known. At the bottom of what rounds to the same
        # float32, it merges none of them.
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = page.cuts.astype(np.float32)
            bottom = (np.nextafter(rounded, -np.inf).astype(float) + rounded) / 2
            bottom = np.where(
                bottom.astype(np.float32) == rounded, bottom, np.nextafter(bottom, np.inf)
            )
        page = page._replace(
            cuts=np.where(page.is_blurred | ~np.isfinite(bottom), page.cuts, bottom)
        )
    return paging.pages_of(page)


class Summary(NamedTuple):
    """Of a whole table. Each column has a sketch, or the weight of each of its categories."""

    schema: Schema
    dtype: np.dtype
    columns: Sequence[Any]


def summarise(X: np.ndarray, schema: Schema, weight: Weights, max_bin: int) -> Summary:
    dtype, kept = working_dtype(X.dtype), slice(None) if weight is None else weight > 0
    weight = None if weight is None else weight[kept].astype(float)

    def summary(index: int) -> Any:
        column = X[:, index][kept].astype(dtype, copy=False)
        sketch = sketch_of(
            column, weight, len(X) if index in schema.categories else VALUES_PER_BIN * max_bin
        )
        if index not in schema.categories:
            return sketch
        names = (schema.categories[index][int(code)] for code in sketch.values)
        return collections.Counter(dict(zip(names, sketch.weights.tolist(), strict=True)))

    return Summary(schema, dtype, list(map(summary, range(schema.n_features))))


def _is_blank(column: Any) -> bool:
    return not len(column.values if isinstance(column, Sketch) else column)


def joined(first: Summary, second: Summary, max_bin: int) -> Summary:
    """In the first's order of columns. A column that is blank in one takes the other's kind."""
    schema, other = first.schema, second.schema
    categories, times, columns = dict(schema.categories), dict(schema.times), []
    narrow = {*schema.narrow, *(range(schema.n_features) if first.dtype == np.float32 else ())}
    for index, at in enumerate(order_of(other, schema) or range(schema.n_features)):
        own, new = first.columns[index], second.columns[at]
        narrow |= {index} if at in other.narrow or second.dtype == np.float32 else set()
        if _is_blank(own) and not _is_blank(new):
            categories.pop(index, None)
            categories |= {index: other.categories[at]} if at in other.categories else {}
            times |= {index: other.times[at]} if at in other.times else {}
        if _is_blank(own) or _is_blank(new):
            own = new if _is_blank(own) and not _is_blank(new) else own
            columns.append(own._replace(has_missing=True) if isinstance(own, Sketch) else own)
        elif kind_of(schema, index) != kind_of(other, at) or type(own) is not type(new):
            raise TypeError(
                f"column {schema.name(index)!r} is not of one kind in all parts of the table"
            )
        else:
            is_sketch = isinstance(own, Sketch)
            columns.append(merged(own, new, VALUES_PER_BIN * max_bin) if is_sketch else own + new)
    dtype = np.result_type(first.dtype, second.dtype)
    kept = () if dtype == np.float32 else tuple(sorted(narrow))
    return Summary(schema._replace(categories=categories, times=times, narrow=kept), dtype, columns)


def combine(summaries: Iterable[Summary], max_bin: int) -> Summary:
    """Like is merged with like, so that errors add up only as the logarithm of their number."""
    stack: list[tuple[int, Summary]] = []
    for summary in summaries:
        height = 0
        while stack and stack[-1][0] == height:
            summary, height = joined(stack.pop()[1], summary, max_bin), height + 1
        stack.append((height, summary))
    if not stack:
        raise ValueError("there are no rows")
    return functools.reduce(lambda a, b: joined(a, b, max_bin), (own for _, own in stack))


def settle(summary: Summary, max_bin: int) -> tuple[Schema, Cuts]:
    """The schema and the cuts of the whole table."""
    pages: list[Page] = []
    categories: dict[int, tuple[Category, ...]] = {}
    for index, column in enumerate(summary.columns):
        if isinstance(column, Sketch):
            narrowed = column.values.astype(
                np.float32 if index in summary.schema.narrow else summary.dtype
            )
            pages += pages_from(
                index, column._replace(values=narrowed.astype(summary.dtype)), max_bin
            )
        else:
            ranked = sorted((-weight, category) for category, weight in column.items())
            categories[index] = tuple(category for _, category in ranked)
            pages += category_pages(index, np.maximum([-weight for weight, _ in ranked], 1))
    return summary.schema._replace(categories=categories), paging.pack_cuts(pages, summary.dtype)
