"""The kernels that growth calls: open the root, split a tile of nodes, pick the best candidates."""

import numpy as np

from jaxboost.native import ffi, jobs
from jaxboost.native.compiler import Word, helper
from jaxboost.native.dispatch import xla_kernel
from jaxboost.trees.kernels.cpu import workspace
from jaxboost.trees.kernels.cpu.fixed_point import choose_scales
from jaxboost.trees.kernels.cpu.histogram import (
    UPDATES_PER_PART,
    build_siblings,
    clear_counters,
    cost,
    dense_features_part,
    is_mostly_rows,
)
from jaxboost.trees.kernels.cpu.partition import BY_SAMPLE, partition
from jaxboost.trees.kernels.cpu.scoring import SCORE, best_by_scores, reset
from jaxboost.trees.kernels.cpu.workspace import ALL_THREADS, JOB_WORDS
from jaxboost.trees.kernels.layout import CHILD_SLOT, HEAP_INDEX, LEFT, NODE, SLOT

MAX_TILE = 1024

# Words of the job that splits a tile.
_CLAIMS = 0  # the rows of the plan that no thread has taken; alone on its cache line
_N_NODES = 8
_FEATURE_PARTS = 9  # how many parts share the features; 0 if each node is done whole
_IS_LEFT_OVER = 10  # from here on, for each row of the plan, whether it is still to be split
_TILE_WORDS = _IS_LEFT_OVER + MAX_TILE

_LARGE_NODE_COST = 4 * UPDATES_PER_PART
_ROWS_PER_THREAD = 4096  # fewer are not worth partitioning on another thread


@helper
def _write_job(
    job_address: int, span: np.ndarray, child: int, slot: int, child_slot: int, thread_index: int
) -> None:
    """Describe the building of two siblings' histograms, from the rows of one of them."""
    job = ffi.words(job_address, JOB_WORDS)
    job[workspace.START] = span[0]
    job[workspace.END] = span[1]
    job[workspace.CHILD] = child
    job[workspace.SLOT] = slot
    job[workspace.CHILD_SLOT] = child_slot
    job[workspace.THREAD_INDEX] = thread_index


@helper
def _write_job_of_smaller_child(frame: int, job_address: int, row: int, thread_index: int) -> None:
    """Describe it for the children of one row of the plan."""
    split = ffi.argument(frame, workspace.REQUEST, np.int32, 2)[row]
    spans = ffi.result(frame, workspace.SPANS, np.int32, 2)[split[LEFT] :]
    side = np.int64(spans[0, 1] - spans[0, 0] > spans[1, 1] - spans[1, 0])
    slot = np.int64(split[SLOT])
    child_slot = np.int64(split[CHILD_SLOT])
    _write_job(job_address, spans[side], 2 * row + side, slot, child_slot, thread_index)


@helper
def _build_root(frame: int) -> None:
    """Build the root's histogram as a right child's. What its sibling gets is never read."""
    job_address = ffi.stack_space(JOB_WORDS)
    span = ffi.result(frame, workspace.SPANS, np.int32, 2)[0]
    child = np.int64(1)
    slot = np.int64(0)
    child_slot = np.int64(1)
    _write_job(job_address, span, child, slot, child_slot, np.int64(ALL_THREADS))
    ffi.call(build_siblings(), frame, job_address)


@xla_kernel
def open_root(frame: int) -> int:
    """Set up the workspace, with the sampled rows in node 0. Unless fused, sum its candidates."""
    ffi.prefer_huge_pages(ffi.result(frame, workspace.COUNTERS, np.int64, 3))
    ffi.prefer_huge_pages(ffi.result(frame, workspace.PREFIXES, np.int64, 3))
    clear_counters(frame)
    ffi.call(choose_scales(), frame)
    n_rows = ffi.result(frame, workspace.SPARE_ROWS, np.uint32, 1).size
    spans = ffi.result(frame, workspace.SPANS, np.int32, 2)
    spans[0, 0] = 0
    spans[0, 1] = ffi.call(partition(), frame, BY_SAMPLE, 0, n_rows, ALL_THREADS)
    if not workspace.is_fused(frame):
        _build_root(frame)
    return 0


@helper
def _split_node(frame: int, row: int, thread_index: int, builds_histograms: bool) -> None:
    """Move the rows of a planned node to its children."""
    split = ffi.argument(frame, workspace.REQUEST, np.int32, 2)[row]
    spans = ffi.result(frame, workspace.SPANS, np.int32, 2)
    start = np.int64(spans[split[NODE], 0])
    end = np.int64(spans[split[NODE], 1])
    middle = ffi.call(partition(), frame, row, start, end, thread_index)
    left = split[LEFT]
    spans[left, 0] = start
    spans[left, 1] = middle
    spans[left + 1, 0] = middle
    spans[left + 1, 1] = end
    if builds_histograms:
        job_address = ffi.stack_space(JOB_WORDS)
        _write_job_of_smaller_child(frame, job_address, row, thread_index)
        ffi.call(build_siblings(), frame, job_address)


@ffi.task
def _split_claimed_nodes(frame: int, tile_address: int, thread_index: int) -> int:
    """Claim nodes that are left over, and split each alone, until there are no more."""
    tile = ffi.words(tile_address, _TILE_WORDS)
    while True:
        row = jobs.claim(tile_address + 8 * _CLAIMS, thread_index > 0)
        if row < 0:
            return 0
        if tile[_IS_LEFT_OVER + row]:
            _split_node(frame, row, thread_index, tile[_FEATURE_PARTS] == 0)


@ffi.task
def _build_share_of_features(frame: int, tile_address: int, part: int) -> int:
    """Build the histograms of one share of the features, for all the children of a tile."""
    tile = ffi.words(tile_address, _TILE_WORDS)
    job_address = ffi.stack_space(JOB_WORDS)
    job = ffi.words(job_address, JOB_WORDS)
    job[workspace.ROW_PARTS] = 1
    job[workspace.FEATURE_PARTS] = tile[_FEATURE_PARTS]
    for row in range(tile[_N_NODES]):
        _write_job_of_smaller_child(frame, job_address, row, part)
        ffi.call(dense_features_part(), frame, job_address, part)
    return 0


@helper
def _node_size(frame: int, row: int) -> Word:
    """How many rows a planned node has."""
    node = ffi.argument(frame, workspace.REQUEST, np.int32, 2)[row, NODE]
    start, end = ffi.result(frame, workspace.SPANS, np.int32, 2)[node]
    return np.int64(end - start)


@helper
def _split_tile(frame: int, n_nodes: int) -> None:
    """Split the planned nodes, and build their children's histograms.

    Threads share out a large node's rows, middling nodes whole, and small nodes' features. The
    smaller child, which is the one that is counted, is taken to have a third of its parent's rows.
    """
    n_threads = workspace.threads_for(frame, np.int64(ALL_THREADS))
    n_rows = 0
    for row in range(n_nodes):
        n_rows += _node_size(frame, row)
    rows_per_child = n_rows // (3 * n_nodes)
    n_parts = max(1, min(n_threads, n_nodes * cost(frame, rows_per_child) // UPDATES_PER_PART))
    builds_by_node = is_mostly_rows(frame, rows_per_child)

    tile_address = ffi.stack_space(_TILE_WORDS)
    tile = ffi.words(tile_address, _TILE_WORDS)
    tile[_N_NODES] = n_nodes
    tile[_FEATURE_PARTS] = 0 if builds_by_node else n_parts

    # Large nodes come first, one at a time, on all threads.
    n_rows_left_over = 0
    for row in range(n_nodes):
        size = _node_size(frame, row)
        is_left_over = size * n_threads < n_rows or cost(frame, size // 3) < _LARGE_NODE_COST
        tile[_IS_LEFT_OVER + row] = is_left_over
        if is_left_over:
            n_rows_left_over += size
        else:
            _split_node(frame, row, np.int64(ALL_THREADS), builds_by_node)

    n_claimants = n_parts if builds_by_node else min(n_parts, n_rows_left_over // _ROWS_PER_THREAD)
    n_claimants = max(1, min(n_claimants, n_nodes)) if n_rows_left_over else 1
    jobs.offer(tile_address + 8 * _CLAIMS, n_nodes)
    jobs.run(_split_claimed_nodes(), frame, tile_address, n_claimants)
    if not builds_by_node:
        jobs.run(_build_share_of_features(), frame, tile_address, n_parts)


@xla_kernel
def split_nodes(frame: int) -> int:
    """Carry out a plan. If the search is fused, leave each child's best candidate in part 0."""
    plan = ffi.argument(frame, workspace.REQUEST, np.int32, 2)
    n_nodes = 0
    while n_nodes < len(plan) and plan[n_nodes, LEFT] >= 0:
        n_nodes += 1

    best = ffi.result(frame, workspace.BEST, np.float32, 3)
    n_parts, batch_size, n_columns = best.shape  # the batch is empty unless the search is fused
    n_searched = min(2 * max(n_nodes, 1), batch_size)
    for part in range(n_parts):
        for entry in range(n_searched if part else batch_size):
            reset(best[part, entry])

    if n_nodes:
        _split_tile(frame, n_nodes)
    elif workspace.is_fused(frame) and plan[0, LEFT] == -1 and plan[0, HEAP_INDEX] == 0:
        _build_root(frame)

    # Earlier parts have earlier features, and so win ties.
    for part in range(1, n_parts):
        for entry in range(n_searched):
            if best[part, entry, SCORE] > best[0, entry, SCORE]:
                for column in range(n_columns):
                    best[0, entry, column] = best[part, entry, column]
    return 0


@xla_kernel
def best_candidates(frame: int) -> int:
    """Find each node's best candidate, from scores that JAX has computed."""
    features = ffi.argument(frame, 0, np.int32, 2)
    sums = ffi.argument(frame, 1, np.float32, 5)
    scores = ffi.argument(frame, 2, np.float32, 3)
    allowed = ffi.argument(frame, 3, np.uint8, 2)
    best = ffi.result(frame, 0, np.float32, 2)
    for node in range(len(scores)):
        best_by_scores(features, sums, node, scores[node], allowed[node], best[node])
    return 0
