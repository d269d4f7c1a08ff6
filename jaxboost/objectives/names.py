"""From what users pass as an objective, XGBoost's names included, to an `Objective`."""

import dataclasses
import difflib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.native.xla import refuse_if_forked
from jaxboost.objectives.library import classification, likelihoods, ranking, regression, survival
from jaxboost.objectives.objective import Objective, RowFunction

# Finding the intercept and the curvature takes a pass over all outputs for each output.
MAX_OUTPUTS = 10_000


def _logistic(n_outputs: int) -> Objective:
    return classification.logistic() if n_outputs == 1 else classification.multilabel(n_outputs)


def _doubled_softmax(link: RowFunction) -> Callable[[int], Objective]:
    def curvature(pred: jax.Array, y: jax.Array) -> jax.Array:
        return 2 * classification.softmax_variance(pred, y)

    return lambda n_classes: dataclasses.replace(
        classification.softmax(n_classes), curvature=curvature, inverse_link=link
    )


def _halved_expectile(alpha: float | Sequence[float] = 0.5) -> Objective:
    """XGBoost's has half the derivatives, as its squared error has, for each level."""
    objective = regression.expectile(alpha)

    @functools.wraps(objective.loss)
    def loss(pred: jax.Array, y: jax.Array, alpha: jax.Array) -> jax.Array:
        return 0.5 * objective.loss(pred, y, alpha)

    return dataclasses.replace(objective, loss=loss)


# These take the number of outputs.
_SIZED: dict[str, Callable[[int], Objective]] = {
    "reg:squarederror": regression.squared_error,
    "reg:absoluteerror": regression.absolute_error,
    "reg:logistic": _logistic,
    "binary:logistic": _logistic,
    "binary:logitraw": lambda n: dataclasses.replace(_logistic(n), inverse_link=None, metrics=None),
    "multi:softprob": _doubled_softmax(jax.nn.softmax),
    "multi:softmax": _doubled_softmax(jnp.argmax),
}
# These take XGBoost's parameters, under other names.
_UNSIZED: dict[str, tuple[Callable[..., Objective], dict[str, str]]] = {
    "reg:squaredlogerror": (regression.squared_log_error, {}),
    "reg:pseudohubererror": (regression.pseudo_huber, {"huber_slope": "delta"}),
    "reg:quantileerror": (regression.quantile, {"quantile_alpha": "alpha"}),
    "reg:expectileerror": (_halved_expectile, {"expectile_alpha": "alpha"}),
    "reg:gamma": (likelihoods.gamma, {}),
    "reg:tweedie": (likelihoods.tweedie, {"tweedie_variance_power": "power"}),
    "count:poisson": (likelihoods.poisson, {}),
    "binary:hinge": (classification.hinge, {}),
    "survival:cox": (survival.cox, {}),
    "survival:aft": (
        survival.aft,
        {"aft_loss_distribution": "distribution", "aft_loss_distribution_scale": "scale"},
    ),
    "rank:pairwise": (ranking.pairwise, {}),
    "rank:ndcg": (ranking.ndcg, {}),
}
LOSS_OPTIONS = tuple(option for _, options in _UNSIZED.values() for option in options)
OBJECTIVE_OPTIONS = ("n_outputs", "inverse_link", "curvature", *LOSS_OPTIONS)


def suggestion(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


def _outputs_for(name: str, y: np.ndarray) -> int:
    if not name.startswith("multi:"):
        return 1 if y.ndim == 1 else y.shape[1]
    if np.nanmax(y) >= MAX_OUTPUTS:
        raise ValueError(f"{name} needs labels 0, 1, 2 and so on, but one is {np.nanmax(y)}")
    return max(int(np.nanmax(y)) + 1, 2)


def is_from_library(objective: Objective) -> bool:
    """Whether the loss is one of `jaxboost.objectives`."""
    module = getattr(objective.loss, "__module__", None) or ""
    return module.startswith("jaxboost.objectives.library.")


def resolve_objective(objective: Any, options: Mapping[str, Any], y: np.ndarray) -> Objective:
    """An `Objective`, with those of `OBJECTIVE_OPTIONS` applied that are not None."""
    refuse_if_forked()  # whatever takes an objective comes here before it first calls JAX
    resolved = _with_options(objective, options, y)
    if resolved.n_outputs > MAX_OUTPUTS:
        raise ValueError(
            f"n_outputs is {resolved.n_outputs:,}, but can be at most {MAX_OUTPUTS:,}: each "
            "output needs its own margins and derivatives for every row"
        )
    return resolved


def _with_options(objective: Any, options: Mapping[str, Any], y: np.ndarray) -> Objective:
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(objective, str) and objective in _SIZED:
        objective = _SIZED[objective](given.get("n_outputs") or _outputs_for(objective, y))
    elif isinstance(objective, str):
        if objective not in _UNSIZED:
            raise ValueError(
                f"unknown objective {objective!r}; {suggestion(objective, [*_SIZED, *_UNSIZED])}"
            )
        make, renamed = _UNSIZED[objective]
        objective = make(
            **{ours: given.pop(theirs) for theirs, ours in renamed.items() if theirs in given}
        )
    if unused := set(given) & set(LOSS_OPTIONS):
        raise ValueError(f"{min(unused)} has no effect with this objective")
    if not isinstance(objective, Objective):
        return Objective(objective, **given)
    if given.get("n_outputs", objective.n_outputs) != objective.n_outputs:
        raise ValueError(
            f"n_outputs is {given['n_outputs']}, but the objective has {objective.n_outputs}"
        )
    if "inverse_link" in given:
        given["metrics"] = None  # the usual ones are for the usual link
    return dataclasses.replace(objective, **given)
