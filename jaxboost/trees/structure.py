"""A tree in the making, as fixed-size arrays on the device.

Node 0 is the root. A split's children are numbered `left` and `left + 1`, in the order in which
splits were made, so a child's number is always above its parent's.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, Shaped

from jaxboost.data.bins import Bins
from jaxboost.data.presorted import Presorted
from jaxboost.trees.kernels.layout import HEAP_INDEX, LEFT, SET_WORDS, SplitTable

MAX_DEPTH = 30  # a node's heap index must fit an int32


class Structure(NamedTuple):
    """A tree before it has leaf values. Nodes that are not in use hold zeros."""

    splits: SplitTable  # with the HEAP_INDEX of nodes that split
    gains: Float32[Array, " nodes"]
    sums: Float32[Array, "nodes channels"]
    bounds: Float32[Array, "nodes 2"] | None  # on the steps, under monotone constraints
    row_weights: Float32[Array, " nodes"]  # of all training rows, sampled or not; after growth


def node_capacity(max_depth: int, max_leaves: int | None, n_rows: int) -> int:
    """The length of a tree's arrays: an even number above the most nodes that it can have.

    XLA would give an odd remainder code of its own, which rounds differently, and a leaf's value
    would then depend on its number.
    """
    by_leaves = 2 * n_rows if max_leaves is None else 2 << (max_leaves - 1).bit_length()
    return min(2 ** (max_depth + 1), by_leaves, 2 * n_rows)


def split_word_count(bins: Bins | Presorted) -> int:
    """How many columns a split needs for a set of categories or an exact threshold."""
    return SET_WORDS if isinstance(bins, Presorted) or bins.has_categories else 0


def split_table_width(bins: Bins | Presorted) -> int:
    """How many columns `Structure.splits` has."""
    return HEAP_INDEX + 1 + split_word_count(bins)


def depth_of(heap_index: Int32[Array, "*nodes"]) -> Int32[Array, "*nodes"]:
    """A node's depth, floor(log2(heap index)). The root's is 0."""
    return 31 - lax.clz(heap_index)


def put(
    table: Array, rows: Int32[Array, " batch"], values: Array, keep: Bool[Array, " batch"]
) -> Array:
    """Set `table[rows] = values` where `keep` holds."""
    rows = jnp.where(keep, rows, len(table))
    return table.at[rows].set(values, mode="drop", wrap_negative_indices=False)


def rank_among(marked: Bool[Array, " batch"]) -> tuple[Int32[Array, " batch"], Int32[Array, ""]]:
    """Count the marked entries before each entry, and in all."""
    # For a few entries, this one fused loop is quicker on a CPU than XLA's cumulative sum.
    index = jnp.arange(len(marked) + 1)
    is_before = index[None, :-1] < index[:, None]
    counts = jnp.sum(marked[None] & is_before, axis=1, dtype=jnp.int32)
    return counts[:-1], counts[-1]


def parents_of(splits: SplitTable) -> Int32[Array, " nodes"]:
    """Each node's parent; 0 for the root, and for nodes that are not in use."""
    left = splits[:, LEFT]
    nodes = jnp.arange(len(splits), dtype=jnp.int32)
    parents = put(jnp.zeros_like(nodes), left, nodes, left > 0)
    return put(parents, left + 1, nodes, left > 0)


def of_children(splits: SplitTable, values: Shaped[Array, " nodes"]) -> tuple[Array, Array]:
    """The values at each node's left and right child. They mean nothing at a leaf."""
    return values[splits[:, LEFT]], values[splits[:, LEFT] + 1]


def pruned(tree: Structure, least_gain: Float32[Array, ""]) -> Structure:
    """Collapse every split that has no split of that gain at or below it."""
    is_split = tree.splits[:, LEFT] > 0

    def keep_parents(state: tuple[Array, Array]) -> tuple[Array, Array]:
        was_kept, _ = state
        is_kept = was_kept | (is_split & jnp.logical_or(*of_children(tree.splits, was_kept)))
        return is_kept, (is_kept != was_kept).any()

    def has_changed(state: tuple[Array, Array]) -> Array:
        _, changed = state
        return changed

    gains_enough = is_split & (tree.gains >= least_gain)
    is_kept, _ = lax.while_loop(has_changed, keep_parents, (gains_enough, least_gain > 0))
    is_reached = is_kept[parents_of(tree.splits)].at[0].set(True)
    return tree._replace(
        splits=jnp.where(is_kept[:, None], tree.splits, 0),
        gains=jnp.where(is_kept, tree.gains, 0),
        sums=jnp.where(is_reached[:, None], tree.sums, 0),
    )
