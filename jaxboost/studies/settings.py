"""From a grid to checked settings, and which of them can share work."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.objectives.names import LOSS_OPTIONS, suggestion
from jaxboost.objectives.objective import Objective
from jaxboost.training.job import checked_params, objective_for
from jaxboost.training.params import TRACED, Params

HYPER, OBJECTIVE = "loss.", "objective"
MAX_SETTINGS = 1_000_000

_DEFAULTS = {"n_estimators": 1000, "early_stopping_rounds": 20}
_PER_FIT = (*_DEFAULTS, *TRACED)
_MOST_SHALLOW = 10  # deeper trees need arrays that would slow shallow ones down

Choices = Mapping[str, Any]


class Setting(NamedTuple):
    objective: Objective
    params: Params
    max_bin: int
    depth_limit: int
    setup_key: Hashable  # equal for settings that can share a preparation
    loss_key: Hashable  # equal for settings whose losses can be compared


def expand(grid: Choices | Sequence[Choices] | None) -> list[dict[str, Any]]:
    """Every combination of a dict's lists; a list of dicts gives those of each in turn."""
    settings: list[dict[str, Any]] = []
    for part in [grid or {}] if isinstance(grid, Mapping | None) else grid:
        if not isinstance(part, Mapping):
            raise TypeError(f"a grid is a dict of lists, or a list of such dicts, not {grid!r}")
        axes = {name: _values(name, values) for name, values in part.items()}
        if len(settings) + math.prod(map(len, axes.values())) > MAX_SETTINGS:
            raise ValueError(f"the grid has more than {MAX_SETTINGS:,} settings")
        settings += [dict(zip(axes, own, strict=True)) for own in itertools.product(*axes.values())]
    if not settings:
        raise ValueError("the grid is empty")
    return settings


def _values(name: str, values: Any) -> list[Any]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    listed = list(values) if isinstance(values, list | tuple | range) else [values]
    if not listed:
        raise ValueError(f"the grid has no values for {name}")
    return listed


def identity(value: Any) -> Hashable:
    """Plain values are told apart by what they are, and others by which object they are."""
    return value if isinstance(value, str | numbers.Number | None) else ("object", id(value))


def label(value: Any) -> Any:
    """What stands for a value in a table."""
    if isinstance(value, Objective):
        # A loss from the library is named after the function that made it.
        name = getattr(value.loss, "__qualname__", "objective").removesuffix(".<locals>.loss")
        hyper = ", ".join(f"{key}={own}" for key, own in (value.hyper or {}).items())
        return name.rpartition(".")[2] + (f"({hyper})" if hyper else "")
    if isinstance(value, str | numbers.Number | None):
        return value
    return getattr(value, "__name__", str(value))


def _with_hyper(objective: Objective, choices: Choices) -> Objective:
    known = dict(objective.hyper or {})
    changed = {
        key.removeprefix(HYPER): own for key, own in choices.items() if key.startswith(HYPER)
    }
    for name, value in changed.items():
        if name not in known:
            hint = suggestion(name, known) if known else "declare it with Objective(hyper=...)"
            raise ValueError(f"the objective has no hyper entry {name!r}; {hint}")
        if np.shape(value) != np.shape(known[name]):
            raise ValueError(f"{HYPER}{name} must have shape {np.shape(known[name])}")
    return dataclasses.replace(objective, hyper=known | changed) if changed else objective


def _setting(objective: Any, choices: Choices, data: Dataset, others: Collection[str]) -> Setting:
    given = {OBJECTIVE: objective, **_DEFAULTS, **choices}
    own = {key: given[key] for key in given if key != OBJECTIVE and not key.startswith(HYPER)}
    params = checked_params(own, others)
    resolved = _with_hyper(objective_for(given[OBJECTIVE], own, data), given)
    of_loss = (OBJECTIVE, "scale_pos_weight", *LOSS_OPTIONS)
    keys = {key: identity(value) for key, value in given.items() if key not in _PER_FIT}
    compiled_in = (
        params.switches,
        params.reg_alpha > 0,  # which some losses refuse
        params.early_stopping_rounds is None,
        params.max_depth > _MOST_SHALLOW,
        params.booster == "dart" and params.n_estimators,
    )
    return Setting(
        resolved,
        params,
        own.get("max_bin") or data.max_bin,
        params.max_depth,
        (frozenset(keys.items()), compiled_in),
        frozenset(item for item in keys.items() if item[0] in of_loss or item[0].startswith(HYPER)),
    )


def make_settings(
    objective: Any,
    varied: Sequence[Choices],
    fixed: Choices,
    data: Dataset,
    others: Collection[str],
) -> list[Setting]:
    """`others` are the names that the caller has taken out of `fixed`."""
    for name in {name for choices in varied for name in choices}:
        if name in others and name != "max_bin":
            raise ValueError(f"{name} belongs to the whole study, and cannot vary")
        if name == "random_state":
            raise ValueError("the best seed is only luck; pass seeds=[...] to average over them")
    settings = [_setting(objective, {**fixed, **choices}, data, others) for choices in varied]
    limits: dict[bool, int] = {}
    for setting in sorted(settings, key=lambda own: own.depth_limit):
        limits[setting.depth_limit > _MOST_SHALLOW] = setting.depth_limit
    return [own._replace(depth_limit=limits[own.depth_limit > _MOST_SHALLOW]) for own in settings]
