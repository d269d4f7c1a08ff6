"""Finished trees, packed end to end in NumPy arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int32, Int64, Real

from jaxboost.data.cuts import Cuts
from jaxboost.trees.grow import Structure
from jaxboost.trees.kernels.layout import BIN, FEATURE, LEFT, MISSING_BIN, POSITION


class Forest(NamedTuple):
    """Trees in order of round, then output. Each one's nodes are numbered level by level from 0.

    A row goes to child `left + 1` if its feature is at least the threshold, or is missing while
    `missing_left` is not set, and else to child `left`. A NaN threshold sends all values left.
    A tree has values for one output or for all. At a leaf, only `value` and `cover` are not 0.
    """

    sizes: Int32[np.ndarray, " trees"]
    left: Int32[np.ndarray, " nodes"]
    feature: Int32[np.ndarray, " nodes"]
    threshold: Real[np.ndarray, " nodes"]
    missing_left: Bool[np.ndarray, " nodes"]
    value: Float[np.ndarray, "nodes width"]  # after shrinkage; 0 at a split
    gain: Float[np.ndarray, " nodes"]
    cover: Float[np.ndarray, " nodes"]  # the sum of the curvatures on which splits were chosen

    @property
    def starts(self) -> Int64[np.ndarray, " trees_and_end"]:
        return np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])

    def trees(self, first: int, stop: int) -> "Forest":
        starts = self.starts
        return Forest(
            self.sizes[first:stop], *(field[starts[first] : starts[stop]] for field in self[1:])
        )


def empty_forest(threshold_dtype: np.dtype, value_dtype: np.dtype, width: int) -> Forest:
    dtypes = [
        np.int32,
        np.int32,
        np.int32,
        threshold_dtype,
        bool,
        value_dtype,
        np.float32,
        np.float32,
    ]
    return Forest(*(np.zeros(0, dtype) for dtype in dtypes))._replace(
        value=np.zeros((0, width), value_dtype)
    )


def concatenate(forests: Sequence[Forest]) -> Forest:
    return Forest(*map(np.concatenate, zip(*forests, strict=True)))


def pack(
    trees: Structure,
    values: Float[np.ndarray, "rounds outputs nodes"],
    covers: Float[np.ndarray, "rounds trees nodes"],
    cuts: Cuts,
) -> Forest:
    """Pack rounds of grown trees. The numbering does not depend on the order of growth."""
    splits, gains, covers = (
        np.asarray(own).reshape(-1, *own.shape[2:]) for own in (trees.splits, trees.gains, covers)
    )
    values = values.reshape(len(covers), values.shape[1] // trees.gains.shape[1], values.shape[2])
    owner, parent = np.nonzero(splits[..., LEFT])
    order = np.argsort(owner.astype(np.int64) << 32 | splits[owner, parent, POSITION])
    owner, parent = owner[order], parent[order]
    n_splits = np.bincount(owner, minlength=len(splits))
    splits_before = np.cumsum(n_splits) - n_splits
    sizes = 2 * n_splits + 1

    # Each tree is its root, then the pair of children of each split in order of position.
    first_child = 2 * np.arange(len(owner)) + owner + 1
    old = np.zeros(sizes.sum(), np.int64)
    old[first_child] = splits[owner, parent, LEFT]
    old[first_child + 1] = old[first_child] + 1
    tree = np.repeat(np.arange(len(splits)), sizes)
    routes = splits[tree, old]
    is_split = routes[:, LEFT] > 0
    left = np.zeros(len(old), np.int32)
    left[is_split] = 2 * (np.arange(len(owner)) - splits_before[owner]) + 1

    threshold = np.where(is_split, cuts.values[routes[:, FEATURE], routes[:, BIN]], 0)
    only_missing_go_right = is_split & (routes[:, BIN] >= cuts.counts[routes[:, FEATURE]])
    if only_missing_go_right.any():
        threshold[only_missing_go_right] = np.nan
    return Forest(
        sizes.astype(np.int32),
        left,
        routes[:, FEATURE].copy(),
        threshold,
        routes[:, MISSING_BIN] > 0,
        values[tree, :, old],
        gains[tree, old],
        covers[tree, old],
    )
