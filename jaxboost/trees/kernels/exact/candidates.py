"""Listing two nodes' candidates a chunk at a time, and keeping the best so far.

A candidate lies between two neighbouring entries of a sorted column whose values differ. Each
node's features are shared among some parts. A part has a cursor, which says how far it has come,
and a stretch of the chunk's cells to fill. JAX scores the chunk between the two kernels here.
"""

import numpy as np

from jaxboost.data.presorted import MISSING_RANK, RANK, ROW
from jaxboost.native import ffi, jobs, simd
from jaxboost.native.compiler import Word, helper, inlined
from jaxboost.native.dispatch import xla_kernel
from jaxboost.native.simd import Vector
from jaxboost.trees.kernels.cpu.scoring import highest
from jaxboost.trees.kernels.layout import BIN, FEATURE, IS_BLURRED, MISSING_BIN, THRESHOLD

# The arguments and the results of `list_chunk`.
_PAIRS, _SCALES, _ENTRIES, _CHILD_SPANS, _TOTALS, _ALLOWED = range(6)
_CURSORS, _SUMS, _PLACES = range(3)

# The arguments of `keep_best` start with those results. These are the others, and its own results.
_SCORES, _SORTED_ENTRIES, _VALUES, _HAS_MISSING, _IS_NARROW = range(3, 8)
_BEST_TEST, _BEST_SCORE, _BEST_SUMS, _BEST_WORDS, _N_REMAINING = range(5)

# The rows of _PLACES: each candidate's feature, and the index of the last entry on its left.
_FEATURE_OF, _ENTRY_OF = range(2)

# Words of a cursor.
_FEATURES_DONE = 0
_ENTRIES_DONE = 1  # of the next feature
_N_BOUNDARIES = 2  # how many of that feature's entries can end a left side
_N_LISTED = 3  # candidates in this chunk
_LEFT_TO_LIST = 4  # at most
CURSOR_WORDS = 5  # then, for each plane, the pair of sums so far and the pair over missing values
WORDS_PER_PLANE = 4

_LEAST_SHARED = 4096  # candidates; fewer are listed on one thread


@inlined
def _fixed_point_pair(frame: int, plane: int, row: int) -> Vector:
    scale = simd.load(ffi.argument(frame, _SCALES, np.float32, 2), (0, 2 * plane), 2)
    pairs = ffi.argument(frame, _PAIRS, np.float32, 2, 2)
    return simd.cast(simd.load(pairs, (plane, row, 0), 2) * scale, np.int64)


@helper
def _open_feature(frame: int, cursor: np.ndarray, entries: np.ndarray) -> None:
    """Set a cursor to the start of a feature, and sum its missing values, which come last."""
    n_present = len(entries)
    while n_present and entries[n_present - 1, RANK] == MISSING_RANK:
        n_present -= 1
    cursor[_N_BOUNDARIES] = min(n_present, len(entries) - 1)
    for word in range(CURSOR_WORDS, cursor.size, WORDS_PER_PLANE):
        plane = (word - CURSOR_WORDS) // WORDS_PER_PLANE
        missing = simd.splat(0, 2)
        for place in range(n_present, len(entries)):
            missing = missing + _fixed_point_pair(frame, plane, np.int64(entries[place, ROW]))
        simd.store(cursor, word, simd.splat(0, 2))
        simd.store(cursor, word + 2, missing)


@inlined
def _write_candidate(
    sums: np.ndarray,
    cell: Word,
    strides: tuple[Word, Word],
    left: Vector,
    total: Vector,
    units: Vector,
) -> None:
    """Write both sides of one candidate, for a plane's two channels, into the flattened sums."""
    to_right, to_second = strides
    lefts = simd.cast(left, np.float32) * units
    rights = simd.cast(total - left, np.float32) * units
    # A second lane that holds no channel has a stride of 0, and is overwritten by the first.
    sums[cell + to_second] = simd.last(lefts)
    sums[cell + to_right + to_second] = simd.last(rights)
    sums[cell] = simd.last(simd.reverse(lefts))
    sums[cell + to_right] = simd.last(simd.reverse(rights))


@helper
def _list_run(
    frame: int, cursor: np.ndarray, node: int, feature: int, entries: np.ndarray, first: int
) -> Word:
    """List the candidates among some of a feature's entries from cell `first`; give the next."""
    pairs = ffi.argument(frame, _PAIRS, np.float32, 2, 2)
    scales = ffi.argument(frame, _SCALES, np.float32, 2)
    totals = ffi.argument(frame, _TOTALS, np.int64, 3)
    sums = ffi.result(frame, _SUMS, np.float32, 5)
    places = ffi.result(frame, _PLACES, np.int32, 3)
    _, n_channels, _, n_directions, size = sums.shape
    n_planes = len(pairs)
    per_channel = 2 * n_directions * size
    last_left_entries = places[_ENTRY_OF, node]
    offset = ffi.argument(frame, _CHILD_SPANS, np.int32, 2)[node, 0] + cursor[_ENTRIES_DONE]
    cell = np.uint64(first)
    for plane in range(n_planes):
        word = CURSOR_WORDS + WORDS_PER_PLANE * plane
        left = simd.load(cursor, word, 2)
        missing = simd.load(cursor, word + 2, 2)
        total = simd.load(totals, (node, plane, 0), 2)
        scale = simd.load(scales, (0, 2 * plane), 2)
        units = simd.load(scales, (1, 2 * plane), 2)
        values = pairs[plane]
        to_second = n_planes * per_channel if plane + n_planes < n_channels else 0
        strides = (np.uint64(n_channels * per_channel), np.uint64(to_second))
        target = sums.reshape(-1)[plane * per_channel + node * n_directions * size :]
        cell = np.uint64(first)
        for place in range(len(entries) - 1):
            entry = entries[np.uint64(place)]
            left = left + simd.cast(simd.load(values, (entry[ROW], 0), 2) * scale, np.int64)
            _write_candidate(target, cell, strides, left, total, units)
            if n_directions == 2:
                other_cell = cell + np.uint64(size)
                _write_candidate(target, other_cell, strides, left + missing, total, units)
            last_left_entries[cell] = offset + place
            # Between equal values there is no candidate, and the cell is written again.
            cell += np.uint64(entry[RANK] != entries[np.uint64(place + 1), RANK])
        simd.store(cursor, word, left)
    for listed in range(first, np.int64(cell)):
        places[_FEATURE_OF, node, listed] = feature
    return np.int64(cell)


@ffi.task
def _list_part(frame: int, unused: int, part_and_node: int) -> int:
    """Go on listing one share of a node's features, until its stretch of the chunk is full."""
    part, node = divmod(part_and_node, 2)
    cursors = ffi.result(frame, _CURSORS, np.int64, 3)
    cursor = cursors[node, part]
    n_parts = cursors.shape[1]
    columns = ffi.argument(frame, _ENTRIES, np.uint32, 3)
    allowed = ffi.argument(frame, _ALLOWED, np.uint8, 2)[node]
    first_entry, end_entry = ffi.argument(frame, _CHILD_SPANS, np.int32, 2)[node]
    n_rows = np.int64(end_entry - first_entry)
    chunk_size = ffi.result(frame, _PLACES, np.int32, 3).shape[2]
    first_feature, end_feature = jobs.share_of(len(columns), part, n_parts)
    first_cell, end_cell = jobs.share_of(chunk_size, part, n_parts)

    feature = first_feature + cursor[_FEATURES_DONE] if n_rows > 1 else end_feature
    cell = first_cell
    while feature < end_feature and cell < end_cell:
        if allowed[feature]:
            entries = columns[feature][first_entry:end_entry]
            n_done = cursor[_ENTRIES_DONE]
            if n_done == 0:
                _open_feature(frame, cursor, entries)
            count = min(cursor[_N_BOUNDARIES] - n_done, end_cell - cell)
            run = entries[n_done : n_done + count + 1]
            cell = _list_run(frame, cursor, node, feature, run, cell)
            cursor[_ENTRIES_DONE] += count
        if not allowed[feature] or cursor[_ENTRIES_DONE] == cursor[_N_BOUNDARIES]:
            feature += 1
            cursor[_ENTRIES_DONE] = 0
    cursor[_FEATURES_DONE] = feature - first_feature
    cursor[_N_LISTED] = cell - first_cell
    cursor[_LEFT_TO_LIST] = (end_feature - feature) * n_rows - cursor[_ENTRIES_DONE]
    return 0


@xla_kernel
def list_chunk(frame: int) -> int:
    """Fill a chunk with the sums on both sides of the next candidates of two nodes."""
    n_parts = 2 * ffi.result(frame, _CURSORS, np.int64, 2).shape[1]
    if ffi.result(frame, _PLACES, np.int32, 3).shape[2] >= _LEAST_SHARED:
        jobs.run(_list_part(), frame, 0, n_parts)
        return 0
    for part_and_node in range(n_parts):
        ffi.call(_list_part(), frame, 0, part_and_node)
    return 0


@helper
def _threshold_between(below: float, above: float, is_narrow: bool) -> float:
    """The middle of two values, rounded to float32 if narrow; or `above`, if that would fail."""
    middle = below / 2 + above / 2
    if is_narrow:
        middle = np.float64(np.float32(middle))
    # Between neighbouring float32 values, the middle may round to the lower one.
    are_one_float32 = np.float32(above) == np.float32(below)
    parts_them = middle > below and (are_one_float32 or np.float32(middle) > np.float32(below))
    return middle if parts_them else above


@helper
def _make_best(frame: int, node: int, direction: int, cell: int) -> None:
    """Make a candidate the node's best."""
    sums = ffi.argument(frame, _SUMS, np.float32, 5)
    places = ffi.argument(frame, _PLACES, np.int32, 3)
    feature = places[_FEATURE_OF, node, cell]
    last_left = places[_ENTRY_OF, node, cell]
    entries = ffi.argument(frame, _SORTED_ENTRIES, np.uint32, 3)[feature]
    values = ffi.argument(frame, _VALUES, np.float64, 2)[feature]
    below = values[entries[last_left, ROW]]
    above = values[entries[last_left + 1, ROW]]
    threshold = _threshold_between(below, above, ffi.argument(frame, _IS_NARROW, np.uint8, 1)[0])

    test = ffi.result(frame, _BEST_TEST, np.int32, 2)[node]
    test[FEATURE] = feature
    test[BIN] = entries[last_left, RANK]
    test[MISSING_BIN] = direction
    words = ffi.result(frame, _BEST_WORDS, np.int32, 2)[node]
    simd.store(words, words.size + THRESHOLD, simd.reinterpret(simd.splat(threshold, 1), np.int32))
    overflows_before_missing = above != above and np.float32(below) == np.inf
    words[IS_BLURRED] = np.float32(above) == np.float32(below) or overflows_before_missing
    child_sums = ffi.result(frame, _BEST_SUMS, np.float32, 3)[node]
    for side, channel in np.ndindex(child_sums.shape):
        child_sums[side, channel] = sums[side, channel, node, direction, cell]


@xla_kernel
def keep_best(frame: int) -> int:
    """Update each node's best candidate from a scored chunk, and say how many may be left."""
    cursors = ffi.argument(frame, _CURSORS, np.int64, 3)
    features = ffi.argument(frame, _PLACES, np.int32, 3)[_FEATURE_OF]
    scores = ffi.argument(frame, _SCORES, np.float32, 3)
    has_missing = ffi.argument(frame, _HAS_MISSING, np.uint8, 1)
    best_tests = ffi.result(frame, _BEST_TEST, np.int32, 2)
    best_scores = ffi.result(frame, _BEST_SCORE, np.float32, 1)
    n_parts = cursors.shape[1]
    _, n_directions, chunk_size = scores.shape
    n_remaining = 0
    for node, part, direction in np.ndindex(2, n_parts, n_directions):
        n_remaining = max(n_remaining, cursors[node, part, _LEFT_TO_LIST] * n_parts)
        start, _ = jobs.share_of(chunk_size, part, n_parts)
        end = start + cursors[node, part, _N_LISTED]
        top = highest(scores[node, direction], start, end)
        if top < best_scores[node] or top == -np.inf:
            continue
        for cell in range(start, end):
            if scores[node, direction, cell] != top:
                continue
            feature = features[node, cell]
            rival = best_tests[node, FEATURE]
            wins_tie = feature < rival or (feature == rival and not has_missing[feature])
            if top > best_scores[node] or wins_tie:
                best_scores[node] = top
                _make_best(frame, node, direction, cell)
    ffi.result(frame, _N_REMAINING, np.float32, 1)[0] = n_remaining
    return 0
