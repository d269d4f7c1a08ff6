"""Derivatives for searches and loops, which reverse mode cannot follow by itself."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

Value = TypeVar("Value")
Context = TypeVar("Context")


def with_derivative(
    exact: Callable[..., Value], smooth: Callable[..., Value], *arguments: PyTree
) -> Value:
    """Compute `exact(*arguments)`, with the derivative of `smooth(that result, *arguments)`.

    `smooth` is traced only under differentiation. Neither may close over a traced value.
    """

    @jax.custom_jvp
    def function(*arguments: PyTree) -> Value:
        return exact(*arguments)

    @function.defjvp
    def _(primals: PyTree, tangents: PyTree) -> tuple[Value, Value]:
        result = function(*primals)
        fixed = lax.stop_gradient(result)
        _, tangent = jax.jvp(lambda *arguments: smooth(fixed, *arguments), primals, tangents)
        return result, tangent

    return function(*arguments)


def bounded_loop(
    goes_on: Callable[[Value], Bool[Array, ""]],
    advance: Callable[[Context, Value], Value],
    context: Context,
    start: Value,
    max_turns: int,
) -> Value:
    """Repeat `advance(context, value)` while `goes_on(value)`, in a way that has a derivative.

    The loop must be known to end within `max_turns`.
    """

    def open_loop(context: Context, start: Value) -> Value:
        return lax.while_loop(goes_on, lambda value: advance(context, value), start)

    def counted_loop(_: Value, context: Context, start: Value) -> Value:
        def turn(_: Array, value: Value) -> Value:
            return lax.cond(goes_on(value), lambda: advance(context, value), lambda: value)

        return lax.fori_loop(0, max_turns, turn, start)

    return with_derivative(open_loop, counted_loop, context, start)


def safe_divide(
    top: Float[Array, "..."], bottom: Float[Array, "..."], otherwise: Array | float
) -> Float[Array, "..."]:
    """Divide where `bottom` is positive, and give `otherwise` elsewhere, with no NaN derivative."""
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), otherwise)


def at_same_fractions(
    shortened: Float[Array, "*shape"], values: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """Write shortened values as fixed fractions of the full ones, which gives them a derivative."""
    return values * safe_divide(jnp.abs(shortened), jnp.abs(lax.stop_gradient(values)), 1)
