"""From a grid to its validated points, and which of those can share work."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxboost.boosting.parts import Sampler, UpdateRule
from jaxboost.boosting.trust_state import Auto
from jaxboost.data.dataset import Dataset
from jaxboost.objectives.names import LOSS_OPTIONS, suggestion
from jaxboost.objectives.objective import Objective, RowFunction
from jaxboost.training.job import checked_params, objective_for
from jaxboost.training.params import TRACED, Params

HYPER_PREFIX = "loss."  # in a grid, "loss.gamma" is the objective's `hyper` entry "gamma"
OBJECTIVE = "objective"
MAX_POINTS = 1_000_000

_DEFAULTS = {"n_estimators": 1000, "early_stopping_rounds": 20}
_PER_FIT = (*_DEFAULTS, *TRACED)  # these can differ between fits that share a preparation
_OF_LOSS = (OBJECTIVE, "scale_pos_weight", *LOSS_OPTIONS)
_MAX_SHALLOW_DEPTH = 10  # deeper trees need arrays that would slow shallow ones down

Choices = Mapping[str, Any]  # a value for each of some parameters
Grid = Choices | Sequence[Choices]  # a list of values for each; or several such grids
ObjectiveLike = Objective | RowFunction | str
PlainValue = str | numbers.Number | None


class GridPoint(NamedTuple):
    """One combination of a grid's values, together with the fixed parameters.

    Attributes:
        objective: The loss, with the point's `hyper` entries.
        params: The parameters of training.
        max_bin: The most bins for a feature.
        depth_limit: The depth that its program has room for, which other points share.
        preparation_key: Equal for points that can share a preparation.
        loss_key: Equal for points whose losses can be compared.
    """

    objective: Objective
    params: Params
    max_bin: int
    depth_limit: int
    preparation_key: Hashable
    loss_key: Hashable


def expand(grid: Grid | None) -> list[dict[str, Any]]:
    """List every combination of a dict's lists; a list of dicts gives those of each in turn."""
    subgrids = [grid or {}] if isinstance(grid, Mapping | None) else grid
    combinations: list[dict[str, Any]] = []
    for subgrid in subgrids:
        if not isinstance(subgrid, Mapping):
            raise TypeError(f"a grid is a dict of lists, or a list of such dicts, not {grid!r}")
        axes = {name: _axis(name, values) for name, values in subgrid.items()}
        if len(combinations) + math.prod(map(len, axes.values())) > MAX_POINTS:
            raise ValueError(f"the grid has more than {MAX_POINTS:,} settings")
        for values in itertools.product(*axes.values()):
            combinations.append(dict(zip(axes, values, strict=True)))
    if not combinations:
        raise ValueError("the grid is empty")
    return combinations


def varied_names(combinations: Sequence[Choices]) -> list[str]:
    """List the parameters that any combination sets, in the order in which they first appear."""
    return list(dict.fromkeys(name for choices in combinations for name in choices))


def _is_part(value: object) -> bool:
    """Whether this is an update rule or a sampler that was written as a class."""
    return isinstance(value, UpdateRule | Sampler) and not isinstance(value, type)


def _axis(name: str, values: object) -> list[object]:
    """List one parameter's values. Anything but a list or an array is a single value."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    # A part can be a named tuple, whose fields are not values to try.
    if not isinstance(values, list | tuple | range) or _is_part(values):
        return [values]
    if not values:
        raise ValueError(f"the grid has no values for {name}")
    return list(values)


def identity(value: object) -> Hashable:
    """Give a key that is equal for two values only if they certainly train alike.

    Plain values and `Auto`s are compared by value. Anything else is the same only as itself,
    since a user's class can be unhashable, or ignore some of its fields in `==`.
    """
    if isinstance(value, PlainValue | Auto):
        return value
    return ("object", id(value))


def label(value: object) -> PlainValue:
    """Give what stands for a value in a table: a plain value itself, or else a short text."""
    if isinstance(value, PlainValue):
        return value
    if isinstance(value, Objective):
        return _label_of_objective(value)
    if hasattr(value, "__name__"):
        return value.__name__
    if _is_part(value):
        return _label_of_part(value)
    return str(value)


def _label_of_objective(objective: Objective) -> str:
    # A loss from the library is named after the function that made it.
    path = getattr(objective.loss, "__qualname__", "objective").removesuffix(".<locals>.loss")
    name = path.split(".")[-1]
    hyper = ", ".join(f"{key}={value}" for key, value in (objective.hyper or {}).items())
    return f"{name}({hyper})" if hyper else name


def _label_of_part(part: object) -> str:
    """Describe a part in its own words, or else by its class and its public attributes."""
    kind = type(part)
    if kind.__repr__ is not object.__repr__ or kind.__str__ is not object.__str__:
        # A dataclass's text begins with the name of any function in which it was defined.
        return str(part).replace(kind.__qualname__, kind.__name__, 1)
    attributes = [
        f"{name}={label(value)}"
        for name, value in getattr(part, "__dict__", {}).items()
        if not name.startswith("_")
    ]
    return f"{kind.__name__}({', '.join(attributes)})"


def _with_hyper(objective: Objective, choices: Choices) -> Objective:
    """Set those of the objective's `hyper` entries that are among the choices."""
    declared = dict(objective.hyper or {})
    changed = {
        key.removeprefix(HYPER_PREFIX): value
        for key, value in choices.items()
        if key.startswith(HYPER_PREFIX)
    }
    for name, value in changed.items():
        if name not in declared:
            hint = (
                suggestion(name, declared) if declared else "declare it with Objective(hyper=...)"
            )
            raise ValueError(f"the objective has no hyper entry {name!r}; {hint}")
        if np.shape(value) != np.shape(declared[name]):
            raise ValueError(f"{HYPER_PREFIX}{name} must have shape {np.shape(declared[name])}")
    return dataclasses.replace(objective, hyper=declared | changed) if changed else objective


def _is_deep(params: Params) -> bool:
    return params.max_depth > _MAX_SHALLOW_DEPTH


def _compiled_in(params: Params) -> Hashable:
    """Gather what a preparation depends on, of the parameters that can otherwise differ."""
    return (
        params.switches,
        params.reg_alpha > 0,  # which some losses refuse
        params.early_stopping_rounds is None,
        _is_deep(params),
        params.booster == "dart" and params.n_estimators,  # dart keeps room for every round
    )


def _make_point(
    objective: ObjectiveLike, choices: Choices, data: Dataset, study_keywords: Collection[str]
) -> GridPoint:
    choices = {OBJECTIVE: objective, **_DEFAULTS, **choices}
    train_keywords = {
        name: value
        for name, value in choices.items()
        if name != OBJECTIVE and not name.startswith(HYPER_PREFIX)
    }
    params = checked_params(train_keywords, study_keywords)
    resolved = objective_for(choices[OBJECTIVE], train_keywords, data)

    identities = frozenset(
        (name, identity(value)) for name, value in choices.items() if name not in _PER_FIT
    )
    loss_identities = frozenset(
        (name, key) for name, key in identities if name in _OF_LOSS or name.startswith(HYPER_PREFIX)
    )
    return GridPoint(
        objective=_with_hyper(resolved, choices),
        params=params,
        max_bin=train_keywords.get("max_bin") or data.max_bin,
        depth_limit=params.max_depth,
        preparation_key=(identities, _compiled_in(params)),
        loss_key=loss_identities,
    )


def make_points(
    objective: ObjectiveLike,
    varied: Sequence[Choices],
    fixed: Choices,
    data: Dataset,
    study_keywords: Collection[str],
) -> list[GridPoint]:
    """Validate each combination of values, together with the fixed parameters.

    `study_keywords` are the names that belong to the whole study, and are not in `fixed`.
    """
    for name in varied_names(varied):
        if name in study_keywords and name != "max_bin":
            raise ValueError(f"{name} belongs to the whole study, and cannot vary")
        if name == "random_state":
            raise ValueError("the best seed is only luck; pass seeds=[...] to average over them")
    points = [
        _make_point(objective, {**fixed, **choices}, data, study_keywords) for choices in varied
    ]

    # All shallow points share a program with room for the deepest of them, and so do the deep.
    depth_limits = {False: 0, True: 0}
    for point in points:
        is_deep = _is_deep(point.params)
        depth_limits[is_deep] = max(depth_limits[is_deep], point.params.max_depth)
    return [point._replace(depth_limit=depth_limits[_is_deep(point.params)]) for point in points]
