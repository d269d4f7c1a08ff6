"""The reference kernels, in JAX alone. `layout.Kernels` says what each does.

Sums are int64 inside `jax.enable_x64` scopes, and cross their edges as pairs of uint32, so the
caller's own precision is left as it is.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, Int64, UInt8, UInt32

from jaxboost.data.bins import (
    CATEGORY_BINS,
    DEFAULT,
    END_CELL,
    FIRST_CELL,
    MAX_BINS,
    MISSING_CELL,
    Bins,
    Columns,
)
from jaxboost.trees.kernels.layout import (
    BIN,
    CHILD_SLOT,
    CURVATURE_CHANNEL,
    FEATURE,
    FIXED_POINT_BITS,
    L2,
    LEAST_CURVATURE,
    LEFT,
    MAX_SCALE_EXPONENT,
    MISSING_BIN,
    NODE,
    SET_WORDS,
    SLOT,
    Capacity,
    Channels,
    Choice,
    Ordering,
    Plan,
    Ranks,
    Routes,
    Sides,
)

_COUNTERS_PER_TILE = 1 << 20

Histograms = Int64[Array, "nodes cells channels"]


class Workspace(NamedTuple):
    values: UInt32[Array, "rows channels 2"]
    units: Float32[Array, " channels"]
    ordering: Ordering
    nodes: Int32[Array, " rows"]  # the last node of `tile_of_node` for rows outside the sample
    tile_of_node: Int32[Array, " nodes"]  # -1 throughout, between calls
    histograms: UInt32[Array, "slots cells channels 2"]


def _narrow(wide: Int64[Array, "*shape"]) -> UInt32[Array, "*shape 2"]:
    return lax.bitcast_convert_type(wide, jnp.uint32)


def _widen(narrow: UInt32[Array, "*shape 2"]) -> Int64[Array, "*shape"]:
    return lax.bitcast_convert_type(narrow, jnp.int64)


def _to_fixed_point(
    channels: Channels,
) -> tuple[Int64[Array, "rows channels"], Float32[Array, " channels"]]:
    values = channels.T
    magnitude = jnp.abs(values).astype(jnp.float64).sum(axis=0)
    exponent = (lax.bitcast_convert_type(magnitude, jnp.int64) >> 52) - 1022
    exponent = jnp.minimum(FIXED_POINT_BITS - exponent, MAX_SCALE_EXPONENT).astype(jnp.int32)
    scale, unit = (
        lax.bitcast_convert_type((127 + e) << 23, jnp.float32) for e in (exponent, -exponent)
    )
    return (values * scale[None]).astype(jnp.int64), jnp.where(
        jnp.isfinite(magnitude), unit, jnp.nan
    )


def _add_at(counters: Array, places: tuple[Array, ...], values: Array) -> Array:
    return counters.at[places].add(values, mode="drop", wrap_negative_indices=False)


def _prefixes(bins: Bins, histograms: Histograms) -> Histograms:
    """Running sums over each feature's bins. What overflows on the way cancels."""
    running = lax.cumsum(histograms, axis=1)
    return running - (running - histograms)[:, bins.features[FIRST_CELL][bins.cell_feature]]


def _histograms(
    bins: Bins, values: Int64[Array, "rows channels"], tiles: Int32[Array, " rows"], tile: int
) -> Histograms:
    """Rows whose place in the tile is -1 are left out."""

    def count(column: UInt8[Array, " rows"]) -> Int64[Array, "tile bins channels"]:
        return _add_at(
            jnp.zeros((tile, MAX_BINS, values.shape[1]), jnp.int64), (tiles, column), values
        )

    by_column = jnp.swapaxes(lax.map(count, bins.columns.dense), 0, 1)
    if not bins.is_sparse:
        return by_column[:, bins.cell_feature, bins.cell_bin]
    listed, nodes = bins.by_row, jnp.arange(tile)[:, None]
    entries = jnp.arange(len(listed.cells), dtype=jnp.int32)
    rows = jnp.searchsorted(listed.starts, entries, side="right") - 1
    cells = jnp.zeros((tile, bins.n_cells, values.shape[1]), jnp.int64)
    cells = _add_at(
        cells, (jnp.where(rows < len(tiles), tiles[rows], -1), listed.cells), values[rows]
    )
    cells = _add_at(cells, (nodes[..., None], listed.slot_cells[None]), by_column)
    present = _prefixes(bins, cells)[:, bins.features[END_CELL] - 1]
    defaults = bins.features[FIRST_CELL] + bins.columns.places[:, DEFAULT]
    return cells.at[:, defaults].set(by_column[:, :1].sum(axis=2) - present)


def _sorted(
    bins: Bins, histograms: Histograms, units: Float32[Array, " channels"], ordering: Ordering
) -> tuple[Histograms, Ranks]:
    """With each categorical feature's bins in the order that `layout.Ordering` describes."""
    bin_ = jnp.arange(MAX_BINS, dtype=jnp.int32)[None]
    first, is_used = (
        bins.features[row, bins.categorical, None] for row in (FIRST_CELL, CATEGORY_BINS)
    )
    is_used = bin_ < is_used
    cells = jnp.where(is_used, first + bin_, bins.n_cells)
    own = histograms.at[:, cells].get(mode="fill", fill_value=0)
    sums = own.astype(jnp.float32) * units[None, None, None]
    G = sums[..., : ordering.shape[1]]
    H = sums[..., ordering[CURVATURE_CHANNEL].astype(jnp.int32)]
    l2, least = (ordering[row][None, None, None] for row in (L2, LEAST_CURVATURE))
    ratios = jnp.where((H > 0) & (least <= H), G / (H + l2), 0)
    output = lax.argmax((G * ratios).max(axis=2, keepdims=True), 3, jnp.int32)
    bits = lax.bitcast_convert_type(
        jnp.take_along_axis(ratios, output[..., None], 3)[..., 0], jnp.int32
    )
    keys = jnp.where(is_used[None], (bits ^ (bits >> 31 & 0x7FFFFFFF)) & -MAX_BINS, 0x7FFFFF00)
    order = jnp.sort(keys | bin_[None], axis=2) & MAX_BINS - 1
    in_order = jnp.take_along_axis(own, order[..., None], 2)
    ranks = jnp.zeros(histograms.shape[:2], jnp.uint8)
    ranks = ranks.at[:, cells].set(jnp.argsort(order, axis=2).astype(jnp.uint8), mode="drop")
    return histograms.at[:, cells].set(in_order, mode="drop"), ranks


def _sides(bins: Bins, histograms: Histograms, workspace: Workspace) -> Sides:
    units, ranks = workspace.units, jnp.zeros((len(histograms), 0), jnp.uint8)
    if bins.has_categories:
        histograms, ranks = _sorted(bins, histograms, units, workspace.ordering)
    prefixes = _prefixes(bins, histograms)
    total, left = prefixes[:, bins.features[END_CELL, 0] - 1][:, None, None], prefixes[:, None]
    if len(bins.is_candidate) == 2:
        missing = histograms[:, bins.features[MISSING_CELL][bins.cell_feature]]
        left = jnp.stack([prefixes, prefixes + missing], axis=1)
    sums = jnp.moveaxis(jnp.stack([left, total - left]).astype(jnp.float32), -1, 1)
    return Sides(sums * units[None, :, None, None, None], ranks)


def _bins_of(columns: Columns, features: Int32[Array, " rows"]) -> Int32[Array, " rows"]:
    """Each row's bin, of a feature of its own."""
    rows = jnp.arange(columns.n_rows, dtype=jnp.int32)
    if not len(columns.places):
        return columns.dense[features, rows].astype(jnp.int32)
    column, offset, slots, default = columns.places[features].T
    own = columns.dense[column, rows].astype(jnp.int32) - offset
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


def _child(columns: Columns, table: Routes, lines: Int32[Array, " rows"]) -> Int32[Array, " rows"]:
    """Where each row goes from its own line of a table."""
    found, last_left = _bins_of(columns, table[lines, FEATURE]), table[lines, BIN]
    side = ((found > last_left) & (found != table[lines, MISSING_BIN])).astype(jnp.int32)
    if table.shape[1] > SET_WORDS:
        members = table[lines, table.shape[1] - SET_WORDS + (found >> 5)]
        side = jnp.where(last_left < 0, members >> (found & 31) & 1, side)
    return table[lines, LEFT] + side


def tile_size(bins: Bins, n_channels: int, max_depth: int) -> int:
    # Every call reads all rows, so take a whole level at once if memory allows.
    size = max(len(bins.columns.dense) * MAX_BINS, bins.n_cells) * n_channels
    return max(1, min(2 ** max(max_depth - 2, 0), _COUNTERS_PER_TILE // size, bins.n_rows // 16))


def grows_together(bins: Bins, n_trees: int) -> bool:
    return False


def open_root(
    bins: Bins,
    channels: Channels,
    ordering: Ordering,
    sampled: Bool[Array, " rows"],
    capacity: Capacity,
) -> tuple[Workspace, Sides]:
    with jax.enable_x64(True):
        values, units = _to_fixed_point(channels)
        root = _histograms(bins, values, sampled.astype(jnp.int32) - 1, 1)
        histograms = jnp.zeros((capacity.slots, *root.shape[1:]), jnp.int64).at[1].set(root[0])
        workspace = Workspace(
            _narrow(values),
            units,
            ordering,
            jnp.where(sampled, 0, capacity.nodes).astype(jnp.int32),
            jnp.full(capacity.nodes + 1, -1, jnp.int32),
            _narrow(histograms),
        )
        return workspace, _sides(bins, histograms[: 2 * capacity.tile], workspace)


def split_nodes(
    bins: Bins, workspace: Workspace, sides: Sides, plan: Plan
) -> tuple[Workspace, Sides]:
    tile, used = len(plan), plan[:, LEFT] >= 0
    planned = jnp.where(used, plan[:, NODE], len(workspace.tile_of_node))
    tile_of_node = workspace.tile_of_node.at[planned].set(
        jnp.arange(tile, dtype=jnp.int32), mode="drop"
    )
    tiles = tile_of_node[workspace.nodes]
    nodes = jnp.where(tiles >= 0, _child(bins.columns, plan, tiles), workspace.nodes)
    left_tiles = jnp.where(nodes == plan[tiles, LEFT], tiles, -1)
    slots = plan[:, CHILD_SLOT, None] + jnp.arange(2, dtype=jnp.int32)[None]
    kept = used & (plan[:, CHILD_SLOT] >= 0)
    slots = jnp.where(kept[:, None], slots, len(workspace.histograms)).ravel()
    with jax.enable_x64(True):
        left = _histograms(bins, _widen(workspace.values), left_tiles, tile)
        right = _widen(workspace.histograms[plan[:, SLOT]]) - left
        children = jnp.stack([left, right], axis=1).reshape(2 * tile, *left.shape[1:])
        histograms = workspace.histograms.at[slots].set(_narrow(children), mode="drop")
        sides = _sides(bins, children, workspace)
    return workspace._replace(nodes=nodes, histograms=histograms), sides


def best_candidates(
    bins: Bins,
    sides: Sides,
    scores: Float32[Array, "nodes directions cells"],
    allowed: Bool[Array, "nodes features"],
) -> Choice:
    n_nodes, n_directions, _ = scores.shape
    scores = jnp.where(allowed[:, None, bins.cell_feature] & ~jnp.isnan(scores), scores, -jnp.inf)
    best = scores.max(axis=(1, 2))
    is_best, last = scores == best[:, None, None], jnp.iinfo(jnp.int32).max
    feature = jnp.where(is_best, bins.cell_feature[None, None], last).min(axis=(1, 2))
    is_best &= bins.cell_feature[None, None] == feature[:, None, None]
    scan_order = jnp.stack([bins.cell_bin, 2 * MAX_BINS - 1 - bins.cell_bin])[:n_directions]
    step = jnp.where(is_best, scan_order[None], last).min(axis=(1, 2))
    direction, start = step // MAX_BINS, bins.features[FIRST_CELL, feature]
    bin_ = jnp.where(direction == 1, 2 * MAX_BINS - 1 - step, step)
    missing_bin = direction * (bins.features[MISSING_CELL, feature] - start)
    sums = sides.sums[:, :, jnp.arange(n_nodes), direction, start + bin_]
    return Choice(jnp.stack([feature, bin_, missing_bin], axis=1), best, jnp.moveaxis(sums, 2, 0))


def find_leaves(columns: Columns, routes: Routes) -> Int32[Array, " rows"]:
    def descend(nodes: Int32[Array, " rows"]) -> Int32[Array, " rows"]:
        return jnp.where(routes[nodes, LEFT] > 0, _child(columns, routes, nodes), nodes)

    root = jnp.zeros(columns.n_rows, jnp.int32)
    return lax.while_loop(lambda nodes: jnp.any(routes[nodes, LEFT] > 0), descend, root)


def sum_by_leaf(
    channels: Channels, leaves: Int32[Array, " rows"] | None, n_nodes: int
) -> Float32[Array, "2 channels nodes"]:
    with jax.enable_x64(True):
        values, units = _to_fixed_point(channels)
        if leaves is None:
            sums = values.sum(axis=0, keepdims=True)
        else:
            sums = jnp.zeros((n_nodes, len(channels)), jnp.int64).at[leaves].add(values)
        exact = sums.T.astype(jnp.float64) * units[:, None].astype(jnp.float64)
        # A conversion there and back is one that XLA may drop as excess precision.
        rounded = lax.reduce_precision(exact, exponent_bits=8, mantissa_bits=23)
        return jnp.stack([rounded, exact - rounded]).astype(jnp.float32)
