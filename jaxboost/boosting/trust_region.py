"""`update="auto"`: Newton steps kept safe by the true loss. `docs/updates.md` gives the reasons."""

import dataclasses
import os

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.boosting.leaves import Proposal, Values, halve_harmful, search_leaves, search_round
from jaxboost.boosting.params import Settings
from jaxboost.boosting.problem import (
    Margins,
    Problem,
    diagonal,
    map_first_axis,
    shifted,
    with_diagonal,
)
from jaxboost.boosting.survey import survey
from jaxboost.boosting.updates import Memory, Outcome, Target, searched, xgboost_penalties
from jaxboost.objectives.expansion import Expansion

PerOutput = Float[Array, " outputs"]

RADIUS, REACH, IS_ROUGH = range(3)  # the fields of the memory

_CAUTION = float(
    os.environ.get("K", 6)
)  # brings the penalty unit of log loss to about 1, which is XGBoost's
_MAX_UNIT_SHARE = 1 / 64  # of all curvature, so that a few steep rows cannot forbid every split
_LEAST_RELATIVE_GAIN = 1e-6
_SEARCH_TRIALS = int(os.environ.get("TRIALS", 3))
_LEAST_RADIUS = 1e-9  # as a share of the reach


def _slope_across(
    problem: Problem, margins: Margins, gradient: Margins, width: PerOutput
) -> Margins:
    """Each row's mean slope over an interval, which sees past kinks and narrow dips."""

    def one_output(own: tuple[Array, Array, Array]) -> Array:
        output, slope, half = own
        above, below = (
            problem.expand(shifted(margins, output, shift)).value for shift in (half, -half)
        )
        secant, rounding = (above - below) / (2 * half), 16 * jnp.finfo(margins.dtype).eps
        is_resolved = (half > rounding * jnp.abs(margins[output])) & (
            (jnp.abs(above - below) > rounding * jnp.abs(above)) | (above == 0)
        )
        return jnp.where(jnp.isfinite(secant) & jnp.isfinite(slope) & is_resolved, secant, slope)

    return map_first_axis(one_output, (jnp.arange(len(margins)), gradient, width / 2))


def _penalty_unit(
    problem: Problem, g: Margins, curvature: Margins, caution: PerOutput
) -> PerOutput:
    """The curvature of one typical row among those that are yet to be fitted."""
    size, rows = jnp.abs(g), problem.rows
    total = problem.total(problem.weighted(g), problem.weighted(curvature))[1]
    # Dividing by a power of two near the mean keeps the product below from overflowing.
    scale = jnp.ldexp(jnp.ones_like(total), jnp.frexp(total / rows.total_weight)[1])
    typical = (curvature + caution[:, None] * size) * (1 / scale)[:, None]
    mass, moment = problem.total(problem.weighted(size), problem.weighted(size * typical))
    ceiling = total * jnp.maximum(rows.row_weight / rows.total_weight, _MAX_UNIT_SHARE)
    return jnp.fmin(rows.row_weight * scale * (moment / mass), ceiling)


@dataclasses.dataclass(frozen=True)
class TrustRegion:
    """No row's curvature is less than |g| / radius, so no leaf steps further than the radius."""

    line_search: str | None
    shares_trees: bool
    is_rough: bool = False

    def init(self, problem: Problem, margins: Margins) -> Memory:
        radius, reach, is_rough = survey(problem, margins)
        return jnp.stack([radius, reach, jnp.full_like(reach, is_rough)], axis=1)

    def specialised(self, memory: np.ndarray) -> "TrustRegion":
        return dataclasses.replace(self, is_rough=bool(memory[0, IS_ROUGH]))

    def target(
        self,
        problem: Problem,
        settings: Settings,
        memory: Memory,
        margins: Margins,
        terms: Expansion,
    ) -> Target:
        radius, g = memory[:, RADIUS], terms.gradient
        if self.is_rough and problem.is_separable:
            g = _slope_across(problem, margins, g, radius)
        least = jnp.abs(g) * (1 / radius)[:, None]
        if self.is_rough:
            safe, curvature = least, with_diagonal(jnp.zeros_like(terms.curvature), least)
        else:
            # An infinite Hessian, as of |r|**1.5 at 0, says nothing about a step of any length.
            known = jnp.where(jnp.isfinite(terms.curvature), terms.curvature, 0)
            safe = jnp.maximum(diagonal(known), least)
            curvature = with_diagonal(known, safe)
        unit = _penalty_unit(
            problem, g, safe, (0 if self.is_rough else _CAUTION) / memory[:, REACH]
        )
        plain = xgboost_penalties(settings, len(g))
        penalties = plain._replace(
            l2=plain.l2 * unit,
            min_curvature=plain.min_curvature * unit * (1 - 1e-4),  # one typical row is enough
            emphasis=self._emphasis(problem, g, safe),
            min_gain=jnp.full_like(unit, settings.gamma),
            min_relative_gain=jnp.full_like(unit, _LEAST_RELATIVE_GAIN),
        )
        return Target(g, curvature, None, penalties, {"radius": radius, "penalty_unit": unit})

    def _emphasis(self, problem: Problem, g: Margins, curvature: Margins) -> PerOutput:
        """Outputs that share a tree get an equal say in its splits, whatever their scales."""
        if not self.shares_trees:
            return jnp.ones(len(g), g.dtype)
        mass, total = problem.total(problem.weighted(jnp.abs(g)), problem.weighted(curvature))
        at_stake = mass * (mass / total)
        return jnp.where(at_stake > 0, jnp.nanmean(at_stake) / at_stake, 1)

    def _steps(self, proposal: Proposal) -> Values:
        if self.line_search or not self.is_rough:
            return searched(proposal, self.line_search)
        if proposal.problem.is_separable:
            return search_leaves(proposal, True, _SEARCH_TRIALS)
        return search_round(proposal, _SEARCH_TRIALS)

    def settle(self, proposal: Proposal, settings: Settings, memory: Memory) -> Outcome:
        verified = halve_harmful(proposal, settings.learning_rate * self._steps(proposal))
        lengths = (verified.values, settings.learning_rate * proposal.steps)
        taken, proposed = proposal.problem.total(
            *(jnp.abs(proposal.gradients * own) for own in lengths)
        )
        stretch = jnp.where(proposed > 0, taken / proposed, 1)
        radius, reach = memory[:, RADIUS], memory[:, REACH]
        if self.is_rough:
            radius = radius * jnp.sqrt(jnp.clip(stretch, 0.25, 4))
        else:
            radius = jnp.minimum(radius * jnp.clip(1.5 * stretch, 0.5, 1.5), reach)
        radius = jnp.clip(radius, _LEAST_RADIUS * jnp.minimum(reach, 1), 1e30)
        notes = {"stretch": stretch, "halvings": verified.halvings}
        return Outcome(
            verified.values, verified.total_loss, memory.at[:, RADIUS].set(radius), notes
        )
