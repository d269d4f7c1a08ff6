"""Binning in JAX, for features that are traced or are on a device already."""

import functools
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Int32, Real, Shaped, UInt8

from jaxboost.data import sketch
from jaxboost.data.arrays import Table
from jaxboost.data.bins import BLOCK, Columns, as_field, dense_columns
from jaxboost.data.cuts import MAX_BINS, Cuts, SubFeature
from jaxboost.data.midpoints import pack_midway
from jaxboost.data.quantiles import ChooseCuts, Weights
from jaxboost.data.schema import Schema
from jaxboost.data.shares import fair_cuts
from jaxboost.data.unseen import WidenedColumns, lacks_missing_bin, with_missing_bins


def stays_on_device(X: Table) -> bool:
    """Return whether X is to be binned where it is, as float32 on an accelerator is.

    On a CPU that happens only to test what an accelerator would do.
    """
    if not isinstance(X, jax.Array) or X.dtype != jnp.float32:
        return False
    is_tested = os.environ.get("JAXBOOST_KERNELS") in ("gpu", "tpu")
    return is_tested or next(iter(X.devices())).platform != "cpu"


class _Buckets(NamedTuple):
    """A column's `sketch.Sketch` in a fixed shape, so some buckets are empty."""

    least: Float[Array, "*columns buckets"]
    greatest: Float[Array, "*columns buckets"]
    weight_below: Real[Array, "*columns buckets_and_end"]
    has_missing: Bool[Array, "*columns"]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sketch_columns(
    X: Float[Array, "rows columns"],
    weight: Float[Array, " rows"] | None,
    n_by_weight: int,
    n_by_rank: int,
) -> _Buckets:
    """Divide each column into buckets at even steps of weight, and of rank among its values."""

    def sketch_column(column: Int[Array, ""]) -> _Buckets:
        values = X[:, column]
        is_counted = True if weight is None else weight > 0
        has_missing = jnp.any(jnp.isnan(values) & is_counted)
        values = jnp.where(is_counted, values, jnp.nan)
        if weight is None:
            values = jnp.sort(values)
            weight_below = jnp.arange(len(X) + 1)
        else:
            values, sorted_weight = jax.lax.sort((values, weight), num_keys=1)
            weight_below = jnp.append(0, jnp.cumsum(sorted_weight))
        n_present = jnp.sum(~jnp.isnan(values))
        ranks = jnp.cumsum(jnp.append(False, values[1:] != values[:-1]))
        last_rank = ranks[jnp.maximum(n_present - 1, 0)]

        steps = jnp.arange(n_by_weight)
        weight_per_step = weight_below[n_present] / n_by_weight
        row_at_step = jnp.searchsorted(weight_below, steps * weight_per_step, "right") - 1
        all_values_fit = last_rank < n_by_weight
        by_weight = jnp.where(all_values_fit, steps, ranks[row_at_step])
        # Heavy values may take nearly all of those steps, so others are taken by rank.
        by_rank = (jnp.linspace(0, 1, n_by_rank) * last_rank).astype(by_weight.dtype)
        # The value after each step starts a bucket too, which parts a heavy value from the rest.
        first_ranks = jnp.sort(jnp.concatenate([by_weight, by_weight + 1, by_rank]))
        first_rows = jnp.minimum(jnp.searchsorted(ranks, first_ranks), n_present)
        bounds = jnp.append(first_rows, n_present)
        return _Buckets(
            least=values[bounds[:-1]],
            greatest=values[bounds[1:] - 1],
            weight_below=weight_below[bounds],
            has_missing=has_missing,
        )

    return jax.lax.map(sketch_column, jnp.arange(X.shape[1]))


def features_on_device(
    X: Float[Array, "rows columns"],
    weight: Weights,
    max_bin: int,
    choose: ChooseCuts,
    by_rank: bool = True,
) -> list[SubFeature]:
    """Find the features as `quantiles.find_features` does. Only sketches come to the host."""
    device_weight = None if weight is None else jnp.asarray(weight, jnp.float32)
    size = min(sketch.VALUES_PER_BIN * max_bin, len(X))
    buckets = jax.device_get(_sketch_columns(X, device_weight, size, size if by_rank else 0))
    features: list[SubFeature] = []
    for column in range(X.shape[1]):
        bucket_weights = np.diff(buckets.weight_below[column]).astype(float)
        is_used = bucket_weights > 0
        column_sketch = sketch.Sketch(
            least=buckets.least[column, is_used],
            greatest=buckets.greatest[column, is_used],
            weights=bucket_weights[is_used],
            has_missing=buckets.has_missing[column],
            is_exact=False,
        )
        features += sketch.features_of_sketch(column, column_sketch, max_bin, choose)
    return features


def cuts_on_device(X: Float[Array, "rows columns"], weight: Weights, max_bin: int) -> Cuts:
    """Find cuts as `quantiles.find_cuts` does, without moving the table to the host."""
    return pack_midway(features_on_device(X, weight, max_bin, fair_cuts), np.dtype(np.float32))


class DeviceCuts(NamedTuple):
    """`Cuts` as a rectangle of floats, each row padded with infinity."""

    values: Float[Array, "features 256"]
    counts: Int32[Array, " features"]
    has_missing: Bool[Array, " features"]
    column_of_feature: Int32[Array, " features"]
    missing: Float[Array, " columns"]  # the value that means missing, once for each column
    extra_features: Int32[Array, " trained_features"] | None = None  # as in `WidenedColumns`


def sentinels_of(schema: Schema) -> Float[np.ndarray, " columns"]:
    """Return the value that means missing in each column. Codes and seconds have only NaN."""
    sentinels = np.full(schema.n_features, schema.missing)
    sentinels[[*schema.coded, *schema.times]] = np.nan
    return sentinels


def device_cuts(cuts: Cuts, schema: Schema, dtype: np.dtype) -> DeviceCuts:
    """Lay out the cuts for `bin_on_device`, in that type. They stay on the host until used."""
    places = cuts.starts[:, None] + np.minimum(np.arange(MAX_BINS), cuts.counts[:, None])
    with np.errstate(over="ignore"):
        values = cuts.values[places].astype(dtype)
        sentinels = sentinels_of(schema).astype(dtype)
    return DeviceCuts(
        values=as_field(values),
        counts=as_field(cuts.counts),
        has_missing=as_field(cuts.has_missing),
        column_of_feature=as_field(cuts.column_of_feature),
        missing=as_field(sentinels),
    )


def safe_precision(cuts: Cuts, widest: np.dtype) -> np.dtype | None:
    """Return the type in which to compare with the cuts; None if it would merge values across one.

    `widest` is JAX's widest float, which depends on its x64 mode.
    """
    needed = np.result_type(cuts.values.dtype, np.float32)
    dtype = needed if needed.itemsize < widest.itemsize else widest
    if dtype == np.float32 and cuts.is_ambiguous_in_float32[cuts.is_cut].any():
        return None
    return dtype


def for_device(cuts: Cuts, schema: Schema, widest: np.dtype) -> DeviceCuts | None:
    """Lay out training cuts for routing traced rows; None if floats cannot stand for the columns.

    Traced rows cannot be searched for missing values, so every feature gets a bin for them.
    """
    dtype = safe_precision(cuts, widest)
    if dtype is None or schema.coded:
        return None
    widened, extra_features = with_missing_bins(cuts, lacks_missing_bin(cuts))
    return device_cuts(widened, schema, dtype)._replace(extra_features=jnp.asarray(extra_features))


@functools.partial(jax.jit, static_argnums=2)
def bin_on_device(
    X: Shaped[Array, "rows columns"], cuts: DeviceCuts, n_padded: int = 0
) -> Columns | WidenedColumns:
    """Bin a table in JAX, and pad it to `n_padded` rows, or by default to a whole block."""
    if X.ndim != 2 or X.shape[1] != len(cuts.missing):
        raise ValueError(f"X has shape {X.shape}, but training had {len(cuts.missing)} features")
    dtype = jnp.float32 if X.dtype == jnp.float32 else cuts.values.dtype

    def search(boundaries: Array, values: Array) -> Int32[Array, " rows"]:
        bins = jnp.searchsorted(boundaries, values, "right", method="scan_unrolled")
        return bins.astype(jnp.int32)

    def compare(boundaries: Array, values: Array) -> Int32[Array, " rows"]:
        return (values >= boundaries[0]).astype(jnp.int32)

    def bin_feature(feature: tuple[Array, Array, Array, Array]) -> UInt8[Array, " rows"]:
        boundaries, n_cuts, has_missing, column = feature
        values = X[:, column].astype(dtype)
        # An extra feature, like a flag, has one cut and needs no search.
        bins = jax.lax.cond(n_cuts > 1, search, compare, boundaries.astype(dtype), values)
        is_missing = jnp.isnan(values) | (values == cuts.missing[column].astype(dtype))
        last_bin = n_cuts + has_missing
        return jnp.where(is_missing, last_bin, jnp.minimum(bins, n_cuts)).astype(jnp.uint8)

    features = (cuts.values, cuts.counts, cuts.has_missing, cuts.column_of_feature)
    by_feature = jax.lax.map(bin_feature, features)
    padding = n_padded - len(X) if n_padded else -len(X) % BLOCK
    columns = dense_columns(jnp.pad(by_feature, ((0, 0), (0, padding))))
    if cuts.extra_features is None:
        return columns
    return WidenedColumns(columns=columns, extra_features=cuts.extra_features)
