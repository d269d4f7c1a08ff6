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
from jaxboost.data.cuts import MAX_BINS, Cuts, Page, pack_cuts
from jaxboost.data.schema import Schema


def stays_on_device(X: Any) -> bool:
    """Floats on an accelerator do. On a CPU, that is only to test what an accelerator would do."""
    if not isinstance(X, jax.Array) or not jnp.issubdtype(X.dtype, jnp.floating):
        return False
    is_tested = os.environ.get("JAXBOOST_KERNELS") in ("gpu", "tpu")
    return X.dtype == jnp.float32 and (is_tested or next(iter(X.devices())).platform != "cpu")


@functools.partial(jax.jit, static_argnums=2)
def _sketch_columns(X: Array, weight: Array | None, size: int) -> tuple[Array, ...]:
    """`sketch.sketch_of` in fixed shapes: each bucket's first value, and the weight below it."""

    def one(index: Array) -> tuple[Array, ...]:
        column, is_counted = X[:, index], True if weight is None else weight > 0
        has_missing = jnp.any(jnp.isnan(column) & is_counted)
        column = jnp.where(is_counted, column, jnp.nan)
        if weight is None:
            column, below = jnp.sort(column), jnp.arange(len(X) + 1)
        else:
            column, own = jax.lax.sort((column, weight), num_keys=1)
            below = jnp.append(0, jnp.cumsum(own))
        n_present = jnp.sum(~jnp.isnan(column))
        ranks = jnp.cumsum(jnp.append(False, column[1:] != column[:-1]))
        is_exact, buckets = ranks[jnp.maximum(n_present - 1, 0)] < size, jnp.arange(size)
        spaced = jnp.searchsorted(below, buckets * (below[n_present] / size), "right") - 1
        # The value at each step of weight, and the next, which parts a heavy value from the rest.
        chosen = jnp.where(is_exact, buckets, ranks[spaced])
        firsts = jnp.searchsorted(ranks, jnp.sort(jnp.concatenate([chosen, chosen + 1])))
        firsts = jnp.append(jnp.minimum(firsts, n_present), n_present)
        return column[firsts[:-1]], below[firsts], has_missing

    return jax.lax.map(one, jnp.arange(X.shape[1]))


def cuts_on_device(X: Array, weight: np.ndarray | None, max_bin: int) -> Cuts:
    """Only a sketch of each column comes to the host."""
    weights = None if weight is None else jnp.asarray(weight, jnp.float32)
    found = jax.device_get(
        _sketch_columns(X, weights, min(sketch.VALUES_PER_BIN * max_bin, len(X)))
    )
    pages: list[Page] = []
    for index, (values, below, has_missing) in enumerate(zip(*found, strict=True)):
        own = np.diff(below).astype(float)
        pages += sketch.pages_from(
            index, sketch.Sketch(values[own > 0], own[own > 0], has_missing), max_bin
        )
    return pack_cuts(pages, np.dtype(np.float32))


class DeviceCuts(NamedTuple):
    """`Cuts` as a rectangle of floats."""

    values: Float[Array, "features 256"]
    counts: Int32[Array, " features"]
    has_missing: Bool[Array, " features"]
    sources: Int32[Array, " features"]
    missing: Float[Array, " sources"]  # the value that means missing, once for each column


def device_cuts(cuts: Cuts, schema: Schema, dtype: np.dtype) -> DeviceCuts:
    places = cuts.starts[:, None] + np.minimum(np.arange(MAX_BINS), cuts.counts[:, None])
    with np.errstate(over="ignore"):
        values, sentinels = (
            cuts.values[places].astype(dtype),
            np.full(schema.n_features, schema.missing, dtype),
        )
    return DeviceCuts._make((values, cuts.counts, cuts.has_missing, cuts.sources, sentinels))


def for_device(cuts: Cuts, schema: Schema, dtype: np.dtype) -> DeviceCuts | None:
    """The cuts in at most that precision, or None if it would merge values across one."""
    dtype = min(dtype, np.result_type(cuts.values.dtype, np.float32), key=lambda own: own.itemsize)
    return (
        None if dtype == np.float32 and cuts.is_blurred.any() else device_cuts(cuts, schema, dtype)
    )


@functools.partial(jax.jit, static_argnums=2)
def bin_on_device(X: Real[Array, "rows features"], cuts: DeviceCuts, n_padded: int = 0) -> Columns:
    if X.ndim != 2 or X.shape[1] != len(cuts.missing):
        raise ValueError(f"X has shape {X.shape}, but training had {len(cuts.missing)} features")
    dtype = jnp.float32 if X.dtype == jnp.float32 else cuts.values.dtype

    def one(feature: Any) -> Array:
        values, count, has_missing, source = feature
        column = X[:, source].astype(dtype)
        found = jnp.searchsorted(values.astype(dtype), column, "right", method="scan_unrolled")
        is_missing = jnp.isnan(column) | (column == cuts.missing[source].astype(dtype))
        return jnp.where(is_missing, count + has_missing, jnp.minimum(found, count)).astype("u1")

    padding = n_padded - len(X) if n_padded else -len(X) % BLOCK
    return dense_columns(jnp.pad(jax.lax.map(one, cuts[:4]), ((0, 0), (0, padding))))
