"""The CPU kernels: Numba functions that XLA calls from inside `jit`.

Importing this compiles them, or loads them from Numba's cache. `layout.Kernels` describes them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Buffer
from jaxtyping import Array, Bool, Complex64, Float32, Int32

from jaxboost.data.bins import Bins, Columns
from jaxboost.native.team import thread_count
from jaxboost.trees.kernels.cpu import counting, fixed_point, growth, histogram, leaves
from jaxboost.trees.kernels.layout import Capacity, Channels, Choice, Ordering, Plan, Routes, Sides

n_shards, cost_follows_plan = 1, True

_CELLS_PER_TILE = 2048
_MOST_CELLS_TOGETHER = 1 << 21
_MOST_ROWS_TOGETHER = 1 << 22
_MAX_COPIED_NODES = 1024


class Workspace(NamedTuple):
    pairs: Complex64[Array, "planes rows"]
    ordering: Ordering
    buffers: Sequence[Array]  # in the order of the `workspace` module, up to the ranks


def _int64(*shape: int) -> Buffer:
    return Buffer((*shape, 2), jnp.uint32)


def interleave(channels: Channels) -> Complex64[Array, "planes rows"]:
    # As a complex number, a pair is computed in one vectorised pass; `stack` would take two.
    first, second = jnp.split(jnp.pad(channels, ((0, len(channels) % 2), (0, 0))), 2)
    return jax.lax.complex(first, second)


def _scales(pairs: Complex64[Array, "planes rows"]) -> Buffer:
    return Buffer((2, 2 * len(pairs)), jnp.float32)


def tile_size(bins: Bins, n_channels: int, max_depth: int) -> int:
    # One node's histogram at a time stays in cache; only tiny ones are worth batching.
    return max(1, min(_CELLS_PER_TILE // bins.n_cells, 4))


def grows_together(bins: Bins, n_trees: int) -> bool:
    # One small tree cannot keep the cores busy, but several can, and XLA's overhead is paid once.
    return (
        bins.n_entries <= _MOST_CELLS_TOGETHER
        and n_trees * (bins.n_rows + 8 * bins.n_cells) <= _MOST_ROWS_TOGETHER
    )


def _arguments(bins: Bins, pairs: Array, ordering: Ordering, request: Array) -> tuple[Array, ...]:
    return (pairs, bins.features, request, ordering, *bins.by_row, *bins.columns)


def open_root(
    bins: Bins,
    channels: Channels,
    ordering: Ordering,
    sampled: Bool[Array, " rows"],
    capacity: Capacity,
) -> tuple[Workspace, Sides]:
    pairs, batch = interleave(channels), 2 * capacity.tile
    work = bins.n_entries + 4 * bins.n_cells
    threads = min(thread_count(), 1 + work // histogram.UPDATES_PER_PART)
    words = counting.COUNTER_PITCH * len(bins.columns.dense)
    words += 2 * bins.n_cells + counting.TOTAL_WORDS if bins.is_sparse else 0
    results = (
        _scales(pairs),
        Buffer((len(sampled) + counting.PREFETCH_ROWS,), jnp.uint32),
        Buffer(sampled.shape, jnp.uint32),
        Buffer((capacity.nodes, 2), jnp.int32),
        _int64(threads, len(pairs), words),
        _int64(capacity.slots, len(channels), bins.n_cells),
        Buffer((batch, bins.n_cells * bins.has_categories), jnp.uint8),
        Buffer((2, len(channels), batch, *bins.is_candidate.shape), jnp.float32),
    )
    *buffers, ranks, sums = growth.open_root(results, *_arguments(bins, pairs, ordering, sampled))
    return Workspace(pairs, ordering, buffers), Sides(sums, ranks)


def split_nodes(
    bins: Bins, workspace: Workspace, sides: Sides, plan: Plan
) -> tuple[Workspace, Sides]:
    fixed = _arguments(bins, workspace.pairs, workspace.ordering, plan)
    updated = (*workspace.buffers, sides.ranks, sides.sums)
    *buffers, ranks, sums = growth.split_nodes(
        [Buffer(buffer.shape, buffer.dtype) for buffer in updated],
        *fixed,
        *updated,
        input_output_aliases={len(fixed) + index: index for index in range(len(updated))},
    )
    return workspace._replace(buffers=buffers), Sides(sums, ranks)


def best_candidates(
    bins: Bins,
    sides: Sides,
    scores: Float32[Array, "nodes directions cells"],
    allowed: Bool[Array, "nodes features"],
) -> Choice:
    _, n_channels, n_nodes, *_ = sides.sums.shape
    results = (
        Buffer((n_nodes, 3), jnp.int32),
        Buffer((n_nodes,), jnp.float32),
        Buffer((n_nodes, 2, n_channels), jnp.float32),
    )
    return Choice(*growth.best_candidates(results, bins.features, sides.sums, scores, allowed))


def find_leaves(columns: Columns, routes: Routes) -> Int32[Array, " rows"]:
    return leaves.find_leaves(Buffer((columns.n_rows,), jnp.int32), routes, *columns)


def sum_by_leaf(
    channels: Channels, leaves: Int32[Array, " rows"] | None, n_nodes: int
) -> Float32[Array, "2 channels nodes"]:
    if leaves is None:
        channels = jnp.pad(channels, ((0, 0), (0, -channels.shape[1] % fixed_point.ROW_MULTIPLE)))
    pairs = interleave(channels)
    parts = max(1, min(thread_count(), pairs.shape[1] // max(fixed_point.ROWS_PER_PART, n_nodes)))
    results = (
        _scales(pairs),
        Buffer((2, len(channels), n_nodes), jnp.float32),
        _int64(parts, 4 if n_nodes <= _MAX_COPIED_NODES else 1, n_nodes, 2),
    )
    leaves = jnp.zeros(0, jnp.int32) if leaves is None else leaves
    return fixed_point.sum_by_leaf(results, pairs, leaves)[1]
