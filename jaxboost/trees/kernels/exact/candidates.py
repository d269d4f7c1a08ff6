"""Listing two nodes' candidates a chunk at a time, and keeping the best so far.

Each node's features are shared among some parts. Each has a cursor and a stretch of the chunk.
"""

from typing import Any

import numpy as np

from jaxboost.data.presorted import MISSING_RANK, RANK, ROW
from jaxboost.native import ffi, simd, thread_pool
from jaxboost.native.compiler import Word, helper, inlined
from jaxboost.native.dispatch import xla_kernel
from jaxboost.trees.kernels.cpu.scoring import highest
from jaxboost.trees.kernels.layout import BIN, FEATURE, IS_BLURRED, MISSING_BIN, THRESHOLD

_PAIRS, _SCALES, _ENTRIES, _LATEST, _TOTALS, _ALLOWED = range(6)
_CURSORS, _SUMS, _PLACES = range(3)

# Words of a cursor: the features and the entries of the next that are done, how many of its
# entries are candidates, how many candidates this chunk has, and how many may be left. For each
# plane, the pair of sums so far and the pair over the missing values follow.
_FEATURES_DONE, _ENTRIES_DONE, _N_PRESENT, _LISTED, _LEFT_TO_LIST, CURSOR_WORDS = range(6)
_LEAST_SHARED = 4096  # candidates


@inlined
def _pair(frame: int, plane: int, row: int) -> Any:
    scale = simd.load(ffi.argument(frame, _SCALES, np.float32, 2), (0, 2 * plane), 2)
    pairs = ffi.argument(frame, _PAIRS, np.float32, 2, 2)
    return simd.cast(simd.load(pairs, (plane, row, 0), 2) * scale, np.int64)


@helper
def _open_feature(frame: int, cursor: np.ndarray, entries: np.ndarray) -> None:
    n_present = len(entries)
    while n_present and entries[n_present - 1, RANK] == MISSING_RANK:
        n_present -= 1
    cursor[_N_PRESENT] = min(n_present, len(entries) - 1)
    for plane in range((cursor.size - CURSOR_WORDS) // 4):
        missing = simd.splat(0, 2)
        for place in range(n_present, len(entries)):
            missing = missing + _pair(frame, plane, np.int64(entries[place, ROW]))
        simd.store(cursor, CURSOR_WORDS + 4 * plane, simd.splat(0, 2))
        simd.store(cursor, CURSOR_WORDS + 4 * plane + 2, missing)


@inlined
def _write(sums: np.ndarray, at: Word, steps: Any, left: Any, total: Any, units: Any) -> None:
    """`steps` are those to the right side and to the second lane's channel."""
    own, other = simd.cast(left, np.float32) * units, simd.cast(total - left, np.float32) * units
    sums[at + steps[1]], sums[at + steps[0] + steps[1]] = simd.last(own), simd.last(other)
    sums[at], sums[at + steps[0]] = simd.last(simd.reverse(own)), simd.last(simd.reverse(other))


@helper
def _list_run(
    frame: int, cursor: np.ndarray, node: int, feature: int, entries: np.ndarray, first: int
) -> Word:
    """List the cuts between some of a feature's entries from cell `first`; give the next cell."""
    table, places = ffi.result(frame, _SUMS, np.float32, 5), ffi.result(frame, _PLACES, np.int32, 3)
    pairs, scales = (
        ffi.argument(frame, _PAIRS, np.float32, 2, 2),
        ffi.argument(frame, _SCALES, np.float32, 2),
    )
    (_, n_channels, _, n_directions, size), sums = table.shape, table.reshape(-1)
    per_channel, cell, positions = 2 * n_directions * size, np.uint64(first), places[1, node]
    offset = ffi.argument(frame, _LATEST, np.int32, 2)[node, 0] + cursor[_ENTRIES_DONE]
    for plane in range(len(pairs)):
        word, cell = CURSOR_WORDS + 4 * plane, np.uint64(first)
        left, missing = simd.load(cursor, word, 2), simd.load(cursor, word + 2, 2)
        total = simd.load(ffi.argument(frame, _TOTALS, np.int64, 3), (node, plane, 0), 2)
        scale, units, values = (
            simd.load(scales, (0, 2 * plane), 2),
            simd.load(scales, (1, 2 * plane), 2),
            pairs[plane],
        )
        # A lane that holds no channel is written where the first lane then is.
        to_second = len(pairs) * per_channel if plane + len(pairs) < n_channels else 0
        steps = np.uint64(n_channels * per_channel), np.uint64(to_second)
        own = sums[plane * per_channel + node * n_directions * size :]
        for place in range(len(entries) - 1):
            entry = entries[np.uint64(place)]
            left = left + simd.cast(simd.load(values, (entry[ROW], 0), 2) * scale, np.int64)
            _write(own, cell, steps, left, total, units)
            if n_directions == 2:
                _write(own, cell + np.uint64(size), steps, left + missing, total, units)
            positions[cell] = offset + place
            cell += np.uint64(entry[RANK] != entries[np.uint64(place + 1), RANK])
        simd.store(cursor, word, left)
    for own_cell in range(first, np.int64(cell)):
        places[0, node, own_cell] = feature
    return np.int64(cell)


@ffi.task
def _list_part(frame: int, unused: int, number: int) -> int:
    cursors = ffi.result(frame, _CURSORS, np.int64, 3)
    part, node = divmod(number, 2)
    cursor, span = cursors[node, part], ffi.argument(frame, _LATEST, np.int32, 2)[node]
    columns, allowed = (
        ffi.argument(frame, _ENTRIES, np.uint32, 3),
        ffi.argument(frame, _ALLOWED, np.uint8, 2),
    )
    first, stop = thread_pool.share_of(len(columns), part, cursors.shape[1])
    start, end = thread_pool.share_of(
        ffi.result(frame, _PLACES, np.int32, 3).shape[2], part, cursors.shape[1]
    )
    feature, cell = first + cursor[_FEATURES_DONE] if span[1] - span[0] > 1 else stop, start
    while feature < stop and cell < end:
        entries, done = columns[feature][span[0] : span[1]], cursor[_ENTRIES_DONE]
        if allowed[node, feature]:
            if done == 0:
                _open_feature(frame, cursor, entries)
            count = min(cursor[_N_PRESENT] - done, end - cell)
            cell = _list_run(frame, cursor, node, feature, entries[done : done + count + 1], cell)
            cursor[_ENTRIES_DONE] += count
        if not allowed[node, feature] or cursor[_ENTRIES_DONE] == cursor[_N_PRESENT]:
            feature, cursor[_ENTRIES_DONE] = feature + 1, 0
    cursor[_FEATURES_DONE], cursor[_LISTED] = feature - first, cell - start
    cursor[_LEFT_TO_LIST] = (stop - feature) * np.int64(span[1] - span[0]) - cursor[_ENTRIES_DONE]
    return 0


@xla_kernel
def list_chunk(frame: int) -> int:
    n_parts = 2 * ffi.result(frame, _CURSORS, np.int64, 2).shape[1]
    if ffi.result(frame, _PLACES, np.int32, 3).shape[2] >= _LEAST_SHARED:
        thread_pool.run(_list_part(), frame, 0, n_parts)
        return 0
    for number in range(n_parts):
        ffi.call(_list_part(), frame, 0, number)
    return 0


@helper
def _describe(frame: int, node: int, direction: int, cell: int) -> None:
    """Make a candidate the node's best. Its threshold is midway between its neighbours."""
    sums, places = ffi.argument(frame, 1, np.float32, 5), ffi.argument(frame, 2, np.int32, 3)
    feature, place = places[0, node, cell], places[1, node, cell]
    entries, values = (
        ffi.argument(frame, 4, np.uint32, 3)[feature],
        ffi.argument(frame, 5, np.float64, 2)[feature],
    )
    route, tail = ffi.result(frame, 0, np.int32, 2)[node], ffi.result(frame, 3, np.int32, 2)[node]
    below, above = values[entries[place, ROW]], values[entries[place + 1, ROW]]
    middle = below / 2 + above / 2
    middle = np.float64(np.float32(middle)) if ffi.argument(frame, 7, np.uint8, 1)[0] else middle
    # Between neighbouring float32 values, the middle may round to the lower one.
    is_blurred = np.float32(above) == np.float32(below)
    parts_them = middle > below and (is_blurred or np.float32(middle) > np.float32(below))
    middle = middle if parts_them else above
    route[FEATURE], route[BIN] = feature, entries[place, RANK]
    route[MISSING_BIN] = direction
    simd.store(tail, tail.size + THRESHOLD, simd.reinterpret(simd.splat(middle, 1), np.int32))
    tail[IS_BLURRED] = is_blurred or (above != above and np.float32(below) == np.inf)
    for side, channel in np.ndindex(sums.shape[:2]):
        ffi.result(frame, 2, np.float32, 3)[node, side, channel] = sums[
            side, channel, node, direction, cell
        ]


@xla_kernel
def keep_best(frame: int) -> int:
    cursors, features = ffi.argument(frame, 0, np.int64, 3), ffi.argument(frame, 2, np.int32, 3)[0]
    scores, has_missing = ffi.argument(frame, 3, np.float32, 3), ffi.argument(frame, 6, np.uint8, 1)
    splits, best = ffi.result(frame, 0, np.int32, 2), ffi.result(frame, 1, np.float32, 1)
    left_to_list = 0
    for node, part, direction in np.ndindex(2, cursors.shape[1], scores.shape[1]):
        left_to_list = max(left_to_list, cursors[node, part, _LEFT_TO_LIST] * cursors.shape[1])
        start = thread_pool.share_of(scores.shape[2], part, cursors.shape[1])[0]
        end = start + cursors[node, part, _LISTED]
        found = highest(scores[node, direction], start, end)
        for cell in range(start, end if found >= best[node] and found > -np.inf else start):
            if scores[node, direction, cell] == found:
                feature, known = features[node, cell], splits[node, FEATURE]
                is_preferred = feature < known or (feature == known and not has_missing[feature])
                if found > best[node] or is_preferred:
                    best[node] = found
                    _describe(frame, node, direction, cell)
    ffi.result(frame, 4, np.float32, 1)[0] = left_to_list
    return 0
