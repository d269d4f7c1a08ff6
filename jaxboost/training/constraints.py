"""Reading monotone and interaction constraints, in XGBoost's spellings."""

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.training.params import Params
from jaxboost.trees.constraints import Constraints


def _parsed(name: str, value: Any) -> Any:
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{name} cannot be read: {value!r}") from error


def _directions(value: Any, schema: Schema) -> dict[int, Any]:
    name = "monotone_constraints"
    if isinstance(value := _parsed(name, value), Mapping):
        directions = {schema.place_of(column, name): sign for column, sign in value.items()}
    elif np.size(value) == schema.n_features:
        directions = dict(enumerate(np.ravel(value).tolist()))
    else:
        raise ValueError(
            f"{name} needs a dict, or an entry for each of {schema.n_features} columns"
        )
    for place, sign in directions.items():
        if sign not in (-1, 0, 1):
            raise ValueError(f"{name} may hold only -1, 0 and 1, not {sign!r}")
        if sign and place in schema.categories:
            raise ValueError(
                f"{name} cannot apply to {schema.name(place)!r}, which is categorical and has no "
                "order"
            )
    return directions


def _groups(value: Any, schema: Schema) -> tuple[tuple[int, ...], ...]:
    name = "interaction_constraints"
    groups = _parsed(name, value)
    if not np.iterable(groups) or any(
        isinstance(group, str) or not np.iterable(group) for group in groups
    ):
        raise TypeError(f"{name} must be a list of lists of columns")
    return tuple(
        tuple(sorted(schema.place_of(column, name) for column in group)) for group in groups
    )


def constraints_of(params: Params, schema: Schema) -> Constraints:
    """Read both kinds of constraint, with columns as numbers."""
    monotone, interaction = params.monotone_constraints, params.interaction_constraints
    directions = {} if monotone is None else _directions(monotone, schema)
    return Constraints(
        rising=tuple(sorted(place for place, sign in directions.items() if sign == 1)),
        falling=tuple(sorted(place for place, sign in directions.items() if sign == -1)),
        groups=None if interaction is None else _groups(interaction, schema),
    )
