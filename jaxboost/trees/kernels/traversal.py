"""Routing binned rows through a tree in Numba, for training on a CPU and for prediction.

A `split` is one row of a table of splits, and a `place` one row of `Columns.places`. A *side* is 0
for left and 1 for right.
"""

import numpy as np

from jaxboost.data.bins import BLOCK, COLUMN, DEFAULT, OFFSET, SLOTS
from jaxboost.native import ffi, simd
from jaxboost.native.compiler import Word, helper, inlined
from jaxboost.native.simd import Vector
from jaxboost.trees.kernels.layout import BIN, FEATURE, LEFT, MISSING_BIN, SET_WORDS

# The five arrays of `data.bins.Columns`, as a plain tuple, which Numba takes in faster.
ColumnArrays = tuple[np.ndarray, ...]

LANES = 256  # more would need more mask registers than AVX-512 has

_SWEPT_NODES = 256  # node numbers must fit a byte
_FEWEST_SWEPT_ROWS = 16
_SET_BYTES = 4 * SET_WORDS
_LANE_WORDS = LANES // 8


@inlined
def unbundled(values: Vector, place: np.ndarray) -> Vector:
    """Turn the values of a bundle into the bins of one of its features."""
    slots = values - place[OFFSET]  # as bytes, those of earlier features wrap around
    bins = slots + simd.cast(slots >= place[DEFAULT], np.uint8)
    return simd.where(slots >= place[SLOTS], place[DEFAULT], bins)


@inlined
def sides_of(bins: Vector, split: np.ndarray) -> Vector:
    """The side to which each of a vector of bins goes."""
    if split[BIN] >= 0 and split[MISSING_BIN]:
        return simd.cast((bins > split[BIN]) & (bins != split[MISSING_BIN]), np.uint8)
    if split[BIN] >= 0:
        return simd.cast(bins > split[BIN], np.uint8)
    category_set = ffi.octets(split.ctypes.data + split.nbytes - _SET_BYTES, _SET_BYTES)
    set_bytes = simd.pick(category_set, 0, _SET_BYTES, bins >> 3)
    return (set_bytes >> (bins & 7)) & 1


@inlined
def _numeric_side(bin_: int, last_left: int, missing_bin: int) -> Word:
    return np.int64((bin_ > last_left) & (bin_ != missing_bin))


@inlined
def side_of(bin_: int, split: np.ndarray) -> Word:
    """The side to which one bin goes."""
    if split[BIN] >= 0:
        return _numeric_side(bin_, split[BIN], split[MISSING_BIN])
    set_word = split[np.uint64(split.size - SET_WORDS + (bin_ >> 5))]
    return set_word >> (bin_ & 31) & 1


@helper
def first_entry(columns: ColumnArrays, feature: int, row: int) -> Word:
    """Find the first entry in a sparse feature's list that is not before a row."""
    _, _, starts, rows, _ = columns
    low = np.int64(starts[feature])
    high = np.int64(starts[feature + 1])
    while low < high:
        middle = (low + high) // 2
        if rows[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low


@helper
def _sparse_bin(columns: ColumnArrays, feature: int, row: int) -> Word:
    """One row's bin of a sparse feature, which is listed, has a column, or is in a bundle."""
    dense, places, starts, rows, bins = columns
    place = places[feature]
    if place[COLUMN] < 0:
        entry = first_entry(columns, feature, row)
        is_listed = entry < starts[feature + 1] and rows[entry] == row
        return np.int64(bins[entry] if is_listed else place[DEFAULT])
    slot = np.int64(dense[place[COLUMN], row]) - place[OFFSET]
    if place[OFFSET] == 0:
        return slot
    if 0 <= slot < place[SLOTS]:
        return slot + (slot >= place[DEFAULT])
    return np.int64(place[DEFAULT])


@inlined
def bin_of(columns: ColumnArrays, feature: int, row: int) -> Word:
    """One row's bin of a feature."""
    dense, places, _, _, _ = columns
    if len(places):
        return _sparse_bin(columns, np.int64(feature), np.int64(row))
    return np.int64(dense[np.uint32(feature), np.uint64(row)])


@helper
def _unpack_sparse(columns: ColumnArrays, feature: int, start: int, unpacked: np.ndarray) -> None:
    """Write out a sparse feature's bins for a vector of rows from `start`."""
    dense, places, starts, rows, bins = columns
    place = places[feature]
    if place[COLUMN] >= 0:
        values = simd.load(dense, (place[COLUMN], start), LANES)
        simd.store(unpacked, 0, unbundled(values, place) if place[OFFSET] else values)
        return
    simd.store(unpacked, 0, simd.splat(np.uint8(place[DEFAULT]), LANES))
    for entry in range(first_entry(columns, feature, start), starts[feature + 1]):
        if rows[entry] >= start + LANES:
            break
        unpacked[rows[entry] - start] = bins[entry]


@helper
def _sweep(columns: ColumnArrays, start: int, splits: np.ndarray, leaves: np.ndarray) -> None:
    """Route a vector of rows through a tree's first nodes, by comparing each node with them all."""
    dense, places, _, _, _ = columns
    nodes = simd.splat(np.uint8(0), LANES)
    unpacked = ffi.octets(ffi.stack_space(_LANE_WORDS), LANES)
    for node in range(min(len(splits), _SWEPT_NODES)):
        split = splits[node]
        if 0 < split[LEFT] < _SWEPT_NODES - 1:
            if len(places):
                _unpack_sparse(columns, np.int64(split[FEATURE]), start, unpacked)
                bins = simd.load(unpacked, 0, LANES)
            else:
                bins = simd.load(dense, (split[FEATURE], start), LANES)
            nodes = simd.where(nodes == node, sides_of(bins, split) + split[LEFT], nodes)
    simd.store(leaves, 0, simd.cast(nodes, np.int32))


@helper
def _walk(
    columns: ColumnArrays, start: int, splits: np.ndarray, nodes: np.ndarray, count: int
) -> None:
    """Take rows the rest of the way. All step before any steps again, so their reads overlap."""
    dense, places, _, _, _ = columns
    is_dense_and_numeric = len(places) == 0 and splits.shape[1] <= SET_WORDS
    moving = ffi.words(ffi.stack_space(BLOCK), BLOCK)  # the rows that are not yet at a leaf
    n_moving = np.uint64(0)
    for index in range(count):
        moving[n_moving] = index
        n_moving += np.uint64(splits[np.uint32(nodes[index]), LEFT] > 0)
    while n_moving:
        if is_dense_and_numeric:
            for place in range(n_moving):
                row = np.uint64(moving[place])
                node = np.uint32(nodes[row])
                bin_ = dense[np.uint32(splits[node, FEATURE]), np.uint64(start) + row]
                side = _numeric_side(bin_, splits[node, BIN], splits[node, MISSING_BIN])
                nodes[row] = splits[node, LEFT] + side
        else:
            for place in range(n_moving):
                index = moving[place]
                split = splits[nodes[index]]
                side = side_of(bin_of(columns, split[FEATURE], start + index), split)
                nodes[index] = split[LEFT] + side
        # In a loop of its own, or every read above would wait to learn where these writes go.
        n_moved = n_moving
        n_moving = np.uint64(0)
        for place in range(n_moved):
            row = np.uint64(moving[place])
            moving[n_moving] = row
            n_moving += np.uint64(splits[np.uint32(nodes[row]), LEFT] > 0)


@inlined
def leaf_of(columns: ColumnArrays, row: int, splits: np.ndarray) -> Word:
    """The leaf that one row reaches."""
    node = np.int64(0)
    while splits[np.uint64(node), LEFT]:
        split = splits[np.uint64(node)]
        node = split[LEFT] + side_of(bin_of(columns, split[FEATURE], row), split)
    return node


@helper
def route_block(
    columns: ColumnArrays, start: int, count: int, splits: np.ndarray, leaves: np.ndarray
) -> None:
    """Find the leaves of `count` rows from row `start`. Both arrays have room for a block."""
    if count < _FEWEST_SWEPT_ROWS:
        for row in range(count):
            leaves[row] = leaf_of(columns, start + row, splits)
        return
    for offset in range(0, count, LANES):
        _sweep(columns, start + offset, splits, leaves[offset:])
    if len(splits) > _SWEPT_NODES - 1:
        _walk(columns, start, splits, leaves, count)
