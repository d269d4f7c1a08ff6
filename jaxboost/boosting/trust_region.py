"""`update="auto"`: Newton steps kept safe by the true loss. `docs/updates.md` gives the reasons."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxboost.boosting.domain import keep_inside, radius_inside
from jaxboost.boosting.joint_leaves import solve_jointly
from jaxboost.boosting.leaves import (
    Proposal,
    Values,
    halve_harmful,
    search_leaves,
    search_round,
)
from jaxboost.boosting.params import Settings
from jaxboost.boosting.problem import (
    Curvature,
    Margins,
    Problem,
    diagonal,
    not_before,
    with_diagonal,
)
from jaxboost.boosting.secants import curvatures_across, slopes_across
from jaxboost.boosting.subgradient import natural_step, past_stalls
from jaxboost.boosting.survey import survey
from jaxboost.boosting.tangents import bounded_loop, quotient
from jaxboost.boosting.traits import find_traits
from jaxboost.boosting.trust_memory import (
    AGE,
    EMPHASIS,
    HAS_EDGE,
    HAS_OWN_GRADIENT,
    HAS_STALLED,
    IS_ROUGH,
    LOSS,
    N_FIELDS,
    RADIUS,
    REACH,
    UNIT,
    updated,
)
from jaxboost.boosting.updates import Memory, Outcome, Target, searched, xgboost_penalties

PerOutput = Float[Array, " outputs"]
# Gives the safe gradient and curvature, for a pass over the rows that follows its argument.
Terms = Callable[[Array], tuple[Margins, Curvature]]

# These four were tuned on `experiments.gauntlet`.
_CAUTION = 30.0  # brings the penalty unit of log loss to 1 or a little more; XGBoost's is 1
_ROUGH_UNIT_ROWS = 4.0
_ROUGH_BOLDNESS = 1.5  # a rough loss's radius settles where the search shortens steps this much
_MAX_UNIT_SHARE = 1 / 16  # of all curvature, so that a few steep rows cannot forbid every split

_EDGE_REACH = 0.7  # in typical steps; tuned on `experiments.generated`
_ROWS_PER_CATEGORY = 4.0
_MAX_AGE = 0.45
_MEASURED_ROWS = 1 << 20
_LEAST_RELATIVE_GAIN = 1e-6
_SEARCH_TRIALS = 3
_HELD_BACK = 0.25  # of the other leaves' stretch; below this, leaves on kinks are left out of it
_KINK_STRETCH = 1 / 32  # a searched step that comes out this short was refused at any length
_REFUSED_STRETCH = 0.3  # steps were halved more than once
_LEAST_RADIUS = 1e-9  # as a share of the reach


@dataclasses.dataclass(frozen=True)
class TrustRegion:
    """No row's curvature is less than |g| / radius, so no leaf steps further than the radius.

    Attributes:
        is_rough: Whether the Hessian says little about a useful step, as at a kink.
        has_edge: Whether the loss's domain ends near the margins.
        has_own_gradient: Whether the loss's value does not fall where its gradient says it will.
    """

    line_search: str | None
    is_rough: bool = False
    has_edge: bool = False
    has_own_gradient: bool = False
    checks_steps: bool = True

    def init(self, problem: Problem, margins: Margins) -> Memory:
        radius, reach, is_rough = survey(problem, margins)
        fields: dict[int, ArrayLike] = {
            RADIUS: radius,
            REACH: reach,
            IS_ROUGH: is_rough,
            AGE: jnp.inf,
            LOSS: -jnp.inf,
            HAS_EDGE: self.has_edge,
            HAS_OWN_GRADIENT: self.has_own_gradient,
        }
        return updated(jnp.zeros((len(margins), N_FIELDS), margins.dtype), fields)

    def explored(self, memory: np.ndarray, problem: Problem, margins: np.ndarray) -> np.ndarray:
        traits = find_traits(problem, margins, memory[:, REACH])
        memory = memory.copy()
        memory[:, HAS_EDGE] = traits.has_edge
        memory[:, HAS_OWN_GRADIENT] = traits.has_own_gradient
        return memory

    def can_use(self, memory: np.ndarray) -> bool:
        return memory.shape[1] == N_FIELDS

    def specialised(self, memory: np.ndarray) -> "TrustRegion":
        return dataclasses.replace(
            self,
            is_rough=bool(memory[0, IS_ROUGH]),
            has_edge=bool(memory[0, HAS_EDGE]),
            has_own_gradient=bool(memory[0, HAS_OWN_GRADIENT]),
        )

    def quadratic(
        self, problem: Problem, margins: Margins, memory: Memory
    ) -> tuple[Margins, Curvature]:
        """Each row's gradient and curvature, made safe."""
        terms, radius = problem.expand(margins), memory[:, RADIUS]
        g, steepness = terms.gradient, jnp.abs(terms.gradient)
        # An infinite Hessian, as of |r|**1.5 at 0, says nothing about a step of any length.
        h = jnp.where(jnp.isfinite(terms.curvature), terms.curvature, 0)
        has_stalled = memory[0, HAS_STALLED] > 0
        if not problem.is_separable:
            h = jnp.where(has_stalled | (not self.is_rough), h, 0)
            # A maximum gives most rows no gradient. Without curvature, they could form no leaf.
            mean = problem.total(problem.weighted(steepness))[0] / problem.rows.total_weight
            is_idle = (steepness == 0) & (has_stalled | self.is_rough)
            steepness = jnp.where(is_idle, mean[:, None], steepness)
        elif self.is_rough and self.has_own_gradient:
            # The survey took the radius from the loss's values, which here mean nothing.
            radius = jnp.maximum(radius, memory[:, REACH] / 4)
            h = with_diagonal(jnp.zeros_like(h), curvatures_across(problem, margins, g, radius))
        elif self.is_rough:
            h = jnp.zeros_like(h)
            g, steepness = slopes_across(problem, margins, terms, radius, has_stalled)
        row_radius = radius[:, None]
        if self.has_edge:
            row_radius = radius_inside(problem, margins, g, radius)
        return g, with_diagonal(h, jnp.maximum(diagonal(h), steepness * (1 / row_radius)))

    def scales(
        self, problem: Problem, memory: Memory, terms: Terms, stride: int = 1
    ) -> tuple[PerOutput, PerOutput]:
        """The penalty unit, and the emphasis that gives outputs an equal say in a shared tree.

        The unit is the curvature of a typical row, plus a prior that steps are well within the
        reach. The problem holds every `stride`th row.
        """
        (g, curvature), rows = terms(memory), problem.rows
        mass, total = problem.total(
            problem.weighted(jnp.abs(g)), problem.weighted(diagonal(curvature))
        )
        g, curvature = terms(mass)
        size, own = jnp.abs(g), diagonal(curvature)
        steps, squares = quotient(size, own, 0), size * (size * (1 / total)[:, None])
        total_step, dispersion = problem.total(problem.weighted(steps), problem.weighted(squares))
        typical = mass / total_step
        reach = memory[:, REACH]
        if self.has_edge:
            # An edge limits a typical step as a short reach would.
            reach = jnp.fmin(reach, _EDGE_REACH * mass / total)
        if self.is_rough and not self.has_edge:
            typical *= _ROUGH_UNIT_ROWS
        else:
            typical += _CAUTION * dispersion * (1 / reach) ** 2
        ceiling = stride * total * jnp.maximum(rows.row_weight / rows.total_weight, _MAX_UNIT_SHARE)
        at_stake = mass * (mass / total)
        emphasis = jnp.where(at_stake > 0, jnp.nanmean(at_stake) / at_stake, 1)
        return jnp.fmin(rows.row_weight * typical, ceiling), emphasis

    def _measure(
        self, context: tuple[Problem, Margins, tuple[Margins, Curvature]], memory: Memory
    ) -> Memory:
        problem, margins, quadratic = context
        n_rows = margins.shape[1] if problem.rows.shard is None else problem.rows.shard.n_padded
        stride = 1 + n_rows // _MEASURED_ROWS if problem.is_separable else 1
        sample, kept = problem._replace(rows=not_before(memory, problem.rows)).every(stride)

        def terms(after: Array) -> tuple[Margins, Curvature]:
            # What one fused pass can compute is better computed again than kept in memory.
            if len(margins) == 1 and problem.is_separable and not (self.is_rough or self.has_edge):
                own = not_before(after, margins)[:, kept]
                return self.quadratic(sample, own, memory)
            g, curvature = not_before(after, quadratic)
            return g[..., kept], curvature[..., kept]

        unit, emphasis = self.scales(sample, memory, terms, stride)
        return updated(memory, {UNIT: unit, EMPHASIS: emphasis, AGE: 0})

    def target(
        self, problem: Problem, settings: Settings, memory: Memory, margins: Margins, round_: Array
    ) -> Target:
        radius = memory[:, RADIUS]
        quadratic = self.quadratic(problem, margins, memory)
        # This loop runs once or not at all. In a conditional, XLA would use only one core.
        memory = bounded_loop(
            lambda own: own[0, AGE] > _MAX_AGE,
            self._measure,
            (problem, margins, quadratic),
            memory,
            1,
        )
        plain, unit = xgboost_penalties(settings, len(margins)), memory[:, UNIT]
        # Where rows are plenty, a category needs a few before its own mean is believed.
        n_rows = problem.rows.total_weight / problem.rows.row_weight
        caution = jnp.clip(n_rows / 1000, 1, _ROWS_PER_CATEGORY)
        penalties = plain._replace(
            l2=plain.l2 * unit,
            min_curvature=plain.min_curvature * unit * (1 - 1e-4),  # one typical row is enough
            min_ranked=plain.min_ranked * unit * (1 - 1e-4) * caution,
            emphasis=memory[:, EMPHASIS],
            min_gain=jnp.full_like(unit, settings.gamma),
            min_relative_gain=jnp.full_like(unit, _LEAST_RELATIVE_GAIN),
        )
        return Target(*quadratic, None, penalties, memory, {"radius": radius, "penalty_unit": unit})

    def _steps(self, proposal: Proposal, memory: Memory) -> Values:
        if not proposal.problem.is_separable:
            proposal = proposal._replace(steps=solve_jointly(proposal, memory[:, RADIUS]))
        if self.has_own_gradient:
            return proposal.steps
        if self.line_search or not self.is_rough:
            steps = searched(proposal, self.line_search)
        elif proposal.problem.is_separable:
            steps = search_leaves(proposal, True, _SEARCH_TRIALS)
        else:
            steps = search_round(proposal, _SEARCH_TRIALS)
        if proposal.problem.is_separable:
            return steps
        return jnp.where(memory[0, HAS_STALLED] > 0, proposal.steps, steps)

    def settle(self, proposal: Proposal, settings: Settings, memory: Memory) -> Outcome:
        problem, rate = proposal.problem, settings.learning_rate
        values = rate * proposal.constrained(self._steps(proposal, memory))
        if self.has_edge and proposal.monotony is None:
            values = keep_inside(proposal, values)
        tolerance: Array | float = jnp.inf if self.has_own_gradient else 0.0
        if not problem.is_separable:
            natural = natural_step(problem, proposal.margins)
            tolerance = memory[0, HAS_STALLED] * natural.stake
        before = -jnp.inf if proposal.has_drifted else memory[0, LOSS]
        enough = jnp.maximum(0.75 - rate, 0.25)
        verified = halve_harmful(proposal, values, before, enough, tolerance)

        stretch = self._stretch(proposal, verified.values, rate, memory)
        remembered = self.remember(self._within_steps(memory, proposal, stretch), stretch, settings)
        remembered = updated(remembered, {LOSS: verified.total_loss})
        notes = {"stretch": stretch, "halvings": verified.halvings}
        if self.has_own_gradient or not problem.is_separable:
            notes["unchecked"] = memory[0, HAS_OWN_GRADIENT] + memory[0, HAS_STALLED]
        if not problem.is_separable:
            remembered = past_stalls(memory, remembered, natural)
        elif self.is_rough and not self.has_own_gradient:
            has_stalled = (memory[0, HAS_STALLED] > 0) | (stretch.max() < _KINK_STRETCH)
            remembered = updated(remembered, {HAS_STALLED: has_stalled})
        return Outcome(verified.values, verified.total_loss, remembered, notes)

    def _stretch(
        self, proposal: Proposal, values: Values, rate: Array, memory: Memory
    ) -> PerOutput:
        """The steps that were taken, as a multiple of those proposed, weighted by their gains."""
        taken = jnp.abs(proposal.gradients * values)
        proposed = jnp.abs(proposal.gradients * (rate * proposal.steps))

        def stretch_among(is_counted: Array | bool, otherwise: Array | float) -> PerOutput:
            sums = proposal.problem.total_of_nodes(taken * is_counted, proposed * is_counted)
            return quotient(sums[0], sums[1], otherwise)

        # After a stall, rows near a kink propose no step until the radius is less than that gap.
        stretch = stretch_among(True, 1 - memory[0, HAS_STALLED])
        if not self.is_rough:
            return stretch
        # A leaf on a kink refuses a step of any length, which is no reason to hold the others back.
        of_free = stretch_among(taken > _KINK_STRETCH * proposed, 0)
        return jnp.where(stretch < _HELD_BACK * of_free, of_free, stretch)

    def _within_steps(self, memory: Memory, proposal: Proposal, stretch: PerOutput) -> Memory:
        """Bring the radius down to steps that were refused, from wherever far beyond them it is."""
        if self.is_rough:
            return memory
        longest = jnp.abs(proposal.steps).max(axis=1)
        is_refused = (stretch < _REFUSED_STRETCH) & (longest > 0)
        radius = jnp.minimum(memory[:, RADIUS], jnp.where(is_refused, longest, jnp.inf))
        return updated(memory, {RADIUS: radius})

    def remember(self, memory: Memory, stretch: Array, settings: Settings) -> Memory:
        is_searched = self.is_rough and not self.has_own_gradient
        radius = self.next_radius(memory, stretch * (_ROUGH_BOLDNESS if is_searched else 1))
        # Scales that were measured at another radius are out of date.
        drift = jnp.abs(jnp.log(radius / memory[:, RADIUS])).max()
        return updated(
            memory, {RADIUS: radius, AGE: memory[:, AGE] + settings.learning_rate + drift}
        )

    def next_radius(self, memory: Memory, stretch: PerOutput) -> PerOutput:
        """`stretch` is how much longer the steps should have been."""
        radius, reach = memory[:, RADIUS], memory[:, REACH]
        if self.is_rough:
            radius = radius * jnp.sqrt(jnp.clip(stretch, 0.25, 4))
        else:
            radius = jnp.minimum(radius * jnp.clip(1.5 * stretch, 0.5, 1.5), reach)
        return jnp.clip(radius, _LEAST_RADIUS * jnp.minimum(reach, 1), 1e30)
