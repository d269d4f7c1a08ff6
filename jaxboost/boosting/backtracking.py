"""Checking a round's step on the true loss, and halving the leaves that do harm."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxboost.boosting.autodiff import at_same_fractions, with_derivative
from jaxboost.boosting.compiler_hints import fusion_barrier, round_before_use
from jaxboost.boosting.fitted import FittedTrees
from jaxboost.boosting.loss import BoundLoss, Scalar
from jaxboost.boosting.parts import Values
from jaxboost.objectives.bound import Margins

MAX_HALVINGS = 10  # after these a leaf is dropped
_TOLERATED_RISE = 0.01  # of the fall in other leaves; rounding alone makes a few leaves rise


class Standard(NamedTuple):
    """What a step must achieve.

    Attributes:
        loss_before: The total loss before the step, or -inf if it is not known.
        sufficient_share: No leaf is examined if the total falls by this much of what the gradients
            promise, which is Armijo's condition.
        tolerance: A leaf whose loss rises by no more than this does no harm.
    """

    loss_before: Scalar | float
    sufficient_share: Scalar
    tolerance: Scalar | float


class Checked(NamedTuple):
    """Leaf values that have been tried on the true loss."""

    values: Values
    total_loss: Scalar
    n_halvings: Int32[Array, ""]
    is_harmful: Bool[Array, "outputs nodes"]


def backtrack(
    loss: BoundLoss, margins: Margins, fitted: FittedTrees, values: Values, standard: Standard
) -> Checked:
    """Halve the leaves that would raise the loss until the round lowers it; at last, drop them.

    Where a row's change cannot be pinned on one leaf, or halving one could break a monotone
    constraint, all leaves stand or fall together.
    """

    def with_fixed_halvings(
        checked: Checked,
        loss: BoundLoss,
        margins: Margins,
        fitted: FittedTrees,
        values: Values,
        _: Standard,
    ) -> Checked:
        kept = at_same_fractions(checked.values, values)
        return checked._replace(values=kept, total_loss=loss.total(fitted.add_to(margins, kept)))

    arguments = (loss, margins, fitted, values, standard)
    return with_derivative(_backtrack, with_fixed_halvings, *arguments)


def _backtrack(
    loss: BoundLoss, margins: Margins, fitted: FittedTrees, values: Values, standard: Standard
) -> Checked:
    values = round_before_use(values)
    eps = jnp.finfo(values.dtype).eps
    judges_leaves = loss.is_separable and len(fitted.leaves) == 1 and fitted.projection is None
    leaves = fitted.leaves[0] if judges_leaves else None
    n_nodes = values.shape[1] if judges_leaves else 1

    def halve_and_examine(last: Checked) -> Checked:
        # The first turn, at -1 halvings, only finds out which leaves are harmful.
        factor = jnp.where(last.n_halvings < MAX_HALVINGS, 0.5, 0).astype(values.dtype)
        is_halved = last.is_harmful & (last.n_halvings >= 0)
        tried = round_before_use(jnp.where(is_halved, last.values * factor, last.values))

        # Few rounds come here, so the losses before the step must not be computed ahead of time.
        margins_here = fusion_barrier(tried, margins)
        after = loss.row_losses(fitted.add_to(margins_here, tried))
        changes = fitted.counted_changes(loss, loss.row_losses(margins_here), after)
        change, leaf_loss = loss.sums_by_leaf((changes, after), leaves, n_nodes)
        excess = change - eps * jnp.abs(leaf_loss) - standard.tolerance
        rise, fall, total = loss.sums_of_nodes(
            jnp.maximum(excess, 0), jnp.maximum(-change, 0), leaf_loss
        )
        # These are written so that NaN is harmful.
        is_harmful = ~(excess <= 0) & ~(rise <= _TOLERATED_RISE * fall)
        return Checked(tried, total, last.n_halvings + 1, is_harmful[None] & (tried != 0))

    def is_unsettled(last: Checked) -> Bool[Array, ""]:
        return last.is_harmful.any() & (last.n_halvings < 2 * MAX_HALVINGS)

    total = loss.total(fitted.add_to(margins, values))
    (slope,) = loss.sums_of_nodes((fitted.gradient_sums * values).ravel())
    is_sufficient = standard.loss_before - total >= standard.sufficient_share * -slope
    first = Checked(values, total, jnp.int32(-1), jnp.full(values.shape, ~is_sufficient))
    last = lax.while_loop(is_unsettled, halve_and_examine, first)
    return last._replace(n_halvings=jnp.maximum(last.n_halvings, 0))
