"""Which rows and features a tree sees.

Draws are hashes of the seed and of what is being drawn, so they cost little, and do not depend on
padding, precision or the order in which nodes are visited.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Float32, Int32, Integer, UInt32

from jaxboost.trees.search import FeatureFilter

Key = UInt32[Array, ""]

_ROWS, _TREE, _LEVEL, _NODE, PARALLEL, DROPOUT, SKIP = range(7)  # streams of draws


def _mix(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser. It is a bijection, so distinct inputs never tie."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def fold_in(key: Key, *numbers: ArrayLike) -> UInt32[Array, "*shape"]:
    for number in numbers:
        key = _mix(_mix(key) + _mix(jnp.asarray(number, jnp.uint32) + jnp.uint32(0x9E3779B9)))
    return key


def _draws(key: Key, units: Integer[Array, " rows"]) -> Int32[Array, " rows"]:
    # With the key mixed in first, XLA finds no array of hashes to keep from round to round.
    key = fold_in(key, _ROWS)
    return (_mix(_mix(units.astype(jnp.uint32) + key) ^ _mix(~key)) >> 8).astype(jnp.int32)


def uniform_draws(key: Key, units: Integer[Array, " rows"]) -> Float32[Array, " rows"]:
    return _draws(key, units).astype(jnp.float32) * 2.0**-24


def sample_rows(
    key: Key, fraction: Float[Array, ""], units: Integer[Array, " rows"]
) -> Bool[Array, " rows"]:
    """Keep each unit independently. A unit is a row, or a group of them."""
    return _draws(key, units) < jnp.ceil(fraction * 2**24).astype(jnp.int32)


def _subset(
    key: Key, fraction: Float32[Array, ""], among: Bool[Array, " features"]
) -> Bool[Array, " features"]:
    """Keep max(1, floor(fraction * count)) of the features, as XGBoost does."""
    count = jnp.maximum((fraction * among.sum().astype(jnp.float32)).astype(jnp.int32), 1)
    draws = fold_in(key, jnp.arange(len(among), dtype=jnp.uint32))
    ranked = jnp.sort(jnp.where(among, draws, jnp.uint32(2**32 - 1)))
    return among & (draws <= ranked[count - 1])


def sample_features(key: Key, fractions: Float32[Array, " 3"], bins: Any) -> FeatureFilter:
    """Nested samples of the table's columns by tree, level and node."""
    everything = bins.all_sources
    of_tree = lax.cond(
        fractions[0] < 1,
        lambda: _subset(fold_in(key, _TREE), fractions[0], everything),
        lambda: everything,
    )
    varies, features_of_tree = fractions[1:].min() < 1, of_tree[bins.sources]

    def allowed(
        positions: Int32[Array, " batch"], depth: Int32[Array, ""]
    ) -> Bool[Array, "batch features"]:
        def draw() -> Bool[Array, "batch features"]:
            of_level = _subset(fold_in(key, _LEVEL, depth), fractions[1], of_tree)
            return jax.vmap(_subset, (0, None, None))(
                fold_in(key, _NODE, positions), fractions[2], of_level
            )[:, bins.sources]

        return lax.cond(varies, draw, lambda: jnp.tile(features_of_tree, (len(positions), 1)))

    return allowed
