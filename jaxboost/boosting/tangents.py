"""Derivatives for searches and loops, which reverse mode cannot follow by itself."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

Value = TypeVar("Value")


def _arrays_of(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """A pytree's arrays, and a function that puts others in their place."""
    leaves, structure = jax.tree.flatten(tree)
    is_array = [isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in leaves]
    others = [None if own else leaf for leaf, own in zip(leaves, is_array, strict=True)]

    def rebuild(arrays: list[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(
            structure, [next(remaining) if own is None else own for own in others]
        )

    return [leaf for leaf, own in zip(leaves, is_array, strict=True) if own], rebuild


def held_fixed(tree: Value) -> Value:
    """`stop_gradient`, for a pytree that holds more than arrays."""
    arrays, rebuild = _arrays_of(tree)
    return rebuild(lax.stop_gradient(arrays))


def with_derivative(
    exact: Callable[..., Value], smooth: Callable[..., Value], *arguments: Any
) -> Value:
    """`exact(*arguments)`, with the derivative of `smooth(that result, *arguments)`.

    `smooth` is traced only under differentiation. Neither may close over a traced value.
    """
    arrays, rebuild = _arrays_of(arguments)

    @jax.custom_jvp
    def function(arrays: list[Any]) -> Value:
        return exact(*rebuild(arrays))

    @function.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        found = function(*primals)
        fixed = lax.stop_gradient(found)
        return found, jax.jvp(lambda own: smooth(fixed, *rebuild(own)), primals, tangents)[1]

    return function(arrays)


def bounded_loop(
    goes_on: Callable[[Value], Bool[Array, ""]],
    advance: Callable[[Any, Value], Value],
    context: Any,
    start: Value,
    most: int,
) -> Value:
    """A `while_loop` over `advance(context, value)` that is known to end within `most` turns."""

    def exact(context: Any, start: Value) -> Value:
        return lax.while_loop(goes_on, lambda value: advance(context, value), start)

    def counted(_: Value, context: Any, start: Value) -> Value:
        def turn(_: Array, value: Value) -> Value:
            return lax.cond(goes_on(value), lambda: advance(context, value), lambda: value)

        return lax.fori_loop(0, most, turn, start)

    return with_derivative(exact, counted, context, start)


def quotient(
    top: Float[Array, "*shape"], bottom: Float[Array, "*shape"], otherwise: Array | float
) -> Float[Array, "*shape"]:
    """`top / bottom` where `bottom` is positive, with no NaN in its derivative elsewhere."""
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), otherwise)
