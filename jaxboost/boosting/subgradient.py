"""Getting a loss that couples rows past a tie or a kink, where checked steps stall.

There no step along the gradient need lower the loss, however short. Unchecked steps still reach the
minimum if their length is reduced whenever progress ends. That is the subgradient method.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxboost.boosting.problem import Margins, Problem, diagonal
from jaxboost.boosting.tangents import held_fixed, quotient
from jaxboost.boosting.trust_memory import (
    AGE,
    HAS_STALLED,
    LOSS,
    LOWEST_LOSS,
    RADIUS,
    ROUNDS_SINCE_LOWEST,
    updated,
)
from jaxboost.boosting.updates import Memory

_COLLAPSED_RADIUS = 1 / 64  # as a share of the natural step
_PATIENCE = 10  # rounds without a new lowest loss, after which the radius is halved
_REGROWTH = 1.05  # of the radius, at each new lowest loss


class NaturalStep(NamedTuple):
    length: Float[Array, " outputs"]
    stake: Float[Array, ""]  # what the loss would gain if every row went so far downhill


def natural_step(problem: Problem, margins: Margins) -> NaturalStep:
    """A typical row's step, found without moving it.

    It is Newton's, or if that is longer twice Polyak's, over which the loss would fall to 0.
    """
    problem, margins = held_fixed((problem, margins))
    terms = problem.expand(margins)
    h = diagonal(terms.curvature)
    gradient_size, curvature = problem.total(
        problem.weighted(jnp.abs(terms.gradient)),
        problem.weighted(jnp.where(jnp.isfinite(h), jnp.abs(h), 0)),
    )
    loss_size = problem.total(problem.weighted(jnp.abs(terms.value)))[0]
    newton = quotient(gradient_size, curvature, jnp.inf)
    polyak = quotient(loss_size, gradient_size, 0)
    length = jnp.minimum(newton, 2 * polyak)
    return NaturalStep(length, (gradient_size * length).sum())


def past_stalls(before: Memory, after: Memory, natural: NaturalStep) -> Memory:
    """The memory after a round: the trust region's, until its radius collapses; then this one's."""
    had_stalled = before[0, HAS_STALLED] > 0
    stalls_now = ~had_stalled & jnp.any(after[:, RADIUS] < _COLLAPSED_RADIUS * natural.length)
    longest = jnp.where(natural.length > 0, natural.length, before[:, RADIUS])
    begun = updated(after, {RADIUS: longest, AGE: jnp.inf, HAS_STALLED: 1, LOWEST_LOSS: jnp.inf})

    is_lowest = after[0, LOSS] < before[0, LOWEST_LOSS]
    n_rounds = jnp.where(is_lowest, 0, before[0, ROUNDS_SINCE_LOWEST] + 1)
    is_on_plateau = n_rounds >= _PATIENCE
    factor = jnp.where(is_on_plateau, 0.5, jnp.where(is_lowest, _REGROWTH, 1))
    fields = {
        RADIUS: jnp.clip(factor * before[:, RADIUS], longest * 1e-9, longest),
        LOWEST_LOSS: jnp.minimum(after[0, LOSS], before[0, LOWEST_LOSS]),
        ROUNDS_SINCE_LOWEST: jnp.where(is_on_plateau, 0, n_rounds),
    }
    return jnp.where(had_stalled, updated(after, fields), jnp.where(stalls_now, begun, after))
