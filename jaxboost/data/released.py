"""Data as it was binned when model files had format 2.

Checkpoints and sweep results are keyed on a digest of the bins, so those of that time can be found
and resumed only with these. Cuts then lay on training values and made no allowance for heavy ones,
ordered categories had no order, and a missing value that training never saw went right.
"""

import copy
import itertools
from typing import Any

import jax
import numpy as np

from jaxboost.data import binning, sketch, tables
from jaxboost.data.bins import padded_size
from jaxboost.data.cuts import Cuts, SubFeature, pack_cuts, working_dtype
from jaxboost.data.dataset import Dataset
from jaxboost.data.on_device import pages_on_device
from jaxboost.data.processes import SpreadDataset, from_every_process
from jaxboost.data.quantiles import find_pages
from jaxboost.data.schema import DATES, DURATIONS, Schema
from jaxboost.data.shares import even_cuts


def _no_cap(weights: np.ndarray, n_buckets: int) -> float:
    return np.inf


def _summary(data: Dataset, X: Any, rows: slice) -> sketch.Summary:
    weight = None if data.sample_weight is None else data.sample_weight[rows]
    return sketch.summarise(X, data.schema, weight, data.max_bin, _no_cap)


def _pages(data: Dataset) -> list[SubFeature]:
    if isinstance(data.X, jax.Array):
        return pages_on_device(data.X, data.sample_weight, data.max_bin, even_cuts, by_rank=False)
    if isinstance(data, SpreadDataset):
        summaries: Any = from_every_process(lambda: _summary(data, data.X, data.own_rows))
    elif data.batch_sizes:
        ends = itertools.accumulate(data.batch_sizes, initial=0)
        batches = itertools.starmap(slice, itertools.pairwise(ends))
        summaries = (_summary(data, data.X[rows], rows) for rows in batches)
    else:
        return find_pages(data.X, data.schema, data.sample_weight, data.max_bin, even_cuts)
    whole = sketch.combine(summaries, data.max_bin, _no_cap)
    return sketch.find_pages(whole, data.max_bin, even_cuts)


def _forget_order_and_zones(data: Dataset) -> None:
    schema, unordered = data.schema, dict(data.schema.categories)
    if schema.levels:
        data.X = np.array(data.X)
        weight = None if data.sample_weight is None else data.sample_weight[data.own_rows]
        ranked = tables.by_frequency(data.X, schema._replace(categories=schema.levels), weight)
        unordered |= ranked.categories
    times = {index: kind if kind == DURATIONS else DATES for index, kind in schema.times.items()}
    data.schema = schema._replace(categories=unordered, levels={}, times=times)


def dataset(data: Dataset) -> Dataset:
    """The same rows, with the schema, cuts and bins of that time.

    Subsets and evaluation sets that are then made from it are binned as they were, too.
    """
    if data.taken_from and (whole := data.taken_from.whole()) is not None:
        return dataset(whole).subset(data.taken_from.rows, data.n_padded)
    old = copy.copy(data)
    _forget_order_and_zones(old)
    cuts = pack_cuts(_pages(old), working_dtype(old.X.dtype))
    old.cuts = cuts._replace(is_complete=np.zeros_like(cuts.is_complete))
    if isinstance(old, SpreadDataset):
        old.bins = binning.bin_for_growth(old.X, old.cuts, padded_size(len(old.X)))
    return old


def cuts_fields(cuts: Cuts) -> tuple[Any, ...]:
    """The fields that `Cuts` had."""
    return cuts[: Cuts._fields.index("is_complete")]


def schema_fields(schema: Schema) -> tuple[Any, ...]:
    """The fields that `Schema` had."""
    return schema[: Schema._fields.index("levels")]
