"""From what users pass as an objective, XGBoost's names included, to an `Objective`."""

import dataclasses
import difflib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.native.xla import refuse_if_forked
from jaxboost.objectives.library import classification, likelihoods, ranking, regression, survival
from jaxboost.objectives.objective import Objective, RowFunction

# Finding the intercept and the curvature takes a pass over all outputs for each output.
MAX_OUTPUTS = 10_000

# Some of `OBJECTIVE_OPTIONS` by name, as a user passed them. Each has a type of its own.
Options: TypeAlias = Mapping[str, Any]


def _logistic(n_outputs: int) -> Objective:
    """Return the log loss of one label per row, or of several."""
    return classification.logistic() if n_outputs == 1 else classification.multilabel(n_outputs)


def _raw_logistic(n_outputs: int) -> Objective:
    """Return the log loss, with logits for predictions."""
    return dataclasses.replace(_logistic(n_outputs), inverse_link=None, metrics=None)


def _doubled_softmax(n_classes: int, link: RowFunction) -> Objective:
    """Return the softmax loss with XGBoost's curvature, 2p(1 - p), which is twice the true one."""

    def curvature(pred: jax.Array, y: jax.Array) -> jax.Array:
        return 2 * classification.softmax_variance(pred, y)

    objective = classification.softmax(n_classes)
    return dataclasses.replace(objective, curvature=curvature, inverse_link=link)


def _halved_expectile(alpha: float | Sequence[float] = 0.5) -> Objective:
    """Return half the expectile loss, as XGBoost has it to match its squared error."""
    objective = regression.expectile(alpha)

    @functools.wraps(objective.loss)
    def loss(pred: jax.Array, y: jax.Array, alpha: jax.Array) -> jax.Array:
        return 0.5 * objective.loss(pred, y, alpha)

    return dataclasses.replace(objective, loss=loss)


class _Recipe(NamedTuple):
    """How to make one of XGBoost's objectives from its parameters."""

    make: Callable[..., Objective]
    our_names: Mapping[str, str] = {}  # `make`'s name for each parameter of XGBoost's


# These take the number of outputs.
_SIZED: dict[str, Callable[[int], Objective]] = {
    "reg:squarederror": regression.squared_error,
    "reg:absoluteerror": regression.absolute_error,
    "reg:logistic": _logistic,
    "binary:logistic": _logistic,
    "binary:logitraw": _raw_logistic,
    "multi:softprob": functools.partial(_doubled_softmax, link=jax.nn.softmax),
    "multi:softmax": functools.partial(_doubled_softmax, link=jnp.argmax),
}
# These take XGBoost's parameters, under other names.
_UNSIZED = {
    "reg:squaredlogerror": _Recipe(regression.squared_log_error),
    "reg:pseudohubererror": _Recipe(regression.pseudo_huber, {"huber_slope": "delta"}),
    "reg:quantileerror": _Recipe(regression.quantile, {"quantile_alpha": "alpha"}),
    "reg:expectileerror": _Recipe(_halved_expectile, {"expectile_alpha": "alpha"}),
    "reg:gamma": _Recipe(likelihoods.gamma),
    "reg:tweedie": _Recipe(likelihoods.tweedie, {"tweedie_variance_power": "power"}),
    "count:poisson": _Recipe(likelihoods.poisson),
    "binary:hinge": _Recipe(classification.hinge),
    "survival:cox": _Recipe(survival.cox),
    "survival:aft": _Recipe(
        survival.aft,
        {"aft_loss_distribution": "distribution", "aft_loss_distribution_scale": "scale"},
    ),
    "rank:pairwise": _Recipe(ranking.pairwise),
    "rank:ndcg": _Recipe(ranking.ndcg),
}
LOSS_OPTIONS = tuple(option for recipe in _UNSIZED.values() for option in recipe.our_names)
OBJECTIVE_OPTIONS = ("n_outputs", "inverse_link", "curvature", *LOSS_OPTIONS)


def suggestion(name: str, choices: Collection[str]) -> str:
    """Word the end of an error about an unknown name: the nearest choice, or else all of them."""
    close = difflib.get_close_matches(name, choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


def _outputs_for(name: str, y: np.ndarray) -> int:
    """Return the number of outputs that the labels imply: their columns, or their classes."""
    if not name.startswith("multi:"):
        return 1 if y.ndim == 1 else y.shape[1]
    if np.nanmax(y) >= MAX_OUTPUTS:
        raise ValueError(f"{name} needs labels 0, 1, 2 and so on, but one is {np.nanmax(y)}")
    return max(int(np.nanmax(y)) + 1, 2)


def is_from_library(objective: Objective) -> bool:
    """Return whether the loss is one of `jaxboost.objectives`."""
    module = getattr(objective.loss, "__module__", None) or ""
    return module.startswith("jaxboost.objectives.library.")


def resolve_objective(
    objective: Objective | RowFunction | str, options: Options, y: np.ndarray
) -> Objective:
    """Turn a name, a loss or an `Objective` into an `Objective`, with any options applied."""
    refuse_if_forked()  # whatever takes an objective comes here before it first calls JAX
    resolved = _with_options(objective, options, y)
    if resolved.n_outputs > MAX_OUTPUTS:
        raise ValueError(
            f"n_outputs is {resolved.n_outputs:,}, but can be at most {MAX_OUTPUTS:,}: each "
            "output needs its own margins and derivatives for every row"
        )
    return resolved


def _with_options(
    objective: Objective | RowFunction | str, options: Options, y: np.ndarray
) -> Objective:
    """Do the work of `resolve_objective`. An option that is None counts as not passed."""
    changes = {name: value for name, value in options.items() if value is not None}
    if isinstance(objective, str):
        name = objective
        if name in _SIZED:
            objective = _SIZED[name](changes.get("n_outputs") or _outputs_for(name, y))
        elif name in _UNSIZED:
            recipe = _UNSIZED[name]
            arguments = {
                ours: changes.pop(theirs)
                for theirs, ours in recipe.our_names.items()
                if theirs in changes
            }
            objective = recipe.make(**arguments)
        else:
            raise ValueError(
                f"unknown objective {name!r}; {suggestion(name, [*_SIZED, *_UNSIZED])}"
            )
    if unused := set(changes) & set(LOSS_OPTIONS):
        raise ValueError(f"{min(unused)} has no effect with this objective")
    if not isinstance(objective, Objective):
        return Objective(objective, **changes)
    if changes.get("n_outputs", objective.n_outputs) != objective.n_outputs:
        raise ValueError(
            f"n_outputs is {changes['n_outputs']}, but the objective has {objective.n_outputs}"
        )
    if "inverse_link" in changes:
        changes["metrics"] = None  # the usual ones are for the usual link
    return dataclasses.replace(objective, **changes)
