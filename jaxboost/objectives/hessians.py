"""Products of a loss's Hessian with a vector, for any loss that `jax.grad` accepts.

Forward mode over the gradient is the cheapest. It cannot pass through a `custom_vjp`, as reverse
mode can. Neither can differentiate a rule that calls NumPy, which leaves finite differences.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxboost.objectives.tracing import primitives_in

Vector = Float[Array, "*shape"]
Gradient = Callable[[Vector], Vector]

# Forward mode does not fail at a `custom_vjp`. It leaves this primitive, which cannot be compiled.
REVERSE_ONLY = "custom_lin"
# What JAX raises for a derivative that it does not have.
NO_DERIVATIVE = (NotImplementedError, TypeError, ValueError)

_STEP_ATTEMPTS = 3
_STEP_FACTOR = 32.0
_MOST_BEND = 0.05  # of the gradient's change across a step
_LEAST_CHANGE = 256  # times the gradient's rounding error


def has_forward_mode(gradient: Gradient, point: Vector) -> bool:
    """Whether `jax.jvp` can differentiate this gradient."""
    try:
        traced = jax.make_jaxpr(lambda point: jax.jvp(gradient, (point,), (point,)))(point)
    except NO_DERIVATIVE:
        return False
    return REVERSE_ONLY not in primitives_in(traced.jaxpr)


def reverse_product(gradient: Gradient, point: Vector, vector: Vector) -> Vector:
    """H·v by reverse mode over the gradient, which gives vᵀ·H. A Hessian is symmetric."""
    _, pull_back = jax.vjp(gradient, point)
    return pull_back(vector)[0]


def difference_product(gradient: Gradient, point: Vector, vector: Vector) -> Vector:
    """H·v as the central difference (g(x + δv) - g(x - δv)) / 2δ.

    The margins' scale is unknown, so δ starts in proportion to them and is then corrected: it
    shrinks if the gradient bends or stops being finite, and grows if the change is only rounding.
    """
    eps = float(jnp.finfo(point.dtype).eps)
    usual_step = eps ** (1 / 3)  # balances truncation against rounding, where the scale is 1
    length = jnp.maximum(jnp.abs(vector).max(), jnp.finfo(point.dtype).tiny)
    direction = vector / length
    centre = gradient(point)

    def size(values: Vector) -> Float[Array, ""]:
        return jnp.abs(values * direction).sum()

    def attempt(step: Array, _: None) -> tuple[Array, tuple[Vector, Array]]:
        # A loop, so that the gradient is compiled once for both sides.
        above, below = lax.map(
            lambda shift: gradient(point + shift * direction), jnp.stack([step, -step])
        )
        change = size(above - below)
        is_rounding = change <= _LEAST_CHANGE * eps * size(centre)
        is_straight = size(above - 2 * centre + below) <= _MOST_BEND * change
        longer = jnp.maximum(step * _STEP_FACTOR, usual_step)
        next_step = jnp.where(is_rounding, longer, step / _STEP_FACTOR)
        product = (above - below) / (2 * step)
        is_finite = jnp.isfinite(product).all()
        merit = jnp.where(is_straight & ~is_rounding, 2, 1) * is_finite
        return next_step, (product, merit)

    magnitude = jnp.abs(point * direction).max()
    first_step = usual_step * jnp.where(magnitude > eps**2, magnitude, 1)
    _, (products, merits) = lax.scan(attempt, lax.stop_gradient(first_step), length=_STEP_ATTEMPTS)
    return length * products[jnp.argmax(merits)]
