"""Each kind of boosting beside the library that is known for it."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks import libraries
from benchmarks.cases import Case, Split, load
from benchmarks.libraries import Predictor
from benchmarks.measure import Figures, warm_seconds


class Variant(NamedTuple):
    peer: str
    ours: dict[str, Any]
    theirs: dict[str, Any] | None = None  # if they differ
    cases: tuple[Case, ...] = (Case("5000x20"), Case("200000x28", rounds=50))


def _best_first(n_leaves: int) -> Variant:
    ours = {"grow_policy": "lossguide", "max_leaves": n_leaves, "max_depth": 0}
    return Variant("lightgbm", ours, {"num_leaves": n_leaves, "max_depth": -1})


_SLOW = (Case("5000x20", rounds=50), Case("200000x28", rounds=10))
_FOREST = {"num_parallel_tree": 50, "subsample": 0.6, "colsample_bynode": 0.4, "learning_rate": 1}
_CONSTRAINTS = {
    "monotone_constraints": None,
    "interaction_constraints": "[[0,1,2],[3,4,5,6,7,8,9,10]]",
}
VARIANTS = {
    "exact": Variant("xgboost", {"tree_method": "exact"}, cases=_SLOW),
    "approx": Variant(
        "xgboost", {"tree_method": "approx"}, {"tree_method": "approx", "max_bin": 33}, _SLOW
    ),
    "31 leaves": _best_first(31),
    "255 leaves": _best_first(255),
    "GOSS": Variant("lightgbm", {"sampling_method": "goss"}, {"data_sample_strategy": "goss"}),
    "gradient-based": Variant("xgboost", {"sampling_method": "gradient_based", "subsample": 0.3}),
    "forest": Variant(
        "xgboost",
        _FOREST,
        cases=(Case("5000x20", rounds=1), Case("200000x28", rounds=1)),
    ),
    "dart": Variant("xgboost", {"booster": "dart", "rate_drop": 0.1}, cases=_SLOW),
    "gblinear": Variant(
        "xgboost",
        {"booster": "gblinear", "learning_rate": 0.5},
        {"booster": "gblinear", "learning_rate": 0.5, "updater": "coord_descent"},
    ),
    "constraints": Variant("xgboost", _CONSTRAINTS),
    "CART": Variant("sklearn", {}, cases=(Case("5000x20"), Case("100000x28"))),
}


def _cart(data: Split, library: str) -> Predictor:
    """A full tree and its pruning path. The test loss is of the tree for a fixed penalty."""
    if library == "jaxboost":
        import jaxboost as jb

        tree = jb.cart(data.X, data.y, criterion="gini", cv=None)
        return lambda X: tree.pruned(1e-3).predict(X)
    from sklearn.tree import DecisionTreeClassifier

    peer = DecisionTreeClassifier(max_depth=30, ccp_alpha=1e-3)
    peer.cost_complexity_pruning_path(data.X, data.y)
    return lambda X: peer.fit(data.X, data.y).predict_proba(X)


def fit(case: Case, choice: list[str]) -> Figures:
    (name, library), data = choice, load(case)
    variant = VARIANTS[name]
    params = dict(variant.ours if library == "jaxboost" else variant.theirs or variant.ours)
    if "monotone_constraints" in params:
        params["monotone_constraints"] = (0, 0, 0, 1, 1, 1, *[0] * (data.X.shape[1] - 6))

    def run() -> Predictor:
        return (
            _cart(data, library)
            if name == "CART"
            else getattr(libraries, library)(case, data, **params)
        )

    predict = run()
    seconds = warm_seconds(run)
    return {
        "fit": seconds,
        "loss": libraries.log_loss(np.asarray(predict(data.X_test)), data.y_test),
    }
