"""Sparing losses a slow `log1p` on older JAX, which is all that Python 3.11 gets.

There, on a CPU, a loop that holds `log1p` is limited to 256-bit vectors and takes three times as
long. Every form of log loss holds one. This file can go when JAX 0.12 is the oldest supported.
"""

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Float32


@jax.jit
def log1p(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Return log(1 + x) as log(u) + (x - (u - 1)) / u, where u is 1 + x after rounding."""
    # The `where` keeps XLA from cancelling the two ones.
    total = 1 + x
    is_ordinary = (total > 0) & (total < jnp.inf)
    excess = jnp.where(is_ordinary, total, 1) - 1
    return jnp.log(total) + jnp.where(is_ordinary, (x - excess) / total, 0)


def with_wide_log1p(equation: JaxprEqn) -> JaxprEqn:
    """Replace a jaxpr's slow `log1p` with the one above. Other equations pass unchanged."""
    is_slow = jax.__version_info__ < (0, 12) and equation.primitive is jax.lax.log1p_p
    if not is_slow:
        return equation
    result = equation.outvars[0].aval
    if not isinstance(result, ShapedArray) or result.dtype != jnp.float32:
        return equation
    call = jax.make_jaxpr(log1p)(equation.invars[0].aval).eqns[0]
    return call.replace(invars=equation.invars, outvars=equation.outvars)
