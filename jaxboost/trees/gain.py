"""Leaf values and split scores, as XGBoost defines them.

A leaf's value w minimises G·w + ½(H + λ)·w² + α|w|, where G and H are the sums of its rows'
gradients and curvatures. Its score is twice the decrease that this brings. A leaf has a value for
each of `width` outputs, and H is either a diagonal or a full matrix.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxboost.trees import linalg
from jaxboost.trees.kernels.layout import Ordering
from jaxboost.trees.penalties import (
    Penalties,
    PerOutput,
    has_curvature,
    if_enough_rows,
    leaf_score,
    leaf_step,
)

# The channels are the gradients, then the curvatures (a matrix's upper triangle), then, if there
# is a least row count, ones.
Sums = Float[Array, "channels *nodes"]
PerNode = Float[Array, "*nodes"]
Bounds = Float[Array, "2 *nodes"]  # the least and the greatest step


def as_channels(
    gradient: Float[Array, "width rows"], curvature: Float[Array, "*widths rows"]
) -> Float[Array, "channels rows"]:
    packed = curvature if curvature.ndim == 2 else curvature[np.triu_indices(len(gradient))]
    return jnp.concatenate([gradient, packed])


def _triangle_index(width: int) -> np.ndarray:
    index = np.zeros((width, width), int)
    index[np.triu_indices(width)] = np.arange(width * (width + 1) // 2)
    return np.maximum(index, index.T)


def _diagonal_score(G: PerOutput, H: PerOutput, penalties: Penalties) -> PerNode:
    if len(G) == 1:
        return leaf_score(G, H, penalties, -jnp.inf)[0]
    # An output with too little curvature only sits this leaf out.
    scores = penalties.emphasis * leaf_score(G, H, penalties, 0)
    # JAX 0.10 miscompiles a bare sum of these products, and a user's `jit` lacks our remedy.
    return jnp.where(has_curvature(H, penalties), scores, 0).sum(axis=0)


def _regularised(H: linalg.Matrices, penalties: Penalties) -> linalg.Matrices:
    return linalg.with_diagonal(H, linalg.diagonal(H) + penalties.l2)


def _has_full_curvature(H: linalg.Matrices, penalties: Penalties) -> Bool[Array, "*nodes"]:
    own = linalg.diagonal(H)
    return (own > 0).any(axis=0) & (
        jnp.where(own > 0, own / penalties.min_curvature, 0).sum(axis=0) >= 1
    )


class Criterion(NamedTuple):
    """The quadratic model of the loss, for one layout of the channels."""

    penalties: Penalties
    is_full: bool
    counts_rows: bool
    # Replaces the gain: a function of one candidate's two sides, each (G, H, count), and of λ.
    custom_gain: Callable[..., Any] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether a side's score is `leaf_score` of one output."""
        return len(self.penalties.l2) == 1 and not self.is_full and self.custom_gain is None

    def unpack(self, sums: Sums) -> tuple[PerOutput, Array, Penalties]:
        width = len(self.penalties.l2)
        penalties = Penalties(
            *(own.reshape(width, *(1,) * (sums.ndim - 1)) for own in self.penalties)
        )
        H = sums[width + _triangle_index(width)] if self.is_full else sums[width : 2 * width]
        return sums[:width], H, penalties

    def score(self, sums: Sums) -> PerNode:
        """Twice the predicted decrease of the loss; -inf for a leaf that is not allowed."""
        G, H, penalties = self.unpack(sums)
        if self.is_full:
            step, is_convex = linalg.solve(_regularised(H, penalties), G)
            allowed = is_convex & _has_full_curvature(H, penalties)
            score = jnp.where(allowed, (penalties.emphasis * G * step).sum(axis=0), -jnp.inf)
        else:
            score = _diagonal_score(G, H, penalties)
        return if_enough_rows(score[None], sums[-1:], penalties)[0] if self.counts_rows else score

    def bounded_step(self, sums: Sums, bounds: Bounds) -> PerNode:
        """Of a single output."""
        G, H, penalties = self.unpack(sums)
        return jnp.clip(leaf_step(G, H, penalties)[0], bounds[0], bounds[1])

    def _bounded_score(self, sums: Sums, bounds: Bounds | None) -> PerNode:
        score = self.score(sums)
        if bounds is None:
            return score
        step, curvature = self.bounded_step(sums, bounds), sums[1] + self.penalties.l2[0]
        return jnp.where(score > -jnp.inf, -(2 * sums[0] + curvature * step) * step, score)

    def split_scores(
        self, left: Sums, right: Sums, bounds: Bounds | None = None, directions: Any = 0
    ) -> PerNode:
        """A split's gain is this less the `baseline` of its node."""
        scores = self._bounded_score(left, bounds) + self._bounded_score(right, bounds)
        if bounds is not None:
            rise = self.bounded_step(right, bounds) - self.bounded_step(left, bounds)
            scores = jnp.where(directions * rise >= 0, scores, -jnp.inf)
        if self.custom_gain is None:
            return scores
        flat = [own.reshape(len(own), -1) for own in (left, right)]
        sides = [(*self.unpack(own)[:2], own[-1]) for own in flat]
        gains = jax.vmap(self.custom_gain, (-1, -1, None))(*sides, self.penalties.l2)
        gains = gains.reshape(scores.shape)
        has_rows = (self.cover(left) > 0) & (self.cover(right) > 0)
        return jnp.where((scores > -jnp.inf) & has_rows & (gains < jnp.inf), gains, -jnp.inf)

    def baseline(self, sums: Sums, bounds: Bounds | None) -> PerNode:
        return (
            self._bounded_score(sums, bounds)
            if self.custom_gain is None
            else jnp.zeros_like(sums[0])
        )

    def might_split(self, sums: Sums) -> Bool[Array, "*nodes"]:
        """False for a node that cannot hold two leaves, so that it need not be searched."""
        halves = sums * (0.5 + 1e-6)
        is_large = jnp.ones(sums.shape[1:], bool)
        if len(self.penalties.l2) == 1:
            is_large &= halves[1] >= self.penalties.min_curvature[0]
        return (
            is_large & (halves[-1] >= self.penalties.min_count[0]) if self.counts_rows else is_large
        )

    def ordering(self) -> Ordering:
        width = len(self.penalties.l2)
        channels = width + (_triangle_index(width).diagonal() if self.is_full else np.arange(width))
        return jnp.stack(
            [channels.astype(np.float32), self.penalties.l2, self.penalties.min_ranked]
        )

    def cover(self, sums: Sums) -> PerNode:
        """The curvature in each node, summed over outputs."""
        H = self.unpack(sums)[1]
        return (linalg.diagonal(H) if self.is_full else H).sum(axis=0)

    def least_gain(self, parent_score: PerNode) -> PerNode:
        return jnp.maximum(
            self.penalties.min_gain[0], self.penalties.min_relative_gain[0] * parent_score
        )

    def value(self, sums: Float[Array, "channels nodes"]) -> Float[Array, "width nodes"]:
        """The step before shrinkage; 0 where there is too little curvature or a sum is NaN."""
        finite = jnp.isfinite(sums).all(axis=0)
        G, H, penalties = self.unpack(jnp.where(finite[None], sums, 0))
        if not self.is_full:
            return leaf_step(G, H, penalties)
        step = -linalg.least_norm_solve(_regularised(H, penalties), G)
        excess = jnp.maximum(jnp.abs(step) / penalties.max_step, 1).max(axis=0)
        return jnp.where(_has_full_curvature(H, penalties)[None], step / excess[None], 0)
