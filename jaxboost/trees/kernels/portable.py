"""The reference kernels, in JAX alone. `layout.Kernels` says what each does.

Sums are int64 inside `jax.enable_x64` scopes, and cross their edges as pairs of uint32, so the
caller's own precision is left as it is.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, Int64, UInt8, UInt32

from jaxboost.data.bins import END_CELL, FIRST_CELL, MAX_BINS, MISSING_CELL, Bins
from jaxboost.trees.kernels.layout import (
    BIN,
    CHILD_SLOT,
    FEATURE,
    FIXED_POINT_BITS,
    LEFT,
    MAX_SCALE_EXPONENT,
    MISSING_BIN,
    NODE,
    SLOT,
    Capacity,
    Channels,
    Choice,
    Sides,
)

_COUNTERS_PER_TILE = 1 << 20


class Workspace(NamedTuple):
    values: UInt32[Array, "rows channels 2"]
    units: Float32[Array, " channels"]
    nodes: Int32[Array, " rows"]  # the last node of `tile_of_node` for rows outside the sample
    tile_of_node: Int32[Array, " nodes"]  # -1 throughout, between calls
    prefixes: UInt32[Array, "slots cells channels 2"]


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


def _prefixes(
    bins: Bins, values: Int64[Array, "rows channels"], tiles: Int32[Array, " rows"], tile: int
) -> Int64[Array, "tile cells channels"]:
    """Running sums over each feature's bins. Rows whose place in the tile is -1 are left out."""

    def histogram(column: UInt8[Array, " rows"]) -> Int64[Array, "tile bins channels"]:
        counters = jnp.zeros((tile, MAX_BINS, values.shape[1]), jnp.int64)
        return counters.at[tiles, column].add(values, mode="drop", wrap_negative_indices=False)

    running = lax.cumsum(lax.map(histogram, bins.by_feature), axis=2)
    return jnp.swapaxes(running[bins.cell_feature, :, bins.cell_bin], 0, 1)


def _sides(
    bins: Bins, prefixes: Int64[Array, "nodes cells channels"], units: Float32[Array, " channels"]
) -> Sides:
    total = prefixes[:, bins.features[END_CELL, 0] - 1][:, None, None]
    left = prefixes[:, None]
    if len(bins.is_candidate) == 2:
        missing_cell = bins.features[MISSING_CELL][bins.cell_feature]
        missing = prefixes[:, missing_cell] - prefixes[:, missing_cell - 1]
        left = jnp.stack([prefixes, prefixes + missing], axis=1)
    sums = jnp.moveaxis(jnp.stack([left, total - left]).astype(jnp.float32), -1, 1)
    return sums * units[None, :, None, None, None]


def _child(bins: Bins, routes: Int32[Array, "rows columns"]) -> Int32[Array, " rows"]:
    found = bins.by_feature[routes[:, FEATURE], jnp.arange(bins.n_rows)].astype(jnp.int32)
    goes_right = (found > routes[:, BIN]) & (found != routes[:, MISSING_BIN])
    return routes[:, LEFT] + goes_right.astype(jnp.int32)


def tile_size(bins: Bins, n_channels: int, max_depth: int) -> int:
    # Every call reads all rows, so take a whole level at once if memory allows.
    affordable = _COUNTERS_PER_TILE // (bins.n_features * MAX_BINS * n_channels)
    return max(1, min(2 ** max(max_depth - 2, 0), affordable, bins.n_rows // 16))


def grows_together(bins: Bins, n_trees: int) -> bool:
    return False


def open_root(
    bins: Bins, channels: Channels, sampled: Bool[Array, " rows"], capacity: Capacity
) -> tuple[Workspace, Sides]:
    with jax.enable_x64(True):
        values, units = _to_fixed_point(channels)
        root = _prefixes(bins, values, sampled.astype(jnp.int32) - 1, 1)
        prefixes = jnp.zeros((capacity.slots, *root.shape[1:]), jnp.int64).at[1].set(root[0])
        workspace = Workspace(
            _narrow(values),
            units,
            jnp.where(sampled, 0, capacity.nodes).astype(jnp.int32),
            jnp.full(capacity.nodes + 1, -1, jnp.int32),
            _narrow(prefixes),
        )
        return workspace, _sides(bins, prefixes[: 2 * capacity.tile], units)


def split_nodes(
    bins: Bins, workspace: Workspace, sides: Sides, plan: Int32[Array, "tile 8"]
) -> tuple[Workspace, Sides]:
    tile, used = len(plan), plan[:, LEFT] >= 0
    planned = jnp.where(used, plan[:, NODE], len(workspace.tile_of_node))
    tile_of_node = workspace.tile_of_node.at[planned].set(
        jnp.arange(tile, dtype=jnp.int32), mode="drop"
    )
    tiles = tile_of_node[workspace.nodes]
    nodes = jnp.where(tiles >= 0, _child(bins, plan[tiles]), workspace.nodes)
    left_tiles = jnp.where(nodes == plan[tiles, LEFT], tiles, -1)
    slots = plan[:, CHILD_SLOT, None] + jnp.arange(2, dtype=jnp.int32)[None]
    kept = used & (plan[:, CHILD_SLOT] >= 0)
    slots = jnp.where(kept[:, None], slots, len(workspace.prefixes)).ravel()
    with jax.enable_x64(True):
        left = _prefixes(bins, _widen(workspace.values), left_tiles, tile)
        right = _widen(workspace.prefixes[plan[:, SLOT]]) - left
        children = jnp.stack([left, right], axis=1).reshape(2 * tile, *left.shape[1:])
        prefixes = workspace.prefixes.at[slots].set(_narrow(children), mode="drop")
        sides = _sides(bins, children, workspace.units)
    return workspace._replace(nodes=nodes, prefixes=prefixes), sides


def best_candidates(
    bins: Bins,
    sides: Sides,
    scores: Float32[Array, "nodes directions cells"],
    allowed: Bool[Array, "nodes features"],
) -> Choice:
    n_nodes, n_directions, _ = scores.shape
    scores = jnp.where(allowed[:, None, bins.cell_feature] & ~jnp.isnan(scores), scores, -jnp.inf)
    best = scores.max(axis=(1, 2))
    scan_order = jnp.stack([bins.cell_bin, 2 * MAX_BINS - 1 - bins.cell_bin])[:n_directions]
    order = 2 * MAX_BINS * bins.cell_feature[None] + scan_order
    is_best = scores == best[:, None, None]
    first = jnp.where(is_best, order[None], jnp.iinfo(jnp.int32).max).min(axis=(1, 2))
    feature, step = jnp.divmod(first, 2 * MAX_BINS)
    direction, start = step // MAX_BINS, bins.features[FIRST_CELL, feature]
    bin_ = jnp.where(direction == 1, 2 * MAX_BINS - 1 - step, step)
    missing_bin = direction * (bins.features[MISSING_CELL, feature] - start)
    sums = sides[:, :, jnp.arange(n_nodes), direction, start + bin_]
    return Choice(jnp.stack([feature, bin_, missing_bin], axis=1), best, jnp.moveaxis(sums, 2, 0))


def find_leaves(bins: Bins, routes: Int32[Array, "nodes 4"]) -> Int32[Array, " rows"]:
    def descend(nodes: Int32[Array, " rows"]) -> Int32[Array, " rows"]:
        return jnp.where(routes[nodes, LEFT] > 0, _child(bins, routes[nodes]), nodes)

    root = jnp.zeros(bins.n_rows, jnp.int32)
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
