"""Update rules: how a loss's derivatives become splits and leaf values.

Here are the contract and the classical rules. `trust_region` has the default.
"""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.boosting.leaves import Proposal, Values, materialised, search_leaves, search_round
from jaxboost.boosting.params import Settings
from jaxboost.boosting.parts import RowPart
from jaxboost.boosting.problem import Curvature, Margins, Problem, diagonal, with_diagonal
from jaxboost.boosting.tangents import quotient
from jaxboost.objectives.safeguards import SAFEGUARDS
from jaxboost.objectives.tracing import Traced
from jaxboost.trees import linalg
from jaxboost.trees.penalties import Penalties

Memory = Float[Array, "outputs fields"]
Notes = dict[str, Array]  # for the history: what the safeguards did

LEAST_GAIN = 1e-6  # XGBoost's
_SEARCH_TRIALS = 20


class Target(NamedTuple):
    """What a round's trees are fitted to, before weighting."""

    gradient: Margins
    split_curvature: Curvature
    leaf_curvature: Curvature | None  # None if it is the same
    penalties: Penalties
    memory: Memory
    notes: Notes


class Outcome(NamedTuple):
    values: Values  # shrinkage included
    total_loss: Float[Array, ""]  # once they are added
    memory: Memory
    notes: Notes


class Update(Protocol):
    """Rules are compared and hashed to find compiled code."""

    @property
    def checks_steps(self) -> bool:
        """Whether a step that raises the loss is to be shortened."""

    def remember(self, memory: Memory, stretch: Array, settings: Settings) -> Memory:
        """The memory after a round that took this multiple of the steps that it was offered."""

    def init(self, problem: Problem, margins: Margins) -> Memory:
        """What the rule knows before the first round."""

    def explored(self, memory: np.ndarray, problem: Problem, margins: np.ndarray) -> np.ndarray:
        """The first memory, with whatever the rule finds out about the loss on the host."""

    def can_use(self, memory: np.ndarray) -> bool:
        """Whether a memory from a model's file has all that the rule needs."""

    def specialised(self, memory: np.ndarray) -> "Update":
        """The rule to compile for the rounds, given the first memory."""

    def target(
        self, problem: Problem, settings: Settings, memory: Memory, margins: Margins, round_: Array
    ) -> Target:
        """What the trees are fitted to."""

    def settle(self, proposal: Proposal, settings: Settings, memory: Memory) -> Outcome:
        """Fix the leaf values."""


def searched(proposal: Proposal, line_search: str | None) -> Values:
    """The steps after the search that the user asked for, which ignores λ and α."""
    if line_search == "leaf":
        return search_leaves(proposal, False, _SEARCH_TRIALS)
    return search_round(proposal, _SEARCH_TRIALS) if line_search else proposal.steps


def xgboost_penalties(settings: Settings, n_outputs: int) -> Penalties:
    penalties = Penalties(
        l2=settings.reg_lambda,
        l1=settings.reg_alpha,
        max_step=jnp.where(settings.max_delta_step > 0, settings.max_delta_step, jnp.inf),
        min_curvature=settings.min_child_weight,
        min_ranked=settings.min_child_weight,
        emphasis=jnp.ones_like(settings.gamma),
        min_count=settings.min_child_samples,
        min_gain=jnp.maximum(settings.gamma, LEAST_GAIN),
        min_relative_gain=jnp.zeros_like(settings.gamma),
    )
    return Penalties(*(jnp.full(n_outputs, penalty) for penalty in penalties))


@dataclasses.dataclass(frozen=True)
class Classical:
    """The classical steps and a user's own: taken on trust, in XGBoost's units."""

    rule: str | RowPart
    safeguard: str | Traced  # a user's is a function of one entry of g and of h
    line_search: str | None
    checks_steps: bool = False

    def remember(self, memory: Memory, stretch: Array, settings: Settings) -> Memory:
        return memory

    @property
    def has_floor(self) -> bool:
        return self.rule in ("newton", "hybrid") and self.safeguard in ("clip", "abs", "damp")

    def init(self, problem: Problem, margins: Margins) -> Memory:
        return jnp.zeros((len(margins), 0), margins.dtype)

    def explored(self, memory: np.ndarray, problem: Problem, margins: np.ndarray) -> np.ndarray:
        return memory

    def can_use(self, memory: np.ndarray) -> bool:
        return True

    def specialised(self, memory: np.ndarray) -> "Classical":
        return self

    def target(
        self, problem: Problem, settings: Settings, memory: Memory, margins: Margins, round_: Array
    ) -> Target:
        terms = problem.expand(margins)
        g, h = terms.gradient, diagonal(terms.curvature)
        penalties, ones = xgboost_penalties(settings, len(g)), jnp.ones_like(g)
        if isinstance(self.rule, RowPart):
            g, h, *for_leaves = self.rule(problem.rows, margins, round_, g, h)
            return Target(g, h, for_leaves[0] if for_leaves else None, penalties, memory, {})
        if self.rule == "gradient":
            return Target(g, ones, None, penalties, memory, {})
        if self.rule == "natural":
            natural = (
                linalg.solve(terms.curvature, g)[0]
                if terms.curvature.ndim == 3
                else quotient(g, h, 0)
            )
            return Target(
                jnp.where(jnp.isfinite(h), natural, jnp.nan), ones, None, penalties, memory, {}
            )
        if isinstance(self.safeguard, str):
            safe = SAFEGUARDS[self.safeguard](h, settings.hessian_floor, problem.least(h))
        else:
            safe = jax.vmap(jax.vmap(self.safeguard))(g, h)
        changed = problem.total(problem.weighted((safe != h).astype(h.dtype)))[0]
        notes, curvature = (
            {"guarded": changed / problem.rows.total_weight},
            with_diagonal(terms.curvature, safe),
        )
        if self.rule == "newton":
            return Target(g, curvature, None, penalties, memory, notes)
        return Target(g, ones, curvature, penalties, memory, notes)

    def settle(self, proposal: Proposal, settings: Settings, memory: Memory) -> Outcome:
        values = materialised(
            settings.learning_rate * proposal.constrained(searched(proposal, self.line_search))
        )
        return Outcome(values, proposal.problem.total(proposal.losses_after(values))[0], memory, {})
