"""The built-in row samplers. Each gives how many times every row counts in a round."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, Integer

from jaxboost.boosting.draws import sample_rows, uniform_draws
from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.loss import BoundLoss, PerRow, diagonal
from jaxboost.boosting.parts import Key, Quadratic, RowCounts, Sampler
from jaxboost.objectives.bound import Margins

_MAX_REPEATS = 10  # more have a chance of 1e-8
_BUCKET_SHIFT = 20  # keeps a float32's exponent and three more bits, so buckets are 9% wide
_N_BUCKETS = 1 << (31 - _BUCKET_SHIFT)


@dataclasses.dataclass(frozen=True)
class Uniform:
    """Keeps each row, or group of rows, with chance `subsample` (Friedman 2002)."""

    def draw(
        self, key: Key, loss: BoundLoss, margins: Margins, quadratic: Quadratic, hyper: Hyperparams
    ) -> RowCounts:
        return sample_rows(key, lax.stop_gradient(hyper.subsample), _units(loss))


@dataclasses.dataclass(frozen=True)
class Bootstrap:
    """Draws Poisson counts, which are the bootstrap's for many rows, and need no pass over all."""

    def draw(
        self, key: Key, loss: BoundLoss, margins: Margins, quadratic: Quadratic, hyper: Hyperparams
    ) -> RowCounts:
        draws = uniform_draws(key, _units(loss))
        mean = lax.stop_gradient(hyper.subsample)
        repeats = jnp.zeros_like(margins[0])
        chance = jnp.exp(-mean)
        chance_of_fewer = chance
        for count in range(1, _MAX_REPEATS + 1):
            repeats = repeats + (draws >= chance_of_fewer)
            chance = chance * mean / count
            chance_of_fewer = chance_of_fewer + chance
        return repeats


@dataclasses.dataclass(frozen=True)
class Goss:
    """Keeps the steepest `top_rate` of the rows, and draws `other_rate` of all from the rest.

    This is gradient-based one-side sampling (Ke et al. 2017).
    """

    def draw(
        self, key: Key, loss: BoundLoss, margins: Margins, quadratic: Quadratic, hyper: Hyperparams
    ) -> RowCounts:
        loss, gradient, hyper = lax.stop_gradient((loss, quadratic.gradient, hyper))
        buckets = _bucket_by_size(loss, loss.weighted(jnp.abs(gradient).sum(axis=0)))
        room_at_top = hyper.top_rate * buckets.counts.sum() - buckets.counts_above
        share_in_top = jnp.clip(room_at_top / jnp.maximum(buckets.counts, 1), 0, 1)
        otherwise = jnp.minimum(hyper.other_rate / jnp.maximum(1 - hyper.top_rate, 1e-9), 1)
        chances = share_in_top + (1 - share_in_top) * otherwise
        return _draw_unbiased(key, loss, chances[buckets.of_row])


@dataclasses.dataclass(frozen=True)
class GradientBased:
    """Keeps rows with chances in proportion to √(g² + 0.1 h²), capped at 1, of mean `subsample`.

    This is minimal variance sampling (Ibragimov and Gusev 2019).
    """

    def draw(
        self, key: Key, loss: BoundLoss, margins: Margins, quadratic: Quadratic, hyper: Hyperparams
    ) -> RowCounts:
        loss, quadratic, hyper = lax.stop_gradient((loss, quadratic, hyper))
        g, h = quadratic.gradient, diagonal(quadratic.curvature)
        sizes = loss.weighted(jnp.hypot(g, 0.1**0.5 * h).sum(axis=0))
        buckets = _bucket_by_size(loss, sizes)
        # If the buckets above one are certain, the rest share what is left. Take the least scale.
        room = hyper.subsample * buckets.counts.sum() - buckets.counts_above
        total_below = jnp.cumsum(buckets.totals)
        scale = jnp.where((room > 0) & (total_below > 0), total_below / room, jnp.inf).min()
        chances = jnp.where(scale < jnp.inf, jnp.minimum(sizes / scale, 1), 1)
        return _draw_unbiased(key, loss, chances)


SAMPLERS: dict[str, Sampler] = {
    "uniform": Uniform(),
    "bootstrap": Bootstrap(),
    "goss": Goss(),
    "gradient_based": GradientBased(),
}


def _units(loss: BoundLoss) -> Integer[Array, " rows"]:
    """Number the things that are drawn: groups if the loss has any, and else rows."""
    rows = loss.rows
    if rows.groups is not None:
        return rows.groups.ids
    return jnp.arange(len(rows.y), dtype=jnp.uint32) if rows.shard is None else rows.shard.numbers


def _draw_unbiased(key: Key, loss: BoundLoss, chances: PerRow) -> RowCounts:
    """Keep each row with its chance, and weigh it by the inverse of that."""
    is_drawn = uniform_draws(key, _units(loss)) < chances
    return jnp.where(is_drawn, 1 / chances, 0)


class _Buckets(NamedTuple):
    of_row: Int32[Array, " rows"]
    counts: Float[Array, " buckets"]
    totals: Float[Array, " buckets"]

    @property
    def counts_above(self) -> Float[Array, " buckets"]:
        return jnp.cumsum(self.counts[::-1])[::-1] - self.counts


def _bucket_by_size(loss: BoundLoss, sizes: PerRow) -> _Buckets:
    """Group rows of nearly equal size, so that one pass stands in for a sort."""
    bits = lax.bitcast_convert_type(sizes.astype(jnp.float32), jnp.int32)
    bucket_of_row = (bits >> _BUCKET_SHIFT) & (_N_BUCKETS - 1)
    ones = (loss.rows.weight > 0).astype(sizes.dtype)
    counts, totals = loss.sums_by_leaf((ones, sizes), bucket_of_row, _N_BUCKETS)
    return _Buckets(bucket_of_row, counts, totals)
