"""Checking what a file held. Kernels do not check their indices, so none may point astray."""

import numpy as np

from jaxboost.data.schema import CONTAINERS, Schema
from jaxboost.data.sparse import MAX_SPARSE_FEATURES
from jaxboost.model.contents import Contents
from jaxboost.objectives.parameters import flatten
from jaxboost.trees.forest import SET_BYTES, Forest

_MAX_CODES = 1 << 24


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"it has invalid {what}")


def _check_schema(schema: Schema) -> None:
    """Check that the schema names only columns that exist, and each category once."""
    n_features = schema.n_features
    _require(type(n_features) is int and 0 < n_features <= MAX_SPARSE_FEATURES, "feature counts")
    if schema.names is not None:
        _require(all(type(name) is str for name in schema.names), "names")
        _require(len(set(schema.names)) == len(schema.names) == n_features, "names")
    listed_columns = (
        *schema.coded,
        *schema.category_types,
        *schema.times,
        *schema.narrow,
        *schema.incomplete,
    )
    _require(
        all(type(index) is int and 0 <= index < n_features for index in listed_columns), "columns"
    )
    _require(not set(schema.categories) & set(schema.levels), "columns")
    _require(schema.container in CONTAINERS, "containers")
    declared = [category_type.declared or () for category_type in schema.category_types.values()]
    for values in (*schema.coded.values(), *declared):
        types = set(map(type, values))
        is_of_one_kind = types <= {int, float} or types == {str}
        _require(is_of_one_kind and len(set(values)) == len(values), "categories")
    for category_type in schema.category_types.values():
        _require(
            type(category_type.dtype) is str and type(category_type.is_coded) is bool,
            "types of categories",
        )


def _check_arrays(forest: Forest, intercept: np.ndarray) -> None:
    """Check the types and shapes of the forest's arrays, and that its numbers are finite."""
    for indices in (forest.sizes, forest.left, forest.feature):
        _require(indices.dtype == np.int32 and indices.ndim == 1, "indices")
    _require((forest.sizes > 0).all(), "tree sizes")
    _require(forest.value.shape[1:] in ((1,), intercept.shape), "leaves")
    _require(forest.categories.shape[1:] in ((0,), (SET_BYTES,)), "sets of categories")
    flags = (forest.missing_left, forest.is_blurred)
    statistics = (forest.gain, forest.cover, forest.row_weight)
    n_nodes = forest.starts[-1]
    for by_node in (forest.left, forest.feature, forest.threshold, *flags, *statistics):
        _require(by_node.shape == (n_nodes,), "node counts")
    _require(len(forest.value) == len(forest.categories) == n_nodes, "node counts")
    _require(forest.value.dtype == intercept.dtype and forest.categories.dtype == np.uint8, "types")
    _require(all(flag.dtype == bool for flag in flags), "flags")
    for statistic in statistics:
        _require(statistic.dtype == np.float32 and np.isfinite(statistic).all(), "statistics")
    _require(forest.threshold.dtype in (np.float32, np.float64, np.int64), "thresholds")
    _require(np.isfinite(forest.value).all() and np.isfinite(intercept).all(), "values")


def _check_nodes(forest: Forest, schema: Schema) -> None:
    """Check that the nodes form trees, whose splits test features that exist.

    A tree's k-th split has children 2k + 1 and 2k + 2, so every node has one parent.
    """
    is_split = forest.left != 0
    starts = forest.starts
    root_of_node = starts[forest.owners]
    splits_before = np.append(0, np.cumsum(is_split))
    k = splits_before[:-1] - splits_before[root_of_node]
    is_after_parent = forest.left > np.arange(len(is_split)) - root_of_node
    _require(((forest.left == 2 * k + 1) & is_after_parent)[is_split].all(), "children")
    splits_per_tree = np.diff(splits_before[starts])
    _require((forest.sizes == 2 * splits_per_tree + 1).all(), "tree sizes")
    _require(((forest.feature >= 0) & (forest.feature < schema.n_features)).all(), "features")
    is_categorical = is_split & np.isin(forest.feature, list(schema.categories))
    _require((forest.is_categorical == is_categorical).all(), "categorical splits")
    codes = forest.threshold[is_categorical]
    _require(((codes >= 0) & (codes < _MAX_CODES) & (codes == np.floor(codes))).all(), "codes")


def _check_rounds(contents: Contents) -> None:
    """Check that the arrays with an entry per round agree with each other and with the forest."""
    n_rounds = contents.n_rounds
    _require(type(contents.n_parallel) is int and 0 <= contents.n_parallel < 2**31, "tree counts")
    _require(len(contents.forest.sizes) == n_rounds * contents.trees_per_round, "tree counts")
    for name, shares in (("momentum", contents.momentum), ("kept_shares", contents.kept_shares)):
        _require(shares.shape == (n_rounds,) and ((shares >= 0) & (shares <= 1)).all(), name)
    for floats in (contents.params, contents.momentum, contents.kept_shares, contents.weights):
        _require(floats.dtype == contents.intercept.dtype, "types")
    _require(contents.drops.dtype == np.int32 and contents.drops.shape[1:] == (2,), "drops")
    dropping_round, dropped_round = contents.drops.T
    is_earlier = (dropped_round >= 0) & (dropped_round < dropping_round)
    _require((is_earlier & (dropping_round < n_rounds)).all(), "drops")
    n_coefficients = contents.schema.n_features + 1 if contents.is_linear else 0
    _require(contents.weights.shape == (n_rounds, contents.n_outputs, n_coefficients), "weights")
    _require(np.isfinite(contents.weights).all(), "weights")


def check_contents(contents: Contents) -> None:
    """Raise a `ValueError` that names what is invalid in a model that was read from a file."""
    intercept = contents.intercept
    n_rounds = contents.n_rounds
    _require(intercept.ndim == 1 and intercept.size, "intercepts")
    _require(intercept.dtype in (np.float32, np.float64), "intercepts")
    _check_schema(contents.schema)
    _check_arrays(contents.forest, intercept)
    _check_nodes(contents.forest, contents.schema)
    _check_rounds(contents)
    params_shape = flatten(contents.params_template).shape
    _require(contents.params.shape[1:] == params_shape, "loss parameters")
    for curves in contents.history.values():
        for curve in curves.values():
            _require(curve.shape[:1] == (n_rounds,) and curve.dtype == float, "history")
    best = contents.best_iteration
    _require(best is None or (type(best) is int and 0 <= best < n_rounds), "best_iteration")
