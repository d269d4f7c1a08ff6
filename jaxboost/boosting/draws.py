"""Random draws of rows and features.

Draws are hashes of the seed and of what is being drawn, so they cost little, and do not depend on
padding, precision or the order in which nodes are visited.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Float32, Int32, Integer, UInt32

from jaxboost.boosting.parts import Features, Key
from jaxboost.trees.search import FeatureFilter

_ROWS, _TREE, _LEVEL, _NODE, PARALLEL, DROPOUT, SKIP = range(7)  # streams of draws


def _mix(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser. It is a bijection, so distinct inputs never tie."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def fold_in(key: Key, *numbers: ArrayLike) -> UInt32[Array, "*shape"]:
    """Derive a new key from a key and some integers."""
    for number in numbers:
        key = _mix(_mix(key) + _mix(jnp.asarray(number, jnp.uint32) + jnp.uint32(0x9E3779B9)))
    return key


def _draws(key: Key, units: Integer[Array, " rows"]) -> Int32[Array, " rows"]:
    # With the key mixed in first, XLA finds no array of hashes to keep from round to round.
    key = fold_in(key, _ROWS)
    return (_mix(_mix(units.astype(jnp.uint32) + key) ^ _mix(~key)) >> 8).astype(jnp.int32)


def uniform_draws(key: Key, units: Integer[Array, " rows"]) -> Float32[Array, " rows"]:
    """Draw a number in [0, 1) for each unit."""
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


def sample_features(
    key: Key, fractions: Float32[Array, " 3"], bins: Features, everything: Bool[Array, " columns"]
) -> FeatureFilter:
    """Draw nested samples by tree, level and node, from `everything` that the tree may use."""
    of_tree = lax.cond(
        fractions[0] < 1,
        lambda: _subset(fold_in(key, _TREE), fractions[0], everything),
        lambda: everything,
    )
    varies = fractions[1:].min() < 1
    features_of_tree = of_tree[bins.sources]

    def allowed(
        positions: Int32[Array, " batch"], depth: Int32[Array, ""]
    ) -> Bool[Array, "batch features"]:
        def draw() -> Bool[Array, "batch features"]:
            of_level = _subset(fold_in(key, _LEVEL, depth), fractions[1], of_tree)
            node_keys = fold_in(key, _NODE, positions)
            of_nodes = jax.vmap(_subset, (0, None, None))(node_keys, fractions[2], of_level)
            return of_nodes[:, bins.sources]

        return lax.cond(varies, draw, lambda: jnp.tile(features_of_tree, (len(positions), 1)))

    return allowed
