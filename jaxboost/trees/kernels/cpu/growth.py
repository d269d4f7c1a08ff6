"""The kernels that growth calls: open the root, split nodes, pick the best candidates."""

from typing import Any

import numpy as np

from jaxboost.native import ffi, thread_pool
from jaxboost.native.compiler import Word, helper
from jaxboost.native.dispatch import xla_kernel
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.cpu.choosing import SCORE, choose_by_scores, forget
from jaxboost.trees.kernels.cpu.fixed_point import choose_scales
from jaxboost.trees.kernels.cpu.histogram import (
    UPDATES_PER_PART,
    build,
    clear,
    cost,
    finish_dense,
    is_mostly_rows,
)
from jaxboost.trees.kernels.cpu.partition import partition
from jaxboost.trees.kernels.cpu.workspace import ANY_SEAT, JOB_WORDS
from jaxboost.trees.kernels.layout import CHILD_SLOT, HEAP_INDEX, LEFT, NODE, SLOT

# Words of a job: the claims, how many rows the plan has, how many parts share the features (0 if
# each node is done whole), and for each row of the plan whether it is still to be split.
_CLAIMS, _ROWS, _PARTS, _IS_LEFT_OVER = 0, 8, 9, 10
_LARGE = 4 * UPDATES_PER_PART
_ROWS_PER_SEAT = 4096
MAX_TILE = 1024
_LEVEL_WORDS = _IS_LEFT_OVER + MAX_TILE


@helper
def _post(job: int, span: np.ndarray, child: int, slots: Any, seat: int) -> None:
    posted = ffi.words(job, JOB_WORDS)
    posted[workspace.START], posted[workspace.END], posted[workspace.CHILD] = (
        span[0],
        span[1],
        child,
    )
    posted[workspace.SLOT], posted[workspace.CHILD_SLOT] = slots
    posted[workspace.SEAT] = seat


@helper
def _build_root(frame: int) -> None:
    # The root passes for a right child. What is written for its sibling is never read.
    job, one = ffi.stack_space(JOB_WORDS), np.int64(1)
    _post(job, ffi.result(frame, workspace.SPANS, np.int32, 2)[0], one, (0 * one, one), -one)
    ffi.call(build(), frame, job)


@xla_kernel
def open_root(frame: int) -> int:
    ffi.prefer_huge_pages(ffi.result(frame, workspace.COUNTERS, np.int64, 3))
    ffi.prefer_huge_pages(ffi.result(frame, workspace.PREFIXES, np.int64, 3))
    clear(frame)
    ffi.call(choose_scales(), frame)
    n_rows = ffi.result(frame, workspace.SPARE_ROWS, np.uint32, 1).size
    spans = ffi.result(frame, workspace.SPANS, np.int32, 2)
    spans[0, 0], spans[0, 1] = 0, ffi.call(partition(), frame, -1, 0, n_rows, ANY_SEAT)
    if not workspace.chooses(frame):
        _build_root(frame)
    return 0


@helper
def _post_smaller_child(frame: int, job: int, row: int, seat: int) -> None:
    line = ffi.argument(frame, workspace.REQUEST, np.int32, 2)[row]
    children = ffi.result(frame, workspace.SPANS, np.int32, 2)[line[LEFT] :]
    side = np.int64(children[0, 1] - children[0, 0] > children[1, 1] - children[1, 0])
    slots = np.int64(line[SLOT]), np.int64(line[CHILD_SLOT])
    _post(job, children[side], 2 * row + side, slots, seat)


@helper
def _split(frame: int, row: int, seat: int, builds: bool) -> None:
    line = ffi.argument(frame, workspace.REQUEST, np.int32, 2)[row]
    spans, left = ffi.result(frame, workspace.SPANS, np.int32, 2), line[LEFT]
    start, end = np.int64(spans[line[NODE], 0]), np.int64(spans[line[NODE], 1])
    middle = ffi.call(partition(), frame, row, start, end, seat)
    spans[left, 0], spans[left, 1] = start, middle
    spans[left + 1, 0], spans[left + 1, 1] = middle, end
    if builds:
        job = ffi.stack_space(JOB_WORDS)
        _post_smaller_child(frame, job, row, seat)
        ffi.call(build(), frame, job)


@ffi.task
def _split_by_nodes(frame: int, job: int, seat: int) -> int:
    posted = ffi.words(job, _LEVEL_WORDS)
    while True:
        row = thread_pool.claim(job + 8 * _CLAIMS, seat > 0)
        if row < 0:
            return 0
        if posted[_IS_LEFT_OVER + row]:
            _split(frame, row, seat, posted[_PARTS] == 0)


@ffi.task
def _build_by_features(frame: int, job: int, part: int) -> int:
    posted, own = ffi.words(job, _LEVEL_WORDS), ffi.stack_space(JOB_WORDS)
    fields = ffi.words(own, JOB_WORDS)
    fields[workspace.ROW_PARTS], fields[workspace.FEATURE_PARTS] = 1, posted[_PARTS]
    for row in range(posted[_ROWS]):
        _post_smaller_child(frame, own, row, part)
        ffi.call(finish_dense(), frame, own, part)
    return 0


@helper
def _size(frame: int, row: int) -> Word:
    node = ffi.argument(frame, workspace.REQUEST, np.int32, 2)[row, NODE]
    start, end = ffi.result(frame, workspace.SPANS, np.int32, 2)[node]
    return np.int64(end - start)


@helper
def _split_all(frame: int, n_nodes: int) -> None:
    """Threads share out small nodes' features, or else whole nodes, or a large node's rows."""
    job, threads = ffi.stack_space(_LEVEL_WORDS), workspace.threads_for(frame, np.int64(ANY_SEAT))
    posted, n_rows, left_over = ffi.words(job, _LEVEL_WORDS), 0, 0
    for row in range(n_nodes):
        n_rows += _size(frame, row)
    mean = n_rows // (3 * n_nodes)  # of the smaller children, roughly
    parts = max(1, min(threads, n_nodes * cost(frame, mean) // UPDATES_PER_PART))
    is_whole = is_mostly_rows(frame, mean)
    posted[_ROWS], posted[_PARTS] = n_nodes, 0 if is_whole else parts
    for row in range(n_nodes):
        size = _size(frame, row)
        posted[_IS_LEFT_OVER + row] = size * threads < n_rows or cost(frame, size // 3) < _LARGE
        left_over += posted[_IS_LEFT_OVER + row] * size
        if not posted[_IS_LEFT_OVER + row]:
            _split(frame, row, np.int64(ANY_SEAT), is_whole)
    thread_pool.offer(job + 8 * _CLAIMS, n_nodes)
    seats = parts if is_whole else min(parts, left_over // _ROWS_PER_SEAT)
    thread_pool.run(_split_by_nodes(), frame, job, max(1, min(seats, n_nodes * (left_over > 0))))
    if not is_whole:
        thread_pool.run(_build_by_features(), frame, job, parts)


@xla_kernel
def split_nodes(frame: int) -> int:
    plan = ffi.argument(frame, workspace.REQUEST, np.int32, 2)
    choices, n_nodes = ffi.result(frame, workspace.CHOICES, np.float32, 3), 0
    while n_nodes < len(plan) and plan[n_nodes, LEFT] >= 0:
        n_nodes += 1
    searched = min(2 * max(n_nodes, 1), choices.shape[1])
    for part in range(len(choices)):
        for node in range(searched if part else choices.shape[1]):
            forget(choices[part, node])
    if n_nodes:
        _split_all(frame, n_nodes)
    elif workspace.chooses(frame) and plan[0, LEFT] == -1 and plan[0, HEAP_INDEX] == 0:
        _build_root(frame)
    # Of the parts' best choices, the earliest wins.
    for part in range(1, len(choices)):
        for node in range(searched):
            if choices[part, node, SCORE] > choices[0, node, SCORE]:
                for column in range(choices.shape[2]):
                    choices[0, node, column] = choices[part, node, column]
    return 0


@xla_kernel
def best_candidates(frame: int) -> int:
    features, sides = ffi.argument(frame, 0, np.int32, 2), ffi.argument(frame, 1, np.float32, 5)
    scores, allowed = ffi.argument(frame, 2, np.float32, 3), ffi.argument(frame, 3, np.uint8, 2)
    choices = ffi.result(frame, 0, np.float32, 2)
    for node in range(len(scores)):
        choose_by_scores(features, sides, node, scores[node], allowed[node], choices[node])
    return 0
