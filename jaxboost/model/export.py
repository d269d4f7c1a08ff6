"""A model in XGBoost's JSON format."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxboost.data.schema import Schema
from jaxboost.model import export_inputs
from jaxboost.model.contents import Contents
from jaxboost.model.describe import listed_codes
from jaxboost.model.export_inputs import JsonObject, Vocabulary
from jaxboost.trees.forest import Forest

_NO_PARENT = 2**31 - 1
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class _XGBoostObjective(NamedTuple):
    """An objective of XGBoost's, which is wanted only for its inverse link."""

    name: str
    base_score: float  # the prediction at a margin of 0
    parameters: JsonObject


_UNWEIGHTED: JsonObject = {"reg_loss_param": {"scale_pos_weight": "1"}}
_POISSON: JsonObject = {"poisson_regression_param": {"max_delta_step": "0.7"}}
_OBJECTIVE_OF_LINK = {
    None: _XGBoostObjective("reg:squarederror", 0.0, _UNWEIGHTED),
    "sigmoid": _XGBoostObjective("binary:logistic", 0.5, _UNWEIGHTED),
    "exp": _XGBoostObjective("count:poisson", 1.0, _POISSON),
    "is_positive": _XGBoostObjective("binary:hinge", 0.0, {}),
    "softmax": _XGBoostObjective("multi:softprob", 0.0, {}),
    "argmax": _XGBoostObjective("multi:softmax", 0.0, {}),
}


def _objective(contents: Contents, output_margin: bool) -> _XGBoostObjective:
    """Return an objective that has the model's inverse link."""
    if output_margin or contents.link is None:
        return _OBJECTIVE_OF_LINK[None]
    link = contents.link.name
    if link is None or link not in _OBJECTIVE_OF_LINK:
        raise ValueError(
            "XGBoost has no objective with this model's inverse link; export the margins with "
            "output_margin=True"
        )
    return _OBJECTIVE_OF_LINK[link]


def _check_fits_float32(forest: Forest, schema: Schema) -> None:
    """Refuse a forest that would predict otherwise in float32, which is all that XGBoost has."""
    # A threshold may be infinite, but not become so.
    overflows = np.isfinite(forest.threshold) & (np.abs(forest.threshold) > _LARGEST_FLOAT32)
    is_ambiguous = forest.is_blurred & ~np.isnan(forest.threshold)
    merges_values = (forest.left > 0) & (is_ambiguous | overflows)
    if merges_values.any():
        node = int(np.argmax(merges_values))
        raise ValueError(
            f"XGBoost compares in float32, which merges training values of "
            f"{schema.name(int(forest.feature[node]))!r} across the split at "
            f"{forest.threshold[node]}; shift or scale that column, and train again"
        )
    if np.abs(forest.value).max(initial=0) > _LARGEST_FLOAT32:
        raise ValueError("the model's values are too large for XGBoost's float32")


def _single_leaves(empty: Forest, n_trees: int) -> Forest:
    """Return trees that are one leaf of value 0 each, in the types of an empty forest."""
    zeros = {
        name: np.zeros((n_trees, *field.shape[1:]), field.dtype)
        for name, field in empty._asdict().items()
    }
    zeros["sizes"] += 1
    zeros["row_weight"] += 1
    return Forest(**zeros)


def _with_intercept(forest: Forest, intercept: Float[np.ndarray, " outputs"]) -> Forest:
    """Add the intercept to the leaves of each output's first tree.

    Unlike XGBoost's `base_score`, it then holds whatever the link, and beside any `base_margin`.
    """
    if not len(forest.sizes):
        forest = _single_leaves(forest, len(intercept))
    value = forest.value.astype(np.float64)
    tree_of_node = forest.owners
    is_first_leaf = (tree_of_node < len(intercept)) & (forest.left == 0)
    value[is_first_leaf, 0] += intercept[tree_of_node[is_first_leaf]]
    return forest._replace(value=value)


class _CategorySplit(NamedTuple):
    """A split on a set of categories."""

    codes: list[int]  # those that go the other way from missing values
    go_right: bool


def _category_splits(
    tree: Forest, schema: Schema, vocabularies: dict[int, Vocabulary]
) -> dict[int, _CategorySplit]:
    """Return a tree's splits on categories by node, in XGBoost's codes.

    XGBoost has no ordered categories, so their thresholds become sets too.
    """
    splits = {}
    is_categorical = tree.is_categorical
    is_coded = (tree.left > 0) & np.isin(tree.feature, list(vocabularies))
    for node in np.flatnonzero(is_categorical | is_coded).tolist():
        feature = int(tree.feature[node])
        if is_categorical[node]:
            codes, side = listed_codes(tree, node)
        else:
            side = int(tree.missing_left[node])
            goes_right = np.arange(len(schema.levels[feature])) >= tree.threshold[node]
            codes = np.flatnonzero(goes_right == side).tolist()
        if feature in vocabularies:
            translations = vocabularies[feature].codes
            codes = sorted(theirs for ours in codes for theirs in translations.get(ours, ()))
        splits[node] = _CategorySplit(codes=codes, go_right=bool(side))
    return splits


def _renumber(tree: Forest, is_swapped: list[bool]) -> tuple[list[int], list[int]]:
    """List a tree's nodes level by level, with the children of some splits swapped.

    Returns the old number of each node in that order, and the new number of its parent.
    """
    lefts = tree.left.tolist()
    order = [0]
    parents = [_NO_PARENT]
    for place, node in enumerate(order):  # which grows as it is read
        if lefts[node]:
            order += [lefts[node] + is_swapped[node], lefts[node] + 1 - is_swapped[node]]
            parents += [place, place]
    return order, parents


def _tree(
    tree: Forest, category_splits: dict[int, _CategorySplit], number: int, n_features: int
) -> JsonObject:
    """Write one tree, in which some children change places.

    XGBoost sends listed categories right. It also sends +inf right of any threshold, so a split
    that parts missing values from all others, +inf among them, must send those others right.
    """
    parts_infinity = np.isnan(tree.threshold) & tree.is_blurred
    is_swapped = parts_infinity.tolist()
    for node, split in category_splits.items():
        is_swapped[node] = not split.go_right
    order, parents = _renumber(tree, is_swapped)

    is_split = tree.left[order] > 0
    is_categorical = np.isin(order, list(category_splits))
    left = np.where(is_split, 2 * np.cumsum(is_split) - 1, -1)
    missing_left = (tree.missing_left ^ parts_infinity)[order] | is_categorical
    thresholds = np.where(np.isnan(tree.threshold), np.inf, tree.threshold).astype(np.float32)
    thresholds[parts_infinity] = -np.inf
    values = tree.value[order, 0].astype(np.float32)
    code_lists = [category_splits[node].codes for node in order if node in category_splits]
    list_sizes = [len(codes) for codes in code_lists]
    shape = {
        "num_nodes": len(order),
        "num_feature": n_features,
        "num_deleted": 0,
        "size_leaf_vector": 1,
    }
    return {
        "left_children": left.tolist(),
        "right_children": np.where(is_split, left + 1, -1).tolist(),
        "split_indices": tree.feature[order].tolist(),
        "split_conditions": np.where(is_split, thresholds[order], values).tolist(),
        "default_left": missing_left.astype(int).tolist(),
        "split_type": is_categorical.astype(int).tolist(),
        "base_weights": values.tolist(),
        "loss_changes": tree.gain[order].tolist(),
        # XGBoost and shap weigh branches by this, so their explanations are then the model's.
        "sum_hessian": tree.row_weight[order].tolist(),
        "categories_nodes": np.flatnonzero(is_categorical).tolist(),
        "id": number,
        "tree_param": _as_text(shape),
        "parents": parents,
        "categories": [code for codes in code_lists for code in codes],
        "categories_segments": list(itertools.accumulate(list_sizes, initial=0))[:-1],
        "categories_sizes": list_sizes,
    }


def _as_text(parameters: Mapping[str, object]) -> dict[str, str]:
    """Write parameters as XGBoost does, with every value a string."""
    return {name: str(value) for name, value in parameters.items()}


def _tree_booster(contents: Contents, n_rounds: int, by_code: bool, dense: bool) -> JsonObject:
    """Write the first rounds as a "gbtree"."""
    schema = contents.schema
    forest = contents.forest_after(n_rounds).with_one_output_per_tree()
    forest = _with_intercept(forest, contents.intercept)
    _check_fits_float32(forest, schema)
    vocabularies = {}
    if not by_code:
        export_inputs.check_readable(schema, forest)
        vocabularies = export_inputs.vocabularies(schema)
    if not dense:
        forest = export_inputs.for_sparse_rows(forest, schema)
    n_trees = len(forest.sizes)
    model: JsonObject = {
        "gbtree_model_param": _as_text({"num_trees": n_trees, "num_parallel_tree": 1}),
        "iteration_indptr": list(range(0, n_trees + 1, n_trees // max(n_rounds, 1))),
        "tree_info": [tree % contents.n_outputs for tree in range(n_trees)],
        "trees": [
            _tree(tree, _category_splits(tree, schema, vocabularies), number, schema.n_features)
            for number, tree in enumerate(forest.each_tree())
        ],
    }
    if any(vocabulary.categories for vocabulary in vocabularies.values()):
        model["cats"] = export_inputs.encoder(vocabularies, schema.n_features)
    return {"name": "gbtree", "model": model}


def _linear_booster(contents: Contents, n_rounds: int, by_code: bool) -> JsonObject:
    """Write the first rounds as a "gblinear", with the intercept in its bias."""
    if not by_code:
        export_inputs.check_readable(contents.schema, forest=None)
    coefficients = contents.coefficients(0, n_rounds)
    coefficients[:, -1] += contents.intercept
    return {
        "name": "gblinear",
        "model": {"boosted_rounds": n_rounds, "weights": coefficients.T.ravel().tolist()},
    }


def as_xgboost(
    contents: Contents, n_rounds: int, output_margin: bool, by_code: bool, dense: bool = False
) -> JsonObject:
    """Return the JSON document, as Python objects. `Model.to_xgboost` explains the options."""
    schema = contents.schema
    objective = _objective(contents, output_margin)
    n_classes = contents.n_outputs if objective.name.startswith("multi:") else 0
    if n_classes:
        multiclass = _as_text({"num_class": n_classes})
        objective = objective._replace(parameters={"softmax_multiclass_param": multiclass})
    if contents.is_linear:
        booster = _linear_booster(contents, n_rounds, by_code)
    else:
        booster = _tree_booster(contents, n_rounds, by_code, dense)
    model_parameters = {
        "num_feature": schema.n_features,
        "num_class": n_classes,
        "base_score": [objective.base_score] * contents.n_outputs,
        "boost_from_average": 0,
        "num_target": 1 if n_classes else contents.n_outputs,
    }
    categorical = schema.categories if by_code else schema.coded
    kinds = ["c" if index in categorical else "float" for index in range(schema.n_features)]
    learner = {
        "attributes": {},
        "feature_names": [] if by_code else export_inputs.feature_names(schema),
        "feature_types": kinds if categorical else [],
        "learner_model_param": _as_text(model_parameters),
        "objective": {"name": objective.name, **objective.parameters},
        "gradient_booster": booster,
    }
    return {"version": [3, 2, 0], "learner": learner}
