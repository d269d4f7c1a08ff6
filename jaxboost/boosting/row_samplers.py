"""The built-in row samplers. Each gives how many times every row counts in a tree."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxboost.boosting.leaves import Sample
from jaxboost.boosting.params import Settings
from jaxboost.boosting.problem import Margins, PerRow, Problem
from jaxboost.boosting.sampling import Key, sample_rows, uniform_draws

_MOST_REPEATS = 10  # more have a chance of 1e-8
_BUCKET_SHIFT = 20  # a float32's exponent and three more bits, so buckets are 9% wide
_BUCKETS = 1 << (31 - _BUCKET_SHIFT)


def _units(problem: Problem) -> Array:
    rows = problem.rows
    if rows.groups is not None:
        return rows.groups.ids
    return jnp.arange(len(rows.y), dtype=jnp.uint32) if rows.shard is None else rows.shard.numbers


def uniform(problem: Problem, settings: Settings, key: Key, g: Margins, h: Margins) -> Sample:
    return sample_rows(key, settings.subsample, _units(problem))


def bootstrap(problem: Problem, settings: Settings, key: Key, g: Margins, h: Margins) -> Sample:
    """Poisson counts, which are the bootstrap's for many rows and need no pass over all of them."""
    draws, mean = uniform_draws(key, _units(problem)), settings.subsample
    repeats, chance = jnp.zeros_like(g[0]), jnp.exp(-mean)
    below = chance
    for count in range(1, _MOST_REPEATS + 1):
        repeats, chance = repeats + (draws >= below), chance * mean / count
        below = below + chance
    return repeats


def _by_size(
    problem: Problem, sizes: PerRow
) -> tuple[Int32[Array, " rows"], Float[Array, "2 buckets"]]:
    """Each row's bucket, and the count and total of each. One pass then stands in for a sort."""
    buckets = (
        lax.bitcast_convert_type(sizes.astype(jnp.float32), jnp.int32) >> _BUCKET_SHIFT
        & _BUCKETS - 1
    )
    counted = (problem.rows.weight > 0).astype(sizes.dtype)
    return buckets, problem.sum_by_leaf((counted, sizes), buckets, _BUCKETS)


def _with_chances(problem: Problem, key: Key, chances: PerRow) -> Sample:
    is_drawn = uniform_draws(key, _units(problem)) < chances
    return jnp.where(is_drawn, 1 / chances, 0)


def goss(problem: Problem, settings: Settings, key: Key, g: Margins, h: Margins) -> Sample:
    """The steepest `top_rate` of the rows, and `other_rate` of all, drawn from the rest."""
    buckets, (counts, _) = _by_size(problem, problem.weighted(jnp.abs(g).sum(axis=0)))
    steeper = jnp.cumsum(counts[::-1])[::-1] - counts
    in_top = jnp.clip((settings.top_rate * counts.sum() - steeper) / jnp.maximum(counts, 1), 0, 1)
    otherwise = jnp.minimum(settings.other_rate / jnp.maximum(1 - settings.top_rate, 1e-9), 1)
    return _with_chances(problem, key, (in_top + (1 - in_top) * otherwise)[buckets])


def gradient_based(
    problem: Problem, settings: Settings, key: Key, g: Margins, h: Margins
) -> Sample:
    """Chances in proportion to √(g² + 0.1 h²), capped at 1, whose mean is `subsample`."""
    sizes = problem.weighted(jnp.hypot(g, 0.1**0.5 * h).sum(axis=0))
    counts, totals = _by_size(problem, sizes)[1]
    # If the buckets above one are certain, the rest share what is left. The least such scale is it.
    room = settings.subsample * counts.sum() - (jnp.cumsum(counts[::-1])[::-1] - counts)
    below = jnp.cumsum(totals)
    scale = jnp.where((room > 0) & (below > 0), below / room, jnp.inf).min()
    return _with_chances(problem, key, jnp.where(scale < jnp.inf, jnp.minimum(sizes / scale, 1), 1))


SAMPLERS = {own.__name__: own for own in (uniform, bootstrap, goss, gradient_based)}
