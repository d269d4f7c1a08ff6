"""Taking rows one step down a tree."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxboost.data.bins import (
    Columns,
)
from jaxboost.trees.kernels.layout import (
    SET_WORDS,
    SPLIT_COLUMNS,
    SplitTable,
)


def _bins_of(pick: Any, columns: Columns, features: Int32[Array, " rows"]) -> Int32[Array, " rows"]:
    """Each row's bin, of a feature of its own."""
    rows = jnp.arange(columns.n_rows, dtype=jnp.int32)
    if not len(columns.places):
        return pick(columns.dense, features).astype(jnp.int32)
    column, offset, slots, default = columns.places[features].T
    own = pick(columns.dense, column).astype(jnp.int32) - offset
    bundled = jnp.where((own >= 0) & (own < slots), own + (own >= default), default)

    def bisect(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        is_before = (columns.rows[middle] < rows) & (low < high)
        return jnp.where(is_before, middle + 1, low), jnp.where(is_before, high, middle)

    start, end = columns.starts[features], columns.starts[features + 1]
    entry = lax.fori_loop(0, columns.n_rows.bit_length(), bisect, (start, end))[0]
    listed = jnp.where((entry < end) & (columns.rows[entry] == rows), columns.bins[entry], default)
    return jnp.where(column < 0, listed, jnp.where(offset == 0, own, bundled))


def children(
    pick: Any, columns: Columns, table: SplitTable, lines: Int32[Array, " rows"]
) -> Int32[Array, " rows"]:
    """Where each row goes from its own line of a table."""
    feature, last_left, missing_bin, left = (
        pick(table[:, at], lines) for at in range(SPLIT_COLUMNS)
    )
    found = _bins_of(pick, columns, feature)
    side = ((found > last_left) & (found != missing_bin)).astype(jnp.int32)
    if table.shape[1] > SET_WORDS:
        members = pick(table[:, -SET_WORDS:].ravel(), SET_WORDS * lines + (found >> 5))
        side = jnp.where(last_left < 0, members >> (found & 31) & 1, side)
    return left + side
