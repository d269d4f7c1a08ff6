"""From the parameters of `train` to what holds a tree back."""

import jax
import jax.numpy as jnp

from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.loss import BoundLoss, PerOutput, diagonal
from jaxboost.boosting.parts import Quadratic
from jaxboost.trees.penalties import Penalties

MIN_GAIN = 1e-6  # XGBoost's


def xgboost_penalties(hyper: Hyperparams, n_outputs: int) -> Penalties:
    """Take the parameters as they stand, in the units of the loss, as XGBoost does."""
    penalties = Penalties(
        l2=hyper.reg_lambda,
        l1=hyper.reg_alpha,
        max_step=jnp.where(hyper.max_delta_step > 0, hyper.max_delta_step, jnp.inf),
        min_curvature=hyper.min_child_weight,
        min_ranked=hyper.min_child_weight,
        emphasis=jnp.ones_like(hyper.gamma),
        min_count=hyper.min_child_samples,
        min_gain=jnp.maximum(hyper.gamma, MIN_GAIN),
        min_relative_gain=jnp.zeros_like(hyper.gamma),
    )
    return jax.tree.map(lambda penalty: jnp.full(n_outputs, penalty), penalties)


def equivalent_min_curvature(
    loss: BoundLoss, quadratic: Quadratic, hyper: Hyperparams
) -> PerOutput:
    """Compute the curvature of `min_equivalent_samples` mean rows (Sigrist 2021)."""
    total = loss.sum(loss.weighted(diagonal(quadratic.curvature)))
    share_of_one_row = loss.rows.row_weight / loss.rows.total_weight
    # Exactly that many equal rows must be enough, however the mean was rounded.
    return hyper.min_equivalent_samples * (1 - 1e-5) * total * share_of_one_row
