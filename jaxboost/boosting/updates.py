"""The classical update rules, whose steps are taken on trust. `trust_region.py` has the default."""

import abc
import dataclasses

import jax
import jax.numpy as jnp

from jaxboost.boosting.autodiff import safe_divide
from jaxboost.boosting.compiler_hints import round_before_use
from jaxboost.boosting.custom import RowFunction
from jaxboost.boosting.fitted import FittedTrees
from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.line_search import requested_search
from jaxboost.boosting.loss import BoundLoss, Curvature, diagonal, with_diagonal
from jaxboost.boosting.parts import Info, Quadratic, Step
from jaxboost.objectives.bound import Margins
from jaxboost.objectives.safeguards import SAFEGUARDS
from jaxboost.objectives.tracing import Traced
from jaxboost.trees import linalg


@dataclasses.dataclass(frozen=True)
class Classical(abc.ABC):
    """A rule that shrinks the leaves' values, after a line search if one was asked for.

    It remembers nothing. Its state only carries what is to be recorded from one method to the next.
    """

    line_search: str | None

    def init(self, loss: BoundLoss, margins: Margins) -> Info:
        return {}

    def info(self, state: Info) -> Info:
        return state

    @abc.abstractmethod
    def approximate(
        self, loss: BoundLoss, margins: Margins, state: Info, hyper: Hyperparams
    ) -> tuple[Quadratic, Info]:
        """Model the loss around the margins."""

    def choose_step(
        self,
        loss: BoundLoss,
        margins: Margins,
        fitted: FittedTrees,
        state: Info,
        hyper: Hyperparams,
    ) -> tuple[Step, Info]:
        searched = requested_search(loss, margins, fitted, self.line_search)
        values = hyper.learning_rate * fitted.constrained(searched)
        return Step(round_before_use(values), state), state


@dataclasses.dataclass(frozen=True)
class Gradient(Classical):
    """First order: least squares on the negative gradient (Friedman 2001, Algorithm 1)."""

    def approximate(
        self, loss: BoundLoss, margins: Margins, state: Info, hyper: Hyperparams
    ) -> tuple[Quadratic, Info]:
        gradient = loss.gradient(margins)
        return Quadratic(gradient, jnp.ones_like(gradient)), state


@dataclasses.dataclass(frozen=True)
class Natural(Classical):
    """First order on F⁻¹g, where F is the Fisher information (Duan et al. 2020)."""

    def approximate(
        self, loss: BoundLoss, margins: Margins, state: Info, hyper: Hyperparams
    ) -> tuple[Quadratic, Info]:
        terms = loss.expand(margins)
        fisher = terms.curvature
        if fisher.ndim == 3:
            natural, _ = linalg.solve(fisher, terms.gradient)
        else:
            natural = safe_divide(terms.gradient, fisher, 0)
        natural = jnp.where(jnp.isfinite(diagonal(fisher)), natural, jnp.nan)
        return Quadratic(natural, jnp.ones_like(natural)), state


@dataclasses.dataclass(frozen=True)
class Newton(Classical):
    """Second order, with a safeguard for Hessians that are not positive.

    Attributes:
        safeguard: Its name, or the user's function of one entry of g and of h.
        is_hybrid: Whether only the leaves use h (Friedman 2001, TreeBoost). Otherwise the splits
            do too (Chen and Guestrin 2016).
    """

    safeguard: str | Traced
    is_hybrid: bool

    def init(self, loss: BoundLoss, margins: Margins) -> Info:
        return {"guarded": jnp.zeros(len(margins), margins.dtype)}

    def approximate(
        self, loss: BoundLoss, margins: Margins, state: Info, hyper: Hyperparams
    ) -> tuple[Quadratic, Info]:
        terms = loss.expand(margins)
        g, h = terms.gradient, diagonal(terms.curvature)
        if isinstance(self.safeguard, str):
            safe = SAFEGUARDS[self.safeguard](h, hyper.hessian_floor, loss.minimum(h))
        else:
            safe = jax.vmap(jax.vmap(self.safeguard))(g, h)
        weight_changed = loss.sum(loss.weighted((safe != h).astype(h.dtype)))
        info = {"guarded": weight_changed / loss.rows.total_weight}

        curvature: Curvature = with_diagonal(terms.curvature, safe)
        if self.is_hybrid:
            return Quadratic(g, jnp.ones_like(g), leaf_curvature=curvature), info
        return Quadratic(g, curvature), info


@dataclasses.dataclass(frozen=True)
class FromFunction(Classical):
    """The user's `update(g, h)`."""

    function: RowFunction

    def approximate(
        self, loss: BoundLoss, margins: Margins, state: Info, hyper: Hyperparams
    ) -> tuple[Quadratic, Info]:
        terms = loss.expand(margins)
        g, h = terms.gradient, diagonal(terms.curvature)
        return Quadratic(*self.function(loss.rows, margins, hyper.round, g, h)), state
