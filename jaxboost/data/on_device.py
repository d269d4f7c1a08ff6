"""Binning in JAX, for features that are traced or are on a device already."""

import functools
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32, Real

from jaxboost.data import sketch
from jaxboost.data.bins import BLOCK, Columns, dense_columns
from jaxboost.data.cuts import MAX_BINS, Cuts, SubFeature
from jaxboost.data.midpoints import pack_midway
from jaxboost.data.quantiles import ChooseCuts
from jaxboost.data.schema import Schema
from jaxboost.data.shares import fair_cuts
from jaxboost.data.unseen import WidenedColumns, lacks_missing_bin, with_missing_bins


def stays_on_device(X: Any) -> bool:
    """Floats on an accelerator do. On a CPU, that is only to test what an accelerator would do."""
    if not isinstance(X, jax.Array) or not jnp.issubdtype(X.dtype, jnp.floating):
        return False
    is_tested = os.environ.get("JAXBOOST_KERNELS") in ("gpu", "tpu")
    return X.dtype == jnp.float32 and (is_tested or next(iter(X.devices())).platform != "cpu")


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sketch_columns(X: Array, weight: Array | None, size: int, n_by_rank: int) -> tuple[Array, ...]:
    """Sketches in fixed shapes: each bucket's least and greatest value, and the weight below it."""

    def one(index: Array) -> tuple[Array, ...]:
        column, is_counted = X[:, index], True if weight is None else weight > 0
        has_missing = jnp.any(jnp.isnan(column) & is_counted)
        column = jnp.where(is_counted, column, jnp.nan)
        if weight is None:
            column, below = jnp.sort(column), jnp.arange(len(X) + 1)
        else:
            column, sorted_weight = jax.lax.sort((column, weight), num_keys=1)
            below = jnp.append(0, jnp.cumsum(sorted_weight))
        n_present = jnp.sum(~jnp.isnan(column))
        ranks = jnp.cumsum(jnp.append(False, column[1:] != column[:-1]))
        last_rank = ranks[jnp.maximum(n_present - 1, 0)]
        is_exact, buckets = last_rank < size, jnp.arange(size)
        spaced = jnp.searchsorted(below, buckets * (below[n_present] / size), "right") - 1
        # The value at each step of weight, and the next, which parts a heavy value from the rest.
        chosen = jnp.where(is_exact, buckets, ranks[spaced])
        # Heavy values may take nearly all of those steps, so others are taken by rank.
        by_rank = (jnp.linspace(0, 1, n_by_rank) * last_rank).astype(chosen.dtype)
        firsts = jnp.searchsorted(ranks, jnp.sort(jnp.concatenate([chosen, chosen + 1, by_rank])))
        firsts = jnp.append(jnp.minimum(firsts, n_present), n_present)
        return column[firsts[:-1]], column[firsts[1:] - 1], below[firsts], has_missing

    return jax.lax.map(one, jnp.arange(X.shape[1]))


def pages_on_device(
    X: Array, weight: np.ndarray | None, max_bin: int, choose: ChooseCuts, by_rank: bool = True
) -> list[SubFeature]:
    """Only a sketch of each column comes to the host."""
    weights = None if weight is None else jnp.asarray(weight, jnp.float32)
    size = min(sketch.VALUES_PER_BIN * max_bin, len(X))
    found = jax.device_get(_sketch_columns(X, weights, size, size if by_rank else 0))
    pages: list[SubFeature] = []
    for index, (values, tops, below, has_missing) in enumerate(zip(*found, strict=True)):
        in_buckets = np.diff(below).astype(float)
        is_used = in_buckets > 0
        column = sketch.Sketch(
            values[is_used], tops[is_used], in_buckets[is_used], has_missing, is_exact=False
        )
        pages += sketch.pages_from(index, column, max_bin, choose)
    return pages


def cuts_on_device(X: Array, weight: np.ndarray | None, max_bin: int) -> Cuts:
    return pack_midway(pages_on_device(X, weight, max_bin, fair_cuts), np.dtype(np.float32))


class DeviceCuts(NamedTuple):
    """`Cuts` as a rectangle of floats."""

    values: Float[Array, "features 256"]
    counts: Int32[Array, " features"]
    has_missing: Bool[Array, " features"]
    column_of_feature: Int32[Array, " features"]
    missing: Float[Array, " sources"]  # the value that means missing, once for each column
    extra_features: Int32[Array, " trained_features"] | None = None  # as in `WidenedColumns`


def sentinels_of(schema: Schema) -> Float[np.ndarray, " sources"]:
    """The value that means missing in each column. Codes and seconds have none."""
    sentinels = np.full(schema.n_features, schema.missing)
    sentinels[[*schema.coded, *schema.times]] = np.nan
    return sentinels


def device_cuts(cuts: Cuts, schema: Schema, dtype: np.dtype) -> DeviceCuts:
    places = cuts.starts[:, None] + np.minimum(np.arange(MAX_BINS), cuts.counts[:, None])
    with np.errstate(over="ignore"):
        values = cuts.values[places].astype(dtype)
        sentinels = sentinels_of(schema).astype(dtype)
    return DeviceCuts._make(
        (values, cuts.counts, cuts.has_missing, cuts.column_of_feature, sentinels, None)
    )


def safe_precision(cuts: Cuts, widest: np.dtype) -> np.dtype | None:
    """The type in which to compare with the cuts, or None if it would merge values across one."""
    dtype = min(widest, np.result_type(cuts.values.dtype, np.float32), key=lambda d: d.itemsize)
    return (
        None if dtype == np.float32 and cuts.is_ambiguous_in_float32[cuts.is_cut].any() else dtype
    )


def for_device(cuts: Cuts, schema: Schema, widest: np.dtype) -> DeviceCuts | None:
    """A training set's cuts, for routing traced rows; None if floats cannot stand for its columns.

    Traced rows cannot be searched for missing values, so every feature gets a bin for them.
    """
    dtype = safe_precision(cuts, widest)
    if dtype is None or schema.coded:
        return None
    widened, extra_features = with_missing_bins(cuts, lacks_missing_bin(cuts))
    return device_cuts(widened, schema, dtype)._replace(extra_features=jnp.asarray(extra_features))


@functools.partial(jax.jit, static_argnums=2)
def bin_on_device(
    X: Real[Array, "rows features"], cuts: DeviceCuts, n_padded: int = 0
) -> Columns | WidenedColumns:
    if X.ndim != 2 or X.shape[1] != len(cuts.missing):
        raise ValueError(f"X has shape {X.shape}, but training had {len(cuts.missing)} features")
    dtype = jnp.float32 if X.dtype == jnp.float32 else cuts.values.dtype

    def search(values: Array, column: Array) -> Array:
        return jnp.searchsorted(values, column, "right", method="scan_unrolled").astype(jnp.int32)

    def compare(values: Array, column: Array) -> Array:
        return (column >= values[0]).astype(jnp.int32)

    def one(feature: Any) -> Array:
        values, count, has_missing, source = feature
        column = X[:, source].astype(dtype)
        # An extra feature, like a flag, has one cut and needs no search.
        found = jax.lax.cond(count > 1, search, compare, values.astype(dtype), column)
        is_missing = jnp.isnan(column) | (column == cuts.missing[source].astype(dtype))
        return jnp.where(is_missing, count + has_missing, jnp.minimum(found, count)).astype("u1")

    padding = n_padded - len(X) if n_padded else -len(X) % BLOCK
    by_feature = jax.lax.map(
        one, (cuts.values, cuts.counts, cuts.has_missing, cuts.column_of_feature)
    )
    columns = dense_columns(jnp.pad(by_feature, ((0, 0), (0, padding))))
    return columns if cuts.extra_features is None else WidenedColumns(columns, cuts.extra_features)
