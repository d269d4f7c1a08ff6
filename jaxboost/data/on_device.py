"""Binning in JAX, for features that are traced or are on a device already."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Real

from jaxboost.data.bins import BLOCK, Columns
from jaxboost.data.cuts import Cuts


@jax.jit
def bin_on_device(X: Real[Array, "rows features"], cuts: Cuts) -> Columns:
    if X.ndim != 2 or X.shape[1] != len(cuts.counts):
        raise ValueError(f"X has shape {X.shape}, but training had {len(cuts.counts)} features")
    is_narrow = jnp.float32 in (X.dtype, cuts.values.dtype)
    dtype = jnp.float32 if is_narrow else cuts.values.dtype

    def one(column: Array, values: Any, count: Any, has_missing: Any) -> Array:
        found = jnp.minimum(jnp.searchsorted(values, column, side="right"), count)
        return jnp.where(jnp.isnan(column), count + has_missing, found).astype(jnp.uint8)

    bins = jax.vmap(one)(X.T.astype(dtype), cuts.values.astype(dtype), *cuts[1:])
    return Columns(jnp.pad(bins, ((0, 0), (0, -len(X) % BLOCK))))
