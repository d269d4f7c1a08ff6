"""The CPU kernels: Numba functions that XLA calls from inside `jit`.

Importing this compiles them, or loads them from Numba's cache. `layout.Kernels` describes them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Buffer
from jaxtyping import Array, Bool, Complex64, Float32, Int32, Real

from jaxboost.data.bins import GROUP_SIZE, MAX_BINS, Bins, Columns
from jaxboost.native.dispatch import in_place
from jaxboost.native.thread_pool import thread_count
from jaxboost.trees.kernels.cpu import (
    counting,
    fixed_point,
    growth,
    histogram,
    leaves,
    weighing,
    workspace,
)
from jaxboost.trees.kernels.cpu.choosing import SCORE, SUMS
from jaxboost.trees.kernels.cpu.scratch import zero_when_ready
from jaxboost.trees.kernels.layout import (
    BestCandidate,
    CandidateSums,
    Capacity,
    Channels,
    FusedBestSplit,
    Ordering,
    Plan,
    SplitTable,
)
from jaxboost.trees.penalties import Penalties

__all__ = ["zero_when_ready"]

n_shards = 1
cost_follows_plan = True
can_fuse_search = True

_CELLS_PER_TILE = 2048
_CELLS_TO_CHOOSE = 1 << 17
_WIDEST_TILE = 8
_NOTHING = np.zeros((0, 0), bool)
_MOST_CELLS_TOGETHER = 1 << 21
_MOST_ROWS_TOGETHER = 1 << 22
_MAX_COPIED_NODES = 1024
_ROWS_PER_WEIGHED_PART = 1 << 15
_MOST_WEIGHED_PARTS = 64


class Workspace(NamedTuple):
    pairs: Complex64[Array, "planes rows"]
    ordering: Ordering
    penalties: Float32[Array, " penalties"]  # none unless the kernels are to choose
    buffers: Sequence[Array]  # the results that the `workspace` module lists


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


def fused_tile_size(bins: Bins, n_channels: int, max_depth: int) -> int:
    # Unused rows of a plan then cost little, so it is as wide as leaves the histograms in cache.
    return max(1, min(_CELLS_TO_CHOOSE // bins.n_cells, _WIDEST_TILE, 1 << max(max_depth - 2, 0)))


def _arguments(bins: Bins, own: Workspace, request: Array, allowed: Any) -> tuple[Array, ...]:
    scoring = (bins.is_candidate, own.penalties, allowed)
    return (own.pairs, bins.features, request, own.ordering, *scoring, *bins.by_row, *bins.columns)


def _opened(
    bins: Bins,
    channels: Channels,
    ordering: Ordering,
    sampled: Array,
    capacity: Capacity,
    penalties: Any,
) -> Workspace:
    if capacity.tile > growth.MAX_TILE:
        raise ValueError(f"the CPU kernels split at most {growth.MAX_TILE} nodes at once")
    pairs, batch, chooses = interleave(channels), 2 * capacity.tile, len(penalties) > 0
    work = bins.n_entries + 4 * bins.n_cells
    threads = min(thread_count(), 1 + work // histogram.UPDATES_PER_PART)
    words = counting.COUNTER_PITCH * len(bins.columns.dense)
    words += 2 * bins.n_cells + counting.TOTAL_WORDS if bins.is_sparse else 0
    sides = (2, len(channels), batch, *bins.is_candidate.shape)
    if chooses:
        most = GROUP_SIZE * MAX_BINS if bins.is_sparse else workspace.DENSE_CELLS_AT_ONCE
        sides = (
            3,
            len(channels),
            workspace.NODES_PER_SEAT * threads,
            sides[3],
            most + 3 * workspace.ORIGIN_MULTIPLE,
        )
    results = (
        _scales(pairs),
        Buffer((len(sampled) + counting.PREFETCH_ROWS,), jnp.uint32),
        Buffer(sampled.shape, jnp.uint32),
        Buffer((capacity.nodes, 2), jnp.int32),
        _int64(threads, len(pairs), words),
        _int64(capacity.slots, len(channels), bins.n_cells),
        _choices(threads, batch * chooses, n_channels=len(channels)),
        Buffer((len(channels) * chooses,), jnp.float32),
        Buffer(sides, jnp.float32),
        Buffer((batch, bins.n_cells * bins.has_categories), jnp.uint8),
    )
    own = Workspace(pairs, ordering, penalties, ())
    return own._replace(
        buffers=tuple(growth.open_root(results, *_arguments(bins, own, sampled, _NOTHING)))
    )


def _split(bins: Bins, own: Workspace, plan: Plan, allowed: Any) -> Workspace:
    fixed = _arguments(bins, own, plan, allowed)
    return own._replace(buffers=in_place(growth.split_nodes, fixed, own.buffers))


def _choices(*shape: int, n_channels: int) -> Buffer:
    return Buffer((*shape, SUMS + 2 * n_channels), jnp.float32)


def _unpacked(choices: Float32[Array, "nodes columns"]) -> BestCandidate:
    sums = choices[:, SUMS:].reshape(len(choices), 2, -1)
    test = choices[:, :SCORE].astype(jnp.int32)
    return BestCandidate(test, test[:, :0], choices[:, SCORE], sums)


def _apart(own: Workspace) -> tuple[Workspace, CandidateSums]:
    """A loop that carried the sides twice would copy them."""
    return own._replace(buffers=own.buffers[: workspace.SIDES]), CandidateSums(
        *own.buffers[workspace.SIDES :]
    )


def open_root(
    bins: Bins,
    channels: Channels,
    ordering: Ordering,
    sampled: Bool[Array, " rows"],
    capacity: Capacity,
) -> tuple[Workspace, CandidateSums]:
    return _apart(_opened(bins, channels, ordering, sampled, capacity, np.zeros(0, np.float32)))


def split_nodes(
    bins: Bins, own: Workspace, sides: CandidateSums, plan: Plan
) -> tuple[Workspace, CandidateSums]:
    return _apart(_split(bins, own._replace(buffers=(*own.buffers, *sides)), plan, _NOTHING))


def best_candidates(
    bins: Bins,
    sides: CandidateSums,
    scores: Float32[Array, "nodes directions cells"],
    allowed: Bool[Array, "nodes features"],
) -> BestCandidate:
    choices = _choices(len(scores), n_channels=sides.sums.shape[1])
    return _unpacked(growth.best_candidates(choices, bins.features, sides.sums, scores, allowed))


def open_fused_root(
    bins: Bins,
    channels: Channels,
    ordering: Ordering,
    sampled: Bool[Array, " rows"],
    capacity: Capacity,
    penalties: Penalties,
) -> Workspace:
    """For one output. The root is searched by a first plan that has LEFT -1 and HEAP_INDEX 0."""
    return _opened(bins, channels, ordering, sampled, capacity, jnp.concatenate(penalties))


def split_and_search(
    bins: Bins, own: Workspace, plan: Plan, allowed: Bool[Array, "nodes features"]
) -> tuple[Workspace, FusedBestSplit]:
    """`split_nodes` and `best_candidates` by `leaf_score`, with no sides written to memory."""
    own = _split(bins, own, plan, allowed)
    choices, root_sums, _, ranks = own.buffers[workspace.CHOICES :]
    return own, FusedBestSplit(_unpacked(choices[0]), ranks, root_sums)


def find_leaves(columns: Columns, splits: SplitTable) -> Int32[Array, " rows"]:
    return leaves.find_leaves(Buffer((columns.n_rows,), jnp.int32), splits, *columns)


def weigh_nodes(
    splits: SplitTable, leaves: Int32[Array, " rows"], weight: Real[Array, " rows"]
) -> Float32[Array, " nodes"]:
    # Weights are summed in float64, so the parts depend on the rows and not on the threads.
    n_nodes = len(splits)
    parts = len(leaves) // max(_ROWS_PER_WEIGHED_PART, 16 * n_nodes)
    parts = max(1, min(parts, _MOST_WEIGHED_PARTS))
    results = (Buffer((n_nodes,), jnp.float32), _int64(parts, n_nodes, weighing.COPIES))
    if weight.dtype == jnp.uint8:
        weights, flags = jnp.zeros(0, jnp.float32), weight
    else:
        weights, flags = weight.astype(jnp.float32), jnp.zeros(0, jnp.uint8)
    return weighing.weigh_nodes(results, splits, leaves, weights, flags)[0]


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
