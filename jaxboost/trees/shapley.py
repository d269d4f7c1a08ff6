"""Exact TreeSHAP, in which a feature that is left out follows the training rows.

On the path to a leaf, let z be the share of the rows that a feature's splits let through, and o be
1 if they let the row through and else 0. The feature's Shapley value from that leaf is the leaf's
value times (o - z), times the integral from 0 to 1 of the product of z + (o - z) t over the other
features. That is a polynomial, so Gauss's rule with half as many points as the tree is deep is
exact. The products are shared down the tree and their sums up it, so the cost follows the nodes.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxboost.data.bins import BLOCK
from jaxboost.data.schema import Matrix
from jaxboost.native import simd
from jaxboost.native.compiler import helper, kernel
from jaxboost.trees.forest import Forest
from jaxboost.trees.kernels.layout import FEATURE, LEFT
from jaxboost.trees.kernels.traversal import LANES, ColumnArrays, sides_of
from jaxboost.trees.predict import bin_forest, in_batches

# Columns of a path's steps. EARLIER is the last depth whose split had the same feature, or 0.
_NODE, _CHILDREN_DONE, _FEATURE, _EARLIER = range(4)

# Rows of the quadrature rule.
_POINTS, _WEIGHTS = range(2)


class _Nodes(NamedTuple):
    """The nodes of some trees, end to end."""

    splits: np.ndarray
    features: np.ndarray  # numbered among those that the forest uses
    shares: np.ndarray  # of the parent's rows
    values: np.ndarray


class _Path(NamedTuple):
    """Working memory, with an entry for each depth down to the node being visited."""

    steps: np.ndarray
    shares: np.ndarray  # z, for the feature whose split led here
    passes: np.ndarray  # o, by row
    sides: np.ndarray  # which way each row goes from here
    products: np.ndarray  # by point and row
    sums: np.ndarray  # of the products at the leaves below, times their values


@helper
def _descend(
    path: _Path, depth: int, side: int, value: float, points: np.ndarray, count: int
) -> None:
    """Extend the products by the split that leads to the node at `depth`."""
    earlier = path.steps[depth, _EARLIER]
    passes = path.passes[depth]
    passed = path.passes[earlier]
    sides = path.sides[depth - 1]
    for row in range(count):
        passes[row] = passed[row] & (sides[row] == side)
    z = path.shares[depth]
    old_z = path.shares[earlier]
    for index in range(points.size):
        t = points[index]
        # The feature's new factor over its old one, for a row that passes all its splits, one
        # that this split is the first to stop, and one that an earlier split has stopped.
        old = old_z + (1 - old_z) * t
        still_open = (z + (1 - z) * t) / old
        just_shut = z * (1 - t) / old
        shut = z / old_z if old_z > 0 else 0.0
        above = path.products[depth - 1, index]
        products = path.products[depth, index]
        sums = path.sums[depth, index]
        for row in range(count):
            factor = just_shut if passed[row] else shut
            products[row] = above[row] * (still_open if passes[row] else factor)
            sums[row] = value * products[row]


@helper
def _ascend(path: _Path, depth: int, rule: np.ndarray, credits: np.ndarray, count: int) -> None:
    """Credit the split's feature for the leaves below, less what its earlier split will credit."""
    earlier = path.steps[depth, _EARLIER]
    passes = path.passes[depth]
    passed = path.passes[earlier]
    z = path.shares[depth]
    old_z = path.shares[earlier]
    for index in range(rule.shape[1]):
        t = rule[_POINTS, index]
        weight = rule[_WEIGHTS, index]
        old = (1 - old_z) / (old_z + (1 - old_z) * t)
        still_open = weight * ((1 - z) / (z + (1 - z) * t) - old)
        just_shut = weight * (1 / (t - 1) - old)
        sums = path.sums[depth, index]
        above = path.sums[depth - 1, index]
        for row in range(count):
            factor = just_shut if passed[row] else 0.0
            credits[row] += sums[row] * (still_open if passes[row] else factor)
            above[row] += sums[row]


@helper
def _explain_tree(
    tree: _Nodes,
    rule: np.ndarray,
    path: _Path,
    credits: np.ndarray,
    columns: ColumnArrays,
    start: int,
    count: int,
) -> None:
    """Walk one tree depth first, and add each feature's credit for a block of rows."""
    dense, _, _, _, _ = columns
    steps = path.steps
    steps[0, _NODE] = 0
    steps[0, _CHILDREN_DONE] = 0
    depth = 0
    while depth >= 0:
        node = steps[depth, _NODE]
        side = steps[depth, _CHILDREN_DONE]
        split = tree.splits[node]
        if split[LEFT] == 0 or side == 2:
            if depth > 0:
                _ascend(path, depth, rule, credits[steps[depth, _FEATURE]], count)
            depth -= 1
            continue
        if side == 0:
            for offset in range(0, count, LANES):
                bins = simd.load(dense, (split[FEATURE], start + offset), LANES)
                simd.store(path.sides, (depth, offset), sides_of(bins, split))
        child = split[LEFT] + side
        earlier = depth
        while earlier > 0 and steps[earlier, _FEATURE] != tree.features[node]:
            earlier -= 1
        steps[depth, _CHILDREN_DONE] = side + 1
        depth += 1
        steps[depth, _NODE] = child
        steps[depth, _CHILDREN_DONE] = 0
        steps[depth, _FEATURE] = tree.features[node]
        steps[depth, _EARLIER] = earlier
        path.shares[depth] = path.shares[earlier] * tree.shares[child]
        _descend(path, depth, side, tree.values[child], rule[_POINTS], count)


@kernel
def _explain_block(
    starts: np.ndarray,
    nodes: _Nodes,
    rule: np.ndarray,
    path: _Path,
    credits: np.ndarray,
    columns: ColumnArrays,
    start: int,
    count: int,
) -> None:
    """Add up a block of rows' credits over all trees, by output and feature."""
    for index in range(starts.size - 1):
        root = starts[index]
        tree = _Nodes(
            splits=nodes.splits[root:],
            features=nodes.features[root:],
            shares=nodes.shares[root:],
            values=nodes.values[root:],
        )
        _explain_tree(tree, rule, path, credits[index % len(credits)], columns, start, count)


def _shares(forest: Forest) -> tuple[Float[np.ndarray, " nodes"], Float[np.ndarray, " nodes"]]:
    """Each node's share of its parent's rows, and of its root's."""
    weights = np.maximum(forest.row_weight.astype(np.float64), 0)
    shares = np.ones(len(weights))
    of_root = np.ones(len(weights))
    for parents, left in forest.levels():
        both = weights[left] + weights[left + 1]
        shares[left] = np.divide(weights[left], both, out=np.full(len(left), 0.5), where=both > 0)
        shares[left + 1] = 1 - shares[left]
        for child in (left, left + 1):
            of_root[child] = of_root[parents] * shares[child]
    return shares, of_root


def add_contributions(
    forest: Forest, X: Matrix, contributions: Float[np.ndarray, "rows outputs features_and_bias"]
) -> None:
    """Add each feature's Shapley value, and last the forest's mean, to `contributions`."""
    forest = forest.with_one_output_per_tree()
    n_outputs = contributions.shape[1]
    shares, of_root = _shares(forest)
    values = forest.value[:, 0].astype(np.float64)
    values[forest.left > 0] = 0
    contributions[..., -1] += np.bincount(forest.owners % n_outputs, of_root * values, n_outputs)

    used, features = np.unique(forest.feature, return_inverse=True)
    binned = bin_forest(forest)
    nodes = _Nodes(splits=binned.splits, features=features, shares=shares, values=values)
    depth = sum(1 for _ in forest.levels())
    n_points = max(min(depth, len(used)) + 1, 2) // 2
    points, weights = np.polynomial.legendre.leggauss(n_points)
    rule = np.array([points + 1, weights]) / 2  # moved from [-1, 1] to [0, 1]

    def explain(columns: ColumnArrays, offset: int, n_rows: int) -> None:
        width = min(BLOCK, n_rows)
        path = _Path(
            steps=np.zeros((depth + 1, 4), np.int64),
            shares=np.ones(depth + 1),
            passes=np.ones((depth + 1, BLOCK), np.uint8),
            sides=np.ones((depth + 1, BLOCK), np.uint8),
            products=np.ones((depth + 1, n_points, width)),
            sums=np.ones((depth + 1, n_points, width)),
        )
        for start in range(0, n_rows, BLOCK):
            count = min(BLOCK, n_rows - start)
            credits = np.zeros((n_outputs, len(used), width))
            _explain_block(binned.starts, nodes, rule, path, credits, columns, start, count)
            rows = slice(offset + start, offset + start + count)
            contributions[rows, :, used] += np.moveaxis(credits[..., :count], 2, 0)

    in_batches(binned, X, explain, len(values))
