"""Summing a forest's leaves for raw features.

Rows are binned a batch at a time against the thresholds in use, so that trees compare bytes.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int32, Int64, Real

from jaxboost.data.binning import bin_into, cuts_for
from jaxboost.data.bins import BLOCK, MAX_BINS
from jaxboost.data.cuts import Cuts, pack_cuts
from jaxboost.native.compiler import kernel
from jaxboost.native.host import aligned_zeros, core_count, map_on_cores
from jaxboost.trees.forest import Forest
from jaxboost.trees.kernels.traversal import route_block

_CELLS_PER_BATCH = 1 << 19
_PITCH_PADDING = 64  # keeps the features of a row from competing for one set of the cache


class BinnedForest(NamedTuple):
    """A run of trees whose thresholds have been turned into bins."""

    first_tree: int
    features: Int64[np.ndarray, " used_features"]
    cuts: Cuts
    starts: Int64[np.ndarray, " trees_and_end"]
    routes: Int32[np.ndarray, "nodes 4"]
    values: Float[np.ndarray, "width nodes"]


def bin_forest(forest: Forest, first_tree: int = 0) -> list[BinnedForest]:
    """Prepare for prediction. Trees that were grown on different cuts may need several runs."""
    splits = np.flatnonzero(forest.left)
    splits = splits[np.argsort(forest.feature[splits], kind="stable")]
    features, firsts = np.unique(forest.feature[splits], return_index=True)
    routes = np.zeros((len(forest.left), 4), np.int32)
    cuts, has_missing = [], np.zeros(len(features), bool)
    for index, own in enumerate(np.split(splits, firsts)[1:]):
        distinct, bins = np.unique(forest.threshold[own], return_inverse=True)
        cuts.append(distinct[~np.isnan(distinct)])
        has_missing[index] = forest.missing_left[own].any() or np.isnan(distinct[-1])
        missing_bin = len(cuts[-1]) + has_missing[index]
        if missing_bin >= MAX_BINS:
            n_trees = len(forest.sizes)
            if n_trees == 1:
                raise ValueError(f"a tree has too many thresholds on feature {features[index]}")
            head, tail = forest.trees(0, n_trees // 2), forest.trees(n_trees // 2, n_trees)
            return bin_forest(head, first_tree) + bin_forest(tail, first_tree + n_trees // 2)
        columns = [
            np.full(len(own), index),
            bins,
            missing_bin * forest.missing_left[own],
            forest.left[own],
        ]
        routes[own] = np.column_stack(columns)
    packed = pack_cuts(cuts, has_missing, forest.threshold.dtype)
    return [
        BinnedForest(
            first_tree,
            features.astype(np.int64),
            packed,
            forest.starts,
            routes,
            forest.value.T.copy(),
        )
    ]


@kernel
def _add_leaves(
    by_feature: np.ndarray,
    starts: np.ndarray,
    routes: np.ndarray,
    values: np.ndarray,
    first_tree: int,
    leaves: np.ndarray,
    margins: np.ndarray,
    offset: int,
    n_rows: int,
) -> None:
    for start in range(0, n_rows, BLOCK):
        count = min(BLOCK, n_rows - start)
        for tree in range(starts.size - 1):
            route_block(by_feature, start, count, routes[starts[tree] : starts[tree + 1]], leaves)
            for index in range(values.shape[0]):
                output = ((first_tree + tree) * values.shape[0] + index) % margins.shape[0]
                own_values, sums = values[index][starts[tree] :], margins[output][offset + start :]
                for row in range(count):
                    sums[row] += own_values[np.uint32(leaves[row])]


def add_trees(
    runs: list[BinnedForest],
    X: Real[np.ndarray, "rows features"],
    margins: Float[np.ndarray, "outputs rows"],
    first: int,
    stop: int,
) -> None:
    """Add trees first..stop to the margins, in place and in the order of training."""
    for run in runs:
        starts = run.starts[max(first - run.first_tree, 0) : max(stop - run.first_tree + 1, 0)]
        if len(starts) > 1 and len(X) > 0:
            first_tree = max(first, run.first_tree)
            _add_run(
                run._replace(first_tree=first_tree, starts=starts, cuts=cuts_for(X, run.cuts)),
                X,
                margins,
            )


def _add_run(run: BinnedForest, X: np.ndarray, margins: np.ndarray) -> None:
    n_blocks = -(-len(X) // BLOCK)
    step = BLOCK * max(
        1, min(_CELLS_PER_BATCH // (BLOCK * X.shape[1]), -(-n_blocks // core_count()))
    )
    work = len(X) * (len(run.starts) + len(run.features))

    def add_rows(rows: range) -> None:
        by_feature = aligned_zeros((max(len(run.features), 1), step + _PITCH_PADDING), np.uint8)
        leaves = aligned_zeros((BLOCK,), np.int32)
        for start in rows:
            batch = X[start : start + step]
            bin_into(batch, run.features, run.cuts, by_feature, 0)
            _add_leaves(
                by_feature,
                run.starts,
                run.routes,
                run.values,
                run.first_tree,
                leaves,
                margins,
                start,
                len(batch),
            )

    batches = range(0, len(X), step)
    per_task = -(-len(batches) // (4 * core_count()))
    map_on_cores(
        add_rows, [batches[i : i + per_task] for i in range(0, len(batches), per_task)], work=work
    )
