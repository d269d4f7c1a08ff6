"""The two operations that the JAX kernels do differently on each kind of device.

`count` adds each row's values to its node's counter for its bin, in every column; a row whose node
is -1 is left out. `pick` reads one line of a table for each row. All give the same numbers.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32, Int64, Shaped, UInt8

from jaxboost.data.cuts import MAX_BINS

ByColumn = UInt8[Array, "columns rows"]
PerRow = Int32[Array, " rows"]
Values = Int64[Array, "rows channels"]
Counters = Int64[Array, "nodes columns bins channels"]
Pick = Callable[[Shaped[Array, "lines *rows"], PerRow], Shaped[Array, " rows"]]

_MOST_REPLICATED_COUNTERS = 1 << 22  # 32 MB, so that they can stay in a GPU's L2 cache
_MOST_REPLICAS = 64
_ROWS_PER_PRODUCT = 4096  # times 255, this is still a whole number in float32
_MOST_COMPARED_LINES = 1024


class Formulation(NamedTuple):
    """One way to do the two operations."""

    count: Callable[[ByColumn, Values, PerRow, int], Counters]  # type: ignore[assignment]
    pick: Pick
    counters_per_tile: int  # the most that one call of `count` should fill


def add_at(counters: Array, places: tuple[Array, ...], values: Array) -> Array:
    """Add values at some places. A negative place adds nothing."""
    return counters.at[places].add(values, mode="drop", wrap_negative_indices=False)


def _count_by_column(columns: ByColumn, values: Values, nodes: PerRow, n_nodes: int) -> Counters:
    """Count with one scatter per column, whose counters then stay in a CPU's cache."""

    def count(column: UInt8[Array, " rows"]) -> Int64[Array, "nodes bins channels"]:
        counters = jnp.zeros((n_nodes, MAX_BINS, values.shape[1]), jnp.int64)
        return add_at(counters, (nodes, column), values)

    return jnp.swapaxes(lax.map(count, columns), 0, 1)


def _count_in_replicas(columns: ByColumn, values: Values, nodes: PerRow, n_nodes: int) -> Counters:
    """Count with one flat scatter, which a GPU does by atomic additions.

    Neighbouring rows use different replicas, or a nearly constant column would make them queue.
    """
    n_columns, n_rows = columns.shape
    n_channels = values.shape[1]
    shape = (n_nodes, n_columns, MAX_BINS, n_channels)
    replicas = min(max(_MOST_REPLICATED_COUNTERS // math.prod(shape), 1), _MOST_REPLICAS)
    owners = jnp.arange(n_rows, dtype=jnp.int32) % replicas * n_nodes + nodes
    lines = owners[None] * n_columns + jnp.arange(n_columns, dtype=jnp.int32)[:, None]
    places = jnp.where(nodes[None] >= 0, lines * MAX_BINS + columns.astype(jnp.int32), -1)
    counters = jnp.zeros((replicas * math.prod(shape[:3]), n_channels), jnp.int64)
    counters = add_at(counters, (places,), jnp.broadcast_to(values, (n_columns, *values.shape)))
    return counters.reshape(replicas, *shape).sum(axis=0)


def _count_by_products(columns: ByColumn, values: Values, nodes: PerRow, n_nodes: int) -> Counters:
    """Count with products of one-hot matrices, since a TPU scatters one row at a time.

    Each value is cut into its eight bytes, which bfloat16 holds exactly.
    """
    size = math.gcd(len(nodes), _ROWS_PER_PRODUCT)
    shifts = 8 * jnp.arange(8, dtype=jnp.int64)

    def add_rows(index: Array, counters: Counters) -> Counters:
        block_values = lax.dynamic_slice_in_dim(values, index * size, size)
        block_nodes = lax.dynamic_slice_in_dim(nodes, index * size, size)
        bins = lax.dynamic_slice_in_dim(columns, index * size, size, axis=1)
        in_bin = bins[..., None] == jnp.arange(MAX_BINS, dtype=jnp.uint8)[None, None]
        in_node = block_nodes[:, None] == jnp.arange(n_nodes, dtype=jnp.int32)[None]
        bytes_ = (block_values[..., None] >> shifts[None, None] & 255).astype(jnp.int32)
        spread = jnp.where(in_node[..., None, None], bytes_[:, None], 0)
        factors = in_bin.astype(jnp.bfloat16), spread.astype(jnp.bfloat16)
        sums = jnp.einsum("frb,rncl->nfbcl", *factors, preferred_element_type=jnp.float32)
        wide = sums.astype(jnp.int32).astype(jnp.int64)
        return counters + (wide << jnp.broadcast_to(shifts, wide.shape)).sum(axis=-1)

    counters = jnp.zeros((n_nodes, len(columns), MAX_BINS, values.shape[1]), jnp.int64)
    return lax.fori_loop(0, len(nodes) // size, add_rows, counters)


def _gather(table: Array, lines: PerRow) -> Array:
    """Pick by indexing."""
    return table[lines] if table.ndim == 1 else table[lines, jnp.arange(len(lines))]


def _compare_and_select(table: Array, lines: PerRow) -> Array:
    """Pick by comparing each row with every line, which on a TPU beats indexing a small table."""
    if len(table) > _MOST_COMPARED_LINES:
        return _gather(table, lines)
    is_picked = jnp.arange(len(table), dtype=lines.dtype)[:, None] == lines[None]
    return jnp.where(is_picked, table.reshape(len(table), -1), 0).sum(axis=0, dtype=table.dtype)


FORMULATIONS = {
    "portable": Formulation(_count_by_column, _gather, 1 << 20),
    "gpu": Formulation(_count_in_replicas, _gather, 1 << 22),
    "tpu": Formulation(_count_by_products, _compare_and_select, 1 << 20),
}
