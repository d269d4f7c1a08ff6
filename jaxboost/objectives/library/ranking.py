"""Losses for the order of the rows within each group. Labels are grades of relevance.

A group weighs the mean of its rows' weights. Within it, a pair weighs the product of its two rows'
weights, each relative to that mean.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Real

from jaxboost.objectives.library.checks import labels
from jaxboost.objectives.objective import Objective

Scalar = Float[Array, ""]
PerRow = Real[Array, " rows"]
Mask = Bool[Array, " rows"]
Pairs = Float[Array, "better worse"]


def _misorder(pred: PerRow, y: PerRow, mask: Mask) -> Pairs:
    """Return log(1 + exp(f_j - f_i)) for each pair with y_i > y_j, and 0 for other pairs."""
    is_pair = (y[:, None] > y[None]) & mask[:, None] & mask[None]
    return jnp.where(is_pair, jax.nn.softplus(pred[None] - pred[:, None]), 0)


def _weighted(
    group_loss: Callable[[Pairs], Scalar], misorder: Pairs, mask: Mask, weight: PerRow | int
) -> Scalar:
    """Return `group_loss` of the pairs' losses, with the pairs' and the group's weights."""
    if jnp.ndim(weight) == 0:  # the data has none
        return group_loss(misorder)
    group_weight = jnp.where(mask, weight, 0).sum() / mask.sum()
    relative = weight / group_weight
    return group_weight * group_loss(relative[:, None] * relative[None] * misorder)


def pairwise() -> Objective:
    """RankNet's loss (Burges et al. 2005), per row of the group.

    It is the sum of log(1 + exp(f_j - f_i)) over the pairs of rows with y_i > y_j.
    """

    def loss(pred: PerRow, y: PerRow, mask: Mask, sample_weight: PerRow | int = 1) -> Scalar:
        def per_row(misorder: Pairs) -> Scalar:
            return misorder.sum() / mask.sum()

        return _weighted(per_row, _misorder(pred, y, mask), mask, sample_weight)

    return Objective(loss, coupling="group", metrics="ndcg")


def ndcg() -> Objective:
    """A smooth stand-in for 1 - NDCG, with gains 2**y - 1.

    A group's loss is log(1 + Σ (gain_i - gain_j)·log(1 + exp(f_j - f_i)) / ideal DCG), where the
    sum is over the pairs of rows with y_i > y_j.
    """

    def loss(pred: PerRow, y: PerRow, mask: Mask, sample_weight: PerRow | int = 1) -> Scalar:
        gain = jnp.where(mask, 2.0**y - 1, 0)
        ideal_dcg = jnp.sum(-jnp.sort(-gain) / jnp.log2(jnp.arange(len(y)) + 2.0))
        at_stake = (gain[:, None] - gain[None]) / jnp.where(ideal_dcg > 0, ideal_dcg, 1)

        def shortfall(misorder: Pairs) -> Scalar:
            return jnp.log1p(jnp.sum(at_stake * misorder))

        return _weighted(shortfall, _misorder(pred, y, mask), mask, sample_weight)

    valid = labels("grades from 0 to 31", lambda y: (y >= 0) & (y < 32))
    return Objective(loss, coupling="group", metrics="ndcg", check_labels=valid)
