"""Histograms, subtraction and partitioning, one call at a time, against naive NumPy.

The channels are small whole numbers, so every sum is exact in float32 and must be equal.
"""

import functools

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxboost as jb
from jaxboost.data.bins import CATEGORY_BINS, END_CELL, FIRST_CELL, MISSING_CELL
from jaxboost.trees.kernels import cpu
from jaxboost.trees.kernels.layout import BIN, FEATURE, MISSING_BIN, SET_WORDS, Capacity
from jaxboost.trees.kernels.portable import Portable
from tests.support import regression, sparse_table, table

L2 = 1
ORDERING = np.float32([[1], [L2], [0]])  # channel 1 is the curvature
CAPACITY = Capacity(nodes=8, tile=2, slots=5)


def wide_table():
    """More columns than one pass counts, with few or many bins."""
    rng = np.random.default_rng(0)
    X = rng.integers(0, rng.integers(2, 300, 47), (900, 47)).astype(np.float32)
    return X, X[:, 0]


def sparse_matrix():
    X, y = sparse_table(1500)
    return scipy.sparse.csr_matrix(X), y


TABLES = {
    "missing": lambda: regression(700, missing=0.1),
    "wide": wide_table,
    "sparse": sparse_matrix,
    "categories": table,
    "shared by threads": lambda: regression(60_000, missing=0.1),
}
BOTH = pytest.mark.parametrize("kernels", [cpu, Portable()], ids=["cpu", "portable"])


def decoded(columns):
    """Every row's bin of every feature, as `data.bins.Columns` describes them."""
    dense, places, starts, rows, bins = map(np.asarray, columns)
    if not len(places):
        return dense.astype(int)
    result = np.empty((len(places), dense.shape[1]), int)
    for feature, (column, offset, n_slots, default) in enumerate(places):
        result[feature] = default
        if column < 0:
            listed = slice(starts[feature], starts[feature + 1])
            result[feature, rows[listed]] = bins[listed]
        elif offset == 0:
            result[feature] = dense[column]
        else:
            for slot in range(n_slots):
                result[feature, dense[column] == offset + slot] = slot + (slot >= default)
    return result


class Naive:
    """A table with three channels and a sample of rows, and what the kernels should make of it."""

    def __init__(self, name):
        X, y = TABLES[name]()
        rng = np.random.default_rng(1)
        self.bins = jb.Dataset(X, y).bins
        self.features = np.asarray(self.bins.features)
        self.is_candidate = np.asarray(self.bins.is_candidate)
        self.columns = decoded(self.bins.columns)
        n_rows = self.bins.n_rows
        gradient = rng.integers(-9, 10, n_rows)
        self.channels = np.float32([gradient, rng.integers(1, 5, n_rows), np.ones(n_rows)])
        self.sampled = (rng.random(n_rows) < 0.8) & (np.arange(n_rows) < len(y))

    def sums(self, rows):
        """The sums by side, channel, direction and cell; 0 where a cell is no candidate."""
        left = np.zeros((3, *self.is_candidate.shape))
        for feature, column in enumerate(self.columns):
            start, end = self.features[[FIRST_CELL, END_CELL], feature]
            counts = [np.bincount(column[rows], row[rows], end - start) for row in self.channels]
            histogram = np.array(counts)
            if n_categories := self.features[CATEGORY_BINS, feature]:
                G, H, _ = histogram[:, :n_categories]
                histogram[:, :n_categories] = histogram[:, np.argsort(G / (H + L2), kind="stable")]
            left[..., start:end] = histogram.cumsum(axis=1)[:, None]
            if missing_cell := self.features[MISSING_CELL, feature]:
                left[:, 1, start:end] += histogram[:, missing_cell - start, None]
        right = self.channels[:, rows].sum(axis=1)[:, None, None] - left
        return np.where(self.is_candidate, np.stack([left, right]), 0)

    def assert_sums(self, candidates, entry, rows):
        sums = np.asarray(candidates.sums)[:, :, entry]
        np.testing.assert_array_equal(np.where(self.is_candidate, sums, 0), self.sums(rows))

    def random_split(self, rng):
        """Give the first and the last columns of a row of a plan, and which rows go right."""
        direction, cell = rng.choice(np.argwhere(self.is_candidate))
        feature = int(self.bins.cell_feature[cell])
        column = self.columns[feature]
        members = rng.random(32 * SET_WORDS) < 0.5
        words = (
            np.packbits(members, bitorder="little").view("<i4") if self.bins.has_categories else []
        )
        if self.features[CATEGORY_BINS, feature]:
            return [feature, -1, 0], words, members[column]
        start, missing_cell = self.features[[FIRST_CELL, MISSING_CELL], feature]
        missing_bin = direction * (missing_cell - start)
        goes_right = (column > cell - start) & (column != missing_bin)
        return [feature, cell - start, missing_bin], words, goes_right


naive_for = functools.cache(Naive)


def assert_rows(kernels, workspace, node, rows):
    if kernels is cpu:
        start, end = np.asarray(workspace.buffers.spans)[node]
        listed = np.asarray(workspace.buffers.rows)[start:end]
    else:
        listed = np.flatnonzero(np.asarray(workspace.nodes) == node)
    np.testing.assert_array_equal(listed, np.flatnonzero(rows))


@BOTH
@pytest.mark.parametrize("name", TABLES)
def test_two_levels_of_random_splits(kernels, name):
    """One child of each split is counted, and the other comes from its parent's histogram."""
    naive = naive_for(name)
    open_root = jax.jit(functools.partial(kernels.open_root, capacity=CAPACITY))
    split_nodes = jax.jit(kernels.split_nodes)
    # Each level's nodes as (node, slot, left child, slot of the right child).
    levels = [[(0, 1, 1, 2)], [(2, 2, 3, 3), (1, 1, 5, 4)]]
    for seed in range(4):
        rng = np.random.default_rng(seed)
        workspace, candidates = open_root(naive.bins, naive.channels, ORDERING, naive.sampled)
        naive.assert_sums(candidates, 1, naive.sampled)
        rows_of = {0: naive.sampled}
        for level in levels:
            plan = []
            for node, slot, left, child_slot in level:
                test, words, goes_right = naive.random_split(rng)
                plan.append([*test, left, node + 1, node, slot, child_slot, *words])
                rows_of[left] = rows_of[node] & ~goes_right
                rows_of[left + 1] = rows_of[node] & goes_right
            plan += [[-2] * len(plan[0])] * (CAPACITY.tile - len(plan))
            workspace, candidates = split_nodes(naive.bins, workspace, candidates, np.int32(plan))
            for row, (_, _, left, _) in enumerate(level):
                for side in range(2):
                    assert_rows(kernels, workspace, left + side, rows_of[left + side])
                    naive.assert_sums(candidates, 2 * row + side, rows_of[left + side])


@BOTH
@pytest.mark.parametrize("name", ["missing", "sparse"])
def test_the_best_candidate_and_its_ties(kernels, name):
    naive = naive_for(name)
    bins = naive.bins
    open_root = jax.jit(functools.partial(kernels.open_root, capacity=CAPACITY))
    _, candidates = open_root(bins, naive.channels, ORDERING, naive.sampled)
    best_candidates = jax.jit(kernels.best_candidates)
    features = np.asarray(bins.cell_feature)
    bin_of_cell = np.asarray(bins.cell_bin)
    for seed in range(10):
        rng = np.random.default_rng(seed)
        scores = rng.integers(0, 150, (4, *naive.is_candidate.shape)).astype(np.float32)
        scores[rng.random(scores.shape) < 0.05] = np.nan
        scores[:, ~naive.is_candidate] = -np.inf
        allowed = rng.random((4, bins.n_features)) < 0.7
        best = best_candidates(bins, candidates, scores, allowed)

        valid = np.argwhere((scores[1] > -np.inf) & allowed[1, features][None])
        _, feature, direction, _, cell = min(
            (
                -scores[1, direction, cell],
                features[cell],
                direction,
                -cell if direction else cell,
                cell,
            )
            for direction, cell in valid
        )
        test = np.asarray(best.test)[1]
        assert (test[FEATURE], test[BIN]) == (feature, bin_of_cell[cell])
        assert (test[MISSING_BIN] > 0) == direction
        assert best.score[1] == scores[1, direction, cell]
        np.testing.assert_array_equal(best.child_sums[1], candidates.sums[:, :, 1, direction, cell])
