"""Leaf values and split scores, as XGBoost defines them.

A leaf's value w minimises G·w + ½(H + λ)·w² + α|w|, where G and H are the sums of its rows'
gradients and curvatures. Its score is twice the decrease that this brings, G² / (H + λ) if α is 0.
A split's gain is its children's scores less its node's (Chen and Guestrin 2016, equation 7).

A leaf has a value for each of `width` outputs, and H is either a diagonal or a full matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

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
Bounds = Float[Array, "2 *#nodes"]  # the least and the greatest step


def as_channels(
    gradient: Float[Array, "width rows"], curvature: Float[Array, "*widths rows"]
) -> Float[Array, "channels rows"]:
    """Stack the gradients and the curvatures, of which a matrix gives its upper triangle."""
    packed = curvature if curvature.ndim == 2 else curvature[np.triu_indices(len(gradient))]
    return jnp.concatenate([gradient, packed])


def _triangle_index(width: int) -> np.ndarray:
    """Where each entry of a symmetric matrix is among those of its upper triangle."""
    index = np.zeros((width, width), int)
    index[np.triu_indices(width)] = np.arange(width * (width + 1) // 2)
    return np.maximum(index, index.T)


def _sum_without_wrong_fusion(terms: PerOutput, can_be_nonzero: Array) -> PerNode:
    """Sum over outputs, through a mask that changes no term.

    On a CPU, JAX 0.10 can return garbage for two sums of products that share a broadcast factor.
    The compiler option that prevents it does not reach code inside a user's `jit`.
    """
    return jnp.where(can_be_nonzero, terms, 0).sum(axis=0)


def _diagonal_score(G: PerOutput, H: PerOutput, penalties: Penalties) -> PerNode:
    """The score of a leaf whose outputs are independent: the weighted sum of theirs."""
    if len(G) == 1:
        return leaf_score(G, H, penalties, -jnp.inf)[0]
    # An output with too little curvature only sits this leaf out.
    scores = penalties.emphasis * leaf_score(G, H, penalties, 0)
    return _sum_without_wrong_fusion(scores, has_curvature(H, penalties))


def _regularised(H: linalg.Matrices, penalties: Penalties) -> linalg.Matrices:
    """H + λI."""
    return linalg.with_diagonal(H, linalg.diagonal(H) + penalties.l2)


def _has_full_curvature(H: linalg.Matrices, penalties: Penalties) -> Bool[Array, "*nodes"]:
    """Whether the outputs' curvatures, as shares of their least ones, sum to 1 or more."""
    diagonal = linalg.diagonal(H)
    shares = jnp.where(diagonal > 0, diagonal / penalties.min_curvature, 0)
    return (diagonal > 0).any(axis=0) & (shares.sum(axis=0) >= 1)


class Criterion(NamedTuple):
    """The quadratic model of the loss, for one layout of the channels."""

    penalties: Penalties
    is_full: bool  # whether H is a matrix
    counts_rows: bool  # whether the last channel is a count
    # Replaces the gain: a function of one candidate's two sides, each (G, H, count), and of λ.
    custom_gain: Callable[..., Array] | None = None

    @property
    def is_plain(self) -> bool:
        """Whether a side's score is `leaf_score` of one output."""
        return len(self.penalties.l2) == 1 and not self.is_full and self.custom_gain is None

    def unpack(self, sums: Sums) -> tuple[PerOutput, Array, Penalties]:
        """Give G and H, and the penalties in a shape that broadcasts with them."""
        width = len(self.penalties.l2)
        shape = (width, *(1,) * (sums.ndim - 1))
        penalties = jax.tree.map(lambda penalty: penalty.reshape(shape), self.penalties)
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
        """A single output's step, clipped to the bounds that monotone constraints put on it."""
        G, H, penalties = self.unpack(sums)
        return jnp.clip(leaf_step(G, H, penalties)[0], bounds[0], bounds[1])

    def _bounded_score(self, sums: Sums, bounds: Bounds | None) -> PerNode:
        """The score -(2G + (H + λ)·w)·w of the bounded step w; with no bounds, `score`."""
        score = self.score(sums)
        if bounds is None:
            return score
        step = self.bounded_step(sums, bounds)
        G = sums[0]
        curvature = sums[1] + self.penalties.l2[0]
        return jnp.where(score > -jnp.inf, -(2 * G + curvature * step) * step, score)

    def _flat_side(self, sums: Sums) -> tuple[Array, Array, Array]:
        """Give (G, H, count) as `custom_gain` takes them, with all candidates on the last axis."""
        flat = sums.reshape(len(sums), -1)
        G, H, _ = self.unpack(flat)
        return G, H, flat[-1]

    def split_scores(
        self, left: Sums, right: Sums, bounds: Bounds | None = None, directions: Array | int = 0
    ) -> PerNode:
        """Score candidate splits; -inf for one that is not allowed.

        A split's gain is this less the `baseline` of its node. Under monotone constraints, the step
        must not fall from left to right where the direction is 1, nor rise where it is -1.
        """
        scores = self._bounded_score(left, bounds) + self._bounded_score(right, bounds)
        if bounds is not None:
            rise = self.bounded_step(right, bounds) - self.bounded_step(left, bounds)
            scores = jnp.where(directions * rise >= 0, scores, -jnp.inf)
        if self.custom_gain is None:
            return scores
        gain_of_each = jax.vmap(self.custom_gain, (-1, -1, None))
        gains = gain_of_each(self._flat_side(left), self._flat_side(right), self.penalties.l2)
        gains = gains.reshape(scores.shape)
        has_rows = (self.cover(left) > 0) & (self.cover(right) > 0)
        return jnp.where((scores > -jnp.inf) & has_rows & (gains < jnp.inf), gains, -jnp.inf)

    def baseline(self, sums: Sums, bounds: Bounds | None) -> PerNode:
        """The score that a split must beat: its node's own, or 0 under a custom gain."""
        return (
            self._bounded_score(sums, bounds)
            if self.custom_gain is None
            else jnp.zeros_like(sums[0])
        )

    def might_split(self, sums: Sums) -> Bool[Array, "*nodes"]:
        """False for a node that cannot hold two leaves, so that it need not be searched."""
        halves = sums * (0.5 + 1e-6)  # with room for rounding
        is_large = jnp.ones(sums.shape[1:], bool)
        if len(self.penalties.l2) == 1:
            is_large &= halves[1] >= self.penalties.min_curvature[0]
        if self.counts_rows:
            is_large &= halves[-1] >= self.penalties.min_count[0]
        return is_large

    def ordering(self) -> Ordering:
        """Tell the kernels how to sort categories."""
        width = len(self.penalties.l2)
        channels = width + (_triangle_index(width).diagonal() if self.is_full else np.arange(width))
        return jnp.stack(
            [channels.astype(np.float32), self.penalties.l2, self.penalties.min_ranked]
        )

    def cover(self, sums: Sums) -> PerNode:
        """The curvature in each node, summed over outputs."""
        _, H, _ = self.unpack(sums)
        return (linalg.diagonal(H) if self.is_full else H).sum(axis=0)

    def least_gain(self, parent_score: PerNode) -> PerNode:
        """The gain that a split needs: γ, or a share of its node's score if that is more."""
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
