"""Functions that change no value, and only steer how XLA compiles the mathematics."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxboost.boosting.autodiff import with_derivative

Value = TypeVar("Value")


def fusion_barrier(event: PyTree, value: Value) -> Value:
    """Return `value`, whose users XLA will not share or hoist out of a loop over `event`."""
    return jax.lax.optimization_barrier((value, event))[0]


def round_before_use(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return leaf values exactly as they will be stored.

    Left as a product, they could be fused into the addition to the margins without being rounded,
    and prediction would differ from training in the last bit.
    """
    return with_derivative(
        lambda values: jnp.where(values == 0, 0, values), lambda _, values: values, values
    )


def map_first_axis(function: Callable[[PyTree], Value], arguments: PyTree) -> Value:
    """Apply `lax.map`, without the loop and its copies when the axis has length 1."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.lax.map(function, arguments)
    result = function(jax.tree.map(lambda array: array[0], arguments))
    return jax.tree.map(lambda array: array[None], result)
