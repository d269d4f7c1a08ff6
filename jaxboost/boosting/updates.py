"""Update rules: how a loss's derivatives become splits and leaf values.

These are the three classical ones. `trust_region` has the default.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.params import Settings
from jaxboost.boosting.problem import Margins, PerRow, Problem
from jaxboost.objectives.safeguards import SAFEGUARDS
from jaxboost.objectives.tracing import Traced
from jaxboost.trees.gain import Penalties

Memory = Float[Array, "outputs fields"]
Values = Float[Array, "outputs nodes"]

_XGBOOST_LEAST_GAIN = 1e-6


class Target(NamedTuple):
    """What one tree is fitted to. Curvatures are not yet weighted."""

    split_curvature: PerRow
    leaf_curvature: PerRow | None  # None if it is the same
    penalties: Penalties
    notes: Any = None  # for the rule's own `settle`


class Proposal(NamedTuple):
    """A round's trees, with the steps that minimise the quadratic model of the loss."""

    leaves: Int32[Array, "outputs rows"]
    steps: Values
    sums: Float[Array, "outputs channels nodes"]
    penalties: Penalties
    notes: Any


class Outcome(NamedTuple):
    values: Values
    margins: Margins
    losses: PerRow | None  # weighted, for a rule that wants them next round
    total_loss: Float[Array, ""]
    memory: Memory


class Update(Protocol):
    """Rules are compared and hashed to find compiled code."""

    def init(self, problem: Problem, margins: Margins) -> tuple[Memory, PerRow | None]:
        """The first memory and losses."""

    def target(
        self,
        problem: Problem,
        settings: Settings,
        memory: Float[Array, " fields"],
        g: PerRow,
        h: PerRow,
    ) -> Target:
        """What the tree for one output is fitted to."""

    def settle(
        self,
        problem: Problem,
        settings: Settings,
        last: Outcome,
        sampled: Bool[Array, " rows"],
        proposal: Proposal,
    ) -> Outcome:
        """Fix the leaf values, shrinkage included, and take the step."""


def moved(margins: Margins, values: Values, leaves: Int32[Array, "outputs rows"]) -> Margins:
    def look_up(own_values: Array, own_leaves: Array) -> PerRow:
        return own_values.at[own_leaves].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return margins + jax.vmap(look_up)(values, leaves)


def xgboost_penalties(settings: Settings) -> Penalties:
    return Penalties(
        l2=settings.reg_lambda,
        l1=settings.reg_alpha,
        max_step=jnp.where(settings.max_delta_step > 0, settings.max_delta_step, jnp.inf),
        min_curvature=settings.min_child_weight,
        min_count=settings.min_child_samples,
        min_gain=jnp.maximum(settings.gamma, _XGBOOST_LEAST_GAIN),
        min_relative_gain=jnp.zeros_like(settings.gamma),
    )


@dataclasses.dataclass(frozen=True)
class Classical:
    """First- or second-order splits and leaves, taken on trust, in XGBoost's units."""

    second_order_splits: bool
    second_order_leaves: bool
    safeguard: str | Traced  # a user's is a function of one row's g and h

    def init(self, problem: Problem, margins: Margins) -> tuple[Memory, None]:
        return jnp.zeros((len(margins), 0), margins.dtype), None

    def target(
        self,
        problem: Problem,
        settings: Settings,
        memory: Float[Array, " fields"],
        g: PerRow,
        h: PerRow,
    ) -> Target:
        penalties, ones = xgboost_penalties(settings), jnp.ones_like(g)
        if not self.second_order_leaves:
            return Target(ones, None, penalties)
        if isinstance(self.safeguard, str):
            # Rows of weight 0 must not pass for the least convex.
            guard: Callable[..., PerRow] = SAFEGUARDS[self.safeguard]
            h = guard(jnp.where(problem.rows.weight > 0, h, jnp.inf), settings.hessian_floor)
        else:
            h = jax.vmap(self.safeguard)(g, h)
        return (
            Target(h, None, penalties) if self.second_order_splits else Target(ones, h, penalties)
        )

    def settle(
        self,
        problem: Problem,
        settings: Settings,
        last: Outcome,
        sampled: Bool[Array, " rows"],
        proposal: Proposal,
    ) -> Outcome:
        values = materialised(settings.learning_rate * proposal.steps)
        margins = moved(last.margins, values, proposal.leaves)
        return Outcome(
            values, margins, None, problem.total(problem.losses(margins))[0], last.memory
        )


def materialised(values: Values) -> Values:
    """Leaf values exactly as they will be stored.

    Left as a product, they could be fused into the addition to the margins without being rounded,
    and prediction would differ from training in the last bit.
    """
    return jnp.where(values == 0, 0, values)
