"""`update="auto"`: Newton steps that are kept safe by a radius and by the true loss.

The principle is to floor each row's curvature at |g| / radius. A leaf's value -G / (H + λ) is then
never longer than the radius, however flat or concave the loss. Each step is tried on the true loss,
and the radius follows how much of it was kept, as in a trust-region method (Nocedal and Wright
2006, chapter 4). `tests/reference_auto.py` has the same algorithm in plain NumPy.
"""

import abc
import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxboost.boosting.autodiff import safe_divide
from jaxboost.boosting.backtracking import Standard, backtrack
from jaxboost.boosting.domain import keep_inside, radius_inside
from jaxboost.boosting.fitted import FittedTrees
from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.joint_leaves import solve_jointly
from jaxboost.boosting.line_search import requested_search, search_leaves, search_round
from jaxboost.boosting.loss import BoundLoss, Curvature, PerOutput, Scalar, diagonal, with_diagonal
from jaxboost.boosting.parts import Info, Quadratic, Step, Values
from jaxboost.boosting.penalty_unit import in_penalty_units, remeasured
from jaxboost.boosting.secants import curvatures_across, slopes_across
from jaxboost.boosting.subgradient import natural_step, past_stalls
from jaxboost.boosting.survey import first_state
from jaxboost.boosting.trust_state import Auto, Traits, TrustState
from jaxboost.objectives.bound import Margins

_KINK_STRETCH = 1 / 32  # a searched step that comes out this short was refused at any length
# The radius must neither underflow, from where it could not grow back, nor overflow.
_MIN_RADIUS_SHARE = 1e-9
_MAX_RADIUS = 1e30
_TOLERATED_CURVATURE = 2.0  # how far a smooth loss may exceed its model in another library's step


@dataclasses.dataclass(frozen=True)
class TrustRegion(abc.ABC):
    """What the rules for smooth and nonsmooth losses share.

    Attributes:
        auto: The tuned constants.
        traits: What is known of the loss.
        line_search: The parameter of that name.
        knows_loss_before: Whether a round begins at the loss with which the last one ended.
    """

    auto: Auto
    traits: Traits
    line_search: str | None = None
    knows_loss_before: bool = True

    def init(self, loss: BoundLoss, margins: Margins) -> TrustState:
        state, _ = first_state(loss, margins, self.traits.is_nonsmooth)
        return state

    def approximate(
        self, loss: BoundLoss, margins: Margins, state: TrustState, hyper: Hyperparams
    ) -> tuple[Quadratic, TrustState]:
        quadratic = self.safe_quadratic(loss, margins, state)
        state = remeasured(self.auto, self.traits, loss, quadratic, state)
        penalties = in_penalty_units(self.auto, loss, state, hyper)
        return quadratic._replace(penalties=penalties), state

    def choose_step(
        self,
        loss: BoundLoss,
        margins: Margins,
        fitted: FittedTrees,
        state: TrustState,
        hyper: Hyperparams,
    ) -> tuple[Step, TrustState]:
        rate = hyper.learning_rate
        values = rate * fitted.constrained(self._searched_values(loss, margins, fitted, state))
        if self.traits.has_edge and fitted.projection is None:
            values = keep_inside(loss, margins, fitted, values)

        is_checked = self.auto.backtracks and not self.traits.has_own_gradient
        tolerance: Scalar | float = 0.0 if is_checked else jnp.inf
        if not loss.is_separable:
            natural = natural_step(loss, margins)
            tolerance += state.has_stalled * natural.stake
        standard = Standard(
            loss_before=state.last_loss if self.knows_loss_before else -jnp.inf,
            # An exact Newton step, shrunk by the rate, gains 1 - rate / 2 of what it promises.
            sufficient_share=jnp.maximum(0.75 - rate, 0.25),
            tolerance=tolerance,
        )
        checked = backtrack(loss, margins, fitted, values, standard)

        stretch = self._stretch(loss, fitted, checked.values, rate, state)
        next_state = self.adapt(self._after_refusals(loss, fitted, stretch, state), stretch, hyper)
        next_state = next_state._replace(last_loss=checked.total_loss)
        if not loss.is_separable:
            next_state = past_stalls(state, next_state, natural)

        info = {**self.info(state), "stretch": stretch, "halvings": checked.n_halvings}
        if not (is_checked and loss.is_separable):
            # After a stall, a loss that couples rows takes subgradient steps, which may raise it.
            is_unchecked = (not is_checked) | (state.has_stalled & (not loss.is_separable))
            info["unchecked"] = is_unchecked.astype(rate.dtype)
        return Step(checked.values, info, checked.total_loss), next_state

    def info(self, state: TrustState) -> Info:
        return {"radius": state.radius, "penalty_unit": state.penalty_unit}

    def safe_quadratic(self, loss: BoundLoss, margins: Margins, state: TrustState) -> Quadratic:
        """Compute each row's gradient, and its curvature with the floor |g| / radius."""
        if loss.is_separable:
            return self._separable_quadratic(loss, margins, state)
        terms = loss.expand(margins)
        trusts_hessian = state.has_stalled | (not self.traits.is_nonsmooth)
        curvature = jnp.where(trusts_hessian, _finite(terms.curvature), 0)
        # A maximum gives most rows no gradient. Without curvature, they could form no leaf.
        steepness = jnp.abs(terms.gradient)
        mean_steepness = loss.sum(loss.weighted(steepness)) / loss.rows.total_weight
        is_idle = (steepness == 0) & (state.has_stalled | self.traits.is_nonsmooth)
        steepness = jnp.where(is_idle, mean_steepness[:, None], steepness)
        return self._floored(loss, margins, terms.gradient, curvature, steepness, state.radius)

    def _floored(
        self,
        loss: BoundLoss,
        margins: Margins,
        gradient: Margins,
        curvature: Curvature,
        steepness: Margins,
        radius: PerOutput,
    ) -> Quadratic:
        row_radius = radius[:, None]
        if self.traits.has_edge:
            row_radius = radius_inside(loss, margins, gradient, radius)
        floored = jnp.maximum(diagonal(curvature), steepness * (1 / row_radius))
        return Quadratic(gradient, with_diagonal(curvature, floored))

    def _searched_values(
        self, loss: BoundLoss, margins: Margins, fitted: FittedTrees, state: TrustState
    ) -> Values:
        if not loss.is_separable:
            joint = solve_jointly(loss, margins, fitted, state.radius, self.auto.max_products)
            fitted = fitted.with_values(joint)
        if self.traits.has_own_gradient:
            return fitted.values
        if self.line_search:
            values = requested_search(loss, margins, fitted, self.line_search)
        else:
            values = self._default_search(loss, margins, fitted)
        if loss.is_separable:
            return values
        return jnp.where(state.has_stalled, fitted.values, values)

    def adapt(
        self, state: TrustState, stretch: PerOutput | Scalar, hyper: Hyperparams
    ) -> TrustState:
        """Change the radius after a round that took this multiple of the steps it was offered."""
        radius = self._bounded(self._radius_after(state, stretch), state)
        # A penalty unit that was measured at another radius is out of date.
        drift = jnp.abs(jnp.log(radius / state.radius)).max()
        return state._replace(radius=radius, age=state.age + hyper.learning_rate + drift)

    def adapt_to_curvature(self, state: TrustState, ratio: PerOutput) -> TrustState:
        """Change the radius after a step that another library chose, and that was never checked.

        `ratio` is the curvature that was modelled along that step, over the curvature found.
        """
        radius = self._radius_from_curvature(state, ratio)
        return state._replace(radius=self._bounded(radius, state))

    @staticmethod
    def _bounded(radius: PerOutput, state: TrustState) -> PerOutput:
        return jnp.clip(radius, _MIN_RADIUS_SHARE * jnp.minimum(state.max_radius, 1), _MAX_RADIUS)

    @abc.abstractmethod
    def _separable_quadratic(
        self, loss: BoundLoss, margins: Margins, state: TrustState
    ) -> Quadratic:
        """Compute `safe_quadratic` where each row has a loss of its own."""

    @abc.abstractmethod
    def _default_search(self, loss: BoundLoss, margins: Margins, fitted: FittedTrees) -> Values:
        """Find the leaves' values if no line search was asked for."""

    @abc.abstractmethod
    def _stretch(
        self, loss: BoundLoss, fitted: FittedTrees, values: Values, rate: Scalar, state: TrustState
    ) -> PerOutput:
        """Measure the steps that were taken, as a multiple of those that were proposed."""

    @abc.abstractmethod
    def _after_refusals(
        self, loss: BoundLoss, fitted: FittedTrees, stretch: PerOutput, state: TrustState
    ) -> TrustState:
        """React to steps that were all but refused."""

    @abc.abstractmethod
    def _radius_after(self, state: TrustState, stretch: PerOutput | Scalar) -> PerOutput:
        """Choose the radius for `adapt`."""

    @abc.abstractmethod
    def _radius_from_curvature(self, state: TrustState, ratio: PerOutput) -> PerOutput:
        """Choose the radius for `adapt_to_curvature`."""


@dataclasses.dataclass(frozen=True)
class SmoothTrustRegion(TrustRegion):
    """Newton's steps, with the curvature max(h, |g| / radius)."""

    def _separable_quadratic(
        self, loss: BoundLoss, margins: Margins, state: TrustState
    ) -> Quadratic:
        terms = loss.expand(margins)
        g = terms.gradient
        return self._floored(loss, margins, g, _finite(terms.curvature), jnp.abs(g), state.radius)

    def _default_search(self, loss: BoundLoss, margins: Margins, fitted: FittedTrees) -> Values:
        return fitted.values

    def _stretch(
        self, loss: BoundLoss, fitted: FittedTrees, values: Values, rate: Scalar, state: TrustState
    ) -> PerOutput:
        taken, proposed = _promises(fitted, values, rate)
        return _share_taken(loss, taken, proposed, True, _stretch_of_no_step(state))

    def _after_refusals(
        self, loss: BoundLoss, fitted: FittedTrees, stretch: PerOutput, state: TrustState
    ) -> TrustState:
        # The radius may be far beyond the refused steps, and halving it would then change nothing.
        longest = jnp.abs(fitted.values).max(axis=1)
        is_refused = (stretch < self.auto.refused_stretch) & (longest > 0)
        radius = jnp.minimum(state.radius, jnp.where(is_refused, longest, jnp.inf))
        return state._replace(radius=radius)

    def _radius_after(self, state: TrustState, stretch: PerOutput | Scalar) -> PerOutput:
        return jnp.minimum(state.radius * jnp.clip(1.5 * stretch, 0.5, 1.5), state.max_radius)

    def _radius_from_curvature(self, state: TrustState, ratio: PerOutput) -> PerOutput:
        return self._radius_after(state, jnp.minimum(_TOLERATED_CURVATURE * ratio, 1))


@dataclasses.dataclass(frozen=True)
class NonsmoothTrustRegion(TrustRegion):
    """Steps along secant slopes, with the curvature |g| / radius, and a search in each leaf."""

    def _separable_quadratic(
        self, loss: BoundLoss, margins: Margins, state: TrustState
    ) -> Quadratic:
        terms = loss.expand(margins)
        g, radius = terms.gradient, state.radius
        steepness = jnp.abs(g)
        curvature = jnp.zeros_like(terms.curvature)
        if self.traits.has_own_gradient:
            # The survey took the radius from the loss's values, which here mean nothing.
            radius = jnp.maximum(radius, state.max_radius / 4)
            curvature = with_diagonal(curvature, curvatures_across(loss, margins, g, radius))
        elif self.auto.uses_secants:
            g, steepness = slopes_across(loss, margins, terms, radius, state.has_stalled)
        return self._floored(loss, margins, g, curvature, steepness, radius)

    def _default_search(self, loss: BoundLoss, margins: Margins, fitted: FittedTrees) -> Values:
        n_trials = self.auto.search_trials
        if loss.is_separable:
            return search_leaves(loss, margins, fitted, n_trials, is_penalised=True)
        return search_round(loss, margins, fitted, n_trials)

    def _stretch(
        self, loss: BoundLoss, fitted: FittedTrees, values: Values, rate: Scalar, state: TrustState
    ) -> PerOutput:
        taken, proposed = _promises(fitted, values, rate)
        of_all = _share_taken(loss, taken, proposed, True, _stretch_of_no_step(state))
        # A leaf on a kink refuses a step of any length, which is no reason to hold the others back.
        of_free = _share_taken(loss, taken, proposed, taken > _KINK_STRETCH * proposed, 0)
        return jnp.where(of_all < self.auto.held_back_share * of_free, of_free, of_all)

    def _after_refusals(
        self, loss: BoundLoss, fitted: FittedTrees, stretch: PerOutput, state: TrustState
    ) -> TrustState:
        if self.traits.has_own_gradient or not loss.is_separable:
            return state
        return state._replace(has_stalled=state.has_stalled | (stretch.max() < _KINK_STRETCH))

    def _radius_after(self, state: TrustState, stretch: PerOutput | Scalar) -> PerOutput:
        is_searched = not self.traits.has_own_gradient and self.auto.search_trials > 0
        return self._scaled_radius(state, stretch * (self.auto.boldness if is_searched else 1))

    def _radius_from_curvature(self, state: TrustState, ratio: PerOutput) -> PerOutput:
        return self._scaled_radius(state, jnp.sqrt(ratio))

    @staticmethod
    def _scaled_radius(state: TrustState, factor: PerOutput | Scalar) -> PerOutput:
        # Half of the way, since one round's evidence is noisy.
        return state.radius * jnp.sqrt(jnp.clip(factor, 0.25, 4))


def trust_region(
    auto: Auto, traits: Traits, line_search: str | None = None, knows_loss_before: bool = True
) -> TrustRegion:
    """Choose the rule that suits a loss."""
    kind = NonsmoothTrustRegion if traits.is_nonsmooth else SmoothTrustRegion
    return kind(auto, traits, line_search, knows_loss_before)


def _finite(curvature: Curvature) -> Curvature:
    """Drop an infinite Hessian, as of |r|**1.5 at 0, which says nothing about any step."""
    return jnp.where(jnp.isfinite(curvature), curvature, 0)


def _promises(fitted: FittedTrees, values: Values, rate: Scalar) -> tuple[Values, Values]:
    """Compute each leaf's first-order gain, from the step it took and from the one proposed."""
    taken = jnp.abs(fitted.gradient_sums * values)
    proposed = jnp.abs(fitted.gradient_sums * (rate * fitted.values))
    return taken, proposed


def _share_taken(
    loss: BoundLoss,
    taken: Values,
    proposed: Values,
    is_counted: Bool[Array, "outputs nodes"] | bool,
    otherwise: Scalar | int,
) -> PerOutput:
    total_taken, total_proposed = loss.sums_of_nodes(taken * is_counted, proposed * is_counted)
    return safe_divide(total_taken, total_proposed, otherwise)


def _stretch_of_no_step(state: TrustState) -> Scalar:
    """Give 0 after a stall, when rows near a kink propose nothing until the radius has shrunk."""
    return 1 - state.has_stalled.astype(state.age.dtype)
