"""Exact TreeSHAP, in which a feature that is left out follows the training rows.

On the path to a leaf, let z be the share of the rows that a feature's splits let through, and o be
1 if they let the row through and else 0. The feature's Shapley value from that leaf is the leaf's
value times (o - z), times the integral from 0 to 1 of the product of z + (o - z) t over the other
features. That is a polynomial, so Gauss's rule with half as many points as the tree is deep is
exact. The products are shared down the tree and their sums up it, so the cost follows the nodes.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxboost.data.bins import BLOCK
from jaxboost.data.schema import Matrix
from jaxboost.native import simd
from jaxboost.native.compiler import helper, kernel
from jaxboost.trees.forest import Forest
from jaxboost.trees.kernels.layout import FEATURE, LEFT
from jaxboost.trees.kernels.traversal import LANES, sides_of
from jaxboost.trees.predict import bin_forest, in_batches

# Columns of a path's steps. EARLIER is the last depth whose split had the same feature, or 0.
_NODE, _CHILDREN_DONE, _FEATURE, _EARLIER = range(4)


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
    earlier = path.steps[depth, _EARLIER]
    passes, passed, sides = path.passes[depth], path.passes[earlier], path.sides[depth - 1]
    for row in range(count):
        passes[row] = passed[row] & (sides[row] == side)
    z, old_z = path.shares[depth], path.shares[earlier]
    for index in range(points.size):
        t = points[index]
        old, shut = old_z + (1 - old_z) * t, z / old_z if old_z > 0 else 0.0
        still_open, just_shut = (z + (1 - z) * t) / old, z * (1 - t) / old
        above, products, sums = (
            path.products[depth - 1, index],
            path.products[depth, index],
            path.sums[depth, index],
        )
        for row in range(count):
            factor = just_shut if passed[row] else shut
            products[row] = above[row] * (still_open if passes[row] else factor)
            sums[row] = value * products[row]


@helper
def _ascend(path: _Path, depth: int, rule: np.ndarray, found: np.ndarray, count: int) -> None:
    """Credit the split's feature for the leaves below, less what its earlier split will credit."""
    earlier = path.steps[depth, _EARLIER]
    passes, passed = path.passes[depth], path.passes[earlier]
    z, old_z = path.shares[depth], path.shares[earlier]
    for index in range(rule.shape[1]):
        t, weight = rule[0, index], rule[1, index]
        old = (1 - old_z) / (old_z + (1 - old_z) * t)
        still_open, just_shut = (
            weight * ((1 - z) / (z + (1 - z) * t) - old),
            weight * (1 / (t - 1) - old),
        )
        sums, above = path.sums[depth, index], path.sums[depth - 1, index]
        for row in range(count):
            factor = just_shut if passed[row] else 0.0
            found[row] += sums[row] * (still_open if passes[row] else factor)
            above[row] += sums[row]


@helper
def _explain_tree(
    tree: Any,
    rule: np.ndarray,
    path: _Path,
    found: np.ndarray,
    columns: Any,
    start: int,
    count: int,
) -> None:
    splits, features, shares, values = tree
    steps, depth = path.steps, 0
    steps[0, _NODE] = steps[0, _CHILDREN_DONE] = 0
    while depth >= 0:
        node, side = steps[depth, _NODE], steps[depth, _CHILDREN_DONE]
        if splits[node, LEFT] == 0 or side == 2:
            if depth > 0:
                _ascend(path, depth, rule, found[steps[depth, _FEATURE]], count)
            depth -= 1
            continue
        if side == 0:
            for at in range(0, count, LANES):
                bins = simd.load(columns[0], (splits[node, FEATURE], start + at), LANES)
                simd.store(path.sides, (depth, at), sides_of(bins, splits[node]))
        child, earlier = splits[node, LEFT] + side, depth
        while earlier > 0 and steps[earlier, _FEATURE] != features[node]:
            earlier -= 1
        steps[depth, _CHILDREN_DONE], depth = side + 1, depth + 1
        steps[depth, _NODE], steps[depth, _CHILDREN_DONE] = child, 0
        steps[depth, _FEATURE], steps[depth, _EARLIER] = features[node], earlier
        path.shares[depth] = path.shares[earlier] * shares[child]
        _descend(path, depth, side, values[child], rule[0], count)


@kernel
def _explain_block(
    starts: np.ndarray,
    nodes: Any,
    rule: np.ndarray,
    path: _Path,
    found: np.ndarray,
    columns: Any,
    start: int,
    count: int,
) -> None:
    splits, features, shares, values = nodes
    for tree in range(starts.size - 1):
        at = starts[tree]
        own = (splits[at:], features[at:], shares[at:], values[at:])
        _explain_tree(own, rule, path, found[tree % len(found)], columns, start, count)


def _shares(forest: Forest) -> tuple[Float[np.ndarray, " nodes"], Float[np.ndarray, " nodes"]]:
    """Each node's share of its parent's rows, and of its root's."""
    weights = np.maximum(forest.row_weight.astype(np.float64), 0)
    shares, of_root = np.ones((2, len(weights)))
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
    forest, n_outputs = forest.with_one_output_per_tree(), contributions.shape[1]
    (shares, of_root), values = _shares(forest), forest.value[:, 0].astype(np.float64)
    values[forest.left > 0] = 0
    contributions[..., -1] += np.bincount(forest.owners % n_outputs, of_root * values, n_outputs)
    used, features = np.unique(forest.feature, return_inverse=True)
    binned, depth = bin_forest(forest), sum(1 for _ in forest.levels())
    points, weights = np.polynomial.legendre.leggauss(max(min(depth, len(used)) + 1, 2) // 2)
    rule, nodes = np.array([points + 1, weights]) / 2, (binned.splits, features, shares, values)

    def explain(columns: Any, offset: int, n_rows: int) -> None:
        width = min(BLOCK, n_rows)
        by_row, by_point = (
            np.ones((2, depth + 1, BLOCK), np.uint8),
            (2, depth + 1, len(points), width),
        )
        path = _Path(
            np.zeros((depth + 1, 4), np.int64), np.ones(depth + 1), *by_row, *np.ones(by_point)
        )
        for start in range(0, n_rows, BLOCK):
            count, found = min(BLOCK, n_rows - start), np.zeros((n_outputs, len(used), width))
            _explain_block(binned.starts, nodes, rule, path, found, columns, start, count)
            rows = slice(offset + start, offset + start + count)
            contributions[rows, :, used] += np.moveaxis(found[..., :count], 2, 0)

    in_batches(binned, X, explain, len(values))
