"""The kernels in JAX alone, for any device and for many. `layout.Kernels` says what each does.

Sums are int64 inside `jax.enable_x64` scopes, and cross their edges as pairs of uint32, so the
caller's own precision is left as it is. Nothing is float64, which a TPU lacks.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, Int64, Real, UInt32

from jaxboost.data.bins import (
    DEFAULT,
    END_CELL,
    FIRST_CELL,
    MAX_BINS,
    Bins,
    Columns,
)
from jaxboost.trees.kernels.layout import (
    CHILD_SLOT,
    FIXED_POINT_BITS,
    LEFT,
    MAX_SCALE_EXPONENT,
    NODE,
    SLOT,
    BestCandidate,
    CandidateSums,
    Capacity,
    Channels,
    Kernels,
    Ordering,
    Plan,
    SplitTable,
)
from jaxboost.trees.kernels.portable import candidates
from jaxboost.trees.kernels.portable.candidates import Histograms, prefixes_of, sides_of
from jaxboost.trees.kernels.portable.formulations import FORMULATIONS, Values, add_at
from jaxboost.trees.kernels.portable.routing import children

_LARGEST_TILE = 256


class Workspace(NamedTuple):
    values: UInt32[Array, "rows channels 2"]
    units: Float32[Array, " channels"]
    ordering: Ordering
    nodes: Int32[Array, " rows"]  # the last node of `tile_of_node` for rows outside the sample
    tile_of_node: Int32[Array, " nodes"]  # -1 throughout, between calls
    histograms: UInt32[Array, "slots cells channels 2"]


def _narrow(wide: Int64[Array, "*shape"]) -> UInt32[Array, "*shape 2"]:
    return jnp.stack([wide.astype(jnp.uint32), (wide >> 32).astype(jnp.uint32)], axis=-1)


def _widen(narrow: UInt32[Array, "*shape 2"]) -> Int64[Array, "*shape"]:
    return narrow[..., 0].astype(jnp.int64) | narrow[..., 1].astype(jnp.int64) << 32


def _power_of_two(exponent: Int32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    return lax.bitcast_convert_type((127 + exponent) << 23, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Portable:
    """Inside `shard_map`, `axes` names the mesh's axes, over which sums are then taken too."""

    formulation: str = "portable"
    axes: tuple[str, ...] = ()
    n_shards: int = 1
    cost_follows_plan: bool = False
    can_fuse_search: bool = False

    def _sum_of_shards(self, sums: Array) -> Array:
        return lax.psum(sums, self.axes) if self.axes else sums

    def _pick(self, table: Array, lines: Int32[Array, " rows"]) -> Array:
        return FORMULATIONS[self.formulation].pick(table, lines)

    def _to_fixed_point(self, channels: Channels) -> tuple[Values, Float32[Array, " channels"]]:
        """The sum of magnitudes is itself found in fixed point, so no order of rows changes it."""
        magnitudes = jnp.abs(channels)
        largest = (lax.bitcast_convert_type(magnitudes, jnp.int32) >> 23 & 255).max(axis=1)
        largest = lax.pmax(largest, self.axes) if self.axes else largest
        coarse = jnp.minimum(127 + 30 - largest, MAX_SCALE_EXPONENT)  # the largest gets 31 bits
        total = (magnitudes * _power_of_two(coarse)[:, None]).astype(jnp.int64).sum(axis=1)
        n_bits = 64 - lax.clz(self._sum_of_shards(total)).astype(jnp.int32)
        exponent = jnp.minimum(FIXED_POINT_BITS - n_bits + coarse, MAX_SCALE_EXPONENT)
        values = (channels * _power_of_two(exponent)[:, None]).astype(jnp.int64)
        return values.T, jnp.where(largest < 255, _power_of_two(-exponent), jnp.nan)

    def _histograms(
        self, bins: Bins, values: Values, tiles: Int32[Array, " rows"], tile: int
    ) -> Histograms:
        """Rows whose place in the tile is -1 are left out."""
        by_column = FORMULATIONS[self.formulation].count(bins.columns.dense, values, tiles, tile)
        if not bins.is_sparse:
            return self._sum_of_shards(by_column[:, bins.cell_feature, bins.cell_bin])
        listed, nodes = bins.by_row, jnp.arange(tile)[:, None]
        entries = jnp.arange(len(listed.cells), dtype=jnp.int32)
        rows = jnp.searchsorted(listed.starts, entries, side="right") - 1
        cells = jnp.zeros((tile, bins.n_cells, values.shape[1]), jnp.int64)
        cells = add_at(
            cells, (jnp.where(rows < len(tiles), tiles[rows], -1), listed.cells), values[rows]
        )
        cells = add_at(cells, (nodes[..., None], listed.slot_cells[None]), by_column)
        present = prefixes_of(bins, cells)[:, bins.features[END_CELL] - 1]
        defaults = bins.features[FIRST_CELL] + bins.columns.places[:, DEFAULT]
        return cells.at[:, defaults].set(by_column[:, :1].sum(axis=2) - present)

    def tile_size(self, bins: Bins, n_channels: int, max_depth: int) -> int:
        # Every call reads all rows, so take a whole level at once if memory allows.
        size = max(len(bins.columns.dense) * MAX_BINS, bins.n_cells) * n_channels
        affordable = min(FORMULATIONS[self.formulation].counters_per_tile // size, _LARGEST_TILE)
        return max(1, min(2 ** max(max_depth - 2, 0), affordable, bins.n_rows // 16))

    def grows_together(self, bins: Bins, n_trees: int) -> bool:
        return False

    def zero_when_ready(self, n_margins: int) -> Int32[Array, ""]:
        return jnp.int32(0)

    def open_root(
        self,
        bins: Bins,
        channels: Channels,
        ordering: Ordering,
        sampled: Bool[Array, " rows"],
        capacity: Capacity,
    ) -> tuple[Workspace, CandidateSums]:
        with jax.enable_x64(True):
            values, units = self._to_fixed_point(channels)
            root = self._histograms(bins, values, sampled.astype(jnp.int32) - 1, 1)
            histograms = jnp.zeros((capacity.slots, *root.shape[1:]), jnp.int64).at[1].set(root[0])
            workspace = Workspace(
                _narrow(values),
                units,
                ordering,
                jnp.where(sampled, 0, capacity.nodes).astype(jnp.int32),
                jnp.full(capacity.nodes + 1, -1, jnp.int32),
                _narrow(histograms),
            )
            return workspace, sides_of(bins, histograms[: 2 * capacity.tile], units, ordering)

    def split_nodes(
        self, bins: Bins, workspace: Workspace, sides: CandidateSums, plan: Plan
    ) -> tuple[Workspace, CandidateSums]:
        tile, used = len(plan), plan[:, LEFT] >= 0
        planned = jnp.where(used, plan[:, NODE], len(workspace.tile_of_node))
        places = jnp.arange(tile, dtype=jnp.int32)
        tiles = self._pick(
            workspace.tile_of_node.at[planned].set(places, mode="drop"), workspace.nodes
        )
        nodes = jnp.where(
            tiles >= 0, children(self._pick, bins.columns, plan, tiles), workspace.nodes
        )
        left_tiles = jnp.where(nodes == self._pick(plan[:, LEFT], tiles), tiles, -1)
        slots = plan[:, SLOT : CHILD_SLOT + 1]
        kept = used & (plan[:, CHILD_SLOT] >= 0)
        slots = jnp.where(kept[:, None], slots, len(workspace.histograms)).ravel()
        with jax.enable_x64(True):
            left = self._histograms(bins, _widen(workspace.values), left_tiles, tile)
            right = _widen(workspace.histograms[plan[:, SLOT]]) - left
            both = jnp.stack([left, right], axis=1).reshape(2 * tile, *left.shape[1:])
            histograms = workspace.histograms.at[slots].set(_narrow(both), mode="drop")
            sides = sides_of(bins, both, workspace.units, workspace.ordering)
        return workspace._replace(nodes=nodes, histograms=histograms), sides

    def best_candidates(self, *arguments: Any, **keywords: Any) -> BestCandidate:
        return candidates.best_candidates(*arguments, **keywords)

    def find_leaves(self, columns: Columns, splits: SplitTable) -> Int32[Array, " rows"]:
        def is_split(nodes: Int32[Array, " rows"]) -> Bool[Array, " rows"]:
            return self._pick(splits[:, LEFT], nodes) > 0

        def descend(nodes: Int32[Array, " rows"]) -> Int32[Array, " rows"]:
            return jnp.where(is_split(nodes), children(self._pick, columns, splits, nodes), nodes)

        root = jnp.zeros(columns.n_rows, jnp.int32)
        return lax.while_loop(lambda nodes: is_split(nodes).any(), descend, root)

    def weigh_nodes(
        self, splits: SplitTable, leaves: Int32[Array, " rows"], weight: Real[Array, " rows"]
    ) -> Float32[Array, " nodes"]:
        left = splits[:, LEFT]

        def sum_children(state: tuple[Array, Array]) -> tuple[Array, Array]:
            sums, _ = state
            raised = jnp.where(left > 0, sums[left] + sums[left + 1], sums)
            return raised, (raised > sums).any()

        of_leaves = self.sum_by_leaf(weight.astype(jnp.float32)[None], leaves, len(splits))[0, 0]
        start = (of_leaves, jnp.array(True))
        return lax.while_loop(lambda state: state[1], sum_children, start)[0]

    def sum_by_leaf(
        self, channels: Channels, leaves: Int32[Array, " rows"] | None, n_nodes: int
    ) -> Float32[Array, "2 channels nodes"]:
        with jax.enable_x64(True):
            values, units = self._to_fixed_point(channels)
            if leaves is None:
                sums = values.sum(axis=0, keepdims=True)
            else:
                # A leaf's number passes for a node and a bin.
                bins, count = leaves.astype(jnp.uint8)[None], FORMULATIONS[self.formulation].count
                sums = count(bins, values, leaves // MAX_BINS, -(-n_nodes // MAX_BINS))
                sums = sums.reshape(-1, len(channels))[:n_nodes]
            sums = self._sum_of_shards(sums).T
            rounded = sums.astype(jnp.float32)
            remainder = (sums - rounded.astype(jnp.int64)).astype(jnp.float32)
            return jnp.stack([rounded, remainder]) * units[None, :, None]


def on_one_device(kernels: Kernels) -> Kernels:
    """The same kernels, for arrays that are not spread over a mesh."""
    return Portable(kernels.formulation) if isinstance(kernels, Portable) else kernels
