"""Taking rows one step down a tree."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxboost.data.bins import COLUMN, DEFAULT, OFFSET, SLOTS, Columns
from jaxboost.trees.kernels.layout import BIN, FEATURE, LEFT, MISSING_BIN, SET_WORDS, SplitTable
from jaxboost.trees.kernels.portable.formulations import PerRow, Pick


def _listed_bins(columns: Columns, features: PerRow, default: PerRow) -> PerRow:
    """Look for each row in the list of its feature's entries, by bisection."""
    rows = jnp.arange(columns.n_rows, dtype=jnp.int32)

    def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        is_before = (columns.rows[middle] < rows) & (low < high)
        return jnp.where(is_before, middle + 1, low), jnp.where(is_before, high, middle)

    start = columns.starts[features]
    end = columns.starts[features + 1]
    entry, _ = lax.fori_loop(0, columns.n_rows.bit_length(), bisect, (start, end))
    return jnp.where((entry < end) & (columns.rows[entry] == rows), columns.bins[entry], default)


def _bins_of(pick: Pick, columns: Columns, features: PerRow) -> PerRow:
    """Give each row's bin of a feature, which may differ from row to row."""
    if not len(columns.places):
        return pick(columns.dense, features).astype(jnp.int32)
    # A sparse feature is listed, or has a column to itself, or shares one in a bundle.
    places = columns.places[features]
    column = places[:, COLUMN]
    offset = places[:, OFFSET]
    default = places[:, DEFAULT]
    slot = pick(columns.dense, column).astype(jnp.int32) - offset
    is_present = (slot >= 0) & (slot < places[:, SLOTS])
    bundled = jnp.where(is_present, slot + (slot >= default), default)
    listed = _listed_bins(columns, features, default)
    return jnp.where(column < 0, listed, jnp.where(offset == 0, slot, bundled))


def children(
    pick: Pick, columns: Columns, splits: SplitTable, nodes: Int32[Array, " rows"]
) -> Int32[Array, " rows"]:
    """Give the child to which each row goes by `splits[nodes]`."""
    bin_ = _bins_of(pick, columns, pick(splits[:, FEATURE], nodes))
    last_left = pick(splits[:, BIN], nodes)
    missing_bin = pick(splits[:, MISSING_BIN], nodes)
    side = ((bin_ > last_left) & (bin_ != missing_bin)).astype(jnp.int32)
    if splits.shape[1] > SET_WORDS:
        set_word = pick(splits[:, -SET_WORDS:].ravel(), SET_WORDS * nodes + (bin_ >> 5))
        side = jnp.where(last_left < 0, set_word >> (bin_ & 31) & 1, side)
    return pick(splits[:, LEFT], nodes) + side
