"""Sums over rows that do not depend on the order of addition, in float32 or float64."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxboost.trees.kernels.layout import Kernels


def sum_by_leaf(
    kernels: Kernels,
    channels: Sequence[Float[Array, " rows"]],
    leaves: Int32[Array, " rows"] | None,
    n_nodes: int,
) -> Float[Array, "channels nodes"]:
    """Each channel's sum in each leaf. A channel with a value that is not finite is NaN throughout."""
    if channels[0].dtype == jnp.float32:
        return kernels.sum_by_leaf(tuple(channels), leaves, n_nodes)[0]
    rounded = [
        lax.reduce_precision(channel, exponent_bits=8, mantissa_bits=23) for channel in channels
    ]
    remainders = [channel - part for channel, part in zip(channels, rounded, strict=True)]
    parts = tuple(part.astype(jnp.float32) for part in rounded + remainders)
    sums = kernels.sum_by_leaf(parts, leaves, n_nodes).astype(jnp.float64)
    sums = sums[0] + sums[1]
    return sums[: len(channels)] + sums[len(channels) :]


def total(kernels: Kernels, channels: Sequence[Float[Array, " rows"]]) -> Float[Array, " channels"]:
    return sum_by_leaf(kernels, channels, None, 1)[:, 0]
