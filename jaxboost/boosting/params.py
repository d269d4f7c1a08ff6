"""Training parameters: their names, defaults and ranges."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32, UInt32

from jaxboost.boosting.variants import refuse_nonsense, variant_defaults
from jaxboost.objectives.names import suggestion
from jaxboost.objectives.objective import keywords_taken
from jaxboost.objectives.safeguards import SAFEGUARDS
from jaxboost.trees.structure import MAX_DEPTH

_CHOICES: dict[str, Collection[Any]] = {
    "update": ("auto", "newton", "hybrid", "gradient", "natural"),
    "safeguard": SAFEGUARDS,
    "line_search": ("tree", "leaf"),
    "multi_strategy": ("one_output_per_tree", "multi_output_tree"),
    "tree_method": ("auto", "hist", "approx", "exact"),
    "proposal": ("tree", "node"),
    "grow_policy": ("depthwise", "lossguide"),
    "sampling_method": ("uniform", "bootstrap", "goss", "gradient_based"),
    "booster": ("gbtree", "dart", "gblinear"),
    "normalize_type": ("tree", "forest"),
    "one_drop": (False, True),
}
_PARTS = ("row_sampler", "split_criterion", "leaf_solver")
_MAY_BE_FUNCTIONS = ("learning_rate", "momentum", "update", "safeguard", *_PARTS)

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


def _number(
    default: Any, low: float, high: float = math.inf, *, above: bool = False, whole: bool = False
) -> Any:
    return dataclasses.field(default=default, metadata={"range": (low, high, above, whole)})


@dataclasses.dataclass(frozen=True)
class Params:
    """The parameters of `train`, which `docs/training.md` explains."""

    n_estimators: int = _number(100, 0, 2**31 - 1, whole=True)
    learning_rate: float | Callable[..., Any] = _number(0.1, 0, above=True)
    momentum: float | str | Callable[..., Any] = _number(0.0, 0, 1)
    max_depth: int = _number(6, 0, MAX_DEPTH, whole=True)
    reg_lambda: float = _number(1.0, 0)
    reg_alpha: float = _number(0.0, 0)
    gamma: float = _number(0.0, 0)
    min_child_weight: float = _number(1.0, 0)
    min_child_samples: int = _number(0, 0, whole=True)
    min_equivalent_samples: float | None = _number(None, 0)
    max_delta_step: float = _number(0.0, 0)
    subsample: float = _number(1.0, 0, 1, above=True)
    colsample_bytree: float = _number(1.0, 0, 1, above=True)
    colsample_bylevel: float = _number(1.0, 0, 1, above=True)
    colsample_bynode: float = _number(1.0, 0, 1, above=True)
    scale_pos_weight: float = _number(1.0, 0, above=True)
    random_state: int = _number(0, 0, 2**32 - 1, whole=True)
    base_score: Any = None
    update: str | Callable[..., Any] = "auto"
    safeguard: str | Callable[..., Any] = "clip"
    line_search: str | None = None
    multi_strategy: str | None = None
    row_sampler: Callable[..., Any] | None = None
    split_criterion: Callable[..., Any] | None = None
    leaf_solver: Callable[..., Any] | None = None
    hessian_floor: float = _number(1e-6, 0)
    tree_method: str = "hist"
    proposal: str = "tree"
    sketch_eps: float = _number(0.03, 0, 1, above=True)
    grow_policy: str = "depthwise"
    max_leaves: int | None = _number(None, 2, 1 << 20, whole=True)
    sampling_method: str = "uniform"
    top_rate: float = _number(0.2, 0, 1)
    other_rate: float = _number(0.1, 0, 1, above=True)
    num_parallel_tree: int = _number(1, 1, 1 << 16, whole=True)
    booster: str = "gbtree"
    rate_drop: float = _number(0.1, 0, 1)
    skip_drop: float = _number(0.0, 0, 1)
    one_drop: bool = False
    normalize_type: str = "tree"
    monotone_constraints: Any = None
    interaction_constraints: Any = None
    early_stopping_rounds: int | None = _number(None, 1, whole=True)
    early_stopping_metric: Any = None

    def names_taken(self, offered: Collection[str]) -> set[str]:
        """Those of the offered keywords that one of the user's own parts takes."""
        parts = [(self.update, 2), (self.row_sampler, 3), (self.leaf_solver, 1)]
        return {name for part, count in parts for name in keywords_taken(part, offered, count)}


class Settings(NamedTuple):
    """The parameters that are traced, so that changing them never recompiles."""

    learning_rate: Float[Array, "*rounds"]
    momentum: Float[Array, "*rounds"]
    first_round: Int32[Array, ""]  # the one that those two start at; their last entries stay on
    max_depth: Int32[Array, ""]
    random_state: UInt32[Array, ""]
    colsample: Float32[Array, " 3"]  # by tree, level and node
    reg_lambda: Float[Array, ""]
    reg_alpha: Float[Array, ""]
    gamma: Float[Array, ""]
    min_child_weight: Float[Array, ""]
    min_child_samples: Float[Array, ""]
    min_equivalent_samples: Float[Array, ""]
    max_delta_step: Float[Array, ""]
    hessian_floor: Float[Array, ""]
    subsample: Float[Array, ""]
    sketch_eps: Float[Array, ""]
    top_rate: Float[Array, ""]
    other_rate: Float[Array, ""]
    rate_drop: Float[Array, ""]
    skip_drop: Float[Array, ""]
    one_drop: Float[Array, ""]

    def at(self, round_: Int32[Array, ""]) -> "Settings":
        """With the rate and momentum of one round."""
        rate, momentum = (
            jnp.atleast_1d(own).at[round_ - self.first_round].get(mode="clip") for own in self[:2]
        )
        return self._replace(learning_rate=rate, momentum=momentum)


COLSAMPLE = ("colsample_bytree", "colsample_bylevel", "colsample_bynode")
PLAIN_SETTINGS = Settings._fields[6:]


def _by_round(name: str, given: Any, rounds: range, limit: float) -> Float[np.ndarray, " rounds"]:
    if not callable(given) or not rounds:
        numbers = np.arange(rounds.start, rounds.stop)
        is_constant = not isinstance(given, str) and not callable(given)
        return np.full(len(rounds), given) if is_constant else numbers / (numbers + 3)
    try:
        values = np.asarray(jax.vmap(given)(jnp.arange(rounds.start, rounds.stop)))
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise TypeError(f"the schedule for {name} must be written with jax.numpy") from error
    if values.ndim > 1:
        raise ValueError(f"the schedule for {name} must give one number a round")
    if (bad := ~((values >= 0) & (values <= limit))).any():
        raise ValueError(f"{name} is {values[bad][0]} in round {rounds[np.argmax(bad)]}")
    return values


def settings_of(params: Params, dtype: np.dtype, rounds: range, room: int) -> Settings:
    """The settings for some rounds, in NumPy arrays that have room for so many."""
    limits = {"learning_rate": float(np.finfo(np.float32).max), "momentum": 1.0}
    paces = np.zeros((2, room), dtype)
    for pace, (name, limit) in zip(paces, limits.items(), strict=True):
        pace[: len(rounds)] = _by_round(name, getattr(params, name), rounds, limit)
    return Settings._make(
        [
            *paces,
            np.int32(rounds.start),
            np.int32(params.max_depth),
            np.uint32(params.random_state),
            np.array([getattr(params, name) for name in COLSAMPLE], np.float32),
            *(np.asarray(getattr(params, name) or 0, dtype) for name in PLAIN_SETTINGS),
        ]
    )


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


_FIELDS = {field.name: field for field in dataclasses.fields(Params)}


def check_value(name: str, value: Any) -> None:
    if callable(value) and name in _MAY_BE_FUNCTIONS:
        return
    if name in _PARTS:
        raise TypeError(f"{name} must be a function, not {value!r}")
    if name == "momentum" and isinstance(value, str):
        if value != "nesterov":
            raise ValueError(f"momentum must be a number or 'nesterov', not {value!r}")
    elif "range" in _FIELDS[name].metadata:
        _check_range(name, value, *_FIELDS[name].metadata["range"])
    elif name in _CHOICES and value not in _CHOICES[name]:
        hint = suggestion(str(value), list(map(str, _CHOICES[name])))
        raise ValueError(f"unknown {name} {value!r}; {hint}")


def _asks_for_default(name: str, value: Any) -> bool:
    """Whether a value is XGBoost's way of leaving a parameter out."""
    if name == "max_leaves":
        return isinstance(value, numbers.Integral) and value == 0
    return name == "tree_method" and value == "auto"


def parse_params(given: Mapping[str, Any], others: Collection[str]) -> Params:
    """Validate keyword arguments, of which the caller handles `others`. None means the default."""
    known = [*_FIELDS, *others, *_WITHOUT_EFFECT]
    for name in given:
        if name not in known:
            hint = suggestion(_RENAMED.get(name, name), known)
            raise TypeError(f"unknown parameter {name!r}; {hint}")
    given = {name: value for name, value in given.items() if value is not None}
    for name, choices in _WITHOUT_EFFECT.items():
        if name in given and given[name] not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {given[name]!r}")
    defaults = variant_defaults(given)
    given = {name: value for name, value in given.items() if not _asks_for_default(name, value)}
    values = {name: value for name, value in given.items() if name in _FIELDS}
    for name, value in values.items():
        check_value(name, value)
    params = Params(**defaults | values)
    refuse_nonsense(params, given)
    return dataclasses.replace(params, max_depth=params.max_depth or MAX_DEPTH)
