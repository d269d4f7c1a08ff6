"""A model in XGBoost's JSON format."""

import itertools
from typing import Any

import numpy as np

from jaxboost.data.schema import Category, Schema
from jaxboost.model.contents import Contents
from jaxboost.model.describe import listed_codes
from jaxboost.trees.forest import Forest

_NO_PARENT = 2**31 - 1
_INT64 = 15  # in XGBoost's table of types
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
    # XGBoost refuses infinite features, so a threshold may be infinite, but not become so.
    overflows = np.isfinite(forest.threshold) & (np.abs(forest.threshold) > _LARGEST)
    if (merged := (forest.left > 0) & (forest.is_blurred | overflows)).any():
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
        forest = forest._replace(sizes=forest.sizes + 1, cover=forest.cover + 1)
    value, owners = forest.value.astype(np.float64), forest.owners
    is_first = (owners < len(intercept)) & (forest.left == 0)
    value[is_first, 0] += intercept[owners[is_first]]
    return forest._replace(value=value)


def _tree(tree: Forest, number: int, n_features: int) -> dict[str, Any]:
    """XGBoost sends unlisted categories left, so some children change places."""
    listed = {own: listed_codes(tree, own) for own in np.flatnonzero(tree.is_categorical).tolist()}
    order, parents, lefts = [0], [_NO_PARENT], tree.left.tolist()
    for place, node in enumerate(order):
        if lefts[node]:
            swaps = node in listed and listed[node][1] == 0
            order += [lefts[node] + swaps, lefts[node] + 1 - swaps]
            parents += [place, place]
    own = Forest(tree.sizes, *(field[order] for field in tree[1:]))
    is_split, is_categorical = own.left > 0, own.is_categorical
    left = np.where(is_split, 2 * np.cumsum(is_split) - 1, -1)
    thresholds = np.nan_to_num(own.threshold.astype(np.float32), nan=_LARGEST)
    values = own.value[:, 0].astype(np.float32)
    sets = [listed[order[place]][0] for place in np.flatnonzero(is_categorical)]
    sizes = list(map(len, sets))
    arrays = {
        "left_children": left,
        "right_children": np.where(is_split, left + 1, -1),
        "split_indices": own.feature,
        "split_conditions": np.where(is_split, thresholds, values),
        "default_left": (own.missing_left | is_categorical).astype(int),
        "split_type": is_categorical.astype(int),
        "base_weights": values,
        "loss_changes": own.gain,
        "sum_hessian": own.cover,
        "categories_nodes": np.flatnonzero(is_categorical),
    }
    shape = {"num_nodes": len(order), "num_feature": n_features, "num_deleted": 0}
    return {name: array.tolist() for name, array in arrays.items()} | {
        "id": number,
        "tree_param": _as_text(shape | {"size_leaf_vector": 1}),
        "parents": parents,
        "categories": [code for codes in sets for code in codes],
        "categories_segments": list(itertools.accumulate(sizes, initial=0))[:-1],
        "categories_sizes": sizes,
    }


def _as_text(block: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in block.items()}


def _vocabulary(name: str, categories: tuple[Category, ...]) -> dict[str, Any]:
    if categories and all(isinstance(own, int) for own in categories):
        return {"type": _INT64, "values": list(categories)}
    texts = [own for own in categories if isinstance(own, str) and own.isascii()]
    if len(texts) < len(categories):
        raise ValueError(
            f"XGBoost can match only whole numbers and ASCII text, which {name!r} does not hold; "
            "export with by_code=True, and give XGBoost model.encode(X)"
        )
    ends = list(itertools.accumulate(map(len, texts), initial=0))
    return {"offsets": ends if texts else [], "values": list("".join(texts).encode())}


def _encoder(schema: Schema) -> dict[str, Any]:
    """With this, XGBoost matches a frame's categories by value."""
    columns: list[Any] = [schema.categories.get(index, ()) for index in range(schema.n_features)]
    return {
        "enc": [_vocabulary(schema.name(index), own) for index, own in enumerate(columns)],
        "feature_segments": list(itertools.accumulate(map(len, columns), initial=0)),
        "sorted_idx": [
            at for own in columns for at in sorted(range(len(own)), key=own.__getitem__)
        ],
    }


def _trees(contents: Contents, n_rounds: int, by_code: bool) -> dict[str, Any]:
    schema, n_outputs = contents.schema, len(contents.intercept)
    forest = _with_intercept(
        contents.forest_after(n_rounds).with_one_output_per_tree(), contents.intercept
    )
    _check(forest, schema)
    n_trees = len(forest.sizes)
    model = {
        "gbtree_model_param": _as_text({"num_trees": n_trees, "num_parallel_tree": 1}),
        "iteration_indptr": list(range(0, n_trees + 1, n_trees // max(n_rounds, 1))),
        "tree_info": [tree % n_outputs for tree in range(n_trees)],
        "trees": [_tree(own, at, schema.n_features) for at, own in enumerate(forest.each_tree())],
    }
    if schema.categories and not by_code:
        model["cats"] = _encoder(schema)
    return {"name": "gbtree", "model": model}


def _linear(contents: Contents, n_rounds: int) -> dict[str, Any]:
    weights = contents.weights[:n_rounds].sum(axis=0)
    weights[:, -1] += contents.intercept
    return {
        "name": "gblinear",
        "model": {"boosted_rounds": n_rounds, "weights": weights.T.ravel().tolist()},
    }


def as_xgboost(contents: Contents, n_rounds: int, output_margin: bool, by_code: bool) -> Any:
    """The JSON document, as Python objects."""
    schema, n_outputs = contents.schema, len(contents.intercept)
    name, base_score, blocks = _objective(contents, output_margin)
    n_classes = n_outputs if name.startswith("multi:") else 0
    if n_classes:
        blocks = {"softmax_multiclass_param": _as_text({"num_class": n_classes})}
    booster = (
        _trees(contents, n_rounds, by_code) if contents.n_parallel else _linear(contents, n_rounds)
    )
    sizes = {"num_feature": schema.n_features, "num_class": n_classes}
    start = {"base_score": [base_score] * n_outputs, "boost_from_average": 0}
    kinds = ["c" if index in schema.categories else "float" for index in range(schema.n_features)]
    learner = {
        "attributes": {},
        "feature_names": [] if by_code else list(schema.names or ()),
        "feature_types": kinds if schema.categories else [],
        "learner_model_param": _as_text(
            sizes | start | {"num_target": 1 if n_classes else n_outputs}
        ),
        "objective": {"name": name, **blocks},
        "gradient_booster": booster,
    }
    return {"version": [3, 2, 0], "learner": learner}
