"""Routing raw features through a forest.

Rows are binned a batch at a time against the thresholds in use, so that trees compare bytes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int32, Int64

from jaxboost.data import cuts as paging
from jaxboost.data.binning import bin_into, describe_features
from jaxboost.data.bins import BLOCK, dense_columns
from jaxboost.data.bundling import bin_sparse
from jaxboost.data.cuts import Cuts, Page
from jaxboost.data.schema import Matrix
from jaxboost.data.sparse import SparseTable
from jaxboost.native import ffi
from jaxboost.native.compiler import kernel
from jaxboost.native.host import aligned_zeros, core_count, map_on_cores
from jaxboost.trees.forest import Forest, members_of, packed_sets
from jaxboost.trees.kernels.layout import BIN, FEATURE, LEFT, MISSING_BIN, ROUTE_COLUMNS, SET_WORDS
from jaxboost.trees.kernels.traversal import route_block

_CELLS_PER_BATCH = 1 << 19
_SPARSE_ROWS_PER_BATCH = 1 << 17
_MOST_CELLS_FILLED_IN = 1 << 16  # for a few sparse rows, that is quicker than listing them
_PITCH_PADDING = 64  # keeps the features of a row from competing for one set of the cache

# Takes a batch's columns as a tuple, where its rows start in the table, and how many there are.
BatchWork = Callable[[tuple[np.ndarray, ...], int, int], None]


class BinnedForest(NamedTuple):
    """Trees whose thresholds have been turned into bins."""

    cuts: Cuts
    features: Int64[np.ndarray, "features 4"]
    starts: Int64[np.ndarray, " trees_and_end"]
    routes: Int32[np.ndarray, "nodes columns"]
    values: Float[np.ndarray, "width nodes"]


def _bin_thresholds(
    forest: Forest, nodes: np.ndarray, routes: np.ndarray, first: int
) -> list[Page]:
    """The pages for some numeric splits on one column. Their routes are filled in."""
    distinct, places = np.unique(forest.threshold[nodes], return_inverse=True)
    cuts, goes_left = distinct[~np.isnan(distinct)], forest.missing_left[nodes]
    has_missing = bool(goes_left.any() or len(cuts) < len(distinct))
    blurred = np.bincount(places, forest.is_blurred[nodes])[: len(cuts)] > 0
    pages = list(paging.pages_of(Page(forest.feature[nodes[0]], cuts, blurred, has_missing)))
    size = paging.page_size(has_missing)
    page = np.minimum(places // size, len(pages) - 1)
    routes[nodes, FEATURE], routes[nodes, BIN] = first + page, places - size * page
    routes[nodes, MISSING_BIN] = goes_left * (np.minimum(len(cuts) - size * page, size) + 1)
    return pages


def _bin_sets(forest: Forest, nodes: np.ndarray, routes: np.ndarray, first: int) -> list[Page]:
    """The same for categorical splits. A page ends where its codes stop mattering."""
    pages: list[Page] = []
    for code in np.unique(forest.threshold[nodes]):
        own = nodes[forest.threshold[nodes] == code]
        members = members_of(forest.categories[own])
        n_categories = np.flatnonzero((members != members[:, -1:]).any(axis=0)).max(initial=0)
        members[:, n_categories + 2 :] = False
        routes[own, FEATURE], routes[own, BIN] = first + len(pages), -1
        routes[own, -SET_WORDS:] = packed_sets(members).view("<i4")
        pages.append(paging.category_page(forest.feature[nodes[0]], int(code), n_categories))
    return pages


def bin_forest(forest: Forest) -> BinnedForest:
    splits, is_categorical = np.flatnonzero(forest.left), forest.is_categorical
    kinds = 2 * forest.feature[splits].astype(np.int64) + is_categorical[splits]
    order = np.argsort(kinds.astype(np.min_scalar_type(kinds.max(initial=0))), kind="stable")
    firsts = np.flatnonzero(np.diff(kinds[order], prepend=-1))
    routes = np.zeros(
        (len(forest.left), ROUTE_COLUMNS + SET_WORDS * is_categorical.any()), np.int32
    )
    routes[:, LEFT] = forest.left
    pages: list[Page] = []
    for nodes in np.split(splits[order], firsts)[1:]:
        bin_nodes = _bin_sets if is_categorical[nodes[0]] else _bin_thresholds
        pages += bin_nodes(forest, nodes, routes, len(pages))
    cuts = paging.pack_cuts(pages or [Page(0, np.zeros(0))], forest.threshold.dtype)
    return BinnedForest(cuts, describe_features(cuts), forest.starts, routes, forest.value.T.copy())


def _dense_batches(forest: BinnedForest, X: np.ndarray, work: BatchWork, starts: range) -> None:
    values, step = paging.cuts_for(X.dtype, forest.cuts).values, starts.step
    by_feature = aligned_zeros((len(forest.features), step + _PITCH_PADDING), np.uint8)
    columns: Any = tuple(dense_columns(by_feature))
    for start in starts:
        batch = X[start : start + step]
        bin_into(batch, values, forest.features, by_feature, 0)
        work(columns, start, len(batch))


def _sparse_batches(forest: BinnedForest, X: SparseTable, work: BatchWork, starts: range) -> None:
    for start in starts:
        batch = X[start : start + starts.step]
        columns: Any = tuple(bin_sparse(batch, forest.cuts, len(batch) + -len(batch) % BLOCK))
        work(columns, start, len(batch))


def in_batches(forest: BinnedForest, X: Matrix, work: BatchWork, cost_per_row: int) -> None:
    """Bin X a batch at a time and do some work on each, on all cores if that repays it."""
    if isinstance(X, SparseTable) and len(X) * X.shape[1] <= _MOST_CELLS_FILLED_IN:
        X = X.as_array()
    is_sparse = isinstance(X, SparseTable)
    X = X if is_sparse else np.asarray(X)
    of_kind: Any = _sparse_batches if is_sparse else _dense_batches
    run = functools.partial(of_kind, forest, X, work)
    if len(X) <= BLOCK:
        return run(range(0, len(X), BLOCK))
    most = (
        _SPARSE_ROWS_PER_BATCH
        if is_sparse
        else _CELLS_PER_BATCH // max(X.shape[1], len(forest.features))
    )
    step = BLOCK * max(1, min(most // BLOCK, -(-len(X) // (BLOCK * core_count()))))
    batches = range(0, len(X), step)
    per_task = -(-len(batches) // (4 * core_count()))
    tasks = [batches[index : index + per_task] for index in range(0, len(batches), per_task)]
    map_on_cores(run, tasks, work=len(X) * (cost_per_row + len(forest.features)))


@kernel
def add_leaves(
    starts: np.ndarray,
    routes: np.ndarray,
    values: np.ndarray,
    first_tree: int,
    margins: np.ndarray,
    columns: Any,
    offset: int,
    n_rows: int,
) -> None:
    leaves = ffi.integers(ffi.stack_space(BLOCK), BLOCK)
    for start in range(0, n_rows, BLOCK):
        count = min(BLOCK, n_rows - start)
        for tree in range(starts.size - 1):
            route_block(columns, start, count, routes[starts[tree] : starts[tree + 1]], leaves)
            for index in range(values.shape[0]):
                output = ((first_tree + tree) * values.shape[0] + index) % margins.shape[0]
                own_values, sums = values[index][starts[tree] :], margins[output][offset + start :]
                for row in range(count):
                    sums[row] += own_values[np.uint32(leaves[row])]


def add_trees(
    forest: BinnedForest, X: Matrix, margins: Float[np.ndarray, "outputs rows"], trees: range
) -> None:
    """Add some trees to the margins, in place and in the order of training."""
    starts = forest.starts[trees.start : trees.stop + 1]
    work = functools.partial(add_leaves, starts, *forest[3:], trees.start, margins)
    in_batches(forest, X, work, len(trees))


@kernel
def _note_leaves(
    starts: np.ndarray,
    routes: np.ndarray,
    found: np.ndarray,
    columns: Any,
    offset: int,
    n_rows: int,
) -> None:
    leaves = ffi.integers(ffi.stack_space(BLOCK), BLOCK)
    for start in range(0, n_rows, BLOCK):
        count = min(BLOCK, n_rows - start)
        for tree in range(starts.size - 1):
            route_block(columns, start, count, routes[starts[tree] : starts[tree + 1]], leaves)
            own = found[tree][offset + start :]
            for row in range(count):
                own[row] = leaves[row]


def find_leaves(forest: BinnedForest, X: Matrix, trees: range) -> Int32[np.ndarray, "trees rows"]:
    found = np.empty((len(trees), len(X)), np.int32)
    starts = forest.starts[trees.start : trees.stop + 1]
    in_batches(forest, X, functools.partial(_note_leaves, starts, forest.routes, found), len(trees))
    return found
