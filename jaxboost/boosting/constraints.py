"""Reading monotone and interaction constraints, in XGBoost's spellings."""

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxboost.boosting.params import Params
from jaxboost.data.schema import Schema
from jaxboost.trees.constraints import Constraints


def _parsed(name: str, given: Any) -> Any:
    try:
        return ast.literal_eval(given) if isinstance(given, str) else given
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{name} cannot be read: {given!r}") from error


def _directions(given: Any, schema: Schema) -> dict[int, Any]:
    name = "monotone_constraints"
    if isinstance(given := _parsed(name, given), Mapping):
        found = {schema.place_of(column, name): own for column, own in given.items()}
    elif np.size(given) == schema.n_features:
        found = dict(enumerate(np.ravel(given).tolist()))
    else:
        raise ValueError(
            f"{name} needs a dict, or an entry for each of {schema.n_features} columns"
        )
    for place, own in found.items():
        if own not in (-1, 0, 1):
            raise ValueError(f"{name} may hold only -1, 0 and 1, not {own!r}")
        if own and place in schema.categories:
            raise ValueError(
                f"{name} cannot apply to {schema.name(place)!r}, which is categorical and has no "
                "order"
            )
    return found


def constraints_of(params: Params, schema: Schema) -> Constraints:
    monotone, name, groups = params.monotone_constraints, "interaction_constraints", None
    directions = {} if monotone is None else _directions(monotone, schema)
    if params.interaction_constraints is not None:
        listed = _parsed(name, params.interaction_constraints)
        if not np.iterable(listed) or any(
            isinstance(own, str) or not np.iterable(own) for own in listed
        ):
            raise TypeError(f"{name} must be a list of lists of columns")
        groups = tuple(
            tuple(sorted(schema.place_of(column, name) for column in own)) for own in listed
        )
    rising, falling = (
        tuple(sorted(at for at in directions if directions[at] == own)) for own in (1, -1)
    )
    return Constraints(rising, falling, groups)
