"""Training parameters: their names, defaults and ranges."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Float32, UInt32

from jaxboost.objectives.names import suggestion
from jaxboost.objectives.safeguards import SAFEGUARDS
from jaxboost.trees.grow import MAX_DEPTH

_CHOICES: dict[str, Collection[str]] = {
    "update": ("auto", "newton", "hybrid", "gradient", "natural"),
    "safeguard": SAFEGUARDS,
    "line_search": ("tree", "leaf"),
    "multi_strategy": ("one_output_per_tree", "multi_output_tree"),
}

# XGBoost's native interface has other names for these.
_RENAMED = {
    "eta": "learning_rate",
    "lambda": "reg_lambda",
    "alpha": "reg_alpha",
    "min_split_loss": "gamma",
    "num_boost_round": "n_estimators",
    "num_class": "n_outputs",
    "seed": "random_state",
    "evals": "eval_set",
    "eval_metric": "metrics",
    "weight": "sample_weight",
    "xgb_model": "init_model",
}


def _number(
    default: Any, low: float, high: float = math.inf, *, above: bool = False, whole: bool = False
) -> Any:
    return dataclasses.field(default=default, metadata={"range": (low, high, above, whole)})


@dataclasses.dataclass(frozen=True)
class Params:
    """The parameters of `train`, which `docs/training.md` explains."""

    n_estimators: int = _number(100, 0, 2**31 - 1, whole=True)
    learning_rate: float = _number(0.1, 0, above=True)
    max_depth: int = _number(6, 1, MAX_DEPTH, whole=True)
    reg_lambda: float = _number(1.0, 0)
    reg_alpha: float = _number(0.0, 0)
    gamma: float = _number(0.0, 0)
    min_child_weight: float = _number(1.0, 0)
    min_child_samples: int = _number(0, 0, whole=True)
    max_delta_step: float = _number(0.0, 0)
    subsample: float = _number(1.0, 0, 1, above=True)
    colsample_bytree: float = _number(1.0, 0, 1, above=True)
    colsample_bylevel: float = _number(1.0, 0, 1, above=True)
    colsample_bynode: float = _number(1.0, 0, 1, above=True)
    scale_pos_weight: float = _number(1.0, 0, above=True)
    random_state: int = _number(0, 0, 2**32 - 1, whole=True)
    base_score: Any = None
    update: str = "auto"
    safeguard: str | Callable[..., Any] = "clip"
    line_search: str | None = None
    multi_strategy: str | None = None
    hessian_floor: float = _number(1e-6, 0)
    early_stopping_rounds: int | None = _number(None, 1, whole=True)
    early_stopping_metric: Any = None


class Settings(NamedTuple):
    """The parameters that are traced, so that changing them never recompiles."""

    learning_rate: Float[Array, ""]
    reg_lambda: Float[Array, ""]
    reg_alpha: Float[Array, ""]
    gamma: Float[Array, ""]
    min_child_weight: Float[Array, ""]
    min_child_samples: Float[Array, ""]
    max_delta_step: Float[Array, ""]
    hessian_floor: Float[Array, ""]
    subsample: Float[Array, ""]
    colsample: Float32[Array, " 3"]  # by tree, level and node
    random_state: UInt32[Array, ""]


def settings_of(params: Params, dtype: np.dtype) -> Settings:
    colsample = [params.colsample_bytree, params.colsample_bylevel, params.colsample_bynode]
    values: list[Any] = [np.asarray(getattr(params, name), dtype) for name in Settings._fields[:-2]]
    values += [np.array(colsample, np.float32), np.uint32(params.random_state)]
    return Settings(*values)


def _check_range(name: str, value: Any, low: float, high: float, above: bool, whole: bool) -> None:
    value = value.item() if getattr(value, "shape", None) == () else value
    kind = "an integer" if whole else "a number"
    if isinstance(value, bool) or not isinstance(
        value, numbers.Integral if whole else numbers.Real
    ):
        raise TypeError(f"{name} must be {kind}, not {value!r}")
    number = float(value)
    if not (
        math.isfinite(number) and (number > low if above else number >= low) and number <= high
    ):
        bounds = f"{'above' if above else 'at least'} {low}" + (
            f" and at most {high}" if high < math.inf else ""
        )
        raise ValueError(f"{name} must be {kind} {bounds}, not {value!r}")


def _refuse_ignored(params: Params, given: Collection[str]) -> None:
    def refuse(name: str, ignored: bool, reason: str) -> None:
        if ignored and name in given:
            raise ValueError(f"{name} has no effect {reason}")

    unguarded = params.update not in ("newton", "hybrid")
    for name in ("safeguard", "hessian_floor"):
        refuse(name, unguarded, f"with update={params.update!r}; it is for 'newton' and 'hybrid'")
    no_floor = params.safeguard == "none" or callable(params.safeguard)
    refuse("hessian_floor", no_floor, f"with safeguard={params.safeguard!r}")
    refuse("curvature", params.update == "gradient", "with update='gradient'")
    refuse(
        "early_stopping_metric",
        params.early_stopping_rounds is None,
        "without early_stopping_rounds",
    )


def parse_params(given: Mapping[str, Any], others: Collection[str]) -> Params:
    """Validate keyword arguments, of which the caller handles `others`. None means the default."""
    fields = {field.name: field for field in dataclasses.fields(Params)}
    for name in given:
        if name not in fields and name not in others:
            hint = suggestion(_RENAMED.get(name, name), [*fields, *others])
            raise TypeError(f"unknown parameter {name!r}; {hint}")
    given = {name: value for name, value in given.items() if value is not None}
    own = {name: value for name, value in given.items() if name in fields}
    for name, value in own.items():
        if "range" in fields[name].metadata:
            _check_range(name, value, *fields[name].metadata["range"])
        elif (
            name in _CHOICES
            and value not in _CHOICES[name]
            and not (name == "safeguard" and callable(value))
        ):
            raise ValueError(f"unknown {name} {value!r}; {suggestion(str(value), _CHOICES[name])}")
    params = Params(**own)
    _refuse_ignored(params, given)
    return params
