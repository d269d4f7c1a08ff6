"""Getting a loss that couples rows past a tie or a kink, where checked steps stall.

There no step along the gradient need lower the loss, however short. Unchecked steps still reach the
minimum if their length is reduced whenever progress ends. That is the subgradient method.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxboost.boosting.autodiff import safe_divide
from jaxboost.boosting.loss import BoundLoss, PerOutput, Scalar, diagonal
from jaxboost.boosting.trust_state import TrustState
from jaxboost.objectives.bound import Margins

_COLLAPSED_RADIUS = 1 / 64  # as a share of the natural step
_PATIENCE = 10  # rounds without a new lowest loss, after which the radius is halved
_REGROWTH = 1.05  # of the radius, at each new lowest loss


class NaturalStep(NamedTuple):
    length: PerOutput
    stake: Scalar  # what the loss would gain if every row went so far downhill


def natural_step(loss: BoundLoss, margins: Margins) -> NaturalStep:
    """Estimate a typical row's step, without moving it.

    It is Newton's, or if that is longer twice Polyak's, over which the loss would fall to 0.
    """
    loss, margins = lax.stop_gradient((loss, margins))
    terms = loss.expand(margins)
    h = diagonal(terms.curvature)
    steepness, curvature = loss.sums(
        loss.weighted(jnp.abs(terms.gradient)),
        loss.weighted(jnp.where(jnp.isfinite(h), jnp.abs(h), 0)),
    )
    loss_size = loss.sum(loss.weighted(jnp.abs(terms.value)))
    newton_step = safe_divide(steepness, curvature, jnp.inf)
    polyak_step = safe_divide(loss_size, steepness, 0)
    length = jnp.minimum(newton_step, 2 * polyak_step)
    return NaturalStep(length, (steepness * length).sum())


def past_stalls(before: TrustState, after: TrustState, natural: NaturalStep) -> TrustState:
    """Choose the next state: the trust region's until its radius collapses, and then this one's."""
    longest = jnp.where(natural.length > 0, natural.length, before.radius)
    stalls_now = jnp.any(after.radius < _COLLAPSED_RADIUS * natural.length)
    infinity = jnp.full_like(after.age, jnp.inf)
    begun = after._replace(
        radius=longest, age=infinity, has_stalled=jnp.bool_(True), lowest_loss=infinity
    )

    is_lowest = after.last_loss < before.lowest_loss
    n_rounds = jnp.where(is_lowest, 0, before.rounds_since_lowest + 1)
    is_on_plateau = n_rounds >= _PATIENCE
    factor = jnp.where(is_on_plateau, 0.5, jnp.where(is_lowest, _REGROWTH, 1))
    continued = after._replace(
        radius=jnp.clip(factor * before.radius, longest * 1e-9, longest),
        lowest_loss=jnp.minimum(after.last_loss, before.lowest_loss),
        rounds_since_lowest=jnp.where(is_on_plateau, 0, n_rounds),
    )
    unless_stalled = jax.tree.map(functools.partial(jnp.where, stalls_now), begun, after)
    return jax.tree.map(functools.partial(jnp.where, before.has_stalled), continued, unless_stalled)
