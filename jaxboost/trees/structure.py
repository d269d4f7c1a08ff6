"""A tree in the making, as fixed arrays on the device."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, Shaped

from jaxboost.data.bins import Bins
from jaxboost.data.presorted import Presorted
from jaxboost.trees.kernels.layout import HEAP_INDEX, LEFT, SET_WORDS, SplitTable

MAX_DEPTH = 30  # a node's position must fit an int32


class Structure(NamedTuple):
    """A tree before it has leaf values. Nodes that are not in use hold zeros."""

    splits: SplitTable  # with the HEAP_INDEX of nodes that split
    gains: Float32[Array, " nodes"]
    sums: Float32[Array, "nodes channels"]
    bounds: Float32[Array, "nodes 2"] | None  # on the steps, under monotone constraints
    row_weights: Float32[Array, " nodes"]  # of all training rows, sampled or not; after growth


def node_capacity(max_depth: int, max_leaves: int | None, n_rows: int) -> int:
    # One more than is needed, at least. XLA would give an odd remainder code of its own, which
    # rounds differently, and a leaf's value would depend on its number.
    by_leaves = 2 * n_rows if max_leaves is None else 2 << (max_leaves - 1).bit_length()
    return min(2 ** (max_depth + 1), by_leaves, 2 * n_rows)


def split_table_width(bins: Bins | Presorted) -> int:
    return HEAP_INDEX + 1 + SET_WORDS * (isinstance(bins, Presorted) or bins.has_categories)


def depth_of(position: Int32[Array, "*nodes"]) -> Int32[Array, "*nodes"]:
    return 31 - lax.clz(position)


def put(
    table: Array, rows: Int32[Array, " batch"], values: Array, keep: Bool[Array, " batch"]
) -> Array:
    rows = jnp.where(keep, rows, len(table))
    return table.at[rows].set(values, mode="drop", wrap_negative_indices=False)


def parents_of(splits: SplitTable) -> Int32[Array, " nodes"]:
    """0 for the root, and for nodes that are not in use."""
    left, nodes = splits[:, LEFT], jnp.arange(len(splits), dtype=jnp.int32)
    return put(put(0 * nodes, left, nodes, left > 0), left + 1, nodes, left > 0)


def of_children(splits: SplitTable, values: Shaped[Array, " nodes"]) -> tuple[Array, Array]:
    return values[splits[:, LEFT]], values[splits[:, LEFT] + 1]


def pruned(tree: Structure, least_gain: Float32[Array, ""]) -> Structure:
    """Collapse every split that has no split of that gain at or below it."""
    is_split = tree.splits[:, LEFT] > 0

    def spread_up(state: tuple[Array, Array]) -> tuple[Array, Array]:
        kept = state[0] | (is_split & jnp.logical_or(*of_children(tree.splits, state[0])))
        return kept, (kept != state[0]).any()

    is_enough = is_split & (tree.gains >= least_gain)
    kept = lax.while_loop(lambda state: state[1], spread_up, (is_enough, least_gain > 0))[0]
    is_reached = kept[parents_of(tree.splits)].at[0].set(True)
    return tree._replace(
        splits=jnp.where(kept[:, None], tree.splits, 0),
        gains=jnp.where(kept, tree.gains, 0),
        sums=jnp.where(is_reached[:, None], tree.sums, 0),
    )
