"""Losses for the order of the rows within each group. Labels are grades of relevance."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Real

from jaxboost.objectives.library.checks import labels
from jaxboost.objectives.objective import Objective

Scalar = Float[Array, ""]
PerRow = Real[Array, " rows"]
Mask = Bool[Array, " rows"]


def _misorder(pred: PerRow, y: PerRow, mask: Mask) -> Float[Array, "better worse"]:
    """The log loss of each pair that has a right order."""
    is_pair = (y[:, None] > y[None]) & mask[:, None] & mask[None]
    return jnp.where(is_pair, jax.nn.softplus(pred[None] - pred[:, None]), 0)


def pairwise() -> Objective:
    """RankNet: the log loss of every pair with different labels, per row of the group."""

    def loss(pred: PerRow, y: PerRow, mask: Mask) -> Scalar:
        return _misorder(pred, y, mask).sum() / mask.sum()

    return Objective(loss, coupling="group", metrics="ndcg")


def ndcg() -> Objective:
    """A smooth stand-in for 1 - NDCG, with gains 2**y - 1.

    Each row's discount is taken at a soft rank, which grows with the log loss of its pairs.
    """

    def loss(pred: PerRow, y: PerRow, mask: Mask) -> Scalar:
        gain = jnp.where(mask, 2.0**y - 1, 0)
        ideal = jnp.sum(-jnp.sort(-gain) / jnp.log2(jnp.arange(len(y)) + 2.0))
        at_stake = (gain[:, None] - gain[None]) / jnp.where(ideal > 0, ideal, 1)
        return jnp.log1p(jnp.sum(at_stake * _misorder(pred, y, mask)))

    valid = labels("grades from 0 to 31", lambda y: (y >= 0) & (y < 32))
    return Objective(loss, coupling="group", metrics="ndcg", check_labels=valid)
