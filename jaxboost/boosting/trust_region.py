"""`update="auto"`: Newton steps kept safe by the true loss. `docs/updates.md` gives the reasons."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxboost.boosting.joint_leaves import solve_jointly
from jaxboost.boosting.leaves import (
    Proposal,
    Values,
    halve_harmful,
    keep_inside,
    search_leaves,
    search_round,
)
from jaxboost.boosting.params import Settings
from jaxboost.boosting.problem import (
    Curvature,
    Margins,
    Problem,
    diagonal,
    map_first_axis,
    not_before,
    shifted,
    with_diagonal,
)
from jaxboost.boosting.survey import survey
from jaxboost.boosting.tangents import bounded_loop, held_fixed, quotient
from jaxboost.boosting.traits import find_traits
from jaxboost.boosting.updates import Memory, Outcome, Target, searched, xgboost_penalties
from jaxboost.objectives.bound import VALUE_ONLY

PerOutput = Float[Array, " outputs"]
# Gives the safe gradient and curvature, for a pass over the rows that follows its argument.
Terms = Callable[[Array], tuple[Margins, Curvature]]

# The fields of the memory. From IS_ROUGH on, they are the same for every output.
RADIUS, REACH, UNIT, EMPHASIS, IS_ROUGH = range(5)
AGE = 5  # the sum of the learning rates since UNIT and EMPHASIS were measured
LOSS = 6  # the total after the last round, or -inf before the first
HAS_EDGE = 7
FOLLOWS_GRADIENT = 8  # whether steps are taken without the approval of the loss's value
LOWEST_LOSS = 9  # since that began
ROUNDS_SINCE_LOWEST = 10
N_FIELDS = 11

# These four were tuned on `experiments.gauntlet`.
_CAUTION = 30.0  # brings the penalty unit of log loss to 1 or a little more; XGBoost's is 1
_ROUGH_UNIT_ROWS = 4.0
_ROUGH_BOLDNESS = 1.5  # a rough loss's radius settles where the search shortens steps this much
_MAX_UNIT_SHARE = 1 / 16  # of all curvature, so that a few steep rows cannot forbid every split
_ROWS_PER_CATEGORY = 4.0
_MAX_AGE = 0.45
_MEASURED_ROWS = 1 << 20
_LEAST_RELATIVE_GAIN = 1e-6
_SEARCH_TRIALS = 3
_STALLED_RADIUS = 1 / 64  # as a share of the natural step
_PATIENCE = 10  # rounds without a new lowest loss, after which unchecked steps are halved
_EDGE_OCTAVES = 16
_EDGE_BISECTIONS = 4
_EDGE_SHARE = 0.5
_LEAST_RADIUS = 1e-9  # as a share of the reach


def _slope_across(
    problem: Problem, margins: Margins, gradient: Margins, width: PerOutput
) -> Margins:
    """Each row's mean slope over an interval, which sees past kinks and narrow dips."""
    rounding = 16 * jnp.finfo(margins.dtype).eps

    def one_output(own: tuple[Array, Array, Array]) -> Array:
        output, slope, half = own
        above, below = (
            problem.expand(shifted(margins, output, shift), VALUE_ONLY).value
            for shift in (half, -half)
        )
        secant = (above - below) / (2 * half)
        is_resolved = (half > rounding * jnp.abs(margins[output])) & (
            jnp.abs(above - below) >= rounding * jnp.abs(above)
        )
        return jnp.where(jnp.isfinite(secant) & jnp.isfinite(slope) & is_resolved, secant, slope)

    return map_first_axis(one_output, (jnp.arange(len(margins)), gradient, width / 2))


def _radius_inside(
    problem: Problem, margins: Margins, gradient: Margins, radius: PerOutput
) -> Margins:
    """Each row's own radius: no more than half its way downhill to the edge of the loss's domain.

    The curvature |g| / radius then acts as a barrier, as in an interior-point method. Trees learn
    to split the rows near the edge from the others, which stay free to move.
    """
    problem, margins, gradient, fixed_radius = held_fixed((problem, margins, gradient, radius))

    def one_output(arguments: tuple[Array, Array, Array]) -> Array:
        output, slope, longest = arguments

        def bisect(turn: Array, octaves: Array) -> Array:
            stride = _EDGE_OCTAVES >> (turn + 1)
            shift = -jnp.sign(slope) * jnp.ldexp(longest / _EDGE_SHARE, octaves + stride)
            is_inside = jnp.isfinite(problem.losses(shifted(margins, output, shift)))
            return jnp.where(is_inside, octaves + stride, octaves)

        nearest = jnp.full(slope.shape, 1 - _EDGE_OCTAVES)
        return lax.fori_loop(0, _EDGE_BISECTIONS, bisect, nearest)

    octaves = map_first_axis(one_output, (jnp.arange(len(margins)), gradient, fixed_radius))
    return radius[:, None] * jnp.ldexp(jnp.ones_like(margins), octaves)


def _natural_step(problem: Problem, margins: Margins) -> tuple[PerOutput, PerOutput]:
    """A typical row's step, found without moving it; and the gradient's total size.

    The step is Newton's, or if that is far longer Polyak's, over which the loss would fall to 0.
    """
    terms = held_fixed(problem).expand(lax.stop_gradient(margins))
    h = diagonal(terms.curvature)
    mass, curvature = problem.total(
        problem.weighted(jnp.abs(terms.gradient)),
        problem.weighted(jnp.where(jnp.isfinite(h), jnp.abs(h), 0)),
    )
    loss = problem.total(problem.weighted(jnp.abs(terms.value)))[0]
    step = jnp.minimum(quotient(mass, curvature, jnp.inf), 2 * quotient(loss, mass, 0))
    return lax.stop_gradient((step, mass))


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
        fields = {
            RADIUS: radius,
            REACH: reach,
            IS_ROUGH: is_rough,
            AGE: jnp.inf,
            LOSS: -jnp.inf,
            HAS_EDGE: self.has_edge,
            FOLLOWS_GRADIENT: self.has_own_gradient,
        }
        return _updated(jnp.zeros((len(margins), N_FIELDS), margins.dtype), fields)

    def explored(self, memory: np.ndarray, problem: Problem, margins: np.ndarray) -> np.ndarray:
        traits = find_traits(problem, margins, memory[:, REACH])
        memory = memory.copy()
        memory[:, HAS_EDGE], memory[:, FOLLOWS_GRADIENT] = traits.has_edge, traits.has_own_gradient
        return memory

    def can_use(self, memory: np.ndarray) -> bool:
        return memory.shape[1] == N_FIELDS

    def specialised(self, memory: np.ndarray) -> "TrustRegion":
        return dataclasses.replace(
            self,
            is_rough=bool(memory[0, IS_ROUGH]),
            has_edge=bool(memory[0, HAS_EDGE]),
            has_own_gradient=bool(memory[0, FOLLOWS_GRADIENT] == 1),
        )

    def quadratic(
        self, problem: Problem, margins: Margins, memory: Memory
    ) -> tuple[Margins, Curvature]:
        """Each row's gradient and curvature, made safe."""
        _, g, h, _ = problem.expand(margins)
        radius = memory[:, RADIUS]
        if self.is_rough and problem.is_separable and not self.has_own_gradient:
            g = _slope_across(problem, margins, g, radius)
        # An infinite Hessian, as of |r|**1.5 at 0, says nothing about a step of any length.
        h = jnp.where(jnp.isfinite(h), h, 0)
        if self.is_rough:
            uses_hessian = not problem.is_separable and memory[0, FOLLOWS_GRADIENT] > 0
            h = jnp.where(uses_hessian, h, 0)
        row_radius = radius[:, None]
        if self.has_edge:
            row_radius = _radius_inside(problem, margins, g, radius)
        return g, with_diagonal(h, jnp.maximum(diagonal(h), jnp.abs(g) * (1 / row_radius)))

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
        if self.is_rough:
            typical *= _ROUGH_UNIT_ROWS
        else:
            typical += _CAUTION * dispersion * (1 / memory[:, REACH]) ** 2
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
        return _updated(memory, {UNIT: unit, EMPHASIS: emphasis, AGE: 0})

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
        return jnp.where(memory[0, FOLLOWS_GRADIENT] > 0, proposal.steps, steps)

    def settle(self, proposal: Proposal, settings: Settings, memory: Memory) -> Outcome:
        problem, rate = proposal.problem, settings.learning_rate
        values = rate * proposal.constrained(self._steps(proposal, memory))
        if self.has_edge and proposal.monotony is None:
            values = keep_inside(proposal, values)
        tolerance: Array | float = jnp.inf if self.has_own_gradient else 0.0
        if not problem.is_separable:
            natural_step, mass = _natural_step(problem, proposal.margins)
            tolerance = jnp.where(memory[0, FOLLOWS_GRADIENT] > 0, mass @ natural_step, 0)
        before = -jnp.inf if proposal.has_drifted else memory[0, LOSS]
        enough = jnp.maximum(0.75 - rate, 0.25)
        verified = halve_harmful(proposal, values, before, enough, tolerance)

        lengths = (verified.values, rate * proposal.steps)
        taken, proposed = problem.total_of_nodes(
            *(jnp.abs(proposal.gradients * length) for length in lengths)
        )
        stretch = quotient(taken, proposed, 1)
        remembered = self.remember(memory, stretch, settings, jnp.abs(proposal.steps).max(axis=1))
        remembered = _updated(remembered, {LOSS: verified.total_loss})
        notes = {"stretch": stretch, "halvings": verified.halvings}
        if self.has_own_gradient or not problem.is_separable:
            notes["unchecked"] = jnp.minimum(memory[0, FOLLOWS_GRADIENT], 1)
        if not problem.is_separable:
            remembered = _past_stalls(memory, remembered, natural_step)
        return Outcome(verified.values, verified.total_loss, remembered, notes)

    def remember(
        self, memory: Memory, stretch: Array, settings: Settings, longest=jnp.inf
    ) -> Memory:
        is_searched = self.is_rough and not self.has_own_gradient
        radius = self.next_radius(memory, stretch * (_ROUGH_BOLDNESS if is_searched else 1))
        if not self.is_rough:
            # A radius far beyond the steps would take many rounds to come down to them.
            is_refused = (stretch < 0.3) & (longest > 0)
            radius = jnp.where(is_refused, jnp.minimum(radius, longest / 2), radius)
        # Scales that were measured at another radius are out of date.
        drift = jnp.abs(jnp.log(radius / memory[:, RADIUS])).max()
        return _updated(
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


def _past_stalls(before: Memory, after: Memory, natural_step: PerOutput) -> Memory:
    """Switch a loss that couples rows to the subgradient method once its radius has collapsed.

    At a tie or a kink between rows no step along the gradient need lower the loss, however short.
    Steps of a fixed length still get there (Shor 1985), so long as the length is reduced whenever
    progress ends.
    """
    was_following = before[0, FOLLOWS_GRADIENT] > 0
    has_stalled = ~was_following & jnp.any(after[:, RADIUS] < _STALLED_RADIUS * natural_step)
    is_lowest = after[0, LOSS] < before[0, LOWEST_LOSS]
    n_rounds = jnp.where(is_lowest, 0, before[0, ROUNDS_SINCE_LOWEST] + 1)
    has_plateaued = n_rounds >= _PATIENCE
    factor = jnp.where(has_plateaued, 0.5, jnp.where(is_lowest, 1.05, 1))
    usable_step = jnp.where(natural_step > 0, natural_step, before[:, RADIUS])
    radius = jnp.where(
        has_stalled, usable_step, jnp.minimum(factor * before[:, RADIUS], usable_step)
    )
    fields = {
        RADIUS: radius,
        REACH: jnp.maximum(before[:, REACH], radius),
        AGE: jnp.where(has_stalled, jnp.inf, after[:, AGE]),
        FOLLOWS_GRADIENT: 2,
        LOWEST_LOSS: jnp.where(
            has_stalled, jnp.inf, jnp.minimum(after[0, LOSS], before[0, LOWEST_LOSS])
        ),
        ROUNDS_SINCE_LOWEST: jnp.where(has_stalled | has_plateaued, 0, n_rounds),
    }
    return jnp.where(was_following | has_stalled, _updated(after, fields), after)


def _updated(memory: Memory, fields: dict[int, Any]) -> Memory:
    columns = [fields.get(index, memory[:, index]) for index in range(memory.shape[1])]
    return jnp.stack(
        [jnp.broadcast_to(own, len(memory)).astype(memory.dtype) for own in columns], axis=1
    )
