"""Routing raw features through a forest.

Rows are binned a batch at a time against the thresholds in use, so that trees compare bytes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int32, Int64

from jaxboost.data import cuts as paging
from jaxboost.data.binning import Searchable, bin_into, searchable
from jaxboost.data.bins import BLOCK, dense_columns
from jaxboost.data.bundling import bin_of_value
from jaxboost.data.cuts import Cuts, SubFeature
from jaxboost.data.schema import Matrix
from jaxboost.data.sparse import SparseTable
from jaxboost.native import ffi, simd
from jaxboost.native.compiler import helper, kernel
from jaxboost.native.host import aligned_zeros, core_count, map_on_cores, read_only
from jaxboost.trees.forest import Forest, members_of, packed_sets
from jaxboost.trees.kernels.layout import BIN, FEATURE, LEFT, MISSING_BIN, SET_WORDS, SPLIT_COLUMNS
from jaxboost.trees.kernels.traversal import ColumnArrays, leaf_of, route_block

_CELLS_PER_BATCH = 1 << 19
_NODES_AT_ONCE = 1 << 13  # so many stay in cache while a batch passes through them
_MOST_PICKED = 128  # the values of a tree with so few nodes are looked up in registers
_PITCH_PADDING = 64  # keeps the features of a row from competing for one set of the cache

# Takes a batch's columns as a tuple, where its rows start in the table, and how many there are.
BatchWork = Callable[[ColumnArrays, int, int], None]


class BinnedForest(NamedTuple):
    """Trees whose thresholds have been turned into bins."""

    cuts: Cuts
    searchable: Callable[[np.dtype], Searchable]  # for features of a type
    first_pages: Int32[np.ndarray, " sources"]  # the first feature of each column, or -1
    starts: Int64[np.ndarray, " trees_and_end"]
    splits: Int32[np.ndarray, "nodes columns"]
    values: Float[np.ndarray, "width nodes_and_spare"]


def _bin_thresholds(
    forest: Forest, nodes: np.ndarray, splits: np.ndarray, first: int
) -> list[SubFeature]:
    """Give the features for some numeric splits on one column, and fill in those splits.

    The features are numbered from `first`. There are several if a byte cannot hold all the bins.
    """
    distinct, places = np.unique(forest.threshold[nodes], return_inverse=True)
    cuts = distinct[~np.isnan(distinct)]
    goes_left = forest.missing_left[nodes]
    has_missing = bool(goes_left.any() or len(cuts) < len(distinct))
    blurred = np.bincount(places, forest.is_blurred[nodes])[: len(cuts)] > 0
    pages = list(
        paging.split_into_subfeatures(
            SubFeature(forest.feature[nodes[0]], cuts, blurred, has_missing)
        )
    )
    size = paging.cuts_per_subfeature(has_missing)
    page = np.minimum(places // size, len(pages) - 1)
    splits[nodes, FEATURE] = first + page
    splits[nodes, BIN] = places - size * page
    splits[nodes, MISSING_BIN] = goes_left * (np.minimum(len(cuts) - size * page, size) + 1)
    return pages


def _bin_sets(
    forest: Forest, nodes: np.ndarray, splits: np.ndarray, first: int
) -> list[SubFeature]:
    """Do the same for categorical splits. A feature's bins end where its codes stop mattering."""
    pages: list[SubFeature] = []
    for code in np.unique(forest.threshold[nodes]):
        on_page = nodes[forest.threshold[nodes] == code]
        members = members_of(forest.categories[on_page])
        n_categories = np.flatnonzero((members != members[:, -1:]).any(axis=0)).max(initial=0)
        members[:, n_categories + 2 :] = False
        splits[on_page, FEATURE] = first + len(pages)
        splits[on_page, BIN] = -1
        splits[on_page, -SET_WORDS:] = packed_sets(members).view("<i4")
        pages.append(
            paging.categorical_subfeature(forest.feature[nodes[0]], int(code), n_categories)
        )
    return pages


def bin_forest(forest: Forest) -> BinnedForest:
    """Make the thresholds that a forest uses into cuts, and restate its splits as bins of those."""
    # Group the nodes that split by their column, and by whether they are categorical.
    inner_nodes = np.flatnonzero(forest.left)
    is_categorical = forest.is_categorical
    kinds = 2 * forest.feature[inner_nodes].astype(np.int64) + is_categorical[inner_nodes]
    order = np.argsort(kinds.astype(np.min_scalar_type(kinds.max(initial=0))), kind="stable")
    firsts = np.flatnonzero(np.diff(kinds[order], prepend=-1))
    splits = np.zeros(
        (len(forest.left), SPLIT_COLUMNS + SET_WORDS * is_categorical.any()), np.int32
    )
    splits[:, LEFT] = forest.left
    pages: list[SubFeature] = []
    for nodes in np.split(inner_nodes[order], firsts)[1:]:
        bin_nodes = _bin_sets if is_categorical[nodes[0]] else _bin_thresholds
        pages += bin_nodes(forest, nodes, splits, len(pages))
    cuts = paging.pack_cuts(pages or [SubFeature(0, np.zeros(0))], forest.threshold.dtype)
    first_pages = np.full(cuts.column_of_feature.max() + 1, -1, np.int32)
    sources, places = np.unique(cuts.column_of_feature, return_index=True)
    first_pages[sources] = places
    values = np.pad(forest.value.T, ((0, 0), (0, _MOST_PICKED))).copy("C")
    prepare = functools.cache(functools.partial(searchable, cuts))
    return BinnedForest(cuts, prepare, first_pages, forest.starts, splits, values)


def _column_arrays(by_feature: np.ndarray) -> ColumnArrays:
    return tuple(map(np.asarray, dense_columns(by_feature)))


def _dense_batches(forest: BinnedForest, X: np.ndarray, work: BatchWork, starts: range) -> None:
    """Bin the batches of a dense table that begin at `starts`, and do the work on each."""
    cuts = forest.searchable(X.dtype)
    step = starts.step
    by_feature = aligned_zeros((len(cuts.features), step + _PITCH_PADDING), np.uint8)
    columns = _column_arrays(by_feature)
    for start in starts:
        batch = X[start : start + step]
        bin_into(batch, cuts, by_feature, 0)
        work(columns, start, len(batch))


@kernel
def _fill_block(fill: float, cuts: Cuts, by_feature: np.ndarray) -> None:
    """Fill a block with the bins of a sparse table's absent entries."""
    for feature in range(cuts.column_of_feature.size):
        by_feature[feature] = bin_of_value(fill, cuts, feature)


@kernel
def _enter_rows(
    ends: np.ndarray,
    sources: np.ndarray,
    values: np.ndarray,
    cuts: Cuts,
    first_pages: np.ndarray,
    by_feature: np.ndarray,
    is_undone: bool,
) -> None:
    """Put some rows' entries in a block, or take them out. Its last column is never a row's."""
    for row in range(ends.size - 1):
        for entry in range(ends[row] - ends[0], ends[row + 1] - ends[0]):
            source = sources[entry]
            feature = first_pages[source] if source < first_pages.size else -1
            while (
                0 <= feature < cuts.column_of_feature.size
                and cuts.column_of_feature[feature] == source
            ):
                absent = by_feature[feature, -1]
                by_feature[feature, row] = (
                    absent if is_undone else bin_of_value(values[entry], cuts, feature)
                )
                feature += 1


def _sparse_batches(forest: BinnedForest, X: SparseTable, work: BatchWork, starts: range) -> None:
    """Do the same for a sparse table, writing only each batch's entries into one block."""
    cuts = paging.cuts_for(X.dtype, forest.cuts)
    matrix = X.matrix
    n_rows = len(X)
    # Whole vectors are read, which past a few rows' end run on into the next features.
    pitch = min(n_rows, BLOCK) + (_PITCH_PADDING if n_rows >= BLOCK else 1)
    by_feature = aligned_zeros((len(cuts.column_of_feature) + BLOCK // pitch, pitch), np.uint8)
    _fill_block(cuts.values.dtype.type(X.fill), cuts, by_feature)
    columns = _column_arrays(by_feature)
    for start in starts:
        ends = read_only(matrix.indptr[start : start + BLOCK + 1], np.int64)
        entries = slice(ends[0], ends[-1])
        sources = read_only(matrix.indices[entries], np.int32)
        values = read_only(matrix.data[entries], cuts.values.dtype)
        _enter_rows(ends, sources, values, cuts, forest.first_pages, by_feature, False)
        work(columns, start, len(ends) - 1)
        if start != starts[-1]:
            _enter_rows(ends, sources, values, cuts, forest.first_pages, by_feature, True)


def in_batches(forest: BinnedForest, X: Matrix, work: BatchWork, cost_per_row: int) -> None:
    """Bin X a batch at a time and do some work on each, on all cores if that repays it."""
    is_sparse = isinstance(X, SparseTable)
    if isinstance(X, SparseTable):
        run = functools.partial(_sparse_batches, forest, X, work)
    else:
        run = functools.partial(_dense_batches, forest, np.asarray(X), work)
    if len(X) <= BLOCK:
        return run(range(0, len(X), BLOCK))
    n_features = len(forest.cuts.column_of_feature)
    cores = core_count()
    most_rows = 0 if is_sparse else _CELLS_PER_BATCH // max(X.shape[1], n_features)
    step = BLOCK * max(1, min(most_rows // BLOCK, -(-len(X) // (BLOCK * cores))))
    batches = range(0, len(X), step)
    per_task = -(-len(batches) // (cores if is_sparse else 4 * cores))
    tasks = [batches[index : index + per_task] for index in range(0, len(batches), per_task)]
    map_on_cores(run, tasks, work=len(X) * (cost_per_row // 2 + n_features))


@helper
def _add_values(
    sums: np.ndarray, values: np.ndarray, size: int, leaves: np.ndarray, count: int
) -> None:
    """Add `values[leaves]` to the first `count` sums. The tree has `size` nodes."""
    n_picked = count // 16 * 16 if size <= _MOST_PICKED else 0
    for row in range(0, n_picked, 16):
        indices = simd.load(leaves, row, 16)
        if size <= 32:
            added = simd.pick(values, 0, 32, indices)
        else:
            added = simd.pick(values, 0, _MOST_PICKED, indices)
        simd.store(sums, row, simd.load(sums, row, 16) + added)
    for last in range(np.uint64(n_picked), np.uint64(count)):
        sums[last] += values[np.uint32(leaves[last])]


@kernel
def add_leaves(
    starts: np.ndarray,
    splits: np.ndarray,
    values: np.ndarray,
    first_tree: int,
    margins: np.ndarray,
    columns: ColumnArrays,
    offset: int,
    n_rows: int,
) -> None:
    """Add the values of the trees at `starts` to a batch's margins, which begin at `offset`."""
    leaves = ffi.integers(ffi.stack_space(BLOCK), BLOCK)
    output = first_tree * len(values) % len(margins)
    if n_rows == 1:  # with nothing between them, the walks through many trees overlap
        for root in starts[:-1]:
            leaf = np.uint64(root + leaf_of(columns, np.int64(0), splits[root:]))
            for index in range(len(values)):
                margins[output, offset] += values[index, leaf]
                output = output + 1 if output + 1 < len(margins) else 0
        return
    first = 0
    while first < starts.size - 1:
        stop = first + 1
        while stop < starts.size - 1 and starts[stop + 1] - starts[first] <= _NODES_AT_ONCE:
            stop += 1
        for start in range(0, n_rows, BLOCK):
            count = min(BLOCK, n_rows - start)
            for tree in range(first, stop):
                root = starts[tree]
                end = starts[tree + 1]
                route_block(columns, start, count, splits[root:end], leaves)
                for index in range(values.shape[0]):
                    sums = margins[((first_tree + tree) * len(values) + index) % len(margins)]
                    _add_values(
                        sums[offset + start :], values[index][root:], end - root, leaves, count
                    )
        first = stop


def add_trees(
    forest: BinnedForest, X: Matrix, margins: Float[np.ndarray, "outputs rows"], trees: range
) -> None:
    """Add some trees to the margins, in place and in the order of training."""
    starts = forest.starts[trees.start : trees.stop + 1]
    work = functools.partial(add_leaves, starts, forest.splits, forest.values, trees.start, margins)
    in_batches(forest, X, work, len(trees))


@kernel
def _note_leaves(
    starts: np.ndarray,
    splits: np.ndarray,
    leaves_by_tree: np.ndarray,
    columns: ColumnArrays,
    offset: int,
    n_rows: int,
) -> None:
    """Write the leaf of each row of a batch in each of the trees at `starts`."""
    leaves = ffi.integers(ffi.stack_space(BLOCK), BLOCK)
    for start in range(0, n_rows, BLOCK):
        count = min(BLOCK, n_rows - start)
        for tree in range(starts.size - 1):
            route_block(columns, start, count, splits[starts[tree] : starts[tree + 1]], leaves)
            target = leaves_by_tree[tree][offset + start :]
            for row in range(count):
                target[row] = leaves[row]


def find_leaves(forest: BinnedForest, X: Matrix, trees: range) -> Int32[np.ndarray, "trees rows"]:
    """The leaf that each row reaches in each of some trees."""
    leaves_by_tree = np.empty((len(trees), len(X)), np.int32)
    starts = forest.starts[trees.start : trees.stop + 1]
    in_batches(
        forest,
        X,
        functools.partial(_note_leaves, starts, forest.splits, leaves_by_tree),
        len(trees),
    )
    return leaves_by_tree
