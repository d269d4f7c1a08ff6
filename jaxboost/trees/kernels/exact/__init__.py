"""Kernels for exact search on a CPU. Importing this compiles them, or loads them from the cache.

Every column keeps a node's rows together and in order. A node has as many candidates as entries,
so they are scored a fixed-size chunk at a time, by the same JAX code that scores histograms.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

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
    Capacity,
    Channels,
    Choice,
    Ordering,
    Plan,
    SplitTable,
)

__all__ = ["sum_by_leaf", "weigh_nodes", "zero_when_ready"]

n_shards, cost_follows_plan = 1, True

_SMALL_CHUNK = 1024
_LARGE_CHUNK = 16384


class Children(NamedTuple):
    """It stands in for `CandidateSums`. After the first field come the kernels' results, in order."""

    pairs: Complex64[Array, "planes rows"]
    scales: Float32[Array, "2 lanes"]
    entries: Int32[Array, "features rows 2"]
    spare: Int32[Array, "threads rows 2"]
    goes_right: Bool[Array, " rows"]
    spans: Int32[Array, "nodes 2"]
    latest: Int32[Array, "2 2"]  # the spans of the two children
    exact_totals: UInt32[Array, "2 planes 2 2"]
    totals: Float32[Array, "2 channels"]


def tile_size(bins: Presorted, n_channels: int, max_depth: int) -> int:
    return 1


def grows_together(bins: Presorted, n_trees: int) -> bool:
    return False


def open_root(
    bins: Presorted, channels: Channels, ordering: Ordering, sampled: Array, capacity: Capacity
) -> tuple[None, Children]:
    pairs = cpu.interleave(channels)
    results = (
        Buffer((2, 2 * len(pairs)), jnp.float32),
        Buffer(bins.entries.shape, jnp.int32),
        Buffer((thread_count(), bins.n_rows + 1, 2), jnp.int32),
        Buffer((bins.n_rows,), bool),
        Buffer((capacity.nodes, 2), jnp.int32),
        Buffer((2, 2), jnp.int32),
        Buffer((2, len(pairs), 2, 2), jnp.uint32),
        Buffer((2, len(channels)), jnp.float32),
    )
    return None, Children(pairs, *rows.open_sorted_root(results, pairs, sampled, bins.entries))


def split_nodes(bins: Presorted, _: None, sides: Children, plan: Plan) -> tuple[None, Children]:
    return None, Children(sides.pairs, *in_place(rows.split_sorted, (sides.pairs, plan), sides[1:]))


def best_thresholds(
    bins: Presorted,
    children: Children,
    plan: Plan,
    score: Callable[[Array, Array], Array],
    allowed: Bool[Array, "2 features"],
) -> tuple[Choice, Int32[Array, "2 words"]]:
    """`score` maps sums and each candidate's feature to scores.

    Ties go as in XGBoost: to the lowest feature, and in a complete one to the highest threshold.
    """
    n_channels, n_parts = (
        children.totals.shape[1],
        min(-(-thread_count() // 2), 8, len(bins.sources)),
    )
    given = (
        children.pairs,
        children.scales,
        children.entries,
        children.latest,
        children.exact_totals,
        allowed,
    )
    n_entries = (children.latest[:, 1] - children.latest[:, 0]).max().astype(jnp.float32) * len(
        bins.sources
    )

    def take_chunk(size: int, state: Any) -> Any:
        cursors, *best = state
        shapes = (
            Buffer(cursors.shape, jnp.uint32),
            Buffer((2, n_channels, 2, len(bins.directions), size), jnp.float32),
            Buffer((2, 2, size), jnp.int32),
        )
        aliases = {len(given): 0}
        cursors, sums, places = candidates.list_chunk(
            shapes, *given, cursors, input_output_aliases=aliases
        )
        fixed = (
            cursors,
            sums,
            places,
            score(sums, places[0]),
            children.entries,
            bins.columns.words,
        )
        return cursors, *in_place(
            candidates.keep_best, (*fixed, bins.has_missing, bins.is_narrow[None]), best
        )

    state = (
        jnp.zeros((2, n_parts, candidates.CURSOR_WORDS + 4 * len(children.pairs), 2), jnp.uint32),
        jnp.zeros((2, 3), jnp.int32),
        jnp.full(2, -jnp.inf, jnp.float32),
        jnp.zeros((2, 2, n_channels), jnp.float32),
        jnp.zeros((2, SET_WORDS), jnp.int32),
        jnp.where(plan[0, LEFT] >= -1, n_entries, 0)[None],  # at most so many candidates are left
    )
    large = n_parts * _LARGE_CHUNK
    if bins.entries.size > 16 * large:
        state = lax.while_loop(
            lambda own: own[-1][0] > large / 2, lambda own: take_chunk(large, own), state
        )
    small = n_parts * (_SMALL_CHUNK // n_parts // 16 * 16)
    state = lax.while_loop(lambda own: own[-1][0] > 0, lambda own: take_chunk(small, own), state)
    return Choice(*state[1:4]), state[4]


def find_leaves(columns: Values, splits: SplitTable) -> Int32[Array, " rows"]:
    return rows.walk_values(Buffer((columns.n_rows,), jnp.int32), splits, columns.words)
