"""A model in XGBoost's JSON format."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.model import export_inputs
from jaxboost.model.contents import Contents
from jaxboost.model.describe import listed_codes
from jaxboost.model.export_inputs import Vocabulary
from jaxboost.trees.forest import Forest

_NO_PARENT = 2**31 - 1
_LARGEST = float(np.finfo(np.float32).max)
_PLAIN = {"reg_loss_param": {"scale_pos_weight": "1"}}

# For each link: an objective that has it, the `base_score` that is a margin of 0, its parameters.
_OBJECTIVES: dict[str | None, tuple[str, float, dict[str, Any]]] = {
    None: ("reg:squarederror", 0.0, _PLAIN),
    "sigmoid": ("binary:logistic", 0.5, _PLAIN),
    "exp": ("count:poisson", 1.0, {"poisson_regression_param": {"max_delta_step": "0.7"}}),
    "is_positive": ("binary:hinge", 0.0, {}),
    "softmax": ("multi:softprob", 0.0, {}),
    "argmax": ("multi:softmax", 0.0, {}),
}


def _objective(contents: Contents, output_margin: bool) -> tuple[str, float, dict[str, Any]]:
    if output_margin or contents.link is None:
        return _OBJECTIVES[None]
    link = contents.link.name
    if link is None or link not in _OBJECTIVES:
        raise ValueError(
            "XGBoost has no objective with this model's inverse link; export the margins with "
            "output_margin=True"
        )
    return _OBJECTIVES[link]


def _check(forest: Forest, schema: Schema) -> None:
    # A threshold may be infinite, but not become so.
    overflows = np.isfinite(forest.threshold) & (np.abs(forest.threshold) > _LARGEST)
    is_blurred = forest.is_blurred & ~np.isnan(forest.threshold)
    if (merged := (forest.left > 0) & (is_blurred | overflows)).any():
        node = int(np.argmax(merged))
        raise ValueError(
            f"XGBoost compares in float32, which merges training values of "
            f"{schema.name(int(forest.feature[node]))!r} across the split at "
            f"{forest.threshold[node]}; shift or scale that column, and train again"
        )
    if np.abs(forest.value).max(initial=0) > _LARGEST:
        raise ValueError("the model's values are too large for XGBoost's float32")


def _with_intercept(forest: Forest, intercept: np.ndarray) -> Forest:
    """In the first round's leaves, it holds whatever the link and beside any `base_margin`."""
    if not len(forest.sizes):
        fields = (np.zeros((len(intercept), *own.shape[1:]), own.dtype) for own in forest)
        forest = Forest(*fields)
        forest = forest._replace(sizes=forest.sizes + 1, row_weight=forest.row_weight + 1)
    value, owners = forest.value.astype(np.float64), forest.owners
    is_first = (owners < len(intercept)) & (forest.left == 0)
    value[is_first, 0] += intercept[owners[is_first]]
    return forest._replace(value=value)


class _Set(NamedTuple):
    """A split on categories."""

    codes: list[int]  # those that go the other way from missing values
    go_right: bool


def _sets(tree: Forest, schema: Schema, vocabularies: dict[int, Vocabulary]) -> dict[int, _Set]:
    """By node, in XGBoost's codes. It has no ordered categories, so their splits are sets too."""
    sets = {}
    is_categorical = tree.is_categorical
    is_coded = (tree.left > 0) & np.isin(tree.feature, list(vocabularies))
    for node in np.flatnonzero(is_categorical | is_coded).tolist():
        feature = int(tree.feature[node])
        if is_categorical[node]:
            codes, side = listed_codes(tree, node)
        else:
            side = int(tree.missing_left[node])
            is_above = np.arange(len(schema.levels[feature])) >= tree.threshold[node]
            codes = np.flatnonzero(is_above == side).tolist()
        if feature in vocabularies:
            theirs = vocabularies[feature].codes
            codes = sorted(their for code in codes for their in theirs.get(code, ()))
        sets[node] = _Set(codes, go_right=bool(side))
    return sets


def _tree(tree: Forest, sets: dict[int, _Set], number: int, n_features: int) -> dict[str, Any]:
    """One tree, in which some children change places.

    XGBoost sends listed categories right. It also sends +inf right of any threshold, so a split
    that parts missing values from all others, +inf among them, must send those others right.
    """
    parts_infinity = np.isnan(tree.threshold) & tree.is_blurred
    swaps = parts_infinity.tolist()
    for node, split in sets.items():
        swaps[node] = not split.go_right
    order, parents, lefts = [0], [_NO_PARENT], tree.left.tolist()
    for place, node in enumerate(order):
        if lefts[node]:
            order += [lefts[node] + swaps[node], lefts[node] + 1 - swaps[node]]
            parents += [place, place]

    is_split, is_categorical = tree.left[order] > 0, np.isin(order, list(sets))
    left = np.where(is_split, 2 * np.cumsum(is_split) - 1, -1)
    thresholds = np.where(np.isnan(tree.threshold), np.inf, tree.threshold).astype(np.float32)
    thresholds[parts_infinity] = -np.inf
    values = tree.value[order, 0].astype(np.float32)
    listed = [sets[node].codes for node in order if node in sets]
    sizes = list(map(len, listed))
    arrays = {
        "left_children": left,
        "right_children": np.where(is_split, left + 1, -1),
        "split_indices": tree.feature[order],
        "split_conditions": np.where(is_split, thresholds[order], values),
        "default_left": ((tree.missing_left ^ parts_infinity)[order] | is_categorical).astype(int),
        "split_type": is_categorical.astype(int),
        "base_weights": values,
        "loss_changes": tree.gain[order],
        # XGBoost and shap weigh branches by this, so their explanations are then the model's.
        "sum_hessian": tree.row_weight[order],
        "categories_nodes": np.flatnonzero(is_categorical),
    }
    shape = {"num_nodes": len(order), "num_feature": n_features, "num_deleted": 0}
    return {name: array.tolist() for name, array in arrays.items()} | {
        "id": number,
        "tree_param": _as_text(shape | {"size_leaf_vector": 1}),
        "parents": parents,
        "categories": [code for codes in listed for code in codes],
        "categories_segments": list(itertools.accumulate(sizes, initial=0))[:-1],
        "categories_sizes": sizes,
    }


def _as_text(block: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in block.items()}


def _trees(contents: Contents, n_rounds: int, by_code: bool, dense: bool) -> dict[str, Any]:
    schema, n_outputs = contents.schema, len(contents.intercept)
    forest = _with_intercept(
        contents.forest_after(n_rounds).with_one_output_per_tree(), contents.intercept
    )
    _check(forest, schema)
    vocabularies = {}
    if not by_code:
        export_inputs.check_readable(schema, forest)
        vocabularies = export_inputs.vocabularies(schema)
    if not dense:
        forest = export_inputs.for_sparse_rows(forest, schema)
    n_trees = len(forest.sizes)
    model = {
        "gbtree_model_param": _as_text({"num_trees": n_trees, "num_parallel_tree": 1}),
        "iteration_indptr": list(range(0, n_trees + 1, n_trees // max(n_rounds, 1))),
        "tree_info": [tree % n_outputs for tree in range(n_trees)],
        "trees": [
            _tree(tree, _sets(tree, schema, vocabularies), number, schema.n_features)
            for number, tree in enumerate(forest.each_tree())
        ],
    }
    if any(vocabulary.categories for vocabulary in vocabularies.values()):
        model["cats"] = export_inputs.encoder(vocabularies, schema.n_features)
    return {"name": "gbtree", "model": model}


def _linear(contents: Contents, n_rounds: int, by_code: bool) -> dict[str, Any]:
    if not by_code:
        export_inputs.check_readable(contents.schema, forest=None)
    weights = contents.weights[:n_rounds].sum(axis=0)
    weights[:, -1] += contents.intercept
    return {
        "name": "gblinear",
        "model": {"boosted_rounds": n_rounds, "weights": weights.T.ravel().tolist()},
    }


def as_xgboost(
    contents: Contents, n_rounds: int, output_margin: bool, by_code: bool, dense: bool = False
) -> Any:
    """The JSON document, as Python objects."""
    schema, n_outputs = contents.schema, len(contents.intercept)
    name, base_score, blocks = _objective(contents, output_margin)
    n_classes = n_outputs if name.startswith("multi:") else 0
    if n_classes:
        blocks = {"softmax_multiclass_param": _as_text({"num_class": n_classes})}
    if contents.n_parallel:
        booster = _trees(contents, n_rounds, by_code, dense)
    else:
        booster = _linear(contents, n_rounds, by_code)
    sizes = {"num_feature": schema.n_features, "num_class": n_classes}
    start = {"base_score": [base_score] * n_outputs, "boost_from_average": 0}
    categorical = schema.categories if by_code else schema.coded
    kinds = ["c" if index in categorical else "float" for index in range(schema.n_features)]
    learner = {
        "attributes": {},
        "feature_names": [] if by_code else export_inputs.feature_names(schema),
        "feature_types": kinds if categorical else [],
        "learner_model_param": _as_text(
            sizes | start | {"num_target": 1 if n_classes else n_outputs}
        ),
        "objective": {"name": name, **blocks},
        "gradient_booster": booster,
    }
    return {"version": [3, 2, 0], "learner": learner}
