"""One output's leaf value and score under the penalties.

JAX traces these functions, and Numba compiles the same ones for the CPU's vectors. So they use only
arithmetic, comparisons and `where`, with no plain number on the left of an operator.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

PerOutput = Float[Array, "width *nodes"]


class Penalties(NamedTuple):
    """What holds a tree back, in the units of the sums, for each output."""

    l2: Float[Array, " width"]
    l1: Float[Array, " width"]
    max_step: Float[Array, " width"]  # inf for no limit
    min_curvature: Float[Array, " width"]
    min_ranked: Float[Array, " width"]  # a category with less curvature is sorted as 0
    emphasis: Float[Array, " width"]  # multiplies the output's part of a shared score
    min_count: Float[Array, " width"]
    min_gain: Float[Array, " width"]
    min_relative_gain: Float[Array, " width"]  # as a fraction of the parent's score


def where(
    condition: Bool[Array, "width *nodes"], if_true: PerOutput, if_false: PerOutput | float
) -> PerOutput:
    """`jnp.where`, under a name that the CPU kernels can define for their vectors."""
    return jnp.where(condition, if_true, if_false)


def clip(value: PerOutput, bound: PerOutput) -> PerOutput:
    """Limit a value to [-bound, bound]."""
    # Each of these is one instruction, where `jnp.clip` spends several on NaN.
    value = where(value < bound, value, bound)
    return where(value > -bound, value, -bound)


def has_curvature(H: PerOutput, penalties: Penalties) -> Bool[Array, "width *nodes"]:
    """Whether a node has enough curvature to be a leaf."""
    return (H > 0) & (penalties.min_curvature <= H)


def leaf_step(G: PerOutput, H: PerOutput, penalties: Penalties) -> PerOutput:
    """The value w that minimises G·w + ½(H + λ)·w² + α|w|, within the limit on steps.

    It is -G / (H + λ) (Chen and Guestrin 2016, equation 5), once G has been moved α towards 0.
    A node with too little curvature gets 0.
    """
    allowed = has_curvature(H, penalties)
    step = -(G - clip(G, penalties.l1)) / where(allowed, H + penalties.l2, 1)
    return where(allowed, clip(step, penalties.max_step), 0)


def leaf_score(G: PerOutput, H: PerOutput, penalties: Penalties, otherwise: float) -> PerOutput:
    """Twice the decrease of the loss that `leaf_step` predicts.

    With no α and no limit it is G² / (H + λ) (Chen and Guestrin 2016, equation 6). A node with too
    little curvature gets `otherwise`.
    """
    # The pull is the gradient that would give the right step if there were no α and no limit.
    pull = clip(G - clip(G, penalties.l1), penalties.max_step * (H + penalties.l2))
    # XGBoost leaves α out of the score as soon as steps are limited, and so do we.
    slope = where(penalties.max_step < jnp.inf, G * 2 - pull, pull)
    # The quotient is used once, or XLA would write it to memory.
    return where(has_curvature(H, penalties), slope * (pull / (H + penalties.l2)), otherwise)


def if_enough_rows(score: PerOutput, count: PerOutput, penalties: Penalties) -> PerOutput:
    """Give the score, or -inf for a node with too few rows."""
    return where(count >= penalties.min_count, score, -jnp.inf)
