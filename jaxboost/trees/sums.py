"""Sums over rows that do not depend on the order of addition, in float32 or float64."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxboost.trees.kernels.layout import Kernels


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 3))
def sum_by_leaf(
    kernels: Kernels,
    channels: Float[Array, "channels rows"],
    leaves: Int32[Array, " rows"] | None,
    n_nodes: int,
) -> Float[Array, "channels nodes"]:
    """Each channel's sum in each leaf; NaN throughout for a channel that is not finite.

    With no `leaves`, every row is in node 0.
    """
    if channels.dtype == jnp.float32:
        return kernels.sum_by_leaf(channels, leaves, n_nodes)[0]
    # The kernels take and give float32, so each float64 passes as a rounded part and a remainder.
    rounded = lax.reduce_precision(channels, exponent_bits=8, mantissa_bits=23)
    parts = jnp.concatenate([rounded, channels - rounded]).astype(jnp.float32)
    rounded_sums, remainders = kernels.sum_by_leaf(parts, leaves, n_nodes).astype(jnp.float64)
    sums = rounded_sums + remainders
    return sums[: len(channels)] + sums[len(channels) :]


@sum_by_leaf.defjvp
def _sum_by_leaf_jvp(
    kernels: Kernels,
    n_nodes: int,
    primals: tuple[Array, Array | None],
    tangents: tuple[Array, Array | None],
) -> tuple[Array, Array]:
    """Sum the tangents in plain JAX, which can transpose that."""
    channels, leaves = primals
    change, _ = tangents
    if leaves is None:
        summed = change.sum(axis=1, keepdims=True)
    else:
        summed = jax.ops.segment_sum(change.T, leaves, n_nodes).T
    return sum_by_leaf(kernels, channels, leaves, n_nodes), summed
