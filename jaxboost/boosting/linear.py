"""`booster="gblinear"`: a round is one sweep of elastic-net coordinate descent."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxboost.boosting.params import Settings
from jaxboost.boosting.problem import Margins, PerRow, Problem, diagonal, map_first_axis
from jaxboost.boosting.tangents import bounded_loop, quotient
from jaxboost.boosting.updates import Target
from jaxboost.data.arrays import refuse_rows
from jaxboost.data.dataset import Dataset
from jaxboost.native.host import aligned_zeros

Weights = Float[Array, "outputs features_and_bias"]

_LEAST_CURVATURE = 1e-5  # XGBoost's; a feature with less is skipped
_MAX_HALVINGS = 20


class Numbers(NamedTuple):
    """It stands in for `Bins`. Missing values are 0."""

    columns: Float[Array, "features rows"]


def numbers_of(data: Dataset, dtype: np.dtype) -> Numbers:
    columns = aligned_zeros((data.X.shape[1], data.n_padded), dtype)
    with np.errstate(over="ignore"):
        columns[:, : len(data)] = np.asarray(data.X).T
    refuse_rows("X", columns.T, np.isinf(columns.T), "gblinear needs finite features")
    return Numbers(jax.device_put(np.nan_to_num(columns, copy=False)))


def shift_of(columns: Float[Array, "features rows"], weights: Weights) -> Margins:
    return jnp.matmul(weights[:, :-1], columns, precision="highest") + weights[:, -1:]


def sweep(
    problem: Problem,
    settings: Settings,
    columns: Array,
    target: Target,
    weights: Weights,
    is_checked: bool,
) -> Weights:
    """The change of every weight: the bias's first, then each feature's in turn."""
    rate, total_weight = settings.learning_rate, problem.rows.total_weight
    l1, l2 = settings.reg_alpha * total_weight, settings.reg_lambda * total_weight
    least = 0 if is_checked else _LEAST_CURVATURE

    def one_output(own: tuple[PerRow, PerRow, Array]) -> Array:
        g, h, known = own
        G, H = problem.total(g, h)
        bias = -rate * quotient(G, H, 0)

        def one_feature(g: PerRow, feature: tuple[PerRow, Array]) -> tuple[PerRow, Array]:
            x, weight = feature
            G, H = problem.total(g * x, h * x * x)
            pull = H * weight - G
            best = quotient(jnp.sign(pull) * jnp.maximum(jnp.abs(pull) - l1, 0), H + l2, 0)
            change = jnp.where(least >= H, 0, rate * (best - weight))
            return g + h * x * change, change

        return jnp.append(lax.scan(one_feature, g + h * bias, (columns, known[:-1]))[1], bias)

    curvature = target.split_curvature if target.leaf_curvature is None else target.leaf_curvature
    terms = (problem.weighted(target.gradient), problem.weighted(diagonal(curvature)))
    return map_first_axis(one_output, (*terms, weights))


def harmless_share(
    problem: Problem,
    settings: Settings,
    margins: Margins,
    shift: Margins,
    weights: Weights,
    change: Weights,
) -> Float[Array, ""]:
    """1, or the first of its halves with which a round does not raise the penalised loss."""

    def cost(context: Any, share: Array) -> Array:
        problem, settings, margins, shift, weights, change = context
        own = (weights + share * change)[:, :-1]
        penalty = (settings.reg_alpha * jnp.abs(own) + 0.5 * settings.reg_lambda * own**2).sum()
        return (
            problem.total(problem.losses(margins + share * shift))[0]
            + problem.rows.total_weight * penalty
        )

    def is_harmful(state: Any) -> Array:
        return ~(state[1] <= state[2]) & (state[0] > 0)

    def halve(context: Any, state: Any) -> Any:
        share = jnp.where(state[0] > 2.0**-_MAX_HALVINGS, state[0] / 2, 0)
        return share, cost(context, share), state[2]

    context, one = (problem, settings, margins, shift, weights, change), jnp.ones((), margins.dtype)
    before = cost(context, 0 * one)
    start = (one, cost(context, one), before + 4 * jnp.finfo(margins.dtype).eps * jnp.abs(before))
    return bounded_loop(is_harmful, halve, context, start, _MAX_HALVINGS + 1)[0]
