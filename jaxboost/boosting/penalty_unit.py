"""The unit in which `"auto"` takes `reg_lambda` and `min_child_weight`.

It is the curvature of a typical row, so that neither the loss's scale nor the labels' matters.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxboost.boosting.autodiff import bounded_loop, safe_divide
from jaxboost.boosting.compiler_hints import fusion_barrier
from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.loss import BoundLoss, PerOutput, diagonal
from jaxboost.boosting.parts import Quadratic
from jaxboost.boosting.penalties import xgboost_penalties
from jaxboost.boosting.trust_state import Auto, Traits, TrustState
from jaxboost.trees.penalties import Penalties

_MAX_MEASURED_ROWS = 1 << 20
_MIN_RELATIVE_GAIN = 1e-6  # of the parent's score; smaller gains are float32's rounding
_SLACK = 1 - 1e-4  # so that one typical row is enough for a leaf, however the unit was rounded
_ROWS_PER_EXTRA_CATEGORY_ROW = 1000


class Scales(NamedTuple):
    penalty_unit: PerOutput
    emphasis: PerOutput  # gives outputs an equal say in a tree that they share


def measure_scales(
    auto: Auto,
    traits: Traits,
    loss: BoundLoss,
    quadratic: Quadratic,
    max_radius: PerOutput,
    stride: int = 1,
) -> Scales:
    """Measure the curvature of a typical row, and add a prior that steps are short.

    The typical curvature is Σ|g| / Σ(|g| / h), and the prior is strength · Σg² / Σh / max_radius².
    The loss and the quadratic hold every `stride`th row.
    """
    rows = loss.rows
    steepness = jnp.abs(quadratic.gradient)
    curvature = diagonal(quadratic.curvature)
    total_steepness, total_curvature = loss.sums(loss.weighted(steepness), loss.weighted(curvature))
    steps = safe_divide(steepness, curvature, 0)
    # In this order, so that g² cannot overflow.
    squares = steepness * (steepness * (1 / total_curvature)[:, None])
    total_step, dispersion = loss.sums(loss.weighted(steps), loss.weighted(squares))

    unit = total_steepness / total_step
    if traits.has_edge:
        # An edge limits a typical step as a short radius would.
        max_radius = jnp.fmin(max_radius, auto.edge_radius * total_steepness / total_curvature)
    if traits.is_nonsmooth and not traits.has_edge:
        unit *= auto.nonsmooth_unit_rows
    else:
        unit += auto.prior_strength * dispersion * (1 / max_radius) ** 2
    max_share = jnp.maximum(rows.row_weight / rows.total_weight, auto.max_unit_share)
    ceiling = stride * total_curvature * max_share

    at_stake = total_steepness * (total_steepness / total_curvature)
    emphasis = jnp.where(at_stake > 0, jnp.nanmean(at_stake) / at_stake, 1)
    return Scales(jnp.fmin(rows.row_weight * unit, ceiling), emphasis)


def remeasured(
    auto: Auto, traits: Traits, loss: BoundLoss, quadratic: Quadratic, state: TrustState
) -> TrustState:
    """Measure the unit again if it is out of date."""

    def is_out_of_date(state: TrustState) -> Bool[Array, ""]:
        return (state.age > auto.remeasure_after) | jnp.isinf(state.age)

    def measure(context: tuple[BoundLoss, Quadratic], state: TrustState) -> TrustState:
        # Most rounds skip this, so none of it may be computed ahead of time.
        loss, quadratic = context
        rows, quadratic = fusion_barrier(state, (loss.rows, quadratic))
        n_rows = len(rows.y) if rows.shard is None else rows.shard.n_padded
        stride = 1 + n_rows // _MAX_MEASURED_ROWS if loss.is_separable else 1
        sample, kept = loss.with_rows(rows).on_every(stride)
        sampled = Quadratic(quadratic.gradient[..., kept], quadratic.curvature[..., kept])
        scales = measure_scales(auto, traits, sample, sampled, state.max_radius, stride)
        return state._replace(
            penalty_unit=scales.penalty_unit,
            emphasis=scales.emphasis,
            age=jnp.zeros_like(state.age),
        )

    # This loop runs once or not at all. In a conditional, XLA would use only one core.
    return bounded_loop(is_out_of_date, measure, (loss, quadratic), state, 1)


def in_penalty_units(
    auto: Auto, loss: BoundLoss, state: TrustState, hyper: Hyperparams
) -> Penalties:
    """Scale the penalties that are curvatures by the unit."""
    unit = state.penalty_unit
    plain = xgboost_penalties(hyper, len(unit))
    # Where rows are plenty, a category needs a few before its own mean is believed.
    n_rows = loss.rows.total_weight / loss.rows.row_weight
    category_rows = jnp.clip(n_rows / _ROWS_PER_EXTRA_CATEGORY_ROW, 1, auto.rows_per_category)
    return plain._replace(
        l2=plain.l2 * unit,
        min_curvature=plain.min_curvature * unit * _SLACK,
        min_ranked=plain.min_ranked * unit * _SLACK * category_rows,
        emphasis=state.emphasis,
        min_gain=jnp.full_like(unit, hyper.gamma),
        min_relative_gain=jnp.full_like(unit, _MIN_RELATIVE_GAIN),
    )
