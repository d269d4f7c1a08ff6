"""From validated parameters to the arrays that some rounds are given."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.training.params import TRACED, Params, Schedule

# The parameters that can have a value for each round, with the greatest that they can be.
SCHEDULED = {"learning_rate": float(np.finfo(np.float32).max), "momentum": 1.0}

# The others are in the precision of training.
_TYPES = {
    "max_depth": np.int32,
    "random_state": np.uint32,
    **dict.fromkeys(("colsample_bytree", "colsample_bylevel", "colsample_bynode"), np.float32),
}


def _by_round(
    name: str, value: float | str | Schedule, rounds: range
) -> Float[np.ndarray, " rounds"]:
    if isinstance(value, str) or not rounds:
        numbers = np.arange(rounds.start, rounds.stop)
        return numbers / (numbers + 3)  # Nesterov's momentum
    if not callable(value):
        return np.full(len(rounds), value)
    try:
        values = np.asarray(jax.vmap(value)(jnp.arange(rounds.start, rounds.stop)))
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise TypeError(f"the schedule for {name} must be written with jax.numpy") from error
    if values.ndim > 1:
        raise ValueError(f"the schedule for {name} must give one number a round")
    is_bad = ~((values >= 0) & (values <= SCHEDULED[name]))
    if is_bad.any():
        raise ValueError(f"{name} is {values[is_bad][0]} in round {rounds[np.argmax(is_bad)]}")
    return values


def hyperparams_of(params: Params, dtype: np.dtype, rounds: range, room: int) -> Hyperparams:
    """Make the NumPy arrays for some rounds. The schedules have `room` entries."""
    arrays: dict[str, Any] = {"round": np.asarray(rounds.start, np.int32)}
    for name in TRACED:
        value = getattr(params, name)
        if name in SCHEDULED:
            arrays[name] = np.zeros(room, dtype)
            arrays[name][: len(rounds)] = _by_round(name, value, rounds)
        else:
            arrays[name] = np.asarray(value or 0, _TYPES.get(name, dtype))
    return Hyperparams(**arrays)
