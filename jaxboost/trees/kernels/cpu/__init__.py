"""The CPU kernels: Numba functions that XLA calls from inside `jit`.

This module is the JAX side, and satisfies `layout.HistogramKernels` and `layout.FusedKernels`,
which say what each function does. Importing it compiles the kernels, or loads them from Numba's
cache. A kernel allocates nothing, so its scratch memory is among its results.

In the Numba code, `np.uint64(index)` spares the check for a negative index, and
`np.int64(constant)` keeps Numba from compiling a helper again for that very value.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Buffer
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Complex64, Float32, Int32, Real, UInt32

from jaxboost.data.bins import GROUP_SIZE, MAX_BINS, Bins, Columns
from jaxboost.native.dispatch import in_place
from jaxboost.native.thread_pool import thread_count
from jaxboost.trees.kernels.cpu import (
    counting,
    fixed_point,
    growth,
    histogram,
    routing,
    weighing,
)
from jaxboost.trees.kernels.cpu.scoring import SCORE, SUMS
from jaxboost.trees.kernels.cpu.scratch import zero_when_ready
from jaxboost.trees.kernels.cpu.workspace import (
    DENSE_CELLS_AT_ONCE,
    NODES_PER_THREAD,
    ORIGIN_MULTIPLE,
)
from jaxboost.trees.kernels.layout import (
    BestCandidate,
    CandidateSums,
    Capacity,
    Channels,
    FusedBestSplit,
    Ordering,
    Plan,
    Ranks,
    SplitTable,
)
from jaxboost.trees.penalties import Penalties

__all__ = ["zero_when_ready"]

n_shards = 1
cost_follows_plan = True
can_fuse_search = True

_CELLS_PER_TILE = 2048
_CELLS_PER_FUSED_TILE = 1 << 17
_WIDEST_TILE = 4
_WIDEST_FUSED_TILE = 8
_MOST_ENTRIES_TOGETHER = 1 << 21
_MOST_ROWS_TOGETHER = 1 << 22
_MAX_COPIED_NODES = 1024
_ROWS_PER_WEIGHED_PART = 1 << 15
_MOST_WEIGHED_PARTS = 64

# These stand for arguments that only a fused search reads.
_NO_PENALTIES = np.zeros(0, np.float32)
_NO_FEATURES = np.zeros((0, 0), bool)


class _Buffers(NamedTuple):
    """The results of the kernels that grow a tree, as the `workspace` module describes them."""

    scales: Float32[Array, "2 lanes"]
    rows: UInt32[Array, " rows_and_spare"]
    spare_rows: UInt32[Array, " rows"]
    spans: Int32[Array, "nodes 2"]
    counters: UInt32[Array, "threads planes words 2"]
    prefixes: UInt32[Array, "slots channels cells 2"]
    best: Float32[Array, "threads batch columns"]
    root_sums: Float32[Array, " channels"]
    # Unless the search is fused, these two are taken out between calls.
    candidate_sums: Float32[Array, "sides channels nodes directions cells"] | None
    ranks: Ranks | None


class Workspace(NamedTuple):
    """The working memory for one tree."""

    pairs: Complex64[Array, "planes rows"]
    ordering: Ordering
    penalties: Float32[Array | np.ndarray, " penalties"]  # empty unless the search is fused
    buffers: _Buffers


def tile_size(bins: Bins, n_channels: int, max_depth: int) -> int:
    # One node's histogram at a time stays in cache; only tiny ones are worth batching.
    return max(1, min(_CELLS_PER_TILE // bins.n_cells, _WIDEST_TILE))


def fused_tile_size(bins: Bins, n_channels: int, max_depth: int) -> int:
    # Unused rows of a plan cost little here, so it is as wide as leaves the histograms in cache.
    widest_level = 1 << max(max_depth - 2, 0)
    return max(1, min(_CELLS_PER_FUSED_TILE // bins.n_cells, _WIDEST_FUSED_TILE, widest_level))


def grows_together(bins: Bins, n_trees: int) -> bool:
    # One small tree cannot keep the cores busy, but several can, and XLA's overhead is paid once.
    return (
        bins.n_entries <= _MOST_ENTRIES_TOGETHER
        and n_trees * (bins.n_rows + 8 * bins.n_cells) <= _MOST_ROWS_TOGETHER
    )


def interleave(channels: Channels) -> Complex64[Array, "planes rows"]:
    """Pair each channel of the first half with one of the second, row by row."""
    # As a complex number, a pair is computed in one vectorised pass; `stack` would take two.
    first, second = jnp.split(jnp.pad(channels, ((0, len(channels) % 2), (0, 0))), 2)
    return jax.lax.complex(first, second)


def _int64_buffer(*shape: int) -> Buffer:
    """Room for 64-bit numbers, which JAX cannot hold unless x64 is on."""
    return Buffer((*shape, 2), jnp.uint32)


def _scales_buffer(n_planes: int) -> Buffer:
    return Buffer((2, 2 * n_planes), jnp.float32)


def _best_buffer(*shape: int, n_channels: int) -> Buffer:
    return Buffer((*shape, SUMS + 2 * n_channels), jnp.float32)


def _result_shapes(
    bins: Bins, n_channels: int, capacity: Capacity, is_fused: bool
) -> tuple[Buffer, ...]:
    """The shapes of `_Buffers`."""
    if capacity.tile > growth.MAX_TILE:
        raise ValueError(f"the CPU kernels split at most {growth.MAX_TILE} nodes at once")
    n_planes = (n_channels + 1) // 2
    n_directions = len(bins.is_candidate)
    batch = 2 * capacity.tile
    work = bins.n_entries + 4 * bins.n_cells
    n_threads = min(thread_count(), 1 + work // histogram.UPDATES_PER_PART)
    n_words = counting.COUNTER_PITCH * len(bins.columns.dense)
    if bins.is_sparse:
        n_words += 2 * bins.n_cells + counting.TOTAL_WORDS
    sums_shape = (2, n_channels, batch, n_directions, bins.n_cells)
    if is_fused:
        cells_at_once = GROUP_SIZE * MAX_BINS if bins.is_sparse else DENSE_CELLS_AT_ONCE
        n_cells = cells_at_once + 3 * ORIGIN_MULTIPLE  # vectors overhang at both ends
        sums_shape = (3, n_channels, NODES_PER_THREAD * n_threads, n_directions, n_cells)
    shapes = {
        "scales": _scales_buffer(n_planes),
        "rows": Buffer((bins.n_rows + counting.PREFETCH_ROWS,), jnp.uint32),
        "spare_rows": Buffer((bins.n_rows,), jnp.uint32),
        "spans": Buffer((capacity.nodes, 2), jnp.int32),
        "counters": _int64_buffer(n_threads, n_planes, n_words),
        "prefixes": _int64_buffer(capacity.slots, n_channels, bins.n_cells),
        "best": _best_buffer(n_threads, batch if is_fused else 0, n_channels=n_channels),
        "root_sums": Buffer((n_channels if is_fused else 0,), jnp.float32),
        "candidate_sums": Buffer(sums_shape, jnp.float32),
        "ranks": Buffer((batch, bins.n_cells if bins.has_categories else 0), jnp.uint8),
    }
    return tuple(shapes[name] for name in _Buffers._fields)


def _arguments(
    bins: Bins,
    pairs: Array,
    ordering: Ordering,
    penalties: ArrayLike,
    request: Array,
    allowed: ArrayLike,
) -> tuple[ArrayLike, ...]:
    """The arguments of the kernels that grow a tree, in the order of the `workspace` module."""
    for_fused_search = (bins.is_candidate, penalties, allowed)
    return (pairs, bins.features, request, ordering, *for_fused_search, *bins.by_row, *bins.columns)


def _open(
    bins: Bins,
    channels: Channels,
    ordering: Ordering,
    sampled: Bool[Array, " rows"],
    capacity: Capacity,
    penalties: Float32[Array | np.ndarray, " penalties"],
) -> Workspace:
    pairs = interleave(channels)
    shapes = _result_shapes(bins, len(channels), capacity, is_fused=len(penalties) > 0)
    arguments = _arguments(bins, pairs, ordering, penalties, sampled, _NO_FEATURES)
    return Workspace(pairs, ordering, penalties, _Buffers(*growth.open_root(shapes, *arguments)))


def _split(bins: Bins, workspace: Workspace, plan: Plan, allowed: ArrayLike) -> Workspace:
    arguments = _arguments(
        bins, workspace.pairs, workspace.ordering, workspace.penalties, plan, allowed
    )
    buffers = in_place(growth.split_nodes, arguments, jax.tree.leaves(workspace.buffers))
    return workspace._replace(buffers=_Buffers(*buffers))


def _take_candidates(workspace: Workspace) -> tuple[Workspace, CandidateSums]:
    """Take the candidates' sums out of a workspace. A loop that held them twice would copy them."""
    buffers = workspace.buffers
    assert buffers.candidate_sums is not None and buffers.ranks is not None
    candidates = CandidateSums(buffers.candidate_sums, buffers.ranks)
    return workspace._replace(buffers=buffers._replace(candidate_sums=None, ranks=None)), candidates


def _unpack_best(best: Float32[Array, "nodes columns"]) -> BestCandidate:
    return BestCandidate(
        test=best[:, :SCORE].astype(jnp.int32),
        words=jnp.zeros((len(best), 0), jnp.int32),
        score=best[:, SCORE],
        child_sums=best[:, SUMS:].reshape(len(best), 2, -1),
    )


def open_root(
    bins: Bins,
    channels: Channels,
    ordering: Ordering,
    sampled: Bool[Array, " rows"],
    capacity: Capacity,
) -> tuple[Workspace, CandidateSums]:
    return _take_candidates(_open(bins, channels, ordering, sampled, capacity, _NO_PENALTIES))


def split_nodes(
    bins: Bins, workspace: Workspace, candidates: CandidateSums, plan: Plan
) -> tuple[Workspace, CandidateSums]:
    buffers = workspace.buffers._replace(candidate_sums=candidates.sums, ranks=candidates.ranks)
    return _take_candidates(_split(bins, workspace._replace(buffers=buffers), plan, _NO_FEATURES))


def best_candidates(
    bins: Bins,
    candidates: CandidateSums,
    scores: Float32[Array, "nodes directions cells"],
    allowed: Bool[Array, "nodes features"],
) -> BestCandidate:
    shape = _best_buffer(len(scores), n_channels=candidates.sums.shape[1])
    best = growth.best_candidates(shape, bins.features, candidates.sums, scores, allowed)
    return _unpack_best(best)


def open_fused_root(
    bins: Bins,
    channels: Channels,
    ordering: Ordering,
    sampled: Bool[Array, " rows"],
    capacity: Capacity,
    penalties: Penalties,
) -> Workspace:
    return _open(bins, channels, ordering, sampled, capacity, jnp.concatenate(penalties))


def split_and_search(
    bins: Bins, workspace: Workspace, plan: Plan, allowed: Bool[Array, "nodes features"]
) -> tuple[Workspace, FusedBestSplit]:
    workspace = _split(bins, workspace, plan, allowed)
    buffers = workspace.buffers
    assert buffers.ranks is not None
    return workspace, FusedBestSplit(
        _unpack_best(buffers.best[0]), buffers.ranks, buffers.root_sums
    )


def find_leaves(columns: Columns, splits: SplitTable) -> Int32[Array, " rows"]:
    return routing.find_leaves(Buffer((columns.n_rows,), jnp.int32), splits, *columns)


def weigh_nodes(
    splits: SplitTable, leaves: Int32[Array, " rows"], weight: Real[Array, " rows"]
) -> Float32[Array, " nodes"]:
    # Weights are summed in float64, so the parts depend on the rows and not on the threads.
    n_nodes = len(splits)
    n_parts = len(leaves) // max(_ROWS_PER_WEIGHED_PART, 16 * n_nodes)
    n_parts = max(1, min(n_parts, _MOST_WEIGHED_PARTS))
    shapes = (Buffer((n_nodes,), jnp.float32), _int64_buffer(n_parts, n_nodes, weighing.COPIES))
    are_flags = weight.dtype == jnp.uint8
    weights = jnp.zeros(0, jnp.float32) if are_flags else weight.astype(jnp.float32)
    flags = weight if are_flags else jnp.zeros(0, jnp.uint8)
    node_weights, _ = weighing.weigh_nodes(shapes, splits, leaves, weights, flags)
    return node_weights


def sum_by_leaf(
    channels: Channels, leaves: Int32[Array, " rows"] | None, n_nodes: int
) -> Float32[Array, "2 channels nodes"]:
    if leaves is None:
        channels = jnp.pad(channels, ((0, 0), (0, -channels.shape[1] % fixed_point.ROW_MULTIPLE)))
        leaves = jnp.zeros(0, jnp.int32)
    pairs = interleave(channels)
    n_planes, n_rows = pairs.shape
    n_parts = max(1, min(thread_count(), n_rows // max(fixed_point.ROWS_PER_PART, n_nodes)))
    n_copies = fixed_point.COPIES if n_nodes <= _MAX_COPIED_NODES else 1
    shapes = (
        _scales_buffer(n_planes),
        Buffer((2, len(channels), n_nodes), jnp.float32),
        _int64_buffer(n_parts, n_copies, n_nodes, 2),
    )
    _, sums, _ = fixed_point.sum_by_leaf(shapes, pairs, leaves)
    return sums
