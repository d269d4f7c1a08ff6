"""Finished trees, packed end to end in NumPy arrays."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int32, Int64, Real, UInt8

from jaxboost.data.cuts import MAX_BINS, Cuts
from jaxboost.trees.kernels.layout import (
    BIN,
    FEATURE,
    HEAP_INDEX,
    IS_BLURRED,
    LEFT,
    MISSING_BIN,
    SET_WORDS,
    THRESHOLD,
)
from jaxboost.trees.structure import Structure

SET_BYTES = MAX_BINS // 8


class _Arrays(NamedTuple):
    sizes: Int32[np.ndarray, " trees"]
    left: Int32[np.ndarray, " nodes"]
    feature: Int32[np.ndarray, " nodes"]
    threshold: Real[np.ndarray, " nodes"]
    missing_left: Bool[np.ndarray, " nodes"]
    value: Float[np.ndarray, "nodes width"]  # after shrinkage; 0 at a split
    gain: Float[np.ndarray, " nodes"]
    cover: Float[np.ndarray, " nodes"]  # the sum of the curvatures on which splits were chosen
    is_blurred: Bool[np.ndarray, " nodes"]  # whether float32 merges values across the threshold
    categories: UInt8[np.ndarray, "nodes bytes"]  # 32 bytes, or none if no feature is categorical
    row_weight: Float[np.ndarray, " nodes"]  # of the training rows that pass the node


class Forest(_Arrays):
    """Trees in order of round, then output. Each one's nodes are numbered level by level from 0.

    A row goes to child `left + 1` if its feature is at least the threshold, or is missing while
    `missing_left` is not set, and else to child `left`. A NaN threshold sends all values left.
    A tree has values for one output or for all. At a leaf, only `value`, `cover` and
    `row_weight` are not 0.

    A categorical split has bits in `categories` for the rows that go to `left + 1`: bit 0 for codes
    below the threshold, bits 1 to 254 for the next codes, and bit 255 for all other rows.
    """

    __slots__ = ()

    def __new__(cls, *arrays: np.ndarray, **named: np.ndarray) -> "Forest":
        # Files of format 2, and pickles as old, lack `row_weight`. They were explained by covers.
        if len(arrays) == cls._fields.index("row_weight") and not named:
            named = {"row_weight": arrays[cls._fields.index("cover")]}
        return super().__new__(cls, *arrays, **named)

    @property
    def is_categorical(self) -> Bool[np.ndarray, " nodes"]:
        return np.asarray(self.categories.any(axis=1))

    @property
    def owners(self) -> Int64[np.ndarray, " nodes"]:
        """Each node's tree."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @property
    def starts(self) -> Int64[np.ndarray, " trees_and_end"]:
        return np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])

    def trees(self, first: int, stop: int) -> "Forest":
        starts = self.starts
        return Forest(
            self.sizes[first:stop], *(field[starts[first] : starts[stop]] for field in self[1:])
        )

    def each_tree(self) -> Iterator["Forest"]:
        for index, (start, end) in enumerate(itertools.pairwise(self.starts)):
            yield Forest(self.sizes[index : index + 1], *(own[start:end] for own in self[1:]))

    def levels(self) -> Iterator[tuple[Int64[np.ndarray, " splits"], Int64[np.ndarray, " splits"]]]:
        """For each depth, the places of all splits and of their left children."""
        nodes = self.starts[:-1]
        left = self.left + np.repeat(nodes, self.sizes)
        while len(splits := nodes[self.left[nodes] > 0]):
            yield splits, left[splits]
            nodes = np.concatenate([left[splits], left[splits] + 1])

    def with_one_output_per_tree(self) -> "Forest":
        """A tree that outputs share is repeated for each."""
        width, sizes = self.value.shape[1], np.repeat(self.sizes, self.value.shape[1])
        if width == 1:
            return self
        copies = np.repeat(np.arange(len(sizes)), sizes)
        old = (
            np.arange(len(copies))
            - (np.cumsum(sizes) - sizes)[copies]
            + self.starts[copies // width]
        )
        repeated = Forest(sizes, *(own[old] for own in self._replace(value=self.gain)[1:]))
        return repeated._replace(value=self.value[old, copies % width, None])


def members_of(categories: UInt8[np.ndarray, "*nodes 32"]) -> Bool[np.ndarray, "*nodes 256"]:
    return np.unpackbits(categories, axis=-1, bitorder="little").view(bool)


def packed_sets(members: Bool[np.ndarray, "nodes 256"]) -> UInt8[np.ndarray, "nodes 32"]:
    return np.packbits(members, axis=1, bitorder="little")


def empty_forest(cuts: Cuts, value_dtype: np.dtype, width: int) -> Forest:
    indices, sums, flags = (np.zeros(0, dtype) for dtype in (np.int32, np.float32, bool))
    return Forest(
        *(indices, indices, indices, cuts.values[:0].copy(), flags),
        *(np.zeros((0, width), value_dtype), sums, sums, flags),
        np.zeros((0, SET_BYTES * cuts.is_categorical.any()), np.uint8),
        sums,
    )


def _categories(routes: Int32[np.ndarray, "nodes columns"], cuts: Cuts) -> np.ndarray:
    categories = np.zeros((len(routes), SET_BYTES * cuts.is_categorical.any()), np.uint8)
    nodes = np.flatnonzero(routes[:, BIN] < 0)
    if len(nodes):
        members = members_of(routes[nodes, -SET_WORDS:].astype("<i4").view(np.uint8))
        last_bins = cuts.counts[routes[nodes, FEATURE], None]
        members |= (np.arange(MAX_BINS) > last_bins) & np.take_along_axis(members, last_bins, 1)
        categories[nodes] = packed_sets(members)
    return categories


def _tests(routes: Int32[np.ndarray, "nodes columns"], cuts: Cuts) -> tuple[np.ndarray, ...]:
    """Each node's column, threshold, blur and categories."""
    feature, bin_ = routes[:, FEATURE], np.maximum(routes[:, BIN], 0)
    cut = cuts.starts[feature] + bin_
    threshold, only_missing_go_right = (
        cuts.values[cut],
        (routes[:, LEFT] > 0) & (bin_ >= cuts.counts[feature]),
    )
    if only_missing_go_right.any():
        threshold[only_missing_go_right] = np.nan
    return cuts.sources[feature], threshold, cuts.is_blurred[cut], _categories(routes, cuts)


def _exact_tests(routes: Int32[np.ndarray, "nodes columns"], cuts: Cuts) -> tuple[np.ndarray, ...]:
    threshold = routes[:, THRESHOLD:].copy().view(np.float64)[:, 0]
    threshold = threshold.astype(np.result_type(cuts.values, np.float32))
    return (
        routes[:, FEATURE],
        threshold,
        routes[:, IS_BLURRED] > 0,
        np.zeros((len(routes), 0), np.uint8),
    )


def concatenate(forests: Sequence[Forest]) -> Forest:
    return Forest(*map(np.concatenate, zip(*forests, strict=True)))


def pack(
    trees: Structure,
    values: Float[np.ndarray, "rounds outputs nodes"],
    covers: Float[np.ndarray, "rounds trees nodes"],
    cuts: Cuts,
    is_exact: bool,
) -> Forest:
    """Pack rounds of grown trees. The numbering does not depend on the order of growth."""
    splits, gains, covers, row_weights = (
        np.asarray(by_round).reshape(-1, *by_round.shape[2:])
        for by_round in (trees.splits, trees.gains, covers, trees.row_weights)
    )
    values = values.reshape(len(covers), values.shape[1] // trees.gains.shape[1], values.shape[2])
    owner, parent = np.nonzero(splits[..., LEFT])
    order = np.argsort(owner.astype(np.int64) << 32 | splits[owner, parent, HEAP_INDEX])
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

    feature, threshold, is_blurred, categories = (_exact_tests if is_exact else _tests)(
        routes, cuts
    )
    return Forest(
        sizes.astype(np.int32),
        left,
        np.where(is_split, feature, 0),
        np.where(is_split, threshold, 0),
        routes[:, MISSING_BIN] > 0,
        values[tree, :, old],
        gains[tree, old],
        covers[tree, old],
        is_split & is_blurred,
        categories,
        row_weights[tree, old],
    )
