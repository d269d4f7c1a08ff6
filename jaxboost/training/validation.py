"""Checking keyword arguments against the table of parameters, and against each other."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

from jaxboost.objectives.names import suggestion
from jaxboost.training.params import SPECS, Params, Spec
from jaxboost.trees.structure import MAX_DEPTH

# XGBoost's native interface has other names for these.
_RENAMED = {
    "eta": "learning_rate",
    "lambda": "reg_lambda",
    "alpha": "reg_alpha",
    "min_split_loss": "gamma",
    "num_boost_round": "n_estimators",
    "num_leaves": "max_leaves",
    "num_class": "n_outputs",
    "seed": "random_state",
    "evals": "eval_set",
    "eval_metric": "metrics",
    "weight": "sample_weight",
    "xgb_model": "init_model",
    "nthread": "n_jobs",
    "verbose_eval": "verbose",
}
# XGBoost's scripts pass these. Categories are always on, and there are no messages to choose from.
_WITHOUT_EFFECT = {"enable_categorical": (False, True), "verbosity": (0, 1, 2, 3)}


def parse_params(keywords: Mapping[str, Any], others: Collection[str]) -> Params:
    """Validate keyword arguments, of which the caller handles `others`. None means the default."""
    all_names = [*SPECS, *others, *_WITHOUT_EFFECT]
    for name in keywords:
        if name not in all_names:
            hint = suggestion(_RENAMED.get(name, name), all_names)
            raise TypeError(f"unknown parameter {name!r}; {hint}")
    chosen = {name: value for name, value in keywords.items() if value is not None}
    for name, choices in _WITHOUT_EFFECT.items():
        if name in chosen and chosen[name] not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {chosen[name]!r}")
    defaults = _defaults_of_variant(chosen)
    chosen = {name: value for name, value in chosen.items() if not _asks_for_default(name, value)}
    values = {name: value for name, value in chosen.items() if name in SPECS}
    for name, value in values.items():
        check_value(name, value)
    params = Params(**defaults | values)
    for name, reason in without_effect(params).items():
        if name in chosen:
            raise ValueError(f"{name} has no effect {reason}")
    _refuse_conflicts(params)
    return dataclasses.replace(params, max_depth=params.max_depth or MAX_DEPTH)


def check_value(name: str, value: Any) -> None:
    """Raise an error unless the table allows this value of a parameter."""
    spec = SPECS[name]
    is_number = spec.at_least is not None or spec.above is not None
    if isinstance(value, type) and spec.takes and name not in ("learner", "combiner"):
        raise TypeError(f"{name} is a class; pass an instance, such as {value.__name__}()")
    if isinstance(value, spec.takes):
        return
    if is_number and spec.choices and isinstance(value, str):
        if value not in spec.choices:
            choices = " or ".join(map(repr, spec.choices))
            raise ValueError(f"{name} must be a number or {choices}, not {value!r}")
    elif is_number:
        _check_range(name, value, spec)
    elif name == "update" and not isinstance(value, str):
        raise TypeError(
            "update must be a name, a function, or an object with the methods init, approximate "
            f"and choose_step, not {value!r}"
        )
    elif spec.choices and value not in spec.choices:
        hint = suggestion(str(value), list(map(str, spec.choices)))
        raise ValueError(f"unknown {name} {value!r}; {hint}")
    elif spec.takes and not spec.choices:
        raise TypeError(f"{name} must be a function, not {value!r}")


def _check_range(name: str, value: Any, spec: Spec) -> None:
    value = value.item() if getattr(value, "shape", None) == () else value
    kind = "an integer" if spec.is_whole else "a number"
    wanted_type = numbers.Integral if spec.is_whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, wanted_type):
        raise TypeError(f"{name} must be {kind}, not {value!r}")
    number = float(value)
    if spec.above is not None:
        is_large_enough = number > spec.above
        bounds = f"above {spec.above}"
    else:
        is_large_enough = number >= (spec.at_least or 0)
        bounds = f"at least {spec.at_least}"
    if spec.at_most < math.inf:
        bounds += f" and at most {spec.at_most}"
    if not (math.isfinite(number) and is_large_enough and number <= spec.at_most):
        raise ValueError(f"{name} must be {kind} {bounds}, not {value!r}")


def _asks_for_default(name: str, value: Any) -> bool:
    """Tell whether a value is XGBoost's way of leaving a parameter out."""
    if name == "max_leaves":
        return isinstance(value, numbers.Integral) and value == 0
    return name == "tree_method" and value == "auto"


def _defaults_of_variant(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Find the defaults that depend on the kind of boosting that was asked for."""
    if chosen.get("booster") == "gblinear":
        return {"reg_lambda": 0.0, "learning_rate": 0.5}
    if chosen.get("grow_policy") != "lossguide":
        return {}
    if "max_leaves" not in chosen and "max_depth" not in chosen:
        return {"max_leaves": 31, "max_depth": 0}
    return {"max_depth": 0} if chosen.get("max_leaves") else {}


def without_effect(params: Params) -> dict[str, str]:
    """Find the arguments that these parameters would leave unread, each with the reason."""
    reasons: dict[str, str] = {}

    def note(name: str, is_unread: bool, reason: str) -> None:
        if is_unread:
            reasons.setdefault(name, reason)

    needs = {name: spec.needs for name, spec in SPECS.items() if spec.needs}
    needs["max_bin"] = ("tree_method", ("hist", "approx"))
    for name, (other, values) in needs.items():
        value = getattr(params, other)
        wanted = " or ".join(map(repr, values))
        note(name, value not in values, f"with {other}={value!r}; it is for {wanted}")
    for name in (*SPECS, "max_bin"):
        is_for_linear = name in SPECS and SPECS[name].is_for_linear
        note(name, params.booster == "gblinear" and not is_for_linear, "with booster='gblinear'")

    has_no_floor = params.safeguard == "none" or callable(params.safeguard)
    note("hessian_floor", has_no_floor, f"with safeguard={params.safeguard!r}")
    note("curvature", params.update == "gradient", "with update='gradient'")
    note("line_search", "update" in params.user_objects, "on an update rule of your own")
    never_stops = params.early_stopping_rounds is None
    note("early_stopping_metric", never_stops, "without early_stopping_rounds")
    is_replaced = params.min_equivalent_samples is not None
    note("min_child_weight", is_replaced, "with min_equivalent_samples, which replaces it")

    has_sampler = params.row_sampler is not None
    note("sampling_method", has_sampler, "with a row_sampler of your own")
    ignores_rate = has_sampler and not params.names_taken(["subsample"])
    note("subsample", ignores_rate, "unless row_sampler takes it as a keyword")
    has_solver = params.leaf_solver is not None
    is_bypassed = has_solver and params.split_criterion is not None
    note("reg_alpha", is_bypassed, "with a split_criterion and a leaf_solver of your own")
    note("max_delta_step", has_solver, "on a leaf_solver of your own")
    return reasons


def _refuse_conflicts(params: Params) -> None:
    if params.booster == "dart" and params.momentum != 0:
        raise ValueError(
            "momentum cannot be used with booster='dart', which takes back earlier moves"
        )
    if params.booster == "gblinear" and params.update == "natural":
        raise ValueError("update='natural' needs a line search, which booster='gblinear' lacks")
    if params.booster == "gblinear" and params.user_objects:
        raise ValueError("an update rule of your own needs trees, which booster='gblinear' lacks")
    if params.max_depth == 0 and params.max_leaves is None:
        raise ValueError("max_depth=0, for no limit, needs max_leaves")
    if params.top_rate + params.other_rate > 1:
        raise ValueError("top_rate and other_rate must add up to at most 1")
