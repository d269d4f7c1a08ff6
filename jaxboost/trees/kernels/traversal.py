"""Routing binned rows through a tree in Numba, for training on a CPU and for prediction.

`columns` is a tuple of the arrays of `data.bins.Columns`.
"""

from typing import Any

import numpy as np

from jaxboost.data.bins import BLOCK, COLUMN, DEFAULT, OFFSET, SLOTS
from jaxboost.native import ffi, simd
from jaxboost.native.compiler import Word, helper, inlined
from jaxboost.trees.kernels.layout import BIN, FEATURE, LEFT, MISSING_BIN, SET_WORDS

_SWEPT_NODES = 256  # node numbers must fit a byte
_FEWEST_SWEPT_ROWS = 16
_SET_BYTES = 4 * SET_WORDS
LANES = 256  # more would need more mask registers than AVX-512 has
_LANE_WORDS = LANES // 8


@inlined
def unbundled(values: Any, place: np.ndarray) -> Any:
    """A feature's bins, from the values of its bundle."""
    own = values - place[OFFSET]
    bins = own + simd.cast(own >= place[DEFAULT], np.uint8)
    return simd.where(own >= place[SLOTS], place[DEFAULT], bins)


@inlined
def sides_of(bins: Any, route: np.ndarray) -> Any:
    """For each lane, 1 if the bin goes right and 0 if left."""
    if route[BIN] >= 0 and route[MISSING_BIN]:
        return simd.cast((bins > route[BIN]) & (bins != route[MISSING_BIN]), np.uint8)
    if route[BIN] >= 0:
        return simd.cast(bins > route[BIN], np.uint8)
    sets = ffi.octets(route.ctypes.data + route.nbytes - _SET_BYTES, _SET_BYTES)
    members = simd.pick(sets, 0, _SET_BYTES, bins >> 3)
    return (members >> (bins & 7)) & 1


@inlined
def _is_above(found: int, last_left: int, missing_bin: int) -> Word:
    return np.int64((found > last_left) & (found != missing_bin))


@inlined
def side_of(found: int, route: np.ndarray) -> Word:
    """The same for one bin."""
    if route[BIN] >= 0:
        return _is_above(found, route[BIN], route[MISSING_BIN])
    return route[np.uint64(route.size - SET_WORDS + (found >> 5))] >> (found & 31) & 1


@helper
def first_entry(columns: Any, feature: int, row: int) -> Word:
    """In a feature's list, the first entry that is not before a row."""
    _, _, starts, rows, _ = columns
    low, high = np.int64(starts[feature]), np.int64(starts[feature + 1])
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if rows[middle] < row else (low, middle)
    return low


@helper
def sparse_bin(columns: Any, feature: int, row: int) -> Word:
    dense, places, starts, rows, bins = columns
    place = places[feature]
    if place[COLUMN] < 0:
        entry = first_entry(columns, feature, row)
        is_listed = entry < starts[feature + 1] and rows[entry] == row
        return np.int64(bins[entry] if is_listed else place[DEFAULT])
    own = np.int64(dense[place[COLUMN], row]) - place[OFFSET]
    if place[OFFSET] == 0:
        return own
    return own + (own >= place[DEFAULT]) if 0 <= own < place[SLOTS] else np.int64(place[DEFAULT])


@inlined
def bin_of(columns: Any, feature: int, row: int) -> Word:
    if len(columns[1]):
        return sparse_bin(columns, np.int64(feature), np.int64(row))
    return np.int64(columns[0][np.uint32(feature), np.uint64(row)])


@helper
def _unpack(columns: Any, feature: int, start: int, found: np.ndarray) -> None:
    dense, places, starts, rows, bins = columns
    place = places[feature]
    if place[COLUMN] >= 0:
        values = simd.load(dense, (place[COLUMN], start), LANES)
        simd.store(found, 0, unbundled(values, place) if place[OFFSET] else values)
        return
    simd.store(found, 0, simd.splat(np.uint8(place[DEFAULT]), LANES))
    for entry in range(first_entry(columns, feature, start), starts[feature + 1]):
        if rows[entry] >= start + LANES:
            break
        found[rows[entry] - start] = bins[entry]


@helper
def _sweep(columns: Any, start: int, splits: np.ndarray, leaves: np.ndarray) -> None:
    """Route some rows through the first nodes, by comparing each node with them all."""
    nodes, unpacked = (
        simd.splat(np.uint8(0), LANES),
        ffi.octets(ffi.stack_space(_LANE_WORDS), LANES),
    )
    for node in range(min(splits.shape[0], _SWEPT_NODES)):
        route = splits[node]
        if 0 < route[LEFT] < _SWEPT_NODES - 1:
            if len(columns[1]):
                _unpack(columns, np.int64(route[FEATURE]), start, unpacked)
                bins = simd.load(unpacked, 0, LANES)
            else:
                bins = simd.load(columns[0], (route[FEATURE], start), LANES)
            nodes = simd.where(nodes == node, sides_of(bins, route) + route[LEFT], nodes)
    simd.store(leaves, 0, simd.cast(nodes, np.int32))


@helper
def _walk(columns: Any, start: int, splits: np.ndarray, nodes: np.ndarray, count: int) -> None:
    """Take rows the rest of the way. All step before any steps again, so their reads overlap."""
    moving, n_moving = ffi.words(ffi.stack_space(BLOCK), BLOCK), np.uint64(0)
    for row in range(count):
        moving[n_moving] = row
        n_moving += np.uint64(splits[np.uint32(nodes[row]), LEFT] > 0)
    dense, is_plain = columns[0], len(columns[1]) == 0 and splits.shape[1] <= SET_WORDS
    while n_moving:
        for index in range(n_moving if is_plain else 0):
            own = np.uint64(moving[index])
            node = np.uint32(nodes[own])
            found = dense[np.uint32(splits[node, FEATURE]), np.uint64(start) + own]
            nodes[own] = splits[node, LEFT] + _is_above(
                found, splits[node, BIN], splits[node, MISSING_BIN]
            )
        for index in range(0 if is_plain else n_moving):
            row = moving[index]
            route = splits[nodes[row]]
            nodes[row] = route[LEFT] + side_of(bin_of(columns, route[FEATURE], start + row), route)
        # In a loop of its own, or every read above would wait to learn where these writes go.
        n_moved, n_moving = n_moving, np.uint64(0)
        for index in range(n_moved):
            own = moving[n_moving] = np.uint64(moving[index])
            n_moving += np.uint64(splits[np.uint32(nodes[own]), LEFT] > 0)


@inlined
def leaf_of(columns: Any, row: int, splits: np.ndarray) -> Word:
    node = np.int64(0)
    while splits[np.uint64(node), LEFT]:
        route = splits[np.uint64(node)]
        node = route[LEFT] + side_of(bin_of(columns, route[FEATURE], row), route)
    return node


@helper
def route_block(
    columns: Any, start: int, count: int, splits: np.ndarray, leaves: np.ndarray
) -> None:
    """Find the leaves of `count` rows from row `start`. Both arrays have room for a block."""
    if count >= _FEWEST_SWEPT_ROWS:
        for at in range(0, count, LANES):
            _sweep(columns, start + at, splits, leaves[at:])
        if splits.shape[0] > _SWEPT_NODES - 1:
            _walk(columns, start, splits, leaves, count)
        return
    for row in range(count):
        leaves[row] = leaf_of(columns, start + row, splits)
