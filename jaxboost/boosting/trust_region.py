"""`update="auto"`: Newton steps kept safe by the true loss. `docs/updates.md` gives the reasons."""

import dataclasses
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.params import Settings
from jaxboost.boosting.problem import Margins, PerRow, Problem
from jaxboost.boosting.updates import (
    Memory,
    Outcome,
    Proposal,
    Target,
    Values,
    materialised,
    moved,
    xgboost_penalties,
)
from jaxboost.trees.gain import CURVATURE, GRADIENT

Scalar = Float[Array, ""]
RADIUS, REACH = range(2)
X = lambda k, d: float(os.environ.get(k, d))

_LOG2_RADIUS_LIMIT = 60
_REACH_ROWS = 4096
_REACH_BISECTIONS = 14
_REACH_ERROR = X("TAU", 0.25)
_CURVED_SHARE = X("SHARE", 0.25)
_LEAF_TRIALS = int(X("TRIALS", 3))
_MAX_HALVINGS = 8


def _reach(problem: Problem, margins: Margins, output: Int32[Array, ""]) -> Scalar:
    """How far rows can descend along one output before their quadratic models fail."""
    weight, is_output = problem.rows.weight, (jnp.arange(len(margins)) == output)[:, None]
    downhill = -jnp.sign(problem.expand(margins).gradient[output])

    def descended(distance: Array) -> Margins:
        return margins + jnp.where(is_output, (downhill * distance)[None], 0)

    # A row that sits on a kink is first nudged off it.
    nudge = 8 * jnp.finfo(margins.dtype).eps * jnp.abs(margins[output]) + 1e-30
    _, g, h = problem.expand(descended(nudge))
    g, h = g[output], h[output]

    def bisect(index: Array, log2: Scalar) -> Scalar:
        distance = 2**log2
        error = (
            problem.expand(descended(nudge + distance)).gradient[output]
            - g
            - h * downhill * distance
        )
        wrong, size = problem.total(
            weight * jnp.abs(error), weight * (jnp.abs(g) + jnp.abs(h) * distance)
        )
        return log2 + jnp.where(wrong <= _REACH_ERROR * size, 1, -1) * _LOG2_RADIUS_LIMIT * 0.5 ** (
            index + 1
        ).astype(log2.dtype)

    return 2 ** lax.fori_loop(0, _REACH_BISECTIONS, bisect, jnp.zeros((), margins.dtype))


def _search_leaves(problem, last, sampled, proposal):
    steps, pen = proposal.steps, proposal.penalties
    n_outputs, n_nodes = steps.shape
    G = proposal.sums[:, GRADIENT]
    l2, l1, limit = pen.l2[:, None], pen.l1[:, None], pen.max_step[:, None]

    def change(trial):
        def one(k):
            only = jnp.where((jnp.arange(n_outputs) == k)[:, None], trial, 0)
            losses = problem.losses(moved(last.margins, only, proposal.leaves))
            d = jnp.where(sampled, losses - last.losses, 0)
            bad = ~jnp.isfinite(d)
            s = problem.sum_by_leaf(
                (jnp.where(bad, 0, d), bad.astype(d.dtype)), proposal.leaves[k], n_nodes
            )
            return jnp.where(s[1] > 0, jnp.inf, s[0])

        return lax.map(one, jnp.arange(n_outputs))

    def attempt(_, carry):
        trial, best, lowest = carry
        actual = change(trial) + 0.5 * l2 * trial**2 + l1 * jnp.abs(trial)
        linear = G * trial + l1 * jnp.abs(trial)
        better = actual < lowest
        bend = jnp.maximum(2 * (1 - actual / linear), 0)
        factor = jnp.clip(1 / bend, 1 / X("EXP", 4), X("EXP", 4))
        nxt = jnp.where(
            better | (best == 0),
            trial * factor,
            jnp.sign(trial) * jnp.sqrt(jnp.abs(trial)) * jnp.sqrt(jnp.abs(best)),
        )
        nxt = jnp.clip(jnp.where(linear < 0, nxt, 0), -limit, limit)
        return nxt, jnp.where(better, trial, best), jnp.where(better, actual, lowest)

    trial, best, _ = lax.fori_loop(
        0, _LEAF_TRIALS, attempt, (steps, jnp.zeros_like(steps), jnp.zeros_like(steps))
    )
    return jnp.where(best == 0, trial, best)


@dataclasses.dataclass(frozen=True)
class TrustRegion:
    def init(self, problem: Problem, margins: Margins) -> tuple[Memory, PerRow]:
        stride = -(-margins.shape[1] // _REACH_ROWS)
        thinned = problem.thinned(stride)
        reach = lax.map(
            lambda k: _reach(thinned, margins[:, ::stride], k), jnp.arange(len(margins))
        )
        return jnp.stack([reach, reach], axis=1), problem.losses(margins)

    def target(self, problem, settings, memory, g, h) -> Target:
        weight, size = problem.rows.weight, jnp.abs(g)
        c = jnp.maximum(h, size / memory[RADIUS])
        mass, curved, csum, gc = problem.total(
            weight * size,
            jnp.where(h * memory[RADIUS] >= size, weight * size, 0),
            weight * c,
            weight * size * c,
        )
        mean = csum / problem.rows.total_weight
        unit = (
            [mean, gc / mass, jnp.sqrt(mean * gc / mass)][int(X("UNIT", 1))]
            * problem.rows.row_weight
            * X("MUL", 1)
        )
        unit = jnp.where(mass == 0, 0, unit)
        plain = xgboost_penalties(settings)
        penalties = plain._replace(
            l2=plain.l2 * unit,
            min_curvature=plain.min_curvature * unit * 0.9999,
            min_gain=settings.gamma,
            min_relative_gain=plain.min_relative_gain + 1e-6,
        )
        return Target(c, None, penalties, curved >= _CURVED_SHARE * mass)

    def settle(self, problem, settings, last, sampled, proposal) -> Outcome:
        smooth = proposal.notes
        n_outputs, n_nodes = proposal.steps.shape
        steps = lax.cond(
            smooth.all(),
            lambda: proposal.steps,
            lambda: _search_leaves(problem, last, sampled, proposal),
        )
        G = proposal.sums[:, GRADIENT]

        def attempt(carry):
            values, _, _, _, bad, count = carry
            values = materialised(
                jnp.where(bad, values * jnp.where(count < _MAX_HALVINGS, 0.5, 0), values)
            )
            margins = moved(last.margins, values, proposal.leaves)
            losses = problem.losses(margins)
            d = jnp.where(sampled, losses - last.losses, 0)
            change, loss = problem.sum_by_leaf((d, losses), proposal.leaves[0], n_nodes)
            tol = 1e-7 * jnp.abs(loss)
            rise, fall, total = problem.total(
                jnp.maximum(change - tol, 0), jnp.maximum(-change, 0), loss
            )
            if n_outputs == 1:
                bad = ~(change <= tol)[None] & ~(rise <= 0.01 * fall)
            else:
                bad = jnp.broadcast_to(~(rise <= fall), values.shape)
            return values, margins, losses, total, bad & (values != 0), count + 1

        first = (
            settings.learning_rate * steps * 2,
            last.margins,
            last.losses,
            last.total_loss,
            jnp.ones(steps.shape, bool),
            0,
        )
        values, margins, losses, total, _, count = lax.while_loop(
            lambda c: c[4].any(), attempt, first
        )
        is_leaf = proposal.steps != 0

        def ratio(a):
            got, asked = problem.total(jnp.abs(a[0] * a[1]), jnp.abs(a[0] * a[2]))
            return jnp.where(asked > 0, got / asked, 1)

        r = lax.map(ratio, (G, values / settings.learning_rate, proposal.steps))
        radius, reach = last.memory.T
        radius = jnp.where(
            smooth,
            jnp.minimum(radius * jnp.clip(1.5 * r, 0.5, 1.5), reach),
            jnp.minimum(radius * jnp.clip(r, 0.25, 4) ** 0.5, reach * X("CAP", 1e9)),
        )
        radius = jnp.maximum(radius, reach * X("FLOOR", 1e-9))
        return Outcome(values, margins, losses, total, jnp.stack([radius, reach], axis=1))
