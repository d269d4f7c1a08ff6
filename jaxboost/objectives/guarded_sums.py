"""Keeping a user's sums out of JAX 0.10's wrong fusion, under whatever options they are compiled.

`native.xla.protected_jit` turns that fusion off, but has no say inside the user's own `jit`. This
file can go when JAX 0.12 is the oldest supported.
"""

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Float

from jaxboost.native.xla import HAS_WRONG_FUSION


def _guarded_sum(terms: Float[Array, "*shape"], axes: tuple[int, ...]) -> Float[Array, "*rest"]:
    # Rounding to the same precision changes nothing, but the fusion cannot reach across it.
    precision = jnp.finfo(terms.dtype)
    return jax.lax.reduce_sum(
        jax.lax.reduce_precision(terms, precision.nexp, precision.nmant), axes
    )


def with_guarded_sums(equation: JaxprEqn) -> JaxprEqn:
    """Replace a jaxpr's sum of floats with a guarded one. Other equations pass unchanged."""
    if not HAS_WRONG_FUSION or equation.primitive is not jax.lax.reduce_sum_p:
        return equation
    terms = equation.invars[0].aval
    if not isinstance(terms, ShapedArray) or not jnp.issubdtype(terms.dtype, jnp.floating):
        return equation
    guarded = jax.jit(lambda terms: _guarded_sum(terms, equation.params["axes"]))
    call = jax.make_jaxpr(guarded)(terms).eqns[0]
    return call.replace(invars=equation.invars, outvars=equation.outvars)
