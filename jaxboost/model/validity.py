"""Checking what a file held. Kernels do not check their indices, so none may point astray."""

from typing import Any

import numpy as np

from jaxboost.data.schema import CONTAINERS, Schema
from jaxboost.data.sparse import MAX_SPARSE_FEATURES
from jaxboost.model.contents import Contents
from jaxboost.objectives.parameters import flatten
from jaxboost.trees.forest import SET_BYTES, Forest

_MOST_CODES = 1 << 24


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"it has invalid {what}")


def _check_schema(schema: Schema) -> None:
    n_features, names = schema.n_features, schema.names
    _require(type(n_features) is int and 0 < n_features <= MAX_SPARSE_FEATURES, "feature counts")
    _require(
        names is None
        or list(map(type, set(names))) == [str] * n_features == list(map(type, names)),
        "names",
    )
    special = (
        *schema.coded,
        *schema.category_types,
        *schema.times,
        *schema.narrow,
        *schema.incomplete,
    )
    _require(all(type(index) is int and 0 <= index < n_features for index in special), "columns")
    _require(not set(schema.categories) & set(schema.levels), "columns")
    _require(schema.container in CONTAINERS, "containers")
    declared = [held.declared or () for held in schema.category_types.values()]
    for values in (*schema.coded.values(), *declared):
        types = set(map(type, values))
        is_of_one_kind = types <= {int, float} or types == {str}
        _require(is_of_one_kind and len(set(values)) == len(values), "categories")
    for held in schema.category_types.values():
        _require(type(held.dtype) is str and type(held.is_coded) is bool, "types of categories")


def _check_arrays(forest: Forest, intercept: np.ndarray) -> None:
    indices, flags = (
        (forest.sizes, forest.left, forest.feature),
        (forest.missing_left, forest.is_blurred),
    )
    _require(all(own.dtype == np.int32 and own.ndim == 1 for own in indices), "indices")
    _require((forest.sizes > 0).all(), "tree sizes")
    _require(forest.value.shape[1:] in ((1,), intercept.shape), "leaves")
    _require(forest.categories.shape[1:] in ((0,), (SET_BYTES,)), "sets of categories")
    per_node = forest._replace(value=forest.value[:, 0], categories=forest.is_categorical)[1:]
    _require({own.shape for own in per_node} == {(forest.starts[-1],)}, "node counts")
    _require(forest.value.dtype == intercept.dtype and forest.categories.dtype == np.uint8, "types")
    _require(all(own.dtype == bool for own in flags), "flags")
    for statistic in (forest.gain, forest.cover, forest.row_weight):
        _require(statistic.dtype == np.float32 and np.isfinite(statistic).all(), "statistics")
    _require(forest.threshold.dtype in (np.float32, np.float64, np.int64), "thresholds")
    _require(np.isfinite(forest.value).all() and np.isfinite(intercept).all(), "values")


def _check_nodes(forest: Forest, schema: Schema) -> None:
    """A tree's k-th split has children 2k + 1 and 2k + 2, so every node has one parent."""
    is_split, owners, starts = forest.left != 0, forest.owners, forest.starts
    before = np.append(0, np.cumsum(is_split))
    expected = 2 * (before[:-1] - before[starts[owners]]) + 1
    is_later = forest.left > np.arange(len(owners)) - starts[owners]
    _require(((forest.left == expected) & is_later)[is_split].all(), "children")
    _require((forest.sizes == 2 * np.diff(before[starts]) + 1).all(), "tree sizes")
    _require(((forest.feature >= 0) & (forest.feature < schema.n_features)).all(), "features")
    is_categorical = is_split & np.isin(forest.feature, list(schema.categories))
    codes = forest.threshold[is_categorical]
    _require((forest.is_categorical == is_categorical).all(), "categorical splits")
    _require(((codes >= 0) & (codes < _MOST_CODES) & (codes == np.floor(codes))).all(), "codes")


def _check_rounds(contents: Contents) -> None:
    n_rounds, drops, n_parallel = contents.n_rounds, contents.drops, contents.n_parallel
    _require(type(n_parallel) is int and 0 <= n_parallel < 2**31, "tree counts")
    _require(len(contents.forest.sizes) == n_rounds * contents.trees_per_round, "tree counts")
    for name in ("momentum", "kept_shares"):
        shares = getattr(contents, name)
        _require(shares.shape == (n_rounds,) and ((shares >= 0) & (shares <= 1)).all(), name)
    floats = (contents.params, contents.momentum, contents.kept_shares, contents.weights)
    _require(all(own.dtype == contents.intercept.dtype for own in floats), "types")
    _require(drops.dtype == np.int32 and drops.shape[1:] == (2,), "drops")
    _require(
        ((drops[:, 1] >= 0) & (drops[:, 1] < drops[:, 0]) & (drops[:, 0] < n_rounds)).all(), "drops"
    )
    shape = (n_rounds, len(contents.intercept), 0 if n_parallel else contents.schema.n_features + 1)
    _require(contents.weights.shape == shape and np.isfinite(contents.weights).all(), "weights")


def check_contents(contents: Contents) -> None:
    intercept, n_rounds = contents.intercept, contents.n_rounds
    _require(
        intercept.ndim == 1 and intercept.size and intercept.dtype in ("f4", "f8"), "intercepts"
    )
    _check_schema(contents.schema)
    _check_arrays(contents.forest, intercept)
    _check_nodes(contents.forest, contents.schema)
    _check_rounds(contents)
    n_params = flatten(contents.params_template).shape
    _require(contents.params.shape[1:] == n_params, "loss parameters")
    curves = [curve for own in contents.history.values() for curve in own.values()]
    _require(all(own.shape[:1] == (n_rounds,) and own.dtype == float for own in curves), "history")
    best = contents.best_iteration
    _require(best is None or (type(best) is int and 0 <= best < n_rounds), "best_iteration")
