"""Which parameters belong to which variant of boosting, and which variants exclude each other."""

from collections.abc import Mapping
from typing import Any

_DART = ("rate_drop", "skip_drop", "one_drop", "normalize_type")
_FOR_LINEAR = (
    *(
        "booster",
        "n_estimators",
        "learning_rate",
        "reg_lambda",
        "reg_alpha",
        "base_score",
        "update",
    ),
    *("safeguard", "hessian_floor", "scale_pos_weight", "early_stopping_rounds"),
    *("early_stopping_metric", "random_state"),
)
# These have an effect only where another parameter has one of some values.
_NEEDS = {
    **dict.fromkeys(_DART, ("booster", ("dart",))),
    **dict.fromkeys(("proposal", "sketch_eps"), ("tree_method", ("approx",))),
    **dict.fromkeys(("top_rate", "other_rate"), ("sampling_method", ("goss",))),
    **dict.fromkeys(("safeguard", "hessian_floor"), ("update", ("newton", "hybrid"))),
    "subsample": ("sampling_method", ("uniform", "bootstrap", "gradient_based")),
    "max_bin": ("tree_method", ("hist", "approx")),
}


def variant_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that depend on the kind of boosting that was asked for."""
    if given.get("booster") == "gblinear":
        return {"reg_lambda": 0.0, "learning_rate": 0.5}
    if given.get("grow_policy") != "lossguide":
        return {}
    if "max_leaves" not in given and "max_depth" not in given:
        return {"max_leaves": 31, "max_depth": 0}
    return {"max_depth": 0} if given.get("max_leaves") else {}


def refuse_nonsense(params: Any, given: Mapping[str, Any]) -> None:
    """`given` holds what the user set, and `params` that with the defaults."""

    def refuse(name: str, is_ignored: bool, reason: str) -> None:
        if is_ignored and name in given:
            raise ValueError(f"{name} has no effect {reason}")

    for name, (other, values) in _NEEDS.items():
        value, wanted = getattr(params, other), " or ".join(map(repr, values))
        refuse(name, value not in values, f"with {other}={value!r}; it is for {wanted}")
    for name in (*vars(params), "max_bin") if params.booster == "gblinear" else ():
        refuse(name, name not in _FOR_LINEAR, "with booster='gblinear'")
    no_floor = params.safeguard == "none" or callable(params.safeguard)
    refuse("hessian_floor", no_floor, f"with safeguard={params.safeguard!r}")
    refuse("curvature", params.update == "gradient", "with update='gradient'")
    refuse(
        "early_stopping_metric",
        params.early_stopping_rounds is None,
        "without early_stopping_rounds",
    )
    is_replaced = params.min_equivalent_samples is not None
    refuse("min_child_weight", is_replaced, "with min_equivalent_samples, which replaces it")
    has_sampler, has_solver = params.row_sampler is not None, params.leaf_solver is not None
    refuse("sampling_method", has_sampler, "with a row_sampler of your own")
    is_unread = has_sampler and not params.names_taken(["subsample"])
    refuse("subsample", is_unread, "unless row_sampler takes it as a keyword")
    is_bypassed = has_solver and params.split_criterion is not None
    refuse("reg_alpha", is_bypassed, "with a split_criterion and a leaf_solver of your own")
    refuse("max_delta_step", has_solver, "on a leaf_solver of your own")
    if params.booster == "dart" and params.momentum != 0:
        raise ValueError(
            "momentum cannot be used with booster='dart', which takes back earlier moves"
        )
    if params.booster == "gblinear" and params.update == "natural":
        raise ValueError("update='natural' needs a line search, which booster='gblinear' lacks")
    if params.max_depth == 0 and params.max_leaves is None:
        raise ValueError("max_depth=0, for no limit, needs max_leaves")
    if params.top_rate + params.other_rate > 1:
        raise ValueError("top_rate and other_rate must add up to at most 1")
