"""The intercept as a differentiable function of a task's weights, offsets and hyperparameters."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxboost.boosting.problem import Margins, Problem
from jaxboost.boosting.start import track_intercept
from jaxboost.boosting.tangents import with_derivative
from jaxboost.objectives.intercept.tracking import Intercept, Point
from jaxboost.trees import linalg


def _newton_step(found: Intercept, problem: Problem, offset: Margins, _: Array) -> Intercept:
    """At a minimum, one more Newton step has the minimum's derivative."""

    def gradient(constant: Point) -> Point:
        return problem.total(problem.weighted(problem.gradient(offset + constant[:, None])))[0]

    hessian = jax.lax.stop_gradient(jax.jacrev(gradient)(found.point))
    slope = gradient(found.point)
    step = linalg.least_norm_solve(hessian[..., None], slope[:, None])[:, 0]
    return found._replace(point=found.point - jnp.where(found.is_stranded, 0, step))


def best_constant(
    problem: Problem, offset: Margins, guesses: Float[Array, "guesses outputs"]
) -> Point:
    """The minimum below the best of the guesses; NaN if there is none."""
    found = with_derivative(track_intercept, _newton_step, problem, offset, guesses)
    return jnp.where(found.is_finite & ~found.is_unbounded, found.point, jnp.nan)
