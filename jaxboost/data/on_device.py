"""Binning in JAX, for features that are traced or are on a device already."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32, Real

from jaxboost.data.bins import BLOCK, Columns, dense_columns
from jaxboost.data.cuts import MAX_BINS, Cuts
from jaxboost.data.schema import Schema


class DeviceCuts(NamedTuple):
    """`Cuts` as a rectangle of floats."""

    values: Float[Array, "features 256"]
    counts: Int32[Array, " features"]
    has_missing: Bool[Array, " features"]
    sources: Int32[Array, " features"]
    missing: Float[Array, " sources"]  # the value that means missing, once for each column


def for_device(cuts: Cuts, schema: Schema, dtype: np.dtype) -> DeviceCuts | None:
    """The cuts in at most that precision, or None if it would merge values across one."""
    dtype = min(dtype, np.result_type(cuts.values.dtype, np.float32), key=lambda own: own.itemsize)
    if dtype == np.float32 and cuts.is_blurred.any():
        return None
    places = cuts.starts[:, None] + np.minimum(np.arange(MAX_BINS), cuts.counts[:, None])
    with np.errstate(over="ignore"):
        values, sentinels = (
            cuts.values[places].astype(dtype),
            np.full(schema.n_features, schema.missing, dtype),
        )
    return DeviceCuts._make((values, cuts.counts, cuts.has_missing, cuts.sources, sentinels))


@jax.jit
def bin_on_device(X: Real[Array, "rows features"], cuts: DeviceCuts) -> Columns:
    if X.ndim != 2 or X.shape[1] != len(cuts.missing):
        raise ValueError(f"X has shape {X.shape}, but training had {len(cuts.missing)} features")
    dtype = jnp.float32 if X.dtype == jnp.float32 else cuts.values.dtype

    def one(feature: Any) -> Array:
        values, count, has_missing, source = feature
        column = X[:, source].astype(dtype)
        found = jnp.searchsorted(values.astype(dtype), column, "right", method="scan_unrolled")
        is_missing = jnp.isnan(column) | (column == cuts.missing[source].astype(dtype))
        return jnp.where(is_missing, count + has_missing, jnp.minimum(found, count)).astype("u1")

    return dense_columns(jnp.pad(jax.lax.map(one, cuts[:4]), ((0, 0), (0, -len(X) % BLOCK))))
