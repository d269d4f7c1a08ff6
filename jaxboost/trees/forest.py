"""Finished trees, packed end to end in NumPy arrays."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int32, Int64, Real, Shaped, UInt8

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
    """The fields of `Forest`. They are apart since a `NamedTuple` cannot define `__new__`."""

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
        """Whether each node splits on a set of categories."""
        return np.asarray(self.categories.any(axis=1))

    @property
    def owners(self) -> Int64[np.ndarray, " nodes"]:
        """Each node's tree."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @property
    def starts(self) -> Int64[np.ndarray, " trees_and_end"]:
        """Where each tree's nodes start, and where the last one's end."""
        return np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])

    def _of_nodes(self, sizes: np.ndarray, nodes: slice | np.ndarray) -> "Forest":
        """Make trees of the given sizes from some of the nodes."""
        by_node = {name: array[nodes] for name, array in self._asdict().items() if name != "sizes"}
        return Forest(sizes=sizes, **by_node)

    def trees(self, first: int, stop: int) -> "Forest":
        """Trees first..stop, as views."""
        starts = self.starts
        return self._of_nodes(self.sizes[first:stop], slice(starts[first], starts[stop]))

    def each_tree(self) -> Iterator["Forest"]:
        """Each tree in turn, as a forest of one."""
        for index, (start, end) in enumerate(itertools.pairwise(self.starts)):
            yield self._of_nodes(self.sizes[index : index + 1], slice(start, end))

    def levels(self) -> Iterator[tuple[Int64[np.ndarray, " splits"], Int64[np.ndarray, " splits"]]]:
        """For each depth, the places of all splits and of their left children."""
        nodes = self.starts[:-1]
        left = self.left + np.repeat(nodes, self.sizes)
        while len(splits := nodes[self.left[nodes] > 0]):
            yield splits, left[splits]
            nodes = np.concatenate([left[splits], left[splits] + 1])

    def with_one_output_per_tree(self) -> "Forest":
        """Repeat each tree that outputs share, once for each output."""
        width = self.value.shape[1]
        if width == 1:
            return self
        sizes = np.repeat(self.sizes, width)
        copy = np.repeat(np.arange(len(sizes)), sizes)  # the new tree that each new node is in
        number_in_tree = np.arange(len(copy)) - (np.cumsum(sizes) - sizes)[copy]
        old_nodes = self.starts[copy // width] + number_in_tree
        # Copying every output's value for every copy would take width² memory.
        repeated = self._replace(value=self.value[:, :0])._of_nodes(sizes, old_nodes)
        return repeated._replace(value=self.value[old_nodes, copy % width, None])


def members_of(categories: UInt8[np.ndarray, "*nodes 32"]) -> Bool[np.ndarray, "*nodes 256"]:
    """Unpack sets of categories into a flag for each bit."""
    return np.unpackbits(categories, axis=-1, bitorder="little").view(bool)


def packed_sets(members: Bool[np.ndarray, "nodes 256"]) -> UInt8[np.ndarray, "nodes 32"]:
    """Undo `members_of`."""
    return np.packbits(members, axis=1, bitorder="little")


def empty_forest(cuts: Cuts, value_dtype: np.dtype, width: int) -> Forest:
    """A forest of no trees, to which trees grown on these cuts can be added."""
    return Forest(
        sizes=np.zeros(0, np.int32),
        left=np.zeros(0, np.int32),
        feature=np.zeros(0, np.int32),
        threshold=np.zeros(0, cuts.values.dtype),
        missing_left=np.zeros(0, bool),
        value=np.zeros((0, width), value_dtype),
        gain=np.zeros(0, np.float32),
        cover=np.zeros(0, np.float32),
        is_blurred=np.zeros(0, bool),
        categories=np.zeros((0, SET_BYTES * cuts.is_categorical.any()), np.uint8),
        row_weight=np.zeros(0, np.float32),
    )


def concatenate(forests: Sequence[Forest]) -> Forest:
    """Put forests end to end."""
    return Forest(*map(np.concatenate, zip(*forests, strict=True)))


class _Tests(NamedTuple):
    """What each node asks of a row of the user's table, as in `Forest`."""

    feature: np.ndarray
    threshold: np.ndarray
    is_blurred: np.ndarray
    categories: np.ndarray


def _category_sets(splits: Int32[np.ndarray, "nodes columns"], cuts: Cuts) -> np.ndarray:
    """Give the sets of categorical splits. Codes past a feature's last bin go as that bin does."""
    categories = np.zeros((len(splits), SET_BYTES * cuts.is_categorical.any()), np.uint8)
    nodes = np.flatnonzero(splits[:, BIN] < 0)
    if len(nodes):
        members = members_of(splits[nodes, -SET_WORDS:].astype("<i4").view(np.uint8))
        last_bins = cuts.counts[splits[nodes, FEATURE], None]
        members |= (np.arange(MAX_BINS) > last_bins) & np.take_along_axis(members, last_bins, 1)
        categories[nodes] = packed_sets(members)
    return categories


def _binned_tests(splits: Int32[np.ndarray, "nodes columns"], cuts: Cuts) -> _Tests:
    """Turn splits on bins into tests of values."""
    feature = splits[:, FEATURE]
    bin_ = np.maximum(splits[:, BIN], 0)
    cut = cuts.starts[feature] + bin_
    threshold = cuts.values[cut]
    only_missing_go_right = (splits[:, LEFT] > 0) & (bin_ >= cuts.counts[feature])
    if only_missing_go_right.any():
        threshold[only_missing_go_right] = np.nan
    return _Tests(
        feature=cuts.column_of_feature[feature],
        threshold=threshold,
        is_blurred=cuts.is_ambiguous_in_float32[cut],
        categories=_category_sets(splits, cuts),
    )


def _exact_tests(splits: Int32[np.ndarray, "nodes columns"], cuts: Cuts) -> _Tests:
    """Read the tests out of the splits of an exact search."""
    threshold = splits[:, THRESHOLD:].copy().view(np.float64)[:, 0]
    return _Tests(
        feature=splits[:, FEATURE],
        threshold=threshold.astype(np.result_type(cuts.values, np.float32)),
        is_blurred=splits[:, IS_BLURRED] > 0,
        categories=np.zeros((len(splits), 0), np.uint8),
    )


class _Numbering(NamedTuple):
    """The nodes that trees use, end to end and level by level."""

    sizes: Int64[np.ndarray, " trees"]
    tree: Int64[np.ndarray, " nodes"]
    old_node: Int64[np.ndarray, " nodes"]  # its number while the tree grew
    left: Int32[np.ndarray, " nodes"]  # the new number of its left child, or 0


def _number_by_level(splits: Int32[np.ndarray, "trees nodes columns"]) -> _Numbering:
    """List each tree's root, then the children of each of its splits in order of heap index."""
    owner, parent = np.nonzero(splits[..., LEFT])
    order = np.argsort(owner.astype(np.int64) << 32 | splits[owner, parent, HEAP_INDEX])
    owner = owner[order]
    parent = parent[order]
    n_splits = np.bincount(owner, minlength=len(splits))
    sizes = 2 * n_splits + 1
    tree = np.repeat(np.arange(len(splits)), sizes)

    # Before a split's children come those of all earlier splits, and the roots so far.
    split_number = np.arange(len(owner))
    left_place = 2 * split_number + owner + 1
    old_node = np.zeros(sizes.sum(), np.int64)
    old_node[left_place] = splits[owner, parent, LEFT]
    old_node[left_place + 1] = old_node[left_place] + 1

    splits_in_earlier_trees = np.cumsum(n_splits) - n_splits
    left = np.zeros(len(old_node), np.int32)
    left[splits[tree, old_node, LEFT] > 0] = 2 * (split_number - splits_in_earlier_trees[owner]) + 1
    return _Numbering(sizes, tree, old_node, left)


def _by_tree(by_round: Shaped[Array | np.ndarray, "rounds trees *rest"]) -> np.ndarray:
    """Merge the axes of rounds and of a round's trees."""
    return np.asarray(by_round).reshape(-1, *by_round.shape[2:])


def pack(
    trees: Structure,
    values: Float[np.ndarray, "rounds outputs nodes"],
    covers: Float[np.ndarray, "rounds trees nodes"],
    cuts: Cuts,
    is_exact: bool,
) -> Forest:
    """Pack rounds of grown trees. The numbering does not depend on the order of growth."""
    n_rounds, trees_per_round, _ = trees.gains.shape
    width = values.shape[1] // trees_per_round
    values = values.reshape(n_rounds * trees_per_round, width, values.shape[2])
    tables = _by_tree(trees.splits)
    numbering = _number_by_level(tables)
    nodes = (numbering.tree, numbering.old_node)
    splits = tables[nodes]
    is_split = splits[:, LEFT] > 0
    tests = _exact_tests(splits, cuts) if is_exact else _binned_tests(splits, cuts)
    return Forest(
        sizes=numbering.sizes.astype(np.int32),
        left=numbering.left,
        feature=np.where(is_split, tests.feature, 0),
        threshold=np.where(is_split, tests.threshold, 0),
        missing_left=splits[:, MISSING_BIN] > 0,
        value=values[numbering.tree, :, numbering.old_node],
        gain=_by_tree(trees.gains)[nodes],
        cover=_by_tree(covers)[nodes],
        is_blurred=is_split & tests.is_blurred,
        categories=tests.categories,
        row_weight=_by_tree(trees.row_weights)[nodes],
    )
