"""What `update="auto"` is set by, what it knows of a loss, and what it carries between rounds."""

import dataclasses
import numbers
from typing import NamedTuple

from jaxtyping import Array, Bool

from jaxboost.boosting.loss import PerOutput, Scalar


@dataclasses.dataclass(frozen=True, kw_only=True)
class Auto:
    """The default update, with its tuned constants laid open. `update=Auto()` is `update="auto"`.

    It floors each row's curvature at |g| / radius, so that no leaf steps further than the radius,
    and checks each step on the true loss. `docs/updates.md` explains the terms.

    Attributes:
        is_smooth: Whether the Hessian says how long a step should be. None measures that.
        prior_strength: Of the prior that steps are well within the largest radius, which adds to
            the penalty unit of a smooth loss. The default brings log loss's to about 1.
        nonsmooth_unit_rows: The penalty unit of a nonsmooth loss, in typical rows.
        max_unit_share: The most that the unit can be, as a share of all curvature, so that a few
            steep rows cannot forbid every split.
        remeasure_after: The sum of learning rates after which the unit is measured again.
        rows_per_category: The most typical rows that a category needs before its mean is believed.
        edge_radius: Near the edge of a domain, the prior's radius in typical steps.
        uses_secants: Whether a nonsmooth loss's slopes are taken across an interval.
        search_trials: Of the line search that a nonsmooth loss gets; 0 for none.
        boldness: A nonsmooth loss's radius settles where that search shortens steps this much.
        backtracks: Whether leaves that raise the loss are halved.
        refused_stretch: Steps that are cut to less than this bring a smooth loss's radius down
            to their length at once.
        held_back_share: Leaves on kinks have no say in the radius if they would bring the mean
            step size below this share of the other leaves'.
        max_products: Of conjugate gradients, for the leaves of a loss that couples rows.
    """

    is_smooth: bool | None = None
    prior_strength: float = 30.0
    nonsmooth_unit_rows: float = 4.0
    max_unit_share: float = 1 / 16
    remeasure_after: float = 0.45
    rows_per_category: float = 4.0
    edge_radius: float = 0.7
    uses_secants: bool = True
    search_trials: int = 3
    boldness: float = 1.5
    backtracks: bool = True
    refused_stretch: float = 0.3
    held_back_share: float = 0.25
    max_products: int = 8

    def __post_init__(self) -> None:
        if self.is_smooth not in (None, False, True):
            raise ValueError(f"is_smooth must be True, False or None, not {self.is_smooth!r}")
        for name, value in vars(self).items():
            if name != "is_smooth" and not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise ValueError(f"{name} must be a number of 0 or more, not {value!r}")

    def __repr__(self) -> str:
        changed = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        ]
        return f"Auto({', '.join(changed)})"


class Traits(NamedTuple):
    """What is found out about a loss before the first round, and then compiled in.

    Attributes:
        is_nonsmooth: Whether the Hessian says little about a useful step, as at a kink.
        has_edge: Whether the loss's domain ends near the margins.
        has_own_gradient: Whether the loss's value does not fall where its gradient says it will.
    """

    is_nonsmooth: bool = False
    has_edge: bool = False
    has_own_gradient: bool = False


class TrustState(NamedTuple):
    """The state of `"auto"`.

    Attributes:
        radius: The longest step of a leaf, before shrinkage.
        max_radius: How far rows can descend before their gradients stop changing linearly.
        penalty_unit: What `reg_lambda` and `min_child_weight` are multiples of.
        emphasis: Each output's weight in a tree that outputs share.
        age: The sum of the learning rates since those two were measured.
        last_loss: The total after the last round, or -inf before the first.
        has_stalled: Whether steps have been refused, so that the method has changed.
        lowest_loss: The least total since then, if the loss couples rows.
        rounds_since_lowest: How long ago that was.
    """

    radius: PerOutput
    max_radius: PerOutput
    penalty_unit: PerOutput
    emphasis: PerOutput
    age: Scalar
    last_loss: Scalar
    has_stalled: Bool[Array, ""]
    lowest_loss: Scalar
    rounds_since_lowest: Scalar
