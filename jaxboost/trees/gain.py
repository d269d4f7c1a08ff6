"""Leaf values and split scores, as XGBoost defines them.

A leaf's value w minimises G·w + ½(H + λ)·w² + α|w|, where G and H are the sums of its rows'
gradients and curvatures. Its score is twice the decrease that this brings.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

Scalar = Float[Array, ""]
# Sums over rows: the gradient, the curvature and, if there is a least row count, that count.
Sums = Float[Array, "channels *nodes"]
GRADIENT, CURVATURE, COUNT = range(3)


class Penalties(NamedTuple):
    """What holds a tree back, in the units of the sums."""

    l2: Scalar
    l1: Scalar
    max_step: Scalar  # inf for no limit
    min_curvature: Scalar
    min_count: Scalar
    min_gain: Scalar
    min_relative_gain: Scalar  # as a fraction of the parent's score


def _clip(value: Float[Array, "*nodes"], bound: Scalar) -> Float[Array, "*nodes"]:
    # Each of these is one instruction, where `jnp.clip` spends several on NaN.
    value = jnp.where(value < bound, value, bound)
    return jnp.where(value > -bound, value, -bound)


def _thresholded(sums: Sums, penalties: Penalties) -> Float[Array, "*nodes"]:
    return sums[GRADIENT] - _clip(sums[GRADIENT], penalties.l1)


def _minimiser(sums: Sums, penalties: Penalties) -> Float[Array, "*nodes"]:
    step = -_thresholded(sums, penalties) / (sums[CURVATURE] + penalties.l2)
    return _clip(step, penalties.max_step)


def _has_curvature(sums: Sums, penalties: Penalties) -> Array:
    return (sums[CURVATURE] > 0) & (sums[CURVATURE] >= penalties.min_curvature)


def leaf_value(sums: Sums, penalties: Penalties) -> Float[Array, "*nodes"]:
    """The step before shrinkage; 0 where there is too little curvature or a sum is NaN."""
    usable = _has_curvature(sums, penalties) & ~jnp.isnan(sums[GRADIENT])
    return jnp.where(usable, _minimiser(sums, penalties), 0)


def leaf_score(sums: Sums, penalties: Penalties) -> Float[Array, "*nodes"]:
    """Twice the predicted decrease of the loss; -inf for a leaf that is not allowed."""
    step = _minimiser(sums, penalties)
    # XGBoost leaves α out of the score as soon as steps are limited, and so do we.
    limited_slope = 2 * sums[GRADIENT] + (sums[CURVATURE] + penalties.l2) * step
    slope = jnp.where(penalties.max_step < jnp.inf, limited_slope, _thresholded(sums, penalties))
    allowed = _has_curvature(sums, penalties)
    if len(sums) > COUNT:
        allowed &= sums[COUNT] >= penalties.min_count
    return jnp.where(allowed, -slope * step, -jnp.inf)


def least_gain(
    parent_score: Float[Array, "*nodes"], penalties: Penalties
) -> Float[Array, "*nodes"]:
    """The gain that a split must reach."""
    return jnp.maximum(penalties.min_gain, penalties.min_relative_gain * parent_score)
