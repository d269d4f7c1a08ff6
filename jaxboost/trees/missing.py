"""Missing values of a feature that had none in training go with the larger child.

No training row shows where they belong, so they follow the most rows, as in scikit-learn.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxboost.data.bins import MAX_BINS, Bins, Columns
from jaxboost.data.presorted import Presorted
from jaxboost.data.unseen import LAST_CUT, WidenedColumns
from jaxboost.trees.kernels.layout import (
    BIN,
    FEATURE,
    LEFT,
    MISSING_BIN,
    SET_WORDS,
    Kernels,
    SplitTable,
)
from jaxboost.trees.structure import Structure, of_children


def _with_column(splits: SplitTable, column: int, values: Int32[Array, " nodes"]) -> SplitTable:
    """Replace one column. Unlike a scatter, this fuses with its neighbours."""
    is_column = jnp.arange(splits.shape[1]) == column
    return jnp.where(is_column[None], values[:, None], splits)


def with_unseen_to_larger_child(tree: Structure, bins: Bins | Presorted) -> Structure:
    """Set the way of missing values at splits that saw none. No training row changes its leaf."""
    splits = tree.splits
    left_weight, right_weight = of_children(splits, tree.row_weights)
    goes_left = left_weight > right_weight
    missing_bin = bins.unseen_bins[splits[:, FEATURE]]
    is_unseen = (splits[:, LEFT] > 0) & (missing_bin > 0)
    is_categorical = splits[:, BIN] < 0

    left_missing_bin = jnp.where(goes_left, missing_bin, 0)
    left_missing_bin = jnp.where(
        is_unseen & ~is_categorical, left_missing_bin, splits[:, MISSING_BIN]
    )
    splits = _with_column(splits, MISSING_BIN, left_missing_bin)
    if bins.has_categories:
        column = splits.shape[1] - SET_WORDS + missing_bin // 32
        bit = jnp.where(is_unseen & is_categorical, jnp.int32(1) << missing_bin % 32, 0)
        bits = jnp.where(jnp.arange(splits.shape[1])[None] == column[:, None], bit[:, None], 0)
        splits = jnp.where(goes_left[:, None], splits & ~bits, splits | bits)
    return tree._replace(splits=splits)


def find_leaves(
    kernels: Kernels, columns: Columns | WidenedColumns, splits: SplitTable
) -> Int32[Array, " rows"]:
    """The leaf that each row reaches, whether or not its columns have been widened."""
    if not isinstance(columns, WidenedColumns):
        return kernels.find_leaves(columns, splits)
    feature = splits[:, FEATURE]
    last_left = splits[:, BIN]
    extra_feature = columns.extra_features[feature]
    has_moved = (extra_feature > 0) & (last_left == LAST_CUT)
    # Missing values follow the 255 bins that a full feature keeps, or the 2 of its extra one.
    missing_bin = splits[:, MISSING_BIN]
    moved_bin = jnp.where(has_moved, 2, MAX_BINS - 1)
    missing_bin = jnp.where((extra_feature > 0) & (missing_bin > 0), moved_bin, missing_bin)
    splits = _with_column(splits, MISSING_BIN, missing_bin)
    splits = _with_column(splits, FEATURE, jnp.where(has_moved, extra_feature, feature))
    splits = _with_column(splits, BIN, jnp.where(has_moved, 0, last_left))
    return kernels.find_leaves(columns.columns, splits)
