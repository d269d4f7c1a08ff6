"""The intercept as a differentiable function of a task's weights, offsets and hyperparameters."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxboost.boosting.autodiff import with_derivative
from jaxboost.boosting.loss import BoundLoss
from jaxboost.objectives.bound import Margins
from jaxboost.objectives.intercept.tracking import Intercept, Point
from jaxboost.training.start import track_intercept
from jaxboost.trees import linalg


def _newton_step(minimum: Intercept, loss: BoundLoss, offset: Margins, _: Array) -> Intercept:
    """Take one more Newton step, which at a minimum has the minimum's derivative."""

    def gradient(constant: Point) -> Point:
        return loss.sum(loss.weighted(loss.gradient(offset + constant[:, None])))

    hessian = jax.lax.stop_gradient(jax.jacrev(gradient)(minimum.point))
    slope = gradient(minimum.point)
    step = linalg.least_norm_solve(hessian[..., None], slope[:, None])[:, 0]
    return minimum._replace(point=minimum.point - jnp.where(minimum.is_stranded, 0, step))


def best_constant(
    loss: BoundLoss, offset: Margins, guesses: Float[Array, "guesses outputs"]
) -> Point:
    """Find the minimum below the best of the guesses; NaN if there is none."""
    minimum = with_derivative(track_intercept, _newton_step, loss, offset, guesses)
    return jnp.where(minimum.is_finite & ~minimum.is_unbounded, minimum.point, jnp.nan)
