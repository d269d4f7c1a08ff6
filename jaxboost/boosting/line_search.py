"""Searching the true loss for the length of a step, for many independent steps at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Multiples = Float[Array, "*steps"]

_GROWTH = 4.0
_SHRINKAGE = 16.0


class _Search(NamedTuple):
    """The best multiple so far lies between `low` and `high`. It is 0 until one lowers the loss."""

    low: Multiples
    best: Multiples
    high: Multiples
    lowest: Multiples  # the change of the loss at `best`
    trial: Multiples


def best_multiples(
    change: Callable[[Multiples], Multiples], slope: Multiples, limit: Multiples, n_trials: int
) -> Multiples:
    """The multiples, up to `limit`, that lower `change` most; `slope` is its derivative at 0.

    Where no trial lowers it, the result is the next that would have been tried, which is shorter.
    """

    def refine(_: Array, search: _Search) -> _Search:
        low, best, high, lowest, trial = search
        found = change(trial)
        better, further = found < lowest, trial > best
        low = jnp.where(better & further, best, jnp.where(better | further, low, trial))
        high = jnp.where(better, jnp.where(further, high, best), jnp.where(further, trial, high))
        best, lowest = jnp.where(better, trial, best), jnp.where(better, found, lowest)

        # The minimum of the parabola that has the right slope at 0 and passes through the trial.
        bend = 2 * (1 - found / (slope * trial))
        vertex = trial / jnp.where(bend < _SHRINKAGE, jnp.maximum(bend, 1 / _GROWTH), _SHRINKAGE)
        above, below = jnp.minimum(high, _GROWTH**2 * best), jnp.maximum(low, best / _GROWTH)
        wider_side = jnp.where(above / best >= best / below, above, below)
        halfway = best * jnp.sqrt(wider_side / best)
        is_new = better & (vertex > 1.1 * low) & (1.1 * vertex < high) | (best == 0)
        # Few digits, so that how XLA happens to round the lines above hardly ever matters.
        trial = lax.reduce_precision(
            jnp.where(is_new, vertex, halfway), exponent_bits=8, mantissa_bits=10
        )
        return _Search(low, best, high, lowest, jnp.minimum(trial, limit))

    zero = jnp.zeros_like(slope)
    start = _Search(zero, zero, zero + jnp.inf, zero, jnp.minimum(zero + 1, limit))
    end = lax.fori_loop(0, n_trials, refine, start)
    return jnp.where(end.best > 0, end.best, end.trial)
