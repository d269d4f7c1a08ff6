"""Data as it was binned when model files had format 2.

Checkpoints and sweep results are keyed on a digest of the bins, so those of that time can be found
and resumed only with these. Cuts then lay on training values and made no allowance for heavy ones,
ordered categories had no order, and a missing value that training never saw went right.
"""

import copy
import itertools
from collections.abc import Iterable

import jax
import numpy as np

from jaxboost.data import binning, sketch, tables
from jaxboost.data.bins import padded_size
from jaxboost.data.cuts import Cuts, SubFeature, pack_cuts, working_dtype
from jaxboost.data.dataset import Dataset
from jaxboost.data.on_device import features_on_device
from jaxboost.data.processes import SpreadDataset, from_every_process
from jaxboost.data.quantiles import find_features
from jaxboost.data.schema import DATES, DURATIONS, Matrix, Schema
from jaxboost.data.shares import even_cuts


def _no_cap(weights: np.ndarray, n_buckets: int) -> float:
    """A `sketch.WeightCap` under which a heavy value counts in full."""
    return np.inf


def _summarise(data: Dataset, X: Matrix, rows: slice) -> sketch.Summary:
    """Summarise some rows of the data, whose features are X."""
    weight = None if data.sample_weight is None else data.sample_weight[rows]
    return sketch.summarise(np.asarray(X), data.schema, weight, data.max_bin, _no_cap)


def _find_features(data: Dataset) -> list[SubFeature]:
    """Choose cuts at even steps of weight, by the route that the table came by."""
    if isinstance(data.X, jax.Array):
        return features_on_device(
            data.X, data.sample_weight, data.max_bin, even_cuts, by_rank=False
        )
    summaries: Iterable[sketch.Summary]
    if isinstance(data, SpreadDataset):
        summaries = from_every_process(lambda: _summarise(data, data.X, data.own_rows))
    elif data.batch_sizes:
        bounds = itertools.accumulate(data.batch_sizes, initial=0)
        batches = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
        summaries = (_summarise(data, data.X[rows], rows) for rows in batches)
    else:
        return find_features(data.X, data.schema, data.sample_weight, data.max_bin, even_cuts)
    summary = sketch.combine(summaries, data.max_bin, _no_cap)
    return sketch.find_features(summary, data.max_bin, even_cuts)


def _forget_order_and_zones(data: Dataset) -> None:
    """Make the data's ordered categories plain ones, and its dates all of one kind."""
    schema = data.schema
    categories = dict(schema.categories)
    if schema.levels:
        data.X = np.array(data.X)
        weight = None if data.sample_weight is None else data.sample_weight[data.own_rows]
        renumbered = tables.by_frequency(data.X, schema._replace(categories=schema.levels), weight)
        categories |= renumbered.categories
    times = {index: kind if kind == DURATIONS else DATES for index, kind in schema.times.items()}
    data.schema = schema._replace(categories=categories, levels={}, times=times)


def dataset(data: Dataset) -> Dataset:
    """Return the same rows, with the schema, cuts and bins of that time.

    Subsets and evaluation sets that are then made from it are binned as they were, too.
    """
    if data.taken_from and (whole := data.taken_from.whole()) is not None:
        return dataset(whole).subset(data.taken_from.rows, data.n_padded)
    old = copy.copy(data)
    _forget_order_and_zones(old)
    cuts = pack_cuts(_find_features(old), working_dtype(old.X.dtype))
    old.cuts = cuts._replace(is_complete=np.zeros_like(cuts.is_complete))
    if isinstance(old, SpreadDataset):
        old.bins = binning.bin_for_growth(old.X, old.cuts, padded_size(len(old.X)))
    return old


def cuts_fields(cuts: Cuts) -> tuple[object, ...]:
    """Return the fields that `Cuts` had, in their order."""
    return (
        cuts.values,
        cuts.is_ambiguous_in_float32,
        cuts.starts,
        cuts.counts,
        cuts.has_missing,
        cuts.is_categorical,
        cuts.column_of_feature,
    )


def schema_fields(schema: Schema) -> tuple[object, ...]:
    """Return the fields that `Schema` had, in their order."""
    return (
        schema.n_features,
        schema.names,
        schema.missing,
        schema.absent_is_missing,
        schema.categories,
        schema.times,
        schema.narrow,
    )
