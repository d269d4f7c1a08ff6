"""What `update="auto"` carries from round to round: a matrix with a row for each output."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxboost.boosting.updates import Memory

# Model files hold these columns in this order.
RADIUS = 0  # the longest step of a leaf, before shrinkage
REACH = 1  # how far rows can descend before their gradients stop changing linearly
UNIT = 2  # of the penalties
EMPHASIS = 3  # the output's weight in a tree that outputs share
# The others are the same for every output.
IS_ROUGH = 4
AGE = 5  # the sum of the learning rates since UNIT and EMPHASIS were measured
LOSS = 6  # the total after the last round, or -inf before the first
HAS_EDGE = 7
HAS_OWN_GRADIENT = 8
HAS_STALLED = 9  # whether steps have been refused, so that the method has changed
LOWEST_LOSS = 10  # since then, if the loss couples rows
ROUNDS_SINCE_LOWEST = 11
N_FIELDS = 12


def updated(memory: Memory, fields: Mapping[int, ArrayLike]) -> Memory:
    """The memory with some columns replaced, each by a number or by one for each output."""
    columns = [fields.get(index, memory[:, index]) for index in range(memory.shape[1])]
    widened = [jnp.broadcast_to(column, len(memory)).astype(memory.dtype) for column in columns]
    return jnp.stack(widened, axis=1)
