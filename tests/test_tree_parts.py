"""Splitters and frontiers: the built-in ones agree, and outsiders can build oblivious trees."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from experiments.own_parts import Oblivious, WholeLevels, oblivious
from jaxboost.trees.constraints import Constraints
from jaxboost.trees.frontiers import DepthFirstTiles, PriorityQueue
from jaxboost.trees.gain import Criterion
from jaxboost.trees.grow import default_parts, grow
from jaxboost.trees.kernels import cpu
from jaxboost.trees.kernels.layout import BIN, FEATURE, HEAP_INDEX, LEFT
from jaxboost.trees.kernels.portable import Portable
from jaxboost.trees.penalties import Penalties
from jaxboost.trees.search import Limits, Rules
from jaxboost.trees.splitters import Exact, FusedHistogram, Histogram
from tests.support import regression

L2 = 1.0


@functools.cache
def problem():
    X, y = regression(700)
    bins = jb.Dataset(X, y, max_bin=16).bins
    channels = np.zeros((2, bins.n_rows), np.float32)
    channels[0, : len(y)] = -y
    channels[1, : len(y)] = np.random.default_rng(1).uniform(0.5, 1.5, len(y))
    return bins, channels, np.arange(bins.n_rows) < len(y)


def rules_for(bins, depth, **changes):
    values = dict.fromkeys(Penalties._fields, 0.0) | {"l2": L2, "max_step": np.inf, "emphasis": 1}
    penalties = Penalties(**{name: jnp.float32([value]) for name, value in values.items()})
    rules = Rules(
        criterion=Criterion(penalties, is_full=False, counts_rows=False),
        features=lambda heap_indices, depth: jnp.ones((len(heap_indices), bins.n_features), bool),
        constraints=Constraints(),
        max_depth=jnp.int32(depth),
        proposal=None,
        sketch_eps=jnp.float32(0.1),
    )
    return rules._replace(**changes)


def grown_splits(kernels, limits, **parts):
    """Grow a tree, and give the feature and bin of each split by its heap index."""
    bins, channels, sampled = problem()
    rules = rules_for(bins, limits.depth)
    tree = jax.jit(lambda bins: grow(kernels, bins, channels, sampled, rules, limits, **parts))(
        bins
    )
    rows = np.asarray(tree.splits).tolist()
    return {row[HEAP_INDEX]: (row[FEATURE], row[BIN]) for row in rows if row[LEFT]}


def naive_oblivious_splits(depth):
    bins, channels, sampled = problem()
    columns = np.asarray(bins.columns.dense)

    def score(rows):
        gradient, hessian = channels[:, rows].astype(np.float64).sum(axis=1)
        return gradient**2 / (hessian + L2)

    def children(level, feature, last_left):
        goes_left = columns[feature] <= last_left
        pairs = {index: (rows & goes_left, rows & ~goes_left) for index, rows in level.items()}
        return {index: pair for index, pair in pairs.items() if all(map(np.any, pair))}

    def gain(level, test):
        pairs = children(level, *test).values()
        return sum(score(left) + score(right) - score(left | right) for left, right in pairs)

    level = {1: sampled}
    splits = {}
    for _ in range(depth):
        best = max(np.ndindex(len(columns), 16), key=functools.partial(gain, level))
        pairs = children(level, *best)
        splits |= dict.fromkeys(pairs, best)
        level = {2 * index + side: pairs[index][side] for index in pairs for side in (0, 1)}
    return splits


@pytest.mark.parametrize(
    ("kernels", "depth"), [(cpu, 4), (cpu, 9), (Portable(), 4)], ids=["cpu", "deep", "portable"]
)
def test_oblivious_trees_from_outside_match_numpy(kernels, depth):
    splits = grown_splits(kernels, Limits(depth), splitter=Oblivious(), frontier=WholeLevels())
    assert max(splits).bit_length() == depth
    assert splits == naive_oblivious_splits(depth)


def test_every_pair_of_parts_grows_the_same_level_wise_tree():
    expected = grown_splits(cpu, Limits(4))
    assert len(expected) > 10
    for splitter, frontier in [
        (Histogram(), DepthFirstTiles()),
        (Histogram(), PriorityQueue(is_best_first=False)),
        (FusedHistogram(), PriorityQueue()),
        (FusedHistogram(), WholeLevels()),
    ]:
        assert grown_splits(cpu, Limits(4), splitter=splitter, frontier=frontier) == expected


def test_the_default_parts():
    bins, _, _ = problem()
    rules = rules_for(bins, 4)
    monotone = rules._replace(constraints=Constraints(rising=(0,)))
    assert default_parts(cpu, bins, rules, Limits(4)) == (FusedHistogram(), DepthFirstTiles())
    assert default_parts(cpu, bins, monotone, Limits(4)) == (Histogram(), DepthFirstTiles())
    parts = default_parts(Portable(), bins, rules, Limits(4, leaves=5))
    assert parts == (Histogram(), PriorityQueue(is_best_first=False))
    assert len({*parts, Histogram(), Exact()}) == 3


@pytest.mark.parametrize(
    ("kernels", "limits", "parts", "message"),
    [
        (Portable(), Limits(3), {"splitter": FusedHistogram()}, "Numba"),
        (cpu, Limits(3), {"splitter": Exact()}, "tree_method='exact'"),
        (cpu, Limits(3, leaves=4), {"frontier": DepthFirstTiles()}, "max_leaves"),
        (cpu, Limits(14), {"frontier": WholeLevels()}, "at most 1024 nodes"),
    ],
)
def test_parts_that_do_not_fit_are_refused(kernels, limits, parts, message):
    with pytest.raises(ValueError, match=message):
        grown_splits(kernels, limits, **parts)


def test_train_takes_a_splitter_and_a_frontier():
    model = jb.train(
        "reg:squarederror", *regression(), learner=oblivious, max_depth=3, n_estimators=1
    )
    forest = model.forest
    for level in (np.arange(1, 3), np.arange(3, 7)):
        splits = level[forest.left[level] > 0]
        tests = set(zip(forest.feature[splits], forest.threshold[splits], strict=True))
        assert len(splits) >= 2 and len(tests) == 1
