"""Kernels for exact search on a CPU, as `layout.ExactKernels` describes them.

Importing this module compiles them, or loads them from Numba's cache.

Every column keeps a node's rows together and in order. A node has as many candidates as entries,
so they are scored a fixed-size chunk at a time, by the same JAX code that scores histograms.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import ShapeDtypeStruct as Buffer
from jax import lax
from jaxtyping import Array, Bool, Complex64, Float32, Int32, UInt32

from jaxboost.data.presorted import Presorted, Values
from jaxboost.native.dispatch import in_place
from jaxboost.native.thread_pool import thread_count
from jaxboost.trees.kernels import cpu
from jaxboost.trees.kernels.cpu import sum_by_leaf, weigh_nodes, zero_when_ready
from jaxboost.trees.kernels.exact import candidates, rows
from jaxboost.trees.kernels.layout import (
    LEFT,
    SET_WORDS,
    BestCandidate,
    Capacity,
    Channels,
    Plan,
    ScoreFunction,
    SplitTable,
)

__all__ = ["sum_by_leaf", "weigh_nodes", "zero_when_ready"]

n_shards = 1
cost_follows_plan = True
can_fuse_search = False

_SMALL_CHUNK = 1024  # candidates, for all parts together
_LARGE_CHUNK = 16384  # candidates, for each part
_MOST_PARTS = 8


class _Buffers(NamedTuple):
    """The results of the kernels in `rows`, in their order there. Each call overwrites them."""

    scales: Float32[Array, "2 lanes"]
    entries: Int32[Array, "features rows 2"]  # grouped by node, and sorted within each
    spare: Int32[Array, "threads rows 2"]
    goes_right: Bool[Array, " rows"]
    spans: Int32[Array, "nodes 2"]  # where each node's entries start and end
    child_spans: Int32[Array, "2 2"]  # those of the two latest children
    exact_totals: UInt32[Array, "2 planes 2 2"]  # their sums, as int64
    totals: Float32[Array, "2 channels"]


class Workspace(NamedTuple):
    """The working memory for one tree."""

    pairs: Complex64[Array, "planes rows"]
    buffers: _Buffers


class _Scan(NamedTuple):
    """How far the search of two nodes has come."""

    cursors: UInt32[Array, "2 parts words 2"]
    best: BestCandidate
    n_remaining: Float32[Array, " 1"]  # at most so many candidates are left


def tile_size(bins: Presorted, n_channels: int, max_depth: int) -> int:
    return 1


def grows_together(bins: Presorted, n_trees: int) -> bool:
    return False


def open_root(
    presorted: Presorted, channels: Channels, sampled: Bool[Array, " rows"], capacity: Capacity
) -> tuple[Workspace, Float32[Array, " channels"]]:
    pairs = cpu.interleave(channels)
    shapes = {
        "scales": Buffer((2, 2 * len(pairs)), jnp.float32),
        "entries": Buffer(presorted.entries.shape, jnp.int32),
        "spare": Buffer((thread_count(), presorted.n_rows + 1, 2), jnp.int32),
        "goes_right": Buffer((presorted.n_rows,), bool),
        "spans": Buffer((capacity.nodes, 2), jnp.int32),
        "child_spans": Buffer((2, 2), jnp.int32),
        "exact_totals": Buffer((2, len(pairs), 2, 2), jnp.uint32),
        "totals": Buffer((2, len(channels)), jnp.float32),
    }
    results = tuple(shapes[name] for name in _Buffers._fields)
    buffers = _Buffers(*rows.open_sorted_root(results, pairs, sampled, presorted.entries))
    return Workspace(pairs, buffers), buffers.totals[1]  # the root passes for a right child


def split_node(workspace: Workspace, plan: Plan) -> Workspace:
    buffers = in_place(rows.split_sorted, (workspace.pairs, plan), workspace.buffers)
    return workspace._replace(buffers=_Buffers(*buffers))


def _scan_chunk(
    presorted: Presorted,
    workspace: Workspace,
    score: ScoreFunction,
    allowed: Bool[Array, "2 features"],
    size: int,
    scan: _Scan,
) -> _Scan:
    """List up to `size` more candidates of each node, score them, and keep the best so far."""
    buffers = workspace.buffers
    n_channels = buffers.totals.shape[1]
    results = (
        Buffer(scan.cursors.shape, jnp.uint32),
        Buffer((2, n_channels, 2, len(presorted.directions), size), jnp.float32),
        Buffer((2, 2, size), jnp.int32),
    )
    fixed = (
        workspace.pairs,
        buffers.scales,
        buffers.entries,
        buffers.child_spans,
        buffers.exact_totals,
        allowed,
    )
    cursors, sums, places = candidates.list_chunk(
        results, *fixed, scan.cursors, input_output_aliases={len(fixed): 0}
    )
    features = places[0]
    chunk = (
        cursors,
        sums,
        places,
        score(sums, features),
        buffers.entries,
        presorted.columns.words,
        presorted.has_missing,
        presorted.is_narrow[None],
    )
    best = scan.best
    updated = (best.test, best.score, best.child_sums, best.words, scan.n_remaining)
    test, best_score, child_sums, words, n_remaining = in_place(
        candidates.keep_best, chunk, updated
    )
    best = BestCandidate(test=test, words=words, score=best_score, child_sums=child_sums)
    return _Scan(cursors, best, n_remaining)


def best_thresholds(
    presorted: Presorted,
    workspace: Workspace,
    plan: Plan,
    score: ScoreFunction,
    allowed: Bool[Array, "2 features"],
) -> BestCandidate:
    n_channels = workspace.buffers.totals.shape[1]
    n_features = len(presorted.sources)
    n_parts = min(-(-thread_count() // 2), _MOST_PARTS, n_features)  # for each of the two nodes
    spans = workspace.buffers.child_spans
    n_entries = (spans[:, 1] - spans[:, 0]).max().astype(jnp.float32) * n_features
    cursor_words = candidates.CURSOR_WORDS + candidates.WORDS_PER_PLANE * len(workspace.pairs)
    scan = _Scan(
        cursors=jnp.zeros((2, n_parts, cursor_words, 2), jnp.uint32),
        best=BestCandidate(
            test=jnp.zeros((2, 3), jnp.int32),
            words=jnp.zeros((2, SET_WORDS), jnp.int32),
            score=jnp.full(2, -jnp.inf, jnp.float32),
            child_sums=jnp.zeros((2, 2, n_channels), jnp.float32),
        ),
        n_remaining=jnp.where(plan[0, LEFT] >= -1, n_entries, 0)[None],
    )

    def scan_until(n_remaining: float, size: int, scan: _Scan) -> _Scan:
        scan_chunk = functools.partial(_scan_chunk, presorted, workspace, score, allowed, size)
        return lax.while_loop(lambda scan: scan.n_remaining[0] > n_remaining, scan_chunk, scan)

    # A whole chunk is scored however little of it is filled, so the last ones are small.
    large = n_parts * _LARGE_CHUNK
    if presorted.entries.size > 16 * large:
        scan = scan_until(large / 2, large, scan)
    small = n_parts * (_SMALL_CHUNK // n_parts // 16 * 16)
    return scan_until(0, small, scan).best


def find_leaves(columns: Values, splits: SplitTable) -> Int32[Array, " rows"]:
    return rows.walk_values(Buffer((columns.n_rows,), jnp.int32), splits, columns.words)
