"""The kernels in JAX alone, for any device and for many.

`layout.Kernels` and `layout.HistogramKernels` say what each does.

Sums are int64 inside `jax.enable_x64` scopes, and cross their edges as pairs of uint32, so the
caller's own precision is left as it is. Nothing is float64, which a TPU lacks.
"""

import dataclasses
from typing import NamedTuple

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
from jaxboost.trees.kernels.portable.candidates import (
    Histograms,
    best_candidates,
    candidate_sums,
    prefixes_of,
)
from jaxboost.trees.kernels.portable.formulations import FORMULATIONS, Values, add_at
from jaxboost.trees.kernels.portable.routing import children

_LARGEST_TILE = 256


class Workspace(NamedTuple):
    """The working memory for one tree."""

    values: UInt32[Array, "rows channels 2"]  # in fixed point
    units: Float32[Array, " channels"]  # what 1 stands for there
    ordering: Ordering
    nodes: Int32[Array, " rows"]  # the last node of `tile_of_node` for rows outside the sample
    tile_of_node: Int32[Array, " nodes"]  # -1 throughout, between calls
    histograms: UInt32[Array, "slots cells channels 2"]


def _narrow(wide: Int64[Array, "*shape"]) -> UInt32[Array, "*shape 2"]:
    """Cut each int64 into two uint32, which can leave an `enable_x64` scope."""
    return jnp.stack([wide.astype(jnp.uint32), (wide >> 32).astype(jnp.uint32)], axis=-1)


def _widen(narrow: UInt32[Array, "*shape 2"]) -> Int64[Array, "*shape"]:
    """Undo `_narrow`."""
    return narrow[..., 0].astype(jnp.int64) | narrow[..., 1].astype(jnp.int64) << 32


def _power_of_two(exponent: Int32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Give 2 ** exponent exactly, by writing the bits of a float32."""
    return lax.bitcast_convert_type((127 + exponent) << 23, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Portable:
    """The kernels in one of the `FORMULATIONS`.

    Inside `shard_map`, `axes` names the mesh's axes, over which sums are then taken too.
    """

    formulation: str = "portable"
    axes: tuple[str, ...] = ()
    n_shards: int = 1

    cost_follows_plan = False
    can_fuse_search = False

    def _sum_of_shards(self, sums: Array) -> Array:
        return lax.psum(sums, self.axes) if self.axes else sums

    def _pick(self, table: Array, lines: Int32[Array, " rows"]) -> Array:
        return FORMULATIONS[self.formulation].pick(table, lines)

    def _to_fixed_point(self, channels: Channels) -> tuple[Values, Float32[Array, " channels"]]:
        """Scale the channels to int64, and give each one's unit; NaN if it is not finite.

        The sum of magnitudes is itself found in fixed point, so no order of rows changes it.
        """
        magnitudes = jnp.abs(channels)
        # The largest biased exponent, which is 255 if a value is not finite.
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
        """Build a histogram for each place in a tile. Rows whose place is -1 are left out."""
        by_column = FORMULATIONS[self.formulation].count(bins.columns.dense, values, tiles, tile)
        if not bins.is_sparse:
            return self._sum_of_shards(by_column[:, bins.cell_feature, bins.cell_bin])
        # Count the listed entries, move the columns' counts to their cells, and leave each
        # feature's default bin the rest.
        listed = bins.by_row
        nodes = jnp.arange(tile)[:, None]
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
                values=_narrow(values),
                units=units,
                ordering=ordering,
                nodes=jnp.where(sampled, 0, capacity.nodes).astype(jnp.int32),
                tile_of_node=jnp.full(capacity.nodes + 1, -1, jnp.int32),
                histograms=_narrow(histograms),
            )
            return workspace, candidate_sums(bins, histograms[: 2 * capacity.tile], units, ordering)

    def split_nodes(
        self, bins: Bins, workspace: Workspace, candidates: CandidateSums, plan: Plan
    ) -> tuple[Workspace, CandidateSums]:
        tile = len(plan)
        is_used = plan[:, LEFT] >= 0

        # Find each row's place in the plan, and move those that have one.
        planned = jnp.where(is_used, plan[:, NODE], len(workspace.tile_of_node))
        places = jnp.arange(tile, dtype=jnp.int32)
        tile_of_node = workspace.tile_of_node.at[planned].set(places, mode="drop")
        tiles = self._pick(tile_of_node, workspace.nodes)
        moved = children(self._pick, bins.columns, plan, tiles)
        nodes = jnp.where(tiles >= 0, moved, workspace.nodes)

        # Count the left children, and subtract them from their parents for the right ones.
        left_tiles = jnp.where(nodes == self._pick(plan[:, LEFT], tiles), tiles, -1)
        is_kept = is_used & (plan[:, CHILD_SLOT] >= 0)
        slots = plan[:, SLOT : CHILD_SLOT + 1]
        slots = jnp.where(is_kept[:, None], slots, len(workspace.histograms)).ravel()
        with jax.enable_x64(True):
            left = self._histograms(bins, _widen(workspace.values), left_tiles, tile)
            right = _widen(workspace.histograms[plan[:, SLOT]]) - left
            both = jnp.stack([left, right], axis=1).reshape(2 * tile, *left.shape[1:])
            histograms = workspace.histograms.at[slots].set(_narrow(both), mode="drop")
            candidates = candidate_sums(bins, both, workspace.units, workspace.ordering)
        return workspace._replace(nodes=nodes, histograms=histograms), candidates

    def best_candidates(
        self,
        bins: Bins,
        candidates: CandidateSums,
        scores: Float32[Array, "nodes directions cells"],
        allowed: Bool[Array, "nodes features"],
    ) -> BestCandidate:
        return best_candidates(bins, candidates, scores, allowed)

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

        def has_changed(state: tuple[Array, Array]) -> Array:
            _, changed = state
            return changed

        of_leaves = self.sum_by_leaf(weight.astype(jnp.float32)[None], leaves, len(splits))[0, 0]
        weights, _ = lax.while_loop(has_changed, sum_children, (of_leaves, jnp.array(True)))
        return weights

    def sum_by_leaf(
        self, channels: Channels, leaves: Int32[Array, " rows"] | None, n_nodes: int
    ) -> Float32[Array, "2 channels nodes"]:
        with jax.enable_x64(True):
            values, units = self._to_fixed_point(channels)
            if leaves is None:
                sums = values.sum(axis=0, keepdims=True)
            else:
                # A leaf's number passes for a node and a bin.
                bins = leaves.astype(jnp.uint8)[None]
                count = FORMULATIONS[self.formulation].count
                sums = count(bins, values, leaves // MAX_BINS, -(-n_nodes // MAX_BINS))
                sums = sums.reshape(-1, len(channels))[:n_nodes]
            sums = self._sum_of_shards(sums).T
            rounded = sums.astype(jnp.float32)
            remainder = (sums - rounded.astype(jnp.int64)).astype(jnp.float32)
            return jnp.stack([rounded, remainder]) * units[None, :, None]


def on_one_device(kernels: Kernels) -> Kernels:
    """The same kernels, for arrays that are not spread over a mesh."""
    return Portable(kernels.formulation) if isinstance(kernels, Portable) else kernels
